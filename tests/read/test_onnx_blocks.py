"""Weights with a scale for each block give ONNX Runtime's results, and stay packed."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from onnx_models import graph, run_in_onnxruntime
from support import assert_close, calls, run
from tvm.target import Target

import tvm_layout_ext as tle
from tvm_layout_ext.errors import UserError
from tvm_layout_ext.runtime.runner import Runner

RNG = np.random.default_rng(0)
MS = "com.microsoft."


def noise(*shape, dtype="float32"):
    return RNG.uniform(-1, 1, shape).astype(dtype)


def codes(*shape):
    return RNG.integers(0, 256, shape, "uint8")


def short(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RNG.integers(limits.min, limits.max + 1, shape).astype(dtype)


def model_of(inputs, nodes, **arrays):
    """Each line's result is an output, unless its name starts with an underscore."""
    names = [line.split()[0] for line in nodes]
    outputs = " ".join(name for name in names if not name.startswith("_"))
    model = graph(inputs, outputs, "\n".join(nodes), 21, **arrays)
    model.ir_version = 10
    return model


def check(model, *inputs, tolerance=1e-5):
    """Under TVM's own pipeline. The kernels of a CPU have their own tests."""
    mod = tle.optimize(tle.load(model))
    assert_close(run(mod, *inputs), run_in_onnxruntime(model, inputs), tolerance)
    return mod


def n_bits(inputs, bits=4, size=16, more=""):
    attributes = f"K = 40, N = 6, bits = {bits}, block_size = {size} {more}"
    return f"{MS}MatMulNBits <{attributes}> (x, {inputs})"


def test_matmul_n_bits():
    nodes = [
        f"plain = {n_bits('w4, s')}",
        f"biased = {n_bits('w4, s, z4, , bias')}",
        f"floats = {n_bits('w4, s, zf')}",
        f"ordered = {n_bits('w4, s, zf, g')}",
        f"bytes = {n_bits('w8, s, z8', 8)}",
        f"pairs = {n_bits('w2, s', 2)}",
        f"long = {n_bits('w64, bias', size=64)}",
    ]
    weights = {f"w{bits}": codes(6, 3, 2 * bits) for bits in (2, 4, 8)} | {"w64": codes(6, 1, 32)}
    zeros = {"z4": codes(6, 2), "z8": codes(6, 3), "zf": noise(6, 3) + 8}
    order = RNG.permutation(np.arange(40, dtype="int32") // 16)
    arrays = {"s": noise(6, 3), "bias": noise(6), "g": order}
    check(model_of("float[2,n,40] x", nodes, **weights, **zeros, **arrays), noise(2, 3, 40))


def test_matmul_bnb4_with_blocks_that_span_rows():
    def bnb(x, kind, transposes):
        attributes = f"K = 24, N = 5, block_size = 16, quant_type = {kind}, transB = {transposes}"
        return f"{MS}MatMulBnb4 <{attributes}> ({x}, w, s)"

    nodes = [f"fp4 = {bnb('x', 0, 1)}", f"nf4 = {bnb('x', 1, 1)}"]
    arrays, x = {"w": codes(60), "s": noise(8)}, np.eye(24, dtype="float32")
    check(model := model_of("float[24,24] x", nodes, **arrays), x)
    # ONNX Runtime gives no usable result for this form.
    back = tle.load(model_of("float[5,5] x", [f"y = {bnb('x', 1, 0)}"], **arrays))
    assert_close(run(back, x[:5, :5].copy()), [run_in_onnxruntime(model, [x])[1].T])


def test_gather_block_quantized():
    def gather(inputs, more=""):
        return f"{MS}GatherBlockQuantized <block_size = 16 {more}> ({inputs})"

    nodes = [
        f"packed = {gather('w, i, s, z')}",
        f"centred = {gather('w, i, s')}",
        f"bytes = {gather('w8, i, s', ', bits = 8')}",
        f"signed = {gather('s4, i, s')}",
        f"unsigned = {gather('u4, i, s, zu')}",
        f"across = {gather('s4, i, s', ', gather_axis = 1')}",
    ]
    arrays = {"w": codes(7, 24), "w8": codes(7, 48), "z": codes(7, 2), "s": noise(7, 3)}
    arrays |= {"s4": short("int4", 7, 48), "u4": short("uint4", 7, 48), "zu": short("uint4", 7, 3)}
    model = model_of("int64[2,n] i", nodes, **arrays)
    check(model, np.array([[0, 6, -1], [3, -7, 3]]))
    (rows, *_) = run(tle.load(model), np.array([[7], [-8]]))
    np.testing.assert_array_equal(rows, np.zeros((2, 1, 48)))


def test_dequantize_linear_in_blocks_stays_packed(tmp_path):
    nodes = [
        "_columns = DequantizeLinear <axis = 0, block_size = 10> (w, s, z)",
        "a = MatMul (x, _columns)",
        "_rows = DequantizeLinear <axis = 1, block_size = 128> (table, t)",
        "b = Gemm <transB = 1> (x, _rows)",
        "c = Gather (_rows, i)",
        "_bytes = DequantizeLinear <axis = 0, block_size = 10> (w8, s)",
        "d = MatMul (x, _bytes)",
    ]
    arrays = {"w": short("uint4", 255, 6), "z": short("uint4", 26, 6), "s": noise(26, 6)}
    arrays |= {"table": short("int4", 2048, 255), "t": noise(2048, 2), "w8": short("int8", 255, 6)}
    model = model_of("float[n,255] x, int64[2] i", nodes, **arrays)
    inputs = noise(3, 255), np.array([5, -1])
    weight = (arrays["w"].astype("f4") - arrays["z"].astype("f4").repeat(10, 0)[:255]) * (
        scales := arrays["s"].repeat(10, 0)[:255]
    )
    table = arrays["table"].astype("f4") * arrays["t"].repeat(128, 1)[:, :255]
    x = inputs[0]
    want = [x @ weight, x @ table.T, table[inputs[1]], x @ (arrays["w8"] * scales)]
    executable = tle.compile(mod := tle.load(model))
    assert_close(Runner(mod, executable)(inputs), want, 1e-5)
    executable.export_library(library := tmp_path / "model.so")
    assert library.stat().st_size < table.nbytes / 2


def test_other_targets_get_only_operators_of_tvm():
    model = model_of("float[3,40] x", [f"y = {n_bits('w, s')}"], w=codes(6, 3, 8), s=noise(6, 3))
    mod = tle.optimize(tle.load(model), target=Target({"kind": "cuda", "arch": "sm_80"}))
    assert len(calls(mod, "call_tir")) == len(calls(mod, "matmul")) == 1
    again = tle.compile(tvm.ir.load_json(tvm.ir.save_json(mod)))
    assert_close(Runner(mod, again)([x := noise(3, 40)]), run_in_onnxruntime(model, [x]), 1e-5)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (n_bits("w, s", 3), "3 bits in blocks of 16"),
        (n_bits("w, s", 8), "weights hold 144 values, not 6 x 48"),
        (n_bits("w, x"), "scales must be constant"),
        (n_bits("w, s", more=", weight_prepacked = 1"), "packed for a GPU"),
        (n_bits("w, s, , g"), "g_idx does not give each block 16"),
        ("QuantizeLinear (x, one, z)", "the type int4 is not supported"),
    ],
)
def test_what_is_refused(node, message):
    arrays = {"w": codes(6, 3, 8), "s": noise(6, 3), "g": np.zeros(40, "int32")}
    model = model_of("float[3,40] x", [f"y = {node}"], **arrays, one=noise(), z=short("int4"))
    with pytest.raises(UserError, match=message):
        tle.load(model)
