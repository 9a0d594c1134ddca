"""Speed is not lost in silence: heavy kernels are taken by their rules, packed and vectorized."""

import re

import numpy as np
import pytest
import tvm
from blocks import AVX2, AVX512, NEON, transformer
from numpy.lib.stride_tricks import sliding_window_view
from support import Graph, assert_close, calls, symbol
from tvm import relax, tirx
from tvm.relax import op
from tvm.relax.op import nn
from tvm.s_tir import dlight

import tvm_layout_ext as tle
from tvm_layout_ext import cpu, pipeline
from tvm_layout_ext.backends.cpu import microkernels
from tvm_layout_ext.backends.cpu.descriptions import Product
from tvm_layout_ext.backends.cpu.loops.product import ProductLoops
from tvm_layout_ext.backends.cpu.machine import Machine
from tvm_layout_ext.backends.cpu.schedules import KINDS
from tvm_layout_ext.compat import intrinsic_name
from tvm_layout_ext.ir.extents import plain
from tvm_layout_ext.kernel.nests import Nest, read_nests
from tvm_layout_ext.kernel.stages import find_all, variables
from tvm_layout_ext.precision.formats import FLOAT32
from tvm_layout_ext.runtime.runner import Runner


def image(g, channels, size, is_free):
    return g.given(
        g.random(1, channels, size, size),
        [1, channels, *(map(symbol, "hw") if is_free else [size] * 2)],
    )


def residual(g, is_free):
    x = nn.max_pool2d(
        nn.relu(g.conv(image(g, 3, 112, is_free), 64, 3, strides=2, padding=1)), 3, 2, 1
    )
    x = g.emit(x)
    return nn.relu(g.conv(x, 64, 3, padding=1) + g.const(64, 1, 1) + x)


def inverted(g, is_free):
    x = nn.silu(g.conv(image(g, 16, 14, is_free), 96))
    return g.conv(op.clip(g.conv(x, 96, 3, groups=96, padding=1), 0, 6), 24)


def kernels(graph, target, until):
    mod = pipeline.run(graph.mod, pipeline.Job.of("channels_last", None, target=target), until)
    return {name.name_hint: f for name, f in mod.functions_items() if isinstance(f, tirx.PrimFunc)}


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize(
    ("block", "target", "heavy"),
    [
        (residual, AVX512, ["convolution", "convolution", "reduction"]),
        (inverted, AVX2, ["convolution", "convolution", "depthwise"]),
        (transformer, NEON, ["matmul", "matmul", "reduction", "reduction"]),
    ],
    ids=["residual", "inverted", "transformer"],
)
def test_heavy_kernels_are_taken_packed_and_vectorized(block, target, heavy, is_free):
    graph = Graph(lambda g: block(g, is_free))
    nests = [nest for f in kernels(graph, target, "views").values() for nest in read_nests(f) or []]
    told = [Product.told_by(nest) for nest in nests if isinstance(nest, Nest)]
    products = [product for product in told if product]
    assert [p.is_packed for p in products] == [True] * sum(
        kind in ("convolution", "matmul") for kind in heavy
    )
    assert {p.kernel.lanes for p in products} == {Machine.of(target).lanes("float32")}
    assert any(p.winograd for p in products) == (block is residual)

    scheduled = kernels(graph, target, "schedule")
    kinds = [kind for f in scheduled.values() for kind in f.attrs.get(KINDS, "").split()]
    assert sorted(kind for kind in kinds if kind != "elementwise") == heavy
    assert ("attention" in scheduled) == (block is transformer)
    for name, func in scheduled.items():
        lanes = [loop for loop in find_all(tirx.For, func.body) if loop.loop_var.name == "lane"]
        assert all(loop.kind == tirx.ForKind.VECTORIZED for loop in lanes), name
        if not (lanes or find_all(tirx.Ramp, func.body) or name.startswith("check")):
            # An image's colours are left to LLVM, which interleaves them by shuffles.
            code = tirx.build(func.with_attr("global_symbol", "f"), target).inspect_source("ll")
            assert re.search(r"shufflevector <\d+ x float>", code), name
        assert not {"exp", "erf", "sigmoid"} & set(
            map(intrinsic_name, find_all(tvm.ir.Call, func.body))
        ), name


@pytest.mark.parametrize(
    ("target", "instruction"),
    [(AVX2, r"vfmadd\w+ps\s.*%ymm"), (AVX512, r"vfmadd\w+ps\s.*%zmm"), (NEON, r"fmla\s+v\d+\.4s")],
    ids=["AVX2", "AVX-512", "NEON"],
)
def test_a_tile_stays_in_registers(target, instruction):
    executable = tle.compile(
        Graph(lambda g: op.matmul(g.input(48, 200), g.const(200, 192))).mod, target
    )
    blocks = re.split(r"\n\.LBB\w+:", executable.mod.imports[0].inspect_source("asm"))
    inner = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    loop = re.split(r"\n\t(?:jne|jb|b\.ne|cbnz)\b", inner)[0]
    tile = microkernels.choose(Machine.of(target), *[FLOAT32] * 3).tile(Machine.of(target), 48, 192)
    assert len(re.findall(instruction, loop)) >= tile.rows * tile.columns // Machine.of(
        target
    ).lanes("float32")
    assert not re.search(r"mm\d+, -?\d*\(%rsp\)|str\s+q\d+, \[sp", loop)


@pytest.mark.parametrize("target", [AVX2, AVX512, NEON], ids=["AVX2", "AVX-512", "NEON"])
def test_tiles_fit_the_registers(target):
    machine = Machine.of(target)
    kernel = microkernels.choose(machine, *[FLOAT32] * 3)
    for rows, columns in (3136, 64), (49, 1000), (5, 3):
        tile = kernel.tile(machine, rows, columns)
        assert tile.rows <= rows
        assert (tile.rows + 1) * tile.columns // kernel.lanes < machine.registers


@pytest.mark.parametrize(("size", "is_fetched"), [(7, False), (112, True)])
def test_data_beyond_the_cache_is_fetched_ahead(size, is_fetched):
    def body(g):
        wide = g.conv(image(g, 96, size, is_free=False), 96, 3, groups=96, padding=1, strides=2)
        return g.conv(wide, 16)

    scheduled = kernels(Graph(body), AVX2, "schedule").values()
    for kind in "depthwise", "convolution":
        (func,) = [f for f in scheduled if kind in f.attrs.get(KINDS, "")]
        hints = [c for c in find_all(tvm.ir.Call, func.body) if intrinsic_name(c) == "prefetch"]
        assert any(func.params[0] in variables(hint) for hint in hints) == is_fetched


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), ("float16", 1e-3)])
def test_long_sums_are_blocked(dtype, tolerance):
    graph = Graph(
        lambda g: [
            g.emit(op.matmul(g.input(29, 6144), g.const(6144, 100))),
            g.conv((1, 700, 5, 5), 70, 3, strides=2),
        ]
    )
    got = Runner(graph.mod, tle.compile(graph.mod, dtype=dtype))(graph.inputs)
    assert_close(got, graph.run(), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), ("float16", 1e-3)])
def test_a_free_count_of_rows_may_end_in_a_short_tile(dtype, tolerance):
    weight = np.random.default_rng(0).uniform(-1, 1, (6144, 100)).astype("float32")
    graph = Graph(
        lambda g: op.matmul(g.given(g.random(1, 6144), [symbol("n"), 6144]), relax.const(weight))
    )
    runner = Runner(graph.mod, tle.compile(graph.mod, dtype=dtype))
    for rows in *range(1, 20), 193, 194:
        x = graph.random(rows, 6144)
        assert_close(runner([x]), [x @ weight], tolerance)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("shape", [(2, 16, 9, 14), (16, 16, 16, 16)])
def test_winograd(shape, size, monkeypatch):
    monkeypatch.setattr("tvm_layout_ext.backends.cpu.ops.winograd.best_size", lambda *_: size)

    def body(g):
        x = g.given(
            g.random(*shape), [symbol("n"), 16, symbol("h"), shape[3]] if size == 4 else None
        )
        return nn.relu(g.conv(g.conv(x), 21, 3, padding=(1, 0, 2, 1)) + g.const(21, 1, 1))

    graph = Graph(body)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


def test_a_weight_is_packed_without_a_permuted_copy():
    graph = Graph(lambda g: inverted(g, is_free=False))
    job = pipeline.Job.of("channels_last", None, target=AVX2)
    planned = pipeline.run(graph.mod, job, "layout")
    layouts = [call.attrs.kernel_layout for call in calls(planned, "nn.conv2d")]
    assert layouts == ["OIHW", "HWIO", "OIHW"]  # a depthwise one is read as it lies


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize(
    ("size", "taps", "padding"),
    [((14, 9), 3, 12), ((13, 13), 3, 12), ((23, 15), 3, [11, 14, 2, 0]), ((2, 1), 2, 11)],
)
def test_a_widely_dilated_convolution_skips_its_padding(size, taps, padding, is_free):
    def body(g):
        x = g.given(g.random(2, 64, *size), [2, 64, *(map(symbol, "hw") if is_free else size)])
        return g.conv(x, 72, taps, padding=padding, dilation=12 if taps == 3 else 22) + g.const(1)

    graph = Graph(body)
    assert any("shifted_sum" in name for name in kernels(graph, AVX2, "views"))
    for dtype, tolerance in (None, 1e-5), ("bfloat16", 2e-2):
        got = Runner(graph.mod, tle.compile(graph.mod, dtype=dtype))(graph.inputs)
        assert_close(got, graph.run(), tolerance)


def kinds_of_loops(func):
    return {loop.kind for loop in find_all(tirx.For, func.body)}


def lowered(graph, until=None):
    return pipeline.run(graph.mod, pipeline.Job.of("channels_last", None, target=AVX2), until)


def test_a_block_is_few_kernels_on_several_threads_in_planned_memory():
    def body(g):
        x = image(g, 16, 28, is_free=False)
        for _ in range(6):
            x = nn.relu(g.conv(x, 16) + g.const(16, 1, 1))
        return x

    scheduled = lowered(graph := Graph(body), "schedule")
    launches = calls(scheduled, "call_tir")
    assert len(launches) == 8  # each convolution with its bias and ReLU, between two copies
    for call in launches[1:-1]:
        assert tirx.ForKind.PARALLEL in kinds_of_loops(scheduled[call.args[0]])
    # Two blocks take turns, and the result has its own.
    assert len(calls(lowered(graph, "memory"), "memory.alloc_storage")) == 3


def test_small_work_wakes_no_threads():
    (func,) = kernels(Graph(lambda g: op.exp(g.input(3, 16))), AVX2, "schedule").values()
    assert tirx.ForKind.PARALLEL not in kinds_of_loops(func)


def product_loops(rows, terms):
    graph = Graph(
        lambda g: op.matmul(g.given(g.random(1, terms), [rows, terms]), g.const(terms, 96))
    )
    (nest,) = read_nests(kernels(graph, AVX2, "views")["matmul"])
    return ProductLoops(nest, Product.told_by(nest), Machine.of(AVX2))


def test_a_long_sum_takes_its_weights_in_panels_that_fit_the_cache():
    long, short = product_loops(48, 6144), product_loops(48, 64)
    assert short.panels == 1 < long.panels
    assert long.panel_size * 4 <= Machine.of(AVX2).level2 // 4
    extents = {plain(loop.extent) for loop in find_all(tirx.For, long.statement())}
    assert long.panels in {extent for extent in extents if isinstance(extent, int)}


@pytest.mark.parametrize(("rows", "has_short_tile"), [(symbol("n"), True), (48, False)])
def test_only_a_dynamic_count_of_rows_gets_a_short_tile(rows, has_short_tile):
    loops = product_loops(rows, 6144)
    unrolled = [x for x in find_all(tirx.For, loops.statement()) if x.kind == tirx.ForKind.UNROLLED]
    # Each tile begins by noting where its rows start.
    starts = [
        x for x in unrolled if isinstance(x.body, tirx.BufferStore) and x.body.value.ty == "int64"
    ]
    heights = sorted(int(loop.extent) for loop in starts)
    assert heights == [loops.tile.rows]
    assert loops.may_be_short == has_short_tile


def takes_winograd(body):
    nests = [n for f in kernels(Graph(body), AVX2, "views").values() for n in read_nests(f) or []]
    products = [Product.told_by(nest) for nest in nests if isinstance(nest, Nest)]
    return any(product and product.winograd for product in products)


def test_winograd_stays_off_an_input_however_it_is_scaled():
    def body(g, first):
        return g.conv(first(g, g.input(1, 64, 28, 28)), 64, 3, padding=1)

    assert takes_winograd(lambda g: body(g, lambda g, x: g.conv(x)))
    assert not takes_winograd(lambda g: body(g, lambda g, x: (x - g.const(64, 1, 1)) * g.const(1)))
    graph = Graph(lambda g: body(g, lambda _, x: x))
    graph.inputs[0][0, 0, 0, 0] = 1e8
    (got,), (want,) = Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run()
    assert_close([got[..., 2:, :]], [want[..., 2:, :]])


@pytest.mark.parametrize("is_bytes", [True, False])
def test_winograd_in_integers_needs_bytes_less_their_zero_point(is_bytes):
    def body(g):
        x = g.given(np.ones((1, 64, 28, 28), "uint8" if is_bytes else "int16"))
        centred = op.astype(x, "int32") - relax.const(3, "int32") if is_bytes else x
        weight = relax.const(np.full((64, 64, 3, 3), 100, "int32" if is_bytes else "int16"))
        return nn.conv2d(centred, weight, padding=1, out_dtype="int32")

    assert takes_winograd(body) == is_bytes


def test_extents_that_are_formulas_do_not_stop_fusion():
    def body(g):
        pooled = nn.max_pool2d(g.given(g.random(2, 1, 9, 8), [2, 1, symbol("h"), 8]), 3, 2)
        return op.sum(op.tanh(op.exp(pooled)) * g.const(1), 2)

    graph = Graph(body)
    assert len(calls(lowered(graph, "fuse"), "call_tir")) == 2
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


def test_an_unknown_stage_raises():
    with pytest.raises(KeyError, match="did you mean 'fuse'"):
        lowered(Graph(lambda g: op.exp(g.input(3))), "fusing")


@pytest.mark.parametrize(("taps", "padding"), [(3, 1), (5, 2), (4, [0, 1, 3, 2])])
def test_strided_windows_keep_their_edges_at_every_free_size(taps, padding):
    def body(g):
        x = g.conv(image(g, 3, 9, is_free=True), 16, 3, strides=2, padding=1)
        x = g.conv(x, 16, taps, groups=16, strides=2, padding=padding)
        return nn.max_pool2d(x, 3, 2, 1)

    graph = Graph(body)
    ours, plain = (
        Runner(graph.mod, make(graph.mod, "llvm")) for make in (tle.compile, tvm.compile)
    )
    for width in range(5, 140, 3):
        inputs = [np.random.default_rng(width).standard_normal((1, 3, 9, width), "float32")]
        assert_close(ours(inputs), plain(inputs), 1e-5)


@pytest.mark.parametrize("by_rules", [False, True], ids=["compile", "rules"])
def test_a_width_that_is_a_multiple_less_a_window_may_be_under_a_tile(by_rules):
    def body(g):
        x = g.given(g.random(1, 3, 6, 17), [1, 3, symbol("w"), 17])
        return nn.max_pool2d(op.repeat(x, 2, axis=2), (1, 12), layout="NHWC")

    mod = Graph(body).mod
    if by_rules:
        with AVX2:
            rules = dlight.ApplyDefaultSchedule(cpu.Reduction())
            executable = tvm.compile(rules(relax.transform.LegalizeOps()(mod)), "llvm")
    else:
        executable = tle.compile(mod)
    for width in range(6, 14):
        x = np.random.default_rng(width).standard_normal((1, 3, width, 17), "float32")
        want = sliding_window_view(x.repeat(2, 2), 12, 2).max(-1)
        assert_close(Runner(mod, executable)([x]), [want], 0)
