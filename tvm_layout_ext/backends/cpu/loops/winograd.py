"""Loops for Winograd's 3x3 convolution, which trades multiplications for additions.

The data is cut into overlapping patches, and each is transformed. Each point of a patch then has
its own product over the channels, and the sums are transformed back to a square of outputs.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import loaded_buffer
from ....ir.extents import Extent, fixed, int64
from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.formulas import in_all_lanes
from ....kernel.nests import Nest
from ....kernel.stages import shape_of
from ..blocking import patches_per_task
from ..descriptions import Product
from ..machine import Machine
from .product import epilogue
from .tile import Ahead, Place, Rows, TileProduct


class Transforms(NamedTuple):
    data: np.ndarray
    weight: np.ndarray
    result: np.ndarray
    gain: int = 1  # the factor by which the outputs come out too large


@functools.cache
def transforms(size: int, is_whole: bool = False) -> Transforms:
    """For `size` outputs of three taps, by interpolation at a few small points and at infinity."""
    points = [0, 1, -1, 2, -2][: size + 1]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # Scaled so that the data's transform has whole numbers.
    scales = np.array([*(np.prod([p - q for q in points if q != p]) for p in points), 1])[:, None]
    data = np.rint(np.linalg.inv(powers(size + 2)).T * scales)
    if not is_whole:
        return Transforms(data, powers(3) / scales, powers(size).T)
    common = int(np.lcm.reduce(scales.ravel()))
    return Transforms(data, powers(3), (powers(size) * (common // scales)).T, common**2)


def _weighted(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    """Terms of equal weight are added up first."""
    total = None
    for size in sorted({abs(factor) for factor in factors if factor}):
        signed = sorted(((f < 0, i) for i, f in enumerate(factors) if abs(f) == size))
        is_negative = signed[0][0]
        term = values[signed[0][1]]
        for is_subtracted, index in signed[1:]:
            term = term - values[index] if is_subtracted != is_negative else term + values[index]
        factor, (dtype, _, lanes) = int(-size if is_negative else size), str(term.ty).partition("x")
        scaled = term if factor == 1 else term * in_all_lanes(factor, int(lanes), dtype)
        total = scaled if total is None else total + scaled
    return total


def _transform(
    matrix: np.ndarray,
    dtype: str,
    lanes: int,
    source: Callable[[Expr, Expr], Expr],
    keep: Callable[[Expr, Expr, Expr], tirx.Stmt],
) -> tirx.Stmt:
    """`matrix @ source @ matrix.T`, on vectors. `source` and `keep` take a row and a column."""
    new, old = matrix.shape
    halfway, line = emit.array(new * old * lanes, dtype), emit.array(old * lanes, dtype)

    def along(fetch: Callable[[int], Expr], put: Callable[[int, Expr], tirx.Stmt]) -> tirx.Stmt:
        values = [read(line, i * lanes, lanes) for i in range(old)]
        fetches = [write(line, i * lanes, fetch(i), lanes) for i in range(old)]
        return emit.sequence(
            [*fetches, *(put(i, _weighted(matrix[i], values)) for i in range(new))]
        )

    def down(x: Expr) -> tirx.Stmt:
        return along(
            lambda y: source(y, x),
            lambda y, value: write(halfway, (y * old + x) * lanes, value, lanes),
        )

    def across(y: Expr) -> tirx.Stmt:
        return along(
            lambda x: read(halfway, (y * old + x) * lanes, lanes),
            lambda x, value: keep(y, x, value),
        )

    return emit.sequence(
        [*map(emit.allocate, (halfway, line)), emit.loop(old, down), emit.loop(new, across)]
    )


def transform_data(
    data: Var, patches: Var, size: int, before: Sequence[int], lanes: int
) -> tirx.Stmt:
    """From `data[n, y, x, c]` to `patches[point, n, y, x, c]`. Outside the data are zeros."""
    _, height, width, channels = shape_of(data)
    _, *counts, _ = shape_of(patches)
    side, count = size + 2, functools.reduce(operator.mul, counts)

    def patch(indices: list[Expr]) -> tirx.Stmt:
        n, top, left = indices[0], indices[1] * size - before[0], indices[2] * size - before[1]
        number = (n * counts[1] + indices[1]) * counts[2] + indices[2]

        def vector(v: Expr) -> tirx.Stmt:
            def source(y: Extent, x: Extent) -> Expr:
                is_inside = tirx.all(
                    top + y >= 0, top + y < height, left + x >= 0, left + x < width
                )
                value = read(
                    data, ((n * height + top + y) * width + left + x) * channels + v * lanes, lanes
                )
                return tirx.if_then_else(is_inside, value, in_all_lanes(0, lanes, data.dtype))

            def keep(y: Extent, x: Extent, value: Expr) -> tirx.Stmt:
                return write(
                    patches, ((y * side + x) * count + number) * channels + v * lanes, value, lanes
                )

            return _transform(transforms(size).data, str(data.dtype), lanes, source, keep)

        return emit.loop(channels // lanes, vector)

    return emit.threads(counts, None, patch, is_coarse=True)


class WinogradLoops:
    def __init__(self, nest: Nest, product: Product, machine: Machine) -> None:
        assert nest.accumulation is not None
        self.nest, self.kernel, self.tile, self.size = (
            nest,
            product.kernel,
            product.tile,
            product.winograd,
        )
        self.patches, self.weight = map(loaded_buffer, product.operands(nest))
        self.points, *self.counts, self.channels = shape_of(self.patches)
        self.count = functools.reduce(operator.mul, self.counts)
        self.columns = list(nest.axes.values())[-1]
        self.strips = -(-self.columns // self.tile.columns)
        self.most = patches_per_task(
            machine,
            self.tile,
            fixed(self.points),
            fixed(self.channels),
            self.count,
            fixed(self.strips),
        )

    def statement(self) -> tirx.Stmt:
        height, width = self.tile
        tiles = (self.count + height - 1) // height
        parts = (tiles + self.most - 1) // self.most
        # A line between the points keeps them from sharing sets of the cache.
        apart = self.most * height * width + self.kernel.lanes

        def task(indices: list[Expr]) -> tirx.Stmt:
            part, strip = indices
            sums = emit.array(self.points * apart, self.kernel.total.dtype)

            def work(first: Expr, count: Expr) -> tirx.Stmt:
                start = first * height
                products = emit.loop(
                    self.points,
                    lambda p: emit.loop(
                        count,
                        lambda t: self._multiply(strip, p, start, t, count, Place(sums, p * apart)),
                    ),
                )
                patches = tirx.min(count * height, self.count - start)
                return emit.sequence(
                    [
                        products,
                        emit.loop(
                            patches,
                            lambda i: self._finish(strip, start + i, Place(sums, i * width), apart),
                        ),
                    ]
                )

            return emit.sequence([emit.allocate(sums), emit.even_share(part, parts, tiles, work)])

        return emit.threads([parts, self.strips], self.nest.work, task, is_coarse=True)

    def _multiply(
        self, strip: Expr, point: Expr, start: Expr, t: Expr, tiles: Expr, sums: Place
    ) -> tirx.Stmt:
        height, width = self.tile

        def row(r: Expr) -> Expr:
            return (
                point * self.count + tirx.min(start + t * height + r, self.count - 1)
            ) * self.channels

        panel = self.channels * width
        weights = Place(self.weight, (strip * self.points + point) * panel)
        ahead = Ahead(Place(self.weight, weights.offset + panel), t, tiles, self.most)
        own = Place(sums.buffer, sums.offset + t * height * width)
        return TileProduct(
            self.kernel,
            self.tile,
            Rows(self.patches, row),
            weights,
            own,
            1,
            self.channels // self.kernel.depth,
            ahead=ahead,
        ).statement()

    def _finish(self, strip: Expr, patch: Expr, sums: Place, apart: int) -> tirx.Stmt:
        size, width, lanes = self.size, self.tile.columns, self.kernel.lanes
        outputs = emit.array(size * size * width, self.kernel.total.dtype)

        def vector(v: Expr) -> tirx.Stmt:
            return _transform(
                transforms(size, not self.kernel.total.is_float).result,
                self.kernel.total.dtype,
                lanes,
                lambda y, x: read(
                    sums.buffer, sums.offset + (y * (size + 2) + x) * apart + v * lanes, lanes
                ),
                lambda y, x, value: write(
                    outputs, (y * size + x) * width + v * lanes, value, lanes
                ),
            )

        def store(corner: list[Expr]) -> tirx.Stmt:
            n, top, left = corner[0], corner[1] * size, corner[2] * size
            _, height, length, _ = self.nest.axes.values()
            count = (
                tirx.min(int64(width), self.columns - strip * width)
                if self.columns % width
                else width
            )

            def pixel(at: list[Expr]) -> tirx.Stmt:
                known = dict(zip(self.nest.axes, [n, top + at[0], left + at[1]], strict=False))
                own = Place(outputs, (at[0] * size + at[1]) * width)
                return epilogue(
                    self.nest,
                    known,
                    {},
                    int64(0),
                    strip * width,
                    count,
                    self.columns % lanes,
                    lanes,
                    own,
                )

            return emit.loops([tirx.min(height - top, size), tirx.min(length - left, size)], pixel)

        return emit.sequence(
            [
                emit.allocate(outputs),
                emit.loop(width // lanes, vector),
                emit.named(emit.unravel(patch, self.counts), store),
            ]
        )
