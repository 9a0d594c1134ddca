"""ONNX Runtime's operators on weights that have a scale for each block."""

import math

import numpy as np
from tvm.relax import Expr, op

from ....errors import Decline
from ....ir.constants import from_numpy
from ....ir.tensor import tensor
from ....precision.blocks import Blocks, pack, unpack
from ...parts import moving
from ...parts.values import axis_of, cast, constant, dtype_of, emit, like, shape_of
from ..node import MICROSOFT, Node, converts, refuse_if
from .quantized import dequantize

_DATA_IN_BYTES = 4  # the accuracy level that allows it
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# The levels of bitsandbytes' FP4 and NF4, by their codes.
_LEVELS = {
    0: (*_FP4.tolist(), *(-_FP4).tolist()),
    1: (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
}


def _values(node: Node, x: Expr, what: str) -> np.ndarray:
    if (values := node.graph.constants.array(x)) is None:
        raise Decline(f"its {what} must be constant")
    return values


def _rows(node: Node, x: Expr, what: str, rows: int, length: int) -> np.ndarray:
    if (values := _values(node, x, what)).size != rows * length:
        raise Decline(f"its {what} hold {values.size} values, not {rows} x {length}")
    return values.reshape(rows, length)


def _require_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8) or block_size < 1:
        raise Decline(f"{bits} bits in blocks of {block_size} are not supported")


@converts("MatMulNBits", MICROSOFT)
def matmul_in_blocks(
    node: Node,
    x: Expr,
    codes: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    groups: Expr | None = None,
    bias: Expr | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Expr:
    _require_format(bits, block_size)
    if weight_prepacked:
        raise Decline("its weight is packed for a GPU; export it with weight_prepacked=0")
    blocks = Blocks(bits, block_size, K, (), True, accuracy_level == _DATA_IN_BYTES)
    packed = _rows(node, codes, "weights", N, blocks.count * block_size * bits // 8)
    if zeros is None:
        offsets = np.array(2 ** (bits - 1))
    elif dtype_of(zeros) == "uint8":
        offsets = _rows(node, zeros, "zero points", N, -(-blocks.count * bits // 8))
        offsets = unpack(offsets, bits)[:, : blocks.count]
    else:
        offsets = _rows(node, zeros, "zero points", N, blocks.count)
    if groups is not None:  # GPTQ has ordered the channels by their importance
        numbers = _values(node, groups, "g_idx")[:K]
        order = np.argsort(numbers, kind="stable")
        if not np.array_equal(numbers[order], np.arange(K) // block_size):
            raise Decline(f"its g_idx does not give each block {block_size} channels")
        if (order != np.arange(K)).any():
            x = moving.take(node.graph, x, constant(order, "int64"), -1)
            packed = pack(unpack(packed, bits)[:, order], bits)
    y = op.matmul(
        x, blocks.of_arrays(packed, _rows(node, scales, "scales", N, blocks.count), offsets)
    )
    return y if bias is None else y + bias


@converts("MatMulBnb4", MICROSOFT)
def matmul_in_levels(
    node: Node,
    x: Expr,
    codes: Expr,
    scales: Expr,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Expr:
    """Its blocks run on from row to row, and its first code lies in the high bits."""
    _require_format(4, block_size)
    refuse_if(quant_type not in _LEVELS, quant_type=quant_type)
    pairs = _rows(node, codes, "weights", 1, (N * K + 1) // 2)
    packed = pack(unpack(pairs << 4 | pairs >> 4, 4)[0, : N * K].reshape(N, K), 4)
    blocks = Blocks(4, math.gcd(K, block_size), K, _LEVELS[quant_type], bool(transB))
    factors = _rows(node, scales, "scales", 1, -(-N * K // block_size))
    factors = factors.repeat(block_size // blocks.size)[: N * blocks.count].reshape(N, -1)
    return op.matmul(x, blocks.of_arrays(packed, factors, np.array(0)))


@converts("GatherBlockQuantized", MICROSOFT)
def gather_in_blocks(
    node: Node,
    codes: Expr,
    indices: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Expr:
    """An index outside the table gives zeros."""
    _require_format(bits, block_size)
    graph, axis = node.graph, axis_of(gather_axis, codes.ty.ndim)
    if dtype_of(codes) == "uint8":  # packed. A 4-bit type has become int8.
        if zeros is None:
            offsets = np.full(tensor(scales).fixed_shape, 2 ** (bits - 1), "uint8")
        else:
            offsets = unpack(_values(node, zeros, "zero points"), bits)[
                ..., : tensor(scales).fixed_shape[-1]
            ]
        codes, zeros = from_numpy(unpack(_values(node, codes, "data"), bits)), from_numpy(offsets)
    table = dequantize(node, codes, scales, zeros, axis=quantize_axis, block_size=block_size)
    count = shape_of(table := emit(graph, table))[axis]
    indices = cast(graph, indices, "int64")
    inside = emit(graph, op.clip(indices, -count, count - 1))
    rows = moving.take(graph, table, inside, axis)
    is_inside = op.expand_dims(op.equal(indices, inside), list(range(axis + 1 - table.ty.ndim, 0)))
    return op.where(is_inside, rows, like(rows, 0))
