"""Products that ONNX Runtime's optimizer has joined with their scales or their activation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm.relax import Expr

from ...parts.values import cast, dtype_of, emit
from ..node import CONVERTERS, MICROSOFT, Node, converts, refuse_if
from .nn import convolution
from .products import gemm
from .quantized import integer_matmul, quantize_dynamically

# The attributes of each activation, in the order of FusedConv's parameters.
_ACTIVATIONS: dict[str, Sequence[str]] = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@converts("MatMulIntegerToFloat", MICROSOFT)
def dequantized_product(
    node: Node,
    a: Expr,
    b: Expr,
    a_scale: Expr,
    b_scale: Expr,
    a_zero: Expr | None = None,
    b_zero: Expr | None = None,
    bias: Expr | None = None,
) -> Expr:
    graph = node.graph
    total = cast(graph, integer_matmul(node, a, b, a_zero, b_zero), "float32")
    y = total * (cast(graph, a_scale, "float32") * cast(graph, b_scale, "float32"))
    return cast(graph, y if bias is None else y + cast(graph, bias, "float32"), dtype_of(b_scale))


@converts("DynamicQuantizeMatMul", MICROSOFT)
def dynamically_quantized_product(
    node: Node,
    a: Expr,
    b: Expr,
    b_scale: Expr,
    b_zero: Expr | None = None,
    bias: Expr | None = None,
) -> Expr:
    def quantized() -> list[Expr]:
        return [emit(node.graph, x) for x in quantize_dynamically(node, a)]

    steps, scale, zero = node.graph.once((quantize_dynamically, a), quantized)
    return dequantized_product(node, steps, b, scale, b_scale, zero, b_zero, bias)


def _activated(node: Node, y: Expr, activation: str, parameters: dict[str, float]) -> Expr:
    refuse_if(activation not in _ACTIVATIONS, activation=activation)
    inner = replace(node, operator=activation)
    return CONVERTERS[activation](inner, emit(node.graph, y), **parameters)


@converts("FusedConv", MICROSOFT)
def fused_convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    skip: Expr | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **rest: Any,
) -> Expr:
    y = convolution(node, x, weight, bias, **rest)
    y = y if skip is None else y + skip
    parameters = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False))
    return _activated(node, y, activation, parameters) if activation else y


@converts("FusedGemm", MICROSOFT)
def fused_gemm(node: Node, *operands: Expr, activation: str, **rest: Any) -> Expr:
    own = [name for name in rest if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): rest.pop(name) for name in own}
    return _activated(node, gemm(node, *operands, **rest), activation, parameters)
