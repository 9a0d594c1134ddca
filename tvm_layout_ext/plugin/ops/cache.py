"""A cache of keys or values, `[batch, head, slot, feature]`, with a step's new ones written in."""

import tvm
from tvm import relax, te, tirx
from tvm.ir import Expr

from ...ir.extents import Extent, shape_expr

NAME = "relax.layout_ext.write_cache"


def call(past: relax.Expr, new: relax.Expr, starts: relax.Expr, slots: Extent) -> relax.Call:
    """`slots` slots: those of `past` up to each row's start, then `new`, then zeros.

    `starts` is `[batch, 1]`, in int64. What `past` holds from there on is never read.
    """
    return relax.Call(tvm.ir.Op.get(NAME), [past, new, starts, shape_expr([slots])])


def infer_type(call: relax.Call, _: relax.BlockBuilder) -> relax.Type:
    new, (slots,) = call.args[1].ty, call.args[3].ty.values
    batch, heads, _, features = new.shape.values
    return relax.TensorType([batch, heads, slots, features], new.dtype, new.vdevice)


def lower(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def write_cache(past: te.Tensor, new: te.Tensor, starts: te.Tensor, slots: Expr) -> te.Tensor:
        def element(b: Expr, head: Expr, slot: Expr, feature: Expr) -> Expr:
            later, zero = slot - starts[b, 0], tirx.const(0, new.dtype)
            is_new = tirx.all(later >= 0, later < new.shape[2])
            rest = tirx.if_then_else(is_new, new[b, head, later, feature], zero)
            is_past = tirx.all(later < 0, slot < past.shape[2])
            return tirx.if_then_else(is_past, past[b, head, slot, feature], rest)

        return te.compute([*new.shape[:2], slots, new.shape[3]], element, "cache")

    return bb.call_te(write_cache, *call.args[:3], *call.args[3].ty.values)
