"""Elementwise operators with PyTorch's promotion of types, reductions, and sums on extents."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm
from torch import fx
from tvm import tirx
from tvm.relax import Expr, op

from ...ir import extents as ex
from ...ir.rounding import ceiled, floored, truncated
from ...ir.tensor import Extent
from ..parts.values import (
    Given,
    cast,
    computing_type,
    dtype_of,
    emit,
    is_numeric,
    is_tensor,
    like,
    scalar,
    shape_of,
)
from .node import Node, converts, dtype_name


def _floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(
        *[
            v.astype("float64") if isinstance(v, tvm.ir.Expr) else tirx.const(float(v), "float64")
            for v in values
        ]
    )


_ON_EXTENTS: dict[str, Callable[..., Extent]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg lt le gt ge".split()},
    "floordiv": lambda a, b: a // (b if isinstance(b, int) else ex.select(ex.equal(b, 0), 1, b)),
    "mod": lambda a, b: a % (b if isinstance(b, int) else ex.select(ex.equal(b, 0), 1, b)),
    "eq": ex.equal,
    "ne": lambda a, b: tirx.Not(ex.equal(a, b)),
    "and_": tirx.all,
    "or_": tirx.any,
    "sym_not": tirx.Not,
    "sym_max": ex.greatest,
    "sym_min": ex.least,
    "sym_ite": ex.select,
    "sym_sum": sum,
    "sym_float": _floats(lambda value: value),
    "truediv": _floats(operator.truediv),
    "pow": lambda a, b: (
        math.prod([a] * b) if isinstance(b, int) and b >= 0 else _floats(tirx.pow)(a, b)
    ),
    "sym_sqrt": _floats(tirx.sqrt),
    "_sym_sqrt": _floats(tirx.sqrt),
    "sym_int": _floats(truncated),
    "trunc": _floats(truncated),
    "floor": _floats(floored),
    "ceil": _floats(ceiled),
}


def _rounded(rounding: Callable[[Expr], Expr], x: Expr) -> Expr:
    return rounding(x) if "float" in dtype_of(x) else x


_SAME_NAME = """
    abs acos acosh asin asinh atan atanh cos cosh erf exp log rsqrt sigmoid sign sin sinh sqrt
    tan tanh
"""
_UNARY: dict[str, Callable[[Expr], Expr]] = {
    **{name: getattr(op, name) for name in _SAME_NAME.split()},
    "neg": op.negative,
    "reciprocal": lambda x: like(x, 1) / x,
    "log2": lambda x: op.log(x) * like(x, 1 / math.log(2)),
    "log10": lambda x: op.log(x) * like(x, 1 / math.log(10)),
    "exp2": lambda x: op.power(like(x, 2), x),
    # Near zero, where adding one would lose the digits, by their series.
    "log1p": lambda x: op.where(
        op.less(op.abs(x), like(x, 1e-3)), x - x * x * like(x, 0.5), op.log(x + like(x, 1))
    ),
    "expm1": lambda x: op.where(
        op.less(op.abs(x), like(x, 1e-3)), x + x * x * like(x, 0.5), op.exp(x) - like(x, 1)
    ),
    "bitwise_not": lambda x: op.logical_not(x) if dtype_of(x) == "bool" else op.bitwise_not(x),
    **{
        name: functools.partial(_rounded, getattr(op, name))
        for name in ("floor", "ceil", "trunc", "round")
    },
}


def _remainder(a: Expr, b: Expr) -> Expr:
    if "int" in dtype_of(a):
        return op.floor_mod(a, b)
    rest, zero = op.mod(a, b), like(a, 0)
    is_opposed = op.logical_and(
        op.not_equal(rest, zero), op.logical_xor(op.less(rest, zero), op.less(b, zero))
    )
    return op.where(is_opposed, rest + b, rest)


# name: (on numbers, on booleans)
_BINARY: dict[str, Sequence[Callable[[Expr, Expr], Expr]]] = {
    "add": (op.add, op.logical_or),
    "sub": (op.subtract,),
    "mul": (op.multiply, op.logical_and),
    "maximum": (op.maximum, op.logical_or),
    "minimum": (op.minimum, op.logical_and),
    "bitwise_and": (op.bitwise_and, op.logical_and),
    "bitwise_or": (op.bitwise_or, op.logical_or),
    "bitwise_xor": (op.bitwise_xor, op.logical_xor),
    "atan2": (op.atan2,),
    "fmod": (op.mod,),
    "remainder": (_remainder,),
    "floor_divide": (op.floor_divide,),
}
_COMPARISONS = {
    "eq": op.equal,
    "ne": op.not_equal,
    "lt": op.less,
    "le": op.less_equal,
    "gt": op.greater,
    "ge": op.greater_equal,
}


def _on_extents(node: Node, *values: Any) -> Extent:
    if any(
        isinstance(v, float) or getattr(v, "ty", "") == "float64" for v in values
    ) and node.operator in ("add", "sub", "mul"):
        return _floats(_ON_EXTENTS[node.operator])(*values)
    result = _ON_EXTENTS[node.operator](*values)
    return result if getattr(result, "ty", "") == "float64" else ex.simplify(result)


def _power(node: Node, x: Given, exponent: Given) -> Expr:
    if "float" in node.dtype:
        return op.power(node.operand(x), node.operand(exponent))
    if isinstance(exponent, int) and exponent > 0:
        return math.prod([node.operand(x)] * (exponent - 1), start=node.operand(x))
    return op.power(node.operand(x, "float64"), node.operand(exponent, "float64"))


@converts(" ".join([*_ON_EXTENTS, *_UNARY, *_BINARY, *_COMPARISONS]))
def elementwise(node: Node, *values: Given, alpha: Given = 1) -> Any:
    name, examples = node.operator, fx.node.map_arg(node.call.args, lambda arg: arg.meta["val"])
    if not isinstance(node.call.meta["val"], torch.Tensor):
        return _on_extents(node, *values)
    if name in _UNARY:
        return _UNARY[name](*map(node.operand, values))
    if name == "pow":
        return _power(node, *values)
    if name in _COMPARISONS:
        plain = [
            0 if isinstance(e, torch.SymInt) else 0.0 if isinstance(e, torch.SymFloat) else e
            for e in examples
        ]
        dtype = dtype_name(torch.result_type(*plain)).replace("bool", "uint8")
        return _COMPARISONS[name](*[node.operand(value, dtype) for value in values])
    # PyTorch does not round a number to the 16 bits of the tensor that it meets.
    is_mixed = node.dtype.endswith("float16") and not all(map(is_tensor, values))
    a, b = (node.operand(value, "float32" if is_mixed else "") for value in values)
    b = b if isinstance(alpha, int) and alpha == 1 else b * node.operand(alpha, dtype_of(b))
    return _BINARY[name][node.dtype == "bool"](a, b)


@converts("div")
def divide(node: Node, a: Given, b: Given, *, rounding_mode: str | None = None) -> Expr:
    is_mixed = node.dtype.endswith("float16") and not is_tensor(b)
    a, b = (node.operand(value, "float32" if is_mixed else "") for value in (a, b))
    if rounding_mode == "floor":
        return op.floor_divide(a, b)
    return op.trunc(a / b) if rounding_mode and "float" in node.dtype else a / b


@converts("isnan isinf")
def classify(node: Node, x: Expr) -> Expr:
    return getattr(op, node.operator)(cast(node.graph, x, computing_type(x)))


@converts("where")
def where(node: Node, condition: Expr, a: Given, b: Given) -> Expr:
    return op.where(condition, node.operand(a), node.operand(b))


@converts("clamp hardtanh")
def clamp(node: Node, x: Expr, min: Given = None, max: Given = None) -> Expr:
    x, usual = node.operand(x), 1.0 if node.operator == "hardtanh" else math.inf
    bounds = [-usual if min is None else min, usual if max is None else max]
    if "float" in node.dtype and is_numeric(bounds) and bounds[0] <= bounds[1]:
        return op.clip(x, *map(float, bounds))
    for bound, function in zip(bounds, (op.maximum, op.minimum), strict=True):
        x = (
            x
            if isinstance(bound, float) and math.isinf(bound)
            else function(x, node.operand(bound))
        )
    return x


@converts("elu")
def elu(_: Node, x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    negative = (op.exp(x * like(x, input_scale)) - like(x, 1)) * like(x, alpha * scale)
    return op.where(op.less(x, like(x, 0)), negative, x * like(x, scale))


def _axes(x: Expr, dim: int | Sequence[int] | None) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.ty.ndim)
    return sorted({axis % x.ty.ndim for axis in named}) if x.ty.ndim else []


_REDUCTIONS = {
    "sum": op.sum,
    "mean": op.mean,
    "prod": op.prod,
    "amax": op.max,
    "amin": op.min,
    "max": op.max,
    "min": op.min,
    "any": op.max,
}


@converts(" ".join(_REDUCTIONS))
def reduction(
    node: Node, x: Expr, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    x = node.operand(x, "bool" if node.operator == "any" else "")
    x, axes = cast(node.graph, x, dtype_of(x).replace("bool", "uint8")), _axes(x, dim)
    values = _REDUCTIONS[node.operator](x, axes, keepdim) if axes else x
    if node.operator in ("max", "min") and dim is not None:
        return values, (op.argmax if node.operator == "max" else op.argmin)(x, dim, keepdim)
    return values


@converts("argmax argmin")
def position(node: Node, x: Expr, dim: int | None = None, keepdim: bool = False) -> Expr:
    return getattr(op, node.operator)(x, dim, keepdim)


@converts("var")
def variance(
    node: Node, x: Expr, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Expr:
    x, axes = cast(node.graph, x, computing_type(x)), _axes(x, dim)
    count = scalar(node.graph, ex.product(shape_of(x)[axis] for axis in axes), dtype_of(x))
    freedom = op.nn.relu(count - like(x, 1 if correction is None else correction))
    return op.variance(x, axes, keepdim) * (count / freedom)


@converts("linalg_vector_norm")
def norm(
    node: Node,
    x: Expr,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Expr:
    x, axes = emit(node.graph, op.abs(cast(node.graph, x, computing_type(x)))), _axes(x, dim)
    if math.isinf(ord):
        return (op.max if ord > 0 else op.min)(x, axes, keepdim)
    if ord == 0:
        return op.sum(op.sign(x), axes, keepdim)
    return op.power(op.sum(op.power(x, like(x, ord)), axes, keepdim), like(x, 1 / ord))


@converts("cumsum cumprod")
def scan(node: Node, x: Expr, dim: int, *, dtype: Any = None) -> Expr:
    wide = "float32" if node.dtype.endswith("float16") else ""
    return getattr(op, node.operator)(node.operand(x, wide), dim) if x.ty.ndim else x
