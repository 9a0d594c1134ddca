"""Without VNNI, a matmul's few large weights are split, and its sums stay exact."""

import numpy as np
import onnx_models
import pytest
from blocks import AVX2, VNNI
from compiling import run_for
from hypothesis import given
from hypothesis import strategies as st
from support import Graph, assert_rewrites, calls
from tvm import relax
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import relax as R

import tvm_layout_ext as tle
from tvm_layout_ext.backends.cpu.machine import Machine
from tvm_layout_ext.backends.cpu.microkernels import pair_sums
from tvm_layout_ext.backends.cpu.rewrites.outliers import split_outliers
from tvm_layout_ext.backends.cpu.rewrites.quantized import sum_in_integers
from tvm_layout_ext.ir.tensor import tensor


def test_a_large_weight_becomes_a_sum_over_a_repeated_row():
    whole = np.ones((127, 128), "int8")
    whole[4:6, 9] = -40, -100
    whole[6:8, 9] = 127, -127  # these two cannot saturate
    split = np.concatenate([whole, np.zeros((1, 128), "int8")])
    split[5, 9], split[127, 9] = -64, -36
    whole, split, rows = relax.const(whole), relax.const(split), relax.const([5], "int64")

    @I.ir_module
    class Before:
        @R.function
        def main(x: R.Tensor((3, 127), "uint8")):
            with R.dataflow():
                wide = R.astype(x, "int32")
                weight = R.astype(whole, "int32")
                y = R.matmul(wide, weight)
                R.output(y)
            return y

    @I.ir_module
    class After:
        @R.function
        def main(x: R.Tensor((3, 127), "uint8")):
            with R.dataflow():
                again = R.take(x, rows, axis=1, mode="fast")
                both = R.concat([x, again], axis=-1)
                y = R.matmul(both, split, out_dtype="int32")
                R.output(y)
            return y

    x = np.random.default_rng(0).integers(0, 256, (3, 127), "uint8")
    assert_rewrites(lambda mod: sum_in_integers(mod, AVX2), Before, After, 0, [x])


def product(data, terms, columns, outliers):
    """Its weight has a zero point, so the outliers take up to four rows each."""
    weight = np.random.default_rng(0).integers(0, 65, (terms, columns)).astype("uint8")
    weight[:2, 0] = 64  # a pair that all but saturates
    weight[2 : 2 + outliers, 0] = 255
    weight[-3:, -1] = 1, 0, 127  # the last has a neighbour only among an even count
    text, zeros = "y = MatMulInteger (x, w, z, zw)", {"z": np.array(7, data), "zw": np.uint8(0)}
    model = onnx_models.model(f"{data}[n,{terms}] x", "int32[?,?] y", text, w=weight, **zeros)
    return tle.load(model), weight


def terms_of(mod, target):
    return {tensor(x.args[1]).shape[0] for x in calls(sum_in_integers(mod, target), "matmul")}


@pytest.mark.parametrize(("data", "terms", "columns"), [("uint8", 256, 256), ("int8", 301, 203)])
def test_the_sums_are_exact(data, terms, columns):
    mod, weight = product(data, terms, columns, outliers=3)
    assert min(terms_of(mod, AVX2)) >= terms + 9
    limits = np.iinfo(data)
    x = np.random.default_rng(1).integers(limits.min, limits.max + 1, (13, terms), data)
    x[0], x[1] = limits.max, limits.min
    np.testing.assert_array_equal(run_for(mod, [x], AVX2)[0], (x.astype(int) - 7) @ weight)


def test_large_weights_with_small_neighbours_need_no_rows():
    weight = np.tile(np.int8([[127], [1], [-128], [127], [-1], [-127]]), (6, 16))
    graph = Graph(
        lambda g: op.matmul(g.given(np.full((3, 36), 255, "uint8")), relax.const(weight), "int32")
    )
    assert "vpmaddubsw" in tle.compile(graph.mod, AVX2).mod.imports[0].inspect_source("asm")
    np.testing.assert_array_equal(run_for(graph.mod, graph.inputs, AVX2)[0], -6 * 255)


@given(
    st.integers(300, 305),
    st.lists(st.tuples(st.integers(-6, 5), st.integers(0, 1), st.integers(-255, 255))),
)
def test_a_split_weight_adds_up_to_the_whole_and_cannot_saturate(terms, outliers):
    weight = np.ones((terms, 512), "int16")
    for row, column, value in outliers:
        weight[row, column] = value
    split = split_outliers(Machine.of(AVX2), weight)
    total = split.weight[:terms].copy()
    np.add.at(total, split.repeated, split.weight[terms:])
    np.testing.assert_array_equal(total, weight)
    if split.largest <= 64:
        assert np.abs(split.weight).max() <= 127 and pair_sums(split.weight).max() <= 128


@pytest.mark.parametrize(
    ("target", "columns", "outliers"),
    [(VNNI, 256, 3), (AVX2, 256, 30), (AVX2, 8, 3)],
    ids=["nothing saturates", "many outliers", "few columns"],
)
def test_no_rows_are_added_unless_that_saves_time(target, columns, outliers):
    assert terms_of(product("uint8", 256, columns, outliers)[0], target) == {256}
