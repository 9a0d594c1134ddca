"""ONNX Runtime's GroupQueryAttention, in which each row of the batch has its own length."""

from typing import NamedTuple

import tvm_ffi
from tvm.relax import Expr, op

from ....errors import Decline
from ....ir import extents as ex
from ....ir.extents import Extent
from ....simplify.builder import Builder
from ...parts import cache, moving
from ...parts.attention import all_of, attend, by_position, joined, rotated, rows, swapped, within
from ...parts.values import (
    arange,
    cast,
    constant,
    dtype_of,
    emit,
    extents,
    like,
    scalar,
    shape_of,
)
from ..node import MICROSOFT, Node, converts

_WRONG_LENGTHS = (
    "GroupQueryAttention: seqlens_k does not fit the past, the new tokens and the total length. "
    "Give an attention mask that covers the past and the new tokens."
)


class _Sizes(NamedTuple):
    batch: Extent
    queries: Extent
    new: Extent  # keys; a layer that reads another's cache has none
    held: Extent  # the slots of the past
    total: Extent


class _Step(NamedTuple):
    """Where a step's tokens lie. The layers of a model share it."""

    positions: Expr  # of the queries, as `[batch, query]`
    starts: Expr  # the slot of the first new key, as `[batch, 1]`
    slots: Extent
    kept: Expr | None


def _step(graph: Builder, sizes: _Sizes, last: Expr, is_causal: bool, window: int) -> _Step:
    zero, slots = constant(0, "int64"), ex.greatest(sizes.held, sizes.total)
    queries, new, held, total = (scalar(graph, extent) for extent in sizes[1:])
    ends = moving.reshape(graph, cast(graph, last, "int64"), [sizes.batch, 1]) + like(zero, 1)
    ends = emit(graph, ends)
    # Only a first prompt may be padded, on its right.
    first = emit(graph, op.where(op.equal(queries, total), zero, ends - queries))
    starts = emit(graph, first + queries - new)
    limits = [(zero, first), (starts, held), (like(zero, 1), ends), (ends, scalar(graph, slots))]
    graph.assert_that(all_of(graph, [op.less_equal(*pair) for pair in limits]), _WRONG_LENGTHS)
    positions, keys = emit(graph, first + arange(graph, sizes.queries)), arange(graph, slots)
    seen = within(op.expand_dims(positions, [1, 3]), keys, window - 1, 0 if is_causal else -1)
    kept = all_of(graph, [op.less(keys, op.expand_dims(ends, [1, 3])), *seen])
    return _Step(positions, starts, slots, kept)


def _heads(graph: Builder, inputs: list[Expr | None], heads: int, shared: int) -> list[Expr]:
    """As `[batch, position, head, feature]`. Without keys, the queries' input holds all three."""
    counts = [heads, shared, shared]
    if inputs[1] is None:
        return moving.split(graph, by_position(graph, inputs[0], sum(counts)), 2, counts)
    return [by_position(graph, x, count) for x, count in zip(inputs, counts, strict=True)]


@converts("GroupQueryAttention", MICROSOFT)
def group_query_attention(
    node: Node,
    query: Expr,
    key: Expr | None,
    value: Expr | None,
    past_key: Expr | None,
    past_value: Expr | None,
    last: Expr,
    total_length: Expr,
    cos: Expr | None = None,
    sin: Expr | None = None,
    position_ids: Expr | None = None,
    bias: Expr | None = None,
    sinks: Expr | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> tuple[Expr, ...]:
    graph = node.graph
    q, k, v = _heads(graph, [query, key, value], num_heads, kv_num_heads)
    (total,), held = extents(graph, total_length), 0 if past_key is None else shape_of(past_key)[2]
    sizes = _Sizes(shape_of(q)[0], shape_of(q)[1], shape_of(k)[1], held, total)
    form = last, bool(causal), local_window_size
    step = graph.once(
        (_step, tvm_ffi.structural_hash(ex.shape_expr(sizes)), *form),
        lambda: _step(graph, sizes, *form),
    )
    if do_rotary:
        if cos is None or sin is None:
            raise Decline("with do_rotary=1, it needs its tables of cosines and sines")
        at = step.positions if position_ids is None else position_ids
        cos, sin = (emit(graph, op.expand_dims(rows(graph, t, at), 2)) for t in (cos, sin))
        q, k = (rotated(graph, x, cos, sin, bool(rotary_interleaved)) for x in (q, k))
    keys, values = (
        cache.written(graph, past, swapped(graph, new), step.starts, step.slots)
        for past, new in ((past_key, k), (past_value, v))
    )
    attended = attend(
        graph,
        swapped(graph, q),
        keys,
        values,
        scale or None,
        softcap=softcap,
        biases=[] if bias is None else [op.take(bias, arange(graph, step.slots), 3, mode="clip")],
        kept=step.kept,
        sinks=like(q, 0) if sinks is None and smooth_softmax == 1 else sinks,
    )
    return cast(graph, joined(graph, attended.output), dtype_of(query)), keys, values
