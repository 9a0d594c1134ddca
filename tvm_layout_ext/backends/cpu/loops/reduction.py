"""Vector loops for a reduction in which the output's channels share no operand."""

import math

from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load
from ....ir.extents import Extent, substitute
from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.formulas import combine
from ....kernel.nests import Accumulation, Nest
from ....kernel.stages import find_all, variables
from ..machine import Machine
from .long_sums import Carry
from .window import WindowLoops


def runs_along(term: Expr, axis: Var) -> bool:
    """Whether `axis` steps through the innermost dimension of some operand."""
    return any(
        load.indices and axis in variables(load.indices[-1]) for load in find_all(Load, term)
    )


def _along_reduced_axis(nest: Nest, sums: Accumulation, lanes: int) -> tirx.Stmt:
    """With `lanes` of one, the plain loops that fit any reduction."""
    *rolled, last = sums.axes or [Var("none", "int64")]
    extent = sums.axes.get(last, 1)
    # Several vectors at a time, each a chain of its own, as long as what is left over stays short.
    vectors = extent // lanes if lanes > 1 and isinstance(extent, int) else 0
    width = lanes * (4 if vectors >= 8 and extent % (4 * lanes) == 0 else 2 if vectors >= 4 else 1)

    def element(indices: list[Expr], totals: Var) -> tirx.Stmt:
        at = dict(zip(nest.axes, indices, strict=True))
        rows = [sums.axes[axis] for axis in rolled]
        carry = Carry(sums, [*rows, (extent + width - 1) // width], totals, [(0, width)], lanes)

        def merge(count: int, other: emit.Body) -> tirx.Stmt:
            return emit.vector(
                count, lambda i: write(totals, i, combine(sums.combine, read(totals, i), other(i)))
            )

        def line(outer: list[Expr]) -> tirx.Stmt:
            known = at | dict(zip(rolled, outer, strict=True))

            def strip(start: Expr, count: int) -> tirx.Stmt:
                adding = merge(count, lambda i: substitute(sums.term, known | {last: start + i}))
                return carry.step(adding) if count == width else adding

            # What is left of a row counts as one step, and that of a lone row as none.
            row = emit.strips(extent, width, strip)
            return carry.step(row) if rolled else row

        halves = [width >> step for step in range(1, int(math.log2(width)) + 1)]
        return emit.sequence(
            [
                emit.vector(width, lambda i: write(totals, i, sums.init)),
                carry.around(emit.loops(rows, line)),
                *(merge(half, lambda i, half=half: read(totals, i + half)) for half in halves),
                emit.vector(1, lambda _: nest.store(at, read(totals, 0))),
            ]
        )

    return emit.threads(
        list(nest.axes.values()),
        nest.work,
        lambda indices: emit.local(width, sums.term.ty, lambda totals: element(indices, totals)),
    )


def _is_neutral(sums: Accumulation) -> bool:
    """Whether every lane may start from the initial value."""
    neutral: dict[type, Extent] = {tirx.Add: 0, tirx.Mul: 1}
    return sums.init.value == neutral.get(sums.combine, sums.init.value)


def reduction_loops(nest: Nest, machine: Machine) -> tirx.Stmt:
    sums = nest.accumulation
    assert sums is not None
    if nest.axes and nest.work and runs_along(sums.term, list(nest.axes)[-1]):
        return WindowLoops(nest, sums, machine).statement()
    is_contiguous = sums.axes and runs_along(sums.term, list(sums.axes)[-1])
    lanes = machine.lanes(sums.term.ty) if is_contiguous and _is_neutral(sums) else 1
    return _along_reduced_axis(nest, sums, lanes)
