"""How a tensor's numbers are stored, and the pairs of formats that a product may take."""

import enum
import functools
from dataclasses import dataclass, replace

import tvm

BLOCK_SIZE = 32  # where we choose it. Each such block has a scale of 16 bits.


class Scales(enum.Enum):
    """What shares one scale. A row is all the channels of one pixel or token."""

    NONE = "none"
    TENSOR = "tensor"
    CHANNEL = "channel"
    ROW = "row"
    BLOCK = "block"


@dataclass(frozen=True)
class Format:
    dtype: str  # of the tensor that holds the numbers
    bits: int  # of one number
    scales: Scales = Scales.NONE

    @staticmethod
    @functools.cache
    def of(dtype: object) -> "Format":
        """Plain numbers of a tensor's type."""
        return Format(str(dtype), tvm.DataType(str(dtype)).bits)

    def scaled_by(self, scales: Scales) -> "Format":
        return replace(self, scales=scales)

    @property
    def unscaled(self) -> "Format":
        """What a microkernel sees, since scales are applied to its sums."""
        return self.scaled_by(Scales.NONE)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def is_byte(self) -> bool:
        return self.unscaled in (INT8, UINT8)

    @property
    def tolerance(self) -> float:
        """How far two right programs that round to it may differ, relative to their result."""
        # A difference in the last bit may flip a rounding, and later layers spread that one step.
        return _TOLERANCES.get(self, 1e-3) if self.scales is Scales.NONE else 5e-2

    def nbytes(self, elements: float) -> float:
        return elements * (self.bits + 16 / BLOCK_SIZE * (self.scales is Scales.BLOCK)) / 8

    def __str__(self) -> str:
        scaled = self.scales is not Scales.NONE
        return f"{self.dtype} with a scale for each {self.scales.value}" if scaled else self.dtype


FLOAT32, FLOAT16, BFLOAT16 = map(Format.of, ("float32", "float16", "bfloat16"))
INT32, INT16, INT8, UINT8 = map(Format.of, ("int32", "int16", "int8", "uint8"))
NARROW_TYPES = ("float16", "bfloat16")
_TOLERANCES = {FLOAT16: 2e-2, BFLOAT16: 1e-1}


@dataclass(frozen=True)
class Scheme:
    """The formats of the two operands of a convolution or a matmul."""

    name: str
    data: Format
    weight: Format


_BYTE_WEIGHTS = INT8.scaled_by(Scales.CHANNEL)
NIBBLES = Format("int8", 4, Scales.BLOCK)
WIDE = Scheme("float32", FLOAT32, FLOAT32)
HALF = Scheme("float16", FLOAT16, FLOAT16)
SCHEMES = [
    WIDE,
    HALF,
    Scheme("bfloat16", BFLOAT16, BFLOAT16),
    Scheme("float16 weights", FLOAT32, FLOAT16),
    Scheme("int8 weights", FLOAT32, _BYTE_WEIGHTS),
    Scheme("int8", UINT8.scaled_by(Scales.TENSOR), _BYTE_WEIGHTS),
    Scheme("int8 by row", UINT8.scaled_by(Scales.ROW), _BYTE_WEIGHTS),
    Scheme("int4", INT8.scaled_by(Scales.BLOCK), NIBBLES),
]
