"""Branches, loops, assertions, and the operators that only training needs."""

import functools
import operator
from collections.abc import Callable, Sequence

from torch import fx
from tvm.relax import Expr

from ...errors import Decline
from ...ir.extents import Extent, equal
from ..parts import branching, looping, moving
from ..parts.values import elements, is_numeric, is_tensor, scalar, shape_of
from . import scalars
from .arguments import Argument
from .node import FOR_INFERENCE, Node, converts

Branch = Callable[..., list[Expr]]


@converts("cond")
def choice(
    node: Node, condition: Argument, then: Branch, otherwise: Branch, operands: Sequence[Argument]
) -> list[Expr]:
    builds = [functools.partial(branch, *operands) for branch in (then, otherwise)]
    if is_numeric(known := elements(node.graph, condition)):
        return builds[not known[0]]()
    return branching.fork(node.graph, condition, builds)


@converts("while_loop")
def while_loop(
    node: Node, goes_on: Branch, body: Branch, start: Sequence[Argument], fixed: Sequence[Argument]
) -> list[Argument]:
    """An integer in the state is carried as a tensor."""
    graph = node.graph

    def operands(state: Sequence[Expr]) -> list[Argument]:
        pairs = zip(state, start, strict=True)
        return [x if is_tensor(like) else moving.signed_extents(graph, x)[0] for x, like in pairs]

    def step(_: Extent, state: list[Expr], __: object) -> looping.Outcome:
        state = body(*operands(state), *fixed)
        return looping.Outcome(goes_on(*operands(state), *fixed)[0], state, {})

    first = [x if is_tensor(x) else scalar(graph, x) for x in start]
    return operands(looping.repeat(graph, None, goes_on(*start, *fixed)[0], first, step)[0])


@converts("scan")
def scan(
    node: Node, body: Branch, start: Sequence[Expr], xs: Sequence[Expr], fixed: Sequence[Argument]
) -> list[Expr]:
    graph = node.graph

    def step(done: Extent, state: list[Expr], _: object) -> looping.Outcome:
        results = body(*state, *(looping.item(graph, x, done, 0) for x in xs), *fixed)
        pieces = (looping.stacked(graph, x) for x in results[len(state) :])
        return looping.Outcome(True, results[: len(state)], dict(enumerate(pieces)))

    count, *others = (shape_of(x)[0] for x in xs)
    for length in others:
        node.require(equal(length, count), "the inputs of a scan differ in length")
    last, joined = looping.repeat(graph, count, True, start, step)
    return [*last, *joined.values()]


def _counts_kept_boxes(condition: fx.Node | bool) -> bool:
    """torchvision traces as if NMS kept two boxes or more, and asserts it. Fewer are as good."""
    match condition:
        case fx.Node(target=operator.ge, args=(fx.Node(args=(fx.Node() as kept, 0)), 2)):
            return str(kept.target) == "torchvision.nms.default"
    return False


@converts("_assert_async _assert_scalar")
def assertion(node: Node, condition: Argument, assert_msg: str = "an assertion") -> None:
    if _counts_kept_boxes(node.call.args[0]):
        return
    condition = scalar(node.graph, condition, "bool") if is_tensor(condition) else condition
    node.require(
        condition, f"the model's check fails: {assert_msg.rstrip('.')}. Give inputs that pass it"
    )


@converts("sym_constrain_range sym_constrain_range_for_size")
def in_range(node: Node, size: Extent, *, min: int | None = None, max: int | None = None) -> None:
    least = 0 if min is None and node.operator.endswith("size") else min
    for limit, holds, words in (least, "ge", "least"), (max, "le", "most"):
        if limit is not None:
            name = node.call.args[0]
            assertion(node, scalars.compute(holds, size, limit), f"{name} is at {words} {limit}")


@converts("_assert_tensor_metadata")
def typed_as_traced(*_: object, **__: object) -> None:
    """Every tensor is held to the type that it was traced with."""


@converts("native_dropout _native_batch_norm_legit_functional rrelu_with_noise_functional")
@converts("bernoulli.p")
def for_training(*_: object, **__: object) -> None:
    raise Decline(f"it is in training mode. {FOR_INFERENCE}")
