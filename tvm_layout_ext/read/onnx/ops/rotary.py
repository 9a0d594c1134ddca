"""Rotary embeddings, as ONNX and as ONNX Runtime define them."""

from tvm.relax import Expr, op

from ....ir import extents as ex
from ...parts import moving
from ...parts.attention import by_position, rotated, rows
from ...parts.values import arange, cast, emit, shape_of
from ..node import MICROSOFT, Node, converts, refuse_if


@converts("RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Expr,
    cos: Expr,
    sin: Expr,
    positions: Expr | None = None,
    *,
    interleaved: int = 0,
    num_heads: ex.Extent = 0,
    rotary_embedding_dim: int = 0,
) -> Expr:
    """`x` is `[batch, position, hidden]`, or `[batch, head, position, feature]`."""
    graph, is_flat = node.graph, x.ty.ndim == 3
    heads = by_position(graph, x, num_heads) if is_flat else x
    pairs = ex.simplify((rotary_embedding_dim or shape_of(heads)[3]) // 2)

    def angles(table: Expr) -> Expr:
        table = table if positions is None else rows(graph, table, positions)
        table = moving.cut(graph, table, -1, 0, pairs)
        table = moving.full(graph, [*shape_of(table)[:-1], pairs], table)
        return emit(graph, op.expand_dims(table, -2 if is_flat else -3))

    y = rotated(graph, heads, angles(cos), angles(sin), bool(interleaved))
    return moving.reshape(graph, y, shape_of(x))


@converts("RotaryEmbedding", MICROSOFT)
def rotary_embedding_from_a_start(
    node: Node,
    x: Expr,
    positions: Expr,
    cos: Expr,
    sin: Expr,
    *,
    interleaved: int = 0,
    num_heads: ex.Extent = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Expr:
    """A lone position is that of the first token. Without `num_heads`, the tables tell it."""
    refuse_if(scale != 1, scale=scale)
    refuse_if(is_packed_batching, is_packed_batching=is_packed_batching)
    graph = node.graph
    if positions.ty.ndim < 2:
        first = moving.reshape(graph, cast(graph, positions, "int64"), [1, 1])
        positions = emit(graph, first + arange(graph, shape_of(x)[-2]))
    return rotary_embedding(
        node,
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads or ex.quotient(shape_of(x)[-1:], [2, shape_of(cos)[1]]),
        rotary_embedding_dim=rotary_embedding_dim,
    )
