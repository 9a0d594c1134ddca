"""Matmuls whose weight has a scale for each block, and stays packed."""

import functools
import math
from dataclasses import replace

import numpy as np
from tvm import relax, te, tirx
from tvm.ir import Expr
from tvm.relax import op

from ....compat import Constant
from ....ir.constants import from_numpy, to_numpy
from ....ir.extents import Extent, equals, reshape
from ....ir.operators import DEQUANTIZE_BLOCKS
from ....ir.tensor import tensor
from ....kernel import emit
from ....plugin.ops.blocks import level
from ....precision.blocks import Blocks, pack, unpack
from ....precision.formats import FLOAT32, INT8, NARROW_TYPES
from ....simplify.builder import Builder
from ....simplify.patterns import Op, Rewrite, require
from .. import microkernels
from ..descriptions import WORD, BlockProduct
from ..loops.block_rounding import rounding_loops
from ..machine import Machine
from .storage import narrowest

_TAKES_EPILOGUE = {"op_pattern": 4}  # kOutEWiseFusable, of TVM's OpPatternKind
_LONGEST_SUM = 2**31 // (255 * 127)


def block_kernel(machine: Machine, blocks: Blocks) -> microkernels.Microkernel:
    """A dot product of integers if the data may be rounded, and the CPU has one."""
    kernel = None
    if blocks.rounds_data and not blocks.levels and blocks.size <= _LONGEST_SUM:
        largest = 2**blocks.bits // 2  # of the product of a code and a byte, over 255
        # A step takes the codes as its left operand, which is the unsigned one on x86.
        kernel = microkernels.integer_kernel(machine, 4, largest)
    kernel = kernel or microkernels.choose(machine, FLOAT32, FLOAT32, FLOAT32)
    assert kernel is not None  # every CPU multiplies float32
    return kernel


def _padded(graph: Builder, x: relax.Expr, *shape: Extent) -> relax.Expr:
    """With its last axes filled up to these extents."""
    added = [new - old for new, old in zip(shape[::-1], tensor(x).shape[::-1], strict=False)]
    widths = [*[0] * 2 * (x.ty.ndim - len(shape)), *(w for n in added[::-1] for w in (0, n))]
    return graph.emit(op.nn.pad(x, widths)) if any(added) else x


def _in_whole_blocks(graph: Builder, x: relax.Expr, blocks: Blocks, size: int) -> relax.Expr:
    """In float32, with zeros after the terms of each block."""
    *rows, terms = tensor(x).shape
    x = x if tensor(x).dtype == "float32" else graph.emit(op.astype(x, "float32"))
    x = x if equals(terms, blocks.length) else graph.emit(reshape(x, [*rows, blocks.length]))
    x = _padded(graph, x, blocks.count * blocks.size)
    if size == blocks.size:
        return x
    x = _padded(graph, graph.emit(reshape(x, [*rows, blocks.count, blocks.size])), size)
    return graph.emit(reshape(x, [*rows, blocks.count * size]))


def _in_strips(values: np.ndarray, width: int) -> np.ndarray:
    """[column, ...] becomes [strip, ..., column of the strip]."""
    values = np.pad(values, [(0, -len(values) % width), *[(0, 0)] * (values.ndim - 1)])
    return np.moveaxis(values.reshape(-1, width, *values.shape[1:]), 1, -1)


def _words(codes: np.ndarray, blocks: Blocks, product: BlockProduct) -> np.ndarray:
    """[column, block, word]. A shift and a mask then leave a step's codes where it takes them."""
    columns, depth = len(codes), product.kernel.depth
    codes = unpack(codes, blocks.bits)[:, : blocks.length]
    codes = np.pad(codes, [(0, 0), (0, blocks.count * blocks.size - blocks.length)])
    codes = codes.reshape(columns, blocks.count, blocks.size)
    codes = np.pad(codes, [(0, 0), (0, 0), (0, product.size - blocks.size)])
    fields = codes.reshape(columns, blocks.count, -1, product.steps_in_word, depth).swapaxes(3, 4)
    return pack(fields.reshape(columns, blocks.count, -1), blocks.bits).view("<u4")


def _rounded(graph: Builder, product: BlockProduct, x: relax.Expr) -> list[relax.Expr]:
    def round_blocks(x: te.Tensor) -> list[te.Tensor]:
        factors = [*x.shape[:-1], int(x.shape[-1]) // product.size, 2]
        types = [(x.shape, product.kernel.right.dtype), (factors, "float32")]
        return emit.extern("round_blocks", [x], types, functools.partial(rounding_loops, product))

    both = graph.emit(graph.module.call_te(round_blocks, x))
    return [graph.emit(both[index]) for index in range(2)]


def _sums(
    product: BlockProduct, columns: int, words: te.Tensor, factors: te.Tensor, *data: te.Tensor
) -> te.Tensor:
    """`factors` has each block's scale, and its zero point unless all have the same."""
    k, depth = te.reduce_axis((0, data[0].shape[-1]), "k"), product.kernel.depth
    block, step = k // product.size, k % product.size // depth

    def element(*index: Expr) -> Expr:
        *row, column = index
        strip, lane = column // product.tile.columns, column % product.tile.columns
        word, field = step // product.steps_in_word, step % product.steps_in_word
        shift = (k % depth * (WORD // depth) + field * product.bits).astype("uint32")
        code = (words(strip, block, word, lane) >> shift) & tirx.const(product.mask, "uint32")
        code = code.astype("int8") if product.is_signed else code
        scale, *zero = (factors(strip, block, i, lane) for i in range(int(factors.shape[2])))
        steps = level(product.levels, code) - (zero[0].astype("float32") if zero else product.zero)
        value = data[0](*row, k).astype("float32")
        value = value * data[1](*row, block, 0) if len(data) > 1 else value
        return te.sum(value * (steps * scale.astype("float32")), axis=k)

    return te.compute([*data[0].shape[:-1], columns], element, "matmul", attrs=product.as_attrs())


def _lower(machine: Machine, graph: Builder, call: relax.Call, weight: relax.Call) -> relax.Expr:
    blocks, result = Blocks.of(weight), tensor(call)
    require(all(isinstance(x, Constant) for x in weight.args), "its weight is no constant")
    require(weight.ty.ndim == 2 and blocks.is_transposed, "its blocks do not lie along the sums")
    require(result.has_shape and not result.is_empty, "it is empty")
    require(result.dtype in ("float32", *NARROW_TYPES), "no microkernel has its type")
    codes, scales, zeros = map(to_numpy, weight.args)
    kernel, size = (
        block_kernel(machine, blocks),
        blocks.size + -blocks.size % (WORD // blocks.bits),
    )
    if is_signed := kernel.left == INT8 and blocks.bits == 8:
        codes, zeros = codes ^ 128, zeros - 128
    if kernel.depth > 1:  # each sum takes a second register for its block, if there are enough
        machine = replace(machine, registers=max(machine.registers // 2 + 2, 16))
    tile = kernel.tile(machine, math.prod(result.shape[:-1]), len(codes))
    zero = 0.0 if zeros.ndim else float(zeros)
    product = BlockProduct(
        "matmul", kernel.name, tile, blocks.bits, size, zero, blocks.levels, is_signed
    )

    data = [_in_whole_blocks(graph, call.args[0], blocks, size)]
    if kernel.depth > 1:
        data = graph.once((*data, kernel.name, size), lambda: _rounded(graph, product, *data))
    factors = np.stack([scales.astype("float32"), *[zeros] * bool(zeros.ndim)], -1)
    constants = _words(codes, blocks, product), narrowest(machine, factors)
    sums = graph.module.call_te(
        lambda *operands: _sums(product, len(codes), *operands),
        *(from_numpy(_in_strips(x, tile.columns)) for x in constants),
        *data,
        primfunc_name_hint="matmul",
        primfunc_attrs=_TAKES_EPILOGUE,
    )
    return sums if result.dtype == "float32" else op.astype(sums, result.dtype)


def packed_matmul(machine: Machine) -> Rewrite:
    def keep_weight_packed(
        graph: Builder, call: relax.Call, x: relax.Expr, weight: relax.Expr
    ) -> relax.Expr:
        """A cast of the weight to 16 bits is left out, since the sums are in float32 anyway."""
        return _lower(machine, graph, call, graph.source(weight))

    packed = Op(DEQUANTIZE_BLOCKS, named="weight")
    narrowed = Op("astype", packed, where=lambda _, cast: "float" in tensor(cast).dtype)
    return Rewrite([Op("matmul", "x", packed), Op("matmul", "x", narrowed)], keep_weight_packed)
