"""Kernels that only move elements."""

from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx, topi

from ..compat import Constant
from ..ir.constants import to_numpy
from ..ir.tensor import int64, tensor


def lower_gather_elements(
    stock: Callable[..., Any], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """A negative index counts from the end."""
    indices, axis = call.args[1], call.attrs.axis
    if isinstance(indices, Constant) and (to_numpy(indices) >= 0).all():
        return stock(bb, call)

    def gather(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
        def element(*index: Any) -> Any:
            at, picked = list(index), indices(*index).astype("int64")
            at[axis] = tirx.Select(picked < 0, picked + data.shape[axis], picked)
            return data(*at)

        return te.compute(indices.shape, element, name="gather")

    return bb.call_te(gather, *call.args)


def lower_layout_transform(
    stock: Callable[..., Any], bb: relax.BlockBuilder, call: relax.Call
) -> relax.Expr:
    """TVM's lowering fails on booleans and on empty tensors."""
    data, result = tensor(call.args[0]), tensor(call)
    if data.is_empty:
        return bb.call_te(topi.full, list(map(int64, result.shape)), result.dtype, 0)
    if data.dtype != "bool":
        return stock(bb, call)
    as_bytes = bb.normalize(bb.call_te(topi.cast, call.args[0], "uint8"))
    moved = bb.normalize(relax.op.layout_transform(bb.emit(as_bytes), call.attrs.index_map))
    return bb.call_te(topi.cast, bb.emit(stock(bb, moved)), "bool")
