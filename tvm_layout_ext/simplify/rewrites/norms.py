"""Batch norm for inference becomes weights, and a group norm is put together from its parts."""

import numpy as np
from tvm import relax

from ...ir.extents import provably_equal, reshape
from ...ir.operators import CONVOLUTIONS
from ...ir.requirements import requirements
from ...ir.tensor import op_name, tensor
from ..builder import Builder
from ..patterns import Op, replaces, require, with_args

_CONVOLUTION = Op(" ".join(CONVOLUTIONS), named="conv")


def _along(vector: relax.Expr, axis: int, rank: int) -> relax.Expr:
    return relax.op.expand_dims(vector, [other for other in range(rank) if other != axis % rank])


def _scale_and_shift(graph: Builder, call: relax.Call) -> tuple[relax.Expr, relax.Expr]:
    (data, gamma, beta, mean, variance), attrs = call.args, call.attrs
    require(not attrs.training, "in training mode it uses the statistics of the batch")
    require(data.ty.ndim >= 0, "its rank is unknown")
    dtype = tensor(data).dtype
    deviation = relax.op.sqrt(variance + relax.const(attrs.epsilon, dtype))
    scale = graph.emit((gamma if attrs.scale else relax.const(1, dtype)) / deviation)
    shift = graph.emit((beta if attrs.center else relax.const(0, dtype)) - mean * scale)
    return scale, _along(shift, attrs.axis, data.ty.ndim)


@replaces(Op("nn.batch_norm", _CONVOLUTION), Op("nn.batch_norm", Op("add", _CONVOLUTION, "bias")))
def batch_norm_into_convolution(
    graph: Builder, call: relax.Call, conv: relax.Expr, bias: relax.Expr | None = None
) -> relax.Expr:
    """For inference, along the convolution's channels, if the constant scale is finite."""
    data, convolution = call.args[0], graph.source(conv)
    (x, weight), attrs = convolution.args, convolution.attrs
    require(max(graph.uses[data], graph.uses[conv]) <= 1, "the convolution has other readers")
    weights = [weight, *call.args[1:], *([] if bias is None else [bias])]
    require(all(map(graph.constants.is_constant, weights)), "its weights are not constant")
    require((attrs.out_layout + attrs.kernel_layout).isalpha(), "the convolution is blocked")
    rank, axis, outputs = data.ty.ndim, call.attrs.axis, attrs.kernel_layout.index("O")
    require(conv.ty == data.ty and tensor(weight).dtype == tensor(data).dtype, "the types differ")
    require(attrs.out_layout.index("C") == axis % rank, "it does not act along the channels")
    require(tensor(weight).shape[outputs] == tensor(data).shape[axis], "groups share the weight")

    scale, shift = _scale_and_shift(graph, call)
    factors = graph.constants.array(scale)
    # The infinite terms of a sum would cancel to NaN, where its product with infinity does not.
    require(factors is not None and np.isfinite(factors).all(), "its scale is not finite")
    scaled = relax.Call(convolution.op, [x, weight * _along(scale, outputs, rank)], attrs)
    shift = shift if bias is None else shift + bias * _along(scale, axis, rank)
    return relax.Tuple([scaled + shift, *call.args[3:]])


@replaces(Op("nn.batch_norm", "x"))
def batch_norm(graph: Builder, call: relax.Call, x: relax.Expr) -> relax.Expr:
    """For inference. It rounds as ONNX Runtime does, which computes the same scale and shift."""
    scale, shift = _scale_and_shift(graph, call)
    return relax.Tuple([x * _along(scale, call.attrs.axis, x.ty.ndim) + shift, *call.args[3:]])


@replaces(Op("reshape", Op("nn.instance_norm", Op("reshape", "x", named="grouped"), named="norm")))
def group_norm(
    graph: Builder, call: relax.Call, x: relax.Expr, grouped: relax.Expr, norm: relax.Expr
) -> relax.Expr:
    """If each instance holds whole channels of one image. No layout would pass the reshapes."""
    data, rows, attrs = tensor(x), tensor(grouped), graph.source(norm).attrs
    require(data.has_shape and data.rank > 2 and call.ty == x.ty, "it does not restore the shape")
    require(
        rows.has_shape and attrs.channel_axis == 1 and list(attrs.axes) == [*range(2, rows.rank)],
        "it is not over all but the first two axes",
    )
    (batch, channels), groups = data.shape[:2], rows.shape[1]
    is_fixed = isinstance(channels, int) and isinstance(groups, int) and channels and groups
    require(
        is_fixed and channels % groups == 0 and provably_equal(batch, rows.shape[0]),
        "its instances are no groups of channels",
    )
    require(not requirements(graph.source(grouped)), "its reshape checks its extents")
    weights = list(graph.source(norm).args)[1:]
    require(all(tensor(w).shape == (groups,) for w in weights), "its weights broadcast")
    gamma, beta = (relax.op.repeat(w, channels // groups, 0) for w in weights)
    return relax.op.nn.group_norm(x, gamma, beta, groups, 1, [*range(2, data.rank)], attrs.epsilon)


@replaces(Op("multiply add", Op("nn.group_norm", "x", "gamma", "beta", named="norm"), "weight"))
def group_norm_weight(
    graph: Builder,
    call: relax.Call,
    x: relax.Expr,
    gamma: relax.Expr,
    beta: relax.Expr,
    norm: relax.Expr,
    weight: relax.Expr,
) -> relax.Expr:
    """If it lies along the channels, and takes the place of the norm's own ones or zeros."""
    inner, is_scale = graph.source(norm), op_name(call) == "relax.multiply"
    require(graph.uses[norm] <= 1 and call.ty == norm.ty, "the norm is read, or broadcast")
    channels, rank = tensor(gamma).elements, tensor(norm).rank
    along = [channels if axis == inner.attrs.channel_axis else 1 for axis in range(rank)]
    require(
        graph.constants.is_constant(weight)
        and [*[1] * rank, *tensor(weight).shape][-rank:] == along,
        "it is no constant for each channel",
    )
    for own, neutral in [(beta, 0), (gamma, 1)][: 1 + is_scale]:
        values = graph.constants.array(own)
        require(values is not None and (values == neutral).all(), "the norm has its own weight")
    vector = reshape(weight, [channels])
    return with_args(inner, [x, vector, beta] if is_scale else [x, gamma, vector])


REWRITES = [batch_norm_into_convolution, batch_norm, group_norm, group_norm_weight]
