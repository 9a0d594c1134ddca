"""Attention whose two products take pairs of bfloat16. The softmax and all sums are float32."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.ir import Expr, Var

from ....ir.extents import Extent, fixed, int64
from ....kernel import emit
from ....kernel.addresses import offset_of, read, write
from ....kernel.formulas import in_all_lanes
from ....kernel.stages import shape_of
from ..microkernels import MatrixKernel, Microkernel, amx
from .attention import AttentionLoops
from .matrix import tile_product
from .tile import Place, Rows
from .transposition import transpose

_words = functools.partial(in_all_lanes, dtype="uint32")


def _as(dtype: str, lanes: int, value: Expr) -> Expr:
    return tirx.reinterpret(f"{dtype}x{lanes}" if lanes > 1 else dtype, value)


def _bits(buffer: Var, indices: Sequence[Extent], lanes: int) -> Expr:
    return _as("uint16", lanes, read(buffer, offset_of(emit.load(buffer, indices)), lanes))


def keys_in_a_chunk(kernel: Microkernel, features: int) -> int:
    """As many as the features that are multiplied at once, so that both products are alike."""
    return 2 * amx.span(features // 2) if isinstance(kernel, MatrixKernel) else 2


def pack_values(v: Var, packed: Var, lanes: int) -> tirx.Stmt:
    """As `[batch, head, chunk, value, key of the chunk]`, with zeros past the last key."""
    keys, (batch, heads, chunks, values, size) = shape_of(v)[1], shape_of(packed)

    def pair(b: Expr, head: Expr, chunk: Expr, j: Expr, d: Expr, count: int) -> tirx.Stmt:
        def half(key: Expr) -> Expr:
            bits = _bits(v, [b, tirx.min(key, keys - 1), head, d], count)
            zero = _words(0, count)
            return tirx.Select(key < keys, bits.astype(zero.ty), zero)

        key, cell = chunk * size + 2 * j, emit.array(2 * count, "uint16")
        words = half(key) | half(key + 1) << _words(16, count)
        at = offset_of(emit.load(packed, [b, head, chunk, d, 2 * j]))
        if size == 2:
            return write(packed, at, _as("uint16", 2 * count, words), 2 * count)
        filling = write(cell, 0, _as("uint16", 2 * count, words), 2 * count)
        apart = emit.loop(count, lambda i: write(packed, at + i * size, read(cell, 2 * i, 2), 2))
        return emit.sequence([emit.allocate(cell), filling, apart])

    def task(at: list[Expr]) -> tirx.Stmt:
        return emit.strips(values, lanes, functools.partial(pair, *at))

    return emit.threads([batch, heads, chunks, size // 2], None, task)


class NarrowAttentionLoops(AttentionLoops):
    """`chunks` comes from `pack_values`. The queries are scaled already. The result is float32."""

    def __init__(self, chunks: Var, *others: Any) -> None:
        self.chunks, self.chunk = chunks, fixed(shape_of(chunks)[-1])
        super().__init__(*others)
        self.steps = self.k.features // 2
        self.weights = emit.array(self.block * self.tile.columns, "uint16")
        self.scratch.append(self.weights)
        self.fetched = [(heads, later) for heads, later in self.fetched if heads is self.k]

    def _block_size(self, most: int) -> int:
        unit = math.lcm(self.tile.rows, self.chunk)
        return max(most * 2 // 3 // unit, 1) * unit  # the weights lie beside the scores

    def statement(self) -> tirx.Stmt:
        return self.kernel.permitted(super().statement())

    def _task(self, indices: list[Expr]) -> tirx.Stmt:
        return self.kernel.configured(self.tile, self.steps, super()._task(indices))

    def _pack(self, b: Expr, head: Expr, first: Expr, count: Expr) -> tirx.Stmt:
        def square(c: Expr, step: Expr, side: int) -> tirx.Stmt:
            def row(i: Expr) -> Expr:
                query = first + tirx.min(c + i, count - 1)
                return _as("uint32", side, _bits(self.q, [b, query, head, 2 * step], 2 * side))

            def keep(i: Expr, pairs: Expr) -> tirx.Stmt:
                at = ((step + i) * self.tile.columns + c) * 2
                return write(self.packed, at, _as("uint16", 2 * side, pairs), 2 * side)

            return transpose(side, row, keep)

        return self._squares(self.tile.columns, self.steps, square)

    def _between(self, b: Expr, head: Expr, first: Expr, start: Extent, end: Extent) -> tirx.Stmt:
        """Both ends move on to that of a chunk."""
        ends = ((key + self.chunk - 1) // self.chunk * self.chunk for key in (start, end))
        return super()._between(b, head, first, *(tirx.min(int64(key), self.keys) for key in ends))

    def _blend(self, b: Expr, shared: Expr, start: Expr, keys: Expr) -> tirx.Stmt:
        (height, width), lanes = self.tile, self.kernel.lanes
        chunks = (keys + self.chunk - 1) // self.chunk

        def clear(key: Expr) -> tirx.Stmt:
            zero = tirx.const(0, "float32")
            return self._across(lambda c: write(self.scores, key * width + c, zero))

        def round_pair(pair: Expr, vector: Expr) -> tirx.Stmt:
            # A NaN may be lost here, since the total of the weights keeps it.
            low, high = (
                _as("uint32", lanes, read(self.scores, key * width + vector * lanes, lanes))
                + _words(0x8000, lanes)
                for key in (2 * pair, 2 * pair + 1)
            )
            words = low >> _words(16, lanes) | high & _words(0xFFFF0000, lanes)
            at = (pair * width + vector * lanes) * 2
            return write(self.weights, at, _as("uint16", 2 * lanes, words), 2 * lanes)

        def blend(t: Expr) -> tirx.Stmt:
            corner = offset_of(emit.load(self.chunks, [b, shared, start // self.chunk, 0, 0]))
            rows = Rows(
                self.chunks,
                lambda r: corner + tirx.min(t * height + r, self.values - 1) * self.chunk,
                lambda chunk: chunk * self.values * self.chunk,
                even=lambda r: int64(self.values) - t * height - r,
                pitch=self.chunk,
            )
            sums = Place(self.sums, t * height * width)
            operands = rows, Place(self.weights), sums, chunks, self.chunk // 2, tirx.const(True)
            return tile_product(self.kernel)(self.kernel, self.tile, *operands).statement()

        return emit.sequence(
            [
                emit.loop(chunks * self.chunk - keys, clear, start=keys),
                emit.loop(
                    chunks * (self.chunk // 2),
                    lambda pair: emit.unrolled(width // lanes, lambda v: round_pair(pair, v)),
                ),
                emit.loop(self.value_tiles, blend),
            ]
        )
