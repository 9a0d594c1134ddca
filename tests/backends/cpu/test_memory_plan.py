"""Tensors share a few blocks, whatever their extents, and never one that is still in use."""

import collections

import numpy as np
import onnxruntime
from compiling import UNOPTIMIZED
from onnx_models import model
from support import Graph, assert_close, calls, symbol
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.runtime.runner import Runner


def lowered(graph, until=None):
    return pipeline.run(graph.mod, pipeline.Job.of(None, None, target=UNOPTIMIZED), until)


def layers(count):
    def body(g):
        x = g.given(g.random(5, 8), [n := symbol("n"), 8])
        for _ in range(count):
            pairs = op.reshape(op.matmul(x, g.const(8, 16)), (2 * n, 8))
            x = g.emit(x + op.matmul(op.reshape(op.cumsum(pairs, 0), (n, 16)), g.const(16, 8)))
        return x

    return Graph(body)


def test_more_layers_cost_the_virtual_machine_only_their_kernels():
    def chores(graph):
        mod, steps = lowered(graph), collections.Counter()
        for binding in mod["main"].body.blocks[0].bindings:
            callee = getattr(binding.value, "op", None)
            if callee not in mod.functions:
                steps[str(callee)] += 1
        return steps

    assert chores(layers(8)) == chores(layers(12))


def test_only_one_block_grows_with_the_square_of_a_length():
    def body(g):
        x = g.given(g.random(5, 32), [symbol("n"), 32])  # a square at the size hint
        for count in range(1, 4):
            x = g.emit(op.matmul(op.matmul(x, op.permute_dims(x)), x))
            for _ in range(count):
                x = g.emit(op.cumsum(x, 1))
        return x

    blocks = calls(lowered(Graph(body), "memory"), "memory.alloc_storage")
    assert sum("n * n" in str(block.args[0]) for block in blocks) == 1


def test_views_branches_and_sizes_from_data_keep_their_values():
    nodes = """a = CumSum (x, zero)  kept = Reshape (a, flat)
        b = CumSum (a, one)  c = CumSum (b, zero)  d = CumSum (c, one)
        left, right = Split <axis = 1, num_outputs = 2> (d)
        some = Slice (left, begin, end)  e = CumSum (some, zero)  f = CumSum (e, one)
        chosen = If <then_branch = t () => (float[?,2] u) {
                         p = CumSum (right, zero) q = CumSum (p, one) r = CumSum (q, zero)
                         u = Add (r, left) },
                     else_branch = s () => (float[?,2] v) { v = Identity (f) }> (flag)
        g = CumSum (x, one)  h = CumSum (g, zero)  i = CumSum (f, zero)  j = CumSum (chosen, one)
        late = CumSum (kept, zero)  view = Reshape (h, flat)"""
    constants = {"zero": np.int64(0), "one": np.int64(1), "flat": np.int64([-1])}
    inputs = "float[n,4] x, int64[1] begin, int64[1] end, bool flag"
    outputs = "float[?] late, float[?] view, float[?,2] i, float[?,2] j"
    net = model(inputs, outputs, nodes, **constants)
    mod, peer = tle.load(net), onnxruntime.InferenceSession(net.SerializeToString())
    run, results = Runner(mod, tle.compile(mod, UNOPTIMIZED)), []
    for rows, end, flag in (3, 2, True), (700, 600, False), (1, 0, False), (2000, 5, True):
        x = np.random.default_rng(rows).uniform(-1, 1, (rows, 4)).astype("float32")
        feed = {"x": x, "begin": np.int64([0]), "end": np.int64([end]), "flag": np.array(flag)}
        results.append((run(feed), peer.run(None, feed)))
    for got, want in results:
        assert_close(got, want)
