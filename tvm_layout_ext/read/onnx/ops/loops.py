"""Loop and Scan. A few steps that are counted while loading are unrolled."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from tvm.relax import Expr, op

from ....errors import Decline, UserError
from ....ir.extents import Extent, equal, simplest
from ....simplify.builder import Builder
from ...parts import looping
from ...parts.looping import Outcome, Piece
from ...parts.values import Given, axis_of, constant, elements, scalar, shape_of
from ..node import Node, Value, converts
from ..subgraphs import Subgraph, joining_axis
from .sequences import Many, appended_to, is_counted, together

Results = tuple[Value, ...]
# Steps, and nodes in all steps, up to which a loop is unrolled by choice.
_FEW_STEPS, _FEW_NODES = 16, 1024
# The same where unrolling serves more: the body may need its step's number while loading, and any
# operator may take a sequence whose length is known.
_MOST_STEPS, _MOST_NODES = 1024, 16384


def _known(graph: Builder, given: Given) -> int:
    (value,) = elements(graph, given)
    if not isinstance(value, int):
        raise Decline("the count of its steps comes at run time")
    return value


def _columns(steps: list[list[Expr]]) -> list[tuple[Expr, ...]]:
    if not steps:
        raise Decline("it takes no step")
    return list(zip(*steps, strict=True))


def _attempt(graph: Builder, build: Callable[[], Results]) -> Results | None:
    """If it fails, it leaves nothing behind."""
    with contextlib.suppress(Decline, UserError):
        with graph.constants.branch(), graph.block() as bindings:
            results = build()
        for binding in bindings:
            graph.append(binding)
        return results
    return None


def _unrolled_or_not(
    node: Node,
    body: Subgraph,
    state: Sequence[Value],
    unrolled: Callable[[int], Results],
    as_loop: Callable[[], Results],
) -> Results:
    """`unrolled` declines if there are more steps than it is allowed."""
    has_sequence, operators = any(isinstance(x, list) for x in state), body.operators
    steps, nodes = (_MOST_STEPS, _MOST_NODES) if has_sequence else (_FEW_STEPS, _FEW_NODES)
    is_innermost = {"Loop", "Scan"}.isdisjoint(operators)
    few = min(steps, nodes // max(len(operators), 1)) if is_innermost else 0
    if (results := _attempt(node.graph, lambda: unrolled(max(few, 1)))) is not None:
        return results
    try:
        return as_loop()
    except looping.Endless:
        raise
    except (Decline, UserError):
        if (results := _attempt(node.graph, lambda: unrolled(_MOST_STEPS))) is None:
            raise
        return results


def _unrolled_loop(
    node: Node, count: Given | None, goes_on: Given, state: Results, body: Subgraph, most: int
) -> Results:
    graph, steps = node.graph, []
    limit = None if count is None else _known(graph, count)
    for step in itertools.count():
        if (limit is not None and step >= limit) or not _known(graph, goes_on):
            break
        if step >= most:
            raise Decline("it takes too many steps")
        left = limit - step - 1 if limit is not None and limit <= most else 0
        counters = constant(step, "int64"), constant(True, "bool")
        goes_on, *results = body.read(*counters, *state, steps_left=left)
        state, outputs = tuple(results[: len(state)]), results[len(state) :]
        steps.append(outputs)
    if not any(node.wanted[len(state) :]):
        return state
    return *state, *(op.stack(column) for column in _columns(steps))


class _Resized(Exception):
    """Names the sequences of the state whose lengths a step changes."""


def _loop(
    node: Node,
    count: Given | None,
    goes_on: Given,
    state: Results,
    body: Subgraph,
    resized: frozenset[int] = frozenset(),
) -> Results:
    """The items of a sequence that keeps its length are part of the state. What a step appends to
    another is one of its outputs, unless it may read the items: then they are carried as a stack.
    """
    graph = node.graph
    if any(x is None for x in state):
        raise Decline("its state is an empty optional, and its steps are not counted")
    lists = {i: x for i, x in enumerate(state) if isinstance(x, list)}
    axes = {i: joining_axis(body.model, body.graph.inputs[2 + i]) for i in lists}
    steady = {i for i, x in lists.items() if x and is_counted(x)} - resized
    is_read = "SequenceAt" in body.operators
    stacks = {i for i in resized if is_read and axes[i] is None}
    growing = lists.keys() - steady - stacks

    def carried(values: Sequence[Expr]) -> Iterator[Expr]:
        for i, x in enumerate(values[: len(state)]):
            if i in steady:
                yield from x
            elif i not in growing:
                yield together(graph, x, None).tensor if i in stacks else x

    def whole(tensors: list[Expr], joined: dict[int, Expr]) -> list[Expr]:
        rest = iter(tensors)

        def value(i: int) -> Value:
            if i in growing:
                return [*lists[i], Many(joined[i], axes[i])] if i in joined else lists[i]
            if i in steady:
                return [next(rest) for _ in lists[i]]
            return [Many(next(rest))] if i in stacks else next(rest)

        return list(map(value, range(len(state))))

    def step(done: Extent, tensors: list[Expr], joined: dict[int, Expr]) -> Outcome:
        counters, given = (scalar(graph, done), constant(True, "bool")), whole(tensors, joined)
        again, *results = body.read(*counters, *given, like=[None, *given])
        kept = {i for i in steady if is_counted(results[i]) and len(results[i]) == len(lists[i])}
        if kept != steady:
            raise _Resized(*(steady - kept))
        pieces = {}
        for i, result in enumerate(results):
            if i in growing and (new := appended_to(given[i], result)):
                x = together(graph, new, axes[i]).tensor
                pieces[i] = Piece(x, axis_of(axes[i] or 0, x.ty.ndim))
            elif len(state) <= i < len(node.wanted) and node.wanted[i]:
                pieces[i] = looping.stacked(graph, result)
        return Outcome(again, list(carried(results)), pieces)

    try:
        last, joined = looping.repeat(graph, count, goes_on, list(carried(state)), step)
    except _Resized as sequences:
        return _loop(node, count, goes_on, state, body, resized.union(sequences.args))
    return *whole(last, joined), *map(joined.get, range(len(state), len(node.wanted)))


@converts("Loop")
def loop(
    node: Node,
    count: Given | None = None,
    goes_on: Given | None = None,
    *state: Value,
    body: Subgraph,
) -> Results:
    given = node, count, constant(True, "bool") if goes_on is None else goes_on, state, body
    return _unrolled_or_not(
        node, body, state, lambda most: _unrolled_loop(*given, most), lambda: _loop(*given)
    )


@converts("Scan")
def scan(
    node: Node,
    *inputs: Expr,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Results:
    if node.opset < 9:
        raise Decline("it scans batches; export the model with opset 9 or newer")
    graph, start = node.graph, inputs[:-num_scan_inputs]
    zeros = [0] * max(len(inputs), len(node.wanted))
    axes, directions = scan_input_axes or zeros, scan_input_directions or zeros
    scanned = list(zip(inputs[-num_scan_inputs:], axes, directions, strict=False))
    lengths = [shape_of(x)[axis] for x, axis, _ in scanned]
    count = simplest(lengths)
    for length in lengths:
        graph.assert_that(equal(length, count), "the inputs of a Scan differ in length")
    axes, directions = scan_output_axes or zeros, scan_output_directions or zeros

    def step(done: Extent, state: Sequence[Expr], **options: object) -> list[Expr]:
        items = [
            looping.item(graph, x, count - 1 - done if is_back else done, axis)
            for x, axis, is_back in scanned
        ]
        return body.read(*state, *items, **options)

    def unrolled(most: int) -> Results:
        if (total := _known(graph, count)) > most:
            raise Decline("it takes too many steps")
        state, steps = start, []
        for done in range(total):
            results = step(done, state, steps_left=total - done - 1)
            state, outputs = tuple(results[: len(state)]), results[len(state) :]
            steps.append(outputs)
        return *state, *(
            op.stack(column[:: -1 if is_back else 1], axis)
            for column, axis, is_back in zip(_columns(steps), axes, directions, strict=False)
        )

    def outcome(done: Extent, state: list[Expr], _: object) -> Outcome:
        results = step(done, state, like=state)
        outputs = zip(results[len(state) :], axes, strict=False)
        pieces = {i: looping.stacked(graph, x, axis) for i, (x, axis) in enumerate(outputs)}
        return Outcome(True, results[: len(state)], pieces)

    def as_loop() -> Results:
        last, joined = looping.repeat(graph, count, True, start, outcome)
        return *last, *(op.flip(x, axes[i]) if directions[i] else x for i, x in joined.items())

    return _unrolled_or_not(node, body, start, unrolled, as_loop)
