"""An activation between 8-bit tensors becomes a table."""

import numpy as np
import pytest
from blocks import AVX2, x86
from emulation import arm, run_on_arm
from support import Graph, assert_rewrites, calls, symbol
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn
from tvm.script import ir as I
from tvm.script import relax as R

import tvm_layout_ext as tle
from tvm_layout_ext.backends.cpu.machine import host_target, runs_here
from tvm_layout_ext.backends.cpu.rewrites.quantized import sum_in_integers
from tvm_layout_ext.plugin.ops import lookup
from tvm_layout_ext.runtime.runner import Runner

SCALE, FINE = relax.const(1 / 16, "float32"), relax.const(1 / 256, "float32")
ZERO, NONE = relax.const(7, "uint8"), relax.const(0, "uint8")
ALL = relax.const(np.arange(256, dtype="uint8"))
VBMI = x86("icelake-server")


def summed(mod):
    return sum_in_integers(mod, host_target())


def test_a_function_of_one_byte_is_looked_up():
    @I.ir_module
    class Before:
        @R.function
        def main(q: R.Tensor((2, 3), "uint8")):
            with R.dataflow():
                x = R.dequantize(q, SCALE, ZERO)
                gate = R.sigmoid(x)
                y = R.quantize(gate, FINE, NONE, out_dtype="uint8")
                R.output(y)
            return y

    @I.ir_module
    class After:
        @R.function
        def main(q: R.Tensor((2, 3), "uint8")):
            with R.dataflow():
                x = R.dequantize(ALL, SCALE, ZERO)
                gate = R.sigmoid(x)
                steps = R.multiply(gate, R.const(256, "float32"))
                table = R.quantize(steps, R.const(1, "float32"), NONE, out_dtype="uint8")
                y = lookup.call(table, q)
                R.output(y)
            return y

    assert_rewrites(summed, Before, After, 0, [np.uint8([[0, 9, 255], [7, 1, 128]])])


def rounded(g, x, scale, dtype):
    """The bytes, and the floats that they stand for."""
    pair = relax.const(scale, "float32"), relax.const(9, dtype)
    q = g.emit(op.quantize(x, *pair, out_dtype=dtype))
    return q, g.emit(op.dequantize(q, *pair))


def activations(g, shape, dtype):
    values = g.rng.integers(0, 256, shape).astype(dtype)
    q = g.given(values, [symbol("n"), *shape[1:]] if dtype == "int8" else None)
    x = g.emit(op.dequantize(q, SCALE, relax.const(100, dtype)))
    half = relax.const(np.full((1, 1, 1), 0.5, "float32"))
    gates = op.sigmoid(x), op.clip(x * relax.const(1 / 6) + half, 0, 1)
    results = [x * rounded(g, gate, 0.0091, dtype)[1] for gate in gates] + [nn.gelu(x)]
    return [rounded(g, y, 0.047, dtype)[0] for y in results]


@pytest.mark.parametrize(
    ("shape", "dtype", "target"),
    [
        ((3, 41, 37), "uint8", VBMI),
        ((2, 5, 7), "uint8", VBMI),
        ((17, 17, 17), "int8", VBMI),
        ((3, 41, 37), "int8", AVX2),
        pytest.param((3, 41, 37), "int8", arm(), marks=pytest.mark.arm),
    ],
    ids=["VBMI", "VBMI, short", "VBMI, signed and free", "AVX2", "Arm"],
)
def test_silu_hardswish_and_gelu_take_one_lookup_each(shape, dtype, target):
    graph = Graph(lambda g: activations(g, shape, dtype))
    after = summed(graph.mod)
    on_data = [c for c in calls(after, "layout_ext.lookup", "quantize") if c.ty.ndim == 3]
    assert [call.args[1] for call in on_data] == list(after["main"].params) * 3
    executable = tle.compile(graph.mod, target)
    assert ("vperm" in executable.mod.imports[0].inspect_source("asm")) >= (target is VBMI)
    if runs_here(target):
        got = Runner(graph.mod, executable)(graph.inputs)
    elif "aarch64" in str(target):
        got = run_on_arm(graph.mod, graph.inputs, target)
    else:
        pytest.skip("this CPU lacks its instructions")
    for a, b in zip(got, graph.run(), strict=True):
        np.testing.assert_array_equal(a, b)


def test_no_table_for_two_tensors_a_scale_for_each_channel_or_a_plain_requantization():
    def body(g):
        p, q = (g.given(g.rng.integers(0, 256, (4, 4), "uint8")) for _ in range(2))
        x, y = (g.emit(op.dequantize(each, SCALE, ZERO)) for each in (p, q))
        scales = relax.const(np.float32([0.1, 0.2, 0.3, 0.4])), relax.const(np.uint8([1, 2, 3, 4]))
        results = op.tanh(x) * y, op.tanh(op.dequantize(p, *scales)), op.tanh(x + g.const(4)), x
        per_channel = g.emit(op.quantize(op.tanh(x), *scales, out_dtype="uint8"))
        return [per_channel, *(rounded(g, each, 0.047, "uint8")[0] for each in results)]

    assert not calls(Graph(body).check(summed, 0), "layout_ext.lookup")
