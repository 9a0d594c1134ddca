"""Weights that stay packed, with a scale for each block of a row."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from ..compat import dict_attrs
from ..ir.constants import from_numpy
from ..ir.operators import DEQUANTIZE_BLOCKS


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, the first code in the lowest bits."""
    many, codes = 8 // bits, codes.astype("uint8", copy=False)
    packed = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // many)), "uint8")
    for index in range(many):
        own = codes[..., index::many]
        packed[..., : own.shape[-1]] |= own << index * bits
    return packed


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


@dataclass(frozen=True)
class Blocks:
    """The attributes of `dequantize_blocks(codes, scales, zeros)`.

    Each row of `codes` is packed, and a code stands for `(level - zero) * scale`. The result has
    the type of the scales. The zero points are float32: one for each scale, or one for all.
    """

    bits: int
    size: int  # of a block
    length: int  # of a row
    levels: tuple[float, ...] = ()  # what each code stands for, if not for itself
    is_transposed: bool = False  # whether the rows of a matrix become its columns
    rounds_data: bool = False  # whether a product may round its other operand to 8 bits, by blocks

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    @staticmethod
    def of(call: relax.Call) -> "Blocks":
        given = call.attrs
        bits, size, length = (int(given[name]) for name in ("bits", "size", "length"))
        flags = (bool(given[name]) for name in ("is_transposed", "rounds_data"))
        return Blocks(bits, size, length, tuple(map(float, given["levels"])), *flags)

    def call(self, codes: relax.Expr, scales: relax.Expr, zeros: relax.Expr) -> relax.Call:
        attrs = dict_attrs(**dataclasses.asdict(self))
        return relax.Call(tvm.ir.Op.get(DEQUANTIZE_BLOCKS), [codes, scales, zeros], attrs)

    def of_arrays(self, packed: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> relax.Call:
        zeros = np.asarray(zeros, "float32")
        zeros = zeros.flat[0] if (zeros == zeros.flat[0]).all() else zeros
        return self.call(from_numpy(packed), from_numpy(scales), from_numpy(zeros))
