"""The vocabulary in which a rule describes an operator, and the table of rules."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm import relax

from ..errors import Decline as Decline
from ..ir.operators import qualified
from .value import Layout


class Layouts(NamedTuple):
    """A layout for each tensor operand and result of one call, with tuples flattened."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    @property
    def data(self) -> Layout:
        return self.operands[0]

    @property
    def result(self) -> Layout:
        return self.results[0]


# One label per axis of a tensor. Equal labels in two tensors mark the same axis. A tuple of
# labels is an axis made of several, outermost first. None keeps the tensor's original layout.
Axes = Sequence[Hashable] | None
Term = Callable[[Layouts], Any]


@dataclass(frozen=True)
class Signature:
    """How the axes of one call relate, and which attributes and arguments name them."""

    operands: Sequence[Axes]  # one per tensor operand; any left out are None
    results: Sequence[Axes]
    # Labels that the operator acts along, and that therefore cannot be blocked.
    whole: Collection[Hashable] = ()
    # Whether an axis of extent one stands for any extent, as in a bias.
    broadcasts: bool = False
    # Whether the result is the operand's memory under another shape.
    reshapes: bool = False
    # New attribute values, by name.
    attrs: Mapping[str, Term] = field(default_factory=dict)
    # New arguments, by position, from the layouts and the old argument.
    args: Mapping[int, Callable[[Layouts, relax.Expr], relax.Expr]] = field(default_factory=dict)
    # Attributes that spell the layout of a tensor (operands count from 0, the result is -1).
    # These are what `desired_layouts` sets, in this order.
    spelled: Mapping[str, int] = field(default_factory=dict)
    # Further conditions; each raises Decline.
    checks: Sequence[Term] = ()
    # Whether a tie between the operands' layouts goes to a converted one, not to the first.
    prefers_converted: bool = False


Rule = Callable[[relax.Call], Signature]

RULES: dict[str, Rule] = {}
NO_RULE: dict[str, str] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a built-in rule for the Relax operators in a space-separated list."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(qualified(names), function))
        return function

    return register


def no_rule(names: str, reason: str) -> None:
    NO_RULE.update(dict.fromkeys(qualified(names), reason))


def axes_of(expr: relax.Expr) -> list[int]:
    """Labels 0, 1, 2... for the axes of a tensor."""
    return list(range(expr.ty.ndim))


def position(axis: int) -> Term:
    """An attribute that names one axis of the first operand."""
    return lambda layouts: layouts.data.position(axis)


def positions(axes: Iterable[int]) -> Term:
    """An attribute that names a set of the first operand's axes, with their inner blocks."""
    named = set(axes)
    return lambda layouts: [i for i, dim in enumerate(layouts.data) if dim.axis in named]


def innermost(*axes: int, operand: int = 0) -> Term:
    """A check that these axes of an operand stay last in memory, in order."""

    def check(layouts: Layouts) -> None:
        layout = layouts.operands[operand]
        if [tuple(dim) for dim in layout[-len(axes) :]] != [(axis, 0) for axis in axes]:
            raise Decline("it works on its last axes, which must stay last")

    return check
