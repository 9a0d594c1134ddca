"""Operators move to where their kernels are fast."""

import tvm
from support import Graph, assert_close, calls
from tvm.relax import op
from tvm.relax.op import nn
from tvm.script import relax as R

import tvm_layout_ext as tle
from tvm_layout_ext.backends.cpu.rewrites.arranging import arrange
from tvm_layout_ext.runtime.runner import Runner


def assert_becomes(before, after):
    arranged = arrange(tvm.IRModule({"main": before}))["main"]
    tvm.ir.assert_structural_equal(arranged, after)


def test_an_activation_joins_its_product():
    @R.function(private=True)
    def before(x: R.Tensor((2, 3, 4), "float32"), w: R.Tensor((4, 5), "float32")):
        with R.dataflow():
            rows = R.reshape(R.matmul(x, w), (6, 5))
            y = R.multiply(rows, R.sigmoid(rows))
            R.output(y)
        return y

    @R.function(private=True)
    def after(x: R.Tensor((2, 3, 4), "float32"), w: R.Tensor((4, 5), "float32")):
        with R.dataflow():
            product = R.matmul(x, w)
            y = R.reshape(R.multiply(product, R.sigmoid(product)), (6, 5))
            R.output(y)
        return y

    assert_becomes(before, after)


def test_a_pool_gets_its_channels_last():
    @R.function(private=True)
    def before(x: R.Tensor((1, 8, 9), "float32")):
        with R.dataflow():
            y = R.nn.max_pool1d(x, 3, 2)
            R.output(y)
        return y

    @R.function(private=True)
    def after(x: R.Tensor((1, 8, 9), "float32")):
        with R.dataflow():
            pooled = R.nn.max_pool1d(R.permute_dims(x, [0, 2, 1]), 3, 2, layout="NWC")
            y = R.permute_dims(pooled, [0, 2, 1])
            R.output(y)
        return y

    assert_becomes(before, after)


def viewed(g, shape):
    return g.emit(op.reshape(op.matmul(g.input(4, 4, 3), g.const(3, 4)), shape))


def near_misses(g):
    return [
        viewed(g, (16, 4)) + g.const(16, 1),
        viewed(g, (8, 8)) + g.const(8),
        viewed(g, (64, 1)) + g.const(4),
        viewed(g, (16, 4)) + g.input(16, 4),
        op.exp(op.reshape(g.input(4, 4), (16,))),
        nn.max_pool2d(g.input(1, 3, 5, 5), 2),
    ]


def test_near_misses_stay():
    mod = Graph(near_misses).mod
    tvm.ir.assert_structural_equal(arrange(mod), mod)


def test_values():
    def body(g):
        scaled = viewed(g, (16, 4)) * g.const(1, 4) + g.const(1, 1)
        return [
            nn.relu(op.reshape(scaled, (2, 32))),
            nn.avg_pool2d(g.input(2, 5, 6, 7), (3, 2), (1, 2), (1, 0, 1, 1)),
            nn.max_pool3d(g.input(4, 4, 4, 4, 4), (1, 2, 3)),
        ]

    graph = Graph(body)
    assert len(calls(arrange(graph.mod), "reshape")) == 1
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())
