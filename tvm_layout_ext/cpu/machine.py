"""What the schedules know about a CPU, and the tile sizes that follow from it."""

from typing import NamedTuple

import tvm
from tvm.target import Target, codegen

from ..ir.tensor import NOMINAL_EXTENT, Extent

# Multiply-adds in flight that keep a core busy: two units, four cycles each.
_PIPELINE_DEPTH = 8
# Each row of a tile holds an address, and general registers run out first.
_MOST_ROWS = 8


class Tile(NamedTuple):
    rows: int
    columns: int


class Machine(NamedTuple):
    vector_bytes: int
    registers: int

    @staticmethod
    def of(target: Target) -> "Machine":
        if codegen.target_has_features("avx512f", target):
            return Machine(64, 32)
        if codegen.target_has_features("avx", target):
            return Machine(32, 16)
        is_arm64 = str(target.attrs.get("mtriple", "")).startswith(("aarch64", "arm64"))
        return Machine(16, 32 if is_arm64 else 16)

    def lanes(self, dtype: str) -> int:
        """Narrower types are computed in 32 bits, or feed something that is."""
        return self.vector_bytes // max(4, tvm.DataType(dtype).itemsize)

    def tile(self, rows: Extent, columns: int, dtype: str, width: int | None = None) -> Tile:
        """The register tile of a matrix product that takes the fewest cycles, of `width` if any."""
        lanes = self.lanes(dtype)
        rows = rows if isinstance(rows, int) else NOMINAL_EXTENT**2

        def step(height: int, width: int) -> float:
            vectors = -(-width // lanes)
            # Loads count for more than their slots, since they also wait for the cache.
            loads = height + vectors
            return max(height * vectors, loads, _PIPELINE_DEPTH) + loads / 4 if width else 0

        def cycles(tile: Tile) -> float:
            whole, rest = divmod(columns, tile.columns)
            strip = whole * step(*tile) + step(tile.rows, rest)
            return -(-rows // tile.rows) * strip

        # The accumulators, one row of the right operand and one broadcast must leave a register
        # to spare, or LLVM spills once it unrolls. A single row reads its operand in place.
        tiles = [
            Tile(height, min(vectors * lanes, columns))
            for height in range(1, min(rows, _MOST_ROWS) + 1)
            for vectors in range(1, _PIPELINE_DEPTH + 1)
            if height * vectors + (vectors if height > 1 else 0) + 1 < self.registers
        ]
        return min([tile for tile in tiles if tile.columns == width] or tiles, key=cycles)


def host_target() -> Target:
    cpu, triple = codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple()
    return Target({"kind": "llvm", "mcpu": str(cpu), "mtriple": str(triple)})
