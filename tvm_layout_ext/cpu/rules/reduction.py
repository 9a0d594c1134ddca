"""The schedule rule for pools and reductions."""

from tvm import tirx

from ..machine import Machine
from ..nests import Nest
from ..rule import NestRule
from ..window import emit_reduction


class Reduction(NestRule):
    """Sums, products, maxima and minima, also inside softmax and the norms."""

    def loops(self, nest: Nest, machine: Machine) -> tirx.Stmt | None:
        return emit_reduction(nest, machine) if nest.reduction else None
