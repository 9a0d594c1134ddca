"""Activation functions that have attributes, or take several of Relax's operators."""

from tvm.relax import Expr, op

from ....errors import Decline
from ...parts.values import like
from ..node import MICROSOFT, Node, converts, in_full_precision
from .elementwise import aligned


@converts("LeakyRelu")
def leaky_relu(_: Node, x: Expr, *, alpha: float = 0.01) -> Expr:
    return op.nn.leakyrelu(x, alpha)


@converts("PRelu")
def prelu(node: Node, x: Expr, slope: Expr) -> Expr:
    is_by_channel = node.opset < 7 and slope.ty.ndim == 1 < x.ty.ndim
    slope = aligned(node, slope, x, 1 if is_by_channel else None)
    return op.where(op.less(x, like(x, 0)), x * slope, x)


@converts("Gelu")
@converts("Gelu BiasGelu FastGelu", MICROSOFT)
def gelu(node: Node, x: Expr, bias: Expr | None = None, *, approximate: str = "none") -> Expr:
    if approximate not in ("none", "tanh"):
        raise Decline(f"its attribute approximate={approximate!r} is not supported")
    is_exact = approximate == "none" and "Fast" not in node.operator
    return (op.nn.gelu if is_exact else op.nn.gelu_tanh)(x if bias is None else x + bias)


@converts("QuickGelu", MICROSOFT)
def quick_gelu(_: Node, x: Expr, *, alpha: float = 1.702) -> Expr:
    return x * op.sigmoid(x if alpha == 1 else x * like(x, alpha))


@converts("HardSigmoid")
def hard_sigmoid(_: Node, x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return op.clip(like(x, alpha) * x + like(x, beta), 0, 1)


@converts("HardSwish")
def hard_swish(_: Node, x: Expr) -> Expr:
    return x * (op.clip(x + like(x, 3), 0, 6) / like(x, 6))


@converts("Elu Selu Celu")
@in_full_precision
def exponential_unit(
    node: Node, x: Expr, *, alpha: float | None = None, gamma: float = 1.0507009873554805
) -> Expr:
    alpha = (1.6732632423543772 if node.operator == "Selu" else 1.0) if alpha is None else alpha
    inner = x / like(x, alpha) if node.operator == "Celu" else x
    result = op.where(op.less(x, like(x, 0)), (op.exp(inner) - like(x, 1)) * like(x, alpha), x)
    return result * like(x, gamma) if node.operator == "Selu" else result


@converts("Softplus")
@in_full_precision
def softplus(_: Node, x: Expr) -> Expr:
    return op.nn.relu(x) + op.log(like(x, 1) + op.exp(op.negative(op.abs(x))))


@converts("Softsign")
def softsign(_: Node, x: Expr) -> Expr:
    return x / (op.abs(x) + like(x, 1))


@converts("ThresholdedRelu")
@in_full_precision
def thresholded_relu(_: Node, x: Expr, *, alpha: float = 1.0) -> Expr:
    return op.where(op.greater(x, like(x, alpha)), x, like(x, 0))


@converts("Shrink")
@in_full_precision
def shrink(_: Node, x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    above = op.where(op.greater(x, like(x, lambd)), x - like(x, bias), like(x, 0))
    return op.where(op.less(x, like(x, -lambd)), x + like(x, bias), above)
