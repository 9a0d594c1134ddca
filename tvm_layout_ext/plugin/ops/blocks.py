"""Unpacks weights that have a scale for each block. See `precision.blocks`."""

from collections.abc import Sequence

from tvm import relax, te, tirx
from tvm.ir import Expr

from ...ir.operators import DEQUANTIZE_BLOCKS
from ...ir.tensor import tensor
from ...precision.blocks import Blocks

NAME = DEQUANTIZE_BLOCKS


def infer_type(call: relax.Call, _: relax.BlockBuilder) -> relax.Type:
    blocks, (codes, scales, _) = Blocks.of(call), call.args
    if not tensor(codes).has_shape:
        return relax.TensorType(None, scales.ty.dtype, codes.ty.vdevice, codes.ty.ndim)
    shape = [*codes.ty.shape.values[:-1], blocks.length]
    shape = shape[::-1] if blocks.is_transposed else shape
    return relax.TensorType(shape, scales.ty.dtype, codes.ty.vdevice)


def level(levels: Sequence[float], code: Expr, first: int = 0) -> Expr:
    """In float32. A table becomes a tree of selections, which needs no memory."""
    if len(levels) < 2:
        floats = "float32" + "".join(str(code.ty).partition("x")[1:])  # with the code's lanes
        return (tirx.const(levels[0], "float32") if levels else code).astype(floats)
    half = len(levels) // 2
    low, high = level(levels[:half], code, first), level(levels[half:], code, first + half)
    return tirx.Select(code < first + half, low, high)


def lower(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    blocks = Blocks.of(call)

    def dequantize_blocks(codes: te.Tensor, scales: te.Tensor, zeros: te.Tensor) -> te.Tensor:
        def element(*index: Expr) -> Expr:
            *row, k = index[::-1] if blocks.is_transposed else index
            many, block = 8 // blocks.bits, k // blocks.size
            shift = (k % many * blocks.bits).astype("int32")
            code = (codes(*row, k // many).astype("int32") >> shift) & (2**blocks.bits - 1)
            steps = level(blocks.levels, code) - (zeros(*row, block) if zeros.ndim else zeros())
            return (steps * scales(*row, block).astype("float32")).astype(scales.dtype)

        shape = [*codes.shape[:-1], blocks.length]
        return te.compute(shape[::-1] if blocks.is_transposed else shape, element, "weights")

    return bb.call_te(dequantize_blocks, *call.args)
