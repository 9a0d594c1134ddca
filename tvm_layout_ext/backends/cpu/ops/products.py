"""Convolutions and matmuls whose constant weight is packed, at compile time, for a microkernel."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from tvm import relax, te
from tvm.ir import Expr

from ....compat import Constant
from ....errors import Decline
from ....ir.constants import from_numpy, to_numpy
from ....ir.extents import Extent, fixed, simplify, size_hint
from ....ir.operators import CONVOLUTIONS, windows
from ....ir.tensor import op_name, tensor
from ....plugin.lowering.convolution import convolve
from ....plugin.lowering.named_axes import Index
from ....precision.formats import BFLOAT16, FLOAT32, INT8, Format
from ....precision.quantized import format_of, require_channels_last
from .. import microkernels
from ..descriptions import Product, adjacent_axes, even_run
from ..machine import Machine
from ..microkernels import MatrixKernel, Sizes
from . import winograd
from .activations import lower_integer_matmul
from .dilated import is_mostly_padding, tap_by_tap
from .storage import narrowest
from .transposed import by_taps

_FEW_ROWS = 32  # up to which reading the weight takes much of the time


def _weight(call: relax.Call) -> np.ndarray:
    if not isinstance(call.args[1], Constant) or any(
        tensor(x).is_empty for x in (*call.args, call)
    ):
        raise Decline("its weight is no constant")
    return to_numpy(call.args[1])


def _describe(
    machine: Machine, call: relax.Call, values: np.ndarray, sizes: Sizes, groups: int = 1
) -> Product:
    """Data that no microkernel takes as it is, is widened to the type of the sums."""
    data, weight, total = map(format_of, (*call.args, call))
    operator = "matmul" if op_name(call) == "relax.matmul" else "convolution"
    largest = microkernels.pair_sums(values).max() / 2 if weight == INT8 else math.inf
    first = weight if weight == BFLOAT16 else data  # a dot product is worth rounding the data
    for left, right in (first, weight), (total, weight), (total, total):
        if kernel := microkernels.choose(machine, left, right, total, sizes.run, largest):
            kernel = microkernels.fastest(machine, kernel, first, weight, sizes)
            return Product(operator, kernel.name, kernel.plan(machine, sizes)[1], groups)
    raise Decline("no microkernel has its types")


def _packed_element(
    packed: te.Tensor, product: Product, columns: int, term: Extent, column: Expr
) -> Expr:
    width, depth = product.tile.columns, product.kernel.depth
    group, column = (column // columns, column % columns) if product.groups > 1 else (0, column)
    return packed(group, column // width, term // depth, column % width, term % depth)


def _left(bb: relax.BlockBuilder, call: relax.Call, product: Product) -> relax.Expr:
    """An operator of its own, so that it fuses with what produces the data."""
    data, dtype = call.args[0], product.kernel.left.dtype
    return data if tensor(data).dtype == dtype else bb.emit(relax.op.astype(data, dtype))


def _in_fewest_bytes(machine: Machine, product: Product, weight: np.ndarray) -> Product:
    """The data and the sums stay float32, so no value changes."""
    if weight.nbytes <= machine.room_for_weights:
        return product
    stored = Format.of(narrowest(machine, weight).dtype)
    kernel = microkernels.choose(machine, FLOAT32, stored, FLOAT32) or product.kernel
    return replace(product, microkernel=kernel.name)


def lower_matmul(machine: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    if not isinstance(call.args[1], Constant) or call.args[1].ty.ndim != 2:
        return lower_integer_matmul(machine, bb, call)
    weight, dtype = _weight(call), tensor(call).dtype
    (terms, columns), rows = weight.shape, math.prod(tensor(call).shape[:-1])
    product = _describe(machine, call, weight, Sizes(rows, columns, 1, terms, rows))
    if product.kernel.right == FLOAT32 and size_hint(rows).least <= _FEW_ROWS:
        product = _in_fewest_bytes(machine, product, weight)

    def matmul(data: te.Tensor, packed: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, terms), "k")

        def element(*index: Expr) -> Expr:
            right = _packed_element(packed, product, columns, k, index[-1])
            return te.sum(data(*index[:-1], k).astype(dtype) * right.astype(dtype), axis=k)

        return te.compute([*data.shape[:-1], columns], element, "matmul", attrs=product.as_attrs())

    return bb.call_te(
        matmul,
        _left(bb, call, product),
        from_numpy(product.kernel.pack(weight[None], product.tile)),
    )


def _summed_axes(call: relax.Call, weight: np.ndarray) -> list[tuple[Extent, Extent]]:
    """The extent of each, and its stride in the padded data."""
    _, *sides, stride = tensor(call.args[0]).shape
    steps: list[tuple[Extent, Extent]] = [(weight.shape[-2], 1)]
    for side, taps, w in reversed(
        list(zip(sides, weight.shape, windows(call.attrs).values(), strict=False))
    ):
        steps.insert(0, (taps, simplify(stride * w.dilation)))
        stride = stride * (side + w.before + w.after)
    return steps


def _sizes(call: relax.Call, weight: np.ndarray) -> Sizes:
    """Of a convolution. Pixels are evenly spaced beyond one line only if its window is one."""
    pixels, window = tensor(call).shape[:-1], windows(call.attrs).values()
    is_pointwise = math.prod(weight.shape[:-2]) == 1 and all(w.stride == 1 for w in window)
    # The taps of a single channel lie apart once that channel is part of a concat.
    run = fixed(even_run(_summed_axes(call, weight))[0]) if weight.shape[-2] > 1 else 1
    rows = math.prod(pixels)
    runs, columns = math.prod(weight.shape[:-1]) // run, weight.shape[-1] // call.attrs.groups
    return Sizes(rows, columns, runs, run, rows if is_pointwise else pixels[-1])


def _with_even_channels(
    machine: Machine, bb: relax.BlockBuilder, call: relax.Call, weight: np.ndarray
) -> relax.Call | None:
    """With a channel of zeros added, if that lets bfloat16 pairs be multiplied, as in a stem."""
    sizes, inputs = _sizes(call, weight), weight.shape[-2]
    is_odd = sizes.run % 2 and inputs > 1 and call.attrs.groups == 1
    if not is_odd or format_of(call.args[1]) != BFLOAT16:
        return None
    even = sizes._replace(run=sizes.run // inputs * (inputs + 1))
    if _describe(machine, call, weight, even).kernel.left != BFLOAT16:
        return None
    data = bb.emit(relax.op.astype(call.args[0], "float32"))
    data = bb.emit(relax.op.nn.pad(data, [*[0] * (2 * weight.ndim - 1), 1]))
    widths = [(0, int(axis == "I")) for axis in call.attrs.kernel_layout]
    return relax.Call(call.op, [data, from_numpy(np.pad(_weight(call), widths))], call.attrs)


def lower_convolution(
    transformable: Collection[relax.Expr],
    machine: Machine,
    bb: relax.BlockBuilder,
    call: relax.Call,
) -> relax.Expr:
    """Winograd's algorithm is open to it if its data is `transformable`."""
    attrs, axes = call.attrs, CONVOLUTIONS[op_name(call)]
    require_channels_last(call)
    weight = _weight(call).transpose([attrs.kernel_layout.index(a) for a in f"{axes}IO"])
    if op_name(call).endswith("transpose"):
        return by_taps(bb, call, weight)
    if is_mostly_padding(call, weight):
        return tap_by_tap(bb, call, weight)
    extents = dict(zip(f"{axes}IO", weight.shape, strict=True))
    columns = extents["O"] // attrs.groups
    if columns == 1 and attrs.groups > 1:
        raise Decline("its columns share no data")
    if (even := _with_even_channels(machine, bb, call, weight)) is not None:
        return even
    product = _describe(machine, call, weight, _sizes(call, weight), attrs.groups)
    may_transform = call.args[0] in transformable and not isinstance(product.kernel, MatrixKernel)
    if may_transform and (size := winograd.best_size(machine, call, weight, product)):
        return winograd.lower(machine, bb, call, weight, size)
    product = replace(product, adjacent=adjacent_axes(_summed_axes(call, weight)))
    by_group = np.moveaxis(weight.reshape(-1, attrs.groups, columns), 1, 0)

    def convolution(data: te.Tensor, packed: te.Tensor) -> te.Tensor:
        def read(tap: Index) -> Expr:
            term = 0
            for letter in f"{axes}I":
                term = term * extents[letter] + tap[letter]
            return _packed_element(packed, product, columns, term, tap["O"])

        return convolve(call, data, extents, read, product.as_attrs())

    return bb.call_te(
        convolution,
        _left(bb, call, product),
        from_numpy(product.kernel.pack(by_group, product.tile)),
    )
