"""Quantize and dequantize. TVM writes their scales into the kernel, so no two layers share one."""

import numpy as np
from tvm import relax, te, tirx
from tvm.ir import Expr

from ....compat import Constant
from ....errors import Decline
from ....ir.constants import to_numpy
from ....ir.tensor import tensor
from ....precision.formats import FLOAT32
from ....precision.quantized import format_of, is_single
from ..machine import Machine


def _parameters(call: relax.Call) -> list[relax.Expr | float]:
    """A scale of 1 and a zero point of 0 stay numbers, since they save an instruction."""
    if not all(map(is_single, call.args[1:])) or format_of(call.args[1]) != FLOAT32:
        raise Decline("it has no single scale in float32")
    return [
        neutral if isinstance(x, Constant) and to_numpy(x).item() == neutral else x
        for x, neutral in zip(call.args[1:], (1, 0), strict=True)
    ]


def _number(x: te.Tensor | float, dtype: str = "float32") -> Expr:
    return x(*[0] * x.ndim).astype(dtype) if isinstance(x, te.Tensor) else tirx.const(x, dtype)


def lower_quantize(_: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    if format_of(call.args[0]) != FLOAT32 or not format_of(call).is_byte:
        raise Decline("it does not round float32 to bytes")
    dtype = tensor(call).dtype
    low, high = (_number(end) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))

    def quantize(x: te.Tensor, scale: te.Tensor | float, zero: te.Tensor | float) -> te.Tensor:
        def element(*index: Expr) -> Expr:
            steps = te.round(x(*index) / _number(scale)) + _number(zero)
            return te.max(te.min(steps, high), low).astype(dtype)

        return te.compute(x.shape, element, "quantized")

    return bb.call_te(quantize, call.args[0], *_parameters(call))


def lower_dequantize(_: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    if format_of(call) != FLOAT32 or not format_of(call.args[0]).is_byte:
        raise Decline("it does not widen bytes to float32")

    def dequantize(x: te.Tensor, scale: te.Tensor | float, zero: te.Tensor | float) -> te.Tensor:
        def element(*index: Expr) -> Expr:
            return (x(*index).astype("float32") - _number(zero)) * _number(scale)

        return te.compute(x.shape, element, "dequantized")

    return bb.call_te(dequantize, call.args[0], *_parameters(call))
