"""The schedule rule for depthwise convolutions."""

from tvm import tirx

from ..machine import Machine
from ..nests import Nest
from ..rule import NestRule
from ..window import emit_reduction, runs_along


class DepthwiseConvolution(NestRule):
    """For channels last or blocked. The padding is skipped, not materialized."""

    def loops(self, nest: Nest, machine: Machine) -> tirx.Stmt | None:
        term = nest.reduction.term if nest.reduction and nest.axes else None
        if not isinstance(term, tirx.Mul):
            return None
        is_per_channel = all(runs_along(side, list(nest.axes)[-1]) for side in (term.a, term.b))
        return emit_reduction(nest, machine) if is_per_channel else None
