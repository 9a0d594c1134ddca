"""An operand that is read across its rows is transposed in registers."""

import pytest
from blocks import AVX2
from support import Graph, assert_close, symbol
from tvm import tirx
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.kernel.stages import find_all
from tvm_layout_ext.runtime.runner import Runner


def turned(x):
    return op.permute_dims(x, [0, 2, 1])


def test_values():
    def body(g):
        free = g.given(g.random(3, 9, 5), [symbol("n"), 9, 5])
        return [
            turned(g.input(2, 19, 37)),
            turned(g.input(16, 16, 16)) + op.permute_dims(g.input(16, 16, 16), [2, 1, 0]),
            op.exp(turned(free)) * g.input(5, 9),
            turned(g.given(g.rng.integers(-9, 9, (1, 8, 11), "int32"))),
            turned(g.input(1, 6, 8)) > g.const(8, 1),
        ]

    graph = Graph(body)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


@pytest.mark.parametrize(("rows", "is_shuffled"), [(8, True), (3, False)])
def test_a_square_needs_some_rows(rows, is_shuffled):
    graph = Graph(lambda g: turned(g.input(2, rows, 12)))
    mod = pipeline.run(graph.mod, pipeline.Job.of("channels_last", None, AVX2), "schedule")
    (kernel,) = (f for f in mod.functions.values() if isinstance(f, tirx.PrimFunc))
    assert bool(find_all(tirx.Shuffle, kernel.body)) == is_shuffled
