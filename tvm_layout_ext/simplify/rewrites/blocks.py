"""Packed weights are transposed and gathered as they are, and so are never unpacked whole."""

from dataclasses import replace

from tvm import relax

from ...ir.operators import DEQUANTIZE_BLOCKS
from ...ir.tensor import permutation
from ...precision.blocks import Blocks
from ..builder import Builder
from ..patterns import Op, replaces, require, with_args

_WEIGHT = Op(DEQUANTIZE_BLOCKS, named="weight")


@replaces(Op("permute_dims", _WEIGHT))
def transpose_blocks(graph: Builder, call: relax.Call, weight: relax.Expr) -> relax.Expr:
    """If it is a matrix."""
    require(permutation(call) == [1, 0], "it is no transposition")
    blocks = Blocks.of(packed := graph.source(weight))
    return replace(blocks, is_transposed=not blocks.is_transposed).call(*packed.args)


@replaces(Op("take", _WEIGHT, "indices"))
def take_packed_rows(
    graph: Builder, call: relax.Call, weight: relax.Expr, indices: relax.Expr
) -> relax.Expr:
    """If it takes whole blocks, as an embedding does."""
    blocks = Blocks.of(packed := graph.source(weight))
    is_by_row = weight.ty.ndim == 2 and call.attrs.axis in (0, -2) and not blocks.is_transposed
    require(is_by_row, "it cuts through the blocks")
    return blocks.call(*(with_args(call, [x, indices]) if x.ty.ndim else x for x in packed.args))


REWRITES = [transpose_blocks, take_packed_rows]
