"""An If in a loop, whose branches append to sequences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tvm import relax

from ...errors import Decline
from ...ir.extents import is_spelt_alike, shape_expr
from ...ir.tensor import Tensor, tensor
from ...simplify.builder import Builder
from ..parts import branching
from ..parts.values import axis_of
from .ops.sequences import Items, Many, common_start, together

Held: TypeAlias = Any  # a tensor, a sequence, or None
Branch = Callable[[], Sequence[Held]]


def choose(
    graph: Builder, condition: relax.Expr, builds: Sequence[Branch], axes: Sequence[int | None]
) -> list[Held] | None:
    """Each branch gives what it has appended as one tensor, which may be empty."""

    def trial(build: Branch, then: Callable[[Sequence[Held]], list] = list) -> list:
        with graph.constants.branch(), graph.block():
            return then(build())

    pairs = enumerate(zip(*map(trial, builds), strict=True))
    starts = {i: common_start(a, b) for i, (a, b) in pairs if isinstance(a, list)}

    def added(results: Sequence[Held]) -> list[Held]:
        """None where nothing is."""

        def as_one(items: Items, axis: int | None) -> relax.Expr | None:
            return together(graph, items, axis).tensor if items else None

        each = enumerate(results)
        return [as_one(x[len(starts[i]) :], axes[i]) if i in starts else x for i, x in each]

    # Each reading of a branch has its own symbols, so only those from outside it recur.
    empty: dict[int, Tensor] = {}
    for build in builds:
        for i, (a, b) in enumerate(zip(trial(build, added), trial(build, added), strict=True)):
            if i in starts and a is not None:
                one, other, axis = [*tensor(a).shape], [*tensor(b).shape], axes[i] or 0
                one[axis_of(axis, len(one))] = other[axis] = 0
                if not all(map(is_spelt_alike, one, other)):
                    raise Decline("a branch appends to a sequence, and decides the item's shape")
                empty[i] = tensor(a)._replace(shape=tuple(one))

    def flat(build: Branch) -> list[relax.Expr]:
        results = [(i, x) for i, x in enumerate(added(build())) if i in empty or i not in starts]
        return [
            graph.emit(relax.op.zeros(shape_expr(empty[i].shape), empty[i].dtype))
            if x is None and i in empty
            else x
            for i, x in results
        ]

    chosen = branching.choose(graph, condition, [functools.partial(flat, x) for x in builds])
    if chosen is None:
        return None
    rest = iter(chosen)
    return [
        [*starts[i], *([Many(next(rest), axis)] if i in empty else [])]
        if i in starts
        else next(rest)
        for i, axis in enumerate(axes)
    ]
