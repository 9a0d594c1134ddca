"""Quantizes move to where they cost least, and their scales fold into those of the sums."""

import numpy as np
from tvm import relax
from tvm.relax import Expr, op

from ....compat import Constant
from ....errors import Decline
from ....ir.constants import from_numpy, to_numpy
from ....ir.tensor import op_name, tensor
from ....precision.quantized import DEQUANTIZE, is_single
from ....simplify.builder import Builder
from ....simplify.patterns import Op, replaces, require, with_args
from ....simplify.rewrites.quantized import drop_round_trip
from .lookup import look_up_activation


def _times(graph: Builder, x: Expr, factor: np.ndarray) -> Expr:
    """With the factor folded into constants, where `x` is a linear function of integers.

    The factor is positive: one number, or one for each element of the last axis.
    """
    number, name = from_numpy(factor.astype("float32")), op_name(call := graph.source(x))
    is_constant = graph.constants.is_constant
    if is_constant(x) and name != DEQUANTIZE:
        return x * number
    if name == DEQUANTIZE:
        (values, scale, zero), axis = call.args, call.attrs.axis
        if factor.ndim:
            is_along = axis % x.ty.ndim == x.ty.ndim - 1 and tensor(x).shape[-1] == factor.size
            require(is_along, "its scales lie along another axis")
        return op.dequantize(values, op.astype(scale, "float32") * number, zero, axis)
    require(graph.uses[x] <= 1, "it has other readers")
    if name == "relax.add" and op_name(inner := graph.source(call.args[0])) == name:
        offsets = [inner.args[1], call.args[1]]  # such as a bias and its correction
        if all(isinstance(each, Constant) for each in offsets) and graph.uses[call.args[0]] <= 1:
            return _times(graph, inner.args[0], factor) + (offsets[0] + offsets[1]) * number
    if name in ("relax.add", "relax.subtract", "relax.nn.relu"):
        return with_args(call, [_times(graph, arg, factor) for arg in call.args])
    if name == "relax.clip" and all(hasattr(limit, "value") for limit in call.args[1:]):
        require(not factor.ndim, "its limits would differ by channel")
        limits = np.array([limit.value * float(factor) for limit in call.args[1:]], "float32")
        return op.clip(_times(graph, call.args[0], factor), *limits.tolist())
    if name == "relax.multiply" and op_name(sums := graph.source(call.args[0])) == "relax.astype":
        require(tensor(sums.args[0]).dtype == "int32", "it scales no sums")
        return call.args[0] * (call.args[1] * number)
    if name == "relax.multiply" and op_name(graph.source(call.args[1])) == DEQUANTIZE:
        return call.args[0] * _times(graph, call.args[1], factor)
    raise Decline("it is not linear")


@replaces(Op("quantize", "x", "scale", "zero"))
def requantize_without_dividing(
    graph: Builder, call: relax.Call, x: Expr, scale: Expr, zero: Expr
) -> Expr:
    step = (graph.number(scale) if is_single(scale) else None) or 0
    require(step != 1 and 1e-20 < step < 1e20, "it has no plain scale")
    require(tensor(x).dtype == "float32", "it is no float32")
    one = from_numpy(np.ones(tensor(scale).fixed_shape, "float32"))
    with np.errstate(over="ignore"):  # a limit may become infinite
        return with_args(call, [_times(graph, x, np.array(1 / step)), one, zero])


@replaces(Op("quantize", Op("multiply", "x", "factor", named="scaled"), "scale", "zero"))
def requantize_without_multiplying(
    graph: Builder, call: relax.Call, x: Expr, factor: Expr, scaled: Expr, scale: Expr, zero: Expr
) -> Expr:
    """An error budget writes a scale for each channel as such a factor."""
    require(isinstance(factor, Constant) and factor.ty.ndim <= 1, "its factor is no vector")
    require(not graph.constants.is_constant(x), "it is a table")
    values, is_plain = to_numpy(factor), tensor(x).dtype == "float32" and x.ty == scaled.ty
    require(is_plain and ((values > 1e-20) & (values < 1e20)).all(), "it has no plain factor")
    require(graph.number(scale) == 1 and graph.uses[scaled] <= 1, "it is no requantization")
    with np.errstate(over="ignore"):
        return with_args(call, [_times(graph, x, values), scale, zero])


@replaces(Op("quantize", Op("concat", "parts", named="whole"), "scale", "zero"))
def quantize_before_joining(
    graph: Builder, call: relax.Call, parts: Expr, whole: Expr, scale: Expr, zero: Expr
) -> Expr:
    """Then only bytes are joined, and a part's own kernel may write them in place."""
    require(is_single(scale) and is_single(zero), "it has several scales")
    require(graph.uses[whole] <= 1, "the joined floats have other readers")
    require(isinstance(parts := graph.source(parts), relax.Tuple), "its parts are not listed")
    rounded = [graph.emit(with_args(call, [part, scale, zero])) for part in parts.fields]
    return with_args(graph.source(whole), [relax.Tuple(rounded)])


REWRITES = [
    drop_round_trip,
    quantize_before_joining,
    look_up_activation,
    requantize_without_dividing,
    requantize_without_multiplying,
]
