"""A cache of keys or values, as `[batch, head, slot, feature]`."""

from tvm.relax import Expr, op

from ...ir.extents import Extent
from ...plugin.ops.cache import call as write_cache
from ...simplify.builder import Builder
from . import moving
from .values import emit, shape_of


def gathered(graph: Builder, cache: Expr, slots: Expr) -> Expr:
    """Each row of the batch picks its own `slots`, which are `[batch, slot]`."""
    shape = [*shape_of(cache)[:2], shape_of(slots)[1], 1]
    indices = moving.full(graph, shape, op.expand_dims(slots, [1, 3]))
    return emit(graph, op.gather_nd(cache, indices, batch_dims=2))


def written(graph: Builder, past: Expr | None, new: Expr, starts: Expr, length: Extent) -> Expr:
    """See `write_cache`. Without a past, the starts are zero."""
    batch, heads, _, features = shape_of(new)
    if past is not None:
        past = moving.full(graph, [batch, heads, shape_of(past)[2], features], past)
    return emit(graph, write_cache(new if past is None else past, new, starts, length))
