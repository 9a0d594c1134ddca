"""float32 functions as polynomials. LLVM would call the C library once for each lane.

No step on the way to a finite result is infinite, so they hold under fast-math targets too.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Expr

from .formulas import is_nan, let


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
    above = tirx.Select(_f32(low) > x, _f32(low), x)
    return let(above, lambda x: tirx.Select(_f32(high) < x, _f32(high), x))


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)


def _exp_of(x: Expr, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """exp(x) = exp(r) * 2**n with |r| <= ln(2)/2, where Taylor's series is within 2e-7."""

    def reduced(n: Expr) -> Expr:
        # ln(2) in two parts, the first of which multiplies exactly.
        high = 355 / 512
        r = n * _f32(high - math.log(2)) + (n * _f32(-high) + x)
        series = let(r, lambda r: _polynomial(r, [1 / math.factorial(k) for k in range(7)]))
        # LLVM leaves the integer of a NaN undefined, and with it the whole result.
        whole = tirx.Select(n > _f32(-200), n, _f32(-200)).astype("int32")
        return let(whole, lambda exponent: scale(series, exponent))

    return let(tirx.floor(x * _f32(1 / math.log(2)) + _f32(0.5)), reduced)


def _exp(x: Expr) -> Expr:
    def scale(value: Expr, n: Expr) -> Expr:
        # In two steps, so that it overflows and underflows as the C library does.
        return value * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))

    return let(_clamp(x, -105, 89), lambda x: _exp_of(x, scale))


def exp_of_negative(x: Expr) -> Expr:
    """Zero where the result would be subnormal, since those are slow."""
    return let(
        tirx.Select(_f32(-88) > x, _f32(-88), x),
        lambda x: _exp_of(x, lambda value, n: value * _power_of_two(n)),
    )


def _sigmoid(x: Expr) -> Expr:
    def ratio(small: Expr) -> Expr:
        return tirx.Select(x < _f32(0), small, _f32(1)) / (_f32(1) + small)

    return let(let(-tirx.abs(x), exp_of_negative), ratio)


def _tanh(x: Expr) -> Expr:
    def from_exp(small: Expr) -> Expr:
        size = (_f32(1) - small) / (_f32(1) + small)
        return let(size, lambda size: tirx.Select(x < _f32(0), -size, size))

    def series(x: Expr) -> Expr:
        return x * let(x * x, lambda s: _polynomial(s, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]))

    elsewhere = let(let(tirx.abs(x) * _f32(-2), exp_of_negative), from_exp)
    return tirx.Select(tirx.abs(x) < _f32(0.25), let(_clamp(x, -1, 1), series), elsewhere)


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


# Each takes a variable.
FUNCTIONS = {"exp": _exp, "sigmoid": _sigmoid, "tanh": _tanh, "erf": _erf, "isnan": is_nan}
