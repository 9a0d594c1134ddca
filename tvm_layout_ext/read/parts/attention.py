"""Attention and rotary embeddings, spelt as the attention rewrite expects them.

Tensors of heads are `[batch, head, position, feature]`, unless a function says otherwise.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm.relax import Expr, op

from ...errors import Decline
from ...ir import extents as ex
from ...ir.extents import Extent
from ...simplify.builder import Builder
from ...simplify.rewrites.shapes import stretched
from . import moving
from .values import cast, computing_type, constant, dtype_of, emit, like, scalar, shape_of

_SWAP = [0, 2, 1, 3]


def swapped(graph: Builder, x: Expr) -> Expr:
    """Heads and positions change places."""
    return emit(graph, op.permute_dims(x, _SWAP))


def by_position(graph: Builder, x: Expr, heads: Extent) -> Expr:
    """`[batch, position, hidden]` as `[batch, position, head, feature]`."""
    batch, length, hidden = shape_of(x)
    if isinstance(heads, int) and (heads <= 0 or (isinstance(hidden, int) and hidden % heads)):
        raise Decline(f"its {hidden} features do not divide into {heads} heads")
    return moving.reshape(graph, x, [batch, length, heads, ex.quotient([hidden], [heads])])


def by_head(graph: Builder, x: Expr, heads: int) -> Expr:
    """From `[batch, position, hidden]`, unless it has its heads already."""
    return x if x.ty.ndim == 4 else swapped(graph, by_position(graph, x, heads))


def appended(graph: Builder, past: Expr | None, new: Expr) -> Expr:
    return new if past is None else emit(graph, op.concat([past, new], 2))


def joined(graph: Builder, x: Expr) -> Expr:
    """The heads side by side, as `[batch, position, hidden]`."""
    batch, heads, length, features = shape_of(x)
    return moving.reshape(graph, swapped(graph, x), [batch, length, ex.product([heads, features])])


def rows(graph: Builder, table: Expr, positions: Expr) -> Expr:
    """The layers of a model share them."""
    return graph.once((rows, table, positions), lambda: emit(graph, op.take(table, positions, 0)))


def rotated(graph: Builder, x: Expr, cos: Expr, sin: Expr, is_interleaved: bool) -> Expr:
    """Turns pairs of the first features, one pair for each element along the tables' last axis.

    The tables broadcast against `x`. A pair is adjacent if interleaved, or else half-way apart.
    """
    (*outer, features), pairs, wide = shape_of(x), shape_of(cos)[-1], computing_type(x)
    width, axis = ex.simplify(2 * pairs), x.ty.ndim - (not is_interleaved)
    graph.assert_that(ex.int64(width) <= features, f"it rotates {width} of {features} features")
    is_whole = ex.provably_equal(width, features)
    first = cast(graph, x if is_whole else moving.between(graph, x, x.ty.ndim - 1, 0, width), wide)
    paired = moving.reshape(graph, first, [*outer, *([pairs, 2] if is_interleaved else [2, pairs])])
    cos, sin = (op.expand_dims(cast(graph, t, wide), axis - x.ty.ndim - 1) for t in (cos, sin))
    signs = constant([-1, 1] if is_interleaved else [[-1], [1]], wide)
    turned = cast(graph, paired * cos + op.flip(paired, axis) * (sin * signs), dtype_of(x))
    y = moving.reshape(graph, turned, [*outer, width])
    if is_whole:
        return y
    return emit(graph, op.concat([y, moving.between(graph, x, x.ty.ndim - 1, width, features)], -1))


def within(queries: Expr, keys: Expr, before: int, after: int) -> list[Expr]:
    """That a key's position is at most so far from the query's. A negative reach has no limit."""
    return [
        *([op.greater_equal(keys, queries - constant(before, "int64"))] if before >= 0 else []),
        *([op.less_equal(keys, queries + constant(after, "int64"))] if after >= 0 else []),
    ]


def padded(graph: Builder, mask: Expr, keys: Extent, value: float) -> Expr:
    """For a mask that may end before the keys do."""
    *outer, length = shape_of(mask := emit(graph, mask))
    if ex.provably_equal(length, keys):
        return mask
    rest = moving.full(graph, [*outer, ex.greatest(keys - length, 0)], like(mask, value))
    return moving.full(graph, [*outer, keys], op.concat([mask, rest], -1))


def all_of(graph: Builder, conditions: Sequence[Expr]) -> Expr | None:
    return emit(graph, functools.reduce(op.logical_and, conditions)) if conditions else None


class Attended(NamedTuple):
    """The result, and the steps to it as `[batch, head, query, key]`. None is below float32."""

    output: Expr
    scores: Expr
    capped: Expr
    masked: Expr
    weights: Expr


def _for_each_query(graph: Builder, x: Expr, q: Expr) -> Expr:
    """Keys or values, with each head repeated for the group of queries that shares it."""
    (batch, heads, _, _), (_, shared, keys, features) = shape_of(q), shape_of(x)
    x = cast(graph, moving.full(graph, [batch, shared, keys, features], x), dtype_of(q))
    if ex.provably_equal(heads, shared):
        return x
    if not isinstance(heads, int) or not isinstance(shared, int):
        raise Decline("the count of its heads is not known; give `shapes`")
    if heads % shared:
        raise Decline(f"its {heads} heads cannot share {shared} heads of keys and values")
    return emit(graph, op.repeat(x, heads // shared, 1))


def _fitted(graph: Builder, mask: Expr, scores: Expr) -> Expr:
    """A mask may stretch to the scores, and never the scores to a mask."""
    pairs = zip(shape_of(mask := emit(graph, mask))[::-1], shape_of(scores)[::-1], strict=False)
    shape = [1 if ex.equals(own, 1) else extent for own, extent in pairs][::-1]
    return emit(graph, stretched(graph, mask, shape))


def attend(
    graph: Builder,
    q: Expr,
    k: Expr,
    v: Expr,
    scale: float | None = None,
    *,
    softcap: float = 0.0,
    biases: Sequence[Expr] = (),
    kept: Expr | None = None,
    fill: float = -math.inf,
    sinks: Expr | None = None,
) -> Attended:
    """A key that is not `kept` scores `fill`. Each head's sink is a score that has no value."""
    wide, (batch, heads, queries, features) = computing_type(q), shape_of(q)
    q, keys = cast(graph, q, wide), shape_of(k)[2]
    k = _for_each_query(graph, moving.full(graph, [*shape_of(k)[:3], features], k), q)
    v = _for_each_query(graph, moving.full(graph, [*shape_of(v)[:2], keys, shape_of(v)[3]], v), q)
    factor = op.rsqrt(scalar(graph, features, wide)) if scale is None else like(q, scale)
    scores = capped = emit(graph, op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])) * factor)
    if softcap > 0:
        capped = emit(graph, op.tanh(scores / like(q, softcap)) * like(q, softcap))
    masked = capped
    for bias in biases:
        masked = emit(graph, masked + _fitted(graph, cast(graph, bias, wide), scores))
    if kept is not None:
        masked = emit(graph, op.where(_fitted(graph, kept, scores), masked, like(q, fill)))
    if sinks is None:
        weights = emit(graph, op.nn.softmax(masked))
    else:
        sinks = moving.reshape(graph, cast(graph, sinks, wide), [-1, 1, 1])
        both = op.concat([masked, moving.full(graph, [batch, heads, queries, 1], sinks)], 3)
        weights = moving.between(graph, emit(graph, op.nn.softmax(both)), 3, 0, keys)
    return Attended(emit(graph, op.matmul(weights, v)), scores, capped, masked, weights)
