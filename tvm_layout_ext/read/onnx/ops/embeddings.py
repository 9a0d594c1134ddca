"""ONNX Runtime's first layer of BERT: three embeddings, their sum, and its norm."""

from collections.abc import Callable, Sequence

from tvm.relax import Expr, op

from ....simplify.builder import Builder
from ...parts import moving
from ...parts.values import arange, cast, computing_type, constant, dtype_of, emit, like, shape_of
from ..node import MICROSOFT, Node, converts
from .norms import normalized
from .quantized import dequantize


def _summed(
    graph: Builder,
    ids: Sequence[Expr | None],
    tables: Sequence[Expr | None],
    widen: Callable[[int, Expr], Expr],
) -> Expr:
    """Of words, positions and segments. Only the rows that are looked up are widened."""
    words, positions, segments = ids
    positions = arange(graph, shape_of(words)[1]) if positions is None else positions
    word, position, *segment = (
        widen(index, emit(graph, op.take(tables[index], at, 0)))
        for index, at in enumerate([words, positions, segments])
        if at is not None
    )
    return emit(graph, sum(segment, word + position))


def _lengths(graph: Builder, words: Expr, mask: Expr | None) -> Expr:
    if mask is None:
        return moving.full(graph, shape_of(words)[:1], constant(0, "int32"))
    counts = op.sum(cast(graph, op.equal(mask, like(mask, 1)), "int32"), 1)
    return moving.full(graph, shape_of(words)[:1], counts)


@converts("EmbedLayerNormalization", MICROSOFT)
def embeddings(
    node: Node,
    words: Expr,
    segments: Expr | None,
    word_table: Expr,
    position_table: Expr,
    segment_table: Expr | None,
    scale: Expr,
    bias: Expr,
    mask: Expr | None = None,
    positions: Expr | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # it only tells whether the lengths are an output
) -> tuple[Expr, ...]:
    graph, tables = node.graph, [word_table, position_table, segment_table]
    total = _summed(
        graph, [words, positions, segments], tables, lambda _, x: cast(graph, x, computing_type(x))
    )
    y = normalized(graph, total, scale, bias, epsilon)
    y, total = (cast(graph, x, dtype_of(word_table)) for x in (y, total))
    return y, _lengths(graph, words, mask), total


@converts("QEmbedLayerNormalization", MICROSOFT)
def quantized_embeddings(
    node: Node, words: Expr, segments: Expr | None, *inputs: Expr, epsilon: float = 1e-12
) -> tuple[Expr, ...]:
    """Three tables and the norm's two weights, the mask, and then their scales and zero points."""
    weights, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]

    def widen(index: int, x: Expr) -> Expr:
        return dequantize(node, x, scales[index], zeros[index])

    total = _summed(node.graph, [words, None, segments], weights, widen)
    y = normalized(node.graph, total, widen(3, weights[3]), widen(4, weights[4]), epsilon)
    return y, _lengths(node.graph, words, mask)
