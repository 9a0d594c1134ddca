"""Attention for too few queries to fill a vector, as in a step of a language model.

Vectors run along the features. A task takes one head of keys and values for one position, and
reads it once for all the heads of queries that share it.
"""

import math
from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr, Var

from ....ir.extents import Extent, fixed, int64
from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.formulas import let
from ....kernel.stages import shape_of
from ....kernel.vector_math import exp_of_negative
from .heads import LOWEST_SCORE, Heads, broadcast_element

_ZERO = tirx.const(0, "float32")
_KEYS_IN_A_TURN = 32  # whose values stay in the first-level cache for all the queries
_MOST_SUMS = 8  # vectors in registers


class FewQueryLoops:
    """The masks are `[batch, head, query, key]`: a bias, and the scores that are kept."""

    def __init__(
        self, q: Var, k: Heads, v: Heads, masks: Sequence[Var], y: Var, scale: float, lanes: int
    ) -> None:
        self.q, self.k, self.v, self.masks, self.output = q, k, v, masks, y
        self.scale, self.lanes = tirx.const(scale, "float32"), lanes
        self.batch, self.queries, heads, _ = shape_of(q)
        self.heads, self.keys, self.group = heads, k.length, fixed(heads) // k.count
        self.chunks = (self.keys + lanes - 1) // lanes
        self.scores = emit.array(self.group * self.chunks * lanes, "float32")
        self.totals = emit.array(self.group, "float32")

    def statement(self) -> tirx.Stmt:
        extents = [self.batch, self.k.count, self.queries]
        return emit.threads(extents, None, lambda at: self._task(*at), is_coarse=True)

    def _task(self, b: Expr, shared: Expr, query: Expr) -> tirx.Stmt:
        first = (b * self.queries + query) * self.heads + shared * self.group

        def score(chunk: Expr, g: Expr) -> tirx.Stmt:
            return self._score(b, shared, (first + g) * self.k.features, chunk, g)

        def softmax(g: Expr) -> tirx.Stmt:
            return self._softmax(b, shared * self.group + g, query, g)

        return emit.sequence(
            [
                *map(emit.allocate, (self.scores, self.totals)),
                write(self.scores, 0, _ZERO),  # or TVM would shrink it to a negative size
                emit.loops([self.chunks, self.group], lambda at: score(*at)),
                emit.loop(self.group, softmax),
                self._blend(b, shared, first * self.v.features),
            ]
        )

    def _place(self, g: Expr, key: Extent) -> Expr:
        return g * self.chunks * self.lanes + key

    def _score(self, b: Expr, shared: Expr, query: Expr, chunk: Expr, g: Expr) -> tirx.Stmt:
        """A vector of partial sums for each key. Pairs of them are folded, until one is left."""
        lanes = self.lanes
        parts = [emit.array(lanes, "float32") for _ in range(lanes)]

        def one_key(start: Expr, i: int) -> tirx.Stmt:
            # The last key stands in for those beyond it.
            row = start + tirx.min(int64(i), self.keys - 1 - chunk * lanes) * self.k.stride
            first, *others = (
                read(self.q, query + at, lanes) * read(self.k.buffer, row + at, lanes)
                for at in range(0, self.k.features, lanes)
            )
            return write(parts[i], 0, sum(others, first), lanes)

        def fold(i: int) -> tirx.Stmt:
            pair = [read(part, 0, lanes) for part in parts[2 * i : 2 * i + 2]]
            even, odd = (tirx.Shuffle(pair, list(range(n, 2 * lanes, 2))) for n in range(2))
            return write(parts[i], 0, even + odd, lanes)

        scaled = read(parts[0], 0, lanes) * tirx.Broadcast(self.scale, lanes)
        return emit.sequence(
            [
                *map(emit.allocate, parts),
                emit.named(
                    [self.k.row(b, shared, chunk * lanes)],
                    lambda start: emit.sequence(one_key(start[0], i) for i in range(lanes)),
                ),
                *(fold(i) for level in range(1, lanes.bit_length()) for i in range(lanes >> level)),
                write(self.scores, self._place(g, chunk * lanes), scaled, lanes),
            ]
        )

    def _softmax(self, b: Expr, head: Expr, query: Expr, g: Expr) -> tirx.Stmt:
        """The scores become exponentials, relative to the largest."""
        lanes, cells, top = self.lanes, emit.array(self.lanes, "float32"), emit.array(1, "float32")

        def mask(key: Expr) -> tirx.Stmt:
            bias, *kept = (broadcast_element(mask, b, head, query, key) for mask in self.masks)
            score = read(self.scores, at := self._place(g, key))
            return write(
                self.scores, at, (tirx.Select(*kept, score, _ZERO) if kept else score) + bias
            )

        def hide(key: Expr) -> tirx.Stmt:
            return write(self.scores, self._place(g, key), tirx.const(-math.inf, "float32"))

        def exponential(at: Expr) -> list[tirx.Stmt]:
            relative = read(self.scores, at) - read(top, 0)
            return [write(self.scores, at, let(relative, exp_of_negative))]

        def reduce(kind: type, start: Expr, to: Var, index: Extent, first: emit.Body) -> tirx.Stmt:
            def element(chunk: Expr, lane: Expr) -> tirx.Stmt:
                at = self._place(g, chunk * lanes + lane)
                combined = write(cells, lane, kind(read(self.scores, at), read(cells, lane)))
                return emit.sequence([*first(at), combined])

            def gather(lane: Expr) -> tirx.Stmt:
                return write(to, index, kind(read(cells, lane), read(to, index)))

            return emit.sequence(
                [
                    emit.vector(lanes, lambda lane: write(cells, lane, start)),
                    emit.loop(self.chunks, lambda c: emit.vector(lanes, lambda i: element(c, i))),
                    write(to, index, start),
                    emit.loop(lanes, gather),
                ]
            )

        return emit.sequence(
            [
                *map(emit.allocate, (cells, top)),
                emit.loop(self.keys if self.masks else 0, mask),
                emit.loop(self.chunks * lanes - self.keys, hide, start=self.keys),
                # A NaN need not be kept here, since its exponential keeps it.
                reduce(tirx.Max, LOWEST_SCORE, top, 0, lambda _: []),
                reduce(tirx.Add, _ZERO, self.totals, g, exponential),
            ]
        )

    def _blend(self, b: Expr, shared: Expr, first: Expr) -> tirx.Stmt:
        lanes, features, y = self.lanes, self.v.features, self.output
        width = lanes * max(n for n in range(1, _MOST_SUMS + 1) if features // lanes % n == 0)
        sums = emit.array(width, "float32")

        def turn(index: Expr, g: Expr, part: Expr) -> tirx.Stmt:
            own, start = first + g * features + part * width, index * _KEYS_IN_A_TURN

            def add(key: Expr, d: Expr) -> tirx.Stmt:
                value = read(self.v.buffer, self.v.row(b, shared, key) + part * width + d)
                return write(
                    sums, d, read(sums, d) + read(self.scores, self._place(g, key)) * value
                )

            count = tirx.min(int64(self.keys) - start, _KEYS_IN_A_TURN)
            return emit.sequence(
                [
                    emit.allocate(sums),
                    emit.vectors(width, lanes, lambda d: write(sums, d, read(y, own + d))),
                    emit.loop(
                        count, lambda i: emit.vectors(width, lanes, lambda d: add(start + i, d))
                    ),
                    emit.vectors(width, lanes, lambda d: write(y, own + d, read(sums, d))),
                ]
            )

        def each_output(value: emit.Body) -> tirx.Stmt:
            def vector(g: Expr, i: Expr) -> tirx.Stmt:
                at = first + g * features + i * lanes
                return emit.vector(lanes, lambda d: write(y, at + d, value(at + d, g)))

            return emit.loops([self.group, features // lanes], lambda at: vector(*at))

        turns = (self.keys + _KEYS_IN_A_TURN - 1) // _KEYS_IN_A_TURN
        normalizing = each_output(lambda at, g: read(y, at) / read(self.totals, g))
        return emit.sequence(
            [
                each_output(lambda *_: _ZERO),
                emit.loops([turns, self.group, features // width], lambda at: turn(*at)),
                emit.when([int64(self.keys) > 0], normalizing),
            ]
        )
