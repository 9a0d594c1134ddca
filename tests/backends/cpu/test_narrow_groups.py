"""Grouped convolutions in which one vector holds the outputs of whole groups."""

import numpy as np
import pytest
from blocks import AVX2, AVX512, NEON
from compiling import run_for
from emulation import arm
from support import Graph, assert_close, symbol
from tvm import relax, tirx
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.backends.cpu.machine import host_target
from tvm_layout_ext.kernel.stages import find_all
from tvm_layout_ext.runtime.runner import Runner


def test_values():
    def body(g):
        free = g.given(g.random(2, 12, 3, 5), [symbol("n"), 12, symbol("h"), symbol("w")])
        spoilt = g.random(1, 16, 4, 4)
        spoilt[0, 5] = np.nan  # which the other groups must not see
        return [
            g.conv((1, 20, 3, 19), 20, 3, groups=5, padding=1) + g.const(20, 1, 1),
            g.conv((1, 24, 5, 6), 24, 3, groups=3, strides=2, padding=(0, 1, 1, 2)),
            g.conv((1, 6, 7), 32, 2, groups=2, dilation=2),
            g.conv((1, 34, 2, 3, 2), 17, 2, groups=17),
            g.conv(free, 6, 3, groups=3, padding=1),
            g.conv(op.exp(g.input(1, 9, 1, 1)), 18, groups=9),
            g.conv(op.exp(g.input(1, 9, 2, 3)), 18, groups=9),
            g.conv(g.given(spoilt), 16, groups=4),
        ]

    graph = Graph(body)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


@pytest.mark.parametrize(
    "target",
    [host_target(), AVX2, pytest.param(arm("dotprod"), marks=pytest.mark.arm)],
    ids=["host", "AVX2", "Arm"],
)
def test_bytes_sum_exactly(target):
    def body(g):
        def conv(groups, inputs, outputs, zero, **attrs):
            x = g.given(g.rng.integers(0, 256, (1, groups * inputs, 3, 9), "uint8"))
            weight = g.rng.integers(-128, 128, (groups * outputs, inputs, 2, 3), "int32")
            centred = op.astype(x, "int32") - relax.const(zero, "int32")
            return g.emit(op.nn.conv2d(centred, relax.const(weight), groups=groups, **attrs))

        return [
            conv(5, 4, 4, 0, padding=1),
            conv(3, 8, 8, 77, padding=1, strides=2),
            conv(7, 8, 2, 3),
            conv(2, 12, 16, 0),
        ]

    graph = Graph(body)
    for got, want in zip(run_for(graph.mod, graph.inputs, target), graph.run(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("target", "width", "is_shuffled"),
    [(AVX512, 8, True), (AVX512, 6, False), (AVX2, 4, True), (AVX2, 8, False), (NEON, 2, True)],
)
def test_only_groups_that_divide_a_vector_are_shuffled(target, width, is_shuffled):
    graph = Graph(lambda g: g.conv((1, 4 * width, 2, 2), size=2, groups=4))
    mod = pipeline.run(graph.mod, pipeline.Job.of("channels_last", None, target), "schedule")
    kernels = [f for f in mod.functions.values() if isinstance(f, tirx.PrimFunc)]
    assert any(find_all(tirx.Shuffle, f.body) for f in kernels) == is_shuffled


def test_long_depthwise_windows():
    def body(g):
        free = g.given(g.random(1, 3, 29), [1, 3, symbol("n")])
        return [
            g.conv((1, 3, 2, 26), size=13, groups=3, padding=6),
            g.conv(free, 3, 15, 3, padding=7),
        ]

    graph = Graph(body)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())
