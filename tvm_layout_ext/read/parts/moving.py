"""Reshapes, slices, paddings and gathers whose arguments may be symbolic or come from data."""

import itertools
from collections.abc import Sequence

import numpy as np
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op

from ...errors import Decline
from ...ir import extents as ex
from ...ir.extents import LARGEST_EXTENT, Extent, equals, int64
from ...ir.extents.periodic import shortest
from ...ir.tensor import tensor
from ...simplify.builder import Builder
from ...simplify.rewrites.shapes import common_extent, stretched
from .values import (
    Given,
    arange,
    axis_of,
    cast,
    constant,
    dtype_of,
    elements,
    emit,
    extents,
    is_known,
    is_numeric,
    is_tensor,
    like,
    scalar,
    shape_of,
    short,
    vector,
)

# Exporters write this, or more, for "to the end".
_FAR = 10**9


def _as_spelt_in(graph: Builder, old: Sequence[Extent], extent: Extent) -> Extent:
    """Exporters write the size after a stride with a division that truncates, and ours rounds down.

    They differ only where a window does not fit, but an axis of two spellings counts as regrouped.
    """
    if isinstance(extent, int):
        return extent
    floored = tvm_ffi.structural_map(
        extent, (tirx.Div, lambda x: x.a // x.b if x.ty == "int64" else x)
    )
    if ex.is_spelt_alike(floored, extent):
        return extent
    twin = next((other for other in old if ex.provably_equal(floored, other)), None)
    problem = f"the model divides a negative size in {extent}"
    return twin if twin is not None and graph.assume(ex.equal(extent, twin), problem) else extent


def reshape(graph: Builder, x: relax.Expr, shape: Sequence[Extent]) -> relax.Expr:
    """One extent may be -1."""
    old = shape_of(x)
    new = [_as_spelt_in(graph, old, extent) for extent in shape]
    inferred = [axis for axis, extent in enumerate(new) if isinstance(extent, int) and extent < 0]
    if len(inferred) > 1 or any(new[axis] != -1 for axis in inferred):
        raise Decline(f"{new} is no shape")
    for axis in inferred:
        new[axis] = ex.quotient(old, new[:axis] + new[axis + 1 :])
    is_already = len(old) == len(new) and all(map(ex.is_spelt_alike, old, new))
    return x if is_already else emit(graph, ex.reshape(x, new))


def expand(graph: Builder, x: relax.Expr, shape: Sequence[Extent]) -> relax.Expr:
    """The data and the shape broadcast against each other."""
    pairs = itertools.zip_longest(shape[::-1], shape_of(x)[::-1], fillvalue=1)
    return emit(graph, stretched(graph, x, [common_extent(graph, pair) for pair in pairs][::-1]))


def full(graph: Builder, shape: Sequence[Extent], value: relax.Expr) -> relax.Expr:
    """`value` broadcasts to the shape, and must agree with it wherever its extent is not 1."""
    old = shape_of(value := emit(graph, value))
    is_already = len(old) == len(shape) and all(map(ex.is_spelt_alike, old, shape))
    return value if is_already else emit(graph, op.broadcast_to(value, ex.shape_expr(shape)))


def tile(graph: Builder, x: relax.Expr, repeats: Sequence[Extent]) -> relax.Expr:
    x = reshape(graph, x, [1] * (len(repeats) - x.ty.ndim) + shape_of(x))
    fixed = [n if isinstance(n, int) and n > 0 else 1 for n in repeats]
    x = emit(graph, op.tile(x, fixed)) if set(fixed) - {1} else x
    # `tile` takes only numbers. Any other count is a broadcast along a new axis.
    for axis, count in enumerate(repeats):
        if not equals(count, fixed[axis]):
            before, (extent, *after) = shape_of(x)[:axis], shape_of(x)[axis:]
            if not equals(extent, 1):
                x = emit(graph, op.expand_dims(x, axis))
            copies = full(graph, [*before, count, *shape_of(x)[axis + 1 :]], x)
            x = reshape(graph, copies, [*before, ex.product([count, extent]), *after])
    return x


def _is_beyond(graph: Builder, distance: int, extent: Extent) -> bool:
    if not _FAR <= distance < LARGEST_EXTENT:
        return distance >= LARGEST_EXTENT
    problem = f"the model slices an axis of over {distance} elements"
    return graph.assume(int64(extent) <= distance, problem)


def _position(graph: Builder, bound: Extent, extent: Extent) -> Extent:
    """A bound of a forward slice, within 0 and the extent."""
    if isinstance(bound, int) and (bound == 0 or _is_beyond(graph, abs(bound), extent)):
        return extent if bound > 0 else 0
    if bound in graph.constants.sizes:
        return ex.least(bound, extent)
    return ex.select(bound < 0, ex.greatest(bound + extent, 0), ex.least(bound, extent))


def cut(
    graph: Builder, x: relax.Expr, axis: int, begin: Extent, end: Extent, step: int = 1
) -> relax.Expr:
    """As Python slices a list."""
    extent = shape_of(x)[axis := axis_of(axis, x.ty.ndim)]
    if step == 0:
        raise Decline("a step is zero")
    if isinstance(extent, int) and isinstance(begin, int) and isinstance(end, int):
        kept = range(extent)[begin:end:step]
        if kept == range(extent):
            return x
        begin, end, step = (
            (kept[0], kept[-1] + np.sign(step).item(), kept.step) if kept else (0, 0, 1)
        )
        step = int(np.clip(step, -extent - 1, extent + 1))
        return emit(
            graph, op.strided_slice(x, [axis], [begin], [-extent - 1 if end < 0 else end], [step])
        )
    if step < 0:
        return cut(graph, emit(graph, op.flip(x, axis)), axis, -1 - begin, -1 - end, -step)
    first, last = (
        short(graph, _position(graph, ex.simplify(bound), extent)) for bound in (begin, end)
    )
    if equals(first, 0) and ex.provably_equal(last, extent) and step == 1:
        return x
    is_from_end = isinstance(end, int) and -_FAR < end < 0
    if (
        isinstance(begin, int) and 0 <= begin < _FAR and (begin or is_from_end)
    ):  # to mention the extent once
        last = first + (
            ex.shortened(extent, begin - end) if is_from_end else ex.shortened(last, begin)
        )
    return between(graph, x, axis, first, last, min(step, LARGEST_EXTENT))


def between(
    graph: Builder, x: relax.Expr, axis: int, begin: Extent, end: Extent, step: int = 1
) -> relax.Expr:
    """For bounds that lie inside the axis."""
    bounds = [[int64(ex.simplify(bound))] for bound in (begin, end, step)]
    return emit(graph, op.strided_slice(x, [axis], *bounds, assume_inbound=True))


def cut_at_run_time(graph: Builder, x: relax.Expr, axes: Given, *bounds: Given) -> relax.Expr:
    """`bounds` are the begins, ends and steps along `axes`.

    As in ONNX, a backward slice from before the axis starts at its first element.
    """
    rank, known_axes, vectors = x.ty.ndim, elements(graph, axes), []
    for given, whole in zip(bounds, (0, LARGEST_EXTENT, 1), strict=True):
        given = (
            cast(graph, given, "int64")
            if is_tensor(given)
            else vector(graph, elements(graph, given))
        )
        # Each axis picks its bound, or else the one at the end, which takes it whole.
        choices = op.concat([given, constant([whole], "int64")])
        if is_numeric(known_axes):
            named = [axis_of(axis, rank) for axis in known_axes]
            picks = constant([[*named, a].index(a) for a in range(rank)], "int64")
        else:
            places = op.floor_mod(cast(graph, axes, "int64"), constant(rank, "int64"))
            unnamed = constant([len(known_axes)] * rank, "int64")
            picks = op.scatter_elements(unnamed, places, arange(graph, len(known_axes)))
        vectors.append(op.take(choices, picks, 0, mode="clip"))
    steps = elements(graph, bounds[2])
    if not is_numeric(steps) or min(steps, default=1) < 0:
        vectors[0] = op.maximum(vectors[0], op.negative(vector(graph, shape_of(x))))
    return emit(graph, op.dynamic_strided_slice(x, *vectors))


def split(graph: Builder, x: relax.Expr, axis: int, lengths: Sequence[Extent]) -> list[relax.Expr]:
    shape, axis = shape_of(x), axis_of(axis, x.ty.ndim)
    ends = list(map(ex.simplify, itertools.accumulate(lengths)))
    if not ex.provably_equal(ends[-1], shape[axis]):  # they must add up
        x = reshape(graph, x, [*shape[:axis], ends[-1], *shape[axis + 1 :]])
    if len(ends) > 1 and is_numeric(ends) and all(lengths):
        parts = graph.emit(op.split(x, ends[:-1], axis))
        return [emit(graph, relax.TupleGetItem(parts, index)) for index in range(len(ends))]
    return [between(graph, x, axis, a, b) for a, b in itertools.pairwise([0, *ends])]


def _pad_axis(
    graph: Builder, x: relax.Expr, axis: int, sides: Sequence[Extent], mode: str, value: relax.Expr
) -> relax.Expr:
    shape = shape_of(x)
    if mode == "constant":
        before, after = (
            [] if equals(n, 0) else [full(graph, [*shape[:axis], n, *shape[axis + 1 :]], value)]
            for n in sides
        )
        return emit(graph, op.concat([*before, x, *after], axis))
    at = arange(graph, ex.simplify(shape[axis] + sum(sides))) - scalar(graph, sides[0])
    if mode == "reflect":
        last = scalar(graph, ex.greatest(shape[axis] - 1, 1))
        at = last - op.abs(op.floor_mod(at, last + last) - last)
    return emit(graph, op.take(x, at, axis, mode="wrap" if mode == "circular" else "clip"))


def pad(
    graph: Builder, x: relax.Expr, widths: Sequence[Sequence[Extent]], mode: str, value: Given
) -> relax.Expr:
    """`widths` has a pair for each axis; a negative one crops. `mode` is that of `nn.pad`."""
    sizes, widths = graph.constants.sizes, [list(map(shortest, sides)) for sides in widths]
    added = [
        [side if side in sizes else ex.greatest(side, 0) for side in sides] for sides in widths
    ]
    if mode == "constant":  # a crop may reach into the padding of the other side
        return _cropped(graph, _extended(graph, x, added, mode, value), widths)
    return _extended(graph, _cropped(graph, x, widths), added, mode, value)


def _cropped(graph: Builder, x: relax.Expr, widths: Sequence[Sequence[Extent]]) -> relax.Expr:
    for axis, sides in enumerate(widths):
        first, last = (
            0 if side in graph.constants.sizes else ex.greatest(-side, 0) for side in sides
        )
        if not (equals(first, 0) and equals(last, 0)):
            x = cut(
                graph,
                x,
                axis,
                first,
                -last
                if isinstance(last, int) and last
                else ex.greatest(shape_of(x)[axis] - last, 0),
            )
    return x


def _extended(
    graph: Builder, x: relax.Expr, added: Sequence[Sequence[Extent]], mode: str, value: Given
) -> relax.Expr:
    fill, flat = elements(graph, value), [side for sides in added for side in sides]
    # `nn.pad` holds its value as a double, and mirrors or wraps no more than once.
    reaches = zip(shape_of(x), added, strict=True)
    is_known = is_numeric([*flat, *fill]) and (isinstance(fill[0], float) or abs(fill[0]) < 2**53)
    if is_known and (
        mode in ("constant", "replicate")
        or all(not isinstance(n, int) or max(sides) < n for n, sides in reaches)
    ):
        return emit(graph, op.nn.pad(x, flat, mode, float(fill[0]))) if any(flat) else x
    for axis, sides in enumerate(added):
        if not all(equals(side, 0) for side in sides):
            x = _pad_axis(graph, x, axis, sides, mode, scalar(graph, value, dtype_of(x)))
            shape = shape_of(x)
            x = full(graph, [*shape[:axis], shortest(shape[axis]), *shape[axis + 1 :]], x)
    return x


def signed_extents(graph: Builder, given: Given) -> list[Extent]:
    """Like `extents`, for values that may be negative."""
    if is_known(values := elements(graph, given)):
        return values
    zero = like(given, 0)
    above = extents(graph, emit(graph, op.maximum(given, zero)))
    below = extents(graph, emit(graph, op.maximum(op.negative(given), zero)))
    return [a - b if v is None else v for v, a, b in zip(values, above, below, strict=True)]


def from_the_start(graph: Builder, indices: relax.Expr, limits: Sequence[Extent]) -> relax.Expr:
    """Negative indices count from the end. Several limits take turns along the last axis."""
    known = graph.constants.array(indices)
    if dtype_of(indices).startswith("uint") or (known is not None and (known >= 0).all()):
        return indices
    if graph.constants.extents(indices):  # such as the number of a loop's step
        return indices
    indices = cast(graph, indices, "int64")
    limit = scalar(graph, limits[0]) if len(limits) == 1 else vector(graph, limits)
    return emit(graph, op.where(op.less(indices, like(indices, 0)), indices + limit, indices))


def take(graph: Builder, x: relax.Expr, indices: relax.Expr, axis: int) -> relax.Expr:
    extent, known = shape_of(x)[axis := axis_of(axis, x.ty.ndim)], graph.constants.array(indices)
    if (
        known is not None
        and isinstance(extent, int)
        and ((known < -extent) | (known >= extent)).any()
    ):
        raise Decline(f"an index lies outside axis {axis} of {tensor(x)}")
    return emit(graph, op.take(x, from_the_start(graph, indices, [extent]), axis))


def nonzero_positions(graph: Builder, mask: relax.Expr) -> relax.Expr:
    """In the flattened tensor. TVM's `nonzero` calls back into Python."""
    flat = cast(graph, cast(graph, reshape(graph, mask, [-1]), "bool"), "int64")
    (size,) = shape_of(flat)
    (count,) = extents(graph, emit(graph, op.sum(flat)))
    places = op.where(cast(graph, flat, "bool"), op.cumsum(flat, 0) - flat, scalar(graph, size))
    spare = full(graph, [ex.simplify(size + 1)], constant(0, "int64"))
    return between(
        graph, emit(graph, op.scatter_elements(spare, places, arange(graph, size))), 0, 0, count
    )


def nonzero(graph: Builder, x: relax.Expr) -> list[relax.Expr]:
    """One vector of indices for each axis."""
    positions, indices = nonzero_positions(graph, x), []
    for extent in shape_of(x)[:0:-1]:
        divisor = scalar(graph, ex.greatest(extent, 1))
        indices.append(emit(graph, op.floor_mod(positions, divisor)))
        positions = emit(graph, op.floor_divide(positions, divisor))
    return [positions, *indices[::-1]]


def sequence(graph: Builder, start: Given, limit: Given, step: Given, dtype: str) -> relax.Expr:
    """`start`, `start + step` and so on, short of `limit`."""
    first, last, delta = (elements(graph, given)[0] for given in (start, limit, step))
    if isinstance(delta, int | float) and delta == 0:
        raise Decline("its step is zero")
    # An extent may count up in floats.
    first, delta = (
        int(n) if isinstance(n, float) and n.is_integer() else n for n in (first, delta)
    )
    last = last.value if isinstance(last, tirx.Cast) and last.value.ty == "int64" else last
    exact = "int64" if "int" in dtype else "float64"
    begin, end, stride = (scalar(graph, given, exact) for given in (start, limit, step))
    if equals(first, 0) and equals(delta, 1) and last in graph.constants.sizes:
        count = last
    else:
        # A step of zero is reported as a negative extent. Dividing by it would end the process.
        is_stuck = op.equal(stride, like(stride, 0))
        steps = op.floor_divide(begin - end, op.where(is_stuck, like(stride, 1), stride))
        steps = op.where(
            is_stuck, like(stride, -1), op.maximum(op.negative(steps), like(stride, 0))
        )
        (count,) = extents(graph, cast(graph, steps, "int64"))
    work = "int64" if "int" in dtype else "float64" if dtype == "float64" else "float32"
    values = arange(graph, count, work)
    values = values if equals(delta, 1) else values * scalar(graph, step, work)
    return cast(graph, values if equals(first, 0) else values + scalar(graph, start, work), dtype)


def sort_keys(graph: Builder, x: relax.Expr) -> relax.Expr:
    """TVM sorts only some types, and a NaN disorders the numbers around it."""
    if "float" not in (dtype := dtype_of(x)):
        keys = x if dtype == "int32" else cast(graph, x, "int64")
        return (
            emit(graph, op.bitwise_xor(keys, like(keys, -(2**63)))) if dtype == "uint64" else keys
        )
    keys = cast(graph, x, "float64")
    # A narrower type leaves room for NaN above its infinity.
    numbers = keys if dtype == "float64" else op.minimum(keys, like(keys, 1e300))
    return emit(graph, op.where(op.isnan(keys), like(keys, np.inf), numbers))


def top(graph: Builder, x: relax.Expr, k: Extent, axis: int, is_largest: bool) -> list[relax.Expr]:
    """The values and their indices. NaN is the largest, and among equal ones the first is first."""
    axis, keys, is_wide = axis_of(axis, x.ty.ndim), sort_keys(graph, x), dtype_of(x) == "float64"
    if isinstance(k, int) and k > 0 and not is_wide:
        order = emit(graph, op.topk(keys, k, axis, "indices", is_largest, "int64"))
    else:
        order = emit(graph, op.argsort(keys, axis, is_largest, "int64"))
        if is_wide:  # a second stable sort parts NaN from infinity
            is_nan = op.gather_elements(op.astype(op.isnan(x), "int32"), order, axis)
            order = op.gather_elements(order, op.argsort(is_nan, axis, is_largest, "int64"), axis)
        order = cut(graph, emit(graph, order), axis, 0, k)
        order = full(graph, [k if a == axis else n for a, n in enumerate(shape_of(x))], order)
    return [emit(graph, op.gather_elements(x, order, axis)), order]


def one_hot(graph: Builder, indices: relax.Expr, depth: Extent, axis: int) -> relax.Expr:
    """As booleans."""
    axis, rank = axis_of(axis, indices.ty.ndim + 1), indices.ty.ndim + 1
    classes = reshape(graph, arange(graph, depth), [depth] + [1] * (rank - 1 - axis))
    return emit(graph, op.equal(op.expand_dims(cast(graph, indices, "int64"), axis), classes))
