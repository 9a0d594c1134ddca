"""A norm or a softmax takes each short row through all its passes at once."""

import pytest
from blocks import AVX2
from support import Graph, assert_close, symbol
from tvm import tirx
from tvm.relax.op import nn

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.kernel.stages import find_all
from tvm_layout_ext.runtime.runner import Runner


def norm(g, x):
    size = int(x.ty.shape[-1])
    return nn.layer_norm(x, g.const(size), g.const(size), [-1])


def test_values():
    def body(g):
        free = g.given(g.random(2, 3, 21), [symbol("b"), symbol("n"), 21])
        cube = g.input(16, 16, 16)
        return [norm(g, free), norm(g, g.input(1, 5)), *(nn.softmax(cube, a) for a in (1, 2))]

    graph = Graph(body)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


@pytest.mark.parametrize(
    ("body", "is_one_pass"),
    [(norm, True), (lambda _, x: nn.softmax(x), True), (lambda _, x: nn.softmax(x, 0), False)],
)
def test_the_threads_are_woken_once(body, is_one_pass):
    graph = Graph(lambda g: body(g, g.input(256, 256)))
    mod = pipeline.run(graph.mod, pipeline.Job.of("channels_last", None, AVX2), "schedule")
    (kernel,) = (f for f in mod.functions.values() if isinstance(f, tirx.PrimFunc))
    loops = [x for x in find_all(tirx.For, kernel.body) if x.kind == tirx.ForKind.PARALLEL]
    assert (len(loops) == 1) == is_one_pass
