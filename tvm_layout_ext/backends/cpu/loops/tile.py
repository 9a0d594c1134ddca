"""One register tile of a product: a microkernel's step for each row and vector, over all terms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import llvm_import
from ....ir.extents import Extent, int64
from ....kernel import emit
from ....kernel.addresses import held, read, write
from ....kernel.formulas import in_all_lanes
from ....kernel.stages import find_all
from ..microkernels import MOST_STEPS_IN_A_TURN, Microkernel, Tile

PAGE = 4096  # in bytes. The CPU foresees a stream only within one.
_CACHE_LINE = 64
_LINES_AHEAD = 16  # into the first-level cache
_TILES_AHEAD = 2


class Place(NamedTuple):
    buffer: Var
    offset: Extent = 0


class Rows(NamedTuple):
    """The left operand, read where it lies. Its terms come in runs of evenly spaced elements."""

    buffer: Var
    row: Callable[[Expr], Extent]  # where a row of the tile starts
    run: Callable[[Expr], Extent] = lambda _: 0  # where in a row a run starts
    stride: Extent = 1
    # How many rows from a given one on are known to lie `pitch` apart.
    even: Callable[[Expr], Extent] = lambda _: 1
    pitch: Extent = 0


class Ahead(NamedTuple):
    """The next panel of weights. Each tile that meets this one fetches a share into the cache."""

    panel: Place
    share: Extent  # which one
    shares: Extent
    usual_shares: int
    may_be_few: bool = False  # then a share is larger than usual, as for a short prompt


def _vector(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def load(to: Place, source: Place, count: int) -> tirx.Stmt:
    """Copies a vector, and widens it if `to` is wider."""
    dtype = str(to.buffer.dtype)
    if dtype == held(str(source.buffer.dtype)) != source.buffer.dtype:
        return write(*to, tirx.reinterpret(_vector(dtype, count), read(*source, count)), count)
    if source.buffer.dtype == "bfloat16":  # TVM 0.26 widens it only before vectorizing
        return emit.vector(
            count,
            lambda i: write(
                to.buffer, to.offset + i, read(source.buffer, source.offset + i).astype(dtype)
            ),
        )
    return write(*to, read(*source, count).astype(_vector(dtype, count)), count)


@dataclass(frozen=True)
class TileProduct:
    """`sums[row, column] (+)= left @ right`. Both `right` and `sums` are as wide as the tile."""

    kernel: Microkernel
    tile: Tile
    left: Rows
    right: Place
    sums: Place
    runs: Extent
    run: Extent  # in steps
    resumes: Expr | None = None  # whether `sums` holds earlier terms
    ahead: Ahead | None = None
    widened: Var | None = None  # where it leaves a narrow weight, as it has widened it
    fetches_rows: bool = False  # those of a later tile, which must follow its own without gaps

    def statement(self) -> tirx.Stmt:
        (rows, columns), lanes = self.tile, self.kernel.lanes
        # An array for each vector of columns, since a larger one would not stay on the stack.
        totals = [
            emit.array(rows * lanes, self.kernel.total.dtype) for _ in range(columns // lanes)
        ]
        starts = emit.array(rows, "int64")

        def each_sum(body: Callable[[Var, Expr, Expr], tirx.Stmt]) -> tirx.Stmt:
            def row(r: Expr) -> tirx.Stmt:
                first = self.sums.offset + r * columns
                return emit.sequence(
                    body(total, r * lanes, first + v * lanes) for v, total in enumerate(totals)
                )

            return emit.unrolled(rows, row)

        zero = in_all_lanes(0, lanes, self.kernel.total.dtype)
        begin = each_sum(lambda total, own, _: write(total, own, zero, lanes))
        if self.resumes is not None:
            resume = each_sum(
                lambda total, own, at: write(total, own, read(self.sums.buffer, at, lanes), lanes)
            )
            begin = tirx.IfThenElse(self.resumes, resume, begin)

        # Several steps for each turn of the loop, whose counters compete with them for the core.
        known = self.run if isinstance(self.run, int) else 0
        many = next((n for n in (MOST_STEPS_IN_A_TURN, 2) if known % n == 0 and known >= 16 * n), 1)

        def turn(first: Expr, k: Expr, step: Expr) -> tirx.Stmt:
            steps = emit.unrolled(
                many, lambda i: self._step(totals, starts, first, k + i, step + i)
            )
            return emit.sequence([*self._prefetches(starts, step, many), steps])

        def one_run(index: Expr, turns: Extent) -> tirx.Stmt:
            return emit.named(
                [self.left.run(index)],
                lambda first: emit.loop(
                    turns, lambda k: turn(first[0], k * many, index * self.run + k * many)
                ),
            )

        if self.kernel.imports:
            begin = llvm_import(self.kernel.imports, begin)
        return emit.sequence(
            [
                *map(emit.allocate, [*totals, starts]),
                self._find_rows(starts),
                begin,
                emit.hidden(
                    self.run // many,
                    lambda length: emit.loop(self.runs, lambda i: one_run(i, length)),
                ),
                each_sum(
                    lambda total, own, at: write(
                        self.sums.buffer, at, read(total, own, lanes), lanes
                    )
                ),
            ]
        )

    def _find_rows(self, starts: Var) -> tirx.Stmt:
        """Dividing costs as much as a short sum, so a tile within one line does it only once."""
        left, rows, first = self.left, self.tile.rows, int64(self.left.row(int64(0)))
        each = emit.unrolled(rows, lambda r: write(starts, r, int64(left.row(r))))
        if not find_all(tirx.Div, first) + find_all(tirx.FloorDiv, first):
            return each
        evenly = emit.unrolled(rows, lambda r: write(starts, r, first + r * left.pitch))
        return tirx.IfThenElse(int64(left.even(int64(0))) >= rows, evenly, each)

    def _step(self, totals: list[Var], starts: Var, first: Expr, k: Expr, step: Expr) -> tirx.Stmt:
        kernel, lanes = self.kernel, self.kernel.lanes
        width = lanes * kernel.depth
        weights, factor = (
            emit.array(
                len(totals) * width,
                held((kernel.left if kernel.widens else kernel.right).dtype),
            ),
            emit.array(width, held(kernel.left.dtype)),
        )

        def weight(v: Expr) -> tirx.Stmt:
            at, own = (step * len(totals) + v) * width, v * width
            loading = load(
                Place(weights, own), Place(self.right.buffer, self.right.offset + at), width
            )
            if self.widened is None:
                return loading
            return emit.sequence(
                [loading, write(self.widened, at, read(weights, own, width), width)]
            )

        def row(r: Expr) -> tirx.Stmt:
            at = read(starts, r) + first + k * self.left.stride * kernel.depth
            updates = [
                write(
                    total,
                    r * lanes,
                    kernel.step(
                        read(total, r * lanes, lanes),
                        read(factor, 0, width),
                        read(weights, v * width, width),
                    ),
                    lanes,
                )
                for v, total in enumerate(totals)
            ]
            return emit.sequence([self._spread(factor, at), *updates])

        return emit.sequence(
            [
                *map(emit.allocate, (weights, factor)),
                emit.unrolled(len(totals), weight),
                emit.unrolled(self.tile.rows, row),
            ]
        )

    def _spread(self, factor: Var, at: Expr) -> tirx.Stmt:
        """One step's terms of a row, repeated for each lane."""
        kernel, width = self.kernel, self.kernel.lanes * self.kernel.depth
        terms = read(factor, 0, kernel.depth)
        if kernel.depth == 1:
            spread = tirx.Broadcast(terms, width)
        else:
            word = tirx.reinterpret(f"int{kernel.depth * kernel.left.bits}", terms)
            spread = tirx.reinterpret(
                _vector(held(kernel.left.dtype), width), tirx.Broadcast(word, kernel.lanes)
            )
        loading = load(Place(factor), Place(self.left.buffer, at), kernel.depth)
        return emit.sequence([loading, write(factor, 0, spread, width)])

    def _prefetches(self, starts: Var, step: Expr, many: int) -> Iterator[tirx.Stmt]:
        """For so many steps."""
        if self.fetches_rows:
            pace = self.tile.rows * self.kernel.depth
            later = read(starts, 0) + (_TILES_AHEAD * self.run + step) * pace
            yield prefetch_lines(Place(self.left.buffer, later), many * pace)
        line = _CACHE_LINE * 8 // self.kernel.right.bits
        per_step = self.tile.columns * self.kernel.depth
        # Narrow vectors read a line in several steps, which hides their stream from the CPU.
        if many > 1 and self.kernel.lanes * 4 < _CACHE_LINE:
            for at in range(0, many * per_step, line):
                yield _prefetch(self.right, step * per_step + _LINES_AHEAD * line + at, level=1)
        if self.ahead is not None:
            panel, share, shares, usual, may_be_few = self.ahead
            line = _CACHE_LINE // tvm.DataType(str(panel.buffer.dtype)).itemsize
            lines = -(-many * per_step // (usual * line))
            most = -(-many * per_step // line) if may_be_few else lines
            pace = tirx.min(int64(most * line // many), (per_step + shares - 1) // shares)
            first = (share * self.runs * self.run + step) * pace
            fetches = [_prefetch(panel, first + index * line, level=2) for index in range(most)]
            yield from fetches[:lines]
            if most > lines:
                yield emit.when([pace * many > lines * line], emit.sequence(fetches[lines:]))


def _prefetch(place: Place, offset: Extent, level: int) -> tirx.Stmt:
    """No address is invalid for it."""
    address = tirx.address_of(read(place.buffer, place.offset + offset))
    for_reading, as_data = 0, 1
    return tirx.Evaluate(
        tirx.call_intrin("void", "tirx.prefetch", address, for_reading, 4 - level, as_data)
    )


def prefetch_lines(place: Place, count: int, level: int = 2) -> tirx.Stmt:
    """So many elements, into that level of the cache."""
    line = _CACHE_LINE // tvm.DataType(str(place.buffer.dtype)).itemsize
    return emit.sequence(_prefetch(place, at, level) for at in range(0, count, line))
