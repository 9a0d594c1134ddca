"""When Winograd's 3x3 convolution pays, and its two kernels."""

import math

import numpy as np
from tvm import relax, te
from tvm.ir import Expr

from ...ir.constants import from_numpy
from ...ir.extents import shape_expr
from ...ir.tensor import Extent, tensor
from ...kernel import emit
from ..descriptions import Product
from ..loops.winograd import transform_data, transforms
from ..machine import Machine
from ..microkernels import choose

# The costs are in cycles of a core that does two multiply-adds of vectors in each.
_WEIGHT_BYTES_PER_CYCLE = 4  # from memory
_CYCLES_PER_POINT = 6  # to transform one vector of one point of a patch, either way
_LEAST_GAIN = 1.25  # for which the larger weight and the rounding are worth it
_USUAL_PIXELS = 128 * 128 * 16  # times the channels, where an image's size is free


def _patches(call: relax.Call, size: int) -> list[Extent]:
    batch, *sides, _ = tensor(call).shape
    return [batch, *((side + size - 1) // size for side in sides)]


def best_size(machine: Machine, call: relax.Call, weight: np.ndarray, direct: Product) -> int:
    """The side of the square of outputs that is the fastest, or 0 for the direct convolution."""
    attrs, kernel, (inputs, outputs) = call.attrs, direct.kernel, weight.shape[-2:]
    is_plain = weight.shape[:-2] == (3, 3) and {*attrs.strides, *attrs.dilation, attrs.groups} == {
        1
    }
    is_float = tensor(call).dtype == "float32" and "float" in weight.dtype.name
    if not is_plain or not is_float or inputs % kernel.lanes:
        return 0
    if not np.isfinite(weight).all():
        return 0
    batch, *sides, _ = tensor(call).shape
    usual = max(math.isqrt(_USUAL_PIXELS // inputs) * 64 // max(inputs, 64), 7)
    batch, sides = (
        batch if isinstance(batch, int) else 1,
        [n if isinstance(n, int) else usual for n in sides],
    )

    def cycles(size: int) -> float:
        points = (size + 2) ** 2 if size else 9
        count = batch * math.prod(math.ceil(side / (size or 1)) for side in sides)
        rows = kernel.tile(machine, count, outputs).rows
        products = (
            math.ceil(count / rows) * rows * points * inputs * math.ceil(outputs / kernel.lanes) / 2
        )
        changes = count * points * (inputs + outputs) / kernel.lanes * _CYCLES_PER_POINT
        busy = max(products, points * inputs * outputs * 4 / _WEIGHT_BYTES_PER_CYCLE)
        return (busy + changes) * _LEAST_GAIN if size else busy

    return min((0, 2, 4), key=cycles)


def lower(
    machine: Machine,
    bb: relax.BlockBuilder,
    call: relax.Call,
    weight: np.ndarray,
    size: int,
) -> relax.Expr:
    """The transformed weight is float32 always, since transforming back magnifies its rounding."""
    kernel, weight = choose(machine, *["float32"] * 3), weight.astype("float32", copy=False)
    assert kernel is not None
    (inputs, outputs), side, counts = weight.shape[-2:], size + 2, _patches(call, size)
    tile = kernel.tile(machine, math.prod(counts), outputs)
    product = Product("convolution", kernel.name, tile, winograd=size)
    matrix = transforms(size).weight
    points = (np.kron(matrix, matrix).astype("float32") @ weight.reshape(9, -1)).reshape(
        1, -1, outputs
    )

    def to_patches(data: te.Tensor, counts: list[Extent]) -> te.Tensor:
        def body(ins: list[Expr], outs: list[Expr]) -> Expr:
            return transform_data(ins[0], outs[0], size, call.attrs.padding[:2], kernel.lanes)

        return emit.extern("patches", [data], [([side * side, *counts, inputs], "float32")], body)

    def convolution(
        patches: te.Tensor, packed: te.Tensor, back: te.Tensor, shape: list[Extent]
    ) -> te.Tensor:
        point, c = te.reduce_axis((0, side * side), "point"), te.reduce_axis((0, inputs), "c")

        def element(n: Expr, y: Expr, x: Expr, o: Expr) -> Expr:
            factor = back(y % size, point // side) * back(x % size, point % side)
            data = patches(point, n, y // size, x // size, c)
            return te.sum(
                factor
                * data
                * packed(0, o // tile.columns, point * inputs + c, o % tile.columns, 0),
                [point, c],
            )

        return te.compute(shape, element, "convolution", attrs=product.as_attrs())

    data = call.args[0]
    data = data if tensor(data).dtype == "float32" else bb.emit(relax.op.astype(data, "float32"))
    patches = bb.emit_te(to_patches, data, shape_expr(counts))
    back = from_numpy(transforms(size).result.astype("float32"))
    return bb.call_te(
        convolution, patches, from_numpy(kernel.pack(points, tile)), back, call.ty.shape
    )
