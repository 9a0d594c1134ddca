"""The schedule rule for dense and grouped convolutions."""

from tvm import tirx

from ..machine import Machine
from ..nests import Nest
from ..product import Product
from ..rule import NestRule


class Convolution(NestRule):
    """Any rank, stride and dilation, transposed too. Fastest with the channels last."""

    def loops(self, nest: Nest, machine: Machine) -> tirx.Stmt | None:
        product = Product.of(nest)
        is_windowed = product is not None and len(product.reduction.axes) > 1
        return product.loops(machine) if product and is_windowed else None
