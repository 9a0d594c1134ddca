"""Vector loops for a nest without a reduction."""

import bisect
import itertools
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import Analyzer, intrinsic_name
from ..ir.tensor import Extent, plain, substitute
from ..kernel import emit
from ..kernel.stages import conjuncts, find_all, variables
from .machine import Machine
from .nests import Nest

_LONGEST_PERIOD = 8


def _cuts(value: Expr, column: Var, extent: int) -> list[int]:
    """Where a concat or a padding changes its source. Between cuts no lane needs a branch."""
    branches = [c for c in find_all(tvm.ir.Call, value) if intrinsic_name(c) == "if_then_else"]
    conditions = [term for branch in branches for term in conjuncts(branch.args[0])]
    analyzer, cuts = Analyzer(), {0, extent}
    for condition in conditions:
        if variables(condition) == {column}:

            def holds(index: int, condition: Expr = condition) -> Any:
                return plain(analyzer.simplify(substitute(condition, {column: index})))

            first = holds(0)
            cuts.add(bisect.bisect(range(extent), False, key=lambda i: holds(i) != first))
    return sorted(cuts)


def _period(value: Expr, column: Var, extent: Extent) -> int:
    """A shuffle interleaves this many sources along the last axis."""
    remainders = find_all(tirx.FloorMod, value)
    periods = {plain(mod.b) for mod in remainders if mod.a.same_as(column)}
    periods = {p for p in periods if isinstance(p, int) and 1 < p <= _LONGEST_PERIOD}
    return min((p for p in periods if isinstance(extent, int) and extent % p == 0), default=1)


def emit_elementwise(nest: Nest, machine: Machine) -> tirx.Stmt:
    if not nest.axes:
        return nest.store({})
    *outer, column = nest.axes
    extent, lanes = nest.axes[column], machine.lanes(str(nest.buffer.dtype))
    period = _period(nest.value, column, extent)

    def run(at: dict[Var, Any], start: Any, length: Extent) -> tirx.Stmt:
        def strip(offset: Expr, count: int) -> tirx.Stmt:
            return emit.vector(count, lambda lane: nest.store(at | {column: start + offset + lane}))

        return emit.strips(length, lanes, strip)

    def row(indices: list[Expr]) -> tirx.Stmt:
        at = dict(zip(outer, indices, strict=True))
        if period > 1:  # LLVM turns the unrolled stores into shuffles

            def group(i: Expr) -> tirx.Stmt:
                return emit.sequence(
                    nest.store(at | {column: i * period + k}) for k in range(period)
                )

            return emit.loop(extent // period, group)
        if not isinstance(extent, int):
            return run(at, 0, extent)
        cuts = itertools.pairwise(_cuts(nest.value, column, extent))
        return emit.sequence(run(at, start, end - start) for start, end in cuts)

    return emit.threads([nest.axes[axis] for axis in outer], nest.work, row)
