"""Each microkernel is chosen for its CPU, has its instruction in the code, and is exact."""

import re

import numpy as np
import pytest
import tvm
from blocks import x86
from emulation import arm, run_executable
from support import Graph, assert_close, calls, symbol
from tvm import relax
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.backends.cpu.descriptions import Product
from tvm_layout_ext.backends.cpu.machine import architecture, host_target, runs_here
from tvm_layout_ext.backends.cpu.microkernels import MICROKERNELS, amx
from tvm_layout_ext.compat import constant_data
from tvm_layout_ext.kernel.nests import read_nests
from tvm_layout_ext.runtime.runner import Runner

# One row for each microkernel: a CPU that chooses it, and its instruction.
ROWS = {
    "vnni512": (x86("cascadelake"), r"vpdpbusd\s.*%zmm"),
    "vnni256": (x86("alderlake"), r"vpdpbusd\s.*%ymm"),
    "pmaddubsw512": (x86("skylake-avx512"), r"vpmaddubsw\s.*%zmm"),
    "pmaddubsw256": (x86("haswell"), r"vpmaddubsw\s.*%ymm"),
    "pmaddwd512": (x86("skylake-avx512"), r"vpmaddwd\s.*%zmm"),
    "pmaddwd256": (x86("haswell"), r"vpmaddwd\s.*%ymm"),
    "dpbf16ps": (x86("znver4"), r"vdpbf16ps\s.*%zmm"),
    "bfdot": (arm("bf16"), r"bfdot\s+v\d+\.4s"),
    "sdot": (arm("dotprod"), r"sdot\s+v\d+\.4s"),
}
ROWS |= {f"{name} by int8": ROWS[name] for name in ("pmaddwd512", "pmaddwd256")}
# The plain ones have no instruction of their own.
for size, cpu, register in (64, "skylake-avx512", "z"), (32, "haswell", "y"), (16, "x86-64", "x"):
    for name, kernel in MICROKERNELS.items():
        if kernel.depth == 1 and kernel.lanes * np.dtype(kernel.total.dtype).itemsize == size:
            ROWS[name] = x86(cpu), rf"add\w*\s.*%{register}mm"

# Intel's definition of VPDPBUSD, for a CPU that lacks it.
DOT_PRODUCT = """
define <{n} x i32> @dot(<{n} x i32> %sums, <{m} x i8> %a, <{m} x i8> %b) {{
  %u = zext <{m} x i8> %a to <{m} x i32>
  %s = sext <{m} x i8> %b to <{m} x i32>
  %p = mul <{m} x i32> %u, %s
  %r0 = add <{n} x i32> %sums, zeroinitializer
  {steps}
  ret <{n} x i32> %r4
}}
"""
STEP = """%t{i} = shufflevector <{m} x i32> %p, <{m} x i32> poison, <{n} x i32> <{picks}>
  %r{next} = add <{n} x i32> %r{i}, %t{i}
"""


def run_without_vnni(lowered, target, lanes, x, shape, folder):
    """The kernel's own LLVM IR, with the one instruction spelt out."""
    (func,) = (f for n, f in lowered.functions_items() if n.name_hint != "main")
    text = tvm.tirx.build(func.with_attr("global_symbol", "product"), target).inspect_source("ll")
    # The CPU is named in each function's attributes, and in the module's own target.
    text = text.replace(target.attrs["mcpu"], host_target().attrs["mcpu"])
    text = re.sub(r"declare .*vpdpbusd.*", "", text)
    sizes = {"n": lanes, "m": 4 * lanes}
    picks = [", ".join(f"i32 {4 * lane + i}" for lane in range(lanes)) for i in range(4)]
    steps = "".join(STEP.format(i=i, next=i + 1, picks=p, **sizes) for i, p in enumerate(picks))
    text, count = re.subn(r"@llvm\.x86\.avx512\.vpdpbusd\.\d+", "@dot", text)
    assert count
    (folder / "product.ll").write_text(text + DOT_PRODUCT.format(steps=steps, **sizes))
    packed = constant_data(calls(lowered, "call_tir")[0].args[1][1])
    result = tvm.runtime.empty(shape, "int32")
    tvm.runtime.load_module(folder / "product.ll")["product"](tvm.runtime.tensor(x), packed, result)
    return result.numpy()


def extremes(rng, shape, dtype, largest=np.inf):
    """With a whole row and column at each end of the range, which is where sums saturate."""
    low, high = {"uint8": (0, 255), "int16": (-255, 255)}.get(dtype, (-128, 127))
    low, high = max(low, -largest), min(high, largest)
    values = rng.integers(low, high + 1, shape)
    values[0], values[1], values[:, 0], values[:, 1] = low, high, low, high
    return values.astype(dtype)


def test_every_microkernel_has_a_row():
    """But for those of AMX, which have their own tests."""
    assert {*ROWS, *(kernel.name for kernel in amx.MICROKERNELS)} == set(MICROKERNELS)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.arm] * (architecture(target) == "aarch64"))
        for name, (target, _) in ROWS.items()
    ],
)
def test_a_microkernel_on_awkward_shapes_and_extreme_values(name, tmp_path):
    kernel, (target, instruction), rng = MICROKERNELS[name], ROWS[name], np.random.default_rng(0)
    x = extremes(rng, (19, 132), kernel.left.dtype)
    w = extremes(rng, (132, 75), kernel.right.dtype, kernel.largest)
    graph = Graph(
        lambda g: op.matmul(g.given(x), relax.const(tvm.runtime.tensor(w)), kernel.total.dtype)
    )
    job = pipeline.Job.of(None, None, target=target)
    (nest,) = read_nests(pipeline.run(graph.mod, job, "views")["matmul"])
    assert Product.told_by(nest).kernel is kernel

    executable, want = pipeline.build(graph.mod, job), x.astype("int64") @ w.astype("int64")
    assert re.search(instruction, executable.mod.imports[0].inspect_source("asm"))
    if runs_here(target):
        (got,) = Runner(graph.mod, executable)([x])
    elif architecture(target) == "aarch64":
        (got,) = run_executable(executable, [x])
    elif name.startswith("vnni") and architecture(host_target()) == "x86_64":
        scheduled = pipeline.run(graph.mod, job, "schedule")
        got = run_without_vnni(scheduled, target, kernel.lanes, x, want.shape, tmp_path)
    else:
        pytest.skip("this CPU lacks its instructions")
    np.testing.assert_array_equal(got, want)


def test_an_odd_count_of_channels_is_filled_up_for_pairs():
    graph, (target, instruction) = Graph(lambda g: g.conv((1, 3, 9, 7), 16, 3)), ROWS["dpbf16ps"]
    executable = tle.compile(graph.mod, target, "bfloat16")
    assert re.search(instruction, executable.mod.imports[0].inspect_source("asm"))
    if runs_here(target):
        assert_close(Runner(graph.mod, executable)(graph.inputs), graph.run(), 1e-2)


@pytest.mark.parametrize("name", ["dpbf16ps", pytest.param("bfdot", marks=pytest.mark.arm)])
def test_float32_data_is_rounded_for_a_dot_product(name):
    def body(g):
        x = g.given(g.random(2, 6, 9, 7), [symbol("n"), 6, 9, 7])
        padded = g.conv(op.nn.relu(g.conv(x, 10, 3, padding=1)), 21, 2, padding=1)
        return [padded, op.matmul(g.input(5, 18), g.const(18, 35))]

    graph, (target, instruction) = Graph(body), ROWS[name]
    executable = tle.compile(graph.mod, target, "bfloat16")
    assert re.search(instruction, executable.mod.imports[0].inspect_source("asm"))
    if architecture(target) == "aarch64":
        assert_close(run_executable(executable, graph.inputs), graph.run(), 3e-2)
    elif runs_here(target):
        assert_close(Runner(graph.mod, executable)(graph.inputs), graph.run(), 3e-2)
