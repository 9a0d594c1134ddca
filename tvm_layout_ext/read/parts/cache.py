"""A cache of keys or values, as `[batch, head, slot, feature]`."""

from tvm.relax import Expr, op

from ...ir.extents import Extent
from ...simplify.builder import Builder
from . import moving
from .values import arange, emit, like, scalar, shape_of


def gathered(graph: Builder, cache: Expr, slots: Expr) -> Expr:
    """Each row of the batch picks its own `slots`, which are `[batch, slot]`."""
    shape = [*shape_of(cache)[:2], shape_of(slots)[1], 1]
    indices = moving.full(graph, shape, op.expand_dims(slots, [1, 3]))
    return emit(graph, op.gather_nd(cache, indices, batch_dims=2))


def written(graph: Builder, past: Expr | None, new: Expr, starts: Expr, length: Extent) -> Expr:
    """`length` slots: those of `past` up to each row's start, then `new`, then zeros.

    `starts` is `[batch, 1]`, in int64. What `past` holds from there on is never read.
    """
    batch, heads, count, features = shape_of(new)
    held = 0 if past is None else shape_of(past)[2]
    parts = [] if past is None else [moving.full(graph, [batch, heads, held, features], past)]
    parts += [new, moving.full(graph, [batch, heads, 1, features], like(new, 0))]
    slots = arange(graph, length)
    later = op.minimum(slots - starts, scalar(graph, count)) + scalar(graph, held)
    sources = emit(graph, op.where(op.less(slots, starts), slots, later))
    return gathered(graph, emit(graph, op.concat(parts, 2)), sources)
