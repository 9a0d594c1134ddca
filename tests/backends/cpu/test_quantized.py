"""Quantized models: what moves to 8 bits, what stays whole, and what the integers come to."""

import numpy as np
import onnx
import onnx_models
import pytest
from blocks import AVX2, VNNI
from compiling import check_exactly, run_for
from emulation import arm
from onnx.reference import ReferenceEvaluator
from onnx.utils import Extractor
from onnxruntime.quantization import quantize_dynamic
from rule_cases import CASES
from support import DISTINCT, EQUAL, Graph, assert_close, assert_rewrites, calls, operand_types
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn
from tvm.script import ir as I
from tvm.script import relax as R

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.backends.cpu.machine import host_target, runs_here
from tvm_layout_ext.compat import Constant
from tvm_layout_ext.ir.bindings import all_bindings
from tvm_layout_ext.ir.operators import PRODUCTS
from tvm_layout_ext.ir.tensor import op_name, tensor
from tvm_layout_ext.precision.policies import COMMUTES_WITH_CASTS
from tvm_layout_ext.runtime.runner import Runner
from tvm_layout_ext.simplify import simplify

SCALE, ZERO = relax.const(0.5, "float32"), relax.const(7, "uint8")


def test_moving_operators_work_on_the_bytes():
    @I.ir_module
    class Before:
        @R.function
        def main(q: R.Tensor((2, 3), "uint8"), i: R.Tensor((2, 4), "int64")):
            with R.dataflow():
                x = R.dequantize(q, SCALE, ZERO)
                tiled = R.tile(x, [1, 2])
                picked = R.gather_elements(tiled, i, axis=1)
                padded = R.nn.pad(picked, [0, 0, 1, 1])
                y = R.quantize(padded, SCALE, ZERO, out_dtype="uint8")
                R.output(y)
            return y

    @I.ir_module
    class After:
        @R.function
        def main(q: R.Tensor((2, 3), "uint8"), i: R.Tensor((2, 4), "int64")):
            with R.dataflow():
                tiled = R.tile(q, [1, 2])
                picked = R.gather_elements(tiled, i, axis=1)
                y = R.nn.pad(picked, [0, 0, 1, 1], pad_value=7.0)
                R.output(y)
            return y

    inputs = [np.uint8([[0, 9, 255], [7, 1, 80]]), np.array([[5, 0, 1, 3], [2, 2, 4, 0]])]
    assert_rewrites(simplify, Before, After, 0, inputs)


@pytest.mark.parametrize(("shape", "per_axis"), [(DISTINCT, False), (EQUAL, True)])
@pytest.mark.sweep
def test_every_moving_operator_gives_the_same_values(shape, per_axis):
    def body(g):
        scale = relax.const(np.linspace(0.01, 0.02, 8, dtype="float32")) if per_axis else SCALE
        zero = relax.const(np.arange(8, dtype="uint8")) if per_axis else ZERO
        q = g.given(g.rng.integers(0, 256, shape, "uint8"))
        x = g.emit(op.dequantize(q, scale, zero, 1))
        results = [case.build(g, x, *shape) for case in CASES if case.runs]
        results += [op.concat([x, x], 1), op.gather_elements(x, g.indices(3, *shape), 3)]
        return [g.emit(call) for call in results if op_name(call) in COMMUTES_WITH_CASTS]

    after = Graph(body).check(simplify, 1e-6)
    moved = "gather_elements" if per_axis else "dynamic_strided_slice"
    for name in "tile", moved, *["concat", "nn.max_pool2d", "reshape"] * (not per_axis):
        assert "uint8" in [tensor(call).dtype for call in calls(after, name)], name


def dequantized(g, *shape):
    weight = relax.const(g.rng.integers(-127, 128, shape, "int8"))
    scales = relax.const(g.rng.uniform(1e-3, 2e-3, shape[0]).astype("float32"))
    return op.dequantize(weight, scales, relax.const(np.zeros(shape[0], "int8")), 0)


def block(g):
    def pair(x):
        return g.emit(op.dequantize(op.quantize(x, SCALE, ZERO, out_dtype="uint8"), SCALE, ZERO))

    x = pair(g.input(*DISTINCT) * relax.const(50.0))
    y = pair(nn.conv2d(x, dequantized(g, 8, 8, 3, 3), padding=1) + g.const(8, 1, 1))
    return [g.emit(nn.softmax(y, 1)), g.conv(y), g.emit(op.tile(x, [1, 1, 2, 1]))]


@pytest.mark.parametrize(
    "rewrite",
    [tle.transform.PlanLayout("channels_last"), lambda mod: tle.optimize(mod, dtype="float16")],
    ids=["PlanLayout", "optimize"],
)
def test_an_operator_keeps_its_dequantizes(rewrite):
    after = Graph(block).check(rewrite, 1e-5)
    values = {binding.var: binding.value for binding in all_bindings(after["main"])}
    conv = calls(after, "nn.conv2d")[0]
    assert conv.attrs.data_layout == "NHWC"
    assert [op_name(values[x]) for x in conv.args] == ["relax.dequantize"] * 2
    assert operand_types(after, "nn.conv2d") == ["float32"] * 2
    assert not calls(after, "astype")


def test_explain_counts_requantizations_and_gives_reasons():
    report = tle.explain(Graph(block).mod)
    assert [item["operator"] for item in report.to_dict()["requantizations"]] == ["relax.add"]
    assert [(item.operator, item.reason) for item in report.unconverted] == [
        ("relax.nn.softmax", "in float: only products compute in integers"),
        ("relax.nn.conv2d", "in float: its weight is not in 8 bits"),
    ]
    assert "Requantizations:" in str(report)


def integers(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape, dtype)


# The shape of each weight, and its attributes. The first is Winograd's on some CPUs.
CONVOLUTIONS = [
    ((32, 32, 3, 3), "pads = [1, 1, 1, 1]"),
    ((6, 16, 2, 3), "group = 2, strides = [2, 1], pads = [0, 2, 1, 0]"),
    ((32, 1, 3, 3), "group = 32, pads = [1, 1, 1, 1]"),
]


def quantized_model(data, weight):
    """Its first outputs are int32 sums, and the others are requantized."""
    rng, nodes = np.random.default_rng(0), []
    arrays = {"s": np.float32(0.02), "z": integers(rng, data), "t": np.float32(0.3)}
    for i, (shape, attrs) in enumerate([*CONVOLUTIONS, ((13, 11), "")]):
        axis, w = int(not attrs), integers(rng, weight, *shape)
        w[0] = np.iinfo(weight).max
        arrays |= {f"w{i}": w, f"z{i}": integers(rng, weight, shape[axis])}
        arrays[f"s{i}"] = rng.uniform(1e-3, 2e-3, shape[axis]).astype("float32")
        nodes += [f"f{i} = DequantizeLinear <axis = {axis}> (w{i}, s{i}, z{i})"]
        product = f"Conv <{attrs}>" if attrs else "MatMul"
        nodes += [f"p{i} = {product} (d, f{i})  q{i} = QuantizeLinear (p{i}, t, z)"]
    arrays |= {"z4": integers(rng, weight), "w4": integers(rng, weight, 5, 3, 3, 3)}
    nodes += [
        f"i0 = ConvInteger <{CONVOLUTIONS[0][1]}> (x, w0, z, z4)",
        "i1 = MatMulInteger (x, w3, z, z3)",
        "u, scale, zero = DynamicQuantizeLinear (image)",
        "i2 = ConvInteger <pads = [1, 0, 2, 1]> (u, w4, zero, z4)",
    ]
    outputs = [
        *(f"int32[?,?,?,?] i{i}" for i in range(3)),
        *(f"{data}[?,?,?,?] q{i}" for i in range(4)),
    ]
    inputs = f"{data}[1,32,14,13] x, float[1,3,6,5] image"
    text = "d = DequantizeLinear (x, s, z) " + " ".join(nodes)
    x = integers(rng, data, 1, 32, 14, 13)
    x[..., :4, :4] = np.iinfo(data).max
    image = rng.standard_normal((1, 3, 6, 5), "float32")
    return onnx_models.model(inputs, ", ".join(outputs), text, **arrays), [x, image]


@pytest.mark.parametrize(
    ("data", "weight", "target"),
    [
        ("uint8", "int8", host_target()),
        ("int8", "uint8", AVX2),
        pytest.param("uint8", "uint8", arm("dotprod"), marks=pytest.mark.arm),
        pytest.param("int8", "int8", arm(), marks=pytest.mark.arm),
    ],
    ids=["host", "AVX2", "Arm with dot products", "plain Arm"],
)
def test_sums_are_exact_and_requantized_within_a_step(data, weight, target, tmp_path):
    model, inputs = quantized_model(data, weight)
    onnx.save(model, tmp_path / "model.onnx")
    mod = tle.load(tmp_path / "model.onnx")
    summed = pipeline.run(mod, pipeline.Job.of("channels_last", None, target=target), "integers")
    assert {tensor(call).dtype for call in calls(summed, "nn.conv2d", "matmul")} == {"int32"}
    got = run_for(mod, inputs, target)
    want = ReferenceEvaluator(model).run(None, dict(zip(["x", "image"], inputs, strict=True)))
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a.astype(int), b.astype(int), 0, int(a.dtype != "int32"))
        assert (a == b).mean() > 0.99


@pytest.mark.parametrize("weight", ["int8", "uint8"])
def test_a_large_weight_stays_in_bytes_without_a_dot_product_of_bytes(weight):
    rng = np.random.default_rng(0)
    arrays = {"w": integers(rng, weight, 384, 405), "k": integers(rng, weight, 136, 128, 3, 3)}
    arrays["k"][0] = arrays["w"][:, 0] = np.iinfo(weight).min
    model = onnx_models.model(
        "uint8[n,384] x, uint8[1,128,12,12] image",
        "int32[?,?] y, int32[?,?,?,?] c",
        "y = MatMulInteger (x, w, z, zw)  c = ConvInteger <pads = [1, 1, 1, 1]> (image, k, z, zw)",
        z=np.uint8(3),
        zw=np.array(0 if weight == "int8" else 100, weight),
        **arrays,
    )
    mod = tle.load(model)
    summed = pipeline.run(mod, pipeline.Job.of("channels_last", None, target=AVX2), "integers")
    assert {tensor(x.args[1]).dtype for x in calls(summed, "nn.conv2d", "matmul")} == {"int8"}
    if not runs_here(AVX2):
        pytest.skip("this CPU lacks its instructions")
    run = Runner(mod, tle.compile(mod, AVX2))
    for rows in 1, 23:
        feed = {"x": integers(rng, "uint8", rows, 384)}
        feed["image"] = integers(rng, "uint8", 1, 128, 12, 12)
        for got, want in zip(run(feed), ReferenceEvaluator(model).run(None, feed), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


# The shape of each weight, and its attributes.
TRANSPOSED = [
    ((8, 5, 4, 4), "strides = [2, 2], pads = [1, 1, 1, 1]"),
    ((8, 3, 3, 2), "group = 2, strides = [2, 3], pads = [3, 0, 0, 1], output_padding = [1, 2]"),
    ((8, 2, 2, 3), "dilations = [2, 1], pads = [0, 3, 1, 0]"),
]


def model_without_plain_weights(data, other, side):
    """Transposed convolutions, products of activations, and a join of parts with other scales."""
    rng, nodes = np.random.default_rng(0), []
    arrays = {"s": np.float32(0.02), "t": np.float32(0.3), "fine": np.float32(1 / 256)}
    arrays |= {"nothing": np.float32(0)}
    arrays |= {"z": integers(rng, data), "zb": integers(rng, other), "none": np.uint8(0)}
    for i, (shape, attrs) in enumerate([*TRANSPOSED, ((8, 4, 3, 2), "")]):
        arrays |= {f"w{i}": integers(rng, other, *shape), f"z{i}": integers(rng, other, shape[1])}
        arrays[f"s{i}"] = rng.uniform(1e-3, 2e-3, shape[1]).astype("float32")
        nodes += [f"f{i} = DequantizeLinear <axis = 1> (w{i}, s{i}, z{i})"]
        operands = f"<{attrs}> (d" if attrs else "(pixel"
        nodes += [f"t{i} = ConvTranspose {operands}, f{i})"]
    nodes += [
        "sums = MatMulInteger (x, b, z, zb)",
        "bytes = QLinearMatMul (x, s, z, b, s, zb, t, z)",
        "e = DequantizeLinear (b, s, zb)  scores = MatMul (d, e)",
        "p = Softmax (d)  q = QuantizeLinear (p, fine, none)  r = DequantizeLinear (q, fine, none)",
        "lost = IsNaN (r)  safe = Where (lost, nothing, r)  u = QuantizeLinear (safe, s, z)",
        "v = DequantizeLinear (u, s, z)  blend = MatMul (v, e)",
        "half = QLinearMatMul (x, s, z, b, t, zb, t, z)  old = DequantizeLinear (half, fine, z)",
        "both = Concat <axis = 3> (old, d)",
        "joined = QuantizeLinear (both, s, zb)",
    ]
    inputs = {"x": (data, [2, 8, 5, 7]), "b": (other, [8, 7, 19]), "y": (data, [1, 8, 1, 1])}
    declared = f"{data}[2,8,5,{side}] x, {other}[8,{side},19] b, {data}[1,8,1,1] y"
    outputs = dict.fromkeys(["t0", "t1", "t2", "t3", "scores", "blend"], "float")
    outputs |= {"sums": "int32", "bytes": data, "joined": other}
    text = "d = DequantizeLinear (x, s, z)  pixel = DequantizeLinear (y, s, z) " + " ".join(nodes)
    results = ", ".join(f"{dtype}[?,?,?,?] {name}" for name, dtype in outputs.items())
    given = [integers(rng, dtype, *shape) for dtype, shape in inputs.values()]
    given[0][0, 0], given[1][0] = np.iinfo(data).max, np.iinfo(other).min
    return onnx_models.model(declared, results, text, **arrays), given


@pytest.mark.parametrize(
    ("data", "other", "side", "target"),
    [
        ("uint8", "uint8", "n", host_target()),
        ("int8", "int8", 7, AVX2),
        pytest.param("uint8", "int8", 7, arm("dotprod"), marks=pytest.mark.arm),
    ],
    ids=["host", "AVX2", "Arm"],
)
def test_transposed_convolutions_and_activations_sum_exactly(data, other, side, target):
    model, inputs = model_without_plain_weights(data, other, side)
    mod = tle.load(model)
    summed = pipeline.run(mod, pipeline.Job.of("channels_last", None, target=target), "integers")
    products = calls(summed, "nn.conv2d", "nn.conv2d_transpose", "matmul")
    in_float = [op_name(call) for call in products if tensor(call).dtype != "int32"]
    assert in_float == ["relax.matmul"] * (side == "n")  # only a softmax bounds a free sum
    reasons = [x.reason for x in tle.explain(mod).unconverted if x.operator in PRODUCTS]
    assert reasons == ["in float: its sums could overflow int32"] * len(in_float)
    assert [tensor(call).dtype for call in calls(summed, "concat")] == [other]
    # ONNX's reference fails on transposed groups. Without VNNI, ONNX Runtime's matmuls saturate.
    feed = dict(zip(["x", "b", "y"], inputs, strict=True))
    matmuls = Extractor(model).extract_model(list(feed), [x.name for x in model.graph.output[4:]])
    want = onnx_models.run_in_onnxruntime(model, inputs)[:4]
    want += ReferenceEvaluator(matmuls).run(None, feed)
    for a, b in zip(run_for(mod, inputs, target), want, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        limit = {"int32": 0, "float32": 1e-5 * np.abs(b).max()}.get(str(a.dtype), 1)
        np.testing.assert_allclose(a.astype(float), b.astype(float), 0, limit)


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((8, 4, 1, 1), {"strides": 2}, "in integers, it would mostly multiply zeros"),
        ((8, 1, 4, 4), {"groups": 8}, "its groups are too narrow for a dot product"),
    ],
)
def test_a_transposed_convolution_that_would_lose_stays_in_float(shape, options, reason):
    def body(g):
        x = op.dequantize(g.given(integers(g.rng, "uint8", *DISTINCT)), SCALE, ZERO)
        weight = op.dequantize(relax.const(integers(g.rng, "uint8", *shape)), SCALE, ZERO)
        return nn.conv2d_transpose(x, weight, **options)

    assert [x.reason for x in tle.explain(Graph(body).mod).unconverted] == [f"in float: {reason}"]


def test_an_image_is_rounded_as_its_colours_come_last():
    image = (np.arange(3 * 2 * 37, dtype="float32").reshape(1, 3, 2, 37) - 20) * 0.75  # with ties

    def pixels(x):
        rounded = op.permute_dims(op.quantize(x, SCALE, ZERO, out_dtype="uint8"), [0, 2, 3, 1])
        return nn.pad(rounded, [0, 0, 1, 0, 2, 1, 0, 1], pad_value=7.0)

    steps = np.clip(np.rint(image * 2) + 7, 0, 255).astype("uint8").transpose(0, 2, 3, 1)
    want = np.pad(steps, [(0, 0), (1, 0), (2, 1), (0, 1)], constant_values=7)
    check_exactly(image, [(pixels, want)])


def test_weights_alone_stay_narrow():
    def body(g):
        table = g.emit(dequantized(g, 50, 64))
        rows = op.take(
            op.dequantize(relax.const(integers(g.rng, "uint8", 50, 64)), SCALE, ZERO),
            g.given(np.arange(30)),
            0,
        )
        return [
            g.emit(op.matmul(op.tanh(rows), op.permute_dims(table))),
            g.emit(nn.conv2d(g.input(1, 8, 6, 5), dequantized(g, 64, 8, 3, 3))),
        ]

    graph = Graph(body)
    fused = pipeline.run(
        graph.mod, pipeline.Job.of("channels_last", None, target=host_target()), "views"
    )
    constants = [
        tensor(x) for c in calls(fused, "call_tir") for x in c.args[1] if isinstance(x, Constant)
    ]
    assert sorted(t.dtype for t in constants if t.elements > 1000) == ["int8", "int8", "uint8"]
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


def test_onnx_runtimes_own_operators(tmp_path):
    rng = np.random.default_rng(0)
    nodes = {
        "QLinearAdd": "(x, s, z, y, t, z, t, z)",
        "QLinearMul": "(x, s, z, y, t, z, t, z)",
        "QLinearSigmoid": "(x, s, z, s, z)",
        "QLinearLeakyRelu": "<alpha = 0.2> (x, s, z, s, z)",
        "QLinearSoftmax": "<axis = 1, opset = 13> (x, s, z, fine, none)",
        "QLinearGlobalAveragePool": "(x, s, z, s, z)",
        "QLinearAveragePool": "<kernel_shape = [2, 2]> (x, s, z, s, z)",
        "QLinearConcat": "<axis = 1> (t, z, x, s, z, y, t, z)",
        "QGemm": "<transB = 1> (a, s, z, w, fine, centre, bias, t, z)",
    }
    model = onnx_models.model(
        "uint8[1,3,4,5] x, uint8[1,3,4,5] y, uint8[2,7] a",
        ", ".join(f"uint8[{'?,?' if name == 'QGemm' else '?,?,?,?'}] {name}" for name in nodes),
        " ".join(f"{name} = com.microsoft.{name} {rest}" for name, rest in nodes.items()),
        **{"s": np.float32(0.02), "t": np.float32(0.05), "fine": np.float32(1 / 256)},
        **{"z": np.uint8(100), "none": np.uint8(0), "centre": np.int8(0)},
        w=rng.integers(-64, 64, (6, 7), "int8"),
        bias=rng.integers(-999, 999, 6, "int32"),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "model.onnx")
    inputs = [integers(rng, "uint8", *shape) for shape in [(1, 3, 4, 5), (1, 3, 4, 5), (2, 7)]]
    mod = tle.load(tmp_path / "model.onnx")
    got = Runner(mod, tle.compile(mod))(inputs)
    for a, b in zip(got, onnx_models.run_in_onnxruntime(model, inputs), strict=True):
        np.testing.assert_allclose(a.astype(int), b.astype(int), 0, 1)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_lstm(tmp_path, per_channel):
    rng = np.random.default_rng(0)
    shapes = {"w": (2, 20, 3), "r": (2, 20, 5), "b": (2, 40), "x": (4, 2, 3)}
    weights = {name: rng.uniform(-1, 1, shape).astype("float32") for name, shape in shapes.items()}
    x = weights.pop("x")
    node = 'y = LSTM <hidden_size = 5, direction = "bidirectional"> (x, w, r, b)'
    model = onnx_models.model("float[n,2,3] x", "float[n,2,2,5] y", node, **weights)
    # With weights of all 8 bits, ONNX Runtime saturates on an x86 CPU that lacks VNNI.
    path = tmp_path / "model.onnx"
    quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    want = onnx_models.run_in_onnxruntime(onnx.load(path), [x])
    assert_close(tle.Session(path).run(None, {"x": x}), want, 0.02)


def test_a_zero_point_of_higher_rank_keeps_its_axes():
    def body(g):
        x = op.astype(g.given(np.ones((4, 4), "uint8")), "int32") - relax.const(np.int32([[[3]]]))
        return op.matmul(x, relax.const(np.ones((4, 4), "int32")))

    graph = Graph(body)
    (got,) = Runner(graph.mod, tle.compile(graph.mod))(graph.inputs)
    np.testing.assert_array_equal(got, np.full((1, 4, 4), -8, "int32"), strict=True)


def test_a_clip_up_to_the_largest_float_before_a_quantize():
    def body(g):
        x = op.dequantize(g.given(np.full((1, 4, 5, 5), 99, "uint8")), SCALE, ZERO)
        y = op.clip(nn.conv2d(x, dequantized(g, 8, 4, 3, 3)), 0, float(np.finfo("float32").max))
        return op.quantize(y, SCALE, ZERO, out_dtype="uint8")

    graph = Graph(body)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run(), 1 / 128)


@pytest.mark.parametrize("target", [VNNI, AVX2], ids=["vnni", "avx2"])
@pytest.mark.parametrize("terms", [1, 3])
def test_activations_with_fewer_terms_than_a_step_takes(terms, target):
    declared = f"uint8[5,{terms}] x, int8[{terms},19] y"
    model = onnx_models.model(declared, "int32[5,19] sums", "sums = MatMulInteger (x, y)")
    rng = np.random.default_rng(0)
    x, y = integers(rng, "uint8", 5, terms), integers(rng, "int8", terms, 19)
    (got,) = run_for(tle.load(model), [x, y], target)
    np.testing.assert_array_equal(got, x.astype("int32") @ y)
