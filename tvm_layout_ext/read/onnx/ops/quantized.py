"""Quantized operators. Those that sum do so in int32, on operands less their zero points."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm.relax import Expr, op
from typing_extensions import Unpack

from ....errors import Decline
from ....ir.extents import equals, product
from ....precision.blocks import Blocks, pack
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
from ..node import CONVERTERS, MICROSOFT, Node, Value, converts, element_type
from .nn import WindowAttributes, average_pool, convolution
from .reduce import softmax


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
@converts("QuantizeLinear", MICROSOFT)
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


def _packed(
    node: Node, x: Expr, scale: Expr, zero: Expr | None, axis: int, size: int
) -> Expr | None:
    """A constant matrix of bytes, in as few bits as its values take."""
    if x.ty.ndim != 2 or dtype_of(x) not in ("int8", "uint8"):
        return None
    given = map(node.graph.constants.array, (x, scale, like(x, 0) if zero is None else zero))
    is_transposed = axis_of(axis, 2) == 0
    arrays = [each.T if is_transposed else each for each in given if each is not None]
    if len(arrays) < 3 or not arrays[0].size:
        return None
    (values, scales, zeros), low, high = arrays, int(arrays[0].min()), int(arrays[0].max())
    blocks = Blocks(4 if high - low < 16 else 8, size, values.shape[1], (), is_transposed)
    if scales.shape != (len(values), blocks.count) or zeros.shape not in ((), scales.shape):
        raise Decline(f"its scales and zero points do not fit blocks of {size}")
    codes = pack(values.view("uint8") - np.uint8(low % 256), blocks.bits)
    return blocks.of_arrays(codes, scales, zeros.astype("float32") - low)


@converts("DequantizeLinear")
@converts("DequantizeLinear", MICROSOFT)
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
    if block_size and (packed := _packed(node, x, scale, zero, axis, block_size)) is not None:
        return cast(graph, packed, dtype)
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
    *,
    group: int = 1,
    **rest: Unpack[WindowAttributes],
) -> Expr:
    return convolution(
        node,
        _centred(node, x, x_zero, 1),
        _centred(node, weight, weight_zero, 0),
        group=group,
        **rest,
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
    *,
    group: int = 1,
    **rest: Unpack[WindowAttributes],
) -> Expr:
    total = windows.with_bias(
        node.graph,
        integer_convolution(node, x, weight, x_zero, weight_zero, group=group, **rest),
        bias,
    )
    factor = scalar(node.graph, x_scale, "float32") * _spread(node, weight_scale, total, 1)
    return _requantized(node, total, factor, scale, zero)


# ONNX Runtime's own operators: a float one between a dequantize and a quantize.


def _floats(node: Node, triples: Sequence[Expr]) -> list[Expr]:
    return [dequantize(node, *triples[i : i + 3]) for i in range(0, len(triples), 3)]


@converts("QLinearAdd QLinearMul", MICROSOFT)
def quantized_arithmetic(node: Node, *inputs: Expr) -> Expr:
    a, b = _floats(node, inputs[:6])
    return _like(node, a + b if node.operator.endswith("Add") else a * b, inputs[0], *inputs[6:])


def _like(node: Node, y: Expr, x: Expr, scale: Expr, zero: Expr | None = None) -> Expr:
    """Quantized to the type of `x`."""
    return quantize(node, emit(node.graph, y), scale, like(x, 0) if zero is None else zero)


@converts("QLinearSigmoid", MICROSOFT)
def quantized_sigmoid(node: Node, *inputs: Expr) -> Expr:
    return _like(node, op.sigmoid(dequantize(node, *inputs[:3])), inputs[0], *inputs[3:])


@converts("QLinearLeakyRelu", MICROSOFT)
def quantized_leaky_relu(node: Node, *inputs: Expr, alpha: float = 0.01) -> Expr:
    y = op.nn.leakyrelu(dequantize(node, *inputs[:3]), alpha)
    return _like(node, y, inputs[0], *inputs[3:])


@converts("QLinearSoftmax", MICROSOFT)
def quantized_softmax(node: Node, *inputs: Expr, axis: int = -1, opset: int) -> Expr:
    as_float = replace(node, operator="Softmax", opset=opset)
    y = softmax(as_float, dequantize(node, *inputs[:3]), axis=axis)
    return _like(node, y, inputs[0], *inputs[3:])


@converts("QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT)
def quantized_average(
    node: Node,
    *inputs: Expr,
    channels_last: int = 0,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **rest: Unpack[WindowAttributes],
) -> Expr:
    if channels_last:
        raise Decline("its attribute channels_last=1 is not supported")
    x = dequantize(node, *inputs[:3])
    if "Global" in node.operator:
        y = op.mean(x, list(range(2, x.ty.ndim)), True)
    else:
        y = average_pool(node, x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **rest)
    return _like(node, y, inputs[0], *inputs[3:])


@converts("QLinearConcat", MICROSOFT)
def quantized_concat(node: Node, scale: Expr, zero: Expr, *parts: Expr, axis: int) -> Expr:
    return _like(node, op.concat(_floats(node, parts), axis), parts[0], scale, zero)


@converts("QLinearWhere", MICROSOFT)
def quantized_where(node: Node, condition: Expr, *inputs: Expr) -> Expr:
    return _like(node, op.where(condition, *_floats(node, inputs[:6])), inputs[0], *inputs[6:])


@converts("QGemm", MICROSOFT)
def quantized_gemm(
    node: Node, *inputs: Expr, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero = inputs[:6]
    bias, scale, zero = [*inputs[6:], None, None, None][:3]
    a, b = (
        emit(node.graph, op.permute_dims(x)) if flips else x
        for x, flips in ((a, transA), (b, transB))
    )
    total = integer_matmul(node, a, b, a_zero, b_zero)
    factor = scalar(node.graph, a_scale, "float32") * b_scale * constant(alpha, "float32")
    y = cast(node.graph, total if bias is None else total + bias, "float32") * factor
    return y if scale is None else _like(node, y, a, scale, zero)


@converts("DynamicQuantizeLSTM", MICROSOFT)
def quantized_lstm(
    node: Node, x: Expr, w: Expr, r: Expr, *inputs: Expr, **rest: object
) -> Value | tuple[Value, ...]:
    """The data stays in float. ONNX Runtime rounds it too, in a way that its threads decide."""

    def weight(values: Expr, scale: Expr, zero: Expr) -> Expr:
        scale, zero = (
            emit(node.graph, op.reshape(p, [shape_of(p)[0], 1, -1])) for p in (scale, zero)
        )
        steps = cast(node.graph, _centred(node, values, zero, 0), "float32")
        return emit(node.graph, op.permute_dims(steps * scale, [0, 2, 1]))

    weights = weight(w, *inputs[5:7]), weight(r, *inputs[7:])
    return CONVERTERS["LSTM"](replace(node, operator="LSTM"), x, *weights, *inputs[:5], **rest)
