"""Work done once, at compile time: constant expressions and batch norm."""

import collections
import functools

import tvm
from tvm import relax

from ..ir.bindings import Scope, all_bindings, functions, rewrite_calls, updated
from ..ir.constants import fold
from ..ir.tensor import op_name, tensor
from ..layout.requests import CONVOLUTIONS

# External code generators look for quantized weights.
_NEVER_FOLDED = {"relax.dequantize"}


def _fold_call(call: relax.Call, _: Scope) -> relax.Expr | None:
    return None if op_name(call) in _NEVER_FOLDED else fold(call)


def fold_constants(mod: tvm.IRModule) -> tvm.IRModule:
    return updated(mod, {name: rewrite_calls(mod, f, _fold_call) for name, f in functions(mod)})


def _along(vector: relax.Expr, axis: int, rank: int) -> relax.Expr:
    return relax.op.expand_dims(vector, [other for other in range(rank) if other != axis % rank])


def _scaled(
    data: relax.Expr, scale: relax.Expr, axis: int, scope: Scope, uses: collections.Counter
) -> tuple[relax.Expr, relax.Expr | None]:
    """`data * scale` and an addend, with the scale moved into a convolution's weight if it can."""
    rank = data.ty.ndim

    def sole_source(var: relax.Expr) -> relax.Expr:
        return scope.builder.lookup_binding(var) if uses[var] == 1 else var

    conv, bias = sole_source(data), None
    if op_name(conv) == "relax.add" and scope.constants.is_constant(conv.args[1]):
        conv, bias = sole_source(conv.args[0]), conv.args[1]
    if op_name(conv) in CONVOLUTIONS and scope.constants.is_constant(conv.args[1]):
        attrs, weight = conv.attrs, conv.args[1]
        outputs = attrs.kernel_layout.index("O")
        if (
            (attrs.out_layout + attrs.kernel_layout).isalpha()
            and conv.ty == data.ty
            and attrs.out_layout.index("C") == axis % rank
            and tensor(weight).shape[outputs] == tensor(data).shape[axis]
            and tensor(weight).dtype == tensor(data).dtype
        ):
            weight = weight * _along(scale, outputs, rank)
            addend = None if bias is None else bias * _along(scale, axis, rank)
            return relax.Call(conv.op, [conv.args[0], weight], attrs), addend
    return data * _along(scale, axis, rank), None


def _decompose(uses: collections.Counter, call: relax.Call, scope: Scope) -> relax.Expr | None:
    # In training mode it uses the statistics of the batch.
    if op_name(call) != "relax.nn.batch_norm" or call.attrs.training:
        return None
    (data, gamma, beta, mean, variance), attrs = call.args, call.attrs
    if data.ty.ndim < 0:
        return None
    emit, dtype = scope.builder.emit, tensor(data).dtype
    deviation = relax.op.sqrt(variance + relax.const(attrs.epsilon, dtype))
    scale = emit((gamma if attrs.scale else relax.const(1, dtype)) / deviation)
    shift = emit((beta if attrs.center else relax.const(0, dtype)) - mean * scale)
    is_known = all(map(scope.constants.is_constant, call.args[1:]))
    scaled, addend = _scaled(data, scale, attrs.axis, scope, uses if is_known else type(uses)())
    shift = _along(shift, attrs.axis, data.ty.ndim)
    return relax.Tuple([scaled + (shift if addend is None else shift + addend), mean, variance])


def fold_batch_norm(mod: tvm.IRModule) -> tvm.IRModule:
    """Batch norm for inference becomes a scale and a shift, or a convolution's weight and bias."""

    def rewrite(func: relax.Function) -> relax.Function:
        values = [binding.value for binding in all_bindings(func)] + [func.body.body]
        uses = collections.Counter(v for value in values for v in relax.analysis.free_vars(value))
        return rewrite_calls(mod, func, functools.partial(_decompose, uses))

    return updated(mod, {name: rewrite(func) for name, func in functions(mod)})
