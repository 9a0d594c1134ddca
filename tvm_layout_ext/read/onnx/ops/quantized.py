"""Quantized operators. Those that sum do so in int32, on operands less their zero points."""

from typing import Any

import numpy as np
from tvm.relax import Expr, op

from ....ir.extents import product
from ....ir.tensor import equals
from ...parts import moving, windows
from ...parts.values import (
    along,
    arange,
    axis_of,
    cast,
    constant,
    dtype_of,
    emit,
    like,
    scalar,
    shape_of,
)
from ..node import Node, converts, element_type
from .nn import convolution


def _is_single(x: Expr) -> bool:
    return equals(product(shape_of(x)), 1)


def _spread(node: Node, values: Expr, x: Expr, axis: int, block_size: int = 0) -> Expr:
    """Scales or zero points, as they broadcast against `x`."""
    if block_size:
        blocks = op.floor_divide(
            arange(node.graph, shape_of(x)[axis]), constant(block_size, "int64")
        )
        return op.take(values, blocks, axis)
    if _is_single(values):
        return scalar(node.graph, values, dtype_of(values))
    return along(values, axis, x.ty.ndim) if values.ty.ndim == 1 else values


def _parameters(node: Node, x: Expr, scale: Expr, zero: Expr, axis: int) -> tuple[Expr, Expr, int]:
    """As Relax's operators take them."""
    if _is_single(scale) and _is_single(zero):
        return scalar(node.graph, scale, "float32"), scalar(node.graph, zero, dtype_of(zero)), -1
    axis = axis_of(axis, x.ty.ndim)
    scale, zero = (
        moving.expand(node.graph, each, [shape_of(x)[axis]])
        for each in (cast(node.graph, scale, "float32"), zero)
    )
    return scale, zero, axis


@converts("QuantizeLinear")
@converts("QuantizeLinear", "com.microsoft")
def quantize(
    node: Node,
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Expr:
    zero = constant(0, element_type(output_dtype or 2)) if zero is None else zero
    dtype, graph = dtype_of(zero), node.graph
    if block_size or not x.ty.ndim or dtype_of(x) != "float32":
        steps = op.round(
            cast(graph, x, dtype_of(scale)) / _spread(node, scale, x, axis, block_size)
        )
        offset = cast(
            graph, _spread(node, zero, x, axis, block_size * (zero.ty.ndim > 0)), "float32"
        )
        return op.astype(
            op.clip(
                cast(graph, steps, "float32") + offset,
                float(np.iinfo(dtype).min),
                float(np.iinfo(dtype).max),
            ),
            dtype,
        )
    return op.quantize(x, *_parameters(node, x, scale, zero, axis), dtype)


@converts("DequantizeLinear")
@converts("DequantizeLinear", "com.microsoft")
def dequantize(
    node: Node,
    x: Expr,
    scale: Expr,
    zero: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Expr:
    graph, dtype = node.graph, element_type(output_dtype) if output_dtype else dtype_of(scale)
    if block_size or not x.ty.ndim:
        steps = cast(graph, _centred(node, x, zero, axis, block_size), "float32")
        return cast(
            graph, steps * cast(graph, _spread(node, scale, x, axis, block_size), "float32"), dtype
        )
    return cast(
        graph,
        op.dequantize(
            x, *_parameters(node, x, scale, like(x, 0) if zero is None else zero, axis), "float32"
        ),
        dtype,
    )


@converts("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: Expr) -> tuple[Expr, ...]:
    graph, nothing = node.graph, like(x, 0)
    low, high = (
        emit(graph, op.minimum(op.min(x), nothing)),
        emit(graph, op.maximum(op.max(x), nothing)),
    )
    scale = emit(graph, op.where(op.equal(low, high), like(x, 1), (high - low) / like(x, 255)))
    zero = cast(graph, op.round(op.clip(op.negative(low) / scale, 0.0, 255.0)), "uint8")
    return quantize(node, x, scale, zero), scale, zero


def _centred(node: Node, x: Expr, zero: Expr | None, axis: int, block_size: int = 0) -> Expr:
    wide = cast(node.graph, x, "int32")
    if zero is None:
        return wide
    return emit(
        node.graph, wide - cast(node.graph, _spread(node, zero, x, axis, block_size), "int32")
    )


def _requantized(node: Node, total: Expr, factor: Expr, scale: Expr, zero: Expr) -> Expr:
    steps = cast(node.graph, total, "float32") * (
        cast(node.graph, factor, "float32") / scalar(node.graph, scale, "float32")
    )
    return quantize(node, emit(node.graph, steps), constant(1, "float32"), zero)


@converts("MatMulInteger")
def integer_matmul(
    node: Node, a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None
) -> Expr:
    return op.matmul(_centred(node, a, a_zero, -2), _centred(node, b, b_zero, -1))


@converts("ConvInteger")
def integer_convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    x_zero: Expr | None = None,
    weight_zero: Expr | None = None,
    **rest: Any,
) -> Expr:
    return convolution(
        node, _centred(node, x, x_zero, 1), _centred(node, weight, weight_zero, 0), **rest
    )


@converts("QLinearMatMul")
def quantized_matmul(
    node: Node,
    a: Expr,
    a_scale: Expr,
    a_zero: Expr,
    b: Expr,
    b_scale: Expr,
    b_zero: Expr,
    scale: Expr,
    zero: Expr,
) -> Expr:
    factors = [
        cast(node.graph, _spread(node, *each), "float32")
        for each in ((a_scale, a, -2), (b_scale, b, -1))
    ]
    return _requantized(
        node, integer_matmul(node, a, b, a_zero, b_zero), op.multiply(*factors), scale, zero
    )


@converts("QLinearConv")
def quantized_convolution(
    node: Node,
    x: Expr,
    x_scale: Expr,
    x_zero: Expr,
    weight: Expr,
    weight_scale: Expr,
    weight_zero: Expr,
    scale: Expr,
    zero: Expr,
    bias: Expr | None = None,
    **rest: Any,
) -> Expr:
    total = windows.with_bias(
        node.graph, integer_convolution(node, x, weight, x_zero, weight_zero, **rest), bias
    )
    factor = scalar(node.graph, x_scale, "float32") * _spread(node, weight_scale, total, 1)
    return _requantized(node, total, factor, scale, zero)
