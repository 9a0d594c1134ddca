"""The schedule rule for matrix products."""

from tvm import tirx

from ..machine import Machine
from ..nests import Nest
from ..product import Product
from ..rule import NestRule


class Matmul(NestRule):
    """Batched or not, down to a single row."""

    def loops(self, nest: Nest, machine: Machine) -> tirx.Stmt | None:
        product = Product.of(nest)
        is_plain = product is not None and len(product.reduction.axes) == 1
        return product.loops(machine) if product and is_plain else None
