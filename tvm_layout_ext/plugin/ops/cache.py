"""A cache of keys or values, `[batch, head, slot, feature]`, with a step's new ones written in."""

import tvm
from tvm import relax, te, tirx
from tvm.ir import Expr

from ...kernel.stages import UNFUSED

NAME = "relax.layout_ext.write_cache"
WRITES_CACHE = "tvm_layout_ext.writes_cache"  # the attribute of its kernel


def call(
    past: relax.Expr, new: relax.Expr, starts: relax.Expr, slots: relax.Expr, used: relax.Expr
) -> relax.Call:
    """As many slots as `slots` has elements: `past` up to each row's start, then `new`.

    `starts` is `[batch, 1]`, in int64. The later slots are finite up to the number `used`, and
    beyond that they may hold anything.
    """
    return relax.Call(tvm.ir.Op.get(NAME), [past, new, starts, slots, used])


def infer_type(call: relax.Call, _: relax.BlockBuilder) -> relax.Type:
    new, (slots,) = call.args[1].ty, call.args[3].ty.shape.values
    batch, heads, _, features = new.shape.values
    return relax.TensorType([batch, heads, slots, features], new.dtype, new.vdevice)


def write_cache(
    past: te.Tensor, new: te.Tensor, starts: te.Tensor, slots: te.Tensor, _: te.Tensor
) -> te.Tensor:
    fits = [tirx.EQ(past.shape[axis], new.shape[axis]) for axis in (0, 1, 3)]

    def element(b: Expr, head: Expr, slot: Expr, feature: Expr) -> Expr:
        later, zero = slot - starts[b, 0], tirx.const(0, new.dtype)
        is_new = tirx.all(later >= 0, later < new.shape[2])
        rest = tirx.if_then_else(is_new, new[b, head, later, feature], zero)
        is_past = tirx.all(later < 0, slot < past.shape[2], *fits)
        return tirx.if_then_else(is_past, past[b, head, slot, feature], rest)

    return te.compute([*new.shape[:2], *slots.shape, new.shape[3]], element, "cache")


def lower(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    return bb.call_te(write_cache, *call.args, primfunc_attrs={**UNFUSED, WRITES_CACHE: True})
