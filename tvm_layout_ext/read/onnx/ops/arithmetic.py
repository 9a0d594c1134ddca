"""Elementwise operators and products that TVM's importer lacks, or gets wrong for some type."""

import functools
from typing import Any, NamedTuple

import numpy as np
from tvm.relax import Expr, op

from ....errors import Decline
from ....ir.extents import product
from ....simplify.builder import Builder
from ...parts import moving
from ...parts.values import (
    Given,
    cast,
    constant,
    dtype_of,
    elements,
    emit,
    is_known,
    is_numeric,
    like,
    scalar,
    shape_of,
)
from ..node import MICROSOFT, Node, converts, element_type


@converts("Identity")
def identity(_: Node, x: Any) -> Any:
    return x


@converts("Dropout")
def dropout(
    node: Node,
    x: Expr,
    ratio: Given = 0.5,
    training: Expr | None = None,
    *,
    seed: int = 0,
    is_test: int = 1,
) -> tuple[Expr, Expr]:
    is_off = training is None or elements(node.graph, training) == [False]
    if not is_off and elements(node.graph, ratio) != [0]:
        raise Decline("it may be in training mode; export the model for inference")
    return x, moving.full(
        node.graph, shape_of(x), constant(True, "bool" if node.opset >= 10 else dtype_of(x))
    )


@converts("Cast")
def cast_to(node: Node, x: Expr, *, to: int, saturate: int = 1) -> Expr:
    return cast(node.graph, x, element_type(to))  # `saturate` is for 8-bit floats only


@converts("CastLike")
def cast_like(node: Node, x: Expr, other: Expr, *, saturate: int = 1) -> Expr:
    return cast(node.graph, x, dtype_of(other))


@converts("Div")
def divide(_: Node, a: Expr, b: Expr) -> Expr:
    return op.divide(a, b)


@converts("Equal")
def equal(_: Node, a: Expr, b: Expr) -> Expr:
    return op.logical_not(op.logical_xor(a, b)) if dtype_of(a) == "bool" else op.equal(a, b)


@converts("Where")
def where(_: Node, condition: Expr, a: Expr, b: Expr) -> Expr:
    return op.where(condition, a, b)


@converts("Mod")
def modulo(_: Node, a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    if fmod or "int" in dtype_of(a):
        return (op.mod if fmod else op.floor_mod)(a, b)
    rest, zero = op.mod(a, b), like(a, 0)
    is_opposed = op.logical_and(
        op.not_equal(rest, zero), op.logical_xor(op.less(rest, zero), op.less(b, zero))
    )
    return op.where(is_opposed, rest + b, rest)


@converts("BitShift")
def shift(_: Node, a: Expr, b: Expr, *, direction: str) -> Expr:
    """LLVM leaves a shift by all the bits, or more, undefined."""
    last = like(a, np.iinfo(dtype_of(a)).bits - 1)
    count = op.minimum(op.maximum(b, like(b, 0)), last)
    if direction == "LEFT":
        return op.where(op.equal(count, b), op.left_shift(a, count), like(a, 0))
    return op.where(
        op.equal(count, b),
        op.right_shift(a, count),
        op.right_shift(op.right_shift(a, last), like(a, 1)),
    )


@converts("Pow")
def power(node: Node, x: Expr, exponent: Expr) -> Expr:
    graph, dtype = node.graph, dtype_of(x)
    if "float" in dtype:
        return op.power(x, cast(graph, exponent, dtype))
    known: list[Any] = elements(graph, exponent) if not exponent.ty.ndim else [None]
    if is_numeric(known) and known[0] in range(1, 9):
        return functools.reduce(op.multiply, [x] * int(known[0]))
    return op.astype(op.power(cast(graph, x, "float64"), cast(graph, exponent, "float64")), dtype)


@converts("Max Min Sum Mean")
def variadic(node: Node, *operands: Expr) -> Expr:
    combine = {"Max": op.maximum, "Min": op.minimum}.get(node.operator, op.add)
    result = functools.reduce(lambda a, b: emit(node.graph, combine(a, b)), operands)
    return result / like(result, len(operands)) if node.operator == "Mean" else result


@converts("Clip")
def clip(node: Node, x: Expr, min: Given = None, max: Given = None) -> Expr:
    bounds = [
        limit if given is None else elements(node.graph, given)[0]
        for given, limit in ((min, -np.inf), (max, np.inf))
    ]
    is_plain = "float" in dtype_of(x) and is_numeric(bounds) and bounds[0] <= bounds[1]
    # Of extents, only a maximum or a minimum is evaluated.
    if is_plain and not is_known(node.graph.constants.elements(x) or [None]):
        return op.clip(x, *map(float, bounds))
    dtype = dtype_of(x)
    for given, function in (min, op.maximum), (max, op.minimum):
        x = x if given is None else function(x, scalar(node.graph, given, dtype))
    return x


@converts("IsInf")
def is_infinite(_: Node, x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    sides = [np.inf if detect_positive else np.nan, -np.inf if detect_negative else np.nan]
    return op.logical_or(*[op.equal(x, like(x, [side] if x.ty.ndim else side)) for side in sides])


@converts("PRelu")
def prelu(_: Node, x: Expr, slope: Expr) -> Expr:
    return op.where(op.less(x, like(x, 0)), x * slope, x)


@converts("Elu Selu Celu")
def exponential_unit(
    node: Node, x: Expr, *, alpha: float | None = None, gamma: float = 1.0507009873554805
) -> Expr:
    alpha = (1.6732632423543772 if node.operator == "Selu" else 1.0) if alpha is None else alpha
    inner = x / like(x, alpha) if node.operator == "Celu" else x
    result = op.where(op.less(x, like(x, 0)), (op.exp(inner) - like(x, 1)) * like(x, alpha), x)
    return result * like(x, gamma) if node.operator == "Selu" else result


@converts("Softplus")
def softplus(_: Node, x: Expr) -> Expr:
    return op.nn.relu(x) + op.log(like(x, 1) + op.exp(op.negative(op.abs(x))))


@converts("ThresholdedRelu")
def thresholded_relu(_: Node, x: Expr, *, alpha: float = 1.0) -> Expr:
    return op.where(op.greater(x, like(x, alpha)), x, like(x, 0))


@converts("Gemm")
def gemm(
    _: Node,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Expr:
    y = op.matmul(op.permute_dims(a) if transA else a, op.permute_dims(b) if transB else b)
    y = y if alpha == 1 else y * like(a, alpha)
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * like(c, beta))


@converts("FusedMatMul", MICROSOFT)
def fused_matmul(
    _: Node,
    a: Expr,
    b: Expr,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Expr:
    def arranged(x: Expr, swaps: int, has_rows_first: int) -> Expr:
        axes = list(range(x.ty.ndim))
        axes = [*axes[1:-1], 0, axes[-1]] if has_rows_first else axes
        return op.permute_dims(x, axes[:-2] + axes[-2:][:: -1 if swaps else 1])

    y = op.matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return y if alpha == 1 else y * like(a, alpha)


class _Term(NamedTuple):
    """An operand of an einsum, with one label for each axis."""

    value: Expr
    labels: list[Any]

    def arranged(self, graph: Builder, labels: list[Any]) -> Expr:
        """Summed over the axes that are not named, and with the others in this order."""
        dropped = [axis for axis, label in enumerate(self.labels) if label not in labels]
        kept = [label for label in self.labels if label in labels]
        value, order = (
            op.sum(self.value, dropped) if dropped else self.value,
            list(map(kept.index, labels)),
        )
        return emit(graph, value if order == sorted(order) else op.permute_dims(value, order))


def _contract(graph: Builder, a: _Term, b: _Term, needed: list[Any]) -> _Term:
    """As a matmul, which the planners and the schedules understand."""
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = (
        [label for label in shared if (label in needed) == stays] for stays in (True, False)
    )
    rows, columns = ([x for x in term.labels if x not in shared and x in needed] for term in (a, b))
    left, right = (
        a.arranged(graph, batch + rows + summed),
        b.arranged(graph, batch + summed + columns),
    )

    def as_matrices(x: Expr, first: int) -> Expr:
        outer, inner = shape_of(x)[: len(batch)], shape_of(x)[len(batch) :]
        return moving.reshape(graph, x, [*outer, product(inner[:first]), product(inner[first:])])

    result = emit(graph, op.matmul(as_matrices(left, len(rows)), as_matrices(right, len(summed))))
    shape = [
        *shape_of(result)[:-2],
        *shape_of(left)[len(batch) :][: len(rows)],
        *shape_of(right)[len(batch + summed) :],
    ]
    return _Term(moving.reshape(graph, result, shape), batch + rows + columns)


def _labels(subscripts: str, rank: int) -> list[Any]:
    """The axes under an ellipsis are numbered from their end."""
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *range(len(before + after) - rank if ellipsis else 0, 0), *after]


@converts("Einsum")
def einsum(node: Node, *operands: Expr, equation: str) -> Expr:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [
        _Term(x, _labels(text, x.ty.ndim))
        for x, text in zip(operands, inputs.split(","), strict=True)
    ]
    if any(len(set(term.labels)) < len(term.labels) for term in terms):
        return op.einsum(operands, equation.replace(" ", ""))  # a diagonal
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    unnamed = {label for term in terms for label in term.labels if isinstance(label, int)}
    wanted = _labels(output, len(output.replace("...", "")) + len(unnamed))
    result, *rest = terms
    while rest:
        term, *rest = rest
        result = _contract(
            node.graph, result, term, wanted + [x for later in rest for x in later.labels]
        )
    return result.arranged(node.graph, wanted)
