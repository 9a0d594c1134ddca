"""Leaves out the last keys where a bias hides them from a whole strip, as a causal one does.

They still count if a query sees no other key, or if a number is so large that it shows through.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx
from tvm.ir import Expr, Var

from ....ir.extents import Extent, int64
from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.formulas import in_all_lanes
from .tile import Place

# No score of tame numbers makes up for a bias below that.
_HIDDEN, _TAME = -1e30, 1e10
# So many floats from a place on.
Span = tuple[Place, int]


def _bits(value: float | Expr) -> Expr:
    """Floats of one sign keep their order in them, and a NaN lies beyond infinity."""
    if isinstance(value, float):
        return tirx.const(int(np.float32(value).view("uint32")), "uint32")
    return tirx.reinterpret("uint32", value)


def _float(element: Expr) -> Expr:
    """A bfloat16 may be held as its bits."""
    if element.ty != "uint16":
        return element.astype("float32")
    return tirx.reinterpret("float32", element.astype("uint32") << tirx.const(16, "uint32"))


class _Range:
    """Tells whether all the floats that it has seen lie between two of one sign."""

    def __init__(self, near: float, far: float, lanes: int) -> None:
        self.near, self.far, self.lanes = _bits(near), _bits(far), lanes
        self.worst: Var = emit.array(lanes, "uint32")

    def begin(self) -> list[tirx.Stmt]:
        nothing = in_all_lanes(0, self.lanes, "uint32")
        return [emit.allocate(self.worst), write(self.worst, 0, nothing, self.lanes)]

    def see(self, count: int, element: Callable[[Expr], Expr]) -> tirx.Stmt:
        def one(start: Expr, lane: Expr) -> tirx.Stmt:
            distance = _bits(element(start + lane)) - self.near  # wraps around
            return write(self.worst, lane, tirx.Max(read(self.worst, lane), distance))

        return emit.strips(count, self.lanes, lambda at, n: emit.vector(n, lambda i: one(at, i)))

    def see_sizes(self, span: Span) -> tirx.Stmt:
        (buffer, offset), count = span
        return self.see(count, lambda i: tirx.abs(_float(read(buffer, offset + i))))

    def holds(self) -> Expr:
        lanes = read(self.worst, 0, self.lanes)
        worst = tirx.call_llvm_pure_intrin("uint32", "llvm.vector.reduce.umax", lanes)
        return worst <= self.far - self.near


def visible_keys(
    keys: Extent,
    width: int,
    lanes: int,
    bias: Callable[[Expr, Expr], Expr],
    of_strip: Sequence[Span],
    of_key: Callable[[Expr], Sequence[Span]],
    between: emit.Body,
) -> tirx.Stmt:
    """`between(start, end)` attends to those keys, and `bias` takes a key and a query.

    The spans hold the queries and their largest scores so far, and a key and its value.
    """
    hidden, tame = _Range(_HIDDEN, -math.inf, lanes), _Range(0.0, _TAME, lanes)
    bounds, keys = emit.array(3, "int64"), int64(keys)
    end = read(bounds, 1)

    def shorten(key: Expr) -> tirx.Stmt:
        looking = [*hidden.begin(), hidden.see(width, lambda query: bias(key, query))]
        hiding = emit.when([hidden.holds()], write(bounds, 1, key))
        return emit.when([end <= key + 1], emit.sequence([*looking, hiding]))

    deciding = [
        *tame.begin(),
        *map(tame.see_sizes, of_strip),
        emit.loop(keys - end, lambda k: emit.sequence(map(tame.see_sizes, of_key(k))), start=end),
        emit.when([tame.holds()], write(bounds, 2, end)),
    ]

    def phase(index: Expr) -> tirx.Stmt:
        before_rest = emit.when([index > 0, end < keys], emit.sequence(deciding))
        return emit.sequence([before_rest, between(read(bounds, index), read(bounds, index + 1))])

    return emit.sequence(
        [
            emit.allocate(bounds),
            *(write(bounds, i, bound) for i, bound in enumerate([int64(0), keys, keys])),
            emit.loop(keys, lambda i: shorten(keys - 1 - i)),
            emit.hidden(2, lambda count: emit.loop(count, phase), range(3)),
        ]
    )
