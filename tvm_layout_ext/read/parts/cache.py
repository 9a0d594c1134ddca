"""A cache of keys or values, as `[batch, head, slot, feature]`."""

import tvm_ffi
from tvm.relax import Expr, op

from ...ir.extents import Extent, equal, shape_expr
from ...plugin.ops.cache import call as write_cache
from ...simplify.builder import Builder
from . import moving
from .values import arange, cast, emit, like, scalar, shape_of


def gathered(graph: Builder, cache: Expr, slots: Expr) -> Expr:
    """Each row of the batch picks its own `slots`, which are `[batch, slot]`."""
    shape = [*shape_of(cache)[:2], shape_of(slots)[1], 1]
    indices = moving.full(graph, shape, op.expand_dims(slots, [1, 3]))
    return emit(graph, op.gather_nd(cache, indices, batch_dims=2))


def encoded(graph: Builder, steps: Expr, bits: int) -> Expr:
    """Whole numbers as int8, or in pairs of 4 bits that count from -8, the first one low."""
    if bits != 4:
        return cast(graph, op.clip(steps, -128, 127), "int8")
    *outer, features = shape_of(steps := emit(graph, steps))
    codes = emit(graph, op.clip(steps, -8, 7) + like(steps, 8))
    pairs = moving.reshape(graph, codes, [*outer, features // 2, 2])
    return cast(graph, op.sum(pairs * like(steps, [1, 16]), -1), "uint8")


def decoded(graph: Builder, cache: Expr, bits: int) -> Expr:
    if bits != 4:
        return cast(graph, cache, "float32")
    *outer, pairs = shape_of(cache)
    codes = op.right_shift(op.expand_dims(cache, -1), like(cache, [0, 4]))
    steps = cast(graph, op.bitwise_and(codes, like(cache, 15)), "float32")
    return moving.reshape(graph, emit(graph, steps - like(steps, 8)), [*outer, pairs * 2])


def written(
    graph: Builder,
    past: Expr | None,
    new: Expr,
    starts: Expr,
    length: Extent,
    used: Extent | None = None,
) -> Expr:
    """See `write_cache`. Without a past, the starts are zero."""
    past, new = emit(graph, new if past is None else past), emit(graph, new)
    for axis, what in (0, "batch"), (1, "heads"), (3, "head size"):
        fits = equal(shape_of(past)[axis], shape_of(new)[axis])
        graph.assert_that(fits, f"the cache and the new keys or values differ in their {what}")
    used = length if used is None else used
    sizes = graph.once(
        (written, tvm_ffi.structural_hash(shape_expr([length, used]))),
        lambda: (arange(graph, length), scalar(graph, used)),
    )
    return emit(graph, write_cache(past, new, starts, *sizes))
