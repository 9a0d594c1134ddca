"""Non-maximum suppression. TVM's pads its result, and takes only constant thresholds."""

from tvm import relax, te, tirx
from tvm.ir import Expr, Var
from tvm.relax import op

from ...ir.tensor import int64
from ...kernel import emit as loops
from ...simplify.builder import Builder
from . import moving
from .values import emit, extents, shape_of


def _overlaps(boxes: Var, image: Expr, a: Expr, b: Expr, limit: Expr) -> Expr:
    def side(box: Expr, axis: int) -> Expr:
        return boxes[image, box, axis + 2] - boxes[image, box, axis]

    def shared(axis: int) -> Expr:
        low = tirx.max(boxes[image, a, axis], boxes[image, b, axis])
        return tirx.max(tirx.min(boxes[image, a, axis + 2], boxes[image, b, axis + 2]) - low, 0)

    both = shared(0) * shared(1)
    return both / (side(a, 0) * side(a, 1) + side(b, 0) * side(b, 1) - both) > limit


def _select(inputs: list[Var], outputs: list[Var]) -> tirx.Stmt:
    boxes, scores, order, most, overlap, least_score = inputs
    # The counts are of all rows, of those before this class, and of the boxes that cover this one.
    rows, counts = outputs
    total, first, covering = (counts[index] for index in range(3))

    def one_class(at: list[Expr]) -> tirx.Stmt:
        def candidate(rank: Expr) -> tirx.Stmt:
            box = loops.load(order, [*at, rank])

            def compare(row: Expr) -> tirx.Stmt:
                is_covered = _overlaps(boxes, at[0], box, rows[first + row, 2], overlap[()])
                return loops.store(counts, [2], covering + is_covered.astype("int64"))

            keep = [
                loops.store(rows, [total, column], value) for column, value in enumerate([*at, box])
            ]
            steps = [
                loops.store(counts, [2], int64(0)),
                loops.loop(total - first, compare),
                loops.when(
                    [covering < 1], loops.sequence([*keep, loops.store(counts, [0], total + 1)])
                ),
            ]
            is_wanted = [total - first < most[()], loops.load(scores, [*at, box]) > least_score[()]]
            return loops.when(is_wanted, loops.sequence(steps))

        return loops.sequence(
            [loops.store(counts, [1], total), loops.loop(scores.shape[2], candidate)]
        )

    return loops.sequence(
        [loops.store(counts, [0], int64(0)), loops.loops(list(scores.shape)[:2], one_class)]
    )


def suppress(
    graph: Builder, boxes: relax.Expr, scores: relax.Expr, *limits: relax.Expr
) -> relax.Expr:
    """Rows of image, class and box. A box is its low corner, then its high one.

    `limits` are the most boxes of a class, their largest overlap, and the score to exceed.
    """

    def kernel(*inputs: te.Tensor) -> list[te.Tensor]:
        images, classes, count = inputs[1].shape
        shapes = [[images * classes * count, int64(3)], [int64(3)]]
        return loops.extern("suppress", inputs, [(shape, "int64") for shape in shapes], _select)

    images, _, count = shape_of(scores)
    boxes = moving.full(graph, [images, count, 4], boxes)
    order = emit(graph, op.argsort(scores, 2, True, "int64"))
    results = graph.emit(
        graph.module.call_te(kernel, boxes, scores, order, *limits, primfunc_name_hint="suppress")
    )
    rows, counts = (emit(graph, relax.TupleGetItem(results, index)) for index in (0, 1))
    return moving.between(graph, rows, 0, 0, extents(graph, counts)[0])
