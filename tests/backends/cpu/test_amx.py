"""AMX: who gets it, its instructions, and its values in emulation and on a CPU that has it."""

import re

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np
import pytest
import tvm
from amx_emulation import Emulated, on_x86_linux
from support import Graph, calls, symbol
from tvm import relax
from tvm.relax import op
from tvm.target import Target

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.backends.cpu import machine
from tvm_layout_ext.backends.cpu.costs import CpuCosts
from tvm_layout_ext.backends.cpu.descriptions import Product
from tvm_layout_ext.backends.cpu.machine import Machine, host_with_amx, runs_here
from tvm_layout_ext.errors import UserError
from tvm_layout_ext.ir.constants import to_numpy
from tvm_layout_ext.kernel.nests import Nest, read_nests
from tvm_layout_ext.precision.costs import Workload
from tvm_layout_ext.precision.formats import SCHEMES
from tvm_layout_ext.runtime.runner import Runner

pytestmark = on_x86_linux
TYPES = {"tdpbusd": ("uint8", "int8", "int32"), "tdpbf16ps": ("bfloat16", "bfloat16", "float32")}


def xeon(*mattr, triple="x86_64-linux-gnu"):
    named = {"kind": "llvm", "mtriple": triple, "mcpu": "sapphirerapids"}
    return Target(named | ({"mattr": list(mattr)} if mattr else {}))


def amx_sets(target):
    return {name for name in Machine.of(target).features if "amx" in name}


def numbers(g, shape, dtype):
    """Whole ones, whose sums are exact in any order."""
    low, high = {"uint8": (0, 256), "int8": (-128, 128)}.get(dtype, (-8, 9))
    return g.rng.integers(low, high, shape).astype(dtype)


def matmul(g, name, rows, terms, columns, is_free=False):
    left, right, total = TYPES[name]
    x = g.given(numbers(g, (rows, terms), left), [symbol("m") if is_free else rows, terms])
    return op.matmul(x, relax.const(tvm.runtime.tensor(numbers(g, (terms, columns), right))), total)


def convolution(g, name, shape, window, columns, declared=None, groups=1, **attrs):
    left, right, total = TYPES[name]
    x = g.given(numbers(g, shape, left), declared)
    weight = tvm.runtime.tensor(numbers(g, (*window, shape[-1] // groups, columns), right))
    attrs |= {"data_layout": "NHWC", "kernel_layout": "HWIO", "out_dtype": total}
    return op.nn.conv2d(x, relax.const(weight), groups=groups, **attrs)


def microkernels(mod, target):
    lowered = pipeline.run(mod, pipeline.Job.of(None, None, target=target), "views")
    kernels = [f for f in lowered.functions.values() if isinstance(f, tvm.tirx.PrimFunc)]
    nests = [x for kernel in kernels for x in read_nests(kernel) or () if isinstance(x, Nest)]
    return [product.microkernel for product in map(Product.told_by, nests) if product]


def test_only_a_target_that_asks_for_it_gets_it():
    assert not amx_sets(xeon())
    assert amx_sets(xeon("+amx-tile")) == {"amx-int8", "amx-bf16"}
    assert amx_sets(xeon("+amx-bf16")) == {"amx-bf16"}
    assert amx_sets(xeon("+amx-tile", "-amx-bf16")) == {"amx-int8"}
    assert not amx_sets(xeon("+amx-tile", triple="x86_64-pc-windows-msvc"))


def test_a_host_that_has_it_does_not_ask_for_it(monkeypatch):
    """Not even if its name is false, and so its instruction sets are listed."""
    features = machine.host_cpu_features() | {f"amx-{x}": True for x in ("tile", "int8", "bf16")}
    monkeypatch.setattr(machine, "host_cpu_features", lambda: features)
    assert not amx_sets(machine.host_target.__wrapped__())
    assert runs_here(host_with_amx())


@pytest.mark.parametrize("name", TYPES)
def test_its_instructions_are_in_the_code(name):
    executable = tle.compile(Graph(lambda g: matmul(g, name, 32, 256, 32)).mod, xeon("+amx-tile"))
    code = executable.mod.imports[0].inspect_source("asm")
    for instruction in "ldtilecfg", "tilezero", "tileloadd", "tilestored", "tilerelease":
        assert instruction in code
    assert re.search(rf"{name}\s+%tmm7, %tmm5, %tmm3", code)


@pytest.mark.parametrize("sizes", [(3136, 64, 256), (1, 768, 768), (64, 4 * 67, 64)])
def test_vectors_stay_for_few_terms_or_rows_or_terms_that_fill_no_register(sizes):
    mod = Graph(lambda g: matmul(g, "tdpbusd", *sizes)).mod
    assert microkernels(mod, xeon("+amx-tile")) == ["vnni512"]


def test_a_budget_knows_what_it_is_worth():
    def cost(target, name, terms):
        work = Workload("relax.matmul", 512, 512 * terms, terms * 768, terms * 768, terms, 768)
        return CpuCosts(target).product(work, next(s for s in SCHEMES if s.name == name))

    asked, plain = xeon("+amx-tile"), xeon()
    assert cost(plain, "bfloat16", 768) is None
    assert cost(asked, "int8", 768) < cost(asked, "bfloat16", 768) < cost(plain, "int8", 768)
    assert cost(asked, "int8", 768) < cost(plain, "int8", 768) / 2
    assert cost(asked, "int8", 32) == cost(plain, "int8", 32)


def awkward_products(name):
    word = 4 if name == "tdpbusd" else 2
    free = [symbol("n"), symbol("h"), symbol("w"), 24 * word]

    def body(g):
        return [
            matmul(g, name, 47, 48 * word, 75),  # tails of rows and of columns
            matmul(g, name, 19, 4480 * word, 40),  # several panels
            matmul(g, name, 37, 80 * word, 2080, is_free=True),  # a weight that is streamed
            convolution(g, name, (2, 5, 7, 16 * word), (3, 3), 48, padding=1),
            convolution(
                g, name, (1, 9, 37, 40 * word), (2, 2), 60, strides=2, dilation=2, groups=2
            ),
            convolution(g, name, (2, 4, 22, 24 * word), (2, 3), 16, free),
        ]

    return Graph(body)


def exactly(mod, inputs):
    """The products of `awkward_products`, by NumPy."""

    def product(call, x):
        x, w = (a.astype("float64") for a in (x, to_numpy(call.args[1])))
        if w.ndim == 2:
            return x @ w
        step, gap, edge = call.attrs.strides[0], call.attrs.dilation[0], call.attrs.padding[0]
        x = np.pad(x, [(0, 0), (edge, edge), (edge, edge), (0, 0)])
        reach = [(n - 1) * gap + 1 for n in w.shape[:2]]
        windows = np.lib.stride_tricks.sliding_window_view(x, reach, (1, 2))
        windows = windows[:, ::step, ::step, :, ::gap, ::gap]
        groups = zip(*(np.split(a, call.attrs.groups, 3) for a in (windows, w)), strict=True)
        return np.concatenate([np.einsum("nyxchw,hwco->nyxo", *pair) for pair in groups], -1)

    return list(map(product, calls(mod, "matmul", "nn.conv2d"), inputs))


@pytest.fixture(params=["emulated", "on this CPU"])
def build(request, tmp_path):
    if request.param == "emulated":
        return lambda mod, **options: Emulated(mod, tmp_path, **options)
    if not runs_here(host_with_amx()):
        pytest.skip("this CPU lacks AMX")
    return lambda mod, **options: Runner(mod, tle.compile(mod, host_with_amx(), **options))


@pytest.mark.parametrize("name", TYPES)
def test_awkward_products_are_exact(name, build):
    graph = awkward_products(name)
    assert microkernels(graph.mod, host_with_amx()) == [name] * len(graph.inputs)
    run, (*fixed, tokens), image = build(graph.mod), graph.inputs[:3], graph.inputs[-1]
    for rows, side in (37, 22), (1, 3), (16, 18), (33, 19):
        inputs = [*fixed, tokens[:rows], *graph.inputs[3:-1], image[:, :, :side].copy()]
        for got, want in zip(run(inputs), exactly(graph.mod, inputs), strict=True):
            np.testing.assert_array_equal(got, want)


def test_a_product_of_two_activations_is_exact(build):
    def body(g):
        x, y = numbers(g, (2, 3, 35, 189), "uint8"), numbers(g, (3, 189, 41), "int8")
        return op.matmul(g.given(x), g.given(y, [3, 189, symbol("n")]), "int32")

    graph = Graph(body)
    assert microkernels(graph.mod, xeon("+amx-tile")) == ["tdpbusd"]
    want = np.matmul(*graph.inputs, dtype="int32")
    np.testing.assert_array_equal(build(graph.mod)(graph.inputs)[0], want)


@pytest.mark.skipif("runs_here(host_with_amx())", reason="this CPU has AMX")
def test_a_cpu_without_it_gets_an_error(tmp_path):
    graph = Graph(lambda g: matmul(g, "tdpbusd", 32, 256, 32))
    tle.compile(graph.mod, host_with_amx()).export_library(path := tmp_path / "model.so")
    plain = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())
    for _ in range(2):
        with pytest.raises(ValueError, match="Linux denies the process its use"):
            plain["main"](tvm.runtime.tensor(graph.inputs[0]))
    with pytest.raises(UserError, match="this CPU lacks amx-bf16, amx-int8"):
        tle.Session(path)
    with pytest.raises(UserError, match="this CPU lacks amx-bf16, amx-int8"):
        tle.Session(b"", target=host_with_amx())
