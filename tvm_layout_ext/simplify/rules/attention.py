"""`softmax(q @ k * scale + bias) @ v` becomes one operator, which reads its heads in place."""

import math

from tvm import relax, tirx
from tvm.relax import op

from ...ir.extents import is_same, reshape, shape_expr
from ...ir.requirements import requirements
from ...ir.tensor import op_name, permutation, tensor
from ..builder import Builder
from ..rule import Op, require, rule


def _unscaled(graph: Builder, x: relax.Expr) -> tuple[relax.Expr, float]:
    call = graph.source(x)
    if op_name(call) in ("relax.multiply", "relax.divide"):
        orders = [list(call.args), list(call.args)[::-1]][: 1 + (op_name(call) == "relax.multiply")]
        for operand, factor in orders:
            number = graph.number(factor)
            if number and math.isfinite(number) and operand.ty == x.ty:
                inner, scale = _unscaled(graph, operand)
                return inner, scale * (number if op_name(call) == "relax.multiply" else 1 / number)
    return x, 1.0


def _is_unbiased(graph: Builder, x: relax.Expr) -> bool:
    return op_name(graph.source(_unscaled(graph, x)[0])) == "relax.matmul"


def _without_bias(graph: Builder, scores: relax.Expr) -> tuple[relax.Expr, list[relax.Expr]]:
    """A mask is added, or else it selects between the scores and minus infinity."""
    call = graph.source(scores)
    if op_name(call) == "relax.add":
        for inner, bias in list(call.args), list(call.args)[::-1]:
            if inner.ty == scores.ty:
                unbiased, others = _without_bias(graph, inner)
                if _is_unbiased(graph, unbiased):
                    return unbiased, [*others, bias]
    if op_name(call) == "relax.where":
        condition, *cases = call.args
        for kept, fill in cases, cases[::-1]:
            # Beside a fill this low, any usual score is rounded away.
            if (graph.number(fill) or 0) < -1e30 and kept.ty == scores.ty:
                unbiased, others = _without_bias(graph, kept)
                nothing = relax.const(0, "float32")
                bias = op.where(
                    condition, *[nothing if case.same_as(kept) else fill for case in cases]
                )
                return unbiased, [*others, bias]
    return scores, []


def _permuted(graph: Builder, x: relax.Expr, order: list[int]) -> relax.Expr:
    while op_name(call := graph.source(x)) == "relax.permute_dims":
        x, order = call.args[0], [permutation(call)[axis] for axis in order]
    return x if order == sorted(order) else op.permute_dims(x, order)


def _by_position(graph: Builder, x: relax.Expr, is_transposed: bool = False) -> relax.Expr:
    """As `[batch, position, head, feature]`."""
    last = [x.ty.ndim - 1, x.ty.ndim - 2] if is_transposed else [x.ty.ndim - 2, x.ty.ndim - 1]
    if x.ty.ndim == 4:
        return _permuted(graph, x, [0, last[0], 1, last[1]])
    return op.expand_dims(_permuted(graph, x, [0, *last]), 2)


_WEIGHTS = Op("nn.softmax", "scores", named="weights")
# PyTorch's exporters zero the weights of a query that sees no key.
_SAFE_WEIGHTS = Op("where", Op("isnan", _WEIGHTS), 0.0, _WEIGHTS)


@rule(Op("matmul", _WEIGHTS, "v"), Op("matmul", _SAFE_WEIGHTS, "v"))
def attention(
    graph: Builder, call: relax.Call, scores: relax.Expr, weights: relax.Expr, v: relax.Expr
) -> relax.Expr:
    rank, is_safe = call.ty.ndim, not call.args[0].same_as(weights)
    require(
        rank in (3, 4) and graph.source(weights).attrs.axis in (-1, rank - 1), "it has no heads"
    )
    require(
        graph.uses[weights] <= 1 + is_safe and graph.uses[scores] <= 1,
        "its scores have other readers",
    )
    unbiased, biases = _without_bias(graph, scores)
    require(_is_unbiased(graph, unbiased), "its scores are no product")
    product, scale = _unscaled(graph, unbiased)
    (q, q_scale), (k, k_scale) = (_unscaled(graph, x) for x in graph.source(product).args)
    operands = [tensor(x) for x in (q, k, v, call, weights)]
    require(
        all(
            t.rank == rank and t.has_shape and t.dtype == "float32" and not t.is_empty
            for t in operands
        ),
        "its types differ",
    )
    require(
        all(all(map(is_same, t.shape[:-2], operands[0].shape)) for t in operands),
        "its operands broadcast",
    )
    require(
        not requirements(call) and not requirements(graph.source(product)),
        "its extents may disagree",
    )
    fixed = [*operands[0].shape[1:-2], operands[0].shape[-1], operands[2].shape[-1]]
    require(all(isinstance(extent, int) for extent in fixed), "its heads are not fixed")

    bias = graph.emit(sum(biases[1:], biases[0])) if biases else None
    if bias is not None:
        *outer, queries, keys = [*[1] * rank, *tensor(bias).shape][-rank:]
        shape = [*outer, *[1] * (4 - rank), queries]
        bias = bias if bias.ty.ndim == 4 else reshape(bias, [*shape, keys])
        if not is_same(keys, operands[4].shape[-1]):
            bias = op.broadcast_to(bias, shape_expr([*shape, operands[4].shape[-1]]))
    heads = (
        _by_position(graph, q),
        _by_position(graph, k, is_transposed=True),
        _by_position(graph, v),
    )
    heads = tuple(map(graph.emit, heads))
    y = graph.emit(
        op.nn.attention(*heads, bias, tirx.FloatImm("float32", scale * q_scale * k_scale))
    )
    if is_safe:  # weights of zero give zero, unless a value is not finite
        y = op.where(op.isnan(y), op.sum(heads[2] - heads[2], 1, keepdims=True), y)
    return op.permute_dims(y, [0, 2, 1, 3]) if rank == 4 else op.squeeze(y, 2)


@rule(Op("reshape", Op("permute_dims", Op("reshape", "x", named="merged"), named="turned")))
def transpose_between_reshapes(
    graph: Builder, call: relax.Call, x: relax.Expr, merged: relax.Expr, turned: relax.Expr
) -> relax.Expr:
    """PyTorch's exporter transposes the keys as one batch of matrices."""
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
                is_same,
                [*old.shape[-2:], *(old.shape[a] for a in order)],
                [*middle.shape[1:], *new.shape],
            )
        ),
        "it regroups the matrices",
    )
    return op.permute_dims(x, order)


RULES = [transpose_between_reshapes, attention]
