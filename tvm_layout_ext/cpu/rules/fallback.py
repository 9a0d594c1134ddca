"""The schedule rule for copies and elementwise kernels."""

from tvm import tirx

from ..elementwise import emit_elementwise
from ..machine import Machine
from ..nests import Nest
from ..rule import NestRule


class Fallback(NestRule):
    """Tile, gather, slice, concat and the like. It fits nearly every kernel, so apply it last."""

    def loops(self, nest: Nest, machine: Machine) -> tirx.Stmt | None:
        return None if nest.reduction else emit_elementwise(nest, machine)
