"""The parts of a concat are written where they belong, unless someone else needs them apart."""

import numpy as np
import pytest
from compiling import UNOPTIMIZED
from onnx_models import model
from support import Graph, assert_close, symbol
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.ir.bindings import all_bindings
from tvm_layout_ext.runtime.runner import Runner


def launches(graph):
    job = pipeline.Job.of("channels_last", None, target=UNOPTIMIZED)
    values = (b.value for b in all_bindings(pipeline.run(graph.mod, job, "memory")["main"]))
    callees = (getattr(value, "op", None) for value in values)
    return [x.name_hint for x in callees if isinstance(x, relax.GlobalVar)]


def copies(graph):
    return sum("concat" in name for name in launches(graph))


def conv(g, x, channels, size=1, groups=1, padding=None):
    weight = g.const(size, size, int(x.ty.shape[3]) // groups, channels)
    padding = size // 2 if padding is None else padding
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    return g.emit(nn.relu(nn.conv2d(x, weight, padding=padding, groups=groups, **layouts)))


def image(g, is_free):
    return g.given(g.random(2, 6, 9, 8), [*(map(symbol, "nhw") if is_free else (2, 6, 9)), 8])


def branches(g, is_free):
    x = image(g, is_free)
    pooled = nn.max_pool2d(x, 3, padding=1, layout="NHWC")
    return op.concat([conv(g, x, 24), pooled, conv(g, x, 9, 3)], 3)


def chain(g, is_free):
    """Each part has another reader, and the first concat is a part of the second."""
    a = conv(g, image(g, is_free), 20)
    b = conv(g, a, 20, 3, groups=20)
    inner = g.emit(op.concat([a, b, conv(g, b, 8, 3)], 3))
    return op.concat([inner, conv(g, inner, 16)], 3)


def along_rows(g, is_free):
    n, m = map(symbol, "nm") if is_free else (40, 33)
    x, y = g.given(g.random(2, 40, 8), [2, n, 8]), g.given(g.random(2, 33, 8), [2, m, 8])
    weight = g.const(8, 24)
    return op.concat([op.matmul(x, weight), op.matmul(y, weight), op.matmul(x, g.const(8, 24))], 1)


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
def test_parts_are_written_in_place(is_free):
    graph = Graph(lambda g: [g.emit(f(g, is_free)) for f in (branches, chain, along_rows)])
    assert copies(graph) == 0
    got = Runner(graph.mod, tle.compile(graph.mod, UNOPTIMIZED))(graph.inputs)
    assert_close(got, graph.run())


def test_parts_that_must_stay_apart_are_copied():
    def body(g):
        x = image(g, is_free=False)
        placed, returned, later, windowed = (conv(g, x, 8) for _ in range(4))
        unpadded = conv(g, windowed, 8, 3, padding=0)  # reads three pixels as one run
        parts = [x, placed, returned, later, windowed, placed, op.flip(x, 1)]
        joined = g.emit(op.concat(parts, 3))
        return [joined, returned, unpadded, g.emit(conv(g, joined, 8) + later)]

    graph = Graph(body)
    assert copies(graph) == 1
    got = Runner(graph.mod, tle.compile(graph.mod, UNOPTIMIZED))(graph.inputs)
    assert_close(got, graph.run())


def test_bytes_are_joined_in_place_by_one_kernel_for_all_places():
    def body(g):
        scale, zero = relax.const(0.05), relax.const(128, "uint8")
        x = g.input(64, 8)
        sums = [op.matmul(x, relax.const(np.eye(8, 40, k, "float32"))) for k in range(3)]
        return op.concat([op.quantize(y, scale, zero, out_dtype="uint8") for y in sums], 1)

    graph = Graph(body)
    assert len(names := launches(graph)) == 3 and len(set(names)) == 1
    (got,) = Runner(graph.mod, tle.compile(graph.mod, UNOPTIMIZED))(graph.inputs)
    sums = np.hstack([graph.inputs[0] @ np.eye(8, 40, k, "float32") for k in range(3)])
    np.testing.assert_array_equal(got, np.rint(sums / np.float32(0.05)) + 128)


def test_a_part_is_not_written_before_the_size_of_the_whole_is_known():
    nodes = """early = MatMul (x, w)  some = Slice (x, begin, end)  late = MatMul (some, w)
        y = Concat <axis = 0> (early, late)"""
    w = np.random.default_rng(0).standard_normal((8, 32), dtype="float32")
    mod = tle.load(model("float[n,8] x, int64[1] begin, int64[1] end", "float[?,32] y", nodes, w=w))
    run, x = Runner(mod, tle.compile(mod, UNOPTIMIZED)), np.eye(40, 8, dtype="float32")
    for rows, end in (40, 7), (5, 0), (0, 0):
        got = run([x[:rows], np.int64([0]), np.int64([end])])
        assert_close(got, [np.vstack([x[:rows] @ w, x[:end] @ w])])
