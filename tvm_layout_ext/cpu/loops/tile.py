"""One register tile of a product: a microkernel's step for each row and vector, over all terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Expr, Var

from ...ir.tensor import Extent, int64
from ...kernel import emit
from ...kernel.addresses import read, write
from ..microkernels import Microkernel, Tile

_CACHE_LINE = 64


class Place(NamedTuple):
    buffer: Var
    offset: Extent = 0


class Rows(NamedTuple):
    """The left operand, read where it lies. Its terms come in runs of evenly spaced elements."""

    buffer: Var
    row: Callable[[Expr], Extent]  # where a row of the tile starts
    run: Callable[[Expr], Extent] = lambda _: 0  # where in a row a run starts
    stride: Extent = 1


class Ahead(NamedTuple):
    """Weights to fetch into the cache meanwhile: so many elements for each step."""

    place: Place
    pace: Extent


def _vector(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}"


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

    def statement(self) -> tirx.Stmt:
        (rows, columns), lanes = self.tile, self.kernel.lanes
        # An array for each vector of columns, since a larger one would not stay on the stack.
        totals = [emit.array(rows * lanes, self.kernel.total) for _ in range(columns // lanes)]
        starts = emit.array(rows, "int64")

        def each_sum(body: Callable[[Var, Expr, Expr], tirx.Stmt]) -> tirx.Stmt:
            def row(r: Expr) -> tirx.Stmt:
                first = self.sums.offset + r * columns
                return emit.sequence(
                    body(total, r * lanes, first + v * lanes) for v, total in enumerate(totals)
                )

            return emit.unrolled(rows, row)

        zero = tirx.Broadcast(tirx.const(0, self.kernel.total), lanes)
        begin = each_sum(lambda total, own, _: write(total, own, zero, lanes))
        if self.resumes is not None:
            resume = each_sum(
                lambda total, own, at: write(total, own, read(self.sums.buffer, at, lanes), lanes)
            )
            begin = tirx.IfThenElse(self.resumes, resume, begin)

        def one_run(index: Expr, length: Extent) -> tirx.Stmt:
            def steps(first: list[Expr]) -> tirx.Stmt:
                return emit.loop(
                    length, lambda k: self._step(totals, starts, first[0], k, index * self.run + k)
                )

            return emit.named([self.left.run(index)], steps)

        return emit.sequence(
            [
                *map(emit.allocate, [*totals, starts]),
                emit.unrolled(rows, lambda r: write(starts, r, int64(self.left.row(r)))),
                begin,
                emit.hidden(
                    self.run, lambda length: emit.loop(self.runs, lambda i: one_run(i, length))
                ),
                each_sum(
                    lambda total, own, at: write(
                        self.sums.buffer, at, read(total, own, lanes), lanes
                    )
                ),
            ]
        )

    def _step(self, totals: list[Var], starts: Var, first: Expr, k: Expr, step: Expr) -> tirx.Stmt:
        kernel, lanes = self.kernel, self.kernel.lanes
        width = lanes * kernel.depth
        weights, factor = (
            emit.array(len(totals) * width, kernel.left if kernel.depth == 1 else kernel.right),
            emit.array(width, kernel.left),
        )

        def weight(v: Expr) -> tirx.Stmt:
            at = self.right.offset + (step * len(totals) + v) * width
            value = read(self.right.buffer, at, width).astype(_vector(str(weights.dtype), width))
            return write(weights, v * width, value, width)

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
            return emit.sequence([write(factor, 0, self._broadcast(at), width), *updates])

        return emit.sequence(
            [
                *map(emit.allocate, (weights, factor)),
                emit.unrolled(len(totals), weight),
                self._prefetch(step),
                emit.unrolled(self.tile.rows, row),
            ]
        )

    def _broadcast(self, at: Expr) -> Expr:
        kernel = self.kernel
        terms = read(self.left.buffer, at, kernel.depth)
        if kernel.depth == 1:
            return tirx.Broadcast(terms.astype(kernel.left), kernel.lanes)
        word = tirx.reinterpret(f"int{kernel.depth * tvm.DataType(kernel.left).bits}", terms)
        return tirx.reinterpret(
            _vector(kernel.left, kernel.lanes * kernel.depth), tirx.Broadcast(word, kernel.lanes)
        )

    def _prefetch(self, step: Expr) -> tirx.Stmt:
        if self.ahead is None:
            return emit.sequence([])
        (buffer, offset), pace = self.ahead
        address = tirx.address_of(read(buffer, offset + step * pace))
        # For reading, into the second level, as data. No address is invalid for it.
        return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 2, 1))


def pace(kernel: Microkernel, tile: Tile, tiles: Extent) -> Extent:
    """With which so many tiles together fetch one panel, if a line for each step is enough."""
    per_step, per_line = (
        tile.columns * kernel.depth,
        _CACHE_LINE // tvm.DataType(kernel.right).itemsize,
    )
    return tirx.min(int64(per_line), (per_step + tiles - 1) // tiles)
