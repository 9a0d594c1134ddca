"""Norms over the last axes, alone or with the sum that comes before them."""

from onnx import TensorProto
from tvm.relax import Expr, op

from ....simplify.builder import Builder
from ...parts import moving
from ...parts.values import axis_of, cast, computing_type, dtype_of, emit, like, shape_of
from ..node import MICROSOFT, Node, UseDefinition, converts


def normalized(
    graph: Builder,
    x: Expr,
    scale: Expr,
    bias: Expr | None,
    epsilon: float,
    axis: int = -1,
    is_centred: bool = True,
) -> Expr:
    """In the type of `x`, with sums in float32 at least. Only a centred norm has a bias."""
    axes = list(range(axis_of(axis, x.ty.ndim), x.ty.ndim))
    weights = [scale, like(x, 0) if bias is None else bias][: 1 + is_centred]
    weights = [cast(graph, weight, dtype_of(x)) for weight in weights]
    if any(weight.ty.ndim > len(axes) for weight in weights):  # they differ between rows
        y = normalized(graph, x, like(x, 1), None, epsilon, axis, is_centred) * weights[0]
        return emit(graph, y if bias is None else y + weights[1])
    weights = [moving.expand(graph, weight, shape_of(x)[axes[0] :]) for weight in weights]
    norm = op.nn.layer_norm if is_centred else op.nn.rms_norm
    return emit(graph, norm(x, *weights, axes, epsilon))


@converts("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(
    node: Node,
    x: Expr,
    scale: Expr,
    bias: Expr | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Expr:
    """The result has the type of the scale. `stash_type` is the least precision of the sums."""
    graph, is_centred = node.graph, node.operator == "LayerNormalization"
    if any(node.wanted[1:]) and is_centred:
        raise UseDefinition
    if stash_type == TensorProto.DOUBLE or dtype_of(scale) == "float64":
        x = cast(graph, x, "float64")
    elif dtype_of(x) != dtype_of(scale):
        x = cast(graph, x, computing_type(x))
    return cast(
        graph, normalized(graph, x, scale, bias, epsilon, axis, is_centred), dtype_of(scale)
    )


@converts("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_layer_norm(
    node: Node, x: Expr, skip: Expr, scale: Expr, *biases: Expr | None, epsilon: float = 1e-12
) -> tuple[Expr | None, ...]:
    """The norm reads the sum before that is rounded to 16 bits, in which it might overflow."""
    graph, wide, is_centred = node.graph, computing_type(x), "Simplified" not in node.operator
    after, before = [*([] if is_centred else [None]), *biases, None, None][:2]
    total = cast(graph, x, wide) + cast(graph, skip, wide)
    total = emit(graph, total if before is None else total + cast(graph, before, wide))
    y = normalized(graph, total, scale, after, epsilon, is_centred=is_centred)
    return cast(graph, y, dtype_of(x)), None, None, cast(graph, total, dtype_of(x))
