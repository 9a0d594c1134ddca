"""Elementwise operators, on arrays of numbers and on one symbolic element."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import tirx

from ..errors import Decline
from . import extents
from .extents.rounding import ceiled, floored, has_floats, truncated
from .requirements import DIVISION_BY_ZERO
from .sizes import Sizes

# A number, a symbolic expression, or None if it comes from data.
Element: TypeAlias = extents.Formula | float | None
Evaluator = Callable[..., Any]


def _dividing(function: Evaluator) -> Evaluator:
    def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if a.dtype.kind in "iu" and not b.all():
            raise Decline("it divides an integer by zero")
        return function(a, b)

    return divide


def _true_or_truncated(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _floored(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a // b if a.dtype.kind in "iu" else np.floor(a / b)


def _safely(function: Evaluator) -> Evaluator:
    """The virtual machine computes every extent ahead of any check, so none may divide by zero."""

    def divide(a: tvm.ir.Expr, b: tvm.ir.Expr) -> tvm.ir.Expr:
        return function(a, tirx.Select(tirx.EQ(b, b * 0), b + 1, b) if b.ty == "int64" else b)

    return divide


def _floor_divide(a: tvm.ir.Expr, b: tvm.ir.Expr) -> tvm.ir.Expr:
    return a // b if a.ty == "int64" else floored(a / b).astype(a.ty)


def _clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The bounds may be floats, in which large integers would lose digits."""
    x = np.where(x > high, high.astype(x.dtype), x)
    return np.where(x < low, low.astype(x.dtype), x)


def _choose(condition: tvm.ir.Expr, a: tvm.ir.Expr, b: tvm.ir.Expr) -> tvm.ir.Expr:
    return tirx.Select(condition, a, b)


# name: (on arrays of numbers, on one element of symbols)
ELEMENTWISE: dict[str, tuple[Evaluator, Evaluator | None]] = {
    "abs": (np.abs, lambda x: tirx.max(x, -x)),
    "add": (np.add, operator.add),
    "astype": (lambda x: x, lambda x: x),
    "bitwise_xor": (np.bitwise_xor, None),
    "ceil": (np.ceil, ceiled),
    "clip": (_clip, lambda x, low, high: tirx.max(tirx.min(x, high), low)),
    "divide": (_dividing(_true_or_truncated), _safely(tirx.div)),
    "equal": (np.equal, tirx.EQ),
    "floor": (np.floor, floored),
    "floor_divide": (_dividing(_floored), _safely(_floor_divide)),
    "floor_mod": (
        _dividing(lambda a, b: a - _floored(a, b) * b),
        _safely(lambda a, b: a % b if a.ty == "int64" else a - _floor_divide(a, b) * b),
    ),
    "greater": (np.greater, tirx.GT),
    "greater_equal": (np.greater_equal, tirx.GE),
    "less": (np.less, tirx.LT),
    "less_equal": (np.less_equal, tirx.LE),
    "logical_and": (np.logical_and, tirx.And),
    "logical_not": (np.logical_not, tirx.Not),
    "logical_or": (np.logical_or, tirx.Or),
    "maximum": (np.maximum, tirx.max),
    "minimum": (np.minimum, tirx.min),
    "mod": (
        _dividing(np.fmod),
        _safely(lambda a, b: (tirx.truncmod if a.ty == "int64" else tirx.fmod)(a, b)),
    ),
    "multiply": (np.multiply, operator.mul),
    "negative": (np.negative, operator.neg),
    "not_equal": (np.not_equal, tirx.NE),
    "subtract": (np.subtract, operator.sub),
    "where": (np.where, _choose),
    **{name: (getattr(np, name), None) for name in "cos exp isnan log power sin sqrt".split()},
}
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
_DIVISIONS = {"divide", "floor_divide", "floor_mod", "mod"}
_MAY_WRAP = {"add", "astype", "multiply", "negative", "subtract"}
# Arithmetic stays symbolic if it does not wrap while its symbols multiply to two to this power.
_USUAL_BITS, _USUAL_BITS_IN_64 = 16, 24
_FARTHEST = 2**62
_ON_SIZES = {"divide": "floor_divide", "mod": "floor_mod"}


def _symbolic_type(dtype: str) -> str:
    """Integers of any width are extents here."""
    return "int64" if "int" in dtype else dtype


def _fits(value: tvm.ir.Expr, dtype: str, sizes: Sizes) -> bool:
    """Whether an integer can count as not wrapping. If not, a kernel computes it as data."""
    limits, count = np.iinfo(dtype), max(len(extents.symbols(value)), 1)
    least, most = max(limits.min, -_FARTHEST), min(limits.max, _FARTHEST)
    usual_bits = _USUAL_BITS_IN_64 if limits.bits == 64 else _USUAL_BITS
    low, high = extents.bounds(value, 1 << usual_bits // count)
    # Nothing bounds what was computed in floats, as a scaled size is.
    if (low < least or high > most) and not (limits.bits >= 32 and has_floats(value)):
        return False
    condition = tirx.And(value >= least, value <= most)
    if dtype == "int64" or extents.holds(condition):
        return True
    if sizes.assert_that is not None:
        sizes.assert_that(condition, f"a size overflows the model's {dtype}. Give smaller inputs.")
    return sizes.assert_that is not None


def element(name: str, dtypes: list[str], sizes: Sizes, *values: Element) -> Element:
    """One element of a result. `dtypes` has those of the operands, and last the result's."""
    if name == "where" and isinstance(values[0], int | np.bool_):
        return values[1] if values[0] else values[2]
    if any(value is None for value in values):
        return None
    if not any(isinstance(value, tvm.ir.Expr) for value in values):
        result = ELEMENTWISE[name][0](*map(np.asarray, values, dtypes))
        return np.asarray(result).astype(dtypes[-1]).item()
    if "int" in dtypes[0] and name in _ON_SIZES and all(value in sizes for value in values):
        name = _ON_SIZES[name]
    if "int" in dtypes[0] and name in _COMPARISONS and isinstance(values[1], int):
        outcomes = {bool(ELEMENTWISE[name][0](size, values[1])) for size in (0, 1)}
        if values[1] <= 0 and len(outcomes) == 1 and values[0] in sizes:
            return outcomes.pop()
    if (function := ELEMENTWISE[name][1]) is None:
        return None
    if any(isinstance(value, int) and value >= 2**63 for value in values):
        return None
    operands = [
        value if isinstance(value, tvm.ir.Expr) else tirx.const(value, _symbolic_type(dtype))
        for value, dtype in zip(values, dtypes, strict=False)
    ]
    if name in _DIVISIONS and "int" in dtypes[0] and sizes.assert_that is not None:
        sizes.assert_that(tirx.NE(operands[1], operands[1] * 0), DIVISION_BY_ZERO)
    result = function(*operands)
    if dtypes[-1] == "bool" and result.ty != "bool":
        result = tirx.NE(result, tirx.const(0, result.ty))
    if "int" in dtypes[-1] and "float" in str(result.ty):
        result = truncated(result)
    result = result.astype(_symbolic_type(dtypes[-1]))
    if name in _MAY_WRAP and "int" in dtypes[-1] and not _fits(result, dtypes[-1], sizes):
        return None
    # The simplifier would cancel floats as if they were exact.
    result = result if "float" in dtypes[-1] else extents.simplify(result)
    return None if extents.is_long(result) else result
