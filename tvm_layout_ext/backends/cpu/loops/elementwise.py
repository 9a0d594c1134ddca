"""Vector loops for a nest without a reduction."""

import bisect
import itertools
import math
from collections.abc import Sequence

import tvm
from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Analyzer, Load, intrinsic_name
from ....ir.extents import Extent, fixed, int64, plain, substitute
from ....kernel import emit
from ....kernel.addresses import merge_axes
from ....kernel.nests import Extents, Nest
from ....kernel.stages import conjuncts, find_all, variables
from ..machine import Machine
from .transposition import transposing_loops

_LONGEST_PERIOD, _MOST_PLANES = 8, 4
_LONGEST_ROW = 4096  # a longer one is shared among threads
_SHORTEST_TASK = 512


def _conditions(node: tirx.Stmt | Expr) -> list[Expr]:
    branches = [c for c in find_all(tvm.ir.Call, node) if intrinsic_name(c) == "if_then_else"]
    return [term for branch in branches for term in conjuncts(branch.args[0])]


def _cuts(store: tirx.Stmt, column: Var, extent: int) -> list[int]:
    """Where a concat or a padding changes its source. Between cuts no lane needs a branch."""
    analyzer, cuts = Analyzer(), {0, extent}
    for condition in _conditions(store):
        if variables(condition) == {column}:

            def holds(index: int, condition: Expr = condition) -> Extent:
                return plain(analyzer.simplify(substitute(condition, {column: index})))

            first = holds(0)
            cuts.add(bisect.bisect(range(extent), False, key=lambda i: holds(i) != first))
    return sorted(cuts)


def _period(store: tirx.Stmt, column: Var, extent: Extent) -> int:
    """A shuffle interleaves this many sources along the last axis."""
    periods = {plain(mod.b) for mod in find_all(tirx.FloorMod, store) if mod.a.same_as(column)}
    periods = {p for p in periods if isinstance(p, int) and 1 < p <= _LONGEST_PERIOD}
    return min((p for p in periods if isinstance(extent, int) and extent % p == 0), default=1)


def _longest_rows(nest: Nest) -> tuple[tirx.Stmt, Extents]:
    """The store, with as many of the last axes made one as all its buffers allow."""
    store, axes = nest.store({axis: axis for axis in nest.axes}), list(nest.axes.items())
    for first in range(len(axes) - 1):
        last, column = dict(axes[first:]), Var("column", "int64")
        if variables(merged := merge_axes(store, last, column)).isdisjoint(last):
            return merged, dict(axes[:first]) | {column: math.prod(last.values())}
    return store, nest.axes


def _vectors(store: tirx.Stmt, column: Var, start: Extent, length: Extent, lanes: int) -> tirx.Stmt:
    """The last vector overlaps the one before it, so that none is partial."""

    def piece(first: Extent, count: int) -> tirx.Stmt:
        return emit.vector(count, lambda lane: substitute(store, {column: start + first + lane}))

    if isinstance(length, int) and length <= lanes:
        return piece(0, length) if length else emit.sequence([])
    is_even = isinstance(length, int) and length % lanes == 0
    whole = emit.loop(
        (length + lanes - 1) // lanes,
        lambda i: piece(
            i * lanes if is_even else tirx.min(i * lanes, int64(length - lanes)), lanes
        ),
    )
    if isinstance(length, int):
        return whole
    # Told that a short extent is zero, TVM's simplifier would fail on a division by it.
    short = emit.loop(length, lambda i: piece(i, 1))
    return emit.named([length - lanes], lambda spare: tirx.IfThenElse(spare[0] >= 0, whole, short))


def _interleaves_planes(nest: Nest) -> bool:
    """Whether it makes a short last axis of an operand's rows, as an image's colours come last."""
    *outer, column = nest.axes
    count = nest.axes[column]
    if not outer or not isinstance(count, int) or not 1 < count <= _MOST_PLANES:
        return False
    if not isinstance(nest.axes[outer[-1]], int) and _conditions(nest.value):
        return False  # no cuts would take the guards out of the loop
    used = (variables(load.indices[-1:]) for load in find_all(Load, nest.value))
    return any(outer[-1] in each and column not in each for each in used)


def _plane_loops(nest: Nest) -> tirx.Stmt:
    """LLVM vectorizes along the rows, and turns the unrolled stores into shuffles."""
    *outer, along, column = nest.axes
    store, extent = nest.store({axis: axis for axis in nest.axes}), nest.axes[along]
    cuts: Sequence[Extent] = _cuts(store, along, extent) if isinstance(extent, int) else [0, extent]

    def row(indices: list[Expr]) -> tirx.Stmt:
        def pixel(i: Expr) -> tirx.Stmt:
            own = substitute(store, dict(zip([*outer, along], [*indices, i], strict=True)))
            planes = range(fixed(nest.axes[column]))
            return emit.sequence(_vectors(own, column, plane, 1, 1) for plane in planes)

        return emit.sequence(emit.loop(b - a, pixel, start=a) for a, b in itertools.pairwise(cuts))

    return emit.threads([nest.axes[axis] for axis in outer], nest.work, row)


def elementwise_loops(nest: Nest, machine: Machine) -> tirx.Stmt:
    if not nest.axes:
        return emit.vector(1, lambda _: nest.store({}))
    lanes = machine.lanes(nest.buffer.dtype)
    if (squares := transposing_loops(nest, lanes)) is not None:
        return squares
    if _interleaves_planes(nest):
        return _plane_loops(nest)
    store, axes = _longest_rows(nest)
    *outer, column = axes
    extent = axes[column]
    period = _period(store, column, extent)
    cuts: Sequence[Extent] = (
        _cuts(store, column, extent) if isinstance(extent, int) else [0, extent]
    )
    is_long = not isinstance(extent, int) or extent > _LONGEST_ROW
    is_lone = (
        all(isinstance(axes[axis], int) for axis in outer)
        and math.prod(axes[axis] for axis in outer) < 8
    )
    parts = (
        (extent + _LONGEST_ROW - 1) // _LONGEST_ROW
        if is_long and is_lone and len(cuts) == 2 and period == 1
        else 1
    )

    def row(indices: list[Expr]) -> tirx.Stmt:
        own = substitute(store, dict(zip(outer, indices, strict=False)))
        if period > 1:  # LLVM turns the unrolled stores into shuffles

            def group(i: Expr) -> tirx.Stmt:
                return emit.sequence(
                    _vectors(own, column, i * period + k, 1, 1) for k in range(period)
                )

            return emit.loop(extent // period, group)
        if not isinstance(parts, int) or parts > 1:
            start = indices[-1] * _LONGEST_ROW
            return _vectors(own, column, start, tirx.min(extent - start, _LONGEST_ROW), lanes)
        return emit.sequence(
            _vectors(own, column, a, b - a, lanes) for a, b in itertools.pairwise(cuts)
        )

    extents = [axes[axis] for axis in outer]
    if is_long or all(isinstance(n, int) for n in extents):
        return emit.threads([*extents, parts], nest.work, row)
    # A task divides by each free extent to find its place, so it takes several short rows.
    *others, count = extents
    many = max(_SHORTEST_TASK // max(extent, 1), 1)

    def rows(indices: list[Expr]) -> tirx.Stmt:
        *place, first = *indices[:-1], indices[-1] * many
        length = tirx.min(int64(count) - first, many) if many > 1 else 1
        return emit.loop(length, lambda i: row([*place, i]), start=first)

    return emit.threads([*others, (count + many - 1) // many], nest.work, rows)
