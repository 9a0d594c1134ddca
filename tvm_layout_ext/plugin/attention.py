"""Attention whose mask selects among the scores.

TVM's attention can only add a bias, which lets a NaN or an infinity through from a masked key,
such as an unused slot of a cache.
"""

import tvm
from tvm import relax, tirx
from tvm.relax import op

from ..ir.extents import fixed
from ..ir.tensor import tensor

MASKED_ATTENTION = "relax.layout_ext.masked_attention"


def masked_attention(*operands: relax.Expr, scale: tirx.FloatImm) -> relax.Call:
    """`softmax(where(kept, q @ k * scale, 0) + bias) @ v`, of `q, k, v, bias, kept`.

    The axes are those of `nn.attention`, and the booleans `kept` broadcast as its bias does.
    """
    attrs = op.nn.attention(*operands[:3], scale=scale).attrs
    return relax.Call(tvm.ir.Op.get(MASKED_ATTENTION), list(operands), attrs)


def _infer_type(call: relax.Call, _: relax.BlockBuilder) -> relax.Type:
    q, _, v = (arg.ty for arg in list(call.args)[:3])
    return relax.TensorType([*list(q.shape.values)[:3], v.shape.values[3]], q.dtype, q.vdevice)


def for_each_query(q: relax.Expr, x: relax.Expr) -> relax.Expr:
    """Keys or values, with each head repeated for the group of queries that shares it."""
    heads, shared = (tensor(each).shape[2] for each in (q, x))
    is_grouped = isinstance(heads, int) and isinstance(shared, int) and heads > shared > 0
    return op.repeat(x, fixed(heads) // fixed(shared), 2) if is_grouped else x


def _lower(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    *floats, kept = call.args
    q, k, v, bias = (x if x.ty.dtype == "float32" else x.astype("float32") for x in floats)
    k, v = (for_each_query(*map(bb.normalize, (q, x))) for x in (k, v))
    by_head = [0, 2, 1, 3]
    scores = op.matmul(op.permute_dims(q, by_head), op.permute_dims(k, [0, 2, 3, 1]))
    scores = scores * relax.const(call.attrs.scale.value, "float32")
    weights = op.nn.softmax(op.where(kept, scores, relax.const(0, "float32")) + bias)
    y = op.permute_dims(op.matmul(weights, op.permute_dims(v, by_head)), by_head)
    return y if call.ty.dtype == "float32" else y.astype(str(call.ty.dtype))


ATTRIBUTES = {"FPurity": True, "FInferType": _infer_type, "FLegalize": _lower}
