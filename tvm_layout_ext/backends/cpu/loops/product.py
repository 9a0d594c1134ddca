"""Loops for a sum of products, which a convolution and a matmul both are.

Rows are the output axes that only the left operand reads: pixels. Columns are the last axis:
output channels. A task takes some tiles of rows through one strip of columns, panel by panel, and
then applies the epilogue to their sums.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load, loaded_buffer
from ....ir.extents import Extent, equals, estimate_elements, int64, provably_equal, substitute
from ....kernel import addresses, emit
from ....kernel.nests import Extents, Nest
from ....kernel.stages import find_all
from ..blocking import block, is_far, when_far
from ..descriptions import Product, even_run
from ..machine import Machine
from ..microkernels import choose
from .matrix import tile_product
from .packing import pack_strip
from .registers import after_tile
from .tile import PAGE, Ahead, Place, Rows, TileProduct, prefetch_lines

_FEW_STRIPS = _FEW_ROWS = 2
_STEPS_WORTH_A_BRANCH = 64  # of a tile, whose last one may hold only a row or two


@dataclass(frozen=True)
class _Terms:
    """The reduced axes, the last of which make one run through the left operand."""

    outer: list[tuple[Extent, Extent]]  # extent and stride
    run: Extent
    stride: Extent

    @staticmethod
    def of(left: Load, axes: Extents, adjacent: int) -> "_Terms":
        steps = [
            pair
            for pair in zip(axes.values(), addresses.strides(left, axes), strict=True)
            if not equals(pair[0], 1)
        ]
        run = math.prod(extent for extent, _ in reversed(steps[-adjacent:]))
        return _Terms(steps[:-adjacent], run, steps[-1][1] if steps else 1)

    def start_of(self, index: Extent) -> Extent:
        at = emit.unravel(index, [extent for extent, _ in self.outer])
        return sum(i * stride for i, (_, stride) in zip(at, self.outer, strict=True))


def epilogue(
    nest: Nest,
    at: dict[Var, Extent],
    rows: Extents,
    row: Expr,
    first: Expr,
    count: Extent,
    last: int,
    lanes: int,
    sums: Place,
) -> tirx.Stmt:
    """Finishes and stores `count` columns of one row, from `first` on.

    If `count` is no multiple of `lanes`, the columns after the last whole vector number `last`.
    """
    column = list(nest.axes)[-1]

    def piece(start: Expr, width: int) -> tirx.Stmt:
        def element(lane: Expr) -> tirx.Stmt:
            total = addresses.read(sums.buffer, sums.offset + start + lane)
            stored = nest.store(
                {axis: axis for axis in rows} | at | {column: first + start + lane}, total
            )
            return addresses.at_position(stored, rows, row)

        return emit.vector(width, element)

    whole, done = (
        emit.loop(count // lanes, lambda v: piece(v * lanes, lanes)),
        count // lanes * lanes,
    )
    if not isinstance(last, int):
        return emit.sequence([whole, emit.loop(count - done, lambda c: piece(done + c, 1))])
    return (
        emit.sequence([whole, emit.when([int64(done) < count], piece(int64(done), last))])
        if last
        else whole
    )


def _spans(buffer: Var, axes: Extents) -> bool:
    return len(buffer.shape) == len(axes) and all(map(provably_equal, buffer.shape, axes.values()))


class _Task(NamedTuple):
    """What one thread works on at a time."""

    at: dict[Var, Extent]  # the batch
    group: Expr
    strip: Expr
    first: Expr  # of its tiles
    tiles: Expr
    sums: Var


class ProductLoops:
    def __init__(self, nest: Nest, product: Product, machine: Machine) -> None:
        assert nest.accumulation is not None
        self.nest, self.product, self.kernel, self.tile = (
            nest,
            product,
            product.kernel,
            product.tile,
        )
        self.machine, self.reduced = machine, nest.accumulation.axes
        *others, self.column = nest.axes
        self.left, self.right = product.operands(nest)
        self.batch = {others[index]: nest.axes[others[index]] for index in product.batch}
        self.rows = {axis: nest.axes[axis] for axis in others if axis not in self.batch}
        self.count = math.prod(self.rows.values())
        self.columns = nest.axes[self.column] // product.groups
        self.strips = (self.columns + self.tile.columns - 1) // self.tile.columns
        self.terms = _Terms.of(
            substitute(self.left, dict.fromkeys(nest.axes, 0)), self.reduced, product.adjacent
        )
        corner = substitute(self.left, dict.fromkeys([*self.batch, self.column, *self.reduced], 0))
        self.line, self.pitch = even_run(
            list(zip(self.rows.values(), addresses.strides(corner, self.rows), strict=True))
        )
        self.runs, self.run = (
            math.prod(n for n, _ in self.terms.outer),
            self.terms.run // self.kernel.depth,
        )
        # A task's first tile widens a narrow weight, and the others take it from there.
        left, total = self.kernel.left, self.kernel.total
        is_shared = not isinstance(self.count, int) or self.count > 2 * self.tile.rows
        self.wide = (
            choose(machine, left, left, total, 0) if self.kernel.widens and is_shared else None
        )
        sizes = self.count, self.strips, self.runs, self.run
        self.blocking = block(machine, self.wide or self.kernel, self.tile, *sizes, bool(self.wide))
        # The result and a residual: a strip of theirs is too short for the CPU to foresee.
        read = dict.fromkeys(map(loaded_buffer, find_all(Load, nest.value)))
        residuals = [emit.load(x, list(nest.axes)) for x in read if _spans(x, nest.axes)]
        fetches = not self.batch and is_far(machine, nest.buffer)
        self.far = [nest.result, *residuals] * fetches
        # Data that only a few strips read is waited for, unless it is fetched ahead too.
        data = loaded_buffer(self.left)
        self.fetches_rows = (
            estimate_elements([self.strips]) <= _FEW_STRIPS
            and is_far(machine, data)
            and provably_equal(math.prod(data.shape), self.count * self.terms.run)
            and equals(self.runs * self.blocking.pieces * self.terms.stride, 1)
        )
        # A free batch or length is often 1, where a whole tile would be slower than the memory.
        is_batch = sum(not equals(extent, 1) for extent in self.rows.values()) == 1
        is_streamed = product.operator == "matmul" and self.blocking.streams_weights
        is_long = estimate_elements([self.runs, self.run]) >= _STEPS_WORTH_A_BRANCH
        self.may_be_short = (is_batch or is_streamed or is_long) and not isinstance(self.count, int)
        self.strip_size = self.runs * self.terms.run * self.tile.columns
        pieces, panel = self.blocking.pieces, self.blocking.panel
        self.piece, self.panel = self.run // pieces, panel or self.runs
        self.panels = self.runs * pieces // panel if panel else 1
        self.panel_size = self.panel * self.piece * self.tile.columns * self.kernel.depth

    def statement(self) -> tirx.Stmt:
        tiles, most = (self.count + self.tile.rows - 1) // self.tile.rows, self.blocking.tiles
        if not self.product.is_packed and isinstance(tiles, int):  # each task packs a strip anew
            most = max(most, min(tiles, 32))
        parts = (tiles + most - 1) // most

        def task(indices: list[Expr]) -> tirx.Stmt:
            *batch, group, part, strip = indices
            at = dict(zip(self.batch, batch, strict=True))
            held = most if self.panels > 1 else 1  # the tiles whose sums wait for another panel
            sums = emit.array(held * self.tile.rows * self.tile.columns, self.kernel.total.dtype)

            def share(first: Expr, count: Expr) -> tirx.Stmt:
                return self._task(_Task(at, group, strip, first, count, sums))

            work = emit.even_share(part, parts, tiles, share)
            return emit.sequence([(emit.allocate if held > 1 else emit.on_stack)(sums), work])

        extents = [*self.batch.values(), self.product.groups, parts, self.strips]
        return self.kernel.permitted(emit.threads(extents, self.nest.work, task, is_coarse=True))

    def _task(self, task: _Task) -> tirx.Stmt:
        if self.product.is_packed:
            number = task.group * self.strips + task.strip
            right, preparing = Place(loaded_buffer(self.right), number * self.strip_size), []
        else:
            right = Place(emit.array(self.strip_size, self.kernel.right.dtype))
            end = (task.group + 1) * self.columns
            packing = self._pack(task.at, self._first_column(task), end, right.buffer)
            preparing = [emit.allocate(right.buffer), packing]
        widened = emit.array(self.panel_size, self.kernel.left.dtype)
        preparing += [emit.allocate(widened)] if self.wide else []

        def one_tile(panel: Expr, tile: Expr) -> tirx.Stmt:
            product = self._tile_product(task, right, panel, tile)
            is_last = [panel >= self.panels - 1] if self.panels > 1 else []
            return emit.sequence(
                [
                    self._fetch_results(task, tile),
                    self._add(product, widened, task, tile),
                    emit.when(is_last, self._finish(task, tile, product.sums)),
                ]
            )

        tiles = emit.loop(self.panels, lambda p: emit.loop(task.tiles, lambda t: one_tile(p, t)))
        return emit.sequence([*preparing, self.kernel.configured(self.tile, self.piece, tiles)])

    def _first_row(self, task: _Task, tile: Expr) -> Expr:
        return (task.first + tile) * self.tile.rows

    def _first_column(self, task: _Task) -> Expr:
        return task.group * self.columns + task.strip * self.tile.columns

    def _tile_product(self, task: _Task, right: Place, panel: Expr, tile: Expr) -> TileProduct:
        (height, width), pieces = self.tile, self.blocking.pieces
        origin = task.at | dict.fromkeys(self.reduced, 0) | {self.column: task.group * self.columns}
        corner = substitute(self.left, origin)

        def row(r: Expr) -> Expr:
            # The last row stands in for those beyond it, so that no tile is partial.
            index = tirx.min(self._first_row(task, tile) + r, self.count - 1)
            return addresses.offset_of(addresses.at_position(corner, self.rows, index))

        def even(r: Expr) -> Expr:
            index = self._first_row(task, tile) + r
            left_in_line = self.line - tirx.truncmod(int64(index), int64(self.line))
            return tirx.min(left_in_line, self.count - index)

        def run(i: Expr) -> Extent:
            index = panel * self.panel + i
            inside = index % pieces * self.piece * self.kernel.depth * self.terms.stride
            return self.terms.start_of(index // pieces) + inside

        weights = Place(right.buffer, right.offset + panel * self.panel_size)
        following = Place(right.buffer, weights.offset + self.panel_size)
        streams = self.blocking.streams_weights and self.product.is_packed
        shared = Ahead(following, tile, task.tiles, self.blocking.tiles, self.may_be_short)
        return tile_product(self.kernel)(
            self.kernel,
            self.tile,
            Rows(loaded_buffer(self.left), row, run, self.terms.stride, even, self.pitch),
            weights,
            Place(task.sums, tile * height * width if self.panels > 1 else 0),
            self.panel,
            self.piece,
            panel > 0 if self.panels > 1 else None,
            (shared if height > 1 else self._next_page(weights)) if streams else None,
            fetches_rows=self.fetches_rows,
        )

    def _add(self, product: TileProduct, widened: Var, task: _Task, tile: Expr) -> tirx.Stmt:
        if self.wide is None:
            adding = product.statement()
        else:
            later = replace(product, kernel=self.wide, right=Place(widened))
            leading = replace(product, widened=widened)
            adding = tirx.IfThenElse(tile < 1, leading.statement(), later.statement())
        if not self.may_be_short:
            return adding
        short, left = self.kernel.short_tile(self.tile), self.count - self._first_row(task, tile)

        def from_row(r: Expr) -> tirx.Stmt:
            return replace(
                product,
                tile=short,
                left=product.left._replace(row=lambda i: product.left.row(r + i)),
                sums=Place(task.sums, product.sums.offset + r * short.columns),
                ahead=product.ahead and self._next_page(product.right),
                fetches_rows=False,
            ).statement()

        turns = emit.loop(left if short.rows == 1 else 1, from_row)
        return tirx.IfThenElse(
            left <= min(max(short.rows, _FEW_ROWS), self.tile.rows), turns, adding
        )

    def _next_page(self, weights: Place) -> Ahead | None:
        """A tile that has the weights to itself waits for nothing but them."""
        if self.machine.follows_streams:
            return None
        return Ahead(
            Place(weights.buffer, weights.offset + PAGE * 8 // self.kernel.right.bits), 0, 1, 1
        )

    def _fetch_results(self, task: _Task, tile: Expr) -> tirx.Stmt:
        def row(r: Expr) -> tirx.Stmt:
            strips = (substitute(x, {self.column: self._first_column(task)}) for x in self.far)
            index = self._first_row(task, tile) + r
            firsts = (addresses.at_position(x, self.rows, index) for x in strips)
            places = (Place(loaded_buffer(x), addresses.offset_of(x)) for x in firsts)
            return emit.sequence(prefetch_lines(place, self.tile.columns) for place in places)

        return when_far(
            self.machine, self.nest.buffer, emit.loop(self.tile.rows * bool(self.far), row)
        )

    def _finish(self, task: _Task, tile: Expr, sums: Place) -> tirx.Stmt:
        (height, width), lanes, first = self.tile, self.kernel.lanes, self._first_row(task, tile)
        left_over = self.columns - task.strip * width
        count = tirx.min(int64(width), left_over) if self._has_tail else width

        def row(r: Expr) -> tirx.Stmt:
            own, start = Place(sums.buffer, sums.offset + r * width), self._first_column(task)
            last = self.columns % lanes
            return epilogue(
                self.nest, task.at, self.rows, first + r, start, count, last, lanes, own
            )

        rows = emit.loop(tirx.min(int64(height), self.count - first), row)
        return after_tile(self.machine, self.nest, rows)

    @property
    def _has_tail(self) -> bool:
        return not isinstance(self.columns, int) or self.columns % self.tile.columns != 0

    def _pack(self, at: dict[Var, Extent], start: Expr, end: Expr, packed: Var) -> tirx.Stmt:
        def element(term: Expr, column: Expr) -> Expr:
            known = zip(self.reduced, emit.unravel(term, list(self.reduced.values())), strict=True)
            return substitute(self.right, at | dict(known) | {self.column: start + column})

        width = self.tile.columns
        count = tirx.min(int64(width), end - start) if self._has_tail else width
        return pack_strip(self.kernel, packed, self.runs * self.run, width, count, element)
