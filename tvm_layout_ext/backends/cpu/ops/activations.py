"""A matmul of two narrow integer operands that both come at run time. Each task packs its strip."""

import math

from tvm import relax, te, tirx
from tvm.ir import Expr

from ....errors import Decline
from ....ir.extents import equals, plain, simplify
from ....ir.tensor import tensor, tensors
from ....precision.formats import INT32
from ....precision.quantized import format_of
from .. import microkernels
from ..descriptions import Product
from ..machine import Machine
from ..microkernels.record import Sizes, usual_count


def _element(x: te.Tensor, *index: Expr) -> Expr:
    """With its batch broadcast."""
    pairs = zip(index[-x.ndim :], x.shape, strict=True)
    return x(*(0 if equals(plain(extent), 1) else i for i, extent in pairs))


def lower_integer_matmul(machine: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    data, other = map(format_of, call.args)
    kernel = microkernels.choose(machine, data, other, INT32, run=0)
    if format_of(call) != INT32 or kernel is None or kernel.depth == 1:
        raise Decline("no dot product has its types")
    if not all(x.has_shape and x.rank > 1 and not x.is_empty for x in tensors([*call.args, call])):
        raise Decline("an operand is empty, a vector, or of unknown shape")
    *outer, columns = tensor(call).shape
    sides = enumerate(tensor(call.args[1]).shape[:-2], call.ty.ndim - call.args[1].ty.ndim)
    batch = [axis for axis, extent in sides if not equals(extent, 1)]
    rows = math.prod(extent for axis, extent in enumerate(outer) if axis not in batch)
    tile = kernel.tile(machine, rows, columns)
    if isinstance(terms := tensor(call.args[0]).shape[-1], int):
        sizes = Sizes(rows, usual_count(columns), 1, terms + -terms % kernel.depth, outer[-1])
        kernel = microkernels.fastest(machine, kernel, data, other, sizes)
        _, tile = kernel.plan(machine, sizes)
    product = Product("matmul", kernel.name, tile, is_packed=False, batch=batch)

    def matmul(left: te.Tensor, right: te.Tensor, shape: list[Expr]) -> te.Tensor:
        terms = plain(left.shape[-1])
        k = te.reduce_axis((0, simplify((terms + kernel.depth - 1) // kernel.depth * kernel.depth)))

        def term(x: te.Tensor, k: Expr, *index: Expr) -> Expr:
            """Zeros fill the last step."""
            value = _element(x, *index)
            return (
                value if is_whole else tirx.if_then_else(k < terms, value, tirx.const(0, x.dtype))
            )

        is_whole, given = equals(simplify(terms % kernel.depth), 0), left
        if not is_whole:
            filled = [*left.shape[:-1], k.dom.extent]
            left = te.compute(filled, lambda *index: term(given, index[-1], *index), "padded")

        def element(*index: Expr) -> Expr:
            a, b = _element(left, *index[:-1], k), term(right, k, *index[:-2], k, index[-1])
            return te.sum(a.astype("int32") * b.astype("int32"), axis=k)

        return te.compute(shape, element, "matmul", attrs=product.as_attrs())

    return bb.call_te(matmul, *call.args, call.ty.shape)
