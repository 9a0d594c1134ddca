"""Sequences and optional values, which exist only while loading: as lists, and as None."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm.relax import Expr, op

from ....errors import Decline
from ....ir.extents import Extent, equal, product, provably_equal, simplify
from ....simplify.builder import Builder
from ...parts import moving
from ...parts.values import (
    Given,
    axis_of,
    constant,
    elements,
    emit,
    extents,
    is_numeric,
    numbers,
    scalar,
    shape_of,
)
from ..node import Node, Value, converts

_UNCOUNTED = "the length of its sequence comes at run time"
_UNLIKE = (
    "the items of a sequence differ in shape, and their count comes at run time. "
    "Give `shapes` that fix the count, or keep the items that are read in variables of their own."
)
_MOST_PARTS = 1024  # the module grows with each


@dataclass(frozen=True, eq=False)
class Many:
    """Stands in a list for items whose count comes at run time.

    They are stacked along a new first axis. Where nothing needs them apart, they are joined along
    `axis` instead, and may then differ in their length along it.
    """

    tensor: Expr
    axis: int | None = None


Items: TypeAlias = "list[Expr | Many]"


def is_counted(items: Items) -> bool:
    return not any(isinstance(item, Many) for item in items)


def together(graph: Builder, items: Items, axis: int | None) -> Many:
    """All the items, stacked or else joined along an axis."""

    def part(item: Expr | Many) -> Expr:
        if not isinstance(item, Many):
            return emit(graph, op.expand_dims(item, 0)) if axis is None else item
        if item.axis is not None or axis is None:
            if item.axis != axis:
                raise Decline(f"{_UNCOUNTED}, and its items are joined along axis {item.axis}")
            return item.tensor
        count, *shape = shape_of(item.tensor)
        moved = _first_axis_to(graph, item.tensor, at := axis_of(axis, len(shape)))
        shape[at] = product([count, shape[at]])
        return moving.reshape(graph, moved, shape)

    if not (parts := list(map(part, items))):
        raise Decline("its sequence is empty")
    for other in parts[1:] if axis is None else ():
        for a, b in zip(shape_of(parts[0])[1:], shape_of(other)[1:], strict=False):
            graph.assert_that(equal(a, b), _UNLIKE)
    return Many(parts[0] if len(parts) == 1 else emit(graph, op.concat(parts, axis or 0)), axis)


def common_start(a: Items, b: Items) -> Items:
    def is_same(x: Expr | Many, y: Expr | Many) -> bool:
        return x is y if isinstance(x, Many) or isinstance(y, Many) else x.same_as(y)

    return a[: len(list(itertools.takewhile(bool, map(is_same, a, b))))]


def appended_to(old: Items, new: Value) -> Items:
    """What `new` has after the items of `old`."""
    if not isinstance(new, list) or len(common_start(old, new)) < len(old):
        raise Decline(f"{_UNCOUNTED}, and can only grow at its end")
    return new[len(old) :]


def _first_axis_to(graph: Builder, x: Expr, axis: int) -> Expr:
    order = list(range(1, x.ty.ndim))
    order.insert(axis_of(axis, x.ty.ndim), 0)
    return x if order[0] == 0 else emit(graph, op.permute_dims(x, order))


def _position(node: Node, items: Items, given: Given) -> int:
    if not is_counted(items):
        raise Decline(f"{_UNCOUNTED}, and can only grow at its end")
    return numbers(node.graph, given, "position")[0]


@converts("SequenceConstruct SequenceEmpty")
def construct(_: Node, *items: Expr, dtype: int = 0) -> Items:
    return list(items)


@converts("SequenceInsert")
def insert(node: Node, items: Items, item: Expr, position: Given | None = None) -> Items:
    at = len(items) if position is None else _position(node, items, position)
    return [*items[:at], item, *items[at:]]


@converts("SequenceErase")
def erase(node: Node, items: Items, position: Given = -1) -> Items:
    at = range(len(items))[_position(node, items, position)]
    return items[:at] + items[at + 1 :]


def _are_alike(items: Sequence[Expr]) -> bool:
    shapes = [shape_of(item) for item in items]
    return all(len(s) == len(shapes[0]) and all(map(provably_equal, s, shapes[0])) for s in shapes)


@converts("SequenceAt")
def item_at(node: Node, items: Items, position: Expr) -> Expr:
    graph = node.graph
    if is_numeric(known := elements(graph, position)):
        passed = items[: known[0] + 1] if known[0] >= 0 else items[known[0] :]
        if is_counted(passed):
            return items[known[0]]
    if not _are_alike([item for item in items if not isinstance(item, Many)]):
        raise Decline("its position comes at run time, and the items differ in shape")
    return moving.take(graph, together(graph, items, None).tensor, scalar(graph, position), 0)


@converts("SequenceLength")
def length(node: Node, items: Items) -> Expr:
    def count(item: Many) -> Extent:
        return shape_of(together(node.graph, [item], None).tensor)[0]

    counts = [count(item) if isinstance(item, Many) else 1 for item in items]
    return scalar(node.graph, simplify(sum(counts)))


@converts("ConcatFromSequence")
def join(node: Node, items: Items, *, axis: int, new_axis: int = 0) -> Expr:
    if not new_axis:
        return together(node.graph, items, axis).tensor
    if is_counted(items):
        return op.concat([op.expand_dims(item, axis) for item in items], axis)
    return _first_axis_to(node.graph, together(node.graph, items, None).tensor, axis)


@converts("SplitToSequence")
def split(
    node: Node, x: Expr, split: Expr | None = None, *, axis: int = 0, keepdims: int = 1
) -> Items:
    graph, shape = node.graph, shape_of(x)
    extent = shape[axis := axis_of(axis, len(shape))]
    if split is not None and split.ty.ndim:
        return moving.split(graph, x, axis, extents(graph, split))
    each = 1 if split is None else numbers(graph, split, "split")[0]
    # The specification would keep it for any `split`, but PyTorch's unbind and ONNX Runtime do not.
    keeps_axis = keepdims or each != 1
    if each == 1 and not (isinstance(extent, int) and extent <= _MOST_PARTS):
        order = [axis, *range(axis), *range(axis + 1, len(shape))]
        stack = emit(graph, op.permute_dims(x, order)) if axis else x
        return [Many(emit(graph, op.expand_dims(stack, axis + 1)) if keeps_axis else stack)]
    if not isinstance(extent, int):
        raise Decline("the length of its result depends on a free extent; give `shapes`")
    parts = moving.split(graph, x, axis, [min(each, extent - at) for at in range(0, extent, each)])
    return parts if keeps_axis else [op.squeeze(part, axis) for part in parts]


@converts("Optional OptionalGetElement")
def optional(_: Node, x: Value = None, *, type: object = None) -> Value:
    return x


@converts("OptionalHasElement")
def has_element(_: Node, x: Value = None) -> Expr:
    return constant(x is not None, "bool")
