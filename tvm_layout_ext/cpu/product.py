"""Register-tiled loops for a sum of products, which a convolution and a matmul both are.

Rows are the output axes that only the left operand reads: pixels. Columns are the last axis:
output channels. A tile broadcasts one element per row against a few vectors of the right operand.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import Load, loaded_buffer
from ..ir.tensor import Extent, equals, estimate_elements, plain, substitute
from ..kernel import emit
from ..kernel.stages import find_all, shape_of, variables
from .machine import Machine
from .nests import Nest, Reduction, simplified, without_cast

# What one operand may take of a core's second-level cache, of which few CPUs have under 512 KiB.
_CACHED_BYTES = 192 << 10

At = dict[Var, Any]


@dataclass(frozen=True)
class Product:
    nest: Nest
    reduction: Reduction
    left: Expr  # the same for all the columns of a group
    right: Expr
    group: Var
    columns: int  # in one group

    @staticmethod
    def of(nest: Nest) -> "Product | None":
        reduction = nest.reduction
        if reduction is None or reduction.combine is not tirx.Add or not nest.axes or not nest.work:
            return None
        term, (column, extent) = reduction.term, list(nest.axes.items())[-1]
        if not isinstance(term, tirx.Mul) or not isinstance(extent, int):
            return None
        group = Var("group", column.ty)
        for left, right in (term.a, term.b), (term.b, term.a):
            divisions = [div for div in find_all(tirx.FloorDiv, left) if div.a.same_as(column)]
            columns = plain(divisions[0].b) if divisions else extent

            def name_group(div: Any, columns: Extent = columns) -> Expr:
                return group if div.a.same_as(column) and plain(div.b) == columns else div

            left = tvm_ffi.structural_map(left, (tirx.FloorDiv, name_group))
            is_even = isinstance(columns, int) and extent % columns == 0
            if is_even and column not in variables(left) and column in variables(right):
                return Product(nest, reduction, left, right, group, columns)
        return None

    def loops(self, machine: Machine) -> tirx.Stmt:
        *others, column = self.nest.axes
        extents, dtype = self.nest.axes, str(self.left.ty)
        rows = [axis for axis in others if axis not in variables(self.right)]
        while len(rows) > 1 and not all(isinstance(extents[axis], int) for axis in rows):
            rows.pop(0)  # looped over, so that no tile's index divides by a symbolic extent
        batch = [axis for axis in others if not any(map(axis.same_as, rows))]
        count = math.prod(extents[axis] for axis in rows)
        height, width = machine.tile(count, self.columns, dtype, self._packed_width())
        row_tiles, (whole, rest) = (count + height - 1) // height, divmod(self.columns, width)
        chunk = self._rows_per_pass(row_tiles, height)

        def row_at(tile: Expr, row: Any) -> At:
            # The last tile overlaps the one before it, so that none is partial.
            if isinstance(count, int):
                index = (
                    tirx.min(tile * height, count - height) if count % height else tile * height
                ) + row
            else:
                index = tirx.min(tile * height + row, count - 1)
            return dict(zip(rows, emit.unravel(index, [extents[a] for a in rows]), strict=True))

        def task(indices: list[Expr]) -> tirx.Stmt:
            *batch_indices, group, part, strip = indices
            at = dict(zip(batch, batch_indices, strict=True)) | {self.group: group}

            def tiles(first: Any, size: int) -> tirx.Stmt:
                def tile(index: Expr) -> tirx.Stmt:
                    def place(row: int) -> At:
                        return at | row_at(index, row)

                    start = group * self.columns + first
                    return self._tile((height, size), machine.lanes(dtype), place, start)

                is_even = chunk == 1 or (isinstance(row_tiles, int) and row_tiles % chunk == 0)
                length = chunk if is_even else tirx.min(chunk, row_tiles - part * chunk)
                return emit.loop(length, tile, start=part * chunk)

            full = tiles(strip * width, width)
            return (
                tirx.IfThenElse(strip < whole, full, tiles(whole * width, rest)) if rest else full
            )

        groups, parts = extents[column] // self.columns, (row_tiles + chunk - 1) // chunk
        tasks = [*(extents[axis] for axis in batch), groups, parts, whole + bool(rest)]
        return emit.threads(tasks, self.nest.work, task)

    def _packed_width(self) -> int | None:
        load = without_cast(self.right)
        if isinstance(load, Load) and isinstance(load.indices[-1], tirx.FloorMod):
            return shape_of(loaded_buffer(load))[-1]
        return None

    def _is_contiguous_window(self) -> bool:
        """Whether the last two reduced axes, a window's row and its channels, make one run."""
        load, axes = without_cast(self.left), list(self.reduction.axes.items())
        if not isinstance(load, Load) or len(axes) < 2 or len(load.indices) < 2:
            return False
        (tap, taps), (channel, channels) = axes[-2:]
        *_, position, last = load.indices
        step = simplified(substitute(position, {tap: 1}) - substitute(position, {tap: 0}), {})
        return (
            last.same_as(channel)
            and isinstance(taps * channels, int)
            and equals(shape_of(loaded_buffer(load))[-1], channels)
            and equals(plain(step), 1)
        )

    def _rows_per_pass(self, row_tiles: Extent, height: int) -> int:
        """How many row tiles reuse one strip of the right operand before the next is read."""
        itemsize = tvm.DataType(str(self.left.ty)).itemsize
        depth = estimate_elements(self.reduction.axes.values())
        if depth * self.columns * itemsize <= _CACHED_BYTES:
            return 1
        # Neighbouring windows overlap, so a row brings in about its longest axis.
        longest = max((estimate_elements([n]) for n in self.reduction.axes.values()), default=1)
        most = max(1, _CACHED_BYTES // (longest * height * itemsize))
        return -(-row_tiles // -(-row_tiles // most)) if isinstance(row_tiles, int) else most

    def _tile(self, shape: tuple[int, int], lanes: int, place: emit.Body, start: Any) -> tirx.Stmt:
        column, reduced = list(self.nest.axes)[-1], self.reduction.axes
        each_column = functools.partial(emit.vectors, shape[1], lanes)

        def step(sums: list[Var], strip: Var, indices: list[Expr]) -> tirx.Stmt:
            known = dict(zip(reduced, indices, strict=True))

            def read(c: Expr) -> tirx.Stmt:
                value = substitute(self.right, place(0) | known | {column: start + c})
                return emit.store(strip, [c], value)

            def add_row(row: int) -> tirx.Stmt:
                value = substitute(self.left, place(row) | known)

                def add(factor: Var, c: Expr) -> tirx.Stmt:
                    total = emit.load(sums[row], [c]) + factor[0] * emit.load(strip, [c])
                    return emit.store(sums[row], [c], total)

                def with_factor(factor: Var) -> tirx.Stmt:
                    adds = each_column(functools.partial(add, factor))
                    return emit.sequence([emit.store(factor, [0], value), adds])

                return emit.local(1, value.ty, with_factor)

            return emit.sequence([each_column(read), *map(add_row, range(shape[0]))])

        def accumulate(sums: list[Var]) -> tirx.Stmt:
            def with_strip(indices: list[Expr]) -> tirx.Stmt:
                size = -(-shape[1] // lanes) * lanes
                return emit.local(size, self.right.ty, lambda strip: step(sums, strip, indices))

            *outer, inner = [[extent] for extent in reduced.values()] or [[]]
            if self._is_contiguous_window():
                inner = outer.pop() + inner
            return emit.hidden(
                math.prod(inner),
                lambda run: emit.loops(
                    [*(extent for (extent,) in outer), run],
                    lambda i: with_strip([*i[:-1], *emit.unravel(i[-1], inner)]),
                ),
            )

        def finish(row: int, c: Expr, total: Expr) -> tirx.Stmt:
            return self.nest.store(place(row) | {column: start + c}, total)

        return emit.register_tile(shape, lanes, self.reduction.init, accumulate, finish)
