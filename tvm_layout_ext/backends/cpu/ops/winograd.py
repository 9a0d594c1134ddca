"""When Winograd's 3x3 convolution pays, and its two kernels."""

import math
from collections.abc import Sequence

import numpy as np
import tvm
from tvm import relax, te
from tvm.ir import Expr

from ....ir.bindings import all_bindings, functions
from ....ir.constants import from_numpy
from ....ir.extents import Extent, shape_expr, size_hint
from ....ir.operators import CONVOLUTIONS, PRODUCTS
from ....ir.tensor import op_name, tensor
from ....kernel import emit
from ....precision.formats import BFLOAT16, FLOAT32, INT16, INT32
from ....precision.quantized import format_of, read_quantized
from ..descriptions import Product
from ..loops.winograd import transform_data, transforms
from ..machine import Machine
from ..microkernels import Microkernel, choose

# The costs are in cycles of a core that does two multiply-adds of vectors in each.
WEIGHT_BYTES_PER_CYCLE = 4  # from memory
_CYCLES_PER_POINT = 6  # to transform one vector of one point of a patch, either way
LEAST_GAIN = 1.25  # for which the larger weight and the rounding are worth it
# Where an image's size is free, its side times its channels is taken to be as in most networks.
_USUAL_SIDE = 56 * 64


def safe_data(mod: tvm.IRModule) -> set[relax.Expr]:
    """The tensors that may be transformed, which mixes each pixel with its neighbours.

    Floats must lie behind a product: an input may hold a huge pixel for "no data", whose rounding
    would spread. Integers must be bytes less their zero point, or the transform could overflow.
    """
    raw = {param for _, func in functions(mod) for param in func.params}
    sources = {b.var: b.value for _, func in functions(mod) for b in all_bindings(func)}
    for var, value in sources.items():
        if op_name(value) not in PRODUCTS and not raw.isdisjoint(relax.analysis.free_vars(value)):
            raw.add(var)

    def is_safe(data: relax.Expr) -> bool:
        if format_of(data).is_float:
            return data not in raw
        whole = read_quantized(data, lambda x: sources.get(x, x))
        return whole is not None and whole.format.is_byte and whole.is_centred_in_range

    operands = (call.args[0] for call in sources.values() if op_name(call) in CONVOLUTIONS)
    return set(filter(is_safe, operands))


def _patches(call: relax.Call, size: int) -> list[Extent]:
    batch, *sides, _ = tensor(call).shape
    return [batch, *((side + size - 1) // size for side in sides)]


def _exact_sizes(call: relax.Call, weight: np.ndarray, kernel: Microkernel) -> list[int]:
    """Integers must fit 16 bits once transformed, and 32 with the powers of two in the gain."""
    if tensor(call).dtype == "float32":
        return [2, 4] if "float" in weight.dtype.name and np.isfinite(weight).all() else []
    if kernel.left != INT16 or (sizes := np.abs(weight, dtype="int32")).max() > 255:
        return []
    largest = sizes.sum((0, 1, 2), "int64").max() * 255
    gains = {size: transforms(size, True).gain for size in (2, 4)}
    return [size for size, gain in gains.items() if largest * (gain & -gain) < 2**31]


def cycles(
    machine: Machine,
    kernel: Microkernel,
    size: int,
    pixels: Sequence[int],
    inputs: int,
    outputs: int,
    speed: float = 1,
) -> float:
    """A `size` of 0 is the direct convolution. `pixels` has the batch, the height and the width.

    `speed` is that of its products over float32's.
    """
    points = (size + 2) ** 2 if size else 9
    count = pixels[0] * math.prod(math.ceil(side / (size or 1)) for side in pixels[1:])
    rows = kernel.tile(machine, count, outputs).rows
    products = (
        math.ceil(count / rows) * rows * points * inputs * math.ceil(outputs / kernel.lanes) / 2
    )
    if kernel.left == BFLOAT16 and not size:  # Winograd's products are in float32
        products /= kernel.depth
    changes = count * points * (inputs + outputs) / kernel.lanes * _CYCLES_PER_POINT
    busy = max(
        products / speed, points * inputs * outputs * 4 / kernel.depth / WEIGHT_BYTES_PER_CYCLE
    )
    return busy + changes * bool(size)


def best_size(machine: Machine, call: relax.Call, weight: np.ndarray, direct: Product) -> int:
    """The side of the square of outputs that is the fastest, or 0 for the direct convolution."""
    attrs, kernel, (inputs, outputs) = call.attrs, direct.kernel, weight.shape[-2:]
    steps = {*attrs.strides, *attrs.dilation, attrs.groups}
    if weight.shape[:-2] != (3, 3) or steps != {1} or inputs % kernel.lanes:
        return 0
    batch, *sides, _ = tensor(call).shape
    usual = max(_USUAL_SIDE // max(inputs, 64), 7)
    shape = [size_hint(batch).least, *(size_hint(n).nearest(usual) for n in sides)]
    sizes = [0, *_exact_sizes(call, weight, kernel)]
    return min(
        sizes,
        key=lambda size: (
            cycles(machine, kernel, size, shape, inputs, outputs) * (LEAST_GAIN if size else 1)
        ),
    )


def lower(
    machine: Machine,
    bb: relax.BlockBuilder,
    call: relax.Call,
    weight: np.ndarray,
    size: int,
) -> relax.Expr:
    """A float weight is transformed to float32 always, since its rounding would be magnified."""
    is_whole = tensor(call).dtype == "int32"
    formats = (INT16, INT16, INT32) if is_whole else (FLOAT32,) * 3
    kernel, matrices = choose(machine, *formats, run=0), transforms(size, is_whole)
    assert kernel is not None
    left, total = kernel.left.dtype, kernel.total.dtype
    (inputs, outputs), side, counts = weight.shape[-2:], size + 2, _patches(call, size)
    tile, depth = kernel.tile(machine, math.prod(counts), outputs), kernel.depth
    product = Product("convolution", kernel.name, tile, winograd=size)
    matrix = np.kron(matrices.weight, matrices.weight).astype("float32")
    points = matrix @ weight.reshape(9, -1).astype("float32", copy=False)
    lanes = math.gcd(inputs, kernel.lanes * depth)

    def to_patches(data: te.Tensor, counts: list[Extent]) -> te.Tensor:
        def body(ins: list[Expr], outs: list[Expr]) -> Expr:
            return transform_data(ins[0], outs[0], size, call.attrs.padding[:2], lanes)

        return emit.extern("patches", [data], [([side * side, *counts, inputs], left)], body)

    def convolution(
        patches: te.Tensor, packed: te.Tensor, back: te.Tensor, shape: list[Extent]
    ) -> te.Tensor:
        point, c = te.reduce_axis((0, side * side), "point"), te.reduce_axis((0, inputs), "c")

        def element(n: Expr, y: Expr, x: Expr, o: Expr) -> Expr:
            factor = back(y % size, point // side) * back(x % size, point % side)
            data, term = patches(point, n, y // size, x // size, c), point * inputs + c
            right = packed(0, o // tile.columns, term // depth, o % tile.columns, term % depth)
            return te.sum(factor * data.astype(total) * right.astype(total), [point, c])

        return te.compute(shape, element, "convolution", attrs=product.as_attrs())

    data = call.args[0]
    data = data if tensor(data).dtype == left else bb.emit(relax.op.astype(data, left))
    patches = bb.emit_te(to_patches, data, shape_expr(counts))
    packed = from_numpy(kernel.pack(points.reshape(1, -1, outputs), tile))
    back = from_numpy(matrices.result.astype(total))
    sums = bb.call_te(convolution, patches, packed, back, call.ty.shape)
    return _divided(bb.emit(sums), matrices.gain) if is_whole else sums


def _divided(sums: relax.Expr, gain: int) -> relax.Expr:
    """Exact also where the sums have wrapped around: an odd number has an inverse modulo 2**32."""
    twos = gain & -gain
    inverse = from_numpy(np.uint32(pow(gain // twos, -1, 2**32)).view("int32"))
    return relax.op.right_shift(sums * inverse, relax.const(twos.bit_length() - 1, "int32"))
