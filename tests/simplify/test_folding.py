"""Folding gives what the kernels would have computed."""

import numpy as np
import pytest
import tvm
from support import Graph, assert_close, calls
from tvm import relax
from tvm.relax import const, op

import tvm_layout_ext as tle
from tvm_layout_ext.ir.evaluate import EVALUATED
from tvm_layout_ext.runtime.runner import Runner


def _shape(*extents):
    return relax.ShapeExpr(extents)


# name: the call, on a matrix of two rows and one of positive numbers
FOLDED = {
    **{
        name: lambda a, b, name=name: getattr(op, name)(a)
        for name in "abs negative flatten prod sum max min".split()
    },
    **{
        name: lambda a, b, name=name: getattr(op, name)(b.astype("float32"))
        for name in "ceil floor sqrt cos sin exp log isnan".split()
    },
    **{
        name: lambda a, b, name=name: getattr(op, name)(a, b)
        for name in """add subtract multiply divide floor_divide floor_mod mod maximum minimum equal
        not_equal less less_equal greater greater_equal""".split()
    },
    **{
        name: lambda a, b, name=name: getattr(op, name)(op.less(a, b), op.less(b, a * a))
        for name in ("logical_and", "logical_or")
    },
    "bitwise_xor": lambda a, b: op.bitwise_xor(a.astype("int8"), b.astype("int8")),
    "logical_not": lambda a, b: op.logical_not(op.less(a, b)),
    "power": lambda a, b: op.power(b.astype("float32"), a.astype("float32")),
    "astype": lambda a, b: relax.Tuple([a.astype(dtype) for dtype in ("int32", "bool", "float16")]),
    "clip": lambda a, b: op.clip(a, -2, 4),
    "where": lambda a, b: op.where(op.less(a, b), a, b),
    "arange": lambda a, b: relax.Tuple(
        [op.arange(-3, 8, 2, "int32"), op.arange(0, 3, 1, "float32")]
    ),
    "broadcast_to": lambda a, b: op.broadcast_to(a, (4, 2, 3)),
    "concat": lambda a, b: op.concat([a, b], -1),
    "stack": lambda a, b: op.stack([a, b], 1),
    "split": lambda a, b: op.split(a, [1], 1),
    "flip": lambda a, b: op.flip(a, 1),
    "full": lambda a, b: op.full((2, 2), const(2.5), "int32"),
    "ones": lambda a, b: op.ones((2,), "bool"),
    "zeros": lambda a, b: op.zeros((2,), "int8"),
    "permute_dims": lambda a, b: op.permute_dims(a),
    "reshape": lambda a, b: op.reshape(a, (3, 2)),
    "expand_dims": lambda a, b: op.expand_dims(a, [0, -1]),
    "squeeze": lambda a, b: op.squeeze(op.expand_dims(a, 0)),
    "shape_to_tensor": lambda a, b: op.shape_to_tensor(_shape(4, 5)),
    "strided_slice": lambda a, b: op.strided_slice(a, [1, 0], [9, -1], [-9, 5], [-2, 1]),
    "take": lambda a, b: relax.Tuple(
        [op.take(a, const([-4, 1, 7]), 1, mode) for mode in ("clip", "wrap")]
    ),
    "tile": lambda a, b: op.tile(a, [2, 1, 2]),
}


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_folding_agrees_with_tvm(dtype):
    assert {f"relax.{name}" for name in FOLDED} == EVALUATED
    arrays = [
        np.array(x).astype(dtype)
        for x in ([[-7.5, 0, 3.25], [8, -2, 5]], [[2, 3.5, 3.25], [3, 4, 2.5]])
    ]

    def results(g, operands):
        return [g.emit(function(*operands)) for function in FOLDED.values()]

    want = Graph(lambda g: results(g, list(map(g.given, arrays)))).run()
    folded = tle.optimize(Graph(lambda g: results(g, list(map(const, arrays)))).mod)
    assert not calls(folded, *FOLDED)
    assert_close(Runner(folded)([]), want, 1e-6)


def test_what_does_not_fold():
    def body(g):
        spread = g.input(600, 600) + op.broadcast_to(g.const(600), (600, 600))
        return [g.emit(spread), g.emit(op.take(g.const(3), const([0, 5]), 0, "nan"))]

    graph = Graph(body)
    assert len(tvm.ir.save_json(tle.optimize(graph.mod))) < 100_000
    assert np.isnan(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs)[1]).tolist() == [
        False,
        True,
    ]
