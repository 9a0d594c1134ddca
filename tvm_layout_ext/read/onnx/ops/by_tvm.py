"""Operators that TVM's own converters get right, once every operand is a tensor with a shape."""

from collections.abc import Callable
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from ....errors import Decline
from ....simplify.builder import Builder
from ...parts.values import emit
from ..node import MICROSOFT, Node, converts

_STANDARD = """
    Abs Acos Acosh Add AllClassNMS And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Ceil Cos Cosh DepthToSpace Erf Exp Floor Gelu GlobalAveragePool GlobalLpPool
    GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish Hardmax IsNaN LeakyRelu Less
    LessOrEqual Log MatMul MaxRoiPool Mul Neg Not Or Reciprocal Relu Round Shrink Sigmoid Sign Sin
    Sinh Softsign SpaceToDepth Sqrt Sub Tan Tanh Transpose Unique Xor
"""
_CONTRIBUTED = "Attention BiasGelu EmbedLayerNormalization FastGelu Gelu MatMulInteger16"


class _Attributes(dict[str, Any]):
    """Notes what a converter reads."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__({k: v.encode() if isinstance(v, str) else v for k, v in values.items()})
        self.unread = dict(values)

    def __getitem__(self, name: str) -> Any:
        self.unread.pop(name, None)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _BlockBuilder:
    """The part of TVM's BlockBuilder that its converters use."""

    def __init__(self, graph: Builder) -> None:
        self.graph = graph

    def emit(self, expr: relax.Expr) -> relax.Expr:
        return emit(self.graph, expr)

    normalize = emit

    def emit_te(self, function: Callable[..., Any], *args: Any, **options: Any) -> relax.Expr:
        return self.emit(self.graph.module.call_te(function, *args, **options))

    def match_cast(self, expr: relax.Expr, ty: relax.Type) -> relax.Expr:
        self.graph.append(relax.MatchCast(var := self.graph.new_var(ty), self.graph.emit(expr), ty))
        return var


@converts(_STANDARD)
@converts(_CONTRIBUTED, MICROSOFT)
def by_tvm(node: Node, *inputs: relax.Expr | None, **values: Any) -> tuple[relax.Expr, ...]:
    name, attributes = node.operator.rpartition(".")[2], _Attributes(values)
    attributes["tvm_custom"] = {"name": name, "num_outputs": len(node.wanted)}
    # As variables, or it would fold them by NumPy's rules for types.
    operands = [x if x is None or isinstance(x, relax.Var) else node.graph.bind(x) for x in inputs]
    convert = getattr(onnx_frontend, name).get_converter(node.opset)
    result = convert(
        _BlockBuilder(node.graph), onnx_frontend.onnx_input(operands), attributes, [{}, {}]
    )
    for key, value in attributes.unread.items():
        raise Decline(f"its attribute {key}={value!r} is not supported")
    results = tuple(result.fields) if isinstance(result, relax.Tuple) else (result,)
    return results[:1] if name == "Attention" else results  # TVM makes up the second one
