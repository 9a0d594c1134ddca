"""What a microkernel is: the innermost step of a product, and how its operands must lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.ir import Expr

from ....ir.extents import Extent, size_hint
from ....precision.formats import Format
from ..machine import Machine

# Multiply-adds in flight that keep a core busy: two units, four cycles each.
_PIPELINE_DEPTH = 8
# Each row of a tile holds an address, and general registers run out first.
_MOST_ROWS = 8
MOST_STEPS_IN_A_TURN = 4  # of a tile's loop, which is unrolled if they divide a run
_MANY = 1024  # so many rows or columns that a partial tile at their end counts for nothing


def usual_count(extent: Extent) -> int:
    """No tile divides a dynamic count better than another, so only a tight bound matters."""
    hint = size_hint(extent)
    return max(hint.most, 1) if hint.least == hint.most or hint.most <= _MOST_ROWS else _MANY


def pair_sums(weight: np.ndarray) -> np.ndarray:
    """The magnitude of each two neighbouring terms together. An odd last one counts twice."""
    rows = weight.reshape(-1, weight.shape[-1])
    rows = np.concatenate([rows, rows[-1:]]) if len(rows) % 2 else rows
    return np.abs(np.add(rows[::2], rows[1::2], dtype="int16"))


class Tile(NamedTuple):
    """The sums that stay in registers."""

    rows: int
    columns: int


class Sizes(NamedTuple):
    """Of one group of a product. Each sum has `runs` runs of `run` terms that lie side by side."""

    rows: Extent
    columns: int
    runs: int
    run: int
    line: Extent  # so many rows at a time are evenly spaced


@dataclass(frozen=True)
class Microkernel:
    name: str
    # The formats in memory of the data, of the weight, and of their sums.
    left: Format
    right: Format
    total: Format
    features: frozenset[str]  # the instruction sets that it needs
    lanes: int  # sums in one vector
    # `step(sums, left, right)` on vectors. Each operand has `depth` elements for each sum.
    step: Callable[[Expr, Expr, Expr], Expr]
    depth: int = 1
    largest: float = math.inf  # a step is exact while no `pair_sums` exceed twice this
    scratch: int = 0  # registers that a step needs besides its operands
    imports: str = ""  # LLVM IR that `step` calls
    cycles: float = 0.5  # for each step, once many are in flight

    @property
    def widens(self) -> bool:
        """Whether the weight stays narrow in memory, and gets the data's type as it is loaded."""
        return self.right.bits < self.left.bits

    def tile(self, machine: Machine, rows: Extent, columns: Extent) -> Tile:
        """The register tile that takes the fewest cycles for a result of this size."""
        rows, columns = map(usual_count, (rows, columns))

        def cycles(tile: Tile) -> float:
            vectors = tile.columns // self.lanes
            loads = tile.rows + vectors
            # Loads also compete for the core's slots, and those of weights wait for the cache.
            step = max(tile.rows * vectors, loads, _PIPELINE_DEPTH) + tile.rows / 2 + vectors * 1.25
            return -(-rows // tile.rows) * -(-columns // tile.columns) * step

        # The sums, one row of the weight and one broadcast must leave a register to spare, or LLVM
        # spills once it unrolls. A single row reads its weight in place.
        free = machine.registers - 2 - self.scratch
        tiles = [
            Tile(height, vectors * self.lanes)
            for height in range(1, _MOST_ROWS + 1)
            for vectors in range(1, _PIPELINE_DEPTH + 1)
            if (height + (height > 1)) * vectors <= free
        ]
        return min(tiles, key=cycles)

    def plan(self, machine: Machine, sizes: Sizes) -> tuple[float, Tile]:
        """The cycles that the sums take, and their tile."""
        steps = sizes.runs * -(-sizes.run // self.depth) * -(-sizes.columns // self.lanes)
        tile = self.tile(machine, sizes.rows, sizes.columns)
        return usual_count(sizes.rows) * steps * self.cycles, tile

    def permitted(self, body: tirx.Stmt) -> tirx.Stmt:
        """With what a process must do before it runs any step."""
        return body

    def configured(self, tile: Tile, run: Extent, body: tirx.Stmt) -> tirx.Stmt:
        """With what a thread must do before and after such tiles, in runs of so many steps."""
        return body

    def short_tile(self, tile: Tile) -> Tile:
        """For the last rows of a dynamic count, which is often 1. It reads the same weight."""
        return Tile(1, tile.columns)

    def pack(self, weight: np.ndarray, tile: Tile) -> np.ndarray:
        """[group, k, column] becomes [group, strip, k // depth, column of the strip, k % depth]."""
        groups, terms, columns = weight.shape
        if columns % tile.columns:
            weight = np.pad(weight, [(0, 0), (0, 0), (0, -columns % tile.columns)])
        strips = weight.reshape(groups, terms // self.depth, self.depth, -1, tile.columns)
        return strips.transpose(0, 3, 1, 4, 2).astype(self.right.dtype, copy=False)
