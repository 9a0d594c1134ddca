"""With free extents, a reshape fuses as a fixed one does, or else costs no kernel."""

import numpy as np
import onnxruntime
from compiling import UNOPTIMIZED
from onnx_models import model
from support import Graph, assert_close, calls, copies, symbol
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.runtime.runner import Runner


def test_a_shuffle_is_one_kernel_and_other_reshapes_are_views():
    def body(g):
        n, m = symbol("n"), symbol("m")
        x, y = (g.given(g.random(3, 6, 5, 4), [n, 6, m, 4]) for _ in range(2))
        pairs = op.reshape(op.concat([x, y], 3), (n, 2, 3, m, 2, 4))
        shuffled = op.reshape(op.permute_dims(pairs, (0, 2, 1, 3, 5, 4)), (n, 6, m, 8))
        lone = op.expand_dims(op.reshape(x, (n, 3, 2, m, 4)), 1)
        crossing = op.reshape(y, (n, 4, m, 6)), op.reshape(y, (n * 6, m * 4))
        return [g.emit(z) for z in (shuffled, lone, *crossing)]

    graph = Graph(body)
    viewed = pipeline.run(graph.mod, pipeline.Job.of(None, None, target=UNOPTIMIZED), "views")
    assert len(calls(viewed, "call_tir")) == 1
    x, y = graph.inputs
    pairs = np.concatenate([x, y], 3).reshape(3, 2, 3, 5, 2, 4).transpose(0, 2, 1, 3, 5, 4)
    want = [pairs.reshape(3, 6, 5, 8), x.reshape(3, 1, 3, 2, 5, 4), y.reshape(3, 4, 5, 6)]
    got = Runner(graph.mod, tle.compile(graph.mod, UNOPTIMIZED))(graph.inputs)
    assert_close(got, [*want, y.reshape(18, 20)], 0)


def test_a_size_that_an_exporter_spells_its_own_way_costs_no_copy():
    nodes = """a = Conv <strides = [2], pads = [1, 1]> (x, w)
        length = Shape <start = 2> (x)  less = Sub (length, one)  half = Div (less, two)
        size = Add (half, one)
        apart = Concat <axis = 0> (one, two, two, size)  whole = Concat <axis = 0> (one, four, size)
        b = Reshape (a, apart)  c = Transpose <perm = [0, 2, 1, 3]> (b)  d = Reshape (c, whole)
        y = Conv <pads = [1, 1]> (d, w)"""
    numbers = {name: np.int64([n]) for name, n in {"one": 1, "two": 2, "four": 4}.items()}
    weight = np.random.default_rng(0).standard_normal((4, 4, 3), dtype="float32")
    net = model("float[1,4,n] x", "float[1,4,?] y", nodes, w=weight, **numbers)
    mod = tle.load(net)
    assert len(copies(tle.optimize(mod))) == 3  # the two ends, and the shuffle itself
    run = Runner(mod, tle.compile(mod, UNOPTIMIZED))
    peer = onnxruntime.InferenceSession(net.SerializeToString())
    for length in 1, 6, 9:
        feed = {"x": np.arange(4 * length, dtype="float32").reshape(1, 4, length)}
        assert_close(run(feed), peer.run(None, feed))
