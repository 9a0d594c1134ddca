"""ONNX Runtime's Attention, QAttention and MultiHeadAttention, with their masks and caches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.relax import Expr, op

from ....errors import Decline
from ....ir import extents as ex
from ....ir.extents import Extent
from ....simplify.builder import Builder
from ...parts import cache, moving
from ...parts.attention import Attended, all_of, appended, attend, by_head, joined, padded
from ...parts.values import (
    arange,
    cast,
    computing_type,
    constant,
    dtype_of,
    emit,
    extents,
    like,
    scalar,
    shape_of,
)
from ..node import MICROSOFT, Node, converts, refuse_if
from .fused_products import dequantized_product


class _Options(NamedTuple):
    scale: float
    masked_score: float  # what a mask adds
    is_causal: int
    mask: Expr | None
    bias: Expr | None
    filled: Expr | None = None  # how much of the past is in use, where the present is as long
    beams: Expr | None = None  # for each beam and slot, the beam whose cache holds it


def _allowed(graph: Builder, mask: Expr, batch: Extent, positions: Expr, slots: Expr) -> Expr:
    """Which keys count, as it broadcasts against the scores."""
    if mask.ty.ndim == 4:  # a square for the longest sequence
        return op.greater(op.take(op.take(mask, positions, 2), slots, 3), like(mask, 0))
    if mask.ty.ndim > 1:
        return op.expand_dims(op.greater(mask, like(mask, 0)), [1, 2][: 4 - mask.ty.ndim])
    # Each row's end, and then either its start, or offsets that only a GPU's kernel needs.
    (count,), places = shape_of(mask), op.expand_dims(arange(graph, batch), [1, 2, 3])
    forms = [ex.equal(count, n) for n in (batch, 2 * batch, 3 * batch + 2)]
    graph.assert_that(tirx.any(*forms), "the length of an attention's mask does not fit the batch")
    mask = cast(graph, mask, "int64")
    is_inside = op.less(slots, op.take(mask, places, 0, mode="clip"))
    if ex.provably_equal(count, batch):
        return is_inside
    starts = op.take(mask, places + scalar(graph, batch), 0, mode="clip")
    starts *= scalar(graph, ex.select(forms[1], 1, 0))
    return op.logical_and(is_inside, op.greater_equal(slots, starts))


def _by_beam(graph: Builder, x: Expr, beams: Expr, filled: Expr) -> Expr:
    """Each slot of the past comes from the beam that is named for it."""
    (batch, _, slots, _), width = shape_of(x), scalar(graph, ex.greatest(shape_of(beams)[1], 1))
    own, turn = op.expand_dims(arange(graph, batch), 1), [2, 1, 0, 3]
    named = cast(graph, moving.reshape(graph, beams, [batch, slots]), "int64")
    others = op.floor_divide(own, width) * width + named
    sources = op.permute_dims(op.where(op.less(arange(graph, slots), filled), others, own))
    gathered = cache.gathered(graph, emit(graph, op.permute_dims(x, turn)), emit(graph, sources))
    return emit(graph, op.permute_dims(gathered, turn))


def _attend(
    graph: Builder, q: Expr, new: Sequence[Expr], past: Sequence[Expr | None], options: _Options
) -> tuple[Attended, list[Expr]]:
    """Also gives the present keys and values."""
    (batch, _, queries, _), count = shape_of(q), scalar(graph, shape_of(new[0])[2])
    held, pairs = 0 if past[0] is None else shape_of(past[0])[2], zip(past, new, strict=True)
    first = scalar(graph, held if options.filled is None else options.filled)
    if options.filled is None:
        k, v = present = [appended(graph, *pair) for pair in pairs]
    else:
        limits = [(like(first, 0), first), (first + count, scalar(graph, held))]
        fits = all_of(graph, [op.less_equal(*pair) for pair in limits])
        graph.assert_that(fits, "past_sequence_length leaves no room for the new tokens")
        k, v = (
            cache.written(graph, *pair, moving.full(graph, [batch, 1], first), held)
            for pair in pairs
        )
        is_used = op.expand_dims(op.less(arange(graph, held), first + count), 1)
        present = [emit(graph, op.where(is_used, *pair)) for pair in zip((k, v), past, strict=True)]
    if options.beams is not None:
        k, v = (_by_beam(graph, x, options.beams, first) for x in (k, v))
    keys, wide = shape_of(k)[2], computing_type(q)
    slots, positions = arange(graph, keys), emit(graph, first + arange(graph, queries))
    biases, conditions = [] if options.bias is None else [options.bias], []
    if options.mask is not None:
        allowed = _allowed(graph, options.mask, batch, positions, slots)
        biases.append(op.where(allowed, constant(0, wide), constant(options.masked_score, wide)))
    if options.filled is not None:
        biases = [padded(graph, bias, keys, 0) for bias in biases]
        conditions.append(op.less(slots, first + count))
    if options.is_causal:  # the last query sees all keys, even if more of them are new than queries
        is_last = op.equal(positions, first + scalar(graph, queries - 1))
        reach = op.where(is_last, scalar(graph, keys), positions)
        conditions.append(op.less_equal(slots, op.expand_dims(reach, 1)))
    kept, lowest = all_of(graph, conditions), float(np.finfo(wide).min)
    attended = attend(graph, q, k, v, options.scale or None, biases=biases, kept=kept, fill=lowest)
    return attended, present


def _unpacked(graph: Builder, packed: Expr) -> list[Expr]:
    """`[batch, position, head, part, feature]` as parts of `[batch, position, hidden]`."""
    batch, length, heads, parts, features = shape_of(packed)
    return [
        moving.reshape(graph, part, [batch, length, ex.product([heads, features])])
        for part in moving.split(graph, packed, 3, [1] * ex.fixed(parts))
    ]


@converts("MultiHeadAttention", MICROSOFT)
def multi_head_attention(
    node: Node,
    query: Expr,
    key: Expr | None = None,
    value: Expr | None = None,
    bias: Expr | None = None,
    mask: Expr | None = None,
    score_bias: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    filled: Expr | None = None,
    beams: Expr | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> tuple[Expr, ...]:
    """Keys and values that come by head are those of an earlier step, and have their bias."""
    graph, given = node.graph, [x for x in (query, key, value) if x is not None]
    parts = [part for x in given for part in (_unpacked(graph, x) if x.ty.ndim == 5 else [x])]
    if bias is not None:
        sizes = [ex.product(shape_of(x)[1::2]) if x.ty.ndim == 4 else shape_of(x)[2] for x in parts]
        pairs = zip(parts, moving.split(graph, bias, 0, sizes), strict=True)
        parts = [x if x.ty.ndim == 4 else emit(graph, x + own) for x, own in pairs]
    q, k, v = (by_head(graph, x, num_heads) for x in parts)
    sharing = (None, None) if past_key is None or filled is None else (filled, beams)
    options = _Options(scale, mask_filter_value, unidirectional, mask, score_bias, *sharing)
    attended, present = _attend(graph, q, [k, v], [past_key, past_value], options)
    scores = attended.masked
    if options.filled is not None and any(node.wanted[3:]):
        (count,) = extents(graph, options.filled)
        scores = moving.cut(graph, scores, 3, 0, count + shape_of(k)[2])
    y, scores = (cast(graph, x, dtype_of(q)) for x in (joined(graph, attended.output), scores))
    return y, *present, scores


def _self_attention(
    graph: Builder,
    project: Callable[..., Expr],
    weights: Sequence[Expr | None],
    sizes: Sequence[Extent],
    heads: int,
    past: Expr | None,
    options: _Options,
) -> tuple[Expr, ...]:
    """`project` gets a third of the columns of each weight, so that no result need be split."""
    sizes = sizes or [shape_of(weights[0])[1] // 3] * 3

    def thirds(x: Expr | None) -> Sequence[Expr | None]:
        is_shared = x is None or ex.equals(ex.product(shape_of(x)), 1)
        return [x] * 3 if is_shared else moving.split(graph, x, -1, sizes)

    parts = zip(*map(thirds, weights), strict=True)
    q, *new = (by_head(graph, emit(graph, project(*own)), heads) for own in parts)
    halves = [
        None if past is None else moving.take(graph, past, constant(i, "int64"), 0) for i in (0, 1)
    ]
    attended, present = _attend(graph, q, new, halves, options)
    y = cast(graph, joined(graph, attended.output), dtype_of(q))
    return (y, op.stack(present)) if ex.provably_equal(sizes[1], sizes[2]) else (y,)


@converts("Attention", MICROSOFT)
def projected_attention(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    past: Expr | None = None,
    score_bias: Expr | None = None,
    filled: Expr | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,  # it counts only with do_rotary
) -> tuple[Expr, ...]:
    def project(columns: Expr, offset: Expr | None) -> Expr:
        return op.matmul(x, columns) if offset is None else op.matmul(x, columns) + offset

    refuse_if(do_rotary, do_rotary=do_rotary)  # the specification does not give the angles
    is_shared = bool(past_present_share_buffer) and past is not None
    if is_shared and filled is None:
        raise Decline("with past_present_share_buffer=1, it needs past_sequence_length")
    options = _Options(
        scale, mask_filter_value, unidirectional, mask, score_bias, filled if is_shared else None
    )
    return _self_attention(
        node.graph, project, [weight, bias], qkv_hidden_sizes, num_heads, past, options
    )


@converts("QAttention", MICROSOFT)
def quantized_attention(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr,
    x_scale: Expr,
    weight_scale: Expr,
    mask: Expr | None = None,
    x_zero: Expr | None = None,
    weight_zero: Expr | None = None,
    past: Expr | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> tuple[Expr, ...]:
    def project(columns: Expr, factor: Expr, zero: Expr | None, offset: Expr) -> Expr:
        return dequantized_product(node, x, columns, x_scale, factor, x_zero, zero, offset)

    refuse_if(do_rotary, do_rotary=do_rotary)
    refuse_if(past_present_share_buffer, past_present_share_buffer=past_present_share_buffer)
    options = _Options(scale, mask_filter_value, unidirectional, mask, None)
    weights = [weight, weight_scale, weight_zero, bias]
    return _self_attention(node.graph, project, weights, (), num_heads, past, options)
