"""Reductions and scans."""

from collections.abc import Callable

import numpy as np
from tvm.relax import Expr, op

from ....ir.extents import product
from ....ir.tensor import equals
from ....simplify.builder import Builder
from ...parts import moving
from ...parts.values import (
    Given,
    axis_of,
    cast,
    computing_type,
    dtype_of,
    emit,
    like,
    numbers,
    scalar,
    shape_of,
)
from ..node import Node, converts


def _same(x: Expr) -> Expr:
    return x


# name: (before, the reduction, after)
_REDUCTIONS: dict[str, tuple[Callable[..., Expr], ...]] = {
    "ReduceSum": (_same, op.sum, _same),
    "ReduceMean": (_same, op.mean, _same),
    "ReduceProd": (_same, op.prod, _same),
    "ReduceMax": (_same, op.max, _same),
    "ReduceMin": (_same, op.min, _same),
    "ReduceL1": (op.abs, op.sum, _same),
    "ReduceSumSquare": (lambda x: x * x, op.sum, _same),
    "ReduceL2": (lambda x: x * x, op.sum, op.sqrt),
    "ReduceLogSum": (_same, op.sum, op.log),
    "ReduceLogSumExp": (op.exp, op.sum, op.log),
}


def _of_nothing(x: Expr, reduce: Callable[..., Expr]) -> float:
    if reduce not in (op.max, op.min):
        return 1 if reduce is op.prod else 0
    limits = (
        (-np.inf, np.inf)
        if "float" in dtype_of(x)
        else (np.iinfo(dtype_of(x)).min, np.iinfo(dtype_of(x)).max)
    )
    return limits[reduce is op.min]


def _reduce(
    graph: Builder, reduce: Callable[..., Expr], x: Expr, axes: list[int], keepdims: bool
) -> Expr:
    shape = shape_of(x := emit(graph, x))
    if any(equals(shape[axis], 0) for axis in axes):
        kept = [1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes]
        return moving.full(graph, kept, like(x, _of_nothing(x, reduce)))
    return emit(graph, reduce(x, axes, keepdims)) if axes else x


@converts(" ".join(_REDUCTIONS))
def reduction(
    node: Node, x: Expr, axes: Given = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Expr:
    graph, dtype, (before, reduce, after) = node.graph, dtype_of(x), _REDUCTIONS[node.operator]
    named = sorted(
        {axis_of(axis, x.ty.ndim) for axis in numbers(graph, [] if axes is None else axes, "axes")}
    )
    named = named or ([] if noop_with_empty_axes else list(range(x.ty.ndim)))
    if dtype == "bool":
        return cast(
            graph, _reduce(graph, reduce, cast(graph, x, "uint8"), named, bool(keepdims)), dtype
        )
    if after is not _same:
        x = cast(graph, x, computing_type(x) if "float" in dtype else "float64")
    if node.operator != "ReduceLogSumExp":
        return cast(graph, after(_reduce(graph, reduce, before(x), named, bool(keepdims))), dtype)
    largest = _reduce(graph, op.max, x, named, True)
    shift = emit(graph, op.where(op.isfinite(largest), largest, like(x, 0)))
    total = _reduce(graph, reduce, before(x - shift), named, bool(keepdims))
    return cast(graph, after(total) + moving.reshape(graph, shift, shape_of(total)), dtype)


@converts("ArgMax ArgMin")
def position(
    node: Node, x: Expr, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Expr:
    find, axis = op.argmax if node.operator == "ArgMax" else op.argmin, axis_of(axis, x.ty.ndim)
    if not select_last_index:
        return find(x, axis, bool(keepdims))
    return scalar(node.graph, shape_of(x)[axis] - 1) - find(op.flip(x, axis), axis, bool(keepdims))


@converts("CumSum CumProd")
def scan(node: Node, x: Expr, axis: Expr, *, exclusive: int = 0, reverse: int = 0) -> Expr:
    along = axis_of(numbers(node.graph, axis, "axis")[0], x.ty.ndim)
    turn = (lambda y: op.flip(y, along)) if reverse else _same
    return turn(
        (op.cumsum if node.operator == "CumSum" else op.cumprod)(
            turn(x), along, exclusive=bool(exclusive)
        )
    )


@converts("Softmax LogSoftmax")
def softmax(node: Node, x: Expr, *, axis: int | None = None) -> Expr:
    """Before opset 13 it spans all axes from `axis` on. TVM's converter always flattens then."""
    function, shape = (
        op.nn.softmax if node.operator == "Softmax" else op.nn.log_softmax,
        shape_of(x),
    )
    axis = axis_of((1 if node.opset < 13 else -1) if axis is None else axis, len(shape))
    if node.opset >= 13:
        return function(x, axis)
    flat = moving.reshape(node.graph, x, [*shape[:axis], product(shape[axis:])])
    return moving.reshape(node.graph, emit(node.graph, function(flat, axis)), shape)
