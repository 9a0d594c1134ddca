"""Convolutions and pools of any rank, with the channels second."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from ...errors import Decline
from ...ir import extents as ex
from ...ir.tensor import Extent
from ...simplify.builder import Builder
from . import moving
from .values import dtype_of, emit, is_numeric, like, shape_of


class Sliding(NamedTuple):
    """One entry of each for every spatial axis."""

    taps: Sequence[Extent]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Extent]
    after: Sequence[Extent]

    @property
    def reach(self) -> list[Extent]:
        return [(n - 1) * d + 1 for n, d in zip(self.taps, self.dilations, strict=True)]

    @property
    def padding(self) -> list[Extent]:
        return [*self.before, *self.after]

    def operator(self, name: str) -> relax.Call:
        if not 1 <= len(self.taps) <= 3:
            raise Decline(f"Relax has it for 1 to 3 spatial axes, not {len(self.taps)}")
        return getattr(op.nn, name.format(len(self.taps)))


def _padded(
    graph: Builder, x: relax.Expr, window: Sliding, fill: float
) -> tuple[relax.Expr, Sliding]:
    """Relax's attributes hold no symbols, so such padding is done beforehand."""
    if is_numeric(window.padding) and min(window.padding, default=0) >= 0:
        return x, window
    widths, none = (
        [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)],
        [0] * len(window.taps),
    )
    return moving.pad(graph, x, widths, "constant", fill), window._replace(before=none, after=none)


def with_bias(graph: Builder, y: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    y = emit(graph, y)
    return (
        y
        if bias is None
        else emit(graph, y + moving.reshape(graph, bias, [1, -1] + [1] * (y.ty.ndim - 2)))
    )


def convolve(
    graph: Builder, x: relax.Expr, weight: relax.Expr, window: Sliding, groups: int
) -> relax.Expr:
    x, window = _padded(graph, x, window, 0)
    attrs = list(window.strides), window.padding, list(window.dilations), groups
    return emit(graph, window.operator("conv{}d")(x, weight, *attrs))


def convolve_transposed(
    graph: Builder,
    x: relax.Expr,
    weight: relax.Expr,
    window: Sliding,
    groups: int,
    extra: Sequence[int],
) -> relax.Expr:
    """`extra` is the output padding, which Relax takes only below the stride."""
    rank = len(window.taps)
    is_plain = is_numeric(window.padding) and min(window.padding) >= 0
    is_plain = is_plain and all(np.less(extra, window.strides))
    padding, kept = (window.padding, list(extra)) if is_plain else ([0] * 2 * rank, [0] * rank)
    attrs = list(window.strides), padding, kept, list(window.dilations), groups
    y = emit(graph, window.operator("conv{}d_transpose")(x, weight, *attrs))
    sides = [(-b, e - a) for b, a, e in zip(window.before, window.after, extra, strict=True)]
    return y if is_plain else moving.pad(graph, y, [(0, 0), (0, 0), *sides], "constant", 0)


def _pool(graph: Builder, kind: str, x: relax.Expr, window: Sliding, *flags: bool) -> relax.Expr:
    attrs = list(window.taps), list(window.strides), window.padding, list(window.dilations)
    return emit(graph, window.operator(kind + "_pool{}d")(x, *attrs, *flags))


def _in_whole_windows(x: relax.Expr, window: Sliding) -> Sliding:
    """`ceil_mode` as padding. A window that would start in that padding does not count."""
    after = []
    for extent, stride, reach, first, last in zip(
        shape_of(x)[2:], window.strides, window.reach, window.before, window.after, strict=True
    ):
        count = ex.least(
            (extent + first + last - reach + stride - 1) // stride, (extent + first - 1) // stride
        )
        after.append(ex.greatest(count * stride + reach - extent - first, 0))
    return window._replace(after=after)


def max_pool(graph: Builder, x: relax.Expr, window: Sliding, rounds_up: bool) -> relax.Expr:
    if rounds_up and all(np.less_equal(np.add(window.strides, window.after), window.reach)):
        # No window can start in the padding, so this is the same for any extent.
        window = window._replace(after=(np.add(window.strides, window.after) - 1).tolist())
    elif rounds_up:
        window = _in_whole_windows(x, window)
    lowest = -np.inf if "float" in dtype_of(x) else np.iinfo(dtype_of(x)).min
    return _pool(graph, "max", *_padded(graph, x, window, lowest))


def sum_pool(graph: Builder, x: relax.Expr, window: Sliding, rounds_up: bool) -> relax.Expr:
    window = _in_whole_windows(x, window) if rounds_up else window
    mean = _pool(graph, "avg", *_padded(graph, x, window, 0), False, True)
    return emit(graph, mean * like(x, np.prod(window.taps)))


def average_pool(
    graph: Builder, x: relax.Expr, window: Sliding, rounds_up: bool, counts_padding: bool
) -> relax.Expr:
    whole = _in_whole_windows(x, window) if rounds_up else window
    is_uniform = not counts_padding or all(map(ex.is_same, whole.after, window.after))
    if is_numeric(whole.padding) and is_uniform and set(window.dilations) == {1}:
        return _pool(graph, "avg", x, whole, False, counts_padding)
    ones = moving.full(graph, [1, 1, *shape_of(x)[2:]], like(x, 1))
    counted = whole
    if counts_padding:
        ones = moving.pad(
            graph,
            ones,
            [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)],
            "constant",
            1,
        )
        beyond = [ex.simplify(a - b) for a, b in zip(whole.after, window.after, strict=True)]
        counted = whole._replace(before=[0] * len(beyond), after=beyond)
    return emit(graph, sum_pool(graph, x, whole, False) / sum_pool(graph, ones, counted, False))
