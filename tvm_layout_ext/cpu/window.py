"""Vector loops for a reduction in which the output's channels share no operand.

Where the channels lie innermost in the data, as in a depthwise convolution or a pool, a tile holds
several positions of one vector of channels. Where a reduced axis does, the vectors lie along it.
"""

import itertools
import math
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import Load
from ..ir.tensor import Extent, equals, estimate_elements, plain, substitute
from ..kernel import emit
from ..kernel.stages import find_all, split_guard, variables
from .machine import Machine
from .nests import Nest, Reduction, simplified, without_cast
from .vector_math import vectorizable

_ACCUMULATORS = 8
_LONGEST_UNROLLED_WINDOW = 11
_MOST_EDGE_TILES = 4
_ENOUGH_TASKS = 96

At = dict[Var, Any]


def runs_along(term: Expr, axis: Var) -> bool:
    """Whether `axis` steps through the innermost dimension of some operand."""
    return any(
        load.indices and axis in variables(load.indices[-1]) for load in find_all(Load, term)
    )


def _without_padding(reduction: Reduction) -> tuple[list[Expr], Expr]:
    """The conditions outside which a term changes nothing, and the term inside them."""
    term = reduction.term
    guards, inside, fill = split_guard(term)
    if guards and tvm_ffi.structural_equal(fill, reduction.init):
        return guards, inside
    if isinstance(term, tirx.Mul) and reduction.combine is tirx.Add:
        guards, inside, fill = split_guard(without_cast(term.a))
        if isinstance(fill, tirx.FloatImm | tirx.IntImm) and fill.value == 0:
            return guards, inside.astype(term.ty) * term.b
    return [], term


class _ChannelTiles:
    def __init__(self, nest: Nest, reduction: Reduction, machine: Machine) -> None:
        self.nest, self.reduction = nest, reduction
        self.guards, self.term = _without_padding(reduction)
        *self.outer, self.channel = nest.axes
        self.lanes = machine.lanes(str(reduction.term.ty))

        # The last spatial axis is tiled, and the window unrolled along it, so that neighbouring
        # outputs share their loads and the padding is left out at compile time.
        self.along, self.width = Var("none", "int64"), 1
        self.tap, self.taps = Var("none", "int64"), 1
        sliding = self._sliding_index()
        if sliding is not None:
            self.along, self.tap, self.index = self.outer.pop(), *sliding
            self.width, self.taps = nest.axes[self.along], reduction.axes[self.tap]
        tallest = min(self.width, _ACCUMULATORS, machine.registers - self.taps - 2)
        heights = range(max(tallest, 1), (tallest - 1) // 2, -1)
        self.height = min(heights, key=lambda height: -(-self.width // height) * (height + 1))
        self.vectors = max(1, _ACCUMULATORS // 2 // self.height)

    def _sliding_index(self) -> tuple[Var, Expr] | None:
        if not self.outer or not isinstance(self.nest.axes[self.outer[-1]], int):
            return None
        for index in (i for load in find_all(Load, self.term) for i in load.indices):
            for tap, taps in self.reduction.axes.items():
                is_short = isinstance(taps, int) and 0 < taps <= _LONGEST_UNROLLED_WINDOW
                if is_short and variables(index) == {self.outer[-1], tap}:
                    return tap, index
        return None

    def loops(self) -> tirx.Stmt:
        channels, strip = self.nest.axes[self.channel], self.lanes * self.vectors
        extents = [self.nest.axes[axis] for axis in self.outer]
        # Few rows are too few tasks for the threads; then the channels are shared out too.
        most = _ENOUGH_TASKS // max(estimate_elements(extents), 1)
        is_whole = isinstance(channels, int) and channels % strip == 0
        parts = max(
            n for n in range(1, most + 2) if n == 1 or (is_whole and channels // strip % n == 0)
        )
        share = channels // parts

        def task(indices: list[Expr]) -> tirx.Stmt:
            at, first = dict(zip(self.outer, indices, strict=False)), indices[-1] * share

            def column(start: Any, is_inside: bool) -> tirx.Stmt:
                return emit.strips(
                    share,
                    strip,
                    lambda c, count: self._tile(at, start, first + c, count, is_inside),
                )

            return self._columns(column)

        return emit.threads([*extents, parts], self.nest.work, task)

    def _columns(self, column: emit.Body) -> tirx.Stmt:
        """Tiles at the edges are written out; those that meet no padding share one loop."""
        height, last = self.height, self.width - self.height
        starts = [min(start, last) for start in range(0, self.width, height)]
        inside = [
            start
            for start in starts
            if start % height == 0
            and all(
                equals(self._holds(guard, start + row, tap), 1)
                for guard in self.guards
                if self.along in variables(guard)
                for row, tap in itertools.product(range(height), range(self.taps))
            )
        ]
        edges = [start for start in starts if start not in inside]
        is_run = inside == list(range(inside[0], inside[-1] + 1, height)) if inside else True
        if len(edges) > _MOST_EDGE_TILES or not is_run:
            return emit.loop(len(starts), lambda i: column(tirx.min(i * height, last), False))
        middle = emit.loop(len(inside), lambda i: column(i * height + inside[0], True))
        before = [column(start, False) for start in edges if inside and start < inside[0]]
        after = [column(start, False) for start in edges if not inside or start > inside[0]]
        return emit.sequence([*before, *([middle] if inside else []), *after])

    def _holds(self, guard: Expr, position: Any, tap: int) -> Any:
        return plain(simplified(substitute(guard, {self.along: position, self.tap: tap}), {}))

    def _tile(self, at: At, start: Any, channel: Expr, count: int, is_inside: bool) -> tirx.Stmt:
        reduction = self.reduction
        rolled = {axis: n for axis, n in reduction.axes.items() if not axis.same_as(self.tap)}
        per_tap = {self.along, self.tap, self.channel}
        row_guards = [guard for guard in self.guards if not variables(guard) & per_tap]
        guards = [
            guard
            for guard in self.guards
            if variables(guard) & per_tap and not (is_inside and self.along in variables(guard))
        ]

        def add(sums: list[Var], known: At, row: int, tap: int) -> tirx.Stmt:
            def update(lane: Expr) -> tirx.Stmt:
                here = known | {
                    self.along: start + row,
                    self.tap: tap,
                    self.channel: channel + lane,
                }
                term = vectorizable(substitute(self.term, here))
                total = reduction.combine(emit.load(sums[row], [lane]), term)
                conditions = [substitute(guard, here) for guard in guards]
                return emit.when(conditions, emit.store(sums[row], [lane], total))

            return emit.vectors(count, self.lanes, update)

        def window_row(sums: list[Var], indices: list[Expr]) -> tirx.Stmt:
            known = at | dict(zip(rolled, indices, strict=True))
            body = emit.sequence(add(sums, known, *pair) for pair in self._reading_order())
            return emit.when([substitute(guard, known) for guard in row_guards], body)

        def finish(row: int, lane: Expr, total: Expr) -> tirx.Stmt:
            return self.nest.store(
                at | {self.along: start + row, self.channel: channel + lane}, total
            )

        return emit.register_tile(
            (self.height, count),
            self.lanes,
            reduction.init,
            lambda sums: emit.loops(list(rolled.values()), lambda i: window_row(sums, i)),
            finish,
        )

    def _reading_order(self) -> list[tuple[int, int]]:
        """Outputs and taps by the element that they read, so that it stays in one register."""
        pairs = list(itertools.product(range(self.height), range(self.taps)))
        if len(pairs) == 1:
            return pairs
        return sorted(pairs, key=lambda pair: self._holds(self.index, *pair))


def _along_reduced_axis(nest: Nest, reduction: Reduction, lanes: int) -> tirx.Stmt:
    """With `lanes` of one, the plain loops that fit any reduction."""
    *rolled, last = reduction.axes or [Var("none", "int64")]
    extent, term, combine = reduction.axes.get(last, 1), reduction.term, reduction.combine
    # Two vectors at a time, for two chains of additions.
    width = lanes * 2 if lanes > 1 and isinstance(extent, int) and extent >= 4 * lanes else lanes

    def element(indices: list[Expr], sums: Var) -> tirx.Stmt:
        at = dict(zip(nest.axes, indices, strict=True))

        def merge(count: int, other: emit.Body) -> tirx.Stmt:
            return emit.vector(
                count, lambda i: emit.store(sums, [i], combine(emit.load(sums, [i]), other(i)))
            )

        def line(outer: list[Expr]) -> tirx.Stmt:
            known = at | dict(zip(rolled, outer, strict=True))

            def strip(start: Expr, count: int) -> tirx.Stmt:
                return merge(
                    count, lambda i: vectorizable(substitute(term, known | {last: start + i}))
                )

            return emit.strips(extent, width, strip)

        halves = [width >> step for step in range(1, int(math.log2(width)) + 1)]
        return emit.sequence(
            [
                emit.vector(width, lambda i: emit.store(sums, [i], reduction.init)),
                emit.loops([reduction.axes[axis] for axis in rolled], line),
                *(merge(half, lambda i, half=half: emit.load(sums, [i + half])) for half in halves),
                nest.store(at, emit.load(sums, [0])),
            ]
        )

    return emit.threads(
        list(nest.axes.values()),
        nest.work,
        lambda indices: emit.local(width, term.ty, lambda sums: element(indices, sums)),
    )


def _is_neutral(reduction: Reduction) -> bool:
    """Whether every lane may start from the initial value."""
    neutral: dict[Any, Extent] = {tirx.Add: 0, tirx.Mul: 1}
    return reduction.init.value == neutral.get(reduction.combine, reduction.init.value)


def emit_reduction(nest: Nest, machine: Machine) -> tirx.Stmt:
    reduction = nest.reduction
    assert reduction is not None
    if nest.axes and nest.work and runs_along(reduction.term, list(nest.axes)[-1]):
        return _ChannelTiles(nest, reduction, machine).loops()
    is_contiguous = reduction.axes and runs_along(reduction.term, list(reduction.axes)[-1])
    lanes = machine.lanes(str(reduction.term.ty)) if is_contiguous and _is_neutral(reduction) else 1
    return _along_reduced_axis(nest, reduction, lanes)
