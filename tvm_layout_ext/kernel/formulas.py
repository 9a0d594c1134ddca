"""Formulas whose values survive TVM's simplifier.

The simplifier cancels floats, takes `x == x` as true and assumes that integers never wrap. That is
right for indices only. So each intermediate value is named by a `Let`, which `emit.vector` turns
into a store and a load that the simplifier cannot see through, and LLVM keeps in a register.
"""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import Load, intrinsic_name, loaded_buffer
from .stages import find_all

_LITERALS = tirx.FloatImm, tirx.IntImm
_WRAPPING = tirx.Add, tirx.Sub, tirx.Mul


def map_operands(expr: Expr, new: Callable[[Expr], Expr]) -> Expr:
    """The same node on other operands. Unlike TVM's operators, it folds nothing."""
    if isinstance(expr, Load):
        return loaded_buffer(expr)[tuple(map(new, expr.indices))]
    if isinstance(expr, tirx.Cast):
        return tirx.Cast(expr.ty, new(expr.value))
    if isinstance(expr, tirx.Select):
        return tirx.Select(new(expr.condition), new(expr.true_value), new(expr.false_value))
    if isinstance(expr, tvm.ir.Call):
        return tirx.call_intrin(expr.ty, expr.op.name, *map(new, expr.args))
    if isinstance(expr, tirx.Let):
        return tirx.Let(expr.var, new(expr.value), new(expr.body))
    if isinstance(expr, Var) or not hasattr(expr, "a"):
        return expr
    return type(expr)(new(expr.a), new(expr.b)) if hasattr(expr, "b") else type(expr)(new(expr.a))


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    if isinstance(value, _LITERALS):
        return body(value)
    var = Var("v", value.ty)
    return tirx.Let(var, value, body(var))


def is_float(expr: Expr) -> bool:
    return "float" in str(expr.ty)


def _differ(a: Expr, b: Expr) -> Expr:
    """TVM's `!=` is false for a NaN, and its simplifier makes that of `not ==` too."""
    return let(let(b, lambda twin: tirx.EQ(a, twin)), tirx.Not)


def in_all_lanes(value: float | Expr, lanes: int, dtype: str = "float32") -> Expr:
    scalar = value if isinstance(value, Expr) else tirx.const(value, dtype)
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def is_nan(x: Expr) -> Expr:
    return _differ(x, x)


def extreme(kind: type, a: Expr, b: Expr) -> Expr:
    """A maximum or a minimum that is NaN if either is. TVM's own gives `b` then."""
    beats = tirx.GT if kind is tirx.Max else tirx.LT
    if not is_float(a):
        return kind(a, b)
    if isinstance(a, _LITERALS) or isinstance(b, _LITERALS):
        limit, value = (a, b) if isinstance(a, _LITERALS) else (b, a)
        return let(value, lambda x: tirx.Select(beats(limit, x), limit, x))

    def choose(x: Expr, y: Expr) -> Expr:
        return tirx.Select(tirx.Or(beats(y, x), is_nan(y)), y, x)

    return let(a, lambda x: let(b, lambda y: choose(x, y)))


def combine(kind: type, a: Expr, b: Expr) -> Expr:
    return extreme(kind, a, b) if kind in (tirx.Max, tirx.Min) else kind(a, b)


def _to_bfloat16(x: Expr) -> Expr:
    """TVM keeps a kernel's own bfloat16 values in float32, and would leave them unrounded."""

    def rounded(x: Expr) -> Expr:
        def word(value: int) -> Expr:
            return tirx.const(value, "uint32")

        bits = tirx.reinterpret("uint32", x)
        nearest = bits + ((bits >> word(16)) & word(1)) + word(0x7FFF)
        is_nan = (bits & word(0x7FFFFFFF)) > word(0x7F800000)
        kept = tirx.Select(is_nan, word(0x7FC00000), nearest & word(0xFFFF0000))
        return tirx.reinterpret("float32", kept)

    return tirx.Cast("bfloat16", let(x.astype("float32"), rounded))


def exact(expr: Expr) -> Expr:
    """One node on values, as it behaves when nothing is known about its operands."""
    if isinstance(expr, tirx.Max | tirx.Min):
        return extreme(type(expr), expr.a, expr.b)
    if isinstance(expr, _WRAPPING) and str(expr.ty) in ("int32", "int64", "uint32", "uint64"):
        return _wrapping(expr)
    if isinstance(expr, tirx.NE) and is_float(expr.a):
        return _differ(expr.a, expr.b)
    if isinstance(expr, tirx.Cast) and expr.ty == "bfloat16":
        return _to_bfloat16(expr.value)
    if isinstance(expr, Var | Load | tvm.ir.Call) or not hasattr(expr, "b"):
        return expr
    if expr.a.ty == "bool" and not isinstance(expr, tirx.And | tirx.Or):
        return _on_booleans(expr)
    if (
        is_float(expr.a)
        and not isinstance(expr, tirx.Mul)
        and tvm_ffi.structural_equal(expr.a, expr.b)
    ):
        return let(expr.b, lambda twin: type(expr)(expr.a, twin))
    return expr


def _wrapping(expr: Expr) -> Expr:
    """TVM tells LLVM that these never wrap. At twice the width none does, and LLVM narrows it."""
    sign = "u" if isinstance(expr, tirx.Mul) and str(expr.ty).startswith("u") else ""
    wide = f"{sign}int{2 * int(str(expr.ty)[-2:])}"
    a, b = (Var("v", expr.ty) for _ in range(2))
    whole = type(expr)(tirx.Cast(wide, a), tirx.Cast(wide, b))
    # Named too, since TVM's analyses fail on a condition that mentions 128 bits.
    wrapped = let(let(whole, lambda x: x.astype(expr.ty)), lambda x: x)
    return tirx.Let(a, expr.a, tirx.Let(b, expr.b, wrapped))


def _on_booleans(expr: Expr) -> Expr:
    """TVM's code generator would compare them as floats."""
    result = type(expr)(*[let(x.astype("uint8"), lambda x: x) for x in (expr.a, expr.b)])
    return result.astype("bool")


def reads_memory(expr: Expr) -> bool:
    return bool(find_all(Load, expr))


def only_moves(expr: Expr) -> bool:
    """Whether it picks among loads and literals by their indices, as a padding or a concat does."""
    if intrinsic_name(expr) == "if_then_else":
        return not reads_memory(expr.args[0]) and all(map(only_moves, expr.args[1:]))
    return isinstance(expr, (Load, *_LITERALS))
