"""ONNX's Attention."""

import math

from onnx import TensorProto
from tvm.relax import Expr, op

from ...parts import moving
from ...parts.attention import all_of, appended, attend, by_head, joined, padded, within
from ...parts.values import arange, cast, computing_type, dtype_of, emit, like, scalar, shape_of
from ..node import Node, UseDefinition, converts


@converts("Attention")
def attention(
    node: Node,
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    lengths: Expr | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = TensorProto.FLOAT,
    qk_matmul_output_mode: int = 0,
) -> tuple[Expr, ...]:
    """`softmax_precision` is the least precision. A query that sees no key gives zeros."""
    graph, q = node.graph, by_head(node.graph, query, q_num_heads)
    present = [
        appended(graph, past, by_head(graph, new, kv_num_heads))
        for past, new in ((past_key, key), (past_value, value))
    ]
    (k, v), (batch, _, queries, _), keys = present, shape_of(q), shape_of(present[0])[2]
    if not all(isinstance(shape_of(x)[1], int) for x in (q, k, v)):
        raise UseDefinition
    slots, conditions, biases = arange(graph, keys), [], []
    first = scalar(graph, 0 if past_key is None else shape_of(past_key)[2])
    if lengths is not None:  # of a cache that the model fills itself
        ends = moving.reshape(graph, lengths, [batch, 1, 1, 1])
        first, conditions = ends - scalar(graph, queries), [op.less(slots, ends)]
        v = emit(graph, op.where(op.less(op.expand_dims(slots, 1), ends), v, like(v, 0)))
    positions = first + op.expand_dims(arange(graph, queries), 1)
    conditions += within(positions, slots, left_window_size, 0 if is_causal else right_window_size)
    if mask is not None and dtype_of(mask) == "bool":
        conditions.append(padded(graph, mask, keys, False))
    elif mask is not None:
        biases.append(padded(graph, cast(graph, mask, computing_type(q)), keys, -math.inf))
    q = cast(graph, q, "float64") if softmax_precision == TensorProto.DOUBLE else q
    kept = all_of(graph, conditions)
    y, *steps = attend(graph, q, k, v, scale, softcap=softcap, biases=biases, kept=kept)
    if mask is not None or lengths is not None or left_window_size >= 0:
        seen = all_of(graph, [*conditions, *(op.not_equal(b, like(b, -math.inf)) for b in biases)])
        sees_any = cast(graph, op.sum(cast(graph, seen, "int32"), -1, True), "bool")
        y, steps[3] = (emit(graph, op.where(sees_any, x, like(x, 0))) for x in (y, steps[3]))
    y = joined(graph, y) if query.ty.ndim == 3 else y
    y, shown = (cast(graph, x, dtype_of(query)) for x in (y, steps[qk_matmul_output_mode]))
    return y, *present, shown
