"""Operators that TVM lowers for one order of axes, or one range of values, only."""

import math
from collections.abc import Callable

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.ir import Expr

from ...compat import attribute_values, replace_attrs
from ...ir.extents import int64
from ...ir.tensor import tensor
from ...kernel.stages import UNFUSED
from ..attention import for_each_query
from .named_axes import relayout

_FLOAT16_MAX = float(np.finfo("float16").max)


def lower_layer_norm(
    stock: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """TVM's kernel indexes the weights as if the axes were ascending."""
    data, *weights = call.args
    axes = [axis % data.ty.ndim for axis in call.attrs.axes]
    if axes != sorted(axes):
        order = np.argsort(axes).tolist()
        weights = [bb.emit_te(topi.transpose, weight, order) for weight in weights]
        attrs = replace_attrs(call.attrs, axes=sorted(axes))
        call = bb.normalize(relax.Call(call.op, [data, *weights], attrs))
    return stock(bb, call)


def lower_rms_norm(
    stock: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """TVM's kernel is right for the last axes only, in ascending order, and not for all."""
    rank = call.ty.ndim
    axes = [axis % rank for axis in call.attrs.axes]
    if axes == list(range(rank - len(axes), rank)) and len(axes) < rank:
        return stock(bb, call)

    def rms_norm(data: te.Tensor, weight: te.Tensor) -> te.Tensor:
        dtype = "float64" if data.dtype == "float64" else "float32"
        wide = topi.cast(data, dtype)
        count = int64(math.prod(data.shape[axis] for axis in axes)).astype(dtype)
        squares = topi.sum(wide * wide, axes, keepdims=True) / count
        scaled = wide * topi.rsqrt(squares + tirx.const(call.attrs.epsilon, dtype))

        def element(*index: Expr) -> Expr:
            factor = weight(*[index[axis] for axis in axes]).astype(dtype)
            return (scaled(*index) * factor).astype(data.dtype)

        return te.compute(data.shape, element, name="rms_norm")

    return bb.call_te(rms_norm, *call.args)


def lower_grid_sample(
    stock: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    layout = call.attrs.layout
    if layout in ("NCHW", "NCDHW"):
        return stock(bb, call)

    def grid_sample(data: te.Tensor, grid: te.Tensor) -> te.Tensor:
        attrs = attribute_values(call.attrs) | {"layout": "NCHW"}
        sampled = topi.image.grid_sample(relayout(data, layout, "NCHW"), grid, **attrs)
        return relayout(sampled, "NCHW", layout)

    return bb.call_te(grid_sample, *call.args)


def _overflows(value: float, call: relax.Call) -> bool:
    """TVM refuses a float16 literal beyond the range, where a cast would give an infinity."""
    return call.ty.dtype == "float16" and _FLOAT16_MAX < abs(value) < math.inf


def lower_clip(
    stock: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    args = [
        tirx.const(arg.value * math.inf, "float32")
        if isinstance(arg, tirx.FloatImm | tirx.IntImm) and _overflows(arg.value, call)
        else arg
        for arg in call.args
    ]
    return stock(bb, relax.Call(call.op, args, call.attrs, ret_ty=call.ty))


def lower_pad(
    stock: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    if _overflows(value := call.attrs.pad_value, call):
        attrs = replace_attrs(call.attrs, pad_value=value * math.inf)
        call = relax.Call(call.op, call.args, attrs, ret_ty=call.ty)
    return stock(bb, call)


def lower_attention(
    stock: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """TVM's kernel keeps the scores, and sums, in the 16 bits of its operands. It also takes
    grouped heads of keys for as many as the queries have."""
    q, k, v, *bias = call.args
    if tensor(k).has_shape and not for_each_query(q, k).same_as(k):
        return relax.Call(call.op, [q, *(for_each_query(q, x) for x in (k, v)), *bias], call.attrs)
    if call.ty.dtype not in ("float16", "bfloat16"):
        return stock(bb, call)
    wide = relax.Call(call.op, [relax.op.astype(x, "float32") for x in call.args], call.attrs)
    return relax.op.astype(wide, call.ty.dtype)


def lower_shape_to_tensor(
    stock: Callable[..., relax.Expr], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """FuseTIR raises on a kernel that has a symbol among its values, but in none of its shapes."""
    values = call.args[0].ty.values
    if values is None or all(isinstance(value, tirx.IntImm) for value in values):
        return stock(bb, call)

    def kernel(extents: list[Expr]) -> te.Tensor:
        def element(axis: Expr) -> Expr:
            value = int64(0)
            for index, extent in enumerate(extents):
                value = tirx.if_then_else(axis == index, extent.astype("int64"), value)
            return value

        return te.compute([int64(len(extents))], element, name="shape_to_tensor")

    return bb.call_te(
        kernel, list(values), primfunc_name_hint="shape_to_tensor", primfunc_attrs=UNFUSED
    )
