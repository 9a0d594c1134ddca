"""Unusual data, extents and modules compile to the right values, in code of a bounded size."""

import numpy as np
import pytest
import random_models
from blocks import ControlFlow, control_flow_inputs
from compiling import UNOPTIMIZED, code_size, compiled
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Graph, assert_close
from tvm import relax
from tvm.relax import const, op
from tvm.relax.op import nn
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.runtime.runner import Runner


def test_norms_of_flat_data():
    def body(g):
        x, gamma, beta = (
            g.given(np.full((1, 4, 30, 31), 200.3, "float32")),
            g.const(4),
            const(np.ones(4, "float32")),
        )
        return [
            g.emit(nn.instance_norm(x, gamma, beta, 1, [2, 3])),
            g.emit(nn.group_norm(x, gamma, beta, 2, 1, [2, 3])),
        ]

    assert all((result == 1).all() for result in compiled(body))


def test_a_transposed_convolution_adds_no_zeros():
    x = np.ones((1, 1, 5, 5), "float32")
    x[0, 0, 2, 2] = np.inf

    def body(g):
        data, weight = g.given(x), const(np.ones((1, 1, 3, 3), "float32"))
        return [g.emit(nn.conv2d_transpose(data, weight, 2, padding)) for padding in (0, -1)]

    plain, grown = compiled(body)
    assert (np.isinf(plain).sum(), np.isnan(plain).sum()) == (9, 0)
    np.testing.assert_array_equal(grown, np.pad(plain, [(0, 0), (0, 0), (1, 1), (1, 1)]))


def test_code_does_not_grow_with_extents():
    def pooled(width):
        return code_size(lambda g: nn.max_pool1d(g.input(1, width, 8), 9, padding=4, layout="NWC"))

    # Just past a whole count of tiles, the last but one meets the padding too.
    assert max(map(pooled, (160_000, 160_001, 160_002))) < 1.2 * pooled(160)


@I.ir_module
class Awkward:
    """A tensor that is written in place, a kernel with int32 extents, and a nested tuple."""

    @T.prim_func(private=True, s_tir=True)
    def add_into(a: T.Buffer((4,), "float32"), b: T.Buffer((4,), "float32")):
        for i in range(4):
            with T.sblock("add"):
                v = T.axis.spatial(4, i)
                a[v] = a[v] + b[v]

    @R.function(private=True)
    def pick(p: R.Tuple(R.Tuple(R.Tensor((4,), "float32"), R.Tensor((4,), "float32")))):
        with R.dataflow():
            inner = p[0]
            item = inner[1]
            R.output(item)
        return item

    @R.function
    def main(x: R.Tensor((4,), "float32")):
        with R.dataflow():
            nothing = R.zeros((4,), "float32")
            twice = R.add(x, x)
            y = R.call_tir_inplace(
                Awkward.add_into, (nothing, twice), [0], R.Tensor((4,), "float32")
            )
            z = Awkward.pick(((x, y),))
            R.output(z)
        return z


def test_awkward_modules_compile():
    run, x = Runner(Awkward, tle.compile(Awkward)), np.float32([1, 2, 3, 4])
    assert_close([*run([x]), *run([x])], [2 * x, 2 * x])
    (empty,) = compiled(lambda g: op.matmul(g.input(0, 8), g.const(8, 4)))
    assert empty.shape == (0, 4)
    assert tle.verify(ControlFlow, tle.optimize(ControlFlow), control_flow_inputs(True)).ok


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_random_models(seed):
    random_models.check(seed)


def test_a_fused_permutation_of_nothing():
    def body(g):
        rows = op.take(g.given(np.zeros((2, 0, 4, 8), "uint8")), relax.const([3, 0, 1]), 2)
        return [g.emit(op.permute_dims(rows, [1, 0, 2, 3]))]

    assert compiled(body)[0].shape == (0, 2, 3, 8)


@pytest.mark.parametrize("extents", [(3, 5), (4, 4)])
def test_very_many_parts_need_no_large_kernel(extents):
    def body(g):
        pieces = g.emit(op.split(g.input(extents[0], 129, extents[1]), 129, axis=-2))
        parts = [g.emit(pieces[i]) for i in reversed(range(129))]
        return [op.concat(parts, 0), op.stack(parts, -1)]

    graph = Graph(body)
    fused = pipeline.run(graph.mod, pipeline.Job.of(None, None, target=UNOPTIMIZED), "views")
    assert max(len(func.params) for func in fused.functions.values()) < 70
    parts = np.split(graph.inputs[0], 129, -2)[::-1]
    got = Runner(graph.mod, tle.compile(graph.mod, UNOPTIMIZED))(graph.inputs)
    assert_close(got, [np.concatenate(parts), np.stack(parts, -1)], 0)
