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
from ...parts.values import arange, cast, constant, dtype_of, emit, extents, like, scalar, shape_of
from ..node import MICROSOFT, Node, converts, refuse_if
from .norms import normalized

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


class _Form(NamedTuple):
    last: Expr  # the position of each row's last token
    counts: Expr | None  # how many of each row's queries are no padding
    position_ids: Expr | None
    is_causal: bool
    window: int  # the most keys that a query sees, if positive
    evicts: bool  # whether the cache drops the keys that have left the window


class _Step(NamedTuple):
    """Where a step's tokens lie, for each row of the batch. The layers of a model share it."""

    angles: Expr  # each query's row in the rotary tables
    is_real: Expr | None  # for each query
    starts: Expr  # the slot of the first new key
    slots: Extent
    read: Extent  # the slots that the queries look at
    keys: Expr  # each slot's position
    kept: Expr | None
    sees_any: Expr | None  # the window of a padded query may hold no key
    staying: Expr | None  # the slots that are not evicted


def _evicted(graph: Builder, length: Expr, held: Extent, window: int) -> Expr:
    """How many tokens a cache has dropped by this length. Once full, it keeps only the window."""
    graph.assert_that(ex.int64(held) >= window, f"a cache is shorter than its window of {window}")
    block = scalar(graph, ex.greatest(held - window + 1, 1))
    excess = op.maximum(length - scalar(graph, held), like(length, 0))
    return emit(graph, op.floor_divide(excess + block - like(length, 1), block) * block)


def _step(graph: Builder, sizes: _Sizes, form: _Form) -> _Step:
    def by_row(x: Expr) -> Expr:
        return moving.reshape(graph, cast(graph, x, "int64"), [sizes.batch, 1])

    zero, one, is_real, staying = constant(0, "int64"), constant(1, "int64"), None, None
    queries, new, held, total = (scalar(graph, extent) for extent in sizes[1:])
    last, order, ids = by_row(form.last), arange(graph, sizes.queries), form.position_ids
    ends, is_prompt = emit(graph, last + one), emit(graph, op.equal(queries, total))
    if form.counts is None:  # then only a first prompt may be padded
        first = emit(graph, op.where(is_prompt, zero, ends - queries))
    else:
        first = emit(graph, ends - by_row(form.counts))
    angles = positions = emit(graph, op.maximum(first, zero) + order)
    if form.counts is not None:
        is_real = emit(graph, op.less(positions, ends))
        angles = op.where(is_real, positions if ids is None else ids, zero)
    elif ids is not None:  # a first prompt counts up from the first of all positions
        angles = op.where(is_prompt, op.take(op.flatten(ids), zero, 0) + order, ids)

    slots = ex.greatest(sizes.held, sizes.held + sizes.new if form.evicts else sizes.total)
    read = slots if form.evicts else sizes.total
    starts, keys, used = first + queries - new, op.expand_dims(arange(graph, read), 0), ends
    if form.evicts:
        before, after = (_evicted(graph, n, sizes.held, form.window) for n in (first, ends))
        starts, keys, used = starts - before, keys + before, ends - before
        staying = arange(graph, sizes.held) + (after - before)
        staying = emit(graph, op.minimum(staying, scalar(graph, slots) - one))
    starts, keys = emit(graph, starts), emit(graph, keys)
    limits = [(zero, first), (zero, last), (starts, held), (used, scalar(graph, read))]
    fits = all_of(graph, [op.less_equal(*pair) for pair in limits])
    graph.assert_that(fits, _WRONG_LENGTHS)
    # That check comes last, so a row with wrong lengths writes nothing into a bound cache.
    starts = emit(graph, op.where(fits, op.maximum(starts, zero), scalar(graph, slots)))

    own, final = (emit(graph, op.expand_dims(x, [1, 3])) for x in (positions, last))
    other = emit(graph, op.expand_dims(keys, [1, 2]))
    seen = [op.less_equal(other, op.minimum(own, final) if form.is_causal else final)]
    kept, sees_any = all_of(graph, seen + within(own, other, form.window - 1, -1)), None
    if form.window > 0:
        sees_any = all_of(graph, within(own, final, form.window - 1, -1))
    return _Step(emit(graph, angles), is_real, starts, slots, read, keys, kept, sees_any, staying)


def _heads(graph: Builder, inputs: list[Expr | None], heads: int, shared: int) -> list[Expr]:
    """As `[batch, position, head, feature]`. Without keys, the queries' input holds all three."""
    counts = [heads, shared, shared]
    if inputs[1] is None:
        return moving.split(graph, by_position(graph, inputs[0], sum(counts)), 2, counts)
    return [by_position(graph, x, count) for x, count in zip(inputs, counts, strict=True)]


def _rotated(
    graph: Builder, x: Expr, tables: list[Expr], step: _Step, is_interleaved: bool
) -> Expr:
    """The tables are cut to fit, since there may be no new keys."""
    cos, sin = (
        moving.cut(
            graph,
            emit(graph, op.expand_dims(rows(graph, table, step.angles), 2)),
            1,
            0,
            shape_of(x)[1],
        )
        for table in tables
    )
    return rotated(graph, x, cos, sin, is_interleaved)


def _cached(
    graph: Builder, step: _Step, past: Expr | None, new: Expr, scale: Expr | None, bits: int
) -> tuple[Expr, Expr]:
    """What the queries read, and the present. With a scale, the cache holds integers."""
    if step.is_real is not None:
        new = op.where(op.expand_dims(step.is_real, [2, 3]), new, like(new, 0))
    new = swapped(graph, new)
    if scale is not None:
        _, heads, _, features = shape_of(new)
        is_single = ex.equals(ex.product(shape_of(scale)), 1)
        scale = moving.reshape(graph, scale, [] if is_single else [heads, 1, features])
        new = cache.encoded(graph, op.round(cast(graph, new, "float32") / scale), bits)
    whole = cache.written(graph, past, new, step.starts, step.slots, step.read)
    present = whole if step.staying is None else cache.gathered(graph, whole, step.staying)
    if step.staying is None and not ex.is_spelt_alike(step.read, step.slots):
        whole = moving.between(graph, whole, 2, 0, step.read)
    return whole if scale is None else emit(
        graph, cache.decoded(graph, whole, bits) * scale
    ), present


def _bias_by_slot(graph: Builder, bias: Expr, step: _Step, sizes: _Sizes) -> Expr:
    """The model's bias has a column for each position."""
    columns, turn = shape_of(bias)[3], [0, 1, 3, 2]
    graph.assert_that(
        ex.int64(columns) >= sizes.total, "attention_bias is shorter than the total length"
    )
    turned = emit(graph, op.permute_dims(moving.expand(graph, bias, [sizes.batch, 1, 1, 1]), turn))
    picked = emit(graph, op.minimum(step.keys, scalar(graph, columns - 1)))
    return op.permute_dims(cache.gathered(graph, turned, picked), turn)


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
    key_scale: Expr | None = None,
    value_scale: Expr | None = None,
    query_norm: Expr | None = None,
    key_norm: Expr | None = None,
    counts: Expr | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_output: int = 0,
) -> tuple[Expr, ...]:
    graph, window = node.graph, local_window_size
    refuse_if(window == 0 or (window > 0 and not causal), local_window_size=window)
    refuse_if(sliding_window_cache and (qk_output or window < 0), sliding_window_cache=1)
    refuse_if(kv_cache_bit_width not in (0, 4, 8), kv_cache_bit_width=kv_cache_bit_width)
    if [k_quant_type == "NONE", v_quant_type == "NONE"] != [key_scale is None, value_scale is None]:
        raise Decline("its cache must have scales if it is quantized, and only then")
    if do_rotary and (cos is None or sin is None):
        raise Decline("with do_rotary=1, it needs its tables of cosines and sines")
    q, k, v = _heads(graph, [query, key, value], num_heads, kv_num_heads)
    (total,), held = extents(graph, total_length), 0 if past_key is None else shape_of(past_key)[2]
    if past_value is not None:
        graph.assert_that(ex.equal(shape_of(past_value)[2], held), "its two pasts differ in length")
    form = _Form(last, counts, position_ids, bool(causal), window, bool(sliding_window_cache))
    usual = graph.once(("held", form), lambda: held)  # so that the layers share their step
    held = usual if graph.assume(ex.equal(held, usual), "the layers' pasts differ") else held
    sizes = _Sizes(shape_of(q)[0], shape_of(q)[1], shape_of(k)[1], held, total)
    step = graph.once(
        (tvm_ffi.structural_hash(ex.shape_expr(sizes)), form), lambda: _step(graph, sizes, form)
    )

    q, k = (
        x
        if norm is None
        else normalized(graph, x, norm, None, own or qk_norm_epsilon, is_centred=False)
        for x, norm, own in ((q, query_norm, q_norm_epsilon), (k, key_norm, k_norm_epsilon))
    )
    if do_rotary:
        q, k = (_rotated(graph, x, [cos, sin], step, bool(rotary_interleaved)) for x in (q, k))
    keys, present_key = _cached(graph, step, past_key, k, key_scale, kv_cache_bit_width)
    values, present_value = _cached(graph, step, past_value, v, value_scale, kv_cache_bit_width)
    attended = attend(
        graph,
        swapped(graph, q),
        keys,
        values,
        scale or None,
        softcap=softcap,
        biases=[] if bias is None else [_bias_by_slot(graph, bias, step, sizes)],
        kept=step.kept,
        sinks=like(q, 0) if sinks is None and smooth_softmax == 1 else sinks,
    )
    y, weights = (
        x if step.sees_any is None else emit(graph, op.where(step.sees_any, x, like(x, 0)))
        for x in (attended.output, attended.weights)
    )
    results = cast(graph, joined(graph, y), dtype_of(q)), present_key, present_value
    if not qk_output:
        return results
    shown = op.where(step.kept, attended.masked, like(attended.masked, 0))
    shown = cast(graph, shown if qk_output == 1 else weights, dtype_of(q))
    return *results, moving.between(graph, shown, 3, 0, total)
