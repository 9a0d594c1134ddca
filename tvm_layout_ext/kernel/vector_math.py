"""float32 functions as polynomials. LLVM would call the C library once for each lane.

No step on the way to a finite result is infinite, so they hold under fast-math targets too.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Expr

from .formulas import in_all_lanes, is_nan, let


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
    least, most = tirx.const(low, x.ty), tirx.const(high, x.ty)
    return let(tirx.Select(least > x, least, x), lambda x: tirx.Select(most < x, most, x))


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)


def nearest_integer(x: Expr, lanes: int = 1) -> Expr:
    """For |x| < 2**22. Added to 1.5 * 2**23, it is rounded, and stands in the last bits."""
    zero = in_all_lanes(0x4B400000, lanes, "int32")
    return tirx.reinterpret(zero.ty, x + in_all_lanes(1.5 * 2**23, lanes)) - zero


def _exp_of(x: Expr, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """exp(x) = exp(r) * 2**n with |r| <= ln(2)/2, where Taylor's series is within 2e-7."""

    def reduced(exponent: Expr) -> Expr:
        return scale(let(exponent.astype("float32"), series), exponent)

    def series(n: Expr) -> Expr:
        # ln(2) in two parts, the first of which multiplies exactly.
        high = 355 / 512
        r = n * _f32(high - math.log(2)) + (n * _f32(-high) + x)
        return let(r, lambda r: _polynomial(r, [1 / math.factorial(k) for k in range(7)]))

    return let(nearest_integer(x * _f32(1 / math.log(2))), reduced)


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


def _log(x: Expr) -> Expr:
    """log(x) = log(m) + n * ln(2), with m within a factor of sqrt(2) of 1."""
    is_subnormal, root_of_half = x < _f32(2**-126), 0x3F3504F3

    def series(s: Expr) -> Expr:
        return s * let(s * s, lambda square: _polynomial(square, [2 / k for k in range(1, 10, 2)]))

    def from_bits(bits: Expr) -> Expr:
        m = tirx.reinterpret("float32", (bits & 0x7FFFFF) + root_of_half)
        n = (bits >> 23).astype("float32") - tirx.Select(is_subnormal, _f32(23), _f32(0))
        return let(let(m, lambda m: (m - 1) / (m + 1)), series) + n * _f32(math.log(2))

    normal = tirx.abs(tirx.Select(is_subnormal, x * _f32(2**23), x))
    finite = let(tirx.reinterpret("int32", normal) - root_of_half, from_bits)
    of_positive = tirx.Select(x < _f32(math.inf), finite, x)
    otherwise = tirx.Select(x >= _f32(0), _f32(-math.inf), _f32(math.nan))
    return tirx.Select(x > _f32(0), of_positive, otherwise)


# 1 / (2 * pi) in pieces of 28 bits, whose products with a float32 are exact in float64.
_TURNS_PER_RADIAN = [0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F]


def _sine(x: Expr, phase: float = 0) -> Expr:
    """`phase` is in turns. Whole turns are dropped piece by piece, so no angle is too large."""

    def fraction(turns: Expr) -> Expr:
        return let(turns, lambda turns: turns - tirx.nearbyint(turns))

    def series(r: Expr) -> Expr:
        terms = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
        return r * let(r * r, lambda square: _polynomial(square, terms))

    def mirrored(turns: Expr) -> Expr:
        return let(_clamp(turns, -0.25, 0.25), lambda near: near * 2 - turns)

    turns = tirx.const(phase, "float64")
    for place, piece in enumerate(_TURNS_PER_RADIAN, 1):
        turns += fraction(x.astype("float64") * tirx.const(piece / 2 ** (28 * place), "float64"))
    angle = let(fraction(turns), mirrored) * tirx.const(math.tau, "float64")
    return let(angle.astype("float32"), series)


# Each takes a variable.
FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "log": _log,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.25),
    "isnan": is_nan,
}
