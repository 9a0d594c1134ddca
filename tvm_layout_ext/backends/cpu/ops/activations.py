"""A matmul of two narrow integer operands that both come at run time. Each task packs its strip."""

import math

from tvm import relax, te, tirx
from tvm.ir import Expr, Var

from ....errors import Decline
from ....ir.extents import equals, estimate_elements, int64, plain, provably_equal, simplify
from ....ir.tensor import tensor, tensors
from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.stages import shape_of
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


def _with_longer_rows(x: te.Tensor, length: Expr, lanes: int) -> te.Tensor:
    """Their ends hold anything. A padding of a dynamic length would be copied lane by lane."""

    def body(inputs: list[Var], outputs: list[Var]) -> tirx.Stmt:
        (*outer, old), new = shape_of(inputs[0]), shape_of(outputs[0])[-1]

        def row(at: list[Expr]) -> tirx.Stmt:
            def piece(k: Expr, count: int) -> tirx.Stmt:
                values = read(inputs[0], at[0] * old + k, count)
                return write(outputs[0], at[0] * new + k, values, count)

            return emit.strips(old, lanes, piece)

        return emit.threads([math.prod(outer)], estimate_elements([*outer, old]) // lanes, row)

    return emit.extern("longer_rows", [x], [([*x.shape[:-1], length], x.dtype)], body)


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

    filled, left = simplify((terms + kernel.depth - 1) // kernel.depth * kernel.depth), call.args[0]
    if is_partial := not provably_equal(filled, terms):
        left = bb.emit_te(_with_longer_rows, left, int64(filled), machine.lanes("int32"))

    def matmul(left: te.Tensor, right: te.Tensor, shape: list[Expr]) -> te.Tensor:
        k = te.reduce_axis((0, left.shape[-1]), "k")

        def element(*index: Expr) -> Expr:
            a, b = _element(left, *index[:-1], k), _element(right, *index[:-2], k, index[-1])
            if is_partial:  # zeros fill the last step
                b = tirx.if_then_else(k < right.shape[-2], b, tirx.const(0, right.dtype))
            return te.sum(a.astype("int32") * b.astype("int32"), axis=k)

        return te.compute(shape, element, "matmul", attrs=product.as_attrs())

    return bb.call_te(matmul, left, call.args[1], call.ty.shape)
