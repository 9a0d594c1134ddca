"""Convolutions, pools and norms."""

import functools
from collections.abc import Sequence
from typing import TypedDict

from tvm import relax
from tvm.relax import Expr, op
from typing_extensions import Unpack

from ....errors import Decline
from ....ir import extents as ex
from ....ir.extents import Extent
from ...parts import moving, windows
from ...parts.values import (
    arange,
    cast,
    computing_type,
    dtype_of,
    emit,
    extents,
    like,
    scalar,
    shape_of,
)
from ...parts.windows import Sliding
from ..node import Node, converts, in_full_precision

Ints = Sequence[int]


class WindowAttributes(TypedDict, total=False):
    """Those that all windowed operators share."""

    kernel_shape: Sequence[Extent]
    strides: Ints
    dilations: Ints
    pads: Ints
    auto_pad: str


def _halves(window: Sliding, totals: Sequence[Extent], is_upper: bool) -> Sliding:
    small = [ex.simplify(total // 2) for total in totals]
    large = [ex.simplify(total - half) for total, half in zip(totals, small, strict=True)]
    return (
        window._replace(before=small, after=large)
        if is_upper
        else window._replace(before=large, after=small)
    )


def sliding(x: Expr, attributes: WindowAttributes, weight: Expr | None = None) -> Sliding:
    for name, value in attributes.items():
        if name not in WindowAttributes.__annotations__:
            raise Decline(f"its attribute {name}={value!r} is not supported")
    taps = attributes.get("kernel_shape", ()) if weight is None else shape_of(weight)[2:]
    rank, auto_pad = len(taps), attributes.get("auto_pad") or "NOTSET"
    if rank != x.ty.ndim - 2:
        raise Decline(f"its window has {rank} axes, but its data has rank {x.ty.ndim}")
    pads = list(attributes.get("pads", ()) if auto_pad == "NOTSET" else ()) or [0] * 2 * rank
    strides, dilations = attributes.get("strides"), attributes.get("dilations")
    window = Sliding(taps, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(shape_of(x)[2:], window.strides, window.reach, strict=True)
    totals = [ex.greatest(reach - 1 - (extent - 1) % stride, 0) for extent, stride, reach in axes]
    return _halves(window, totals, auto_pad == "SAME_UPPER")


@converts("Conv")
def convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    group: int = 1,
    **rest: Unpack[WindowAttributes],
) -> Expr:
    window = sliding(x, rest, weight)
    return windows.with_bias(
        node.graph, windows.convolve(node.graph, x, weight, window, group), bias
    )


@converts("ConvTranspose")
def transposed_convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **rest: Unpack[WindowAttributes],
) -> Expr:
    auto_pad, sizes = rest.get("auto_pad", "NOTSET"), shape_of(x)[2:]
    window = sliding(x, {**rest, "auto_pad": "NOTSET"}, weight)
    extra: Sequence[Extent] = output_padding or [0] * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(sizes) :] or [
            n * s for n, s in zip(sizes, window.strides, strict=True)
        ]
        axes = zip(sizes, window.strides, window.reach, extra, wanted, strict=True)
        totals = [
            ex.simplify((n - 1) * stride + reach + more - size)
            for n, stride, reach, more, size in axes
        ]
        # A result that is to be larger grows at its end.
        extra = (
            [
                ex.simplify(more + ex.greatest(-total, 0))
                for more, total in zip(extra, totals, strict=True)
            ]
            if output_shape
            else extra
        )
        window = _halves(
            window, [ex.greatest(total, 0) for total in totals], auto_pad == "SAME_UPPER"
        )
    y = windows.convolve_transposed(node.graph, x, weight, window, group, extra)
    return windows.with_bias(node.graph, y, bias)


@converts("MaxPool")
def max_pool(
    node: Node,
    x: Expr,
    *,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **rest: Unpack[WindowAttributes],
) -> tuple[Expr, ...]:
    graph, window, (batch, channels, *sizes) = node.graph, sliding(x, rest), shape_of(x)
    y = windows.max_pool(graph, x, window, _rounds_up(ceil_mode, rest))
    if not any(node.wanted[1:]):
        return (y,)
    places = windows.places_of_maxima(graph, x, window, shape_of(y)[2:], bool(storage_order))
    planes = arange(graph, ex.product([batch, channels])) * scalar(graph, ex.product(sizes))
    return y, places + moving.reshape(
        graph, emit(graph, planes), [batch, channels] + [1] * len(sizes)
    )


def _rounds_up(ceil_mode: int, attributes: WindowAttributes) -> bool:
    return bool(ceil_mode) and not attributes.get("auto_pad", "").startswith("SAME")


@converts("AveragePool")
def average_pool(
    node: Node,
    x: Expr,
    *,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **rest: Unpack[WindowAttributes],
) -> Expr:
    window, rounds_up = sliding(x, rest), _rounds_up(ceil_mode, rest)
    # ONNX's reference counts what overhangs the padding; ONNX Runtime and PyTorch do not. Without
    # dilations, which PyTorch lacks, the exporter settles what is meant.
    if rounds_up and count_include_pad and set(window.dilations) != {1}:
        raise Decline(
            "with dilations, ceil_mode and count_include_pad together, ONNX and ONNX Runtime "
            "disagree on the divisor; pad explicitly, or set count_include_pad=0"
        )
    return windows.average_pool(node.graph, x, window, rounds_up, bool(count_include_pad))


@converts("LpPool")
@in_full_precision
def lp_pool(
    node: Node, x: Expr, *, ceil_mode: int = 0, p: float = 2, **rest: Unpack[WindowAttributes]
) -> Expr:
    powers = emit(node.graph, op.power(op.abs(x), like(x, p)))
    return op.power(
        windows.sum_pool(node.graph, powers, sliding(x, rest), _rounds_up(ceil_mode, rest)),
        like(x, 1 / p),
    )


@converts("MaxUnpool")
def max_unpool(
    node: Node,
    x: Expr,
    indices: Expr,
    output_shape: Expr | None = None,
    **rest: Unpack[WindowAttributes],
) -> Expr:
    graph, window = node.graph, sliding(x, rest)
    axes = zip(
        shape_of(x)[2:], window.strides, window.reach, window.before, window.after, strict=True
    )
    shape = [
        *shape_of(x)[:2],
        *(ex.simplify((n - 1) * s + reach - a - b) for n, s, reach, a, b in axes),
    ]
    shape = shape if output_shape is None else extents(graph, output_shape)
    flat = [moving.reshape(graph, each, [-1]) for each in (indices, x)]
    filled = op.scatter_elements(moving.full(graph, [ex.product(shape)], like(x, 0)), *flat)
    return moving.reshape(graph, emit(graph, filled), shape)


@converts("BatchNormalization")
def batch_norm(
    node: Node,
    x: Expr,
    *weights: Expr,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_test: int = 0,
    training_mode: int = 0,
) -> Expr:
    is_implied = not is_test if node.opset < 7 else node.opset < 14 and len(node.wanted) > 1
    if training_mode or is_implied:
        raise Decline("it is in training mode; export the model for inference")
    dtype = dtype_of(x) if all(dtype_of(w) == dtype_of(x) for w in weights) else computing_type(x)
    operands = [cast(node.graph, operand, dtype) for operand in (x, *weights)]
    normal = op.nn.batch_norm(*operands, axis=1, epsilon=epsilon, training=False)
    return cast(node.graph, relax.TupleGetItem(normal, 0), dtype_of(x))


@converts("InstanceNormalization")
def instance_norm(_: Node, x: Expr, scale: Expr, bias: Expr, *, epsilon: float = 1e-5) -> Expr:
    return op.nn.instance_norm(x, scale, bias, 1, list(range(2, x.ty.ndim)), epsilon)


@converts("GroupNormalization")
def group_norm(node: Node, x: Expr, *weights: Expr, num_groups: int, epsilon: float = 1e-5) -> Expr:
    if node.opset < 21:  # one weight for each group
        weights = tuple(op.repeat(weight, shape_of(x)[1] // num_groups, 0) for weight in weights)
    return op.nn.group_norm(x, *weights, num_groups, 1, list(range(2, x.ty.ndim)), epsilon)


@converts("LpNormalization")
@in_full_precision
def lp_norm(_: Node, x: Expr, *, axis: int = -1, p: int = 2) -> Expr:
    norm = op.sum(op.abs(x), axis, True) if p == 1 else op.sqrt(op.sum(x * x, axis, True))
    return op.where(op.equal(norm, like(x, 0)), like(x, 0), x / norm)


@converts("LRN")
@in_full_precision
def local_response_norm(
    node: Node, x: Expr, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Expr:
    graph, channels = node.graph, shape_of(x)[1]
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ty.ndim)]
    squares = moving.pad(graph, emit(graph, x * x), widths, "constant", 0)
    total = functools.reduce(
        op.add, [moving.between(graph, squares, 1, n, n + channels) for n in range(size)]
    )
    return x / op.power(total * like(x, alpha / size) + like(x, bias), like(x, beta))
