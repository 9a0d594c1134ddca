"""Grouped heads are read once, layers share a mask, and packed weights stay packed."""

import numpy as np
import pytest
import tvm
from support import Graph, assert_close, assert_rewrites, calls, run
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import tvm_layout_ext as tle
from tvm_layout_ext.precision.blocks import Blocks
from tvm_layout_ext.runtime.runner import Runner
from tvm_layout_ext.simplify import simplify


def test_repeated_heads_are_not_tiled():
    @I.ir_module
    class Before:
        @R.function
        def main(q: R.Tensor((1, 6, 3, 4), "float32"), cache: R.Tensor((1, 2, 5, 4), "float32")):
            with R.dataflow():
                tiled = R.broadcast_to(R.expand_dims(cache, 2), (1, 2, 3, 5, 4))
                k = R.permute_dims(R.reshape(tiled, (1, 6, 5, 4)), [0, 1, 3, 2])
                y = R.matmul(R.nn.softmax(R.matmul(q, k)), R.repeat(cache, 3, 1))
                R.output(y)
            return y

    @I.ir_module
    class After:
        @R.function
        def main(q: R.Tensor((1, 6, 3, 4), "float32"), cache: R.Tensor((1, 2, 5, 4), "float32")):
            with R.dataflow():
                queries = R.permute_dims(q, [0, 2, 1, 3])
                k = R.permute_dims(cache, [0, 2, 1, 3])
                v = R.permute_dims(cache, [0, 2, 1, 3])
                mixed = R.nn.attention(queries, k, v, scale=T.float32(1))
                y = R.permute_dims(mixed, [0, 2, 1, 3])
                R.output(y)
            return y

    assert_rewrites(simplify, Before, After)


@pytest.mark.parametrize("sizes", [(1, 2, 3, 5, 4), (2, 2, 2, 2, 2)])
@pytest.mark.parametrize("axis", [1, 2], ids=["all the heads again", "each head in turn"])
def test_only_heads_that_repeat_in_turn_are_shared(sizes, axis):
    batch, shared, group, keys, features = sizes

    def body(g):
        tiled = [batch, shared, keys, features]
        single = op.expand_dims(g.input(*tiled), axis)
        tiled.insert(axis, group)
        x = g.emit(
            op.reshape(op.broadcast_to(single, tiled), [batch, shared * group, keys, features])
        )
        q = g.input(batch, shared * group, 2, features)
        return op.matmul(op.nn.softmax(op.matmul(q, op.permute_dims(x, [0, 1, 3, 2]))), x)

    graph = Graph(body)
    (attention,) = calls(simplify(graph.mod), "nn.attention")
    assert attention.args[1].ty.shape[2] == (shared if axis == 2 else shared * group)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


def test_layers_share_a_mask_only_if_it_is_computed_alike():
    def body(g):
        x, seen = g.input(1, 2, 3, 4), g.given(np.tri(3, dtype=bool)[None, None])
        for hidden in -9.0, -9.0, -2.0:
            bias = op.where(seen, *(tvm.relax.const(value) for value in (0.0, hidden)))
            weights = op.nn.softmax(op.matmul(x, op.permute_dims(x, [0, 1, 3, 2])) + bias)
            x = g.emit(op.matmul(weights, x))
        return x

    assert len(calls(Graph(body).check(simplify), "where")) == 2


@pytest.mark.parametrize(("axis", "is_packed"), [(0, True), (1, False)])
def test_rows_are_taken_before_they_are_unpacked(axis, is_packed):
    blocks, rng = Blocks(4, 4, 8), np.random.default_rng(0)
    weight = blocks.of_arrays(rng.integers(0, 256, (8, 4), "uint8"), np.ones((8, 2), "f4"), 8)
    graph = Graph(
        lambda g: op.take(op.permute_dims(op.permute_dims(weight)), g.given([7, 2]), axis)
    )
    after = simplify(graph.mod)
    (unpacking,) = calls(after, "layout_ext.dequantize_blocks")
    assert (unpacking.ty.shape[0] == 2) == is_packed and not calls(after, "permute_dims")
    assert_close(run(after, *graph.inputs), graph.run())
