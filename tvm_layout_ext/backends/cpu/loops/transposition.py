"""Transposes squares in registers, where plain loops would gather their vectors lane by lane."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load, intrinsic_name, loaded_buffer
from ....ir.extents import Extent, equals, fixed, int64, plain, substitute
from ....kernel import emit
from ....kernel.addresses import offset_of, read, write
from ....kernel.nests import Nest, simplified
from ....kernel.stages import find_all, variables

_SHORTEST_SIDE = 4


def side_within(lanes: int, *extents: int) -> int:
    """The largest power of two that fits."""
    return 1 << (min(lanes, *extents).bit_length() - 1)


def overlapping(extent: int, side: int, index: Expr) -> Expr:
    """Where a square starts. The last overlaps the one before it, so that none is partial."""
    return tirx.min(index * side, int64(extent - side)) if extent % side else index * side


def transpose(
    side: int, row: Callable[[Expr], Expr], keep: Callable[[Expr, Expr], tirx.Stmt]
) -> tirx.Stmt:
    """`row` gives each vector of a square, and `keep` takes an index and that column."""
    if side == 1:
        return keep(int64(0), row(int64(0)))
    half, dtype = side // 2, str(row(int64(0)).ty).partition("x")[0]
    # A whole square would be too large to stay on the stack.
    upper, lower, spare = (emit.array(n * side, dtype) for n in (half, half, 1))

    def swapped(a: Expr, b: Expr, size: int) -> list[Expr]:
        """Two rows, with the blocks of that size beside the diagonal exchanged."""
        picks = [i + side - size if i & size else i for i in range(side)]
        return [tirx.Shuffle([a, b], [i + shift for i in picks]) for shift in (0, size)]

    def exchange(rows: Var, size: int, pair: Expr) -> tirx.Stmt:
        first = (pair // size * 2 * size + pair % size) * side
        second = first + size * side
        a, b = swapped(read(spare, 0, side), read(rows, second, side), size)
        saving = write(spare, 0, read(rows, first, side), side)
        return emit.sequence([saving, write(rows, first, a, side), write(rows, second, b, side)])

    def prepare(rows: Var, start: int) -> tirx.Stmt:
        loading = emit.unrolled(half, lambda i: write(rows, i * side, row(start + i), side))
        rounds = (
            emit.unrolled(half // 2, lambda pair, size=1 << n: exchange(rows, size, pair))
            for n in range(half.bit_length() - 1)
        )
        return emit.sequence([loading, *rounds])

    def finish(i: Expr) -> tirx.Stmt:
        a, b = swapped(read(upper, i * side, side), read(lower, i * side, side), half)
        return emit.sequence([keep(i, a), keep(half + i, b)])

    allocations = map(emit.allocate, (upper, lower, spare))
    return emit.sequence(
        [*allocations, prepare(upper, 0), prepare(lower, half), emit.unrolled(half, finish)]
    )


def _lies_along(load: Load, axis: Var, nest: Nest) -> bool:
    """Whether it reads 32-bit neighbours along that outer axis, and not along the last."""
    offset = offset_of(load)
    used, column = variables(offset), list(nest.axes)[-1]
    is_plain = used <= {*nest.axes, *variables(loaded_buffer(load).shape)}
    if not is_plain or not used >= {axis, column} or tvm.DataType(str(load.ty)).bits != 32:
        return False
    step = simplified(substitute(offset, {axis: axis + 1}) - offset, nest.axes)
    return equals(plain(step), 1)


def transposing_loops(nest: Nest, lanes: int) -> tirx.Stmt | None:
    """For a nest without a reduction, if it reads an operand across its rows."""
    *outer, column = nest.axes
    long = [a for a, n in nest.axes.items() if isinstance(n, int) and n >= _SHORTEST_SIDE]
    # What a guard protects may lie outside its buffer.
    is_guarded = "if_then_else" in map(intrinsic_name, find_all(tvm.ir.Call, nest.value))
    if column not in long or is_guarded:
        return None
    loads = [x for x in find_all(Load, nest.value) if column not in variables(x.indices[-1:])]
    for axis in reversed(long[:-1]):
        if across := [x for x in loads if _lies_along(x, axis, nest)]:
            break
    else:
        return None
    height, width = fixed(nest.axes[axis]), fixed(nest.axes[column])
    side, others = side_within(lanes, height, width), [a for a in outer if not a.same_as(axis)]
    cells = {emit.identity(x): (x, emit.array(side * side, x.ty)) for x in across}

    def square(at: dict[Var, Extent], top: Expr, left: Expr) -> tirx.Stmt:
        def fill(load: Load, cell: Var) -> tirx.Stmt:
            def row(c: Expr) -> Expr:
                start = offset_of(substitute(load, at | {axis: top, column: left + c}))
                return read(loaded_buffer(load), start, side)

            return transpose(side, row, lambda r, vector: write(cell, r * side, vector, side))

        def element(r: Expr, c: Expr) -> tirx.Stmt:
            def turned(load: Load) -> Expr:
                found = cells.get(emit.identity(load))
                return load if found is None else read(found[1], r * side + c)

            store = tvm_ffi.structural_map(nest.store({a: a for a in nest.axes}), (Load, turned))
            return substitute(store, at | {axis: top + r, column: left + c})

        storing = emit.loop(side, lambda r: emit.vector(side, lambda c: element(r, c)))
        return emit.sequence([*(fill(*each) for each in cells.values()), storing])

    def task(indices: list[Expr]) -> tirx.Stmt:
        at, top = dict(zip(others, indices, strict=False)), overlapping(height, side, indices[-1])
        squares = emit.loop(
            -(-width // side), lambda i: square(at, top, overlapping(width, side, i))
        )
        return emit.sequence([*(emit.allocate(cell) for _, cell in cells.values()), squares])

    return emit.threads([*(nest.axes[a] for a in others), -(-height // side)], nest.work, task)
