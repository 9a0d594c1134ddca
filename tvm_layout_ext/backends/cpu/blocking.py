"""Cache blocking: how much of each operand of a product one task works on."""

import math
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import Var

from ...ir.extents import Extent, estimate_elements
from ...kernel.emit import MOST_THREADS, when
from ...kernel.stages import shape_of
from .machine import Machine
from .microkernels import Microkernel, Tile

# A panel of weights comes from memory while the one before it serves at least this many tiles,
# of up to so many rows.
_TILES_TO_HIDE_MEMORY, _USUAL_ROWS = 24, 8
# Enough work for a task to outweigh what starting it costs, in steps of the microkernel.
_LEAST_STEPS = 2048


class Blocking(NamedTuple):
    """The terms of a sum lie in runs, each of which is cut into pieces."""

    pieces: int  # of one run
    panel: int  # pieces whose weights stay cached while they meet all the tiles of a task
    tiles: int  # of one task, at most
    streams_weights: bool  # whether they come from beyond the cache, and so are fetched ahead


def is_far(machine: Machine, buffer: Var) -> bool:
    """Whether it has left a core's cache before the next kernel reads it. A free size may."""
    shape, itemsize = shape_of(buffer), tvm.DataType(str(buffer.dtype)).itemsize
    is_fixed = all(isinstance(extent, int) for extent in shape)
    return not is_fixed or machine.outgrows_cache(math.prod(shape) * itemsize)


def when_far(machine: Machine, buffer: Var, fetches: tirx.Stmt) -> tirx.Stmt:
    """For a free size, the run decides whether fetching ahead is worth its instructions."""
    size = math.prod(shape_of(buffer)) * tvm.DataType(str(buffer.dtype)).itemsize
    return fetches if isinstance(size, int) else when([machine.outgrows_cache(size)], fetches)


def _largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(max(min(number, most), 1), 0, -1) if number % n == 0)


def block(
    machine: Machine,
    kernel: Microkernel,
    tile: Tile,
    rows: Extent,
    strips: Extent,
    runs: Extent,
    run: Extent,
    widens: bool = False,
) -> Blocking:
    """Each sum has `runs` runs of `run` steps. There are `strips` tiles side by side."""
    step_bytes = tile.columns * kernel.depth * kernel.right.bits // 8
    steps, all_strips = estimate_elements([runs, run]), estimate_elements([strips])
    most = machine.room_for_weights // step_bytes
    pieces, panel = 1, 0
    if isinstance(runs, int) and isinstance(run, int) and steps > most and tile.rows > 1:
        piece = _largest_divisor(run, most)
        piece = piece if 4 * piece >= min(run, most) else run
        pieces = run // piece
        panel = _largest_divisor(runs * pieces, most // piece)

    streams = machine.outgrows_cache(steps * step_bytes * all_strips)
    tile_bytes = tile.rows * estimate_elements([run]) * kernel.depth * kernel.left.bits // 8
    cached = machine.room_for_rows // max(tile_bytes, 1)
    hiding = _TILES_TO_HIDE_MEMORY // math.ceil(tile.rows / _USUAL_ROWS)
    tiles = max(cached, hiding) if streams else math.ceil(_LEAST_STEPS / max(steps, 1))
    tiles = max(tiles, hiding) if widens else tiles
    if isinstance(rows, int):  # even shares, and enough of them
        count = max(math.ceil(rows / tile.rows), 1)
        parts = max(
            math.ceil(count / tiles),
            min(count, math.ceil((2 if streams else MOST_THREADS) / all_strips)),
        )
        parts += parts < count and parts * all_strips < MOST_THREADS and parts * all_strips % 2
        tiles = math.ceil(count / parts)
    return Blocking(pieces, panel, min(tiles, 128), streams)


def patches_per_task(
    machine: Machine, tile: Tile, points: int, channels: int, patches: Extent, strips: int
) -> int:
    """In tiles, for Winograd's convolution. Their sums at all points stay cached."""
    most = max(machine.room_for_rows // (points * tile.rows * tile.columns * 4), 1)
    if not isinstance(patches, int):
        return most
    count = math.ceil(patches / tile.rows)
    parts = math.ceil(count / most)
    parts += parts < count and parts * strips < MOST_THREADS and parts * strips % 2
    return math.ceil(count / parts)
