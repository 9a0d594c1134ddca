"""Short forms for extents that repeat a pattern as their one symbol grows.

"Same" padding mentions an extent several times, and TVM cannot cancel those. Each strided layer
would multiply the length of all later extents.
"""

import math
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr, Var

from .proofs import bounds, simplify
from .terms import Extent, int64, symbols

_LONGEST_PERIOD = 1 << 14
_PAIRWISE = {tirx.Add: np.add, tirx.Sub: np.subtract, tirx.Min: np.minimum, tirx.Max: np.maximum}


class _Pattern(NamedTuple):
    """The values at 0, 1, 2 and so on. With each repeat they grow by `step`."""

    values: np.ndarray
    step: int

    def over(self, period: int) -> "_Pattern":
        count = period // len(self.values)
        rises = self.step * np.arange(count)[:, None]
        return _Pattern((self.values + rises).ravel(), self.step * count)


def _pattern(expr: Expr) -> _Pattern | None:
    if isinstance(expr, Var):
        return _Pattern(np.array([0]), 1)
    if isinstance(expr, tirx.IntImm):
        return _Pattern(np.array([expr.value]), 0) if abs(expr.value) < 2**31 else None
    if not hasattr(expr, "b") or (a := _pattern(expr.a)) is None:
        return None
    if (combine := _PAIRWISE.get(type(expr))) and (b := _pattern(expr.b)):
        if (period := math.lcm(len(a.values), len(b.values))) > _LONGEST_PERIOD:
            return None
        a, b = a.over(period), b.over(period)
        is_steady = isinstance(expr, tirx.Add | tirx.Sub) or a.step == b.step
        return _Pattern(combine(a.values, b.values), combine(a.step, b.step)) if is_steady else None
    number = expr.b.value if isinstance(expr.b, tirx.IntImm) else 0
    if not 0 < number * len(a.values) <= _LONGEST_PERIOD:
        return None
    if isinstance(expr, tirx.Mul):
        return _Pattern(a.values * number, a.step * number)
    a = a.over(len(a.values) * number // math.gcd(a.step, number))
    is_positive = min(a.step, a.values.min()) >= 0
    if isinstance(expr, tirx.FloorDiv) or (isinstance(expr, tirx.Div) and is_positive):
        return _Pattern(a.values // number, a.step // number)
    return _Pattern(a.values % number, 0) if isinstance(expr, tirx.FloorMod) else None


def lowest(extent: Extent) -> int:
    """A bound from below. It sees that `n // 2 - n // 4 * 2` is small, which TVM does not."""
    extent = int64(simplify(extent))
    pattern = _pattern(extent) if len(symbols(extent)) == 1 else None
    return int(pattern.values.min()) if pattern and pattern.step >= 0 else bounds(extent)[0]


def shortest(extent: Extent) -> Extent:
    """As `first + rise * stairs`, or with `stairs % 2`, if that is equal at all sizes."""
    if len(own := symbols(extent)) != 1 or (pattern := _pattern(extent)) is None:
        return extent
    values = pattern.over(4 * len(pattern.values)).values
    if not len(edges := np.flatnonzero(np.diff(values)) + 1):
        return int(values[0])
    first, rise = int(values[0]), int(values[edges[0]] - values[0])
    width = int(edges[1] - edges[0])

    def formula(size: Expr | np.ndarray) -> Expr:
        stairs = (size + width - int(edges[0])) // width
        return first + rise * (stairs if pattern.step else stairs % 2)

    is_equal = np.array_equal(formula(np.arange(len(values))), values)
    return simplify(formula(own[0])) if is_equal else extent
