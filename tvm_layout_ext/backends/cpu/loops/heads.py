"""The keys, values and masks of an attention, read where they lie."""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr, Var

from ....ir.extents import Extent, equals, fixed
from ....kernel import emit
from ....kernel.stages import shape_of

LOWEST_SCORE = tirx.const(-3.4028234e38, "float32")


def broadcast_element(mask: Var, *indices: Expr) -> Expr:
    pairs = zip(indices[::-1], shape_of(mask)[::-1], strict=False)
    return emit.load(mask, [0 if equals(n, 1) else i for i, n in pairs][::-1])


@dataclass(frozen=True)
class Heads:
    buffer: Var  # `[batch, position, head, feature]`
    is_by_head: bool  # or with the heads before the positions, as in a cache
    length: Extent  # the positions that are in use

    @property
    def count(self) -> int:
        return fixed(shape_of(self.buffer)[1 if self.is_by_head else 2])

    @property
    def features(self) -> int:
        return fixed(shape_of(self.buffer)[3])

    @property
    def stride(self) -> int:
        """From one position to the next."""
        return self.features * (1 if self.is_by_head else self.count)

    def row(self, b: Extent, head: Extent, position: Extent) -> Extent:
        _, outer, inner, _ = shape_of(self.buffer)
        first, second = (head, position) if self.is_by_head else (position, head)
        return ((b * outer + first) * inner + second) * self.features
