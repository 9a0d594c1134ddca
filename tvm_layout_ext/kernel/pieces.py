"""Nests that write or read a piece of a larger buffer, as the parts of a concat do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import Load, intrinsic_name, loaded_buffer
from ..ir.extents import Extent, equals, holds, int64, plain, provably_equal, simplify, substitute
from . import emit
from .formulas import reads_memory
from .nests import Nest, simplified
from .stages import shape_of, variables


class Piece(NamedTuple):
    """Where a smaller buffer lies in `whole`."""

    whole: Var
    axis: int
    start: Extent


def _cut(nest: Nest) -> tuple[Var, Extent] | None:
    """The axis and the index at which the nest's value turns from its second case to its first."""
    if nest.accumulation is not None or intrinsic_name(nest.value) != "if_then_else":
        return None
    condition = nest.value.args[0]
    axes = [axis for axis in nest.axes if axis in variables(condition)]
    if not isinstance(condition, tirx.LE | tirx.LT) or len(axes) != 1 or reads_memory(condition):
        return None
    (axis,), is_strict = axes, isinstance(condition, tirx.LT)
    start = int64(simplify(axis - (condition.b - condition.a) + int(is_strict)))
    is_inside = (
        axis not in variables(start) and holds(start >= 0) and holds(start <= nest.axes[axis])
    )
    return (axis, plain(start)) if is_inside else None


def _between(nest: Nest, axis: Var, start: Extent, end: Extent, value: Expr) -> Nest:
    axes = nest.axes | {axis: simplify(end - start)}

    def tidied(load: Load) -> Expr:
        indices = [i if reads_memory(i) else simplified(i, axes) for i in load.indices]
        return emit.load(loaded_buffer(load), indices)

    if not equals(start, 0):
        value = tvm_ffi.structural_map(substitute(value, {axis: axis + start}), (Load, tidied))
    origin = nest.origin | {axis: simplify(nest.origin.get(axis, 0) + start)}
    return replace(nest, axes=axes, value=value, origin=origin)


def pieces(nest: Nest) -> list[Nest]:
    """One nest for each part, if it is a concat."""
    if (cut := _cut(nest)) is None:
        return [nest]
    (axis, start), (_, later, earlier) = cut, nest.value.args
    halves = (0, start, earlier), (start, nest.axes[axis], later)
    return [piece for half in halves for piece in pieces(_between(nest, axis, *half))]


def copied(nest: Nest) -> tuple[Var, Piece] | None:
    """The buffer that the nest only copies, and its place."""
    if not isinstance(load := nest.value, Load) or len(nest.origin) != 1:
        return None
    source, ((axis, start),) = loaded_buffer(load), nest.origin.items()
    is_whole = len(load.indices) == len(nest.axes) and all(
        provably_equal(extent, length) and (index.same_as(own) or equals(length, 1))
        for index, extent, (own, length) in zip(
            load.indices, shape_of(source), nest.axes.items(), strict=True
        )
    )
    position = next(i for i, own in enumerate(nest.axes) if own.same_as(axis))
    return (source, Piece(nest.buffer, position, start)) if is_whole else None


def moved(nest: Nest, places: Mapping[Var, Piece]) -> Nest:
    """The same nest, for buffers that have become pieces of others."""

    def read(load: Load) -> Expr:
        if (piece := places.get(loaded_buffer(load))) is None:
            return load
        indices = [i + piece.start if a == piece.axis else i for a, i in enumerate(load.indices)]
        return emit.load(piece.whole, indices)

    nest = replace(nest, value=tvm_ffi.structural_map(nest.value, (Load, read)))
    if (sums := nest.accumulation) is not None:
        term = tvm_ffi.structural_map(sums.term, (Load, read))
        nest = replace(nest, accumulation=replace(sums, term=term))
    if (piece := places.get(nest.buffer)) is None:
        return nest
    axis = list(nest.axes)[piece.axis]
    origin = nest.origin | {axis: nest.origin.get(axis, 0) + piece.start}
    return replace(nest, buffer=piece.whole, origin=origin)
