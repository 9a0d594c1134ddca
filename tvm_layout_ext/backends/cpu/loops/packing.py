"""Loops that lay out one strip of a run-time operand as a microkernel reads it."""

import functools
from collections.abc import Callable

from tvm import tirx
from tvm.ir import Expr, Var

from ....ir.extents import Extent
from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.formulas import let
from ..microkernels import Microkernel


def pack_strip(
    kernel: Microkernel,
    packed: Var,
    steps: Extent,
    width: int,
    count: Extent,
    element: Callable[[Expr, Expr], Expr],
) -> tirx.Stmt:
    """`element(term, column)` is read for the first `count` columns. The others are zeros."""
    depth, own = kernel.depth, kernel.right
    dtype = own.dtype if depth == 1 else f"uint{depth * own.bits}"

    def word(step: Expr, column: Expr) -> Expr:
        """One step's terms as one number, so that vectors of columns interleave by shifts."""
        first, *rest = (element(step * depth + k, column).astype(own.dtype) for k in range(depth))
        if not rest:
            return first
        # Named, since a term of padding folds to 0, which TVM reinterprets only as a pointer.
        as_bits = functools.partial(tirx.reinterpret, f"uint{own.bits}")
        total, *parts = (let(x, as_bits).astype(dtype) for x in (first, *rest))
        for place, part in enumerate(parts, 1):
            total |= part << tirx.const(place * own.bits, dtype)
        return total

    def put(at: Expr, lanes: int, value: emit.Body) -> tirx.Stmt:
        if depth == 1:
            return emit.vector(lanes, lambda lane: write(packed, at + lane, value(lane)))
        words, terms = emit.array(lanes, dtype), lanes * depth
        apart = tirx.reinterpret(f"{own.dtype}x{terms}", read(words, 0, lanes))
        filling = emit.vector(lanes, lambda lane: write(words, lane, value(lane)))
        return emit.sequence(
            [emit.allocate(words), filling, write(packed, at * depth, apart, terms)]
        )

    def one_step(step: Expr) -> tirx.Stmt:
        def copy(column: Expr, lanes: int) -> tirx.Stmt:
            return put(step * width + column, lanes, lambda lane: word(step, column + lane))

        def clear(column: Expr) -> tirx.Stmt:
            return put(step * width + column, 1, lambda _: tirx.const(0, dtype))

        clearing = emit.loop(width - count, clear, start=count)
        return emit.sequence([emit.strips(count, kernel.lanes, copy), clearing])

    return emit.loop(steps, one_step)
