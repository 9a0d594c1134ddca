"""Attention as one kernel."""

import math

import numpy as np
from tvm import relax, te, tirx
from tvm.ir import Expr, Var

from ....compat import Constant
from ....errors import Decline
from ....ir.constants import from_numpy, to_numpy
from ....ir.extents import Extent, equals, fixed, int64, plain
from ....ir.tensor import tensor, tensors
from ....kernel import emit
from ....precision.formats import FLOAT32
from .. import microkernels
from ..loops.attention import AttentionLoops
from ..machine import Machine

_FEW_QUERIES = 32  # up to which narrow strips waste less


def _transposed_bias(
    width: int, causal: str | None, sizes: list[Extent], *bias: te.Tensor
) -> te.Tensor:
    """With the queries last, in whole strips, and the causal mask added."""
    queries, keys = sizes
    shape = [*[1] * 4, *(map(plain, bias[0].shape) if bias else [])][-4:]
    by_query = bool(causal) or not equals(shape[2], 1)

    def element(b: Expr, head: Expr, key: Expr, query: Expr) -> Expr:
        index = [b, head, tirx.min(query, queries - 1), key]
        index = [int64(0) if equals(n, 1) else i for i, n in zip(index, shape, strict=True)]
        value = (bias[0](*index[4 - bias[0].ndim :]) if bias else tirx.const(0)).astype("float32")
        lead = tirx.abs(queries - keys) if causal == "BottomRight" else 0
        return (
            tirx.Select(key <= query + lead, value, tirx.const(-math.inf, "float32"))
            if causal
            else value
        )

    return te.compute(
        [*shape[:2], keys, (queries + width - 1) // width * width if by_query else 1],
        element,
        "bias",
    )


def _by_key(
    bb: relax.BlockBuilder, width: int, causal: str | None, sizes: list[Extent], *bias: relax.Expr
) -> relax.Expr:
    """A constant with a number for each score, such as that of a window, is transposed now."""
    given = bias[0] if bias and not causal and all(isinstance(n, int) for n in sizes) else None
    if not isinstance(given, Constant) or list(tensor(given).shape[-2:]) != sizes:
        return bb.emit_te(_transposed_bias, width, causal, list(map(int64, sizes)), *bias)
    turned = np.array(to_numpy(given), "float32", ndmin=4).swapaxes(2, 3)
    return from_numpy(np.pad(turned, [(0, 0)] * 3 + [(0, -sizes[0] % width)], "edge"))


def lower_attention(machine: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    operands, attrs = tensors(call.args), call.attrs
    (_, queries, heads, features), (_, keys, shared, values) = operands[0].shape, operands[2].shape
    kernel = microkernels.choose(machine, FLOAT32, FLOAT32, FLOAT32)
    if (
        kernel is None
        or {operand.dtype for operand in operands[:4]} != {"float32"}
        or attrs.window_size is not None
    ):
        raise Decline("it is no plain attention in float32")
    if not all(isinstance(extent, int) and extent for extent in (heads, shared, features, values)):
        raise Decline("its heads are not fixed")
    scale = fixed(features) ** -0.5 if attrs.scale is None else attrs.scale.value
    wide, narrow = (kernel.tile(machine, values, n) for n in (queries, kernel.lanes))
    args, causal = list(call.args[:3]), attrs.causal_mask and str(attrs.causal_mask)
    if causal or len(call.args) > 3:
        width = math.lcm(wide.columns, narrow.columns)
        args.append(_by_key(bb, width, causal, [queries, keys], *call.args[3:4]))
        args += [_by_key(bb, width, None, [queries, keys], kept) for kept in call.args[4:]]

    def body(inputs: list[Var], outputs: list[Var]) -> tirx.Stmt:
        def loops(tile: microkernels.Tile) -> tirx.Stmt:
            return AttentionLoops(inputs, outputs[0], scale, kernel, tile, machine).statement()

        if isinstance(queries, int):
            return loops(wide)
        return tirx.IfThenElse(inputs[0].shape[1] > _FEW_QUERIES, loops(wide), loops(narrow))

    def attention(*inputs: te.Tensor) -> te.Tensor:
        return emit.extern("attention", inputs, [([*inputs[0].shape[:3], values], "float32")], body)

    return bb.call_te(attention, *args)
