"""The one reader of quantized tensors and products, in either of ONNX's spellings.

One is `dequantize(values, scale, zero)`. The other is `wide(values) - zero`, without a scale.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax

from ..compat import Constant
from ..errors import Decline
from ..ir.bindings import all_bindings, functions
from ..ir.constants import to_numpy
from ..ir.extents import equals, fixed, size_hint
from ..ir.operators import CONVOLUTIONS, DEQUANTIZE_BLOCKS, PRODUCTS, Window, windows
from ..ir.tensor import op_name, tensor, tensors
from .blocks import Blocks
from .formats import INT8, INT32, Format, Scales

QUANTIZE, DEQUANTIZE = "relax.quantize", "relax.dequantize"
_DEQUANTIZING = DEQUANTIZE, DEQUANTIZE_BLOCKS
# What a variable is bound to, or else the expression itself.
Source = Callable[[relax.Expr], relax.Expr]
_MOST_GROWTH, _FEWEST_INPUTS = 2, 4


def is_single(x: relax.Expr) -> bool:
    return tensor(x).is_static and tensor(x).elements == 1


def format_of(x: relax.Expr) -> Format:
    """Of a tensor's own elements."""
    return Format.of(tensor(x).dtype or "float32")


def _scales(scale: relax.Expr | None, zero: relax.Expr) -> Scales:
    if not all(is_single(x) for x in (scale, zero) if x is not None):
        return Scales.CHANNEL
    return Scales.NONE if scale is None else Scales.TENSOR


class Quantized(NamedTuple):
    """Stands for `(values - zero) * scale`."""

    values: relax.Expr
    zero: relax.Expr
    scale: relax.Expr | None
    axis: int = -1  # along which several scales lie

    @property
    def format(self) -> Format:
        return format_of(self.values).scaled_by(_scales(self.scale, self.zero))

    @property
    def is_centred_in_range(self) -> bool:
        """Whether the zero point fits the values' type: bytes less it lie within 255 of 0."""
        if not isinstance(self.zero, Constant):
            return tensor(self.zero).dtype == self.format.dtype
        limits, zero = np.iinfo(self.format.dtype), to_numpy(self.zero)
        return zero.dtype.kind in "iu" and limits.min <= zero.min() <= zero.max() <= limits.max


def read_quantized(expr: relax.Expr, source: Source) -> Quantized | None:
    call = source(expr)
    if op_name(call) == DEQUANTIZE:
        return Quantized(call.args[0], call.args[2], call.args[1], call.attrs.axis)
    zero = relax.const(0, "int32")
    if op_name(call) == "relax.subtract":
        call, zero = source(call.args[0]), call.args[1]
    if op_name(call) != "relax.astype" or tensor(call).dtype not in ("int16", "int32"):
        return None
    if op_name(cast := source(zero)) == "relax.astype" and format_of(cast.args[0]).is_byte:
        zero = cast.args[0]
    return Quantized(call.args[0], zero, None)


def data_of(call: relax.Call, source: Source, operand: int = 0) -> Quantized:
    """An operand of a product that can be summed as integers. Raises Decline."""
    data = read_quantized(call.args[operand], source)
    if data is None or (data.scale is None and format_of(call.args[operand]) != INT32):
        raise Decline("its data is not quantized")
    if not data.format.is_byte:
        raise Decline(f"its data is {data.format.dtype}, and only 8 bits are summed as integers")
    if data.format.scales is Scales.CHANNEL:
        raise Decline("its data has more than one scale or zero point")
    if data.values.ty.ndim != call.args[operand].ty.ndim:
        raise Decline("its zero point adds axes")
    if not data.is_centred_in_range:
        raise Decline("its zero point lies outside the type of its data")
    return data


def has_weight(call: relax.Call, source: Source) -> bool:
    """If not, it is a matmul of two activations, or of a whole batch of constant matrices."""
    right = read_quantized(call.args[1], source)
    is_constant = isinstance(right.values if right else source(call.args[1]), Constant)
    return op_name(call) != "relax.matmul" or (is_constant and call.args[1].ty.ndim == 2)


def _number(x: relax.Expr | None) -> float:
    """NaN unless it is one constant."""
    return to_numpy(x).item() if isinstance(x, Constant) and is_single(x) else math.nan


def _row_sum(x: relax.Expr, source: Source, depth: int = 4) -> float:
    """A bound for the sums along the last axis, which is finite only for a softmax's weights."""
    name = op_name(call := source(x)) if depth else ""
    if name == "relax.nn.softmax" and call.attrs.axis in (-1, x.ty.ndim - 1):
        return 1
    if name == "relax.where" and _number(call.args[1]) == 0 and call.args[2].ty == x.ty:
        return _row_sum(call.args[2], source, depth - 1)  # PyTorch's exporters zero the NaNs
    if name == DEQUANTIZE and op_name(rounding := source(call.args[0])) == QUANTIZE:
        (step, old), (scale, new) = (map(_number, each.args[1:]) for each in (rounding, call))
        if step > 0 and scale > 0 and old == new:  # rounding at most doubles a weight
            return 2 * _row_sum(rounding.args[0], source, depth - 1) * scale / step
    return math.inf


def activations_of(call: relax.Call, source: Source) -> tuple[Quantized, Quantized]:
    """Both operands of a matmul that has no weight. Raises Decline."""
    left, right = data_of(call, source), data_of(call, source, 1)
    if not all(x.has_shape and x.rank > 1 and not x.is_empty for x in tensors([*call.args, call])):
        raise Decline("an operand is empty, a vector, or of unknown shape")
    if tensor(call).dtype != ("int32" if left.scale is None else "float32"):
        raise Decline(f"its result is {tensor(call).dtype}")
    steps = 255.0 * size_hint(tensor(left.values).shape[-1]).most  # in one row
    if _number(left.scale) > 0:
        steps = min(steps, _row_sum(call.args[0], source) / _number(left.scale))
    if left.scale is not None and steps * 255 >= 2**31:
        raise Decline("its sums could overflow int32")
    return left, right


class Weight(NamedTuple):
    """A product's constant operand, with its output channels last."""

    format: Format
    centred: np.ndarray  # less the zero points, which may take one more bit than the format has
    scale: np.ndarray | None  # one, or one for each output channel


def output_axis(call: relax.Call) -> int:
    """Of a product's weight."""
    return 1 if op_name(call) == "relax.matmul" else call.attrs.kernel_layout.index("O")


def require_channels_last(call: relax.Call) -> None:
    name = op_name(call)
    if name in CONVOLUTIONS and not (
        call.attrs.data_layout == call.attrs.out_layout == f"N{CONVOLUTIONS[name]}C"
        and call.attrs.kernel_layout.isalpha()
    ):
        raise Decline("its channels do not come last")


def spread_windows(call: relax.Call) -> dict[str, Window]:
    """Of a transposed convolution. Any stride fits a side of 1, so it gets the window's length."""
    taps = dict(zip(call.attrs.kernel_layout, tensor(call.args[1]).shape, strict=True))
    sides = dict(zip(call.attrs.data_layout, tensor(call.args[0]).shape, strict=True))
    return {
        axis: w._replace(stride=fixed(taps[axis]) * w.dilation) if equals(sides[axis], 1) else w
        for axis, w in windows(call.attrs).items()
    }


def _require_phases_to_pay(call: relax.Call) -> None:
    """In integers, a transposed convolution's window is filled up to whole strides."""
    taps = dict(zip(call.attrs.kernel_layout, tensor(call.args[1]).fixed_shape, strict=True))
    growth = (
        math.ceil(((taps[axis] - 1) * w.dilation + 1) / w.stride) * w.stride / taps[axis]
        for axis, w in spread_windows(call).items()
    )
    if math.prod(growth) > _MOST_GROWTH:
        raise Decline("in integers, it would mostly multiply zeros")
    if call.attrs.groups > 1 and taps["I"] < call.attrs.groups * _FEWEST_INPUTS:
        raise Decline("its groups are too narrow for a dot product")


def weight_of(call: relax.Call, source: Source) -> Weight:
    """The second operand of such a product. Raises Decline."""
    name, operand = op_name(call), source(call.args[1])
    require_channels_last(call)
    # Folding has already taken the zero points from a weight that has no scale.
    weight = read_quantized(operand, source) or Quantized(operand, relax.const(0, "int32"), None)
    is_scaled = weight.scale is not None
    if not all(isinstance(part, Constant) for part in weight[:3] if part is not None):
        raise Decline("its weight is no constant")
    if any(x.is_empty for x in tensors([*call.args, call])):
        raise Decline("it is empty")
    if name == "relax.matmul" and operand.ty.ndim != 2:
        raise Decline("its weight is no matrix")
    if name.endswith("transpose"):
        _require_phases_to_pay(call)
    is_whole = weight.format.is_byte if is_scaled else format_of(operand) == INT32
    if not is_whole or format_of(weight.zero).is_float:
        raise Decline("its weight is not in 8 bits")
    if tensor(call).dtype != ("float32" if is_scaled else "int32"):
        raise Decline(f"its result is {tensor(call).dtype}")
    values, axis = to_numpy(weight.values), output_axis(call)
    is_along_outputs = is_scaled and weight.axis % values.ndim == axis
    if weight.format.scales is Scales.CHANNEL and not is_along_outputs:
        raise Decline("the scale of its weight varies along an axis that is summed")
    zero = to_numpy(weight.zero).ravel()
    centred = np.subtract(np.moveaxis(values, axis, -1), zero, dtype="int32")
    columns = centred.reshape(-1, centred.shape[-1])
    if max(columns.max(), -columns.min(), np.ptp(columns, axis=0).max()) > 255:
        raise Decline("its weight is not in 8 bits")
    if is_scaled and np.abs(columns).sum(0, "int64").max() * 255 >= 2**31:
        raise Decline("its sums could overflow int32")
    scale = to_numpy(weight.scale).ravel().astype("float32") if is_scaled else None
    if scale is not None and scale.size > 1 and name.endswith("transpose"):
        scale = np.tile(scale, call.attrs.groups)  # its weight has one group's outputs
    return Weight(INT8.scaled_by(weight.format.scales), centred.astype("int16"), scale)


def _formats(func: relax.Function) -> Iterator[Format]:
    yield from (Format.of(t.dtype) for t in tensors(func.params) if t.dtype)
    for binding in all_bindings(func):
        operands = binding.value.args if isinstance(binding.value, relax.Call) else []
        yield from (Format.of(t.dtype) for t in tensors([binding.var, *operands]) if t.dtype)
        if op_name(binding.value) == QUANTIZE:
            yield format_of(binding.var).scaled_by(_scales(*operands[1:]))
        if op_name(binding.value) == DEQUANTIZE_BLOCKS and Blocks.of(binding.value).rounds_data:
            yield INT8.scaled_by(Scales.BLOCK)


def formats_in(mod: tvm.IRModule) -> set[Format]:
    """Those of all its tensors. One has scales only if the module rounds to it while it runs."""
    return {each for _, func in functions(mod) for each in _formats(func)}


def quantized_region(func: relax.Function) -> set[relax.Var]:
    """The results that a dequantize feeds, and those from a product on that feed a quantize."""
    bindings = list(all_bindings(func))
    if not any(op_name(b.value) in (QUANTIZE, *_DEQUANTIZING) for b in bindings):
        return set()
    bindings = [b for b in bindings if tensors([b.var])]
    dequantized = {b.var for b in bindings if op_name(b.value) in _DEQUANTIZING}
    region, leading = set(dequantized), set[relax.Var]()
    for binding in reversed(bindings):
        name, operands = op_name(binding.value), relax.analysis.free_vars(binding.value)
        if binding.var in leading or not dequantized.isdisjoint(operands):
            region.add(binding.var)
        if name == QUANTIZE or (binding.var in leading and name not in PRODUCTS):
            leading.update(operands)
    return region
