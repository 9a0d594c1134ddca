"""Matmuls with packed weights, on each instruction set, for one row and for many."""

import re

import numpy as np
import pytest
from blocks import x86
from emulation import arm, run_executable
from support import Graph, assert_close, calls, symbol
from tvm import relax
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.backends.cpu.machine import architecture, runs_here
from tvm_layout_ext.precision.blocks import Blocks, pack
from tvm_layout_ext.runtime.runner import Runner

RNG = np.random.default_rng(0)


def weight(blocks, columns, has_zeros=False, dtype="float32"):
    """The call, and the matrix that it stands for. Two columns lie at the ends of the range."""
    codes = RNG.integers(0, 2**blocks.bits, (columns, blocks.length))
    codes[0], codes[-1] = 0, 2**blocks.bits - 1
    scales = RNG.uniform(-1, 1, (columns, blocks.count)).astype(dtype).astype("float32")
    zeros = RNG.integers(0, 2**blocks.bits, scales.shape) if has_zeros else scales * 0 + 3
    block = np.arange(blocks.length) // blocks.size
    levels = np.array(blocks.levels)[codes] if blocks.levels else codes
    values = (levels - zeros[:, block]) * scales[:, block]
    return blocks.of_arrays(pack(codes, blocks.bits), scales, zeros), values.T


def whole_steps(*shape):
    """Data that rounding to bytes leaves as it is, in any block of 8 or more."""
    x = RNG.integers(-127, 128, shape)
    x[..., ::8], x[0] = -127, 127
    return x.astype("float32") / 4


def running(graph, target=None):
    executable = tle.compile(graph.mod, target)
    if target is not None and architecture(target) == "aarch64":
        return executable, lambda x: run_executable(executable, [x])
    if target is not None and not runs_here(target):
        return executable, None
    runner = Runner(graph.mod, executable)
    return executable, lambda x: runner([x])


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (x86("haswell"), r"vpmaddubsw\s.*%ymm"),
        (x86("skylake-avx512"), r"vpmaddubsw\s.*%zmm"),
        (x86("cascadelake"), r"vpdpbusd\s.*%zmm"),
        (x86("alderlake"), r"vpdpbusd\s.*%ymm"),
        pytest.param(arm("dotprod"), r"sdot\s+v\d+\.4s", marks=pytest.mark.arm),
        pytest.param(arm(), r"fmla\s+v\d+\.4s", marks=pytest.mark.arm),
    ],
    ids=["avx2", "avx512", "vnni512", "vnni256", "dotprod", "neon"],
)
def test_rounded_data_is_summed_in_integers(target, instructions):
    formats = [
        (Blocks(4, 32, 72, (), True, True), False),
        (Blocks(8, 16, 72, (), True, True), True),
    ]
    weights = [weight(blocks, 37, has_zeros) for blocks, has_zeros in formats]

    def body(g):
        x = g.given(whole_steps(1, 72), [symbol("n"), 72])
        return [op.matmul(x, call) for call, _ in weights]

    executable, run = running(Graph(body), target)
    assert any(re.search(instructions, m.inspect_source("asm")) for m in executable.mod.imports)
    for rows in (1, 2, 13) if run else ():
        x = whole_steps(rows, 72)
        assert_close(run(x), [(x @ matrix).astype("float32") for _, matrix in weights], 1e-5)


def test_data_stays_float32_unless_it_may_be_rounded():
    """The long rows take several panels, and the many rows several tasks."""
    levels = tuple(RNG.uniform(-1, 1, 16).astype("float32").tolist())
    weights = [
        weight(Blocks(4, 32, 2100, (), True), 70, True, "bfloat16"),
        weight(Blocks(2, 10, 2100, (), True), 5, False, "float16"),
        weight(Blocks(4, 64, 2100, levels, True), 16),
        weight(Blocks(4, 32, 2100, (), True), 1),
    ]

    def body(g):
        x = g.given(g.random(1, 1, 2100), [symbol("b"), symbol("n"), 2100])
        return [op.nn.relu(op.matmul(x, call)) for call, _ in weights]

    graph = Graph(body)
    _, run = running(graph)
    for shape in (1, 1), (0, 3), (3, 91):
        x = graph.random(*shape, 2100)
        assert_close(run(x), [np.maximum(x @ w, 0).astype("float32") for _, w in weights], 1e-5)


def test_rounding_keeps_zeros_and_passes_on_what_is_not_finite():
    call, matrix = weight(Blocks(4, 16, 32, (), True, True), 8)
    x = RNG.uniform(-1, 1, (5, 32)).astype("float32")
    x[0], x[1, 3], x[2, 20], x[3] = 0, np.nan, np.inf, x[3] * 1e-42
    graph = Graph(lambda g: op.matmul(g.given(x), call))
    (y,) = running(graph)[1](x)
    assert not y[0].any() and np.isnan(y[1]).all() and not np.isfinite(y[2]).any()
    assert np.abs(y[3]).max() < 1e-38
    assert_close([y[4]], [(x[4] @ matrix).astype("float32")], 2e-2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_float32_weight_is_stored_in_16_bits_only_if_they_hold_it(dtype):
    matrix = RNG.uniform(-1, 1, (300, 500)).astype("bfloat16").astype("float32")
    matrix[np.abs(matrix) < 0.01], matrix[-1, -1] = 0, np.array(0.123456).astype(dtype)
    x = RNG.uniform(-1, 1, (3, 300)).astype("float32")
    graph = Graph(lambda g: op.matmul(g.given(x, [symbol("n"), 300]), relax.const(matrix)))
    job = pipeline.Job.of(None, None, target=x86("haswell"))
    (call,) = calls(pipeline.run(graph.mod, job, "legalize"), "call_tir")
    assert call.args[1][1].ty.dtype == dtype
    assert_close(running(graph)[1](x), [x @ matrix], 2e-6)
