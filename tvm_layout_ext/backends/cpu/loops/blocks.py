"""Loops for a matmul whose weight is packed in blocks.

A task takes some rows through one strip of columns. A few rows read the packed words as they lie,
at the memory's speed. For more, the task unpacks a panel of them at a time. Integers are summed
block by block, and each block is then scaled and added to the float32 sums.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load, loaded_buffer
from ....ir.extents import Extent, fixed, int64
from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.formulas import in_all_lanes
from ....kernel.nests import Nest
from ....kernel.stages import find_all, shape_of
from ....plugin.ops.blocks import level
from ..descriptions import WORD, BlockProduct
from ..machine import Machine
from .product import epilogue
from .registers import after_tile
from .tile import PAGE, Place, Rows, TileProduct, prefetch_lines

_LEAST_ROWS, _MOST_ROWS = 64, 256  # of a task, if there are as many
# The vector of words for a step's number within the block, and for a vector of columns.
_Weights = Callable[[Expr, int, int], Expr]


class _Panel(NamedTuple):
    """Some blocks of a strip, unpacked."""

    buffer: Var
    strip: Expr
    start: Expr
    blocks: Expr


class BlockLoops:
    def __init__(self, nest: Nest, product: BlockProduct, machine: Machine) -> None:
        assert nest.accumulation is not None
        self.nest, self.product, self.kernel = nest, product, product.kernel
        self.machine, (*rows, self.column) = machine, nest.axes
        self.rows, self.columns = {axis: nest.axes[axis] for axis in rows}, nest.axes[self.column]
        self.count, (self.height, self.width) = math.prod(self.rows.values()), product.tile
        self.lanes, self.vectors = self.kernel.lanes, self.width // self.kernel.lanes

        # The buffers of each factor of a term, by whether they hold floats.
        data, weight = (
            {"float" in str(load.ty): loaded_buffer(load) for load in find_all(Load, side)}
            for side in (nest.accumulation.term.a, nest.accumulation.term.b)
        )
        self.is_rounded = self.kernel.depth > 1
        self.words, self.factors = weight[False], weight[True]
        self.data, self.data_factors = data[not self.is_rounded], data[True]
        self.strips, self.blocks, self.words_in_block, _ = map(fixed, shape_of(self.words))
        self.steps = product.size // self.kernel.depth
        most = max(machine.room_for_weights // (self.steps * self.width * 4), 1)
        self.panels = -(-self.blocks // most)
        self.panel = -(-self.blocks // self.panels)
        row_bytes = self.panel * product.size * self.kernel.right.bits // 8
        self.tiles = min(max(machine.room_for_rows // row_bytes, _LEAST_ROWS), _MOST_ROWS)
        self.tiles //= self.height

    def statement(self) -> tirx.Stmt:
        def few() -> tirx.Stmt:
            return emit.threads([self.strips], self.nest.work, lambda i: self._few_rows(*i), True)

        def many() -> tirx.Stmt:
            tiles = (self.count + self.height - 1) // self.height
            parts = (tiles + self.tiles - 1) // self.tiles

            def task(indices: list[Expr]) -> tirx.Stmt:
                part, strip = indices
                return emit.even_share(part, parts, tiles, partial(self._many_rows, strip))

            return emit.threads([parts, self.strips], self.nest.work, task, is_coarse=True)

        least = max(self.height, 2)
        if isinstance(self.count, int):
            return few() if self.count < least else many()
        return tirx.IfThenElse(self.count < least, few(), many())

    def _few_rows(self, strip: Expr) -> tirx.Stmt:
        sums = emit.array(self.width, "float32")

        def one_block(row: Expr, block: Expr) -> tirx.Stmt:
            def weights(word: Expr, field: int, vector: int) -> Expr:
                return self._unpacked(strip, block, word, field, vector)

            many = self.product.steps_in_word
            adding = self._add_block([row], strip, block, weights, many, Place(sums))
            return emit.sequence([self._fetch(strip, block, level=1), adding])

        def one_row(row: Expr) -> tirx.Stmt:
            adding = emit.loop(self.blocks, lambda block: one_block(row, block))
            finishing = self._finish(strip, row, Place(sums))
            return emit.sequence([self._clear(Place(sums), 1), adding, finishing])

        return emit.sequence([emit.allocate(sums), emit.loop(self.count, one_row)])

    def _many_rows(self, strip: Expr, first_tile: Expr, tiles: Expr) -> tirx.Stmt:
        size, dtype = self.height * self.width, "uint32" if self.is_rounded else "float32"
        sums = emit.array(size * (self.tiles if self.panels > 1 else 1), "float32")
        unpacked = emit.array(self.panel * self.steps * self.width, dtype)
        add = self._add_by_blocks if self.is_rounded else self._add_at_once

        def one_tile(panel: _Panel, tile: Expr) -> tirx.Stmt:
            own = Place(sums, tile * size * (self.panels > 1))
            first = (first_tile + tile) * self.height
            # The last tile overlaps the one before it, so that none is partial.
            top = tirx.min(first, int64(self.count - self.height))

            def finish(r: Expr) -> tirx.Stmt:
                return self._finish(strip, top + r, Place(sums, own.offset + r * self.width))

            def fetch(i: Expr) -> tirx.Stmt:
                return self._fetch(strip, panel.start + i * tiles + tile, 2, self.panel)

            finishing = emit.loop(top + self.height - first, finish, start=first - top)
            return emit.sequence(
                [
                    emit.loop(tirx.truncdiv(panel.blocks - tile + tiles - 1, tiles), fetch),
                    emit.when([panel.start < 1], self._clear(own, self.height)),
                    emit.named([top], lambda at: add(panel, at[0], own)),
                    emit.when(
                        [panel.start + self.panel >= self.blocks],
                        after_tile(self.machine, self.nest, finishing),
                    ),
                ]
            )

        def one_panel(index: Expr) -> tirx.Stmt:
            start = index * self.panel
            panel = _Panel(unpacked, strip, start, tirx.min(self.blocks - start, self.panel))
            extents = [panel.blocks, self.words_in_block, self.vectors]
            unpacking = emit.loops(extents, lambda at: self._unpack_word(panel, *at))
            return emit.sequence([unpacking, emit.loop(tiles, lambda tile: one_tile(panel, tile))])

        return emit.sequence(
            [*map(emit.allocate, (sums, unpacked)), emit.loop(self.panels, one_panel)]
        )

    def _in_panel(self, block: Expr, step: Expr, vector: Extent) -> Expr:
        return (block * self.steps + step) * self.width + vector * self.lanes

    def _unpack_word(self, panel: _Panel, block: Expr, word: Expr, vector: Expr) -> tirx.Stmt:
        fields, own = self.product.steps_in_word, panel.start + block
        scales = emit.array(self.lanes, "float32")

        def one_field(field: int) -> tirx.Stmt:
            value = self._unpacked(panel.strip, own, word, field, vector)
            value = value if self.is_rounded else value * read(scales, 0, self.lanes)
            at = self._in_panel(block, word * fields + field, vector)
            return write(panel.buffer, at, value, self.lanes)

        scaling = write(scales, 0, self._factor(panel.strip, own, 0, vector), self.lanes)
        return emit.sequence([emit.allocate(scales), scaling, *map(one_field, range(fields))])

    def _add_at_once(self, panel: _Panel, top: Expr, sums: Place) -> tirx.Stmt:
        """The panel holds the weights themselves."""
        rows = Rows(self.data, lambda r: ((top + r) * self.blocks + panel.start) * self.steps)
        operands = rows, Place(panel.buffer), sums
        steps, resumes = panel.blocks * self.steps, tirx.const(True)
        return TileProduct(self.kernel, self.product.tile, *operands, 1, steps, resumes).statement()

    def _add_by_blocks(self, panel: _Panel, top: Expr, sums: Place) -> tirx.Stmt:
        held = Place(emit.array(self.height * self.width, "float32"))  # in registers
        rows, many = [top + r for r in range(self.height)], 2 - self.steps % 2

        def one_block(block: Expr) -> tirx.Stmt:
            def weights(turn: Expr, step: int, v: int) -> Expr:
                return read(panel.buffer, self._in_panel(block, turn * many + step, v), self.lanes)

            return self._add_block(rows, panel.strip, panel.start + block, weights, many, held)

        adding = [
            self._copy(sums, held),
            emit.loop(panel.blocks, one_block),
            self._copy(held, sums),
        ]
        return emit.sequence([emit.allocate(held.buffer), *adding])

    def _fetch(self, strip: Expr, block: Expr, level: int, ahead: int = 0) -> tirx.Stmt:
        """The words and the scales of a later block."""
        ahead = ahead or -(-PAGE // (self.words_in_block * self.width * 4))
        later, fetches = strip * self.blocks + block + ahead, []
        for buffer in self.words, self.factors:
            size = math.prod(map(fixed, shape_of(buffer)[2:]))
            fetches.append(prefetch_lines(Place(buffer, later * size), min(size, 1024), level))
        return emit.sequence(fetches)

    def _copy(self, source: Place, to: Place) -> tirx.Stmt:
        def vector(v: Expr) -> tirx.Stmt:
            at, lanes = v * self.lanes, self.lanes
            return write(
                to.buffer, to.offset + at, read(source.buffer, source.offset + at, lanes), lanes
            )

        return emit.unrolled(self.height * self.vectors, vector)

    def _clear(self, sums: Place, rows: int) -> tirx.Stmt:
        zeros, lanes = in_all_lanes(0, self.lanes), self.lanes
        return emit.unrolled(
            rows * self.vectors, lambda v: write(sums.buffer, sums.offset + v * lanes, zeros, lanes)
        )

    def _factor(self, strip: Expr, block: Expr, which: int, vector: Extent) -> Expr:
        """The scales of a vector of columns, or with `which=1` their zero points."""
        count, lanes = fixed(shape_of(self.factors)[2]), self.lanes
        if which == count:
            return in_all_lanes(self.product.zero, lanes)
        at = ((strip * self.blocks + block) * count + which) * self.width + vector * lanes
        stored = read(self.factors, at, lanes)
        if self.factors.dtype != "bfloat16":
            return stored.astype(f"float32x{lanes}")
        bits = tirx.reinterpret(f"uint16x{lanes}", stored).astype(f"uint32x{lanes}")
        return tirx.reinterpret(f"float32x{lanes}", bits << in_all_lanes(16, lanes, "uint32"))

    def _unpacked(self, strip: Expr, block: Expr, word: Expr, field: int, vector: Extent) -> Expr:
        """One step's codes for a vector of columns: in words, or as floats less their zero."""
        product, lanes, depth = self.product, self.lanes, self.kernel.depth
        row = (strip * self.blocks + block) * self.words_in_block + word
        words = read(self.words, row * self.width + vector * lanes, lanes)
        mask = sum(product.mask << shift for shift in range(0, WORD, WORD // depth))
        codes = (words >> in_all_lanes(field * product.bits, lanes, "uint32")) & in_all_lanes(
            mask, lanes, "uint32"
        )
        if self.is_rounded:
            return codes
        signed = tirx.reinterpret(f"int32x{lanes}", codes)  # only AVX-512 converts unsigned ones
        return level(product.levels, signed) - self._factor(strip, block, 1, vector)

    def _spread(self, at: Expr) -> Expr:
        """One step's terms of a row, repeated for each lane."""
        terms = read(self.data, at, self.kernel.depth)
        if not self.is_rounded:
            return in_all_lanes(terms, self.lanes)
        return self._as(
            self.kernel.right.dtype, in_all_lanes(tirx.reinterpret("int32", terms), self.lanes)
        )

    def _as(self, dtype: str, words: Expr) -> Expr:
        return tirx.reinterpret(f"{dtype}x{self.lanes * self.kernel.depth}", words)

    def _add_block(
        self, rows: list[Expr], strip: Expr, block: Expr, weights: _Weights, many: int, sums: Place
    ) -> tirx.Stmt:
        """Each turn of its loop takes `many` steps."""
        kernel, lanes, vectors = self.kernel, self.lanes, range(self.vectors)
        totals = [emit.array(self.vectors * lanes, kernel.total.dtype) for _ in rows]
        codes = emit.array(self.width, "uint32" if self.is_rounded else "float32")
        scales = emit.array(self.width, "float32")

        def one_step(turn: Expr, step: int) -> tirx.Stmt:
            updates = [write(codes, v * lanes, weights(turn, step, v), lanes) for v in vectors]
            for row, total in zip(rows, totals, strict=True):
                term = (turn * many + step) * kernel.depth
                data = self._spread((row * self.blocks + block) * self.product.size + term)
                for v in vectors:
                    left = self._as(kernel.left.dtype, read(codes, v * lanes, lanes))
                    added = kernel.step(read(total, v * lanes, lanes), left, data)
                    updates.append(write(total, v * lanes, added, lanes))
            return emit.sequence(updates)

        def load_scales(v: int) -> tirx.Stmt:
            return write(scales, v * lanes, self._factor(strip, block, 0, v), lanes)

        def scale(r: int, v: int) -> tirx.Stmt:
            part = read(totals[r], v * lanes, lanes).astype(f"float32x{lanes}")
            if self.is_rounded:
                at = (rows[r] * self.blocks + block) * 2
                step, whole = (
                    in_all_lanes(read(self.data_factors, at + i), lanes) for i in range(2)
                )
                part = part * step - whole * self._factor(strip, block, 1, v)
            at = sums.offset + r * self.width + v * lanes
            added = read(sums.buffer, at, lanes) + part * read(scales, v * lanes, lanes)
            return write(sums.buffer, at, added, lanes)

        def turns(count: Extent) -> tirx.Stmt:
            return emit.loop(count, lambda t: emit.sequence(one_step(t, s) for s in range(many)))

        zeros, count = in_all_lanes(0, lanes, kernel.total.dtype), self.steps // many
        return emit.sequence(
            [
                *map(emit.allocate, [*totals, codes, scales]),
                *(write(total, v * lanes, zeros, lanes) for total in totals for v in vectors),
                emit.hidden(count, turns, range(2, 65)) if len(rows) > 1 else turns(count),
                *map(load_scales, vectors),
                *(scale(r, v) for r in range(len(rows)) for v in vectors),
            ]
        )

    def _finish(self, strip: Expr, row: Expr, sums: Place) -> tirx.Stmt:
        first, is_whole = strip * self.width, self.columns % self.width == 0
        count = self.width if is_whole else tirx.min(int64(self.width), self.columns - first)
        last = self.columns % self.lanes
        return epilogue(self.nest, {}, self.rows, row, first, count, last, self.lanes, sums)
