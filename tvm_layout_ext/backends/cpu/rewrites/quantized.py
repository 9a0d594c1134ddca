"""Quantized products become sums of integers, in the types that this CPU's microkernels take."""

import functools

import numpy as np
import tvm
from tvm import relax
from tvm.relax import Expr, op
from tvm.target import Target

from ....compat import Constant, replace_attrs
from ....ir.constants import from_numpy, to_numpy
from ....ir.extents import reshape
from ....ir.operators import PRODUCTS
from ....ir.tensor import op_name, tensor
from ....precision.formats import INT8, INT16, INT32, UINT8, Format
from ....precision.quantized import (
    Quantized,
    activations_of,
    data_of,
    format_of,
    has_weight,
    output_axis,
    weight_of,
)
from ....simplify import rewrite_quantized
from ....simplify.builder import Builder
from ....simplify.patterns import Op, Rewrite, replaces, require, with_args
from ....simplify.rewrites.folding import fold
from ..machine import Machine
from ..microkernels import choose, integer_kernel
from . import rounding
from .outliers import Split, split_outliers
from .phases import by_phases
from .widening import shares_data

_PRODUCT = " ".join(PRODUCTS)


def _groups(call: relax.Call) -> int:
    return getattr(call.attrs, "groups", 1)


def _scalar(x: Expr, dtype: str) -> Expr:
    return op.astype(reshape(x, []), dtype)


def _multiply(
    call: relax.Call, data: Expr, weight: np.ndarray, dtype: str, **attrs: object
) -> Expr:
    """`weight` has its output channels last."""
    stored = from_numpy(np.moveaxis(weight, -1, output_axis(call)))
    return relax.Call(call.op, [data, stored], replace_attrs(call.attrs, out_dtype=dtype, **attrs))


def _with_bytes(
    graph: Builder, call: relax.Call, data: Expr, weight: np.ndarray, dtype: str, **attrs: object
) -> Expr:
    """A column that does not fit int8 is shifted, and the data's own sums make up for that."""
    columns = weight.reshape(-1, weight.shape[-1])
    shift = np.maximum(columns.max(0) - 127, 0) + np.minimum(columns.min(0) + 128, 0)
    total = _multiply(call, data, (weight - shift).astype("int8"), dtype, **attrs)
    if not shift.any():
        return total
    groups = _groups(call)
    sums = _multiply(call, data, np.ones([*weight.shape[:-1], groups], "int8"), dtype, **attrs)
    sums = op.repeat(sums, len(shift) // groups, -1) if groups > 1 else sums
    return graph.emit(sums * from_numpy(shift.astype(dtype))) + total


def _converted(graph: Builder, data: Quantized, to: Format) -> tuple[Expr, Expr]:
    """The values in another type, and their zero point in that type."""
    values, zero, dtype = data.values, data.zero, to.dtype

    def convert() -> tuple[Expr, Expr]:
        if to == INT16:
            centred = graph.emit(op.astype(values, dtype)) - graph.emit(_scalar(zero, dtype))
            return graph.emit(centred), relax.const(0, dtype)
        if to == format_of(values):
            return values, graph.emit(_scalar(zero, dtype))
        # The other sign is 128 away.
        top = from_numpy(np.array(128).astype(dtype))
        flipped = (op.bitwise_xor(x, top) for x in (op.astype(values, dtype), _scalar(zero, dtype)))
        return graph.emit(next(flipped)), graph.emit(next(flipped))

    return graph.once((values, zero, to), convert)


def _padded(graph: Builder, x: Expr, zero: Expr, widths: list[int]) -> Expr:
    if not any(widths):
        return x
    if (number := graph.number(zero)) is not None:
        return graph.emit(op.nn.pad(x, widths, pad_value=float(number)))
    return graph.emit(op.nn.pad(x - zero, widths) + zero)  # both wrap around


def _operands(
    call: relax.Call, split: Split, run: int, machine: Machine
) -> tuple[Format, Format, int]:
    """The formats of the data and of the weight, and how many channels one step takes."""
    if not shares_data(call):  # LLVM multiplies these in 16 bits
        return UINT8, INT16, 1
    kernel = integer_kernel(machine, run, split.largest)
    if kernel is None:
        return INT16, INT16, 1
    if kernel.right.nbytes(split.weight.size) > machine.room_for_weights:  # reading it takes time
        kernel = choose(machine, kernel.left, INT8, INT32, run, 0) or kernel
    return kernel.left, kernel.right, kernel.depth


def _sums(
    graph: Builder, machine: Machine, data: Quantized, call: relax.Call, weight: np.ndarray
) -> Expr:
    require(isinstance(tensor(data.values).shape[-1], int), "the count of its channels is free")
    is_matmul = op_name(call) == "relax.matmul"
    axis = 0 if is_matmul else call.attrs.kernel_layout.replace("O", "").index("I")
    weight = (split := split_outliers(machine, weight)).weight
    # Channels can be added to fill a step, but not inside groups.
    left, right, depth = _operands(call, split, weight.shape[axis] * (_groups(call) > 1), machine)
    values, zero = _converted(graph, data, left)
    values = split.data(graph, values)
    added, is_centred, attrs = -weight.shape[axis] % depth, graph.number(zero) == 0, {}
    if added or not is_centred:
        sides = [] if is_matmul else list(call.attrs.padding)
        pairs = zip(sides, sides[len(sides) // 2 :], strict=False)
        widths = [*(side for pair in pairs for side in pair), 0, added]
        values = _padded(graph, values, zero, [0] * (2 * values.ty.ndim - len(widths)) + widths)
        weight = np.pad(weight, [(0, added * (each == axis)) for each in range(weight.ndim)])
        attrs = {} if is_matmul else {"padding": [0] * len(sides)}
    if right == INT8:
        sums = _with_bytes(graph, call, values, weight, "int32", **attrs)
    else:
        sums = _multiply(call, values, weight, "int32", **attrs)
    totals = from_numpy(weight.reshape(-1, weight.shape[-1]).sum(0, "int32"))
    return sums if is_centred else sums - graph.emit(op.astype(zero, "int32") * totals)


def _of_activations(graph: Builder, call: relax.Call, machine: Machine) -> Expr:
    """Each zero point's share of a sum follows from the other operand's own sums."""
    left, right = activations_of(call, graph.source)
    kernel = integer_kernel(machine, 0, 128)
    formats = (INT16, INT16) if kernel is None else (kernel.left, kernel.right)
    (a, a_zero), (b, b_zero) = (
        _converted(graph, left, formats[0]),
        _converted(graph, right, formats[1]),
    )
    sums = op.matmul(a, b, out_dtype="int32")
    a_zero, b_zero = (graph.emit(op.astype(zero, "int32")) for zero in (a_zero, b_zero))
    if graph.number(a_zero) != 0:
        sums -= a_zero * op.sum(op.astype(b, "int32") - b_zero, -2, keepdims=True)
    if graph.number(b_zero) != 0:
        sums -= b_zero * op.sum(op.astype(a, "int32"), -1, keepdims=True)
    return sums if left.scale is None else _scaled(sums, left, _scalar(right.scale, "float32"))


def _scaled(sums: Expr, data: Quantized, scale: Expr) -> Expr:
    return op.astype(sums, "float32") * (_scalar(data.scale, "float32") * scale)


def _in_integers(machine: Machine) -> Rewrite:
    def replace(graph: Builder, call: relax.Call) -> Expr:
        if not has_weight(call, graph.source):
            return _of_activations(graph, call, machine)
        data, weight = data_of(call, graph.source), weight_of(call, graph.source)
        summing = functools.partial(_sums, graph, machine, data)
        if op_name(call).endswith("transpose"):
            sums = by_phases(graph, call, weight.centred, summing)
        else:
            sums = summing(call, weight.centred)
        return sums if weight.scale is None else _scaled(sums, data, from_numpy(weight.scale))

    return Rewrite([Op(_PRODUCT)], replace)


@replaces(Op(_PRODUCT, "data", Op("dequantize")))
def keep_weight_narrow(graph: Builder, call: relax.Call, data: Expr) -> Expr:
    """For data in float: the microkernel widens the weight."""
    require(not op_name(call).endswith("transpose"), "its taps are added up in float")
    weight = weight_of(call, graph.source)
    require(shares_data(call), "its weight is small")
    return _with_bytes(graph, call, data, weight.centred, "float32") * from_numpy(
        np.asarray(weight.scale)
    )


def _dequantized(call: relax.Call) -> Expr:
    require(all(isinstance(x, Constant) for x in call.args), "it is no constant")
    values, scale, zero = map(to_numpy, call.args)
    shape = [-1 if axis == call.attrs.axis % values.ndim else 1 for axis in range(values.ndim)]
    centred = (values.astype("float64") - zero.reshape(shape)).astype("float32")
    return from_numpy((centred * scale.reshape(shape)).astype(tensor(call).dtype))


@replaces(Op(_PRODUCT, "data", Op("dequantize", named="weight")))
def dequantize_weight(graph: Builder, call: relax.Call, data: Expr, weight: Expr) -> Expr:
    return with_args(call, [data, _dequantized(graph.source(weight))])


@replaces(Op("dequantize", "x"))
def dequantize_bias(_: Builder, call: relax.Call, x: Expr) -> Expr:
    require(tensor(x).dtype == "int32" and x.ty.ndim, "it takes less memory as it is")
    return _dequantized(call)


@replaces(Op("add multiply", "x", Op("dequantize", named="vector")))
def dequantize_vector(graph: Builder, call: relax.Call, x: Expr, vector: Expr) -> Expr:
    require(vector.ty.ndim == 1 and not graph.constants.is_constant(x), "it is no bias or factor")
    return with_args(call, [x, _dequantized(graph.source(vector))])


def sum_in_integers(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    products = [_in_integers(Machine.of(target)), keep_weight_narrow, dequantize_weight]
    constants = [dequantize_bias, dequantize_vector]
    return rewrite_quantized(mod, [fold, *products, *constants, *rounding.REWRITES])
