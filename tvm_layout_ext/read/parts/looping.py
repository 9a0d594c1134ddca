"""A loop whose count comes at run time.

Its body is read until the types settle. At first each tensor of the state is taken to stay what it
was. One that does not becomes a parameter, and each extent that changes becomes a symbol.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tvm
from tvm import relax, tirx
from tvm.relax import Expr, op

from ...errors import Decline
from ...ir import extents as ex
from ...ir.closures import closed
from ...ir.drivers import PART_OF_A_LOOP
from ...ir.extents import Extent, equals, fresh, is_spelt_alike, provably_equal, shape_expr
from ...ir.loops import Loop, loop_bindings
from ...ir.tensor import Tensor, tensor
from ...simplify.builder import Builder
from . import moving
from .values import Given, axis_of, elements, emit, is_tensor, scalar, shape_of


class Endless(Decline):
    """Nothing could end the loop."""


class Piece(NamedTuple):
    """What one step adds to a result, along an axis."""

    tensor: Expr
    axis: int


class Outcome(NamedTuple):
    goes_on: Given
    state: Sequence[Expr]
    pieces: dict[int, Piece]  # by any number that names their result


# It takes the step's number, the state, and the earlier steps' pieces, joined.
Body = Callable[[Extent, list[Expr], dict[int, Expr]], Outcome]


def stacked(graph: Builder, x: Expr, axis: int = 0) -> Piece:
    """As one item along a new axis."""
    return Piece(emit(graph, op.expand_dims(x, axis)), axis_of(axis, x.ty.ndim + 1))


def item(graph: Builder, x: Expr, index: Extent, axis: int) -> Expr:
    """For an index that lies inside the axis, and so needs no check."""
    return emit(graph, op.take(x, scalar(graph, index), axis, mode="clip"))


def _variable(graph: Builder, shape: Sequence[Extent], dtype: str) -> relax.Var:
    var = relax.Var(graph.layer, relax.TensorType(shape_expr(shape), dtype))
    graph.constants.sizes.add(var)
    return var


class _State:
    """What is known to hold for the state in every step."""

    def __init__(self, start: Sequence[Expr]) -> None:
        self.start = start
        self.shapes: dict[int, list[Extent]] = {}  # of the tensors that change
        self.symbols: list[tvm.ir.Var] = []  # extents that change alike share one
        self.may_stretch = False  # whether an extent of 1 becomes a dynamic one

    def variables(self, graph: Builder) -> dict[int, relax.Var]:
        types = ((i, shape, tensor(self.start[i]).dtype) for i, shape in self.shapes.items())
        return {i: _variable(graph, shape, dtype) for i, shape, dtype in types}

    def admit(self, given: Sequence[Expr], results: Sequence[Expr]) -> bool:
        """Allows for a step's results, and says whether it did so already."""
        changes: list[tuple[Extent, Extent, tvm.ir.Var]] = []
        known, is_settled = set(self.symbols), True

        def extent(old: Extent, new: Extent) -> Extent:
            nonlocal is_settled
            if old not in known and provably_equal(old, new):
                return old
            for first, second, symbol in changes:
                if is_spelt_alike(old, first) and provably_equal(new, second):
                    return symbol
            is_settled &= old in known
            self.may_stretch |= equals(old, 1) and not isinstance(new, int)
            changes.append((old, new, fresh()))
            return changes[-1][2]

        for i, (old, new) in enumerate(zip(given, results, strict=True)):
            _require_alike(tensor(old), new, "its state")
            if i in self.shapes or not new.same_as(old):
                is_settled &= i in self.shapes
                self.shapes[i] = list(map(extent, shape_of(old), shape_of(new)))
        self.symbols = [symbol for *_, symbol in changes]
        return is_settled and len(changes) == len(known)


def _require_alike(old: Tensor, new: Expr, what: str) -> None:
    if not is_tensor(new):
        raise Decline(f"{what} does not stay a tensor")
    if (old.rank, old.dtype) != (tensor(new).rank, tensor(new).dtype):
        raise Decline(f"{what} changes from {old} to {tensor(new)}, and its steps are not counted")


class _Joined:
    """What is known of the pieces. None stands for an extent that may differ from step to step."""

    def __init__(self, piece: Piece) -> None:
        self.axis, self.first = piece.axis, tensor(piece.tensor)
        self.each: list[Extent | None] = list(self.first.shape)

    def admit(self, piece: Piece) -> bool:
        """Each reading of a body has its own symbols, so only those from outside it recur."""
        _require_alike(self.first, piece.tensor, "one of its outputs")
        pairs = enumerate(zip(self.each, shape_of(piece.tensor), strict=True))
        varying = {i for i, (a, b) in pairs if a is not None and not is_spelt_alike(a, b)}
        self.each = [None if i in varying else extent for i, extent in enumerate(self.each)]
        return varying <= {self.axis}

    def shape(self, unknown: Callable[[], Extent], steps: Extent | None = None) -> list[Extent]:
        shape, length = list(self.each), self.each[self.axis]
        shape[self.axis] = None if steps is None or length is None else ex.product([steps, length])
        return [unknown() if extent is None else extent for extent in shape]

    def extended(self, graph: Builder, joined: Expr, piece: Piece | None) -> Expr:
        """While it is empty, it has none of the extents that only a step can tell."""
        if piece is None:
            return joined
        shape = shape_of(piece.tensor)
        shape[self.axis] = length = shape_of(joined)[self.axis]
        for old, new in zip(shape_of(joined), shape, strict=True):
            agrees = tirx.Or(ex.equal(length, 0), ex.equal(old, new))
            graph.assert_that(agrees, "the steps of a loop give outputs of different shapes")
        return emit(
            graph, op.concat([moving.reshape(graph, joined, shape), piece.tensor], self.axis)
        )


@contextlib.contextmanager
def _reading(graph: Builder, is_general: bool) -> Iterator[list[relax.Binding]]:
    was_general, graph.is_general = graph.is_general, graph.is_general or is_general
    try:
        with graph.constants.branch(), graph.block() as bindings:
            yield bindings
    finally:
        graph.is_general = was_general


def _is_true(graph: Builder, condition: Given) -> bool:
    (known,) = elements(graph, condition)
    return isinstance(known, int) and bool(known)


def _goes_on(graph: Builder, condition: Given, done: Extent, count: Given | None) -> Expr:
    if count is None:
        return scalar(graph, condition, "bool")
    is_left = op.less(scalar(graph, done), scalar(graph, count))
    if _is_true(graph, condition):
        return emit(graph, is_left)
    return emit(graph, op.logical_and(is_left, scalar(graph, condition, "bool")))


def repeat(
    graph: Builder, count: Given | None, goes_on: Given, start: Sequence[Expr], body: Body
) -> tuple[list[Expr], dict[int, Expr]]:
    """At most `count` steps. Gives the last state, and all steps' pieces, joined."""
    (most,) = [None] if count is None else elements(graph, count)
    count = None if isinstance(most, int) and most >= ex.LARGEST_EXTENT else count
    state, joined, is_settled = _State(start), dict[int, _Joined](), False
    while not is_settled:
        with _reading(graph, state.may_stretch) as bindings:
            done, changing, symbols = fresh("step"), state.variables(graph), state.symbols
            given = [changing.get(i, x) for i, x in enumerate(start)]
            so_far = {i: _variable(graph, x.shape(fresh), x.first.dtype) for i, x in joined.items()}
            outcome = body(done, given, so_far)
            is_settled = state.admit(given, outcome.state)
            for i, piece in outcome.pieces.items():
                is_settled &= i in joined and joined[i].admit(piece)
                joined.setdefault(i, _Joined(piece))
            if is_settled:
                results = [
                    _goes_on(graph, outcome.goes_on, done + 1, count),
                    shape_expr([done + 1]),
                    *(outcome.state[i] for i in changing),
                    *(
                        joined[i].extended(graph, x, outcome.pieces.get(i))
                        for i, x in so_far.items()
                    ),
                ]
                result = graph.bind(graph.emit(relax.Tuple(results)))
                is_counted = _is_true(graph, outcome.goes_on)
    if (is_counted := is_counted and _is_true(graph, goes_on)) and count is None:
        raise Endless("it never ends: it has no count, and its condition is always true")

    counters = [_variable(graph, [], "bool"), relax.Var("done", relax.ShapeType([done]))]
    outer = {s for x in joined.values() for e in x.each for s in ex.symbols(e)}
    own = {s for x in so_far.values() for s in relax.analysis.tir_vars_in_type(x.ty)} - outer
    step, fixed = closed(
        graph.module,
        relax.SeqExpr([relax.BindingBlock(bindings)], result),
        [*counters, *changing.values(), *so_far.values()],
        {done, *symbols, *own},
    )
    step = step.with_attr(PART_OF_A_LOOP, len(graph.module.get().functions))
    empty = [op.zeros(shape_expr(x.shape(int, 0)), x.first.dtype) for x in joined.values()]
    first = [_goes_on(graph, goes_on, 0, count), shape_expr([0]), *(start[i] for i in changing)]
    steps = ex.greatest(most, 0) if is_counted and most is not None else None
    last = [
        *state.variables(graph).values(),
        *(_variable(graph, x.shape(fresh, steps), x.first.dtype) for x in joined.values()),
    ]
    types = [counters[0].ty, relax.ShapeType(ndim=1), *(x.ty for x in last)]
    loop = Loop(step, [*first, *map(graph.emit, empty), *fixed], types)
    whole = graph.new_var(relax.TupleType(types))
    for binding in loop_bindings(graph.module, loop, whole):
        graph.append(binding)
    fields = (graph.emit(relax.TupleGetItem(whole, i)) for i in range(len(counters), len(types)))
    changed = {i: next(fields) for i in changing}
    return [changed.get(i, x) for i, x in enumerate(start)], dict(zip(joined, fields, strict=True))
