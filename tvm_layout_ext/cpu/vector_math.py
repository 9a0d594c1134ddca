"""float32 functions as polynomials. LLVM would call the C library once for each lane."""

import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from ..compat import intrinsic_name
from ..kernel.emit import let


def _f32(value: float) -> Expr:
    return tirx.const(value, "float32")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Lowest power first."""
    result = _f32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + _f32(coefficient)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    """A NaN passes."""
    return tirx.Select(x < _f32(low), _f32(low), tirx.Select(x > _f32(high), _f32(high), x))


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)


def _exp_of(x: Expr, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """exp(x) = exp(r) * 2**n with |r| <= ln(2)/2, where Taylor's series is within 2e-7."""

    def reduced(n: Expr) -> Expr:
        # ln(2) in two parts, the first of which multiplies exactly.
        high = 355 / 512
        r = n * _f32(high - math.log(2)) + (n * _f32(-high) + x)
        series = let(r, lambda r: _polynomial(r, [1 / math.factorial(k) for k in range(7)]))
        return scale(series, n.astype("int32"))

    return let(tirx.floor(x * _f32(1 / math.log(2)) + _f32(0.5)), reduced)


def _exp(x: Expr) -> Expr:
    def scale(value: Expr, exponent: Expr) -> Expr:
        # In two steps, so that it overflows and underflows as the C library does.
        return let(exponent, lambda n: value * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1)))

    return let(_clamp(x, -105, 89), lambda x: _exp_of(x, scale))


def _exp_in_range(x: Expr) -> Expr:
    """For results that are added to one, or divide it: tiny at one end, infinite at the other."""
    return let(_clamp(x, -87, 89), lambda x: _exp_of(x, lambda v, n: v * _power_of_two(n)))


def _sigmoid(x: Expr) -> Expr:
    return _f32(1) / (_f32(1) + let(-x, _exp_in_range))


def _tanh(x: Expr) -> Expr:
    near_zero = x * let(x * x, lambda s: _polynomial(s, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]))
    elsewhere = _f32(1) - _f32(2) / (_f32(1) + let(x + x, _exp_in_range))
    return tirx.Select(tirx.abs(x) < _f32(0.25), near_zero, elsewhere)


# A least-squares fit of erf(x) / x on [0, 4] as a ratio of polynomials in x**2.
_ERF_NUMERATOR = [
    1.12837929,
    0.191671987,
    0.0528524457,
    0.00380337083,
    0.000282830986,
    2.00147007e-06,
]
_ERF_DENOMINATOR = [1, 0.503197772, 0.114574509, 0.0150460509, 0.0011663603, 3.74828541e-05]


def _erf(x: Expr) -> Expr:
    def ratio(square: Expr) -> Expr:
        return _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR)

    fitted = let(_clamp(x, -4, 4), lambda x: x * let(x * x, ratio))
    return let(fitted, lambda y: _clamp(y, -1, 1))


_FUNCTIONS = {"exp": _exp, "sigmoid": _sigmoid, "tanh": _tanh, "erf": _erf}


def vectorizable(expr: Expr) -> Expr:
    def replace(call: tvm.ir.Call) -> Expr:
        function = _FUNCTIONS.get(intrinsic_name(call) or "")
        if function is None or call.ty not in ("float32", "float16"):
            return call
        return let(call.args[0].astype("float32"), function).astype(call.ty)

    return tvm_ffi.structural_map(expr, (tvm.ir.Call, replace))
