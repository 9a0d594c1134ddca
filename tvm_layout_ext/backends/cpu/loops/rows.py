"""Takes each row through all the nests of a norm or a softmax while it is in the first cache."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load, loaded_buffer
from ....ir.extents import Extent, equals, fixed, plain, provably_equal, substitute
from ....kernel import emit
from ....kernel.nests import Nest
from ....kernel.stages import find_all

_LONGEST_ROW = 4096  # a longer one may itself be shared among threads


def _row(nest: Nest, place: Sequence[Expr], cells: Mapping[Var, Var]) -> Nest:
    """`cells` has a buffer for one row of each temporary."""
    at, sums = dict(zip(nest.axes, place, strict=False)), nest.accumulation

    def load(old: Load) -> Expr:
        cell = cells.get(loaded_buffer(old))
        return old if cell is None else emit.load(cell, list(old.indices)[len(place) :] or [0])

    def here(formula: Expr) -> Expr:
        return substitute(tvm_ffi.structural_map(formula, (Load, load)), at)

    axes = {axis: extent for axis, extent in nest.axes.items() if axis not in at}
    sums = sums and dataclasses.replace(sums, term=here(sums.term))
    if nest.buffer in cells:
        return Nest(cells[nest.buffer], axes or {Var("none", "int64"): 1}, here(nest.value), sums)
    return Nest(nest.buffer, dict.fromkeys(at, 1) | axes, here(nest.value), sums, at)


def _keeps_to_its_row(nest: Nest, rows: Sequence[Extent], written: set[Var]) -> bool:
    extents, sums = list(nest.axes.values()), nest.accumulation
    if len(extents) - len(rows) not in (0, 1) or not all(map(provably_equal, extents, rows)):
        return False
    if nest.origin or nest.buffer.dtype == "bfloat16":  # TVM would widen a local one
        return False
    along = [*extents[len(rows) :], *(sums.axes.values() if sums else ())]
    if not all(isinstance(n, int) for n in along) or math.prod(along) > _LONGEST_ROW:
        return False
    if sums and math.prod(extents[len(rows) :]) != 1:
        return False
    loads = find_all(Load, [nest.value, *([sums.term] if sums else [])])
    return all(
        index.same_as(axis) or (equals(extent, 1) and equals(plain(index), 0))
        for load in loads
        if loaded_buffer(load) in written
        for index, axis, extent in zip(load.indices, nest.axes, rows, strict=False)
    )


def row_by_row(
    nests: Sequence[Nest],
    temporaries: Collection[Var],
    lanes: int,
    loops: Callable[[Nest], tirx.Stmt],
) -> tirx.Stmt | None:
    """None unless several nests reduce and rebuild the same short rows. `loops` takes one row."""
    rows, written = list(nests[-1].axes.values())[:-1], {nest.buffer for nest in nests}
    if not rows or not any(nest.accumulation for nest in nests[:-1]):
        return None
    if not all(_keeps_to_its_row(nest, rows, written) for nest in nests):
        return None
    lengths = {
        nest.buffer: fixed(math.prod(list(nest.axes.values())[len(rows) :]))
        for nest in nests
        if nest.buffer in temporaries
    }
    # A load waits for the stores just before it, unless it has the very same bytes as one of them.
    if any(length > 1 and length % lanes for length in lengths.values()):
        return None
    cells = {buffer: emit.array(length, buffer.dtype) for buffer, length in lengths.items()}

    def row(place: list[Expr]) -> tirx.Stmt:
        steps = (loops(_row(nest, place, cells)) for nest in nests)
        return emit.sequence([*map(emit.allocate, cells.values()), *steps])

    return emit.threads(rows, sum(nest.work for nest in nests), row)
