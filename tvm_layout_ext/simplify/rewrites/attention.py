"""`softmax(q @ k * scale + bias) @ v` becomes one operator, which reads its heads in place."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax import op

from ...compat import Constant
from ...errors import Decline
from ...ir.constants import to_numpy
from ...ir.extents import Extent, equals, is_spelt_alike, reshape, shape_expr
from ...ir.requirements import requirements
from ...ir.tensor import op_name, permutation, tensor
from ...plugin.attention import masked_attention
from ...precision import ranges
from ..builder import Builder
from ..patterns import Op, replaces, require
from .repeats import first_alike, without_repeats

# More than any model applies. The search for the product ends here, however long a chain is.
_MOST_MASKS = _MOST_FACTORS = 6
# A fill below this stands for minus infinity.
_LOWEST_FILLS = -1e30
# The factors of heads lie between this and its inverse.
_MODERATE = 1e4


class _Mask(NamedTuple):
    """`value` is added to the scores, or else takes their place where `condition` is `fills_if`."""

    value: relax.Expr
    condition: relax.Expr | None = None
    fills_if: bool = False
    shape: Sequence[Extent] | None = None  # that of the scores meanwhile, if they are reshaped


def _either_way(call: relax.Call) -> list[list[relax.Expr]]:
    return [list(call.args), list(call.args)[::-1]]


def _factor(graph: Builder, x: relax.Expr) -> tuple[relax.Expr, float] | None:
    call = graph.source(x)
    if (name := op_name(call)) in ("relax.multiply", "relax.divide"):
        is_product = name == "relax.multiply"
        for operand, factor in _either_way(call)[: 1 + is_product]:
            number = graph.number(factor)
            if number and math.isfinite(number) and operand.ty == x.ty:
                return operand, number if is_product else 1 / number
    return None


def _unscaled(graph: Builder, x: relax.Expr) -> tuple[relax.Expr, float]:
    scale = 1.0
    for _ in range(_MOST_FACTORS):
        if (found := _factor(graph, x)) is None:
            break
        x, scale = found[0], scale * found[1]
    return x, scale


def _head_factor(graph: Builder, x: relax.Expr) -> tuple[relax.Expr, relax.Expr | None]:
    """Cosine attention learns a scale for each head, which its queries can take as well."""
    call = graph.source(x)
    for operand, factor in _either_way(call) if op_name(call) == "relax.multiply" else ():
        if isinstance(factor, Constant) and operand.ty == x.ty and graph.number(factor) is None:
            sizes = np.abs(to_numpy(factor))
            if sizes.shape[-2:] == (1, 1) and np.all((sizes > 1 / _MODERATE) & (sizes < _MODERATE)):
                return operand, factor
    return x, None


def _regrouped(
    graph: Builder, mask: relax.Expr, old: Sequence[Extent], new: Sequence[Extent]
) -> relax.Expr:
    """What broadcasts to the shape `old`, for a reshape to `new`. Their common end stays small."""
    mask = graph.emit(mask)
    require(tensor(mask).has_shape, "the shape of a mask is unknown")
    common = sum(1 for _ in itertools.takewhile(bool, map(is_spelt_alike, old[::-1], new[::-1])))
    shape, cut = [*[1] * len(old), *tensor(mask).shape][-len(old) :], len(old) - common
    if all(equals(extent, 1) for extent in shape[:cut]):
        return reshape(mask, shape[cut:])
    spread = op.broadcast_to(mask, shape_expr([*old[:cut], *shape[cut:]]))
    return reshape(graph.emit(spread), [*new[: len(new) - common], *shape[cut:]])


def _masks_between_reshapes(graph: Builder, call: relax.Call) -> Iterator[tuple[relax.Expr, _Mask]]:
    """Models split the batch for a mask that differs by window, or is the same for all heads."""
    middle = call.args[0]
    if tensor(middle).has_shape and op_name(graph.source(middle)) != "relax.reshape":
        for inner, mask in _last_masks(graph, middle):
            if op_name(split := graph.source(inner)) == "relax.reshape" and inner.ty == middle.ty:
                yield split.args[0], mask._replace(shape=tensor(middle).shape)


def _last_masks(graph: Builder, scores: relax.Expr) -> Iterator[tuple[relax.Expr, _Mask]]:
    """Each way to read the scores as earlier ones under a mask."""
    call = graph.source(scores)
    if op_name(call) == "relax.add":
        for inner, bias in _either_way(call):
            yield inner, _Mask(bias)
    elif op_name(call) == "relax.where":
        condition, *cases = call.args
        for fills_if, (inner, fill) in (False, cases), (True, cases[::-1]):
            if (graph.number(fill) or 0) < _LOWEST_FILLS:
                yield inner, _Mask(fill, condition, fills_if)
    elif op_name(call) == "relax.reshape":
        yield from _masks_between_reshapes(graph, call)


def _unmasked(graph: Builder, scores: relax.Expr) -> tuple[relax.Expr, list[_Mask]]:
    """The scaled product, and the masks in the order in which they are applied."""
    ways = {scores: list[_Mask]()}
    for _ in range(_MOST_MASKS + 1):
        for inner, masks in ways.items():
            product, _ = _unscaled(graph, _head_factor(graph, inner)[0])
            if op_name(graph.source(product)) == "relax.matmul":
                return inner, masks
        ways = {
            inner: [mask, *masks]
            for outer, masks in ways.items()
            for inner, mask in _last_masks(graph, outer)
            if inner.ty == scores.ty
        }
    raise Decline("its scores are no scaled and masked product")


def _combined(graph: Builder, masks: list[_Mask], scores: Sequence[Extent]) -> list[relax.Expr]:
    """The bias, and which scores are kept: `where(kept, scores, 0) + bias` has the same effect."""
    bias, kept = None, []
    for value, condition, fills_if, shape in masks:
        if shape is not None:
            value = _regrouped(graph, value, shape, scores)
            condition = None if condition is None else _regrouped(graph, condition, shape, scores)
        if condition is None:
            bias = value if bias is None else bias + value
        else:
            cases = [relax.const(0, "float32") if bias is None else bias, value]
            bias = op.where(condition, *(cases[::-1] if fills_if else cases))
            kept.append(op.logical_not(condition) if fills_if else condition)
    return (
        [] if bias is None else [bias, *([functools.reduce(op.logical_and, kept)] if kept else [])]
    )


def _one_batch(shape: Sequence[Extent]) -> list[Extent]:
    return [math.prod(shape[:-3]), *shape[-3:]]


def _for_each_key(graph: Builder, mask: relax.Expr, scores: Sequence[Extent]) -> relax.Expr:
    """As `[batch, head, query, key]`, of which all but the last may be 1."""
    rank, keys = min(len(scores), 4), scores[-1]
    if len(scores) > 4:
        mask = _regrouped(graph, mask, scores, _one_batch(scores))
    mask = graph.emit(mask)
    require(tensor(mask).has_shape, "the shape of a mask is unknown")
    *outer, queries, last = [*[1] * rank, *tensor(mask).shape][-rank:]
    shape = [*outer, *[1] * (4 - rank), queries]
    mask = mask if mask.ty.ndim == 4 else reshape(mask, [*shape, last])
    return mask if is_spelt_alike(last, keys) else op.broadcast_to(mask, shape_expr([*shape, keys]))


def _permuted(graph: Builder, x: relax.Expr, order: list[int]) -> relax.Expr:
    while op_name(call := graph.source(x)) == "relax.permute_dims":
        x, order = call.args[0], [permutation(call)[axis] for axis in order]
    return x if order == sorted(order) else op.permute_dims(x, order)


def _by_position(graph: Builder, x: relax.Expr, is_transposed: bool = False) -> relax.Expr:
    """As `[batch, position, head, feature]`."""
    last = [x.ty.ndim - 1, x.ty.ndim - 2] if is_transposed else [x.ty.ndim - 2, x.ty.ndim - 1]
    if x.ty.ndim == 3:
        return op.expand_dims(_permuted(graph, x, [0, *last]), 2)
    *batch, head = range(x.ty.ndim - 2)
    x = graph.emit(_permuted(graph, x, [*batch, last[0], head, last[1]]))
    return x if x.ty.ndim == 4 else reshape(x, _one_batch(tensor(x).shape))


_WEIGHTS = Op("nn.softmax", "scores", named="weights")
# PyTorch's exporters zero the weights of a query that sees no key.
_SAFE_WEIGHTS = Op("where", Op("isnan", _WEIGHTS), 0.0, _WEIGHTS)


@replaces(Op("matmul", _WEIGHTS, "v"), Op("matmul", _SAFE_WEIGHTS, "v"))
def attention(
    graph: Builder,
    call: relax.Call,
    scores: relax.Expr,
    weights: relax.Expr,
    v: relax.Expr,
    is_for_plain_tvm: bool = False,
) -> relax.Expr:
    """If the softmax is over the keys, and no factor alone takes the scores out of float32's range.

    A `where` stays a selection, so a key that it masks may hold anything.
    """
    rank, is_safe = call.ty.ndim, not call.args[0].same_as(weights)
    require(rank >= 3, "it has no batch")
    require(graph.source(weights).attrs.axis in (-1, rank - 1), "its softmax is over another axis")
    require(
        graph.uses[weights] <= 1 + is_safe and graph.uses[scores] <= 1,
        "its scores have other readers",
    )
    unmasked, masks = _unmasked(graph, scores)
    unmasked, by_head = _head_factor(graph, unmasked)
    product, scale = _unscaled(graph, unmasked)
    (q, q_scale), (k, k_scale) = (_unscaled(graph, x) for x in graph.source(product).args)
    operands = [tensor(x) for x in (q, k, v, call, weights)]
    require(
        all(
            t.rank == rank and t.has_shape and t.dtype == "float32" and not t.is_empty
            for t in operands
        ),
        "its operands are empty, of other ranks, or not float32",
    )
    require(
        all(all(map(is_spelt_alike, t.shape[:-2], operands[0].shape)) for t in operands),
        "its operands broadcast",
    )
    require(
        not requirements(call) and not requirements(graph.source(product)),
        "its extents may disagree",
    )
    fixed = [*operands[0].shape[1:-2][-1:], operands[0].shape[-1], operands[2].shape[-1]]
    require(all(isinstance(extent, int) for extent in fixed), "its heads are not fixed")
    scale *= q_scale * k_scale
    is_lost = ranges.overflows(abs(scale), "float32") or ranges.vanishes(scale, "float32")
    require(not is_lost, "its factors together leave the range of float32")

    keys = operands[4].shape[-1]
    if is_for_plain_tvm:
        require(all(mask.condition is None for mask in masks), "TVM has no mask that selects")
        require(isinstance(keys, int | tvm.ir.Var), "TVM cannot lower it for a derived length")
    shape = operands[4].shape
    masking = [_for_each_key(graph, mask, shape) for mask in _combined(graph, masks, shape)]
    masking = [first_alike(graph, mask) for mask in masking]
    once = None if is_for_plain_tvm else without_repeats(graph, k, v)
    k, v = once or (k, v)
    q = q if by_head is None else graph.emit(q * by_head)
    heads = _by_position(graph, q), _by_position(graph, k, not once), _by_position(graph, v)
    heads = tuple(map(graph.emit, heads))
    fused = masked_attention if len(masking) == 2 else op.nn.attention
    y = graph.emit(fused(*heads, *masking, scale=tirx.FloatImm("float32", scale)))
    if is_safe:  # weights of zero give zero, unless a value is not finite
        zeros = _by_position(graph, graph.emit(op.mean(v - v, -2, keepdims=True)))
        zeros = op.repeat(zeros, fixed[0] // tensor(v).shape[1], 2) if once else zeros
        y = op.where(op.isnan(y), zeros, y)
    if rank == 3:
        return op.squeeze(y, 2)
    if rank > 4:
        y = reshape(y := graph.emit(y), [*operands[0].shape[:-3], *tensor(y).shape[1:]])
    return op.permute_dims(y, [*range(rank - 3), rank - 2, rank - 3, rank - 1])


@replaces(Op("reshape", Op("permute_dims", Op("reshape", "x", named="merged"), named="turned")))
def transpose_between_reshapes(
    graph: Builder, call: relax.Call, x: relax.Expr, merged: relax.Expr, turned: relax.Expr
) -> relax.Expr:
    """If the last two axes stay whole. PyTorch's exporter transposes the keys as one batch."""
    old, middle, new = (tensor(each) for each in (x, merged, call))
    require(
        permutation(graph.source(turned)) == [0, 2, 1] and old.rank == new.rank > 2,
        "it is no transposition",
    )
    require(old.has_shape and middle.has_shape and new.has_shape, "its shapes are unknown")
    order = [*range(old.rank - 2), old.rank - 1, old.rank - 2]
    require(
        all(
            map(
                is_spelt_alike,
                [*old.shape[-2:], *(old.shape[a] for a in order)],
                [*middle.shape[1:], *new.shape],
            )
        ),
        "it regroups the matrices",
    )
    return op.permute_dims(x, order)


_for_plain_tvm = functools.partial(attention.replace, is_for_plain_tvm=True)
_plain_attention = dataclasses.replace(
    attention, replace=functools.update_wrapper(_for_plain_tvm, attention.replace)
)
REWRITES = [transpose_between_reshapes, attention]
PLAIN_REWRITES = [transpose_between_reshapes, _plain_attention]
