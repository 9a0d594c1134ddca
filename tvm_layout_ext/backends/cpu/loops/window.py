"""Loops for a reduction whose data has the output's channels innermost: a depthwise convolution,
a pool, or a sum over pixels. A tile holds several positions of a few vectors of channels.
"""

import itertools

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load, loaded_buffer
from ....ir.extents import (
    Extent,
    estimate_elements,
    fixed,
    greatest,
    int64,
    lowest,
    simplify,
    substitute,
)
from ....kernel import emit
from ....kernel.addresses import offset_of, read, strides, write
from ....kernel.formulas import combine, reads_memory
from ....kernel.nests import Accumulation, Nest, without_cast
from ....kernel.stages import find_all, split_guard, variables
from ..blocking import is_far, when_far
from ..machine import Machine
from .long_sums import Carry
from .tile import Place, prefetch_lines

_ACCUMULATORS = 8
_LONGEST_UNROLLED_WINDOW = 33
_WINDOWS_PER_THREAD = 6
_ORDERS = tirx.LT, tirx.LE, tirx.GT, tirx.GE
_LINEAR = tirx.Add, tirx.Sub, tirx.Mul

At = dict[Var, Extent]
# Of a tile: when it applies, where it starts, and what padding it checks.
_Variant = tuple[list[Expr], Extent, list[Expr]]


def without_padding(sums: Accumulation) -> tuple[list[Expr], Expr]:
    """The conditions outside which a term changes nothing, and the term inside them."""
    term = sums.term
    guards, inside, fill = split_guard(term)
    if guards and not reads_memory(term.args[0]) and tvm_ffi.structural_equal(fill, sums.init):
        return guards, inside
    if isinstance(term, tirx.Mul) and sums.combine is tirx.Add:
        guards, inside, fill = split_guard(without_cast(term.a))
        is_zero = isinstance(fill, tirx.FloatImm | tirx.IntImm) and fill.value == 0
        if is_zero and not any(map(reads_memory, guards)):
            return guards, inside.astype(term.ty) * term.b
    return [], term


def _is_linear(load: Load) -> bool:
    """Whether its address may be computed anywhere: it reads no memory and divides by nothing."""

    def is_sum(x: Expr) -> bool:
        is_leaf = isinstance(x, tirx.IntImm | Var)
        return is_leaf or (isinstance(x, _LINEAR) and is_sum(x.a) and is_sum(x.b))

    return all(map(is_sum, load.indices))


class WindowLoops:
    def __init__(self, nest: Nest, sums: Accumulation, machine: Machine) -> None:
        self.nest, self.sums, self.machine = nest, sums, machine
        self.guards, self.term = without_padding(sums)
        *self.outer, self.channel = nest.axes
        self.lanes = machine.lanes(sums.term.ty)

        # The last spatial axis is tiled, and the window unrolled along it, so that neighbouring
        # outputs share their loads.
        self.along = Var("none", "int64")
        self.width: Extent = 1
        self.row = Var("row", "int64")  # of a tile
        self.tap, self.taps = Var("none", "int64"), 1
        if (tap := self._sliding_tap()) is not None:
            self.along, self.tap = self.outer.pop(), tap
            self.width, self.taps = nest.axes[self.along], fixed(sums.axes[tap])
        # A free width takes one position less, so that the small last maps fill a tile too.
        width = self.width if isinstance(self.width, int) else _ACCUMULATORS - 1
        # The registers hold a short window's weights, or else a position's data beside its sum.
        room = max(machine.registers - self.taps - 2, machine.registers // 2 - 1)
        tallest = max(min(width, _ACCUMULATORS, room), 1)
        heights = range(tallest, (tallest - 1) // 2, -1)
        self.height = min(heights, key=lambda height: -(-width // height) * (height + 1))
        self.vectors = max(1, _ACCUMULATORS // 2 // self.height)
        # A tile strides through memory, so the CPU does not foresee what the next one needs.
        loads = [] if find_all(tirx.Let, self.term) else find_all(Load, self.term)
        data = [x for x in loads if self.along in variables(x)]
        self.far = [x for x in data if is_far(machine, loaded_buffer(x)) and _is_linear(x)]
        self.written_out: dict[Var, int] = {}  # the summed axes that get no loop, besides the tap

    def _sliding_tap(self) -> Var | None:
        axes = {*self.nest.axes, *self.sums.axes}
        for index in (i for load in find_all(Load, self.term) for i in load.indices):
            for tap, taps in self.sums.axes.items():
                is_short = isinstance(taps, int) and 0 < taps <= _LONGEST_UNROLLED_WINDOW
                if is_short and self.outer and variables(index) & axes == {self.outer[-1], tap}:
                    return tap
        return None

    def statement(self) -> tirx.Stmt:
        channels, strip = self.nest.axes[self.channel], self.lanes * self.vectors
        extents = [self.nest.axes[axis] for axis in self.outer]
        # Few rows are too few tasks for the threads; then the channels are shared out too.
        most = emit.MOST_THREADS * _WINDOWS_PER_THREAD // max(estimate_elements(extents), 1)
        is_whole = isinstance(channels, int) and channels % strip == 0
        parts = max(
            n for n in range(1, most + 2) if n == 1 or (is_whole and channels // strip % n == 0)
        )
        share = channels // parts

        def task(indices: list[Expr]) -> tirx.Stmt:
            at, first = dict(zip(self.outer, indices, strict=False)), indices[-1] * share

            def position(tile: Expr) -> tirx.Stmt:
                return emit.strips(
                    share, strip, lambda c, count: self._tile(at, tile, first + c, count)
                )

            return emit.loop((self.width + self.height - 1) // self.height, position)

        return emit.threads([*extents, parts], self.nest.work, task)

    def _start(self, tile: Expr) -> Expr:
        """The last tile overlaps the one before it, so only a short axis has a partial one."""
        return tirx.min(tile * self.height, int64(greatest(self.width - self.height, 0)))

    def _needed(self, edges: list[Expr], first: Extent, last: Extent) -> list[Expr]:
        """The guards for whole tiles that start from `first` to `last`.

        Each is left out for the positions and taps at which it cannot fail.
        """
        places, needed = list(itertools.product(range(self.height), range(self.taps))), []
        for edge in edges:
            room = edge.b - edge.a if isinstance(edge, tirx.LT | tirx.LE) else edge.a - edge.b
            by_row, by_tap = (
                simplify(substitute(room, {axis: axis + 1}) - room)
                for axis in (self.along, self.tap)
            )
            if not isinstance(by_row, int) or not isinstance(by_tap, int):
                needed.append(edge)
                continue
            worst = substitute(room, {self.along: first if by_row > 0 else last, self.tap: 0})
            lacking = isinstance(edge, tirx.LT | tirx.GT) - lowest(worst)
            gains = [row * by_row + tap * by_tap for row, tap in places]
            if min(gains) < lacking:
                gain = self.row * by_row + self.tap * by_tap
                needed.append(tirx.any(gain >= lacking, edge) if max(gains) >= lacking else edge)
        return needed

    def _cases(self, tile: Expr) -> list[_Variant]:
        edges, start = [g for g in self.guards if self.along in variables(g)], self._start(tile)
        is_fixed = isinstance(self.width, int)
        partial: _Variant = ([], start, edges + [self.along < self.width] * (not is_fixed))
        # A padding's guards each bound the position from one side.
        if not all(isinstance(g, _ORDERS) and not find_all(tirx.FloorMod, g) for g in edges):
            return [partial]
        if not is_fixed:
            whole = self._needed(edges, 0, self.width - self.height)
            return [([self.width >= self.height], start, whole), partial]
        # The first and the last know at compile time which taps to leave out.
        count, last = -(-self.width // self.height), self.width - self.height
        if count == 1 or not edges:
            return [([], 0 if count == 1 else start, edges)]
        ends = [([tile < 1], 0, edges), ([tile > count - 2], last, edges)]
        inner = self._needed(edges, self.height, (count - 2) * self.height)
        return [*ends, *[([], tile * self.height, inner)] * (count > 2)]

    def _fetch_next(self, load: Load, at: At, start: Extent, count: int) -> tirx.Stmt:
        """The elements that `load` stands for in the tile after this one."""
        position, tap = strides(load, [self.along, self.tap])
        stride = (
            position // tap if isinstance(position, int) and isinstance(tap, int) and tap else 1
        )

        def fetch(r: Expr, tap: Expr) -> tirx.Stmt:
            later = substitute(load, at | {self.along: start + self.height + r, self.tap: tap})
            return prefetch_lines(Place(loaded_buffer(load), offset_of(later)), count, level=1)

        taps = max(min(stride, self.taps), 1)  # the others are a neighbour's too
        fetches = emit.unrolled(self.height, lambda r: emit.unrolled(taps, lambda t: fetch(r, t)))
        return when_far(self.machine, loaded_buffer(self.far[0]), fetches)

    def _tile(self, at: At, tile: Expr, channel: Expr, count: int) -> tirx.Stmt:
        width = -(-count // self.lanes) * self.lanes
        totals, stored = (emit.array(self.height * width, self.sums.term.ty) for _ in range(2))

        def each(body: emit.Body) -> tirx.Stmt:
            return emit.unrolled(
                self.height,
                lambda r: emit.vectors(count, self.lanes, lambda c: body(r * width + c)),
            )

        *cases, (_, start, edges) = self._cases(tile)
        adding = self._add(at, start, channel, count, totals, edges)
        for conditions, start, edges in reversed(cases):
            variant = self._add(at, start, channel, count, totals, edges)
            adding = tirx.IfThenElse(*conditions, variant, adding)
        is_fixed, first = isinstance(self.width, int), self._start(tile)

        def finish(r: Expr) -> tirx.Stmt:
            def element(c: Expr) -> tirx.Stmt:
                return self.nest.store(
                    at | {self.along: first + r, self.channel: channel + c},
                    read(stored, r * width + c),
                )

            return emit.strips(
                count, self.lanes, lambda c, n: emit.vector(n, lambda lane: element(c + lane))
            )

        fetches = []
        if self.far:  # then the result is taken to be far too
            result = self.nest.result
            fetches.append(self._fetch_next(result, at | {self.channel: channel}, first, count))
        return emit.sequence(
            [
                *map(emit.allocate, (totals, stored)),
                each(lambda i: write(totals, i, self.sums.init)),
                *fetches,
                adding,
                # Through memory, so that the epilogue need not be written out for each position.
                each(lambda i: write(stored, i, read(totals, i))),
                emit.loop(
                    self.height if is_fixed else tirx.min(self.width - first, self.height), finish
                ),
            ]
        )

    def _update(self, at: At, guards: list[Expr], totals: Place, count: int) -> tirx.Stmt:
        """One term for each of `count` channels, from that of `at` on."""

        def update(c: Expr) -> tirx.Stmt:
            here, own = at | {self.channel: at[self.channel] + c}, totals.offset + c
            term = substitute(self.term, here)
            total = combine(self.sums.combine, read(totals.buffer, own), term)
            return emit.when(
                [substitute(g, here) for g in guards], write(totals.buffer, own, total)
            )

        return emit.vectors(count, self.lanes, update)

    def _add(
        self, at: At, start: Extent, channel: Expr, count: int, totals: Var, edges: list[Expr]
    ) -> tirx.Stmt:
        unrolled = {self.tap, *self.written_out}
        rolled = {axis: n for axis, n in self.sums.axes.items() if axis not in unrolled}
        width, per_tap = -(-count // self.lanes) * self.lanes, {self.along, self.tap, self.channel}
        row_guards = [guard for guard in self.guards if not variables(guard) & per_tap]
        others = [g for g in self.guards if self.along not in variables(g)]
        guards = [g for g in others if variables(g) & per_tap] + edges
        cells = [(r * width, count) for r in range(self.height)]
        carry = Carry(self.sums, rolled.values(), totals, cells, self.lanes)

        def add(known: At, r: Expr) -> tirx.Stmt:
            here = known | {self.along: start + r, self.row: r, self.channel: channel}
            return self._update(here, guards, Place(totals, r * width), count)

        def along_row(known: At) -> tirx.Stmt:
            return emit.unrolled(
                self.taps,
                lambda tap: emit.unrolled(self.height, lambda r: add(known | {self.tap: tap}, r)),
            )

        def window_row(indices: list[Expr]) -> tirx.Stmt:
            known = at | dict(zip(rolled, indices, strict=True))
            taps = emit.sequence(
                along_row(known | dict(zip(self.written_out, index, strict=True)))
                for index in itertools.product(*map(range, self.written_out.values()))
            )
            here = known | dict.fromkeys(self.written_out, 0) | {self.channel: channel}
            fetches = (self._fetch_next(x, here, start, count) for x in self.far)
            conditions = [substitute(guard, known) for guard in row_guards]
            return emit.when(conditions, emit.sequence([*fetches, carry.step(taps)]))

        *outer, inner = rolled.values() or [1]
        rows = emit.hidden(
            inner, lambda n: emit.loops([*outer, n][: len(rolled)], window_row), range(2, 65)
        )
        return carry.around(rows)
