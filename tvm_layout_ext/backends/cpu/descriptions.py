"""What a convolution or a product is, as plain data that travels with its stage through fusion."""

import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tvm.ir import Expr

from ...compat import Load
from ...ir.extents import Extent, equals, provably_equal, simplify
from ...kernel.nests import Nest, without_cast
from ...kernel.stages import DESCRIPTION, find_all, variables
from .microkernels import MICROKERNELS, Microkernel, Tile

WORD = 32  # the bits of a lane
_Told = TypeVar("_Told", bound="_Description")


def adjacent_axes(steps: Sequence[tuple[Extent, Extent]]) -> int:
    """How many of the last summed axes form one evenly spaced run through the data.

    Each is given as its extent and its stride. Those of extent 1 do not count.
    """
    steps = [step for step in steps if not equals(step[0], 1)]
    pairs = reversed(list(itertools.pairwise(steps)))
    joins = (provably_equal(outer, simplify(n * inner)) for (_, outer), (n, inner) in pairs)
    return 1 + sum(1 for _ in itertools.takewhile(bool, joins))


def even_run(steps: Sequence[tuple[Extent, Extent]]) -> tuple[Extent, Extent]:
    """The length of that run, and its stride."""
    steps = [step for step in steps if not equals(step[0], 1)] or [(1, 1)]
    return math.prod(extent for extent, _ in steps[-adjacent_axes(steps) :]), steps[-1][1]


@dataclass(frozen=True)
class _Description:
    operator: str  # "convolution" or "matmul"
    microkernel: str
    tile: Tile

    @property
    def kernel(self) -> Microkernel:
        return MICROKERNELS[self.microkernel]

    def as_attrs(self) -> dict[str, str]:
        return {DESCRIPTION: json.dumps({type(self).__name__: dataclasses.asdict(self)})}

    @classmethod
    def told_by(cls: type[_Told], nest: Nest) -> _Told | None:
        text = nest.accumulation and nest.accumulation.description
        fields = json.loads(text or "{}").get(cls.__name__)
        return fields and cls(**fields | {"tile": Tile(*fields["tile"])})


@dataclass(frozen=True)
class Product(_Description):
    """`sum(left * right)`. The last axis holds the columns, which only `right` reads."""

    groups: int = 1  # each has its own columns, and its own part of `left`
    # Whether `right` lies as the microkernel packs it. If not, each thread packs what it needs.
    is_packed: bool = True
    # The outputs along each axis of a tile, if the operands are in Winograd's domain.
    winograd: int = 0
    adjacent: int = 1  # see `adjacent_axes`
    batch: Sequence[int] = ()  # the other axes of the result along which `right` varies
    is_swapped: bool = False  # whether `right` is the first factor of the formula

    def operands(self, nest: Nest) -> tuple[Load, Expr]:
        """The element of the data, and that of the weight, in one term of the sum."""
        assert nest.accumulation is not None
        term, channel = nest.accumulation.term, list(nest.accumulation.axes)[-1:]
        left, right = (term.b, term.a) if self.is_swapped else (term.a, term.b)
        if self.winograd:  # the transform back is a factor too, and the same for all channels
            (left,) = (x for x in find_all(Load, left) if variables(x).issuperset(channel))
        return without_cast(left), without_cast(right) if self.is_packed else right


@dataclass(frozen=True)
class BlockProduct(_Description):
    """A matmul whose weight is packed in words, with a scale for each block of terms."""

    bits: int
    size: int  # of a block, which fills whole words
    zero: float  # unless the blocks have their own
    levels: Sequence[float]  # what the codes stand for, if not for themselves
    is_signed: bool

    @property
    def steps_in_word(self) -> int:
        return WORD // self.kernel.depth // self.bits

    @property
    def mask(self) -> int:
        return 2**self.bits - 1
