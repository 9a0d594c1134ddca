"""Small builders for the loops that the rules generate."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm_ffi
from tvm import te, tirx
from tvm.ir import Expr, Var

from ..ir.extents import Extent, equals, int64, plain, size_hint
from .lanes import Lanes
from .stages import find_all

Kind = tirx.ForKind
Body = Callable[..., tirx.Stmt]

# Below this many operations, waking the other threads costs more than it saves.
_LEAST_PARALLEL_WORK = 1 << 14
# Work is cut up for this many. Tasks of even size need one for each, and others several.
MOST_THREADS = 16
_ROWS_PER_THREAD = 3
_UNROLLED_TO_SPILLS = range(4, 65)


def sequence(statements: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = [s for one in statements for s in (one.seq if isinstance(one, tirx.SeqStmt) else [one])]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)


def loop(extent: Extent, body: Body, kind: Any = Kind.SERIAL, start: Any = 0) -> tirx.Stmt:
    extent = plain(extent)
    if equals(extent, 1):
        return body(int64(start))
    if equals(extent, 0):
        return sequence([])
    var = Var("i", "int64")
    return tirx.For(var, int64(0), int64(extent), kind, body(var + start))


def loops(extents: Sequence[Extent], body: Body) -> tirx.Stmt:
    """`body` takes the list of indices."""
    if not extents:
        return body([])
    return loop(extents[0], lambda i: loops(extents[1:], lambda rest: body([i, *rest])))


def unrolled(extent: int, body: Body) -> tirx.Stmt:
    """TVM writes it out after most of its passes, which keeps them quick."""
    return loop(extent, body, Kind.UNROLLED)


def vector(count: int, body: Body) -> tirx.Stmt:
    lanes = Lanes(count)
    return lanes.loops(body(lanes.lane))


def unravel(index: Any, extents: Sequence[Extent]) -> list[Expr]:
    indices, outermost = [], next((i for i, e in enumerate(extents) if not equals(e, 1)), 0)
    for position, extent in reversed(list(enumerate(extents))):
        if equals(extent, 1) or position == outermost:
            indices.append(int64(0 if equals(extent, 1) else index))
        else:
            # Dividing by a symbol, TVM would otherwise allow for negative numbers.
            whole = (
                index // extent if isinstance(extent, int) else tirx.truncdiv(int64(index), extent)
            )
            indices.append(
                int64(
                    index % extent
                    if isinstance(extent, int)
                    else tirx.truncmod(int64(index), extent)
                )
            )
            index = whole
    return indices[::-1]


def threads(
    extents: Sequence[Extent], work: int | None, body: Body, is_coarse: bool = False
) -> tirx.Stmt:
    """Like `loops`, shared among threads. `work` is the whole nest's count of operations.

    Coarse tasks are all shared out as one range, for the most even shares.
    """
    if (
        work is not None
        and work < _LEAST_PARALLEL_WORK
        and all(isinstance(n, int) for n in extents)
    ):
        return loops(extents, body)
    # Fuse as few as give every thread a share, since each fused index costs a division.
    counts = itertools.accumulate((size_hint(n).least for n in extents), operator.mul)
    fused = next(
        (n for n, count in enumerate(counts, 1) if count >= MOST_THREADS * _ROWS_PER_THREAD),
        len(extents),
    )
    shared, inner = (extents, []) if is_coarse else (extents[:fused], extents[fused:])
    return loop(
        math.prod(shared),
        lambda i: named(
            unravel(i, shared), lambda outer: loops(inner, lambda rest: body([*outer, *rest]))
        ),
        Kind.PARALLEL,
    )


def named(indices: Sequence[Extent], body: Body) -> tirx.Stmt:
    """`body` takes the indices from an array, so that TVM does not simplify them at each use."""
    compound = [
        i for i, index in enumerate(indices) if not isinstance(int64(index), Var | tirx.IntImm)
    ]
    if not compound:
        return body(list(map(int64, indices)))

    def with_cells(cells: Var) -> tirx.Stmt:
        read = [
            load(cells, [i]) if i in compound else int64(index) for i, index in enumerate(indices)
        ]
        return sequence([*(store(cells, [i], indices[i]) for i in compound), body(read)])

    return local(len(indices), "int64", with_cells)


def even_share(part: Expr, parts: Extent, count: Extent, body: Body) -> tirx.Stmt:
    """`body(first, length)` for one of so many parts of a range."""
    first, end = (tirx.truncdiv(int64(n * count), int64(parts)) for n in (part, part + 1))
    return named([first, end - first], lambda share: body(*share))


def strips(extent: Extent, width: int, body: Body) -> tirx.Stmt:
    """`body(start, count)` over whole strips of an axis, then over what is left."""
    extent = plain(extent)
    whole = loop(extent // width, lambda i: body(i * width, width))
    start = extent // width * width
    if not isinstance(extent, int):
        return sequence([whole, loop(extent - start, lambda i: body(i, 1), start=start)])
    return sequence([whole, body(int64(start), extent - start)]) if extent > start else whole


def vectors(count: int, lanes: int, body: Body) -> tirx.Stmt:
    """`body(index)` for `count` elements, as vectors that are written out one by one."""

    def piece(offset: int) -> tirx.Stmt:
        return vector(min(lanes, count - offset), lambda lane: body(offset + lane))

    return sequence(map(piece, range(0, count, lanes)))


def array(size: Extent, dtype: object) -> Var:
    """Never empty, which TVM's pool cannot give."""
    return tirx.decl_buffer([tirx.max(int64(size), int64(1))], dtype, "local", layout=None)


def allocate(buffer: Var, volatile: bool = False) -> tirx.Stmt:
    """For the rest of the enclosing sequence."""
    return tirx.AllocBuffer(buffer, {"tirx.volatile": True} if volatile else {})


def on_stack(buffer: Var) -> tirx.Stmt:
    """Allocates an array of a few KiB, for which a short task cannot afford to ask TVM's pool."""
    return tirx.AllocBuffer(buffer, {"disable_lower_builtin": tirx.IntImm("bool", 1)})


def local(size: Extent, dtype: Any, body: Body, volatile: bool = False) -> tirx.Stmt:
    """`body` takes an array. LLVM keeps it in registers if it is under 1 KiB and its indices are
    constant. A larger one comes from TVM's pool for the thread.
    """
    buffer = array(size, dtype)
    return sequence([allocate(buffer, volatile), body(buffer)])


def hidden(extent: Extent, body: Body, short: range = _UNROLLED_TO_SPILLS) -> tirx.Stmt:
    """`body` takes a loop's extent in a form that LLVM cannot see through.

    LLVM would unroll a short loop completely, hoist all its loads, and spill them.
    """
    if not isinstance(extent, int) or extent not in short:
        return body(extent)

    def read_back(cell: Var) -> tirx.Stmt:
        count = Var("count", "int64")
        write = store(cell, [0], tirx.const(extent, "int32"))
        return sequence([write, tirx.Bind(count, cell[0].astype("int64")), body(count)])

    # TVM never shares the memory of a 32-bit cell, which would make other arrays volatile too.
    return local(1, "int32", read_back, volatile=True)


def store(buffer: Var, indices: Sequence[Any], value: Expr) -> tirx.Stmt:
    return tirx.BufferStore(buffer, value, list(map(int64, indices)))


def load(buffer: Var, indices: Sequence[Any]) -> Expr:
    return buffer[tuple(map(int64, indices))]


def when(conditions: Sequence[Expr], body: tirx.Stmt) -> tirx.Stmt:
    return tirx.IfThenElse(tirx.all(*conditions), body, None) if conditions else body


def identity(node: Expr) -> tuple[int, ...]:
    """Equal for expressions that are spelt alike, of the very same variables."""
    return tvm_ffi.structural_hash(node), *map(hash, find_all(Var, node))


def register_tile(
    shape: tuple[int, int], lanes: int, init: Expr, accumulate: Body, finish: Body
) -> tirx.Stmt:
    """`accumulate` takes an array per row; `finish(row, column, total)` stores one element."""
    height, width = shape

    def each_element(sums: list[Var], body: Body) -> tirx.Stmt:
        rows = enumerate(sums)
        return sequence(vectors(width, lanes, functools.partial(body, *row)) for row in rows)

    def with_rows(sums: list[Var]) -> tirx.Stmt:
        if len(sums) < height:
            return local(-(-width // lanes) * lanes, init.ty, lambda row: with_rows([*sums, row]))
        start = each_element(sums, lambda _, row, column: store(row, [column], init))
        end = each_element(sums, lambda r, row, column: finish(r, column, load(row, [column])))
        return sequence([start, accumulate(sums), end])

    return with_rows([])


def extern(
    name: str,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[tuple[Sequence[Extent], Any]],
    body: Body,
) -> Any:
    """`body` takes the buffers of the inputs, and of the outputs, each a shape and a type."""

    def buffers(types: Iterable[tuple[Sequence[Extent], Any]]) -> list[Var]:
        return [tirx.decl_buffer(list(map(int64, s)), t, name, layout=None) for s, t in types]

    ins, outs = buffers((x.shape, x.dtype) for x in inputs), buffers(outputs)
    unused_shapes = [[1]] * len(outs)  # te.extern would misread an empty one
    return te.extern(unused_shapes, list(inputs), body, name, in_buffers=ins, out_buffers=outs)
