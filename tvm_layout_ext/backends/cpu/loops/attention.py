"""Attention in tiles, with the heads read in place and the scores never stored whole.

A task takes one strip of queries of one head, as the columns of its products. The softmax then
runs down the columns, over one block of keys after the other, and rescales what it has so far.
"""

import functools
from collections.abc import Sequence

from tvm import tirx
from tvm.ir import Expr, Var

from ....ir.extents import Extent, fixed, int64
from ....kernel import emit
from ....kernel.addresses import held, offset_of, read, write
from ....kernel.formulas import let
from ....kernel.stages import shape_of
from ....kernel.vector_math import exp_of_negative
from ..machine import Machine
from ..microkernels import Microkernel, Tile
from .heads import LOWEST_SCORE, Heads, broadcast_element
from .hidden_keys import Span, visible_keys
from .matrix import tile_product
from .tile import Place, Rows, TileProduct, prefetch_lines
from .transposition import overlapping, side_within, transpose


def _f32(value: float) -> Expr:
    return tirx.const(value, "float32")


class AttentionLoops:
    """The queries are `[batch, position, head, feature]`. There are up to two masks.

    Those are `[batch, head, key, query]`: a bias, and one that is zero where a score is dropped.
    """

    def __init__(
        self,
        q: Var,
        k: Heads,
        v: Heads,
        masks: Sequence[Var],
        output: Var,
        scale: float,
        kernel: Microkernel,
        tile: Tile,
        machine: Machine,
    ) -> None:
        self.q, self.k, self.v, self.masks, self.output = q, k, v, masks, output
        self.scale, self.kernel, self.tile = scale, kernel, tile
        self.batch, self.queries, self.heads, self.features = shape_of(self.q)
        self.keys, self.shared_heads, self.values = v.length, v.count, v.features
        height, width = tile
        is_far = not isinstance(self.keys, int) or machine.outgrows_cache(
            self.keys * self.shared_heads * (self.features + self.values) * 4
        )
        # The scores of a block stay in the first-level cache.
        self.block = self._block_size(machine.level1 * 3 // 4 // (width * 4))
        self.fetched = [(v, 0), (k, self.block)] * is_far  # with how many keys ahead
        self.value_tiles = -(-self.values // height)
        sizes = self.block, self.value_tiles * height, 1, 1, 1
        self.scratch = [emit.array(self.features * width, held(kernel.right.dtype))]
        self.scratch += [emit.array(size * width, "float32") for size in sizes]
        self.packed, self.scores, self.sums, self.largest, self.total, self.factor = self.scratch

    def _block_size(self, most: int) -> int:
        return max(most // self.tile.rows, 1) * self.tile.rows

    def statement(self) -> tirx.Stmt:
        strips = (self.queries + self.tile.columns - 1) // self.tile.columns
        return emit.threads([self.batch, self.heads, strips], None, self._task, is_coarse=True)

    def _across(self, body: emit.Body) -> tirx.Stmt:
        return emit.vectors(self.tile.columns, self.kernel.lanes, body)

    def _squares(self, queries: Extent, features: Extent, body: emit.Body) -> tirx.Stmt:
        """`body` takes the first query and feature of each square, and its side."""
        side = side_within(self.kernel.lanes, size := fixed(features))
        return emit.loops(
            [(queries + side - 1) // side, -(-size // side)],
            lambda at: body(at[0] * side, overlapping(size, side, at[1]), side),
        )

    def _pack(self, b: Expr, head: Expr, first: Expr, count: Expr) -> tirx.Stmt:
        width = self.tile.columns

        def pack(c: Expr, d: Expr, side: int) -> tirx.Stmt:
            def row(i: Expr) -> Expr:
                # The last query stands in for those beyond it.
                query = self.q[b, first + tirx.min(c + i, count - 1), head, d]
                return read(self.q, offset_of(query), side) * _f32(self.scale)

            return transpose(
                side, row, lambda i, x: write(self.packed, (d + i) * width + c, x, side)
            )

        return self._squares(width, self.features, pack)

    def _task(self, indices: list[Expr]) -> tirx.Stmt:
        (b, head, strip), width = indices, self.tile.columns
        first = strip * width
        count = tirx.min(self.queries - first, width)

        def begin(c: Expr) -> tirx.Stmt:
            return emit.sequence(
                [write(self.largest, c, LOWEST_SCORE), write(self.total, c, _f32(0))]
            )

        def clear(d: Expr) -> tirx.Stmt:
            return self._across(lambda c: write(self.sums, d * width + c, _f32(0)))

        def invert(c: Expr) -> tirx.Stmt:
            inverse = tirx.Select(int64(self.keys) > 0, _f32(1) / read(self.total, c), _f32(0))
            return write(self.factor, c, inverse)

        def finish(c: Expr, d: Expr, side: int) -> tirx.Stmt:
            def row(i: Expr) -> Expr:
                return read(self.sums, (d + i) * width + c, side) * read(self.factor, c, side)

            def keep(i: Expr, x: Expr) -> tirx.Stmt:
                at = offset_of(self.output[b, first + c + i, head, d])
                return emit.when([c + i < count], write(self.output, at, x, side))

            return transpose(side, row, keep)

        return emit.sequence(
            [
                *map(emit.allocate, self.scratch),
                self._pack(b, head, first, count),
                self._across(begin),
                emit.loop(self.value_tiles * self.tile.rows, clear),
                self._all_keys(b, head, first),
                self._across(invert),
                self._squares(count, self.values, finish),
            ]
        )

    def _all_keys(self, b: Expr, head: Expr, first: Expr) -> tirx.Stmt:
        width, shared = self.tile.columns, head // (self.heads // self.shared_heads)

        between = functools.partial(self._between, b, head, first)

        def bias(key: Expr, c: Expr) -> Expr:
            return broadcast_element(self.masks[0], b, head, key, first + c)

        def of_key(key: Expr) -> list[Span]:
            return [(Place(x.buffer, x.row(b, shared, key)), x.features) for x in (self.k, self.v)]

        if not self.masks or (isinstance(self.keys, int) and self.keys <= width):
            return between(0, self.keys)
        of_strip = [(Place(self.packed), self.k.features * width), (Place(self.largest), width)]
        return visible_keys(self.keys, width, self.kernel.lanes, bias, of_strip, of_key, between)

    def _between(self, b: Expr, head: Expr, first: Expr, start: Extent, end: Extent) -> tirx.Stmt:
        def one_block(index: Expr) -> tirx.Stmt:
            own = start + index * self.block
            span = [own, tirx.min(end - own, self.block)]
            return emit.named(span, lambda at: self._block(b, head, first, *at))

        return emit.loop((end - start + self.block - 1) // self.block, one_block)

    def _score(self, b: Expr, shared: Expr, start: Expr, keys: Expr) -> tirx.Stmt:
        (height, width), steps = self.tile, self.k.features // self.kernel.depth

        def score(t: Expr) -> tirx.Stmt:
            rows = Rows(
                self.k.buffer,
                lambda r: self.k.row(b, shared, start + tirx.min(t * height + r, keys - 1)),
                even=lambda r: keys - t * height - r,
                pitch=self.k.stride,
            )
            operands = rows, Place(self.packed), Place(self.scores, t * height * width), 1, steps
            return tile_product(self.kernel)(self.kernel, self.tile, *operands).statement()

        return emit.loop((keys + height - 1) // height, score)

    def _blend(self, b: Expr, shared: Expr, start: Expr, keys: Expr) -> tirx.Stmt:
        height, width = self.tile

        def blend(t: Expr) -> tirx.Stmt:
            rows = Rows(
                self.v.buffer,
                lambda r: self.v.row(b, shared, start) + tirx.min(t * height + r, self.values - 1),
                stride=self.v.stride,
            )
            sums = Place(self.sums, t * height * width)
            operands = rows, Place(self.scores), sums, 1, keys, tirx.const(True)
            return TileProduct(self.kernel, self.tile, *operands).statement()

        return emit.loop(self.value_tiles, blend)

    def _block(self, b: Expr, head: Expr, first: Expr, start: Expr, keys: Expr) -> tirx.Stmt:
        width, shared = self.tile.columns, head // (self.heads // self.shared_heads)

        def rescale(d: Expr) -> tirx.Stmt:
            return self._across(
                lambda c: write(
                    self.sums, d * width + c, read(self.sums, d * width + c) * read(self.factor, c)
                )
            )

        return emit.sequence(
            [
                self._score(b, shared, start, keys),
                self._softmax(b, head, first, start, keys),
                emit.when([start > 0], emit.loop(self.values, rescale)),
                self._blend(b, shared, start, keys),
            ]
        )

    def _masked(self, score: Expr, *indices: Expr) -> Expr:
        bias, *kept = (broadcast_element(mask, *indices) for mask in self.masks)
        return (tirx.Select(kept[0] > _f32(0), score, _f32(0)) if kept else score) + bias

    def _softmax(self, b: Expr, head: Expr, first: Expr, start: Expr, keys: Expr) -> tirx.Stmt:
        """The scores become exponentials, relative to the largest so far."""
        width = self.tile.columns
        top, added = emit.array(width, "float32"), emit.array(width, "float32")

        def track(key: Expr, c: Expr) -> tirx.Stmt:
            at = key * width + c
            biased = []
            if self.masks:
                score = self._masked(read(self.scores, at), b, head, start + key, first + c)
                biased.append(write(self.scores, at, score))
            # A NaN need not be kept here, since its exponential keeps it.
            return emit.sequence(
                [*biased, write(top, c, tirx.Max(read(self.scores, at), read(top, c)))]
            )

        def exponential(key: Expr, c: Expr) -> tirx.Stmt:
            at = key * width + c
            value = let(read(self.scores, at) - read(top, c), exp_of_negative)
            return emit.sequence(
                [
                    write(self.scores, at, value),
                    write(added, c, read(added, c) + read(self.scores, at)),
                ]
            )

        def one_key(key: Expr) -> tirx.Stmt:
            # The CPU does not foresee rows that lie so far apart.
            shared, ahead = head // (self.heads // self.shared_heads), []
            for heads, later in self.fetched:
                row = heads.row(b, shared, start + key + later)
                ahead.append(prefetch_lines(Place(heads.buffer, row), heads.features))
            return emit.sequence([*ahead, self._across(lambda c: exponential(key, c))])

        def begin(c: Expr) -> tirx.Stmt:
            return emit.sequence([write(top, c, read(self.largest, c)), write(added, c, _f32(0))])

        def end(c: Expr) -> tirx.Stmt:
            factor = write(
                self.factor, c, let(read(self.largest, c) - read(top, c), exp_of_negative)
            )
            total = write(
                self.total, c, read(self.total, c) * read(self.factor, c) + read(added, c)
            )
            return emit.sequence([factor, total, write(self.largest, c, read(top, c))])

        return emit.sequence(
            [
                *map(emit.allocate, (top, added)),
                self._across(begin),
                emit.loop(keys, lambda key: self._across(lambda c: track(key, c))),
                emit.loop(keys, one_key),
                self._across(end),
            ]
        )
