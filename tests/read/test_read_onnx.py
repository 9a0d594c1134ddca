"""`load` on small ONNX graphs with free extents, against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import pytest
import tvm
from onnx_models import graph, run_in_onnxruntime
from support import assert_close, calls, copies
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import tvm_layout_ext as tle
from tvm_layout_ext.runtime.runner import Runner

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.uniform(-1, 1, shape).astype("float32")


def ints(*values):
    return np.array(values, "int64")


@pytest.fixture
def load(tmp_path):
    def call(onnx_model, **options):
        onnx.save(onnx_model, tmp_path / "model.onnx")
        return tle.load(tmp_path / "model.onnx", **options)

    return call


def compiled(mod):
    assert tvm.relax.analysis.check_well_formed(mod)
    return Runner(mod, tle.compile(mod))


NUMBERS = {f"n{n}".replace("-", "_"): ints(n) for n in range(-2, 5)} | {"far": ints(2**63 - 1)}
EXTENTS = "s = Shape (x) h = Slice (s, n2, n3) w = Slice (s, n3, n4) "
IMAGE, IMAGES = "float[n,4,h,w] x", [[noise(2, 4, 6, 8)], [noise(4, 4, 4, 4)]]
STEPS, SEQUENCES = (
    "float[t,b,3] x, int32[b] lengths",
    [[noise(5, 2, 3), np.int32([5, 3])], [noise(3, 3, 3), np.int32([3, 1, 2])]],
)
BYTES = RNG.integers(0, 255, (6, 4, 3, 3), "uint8")

# name: (the graph, its sets of inputs)
GRAPHS = {
    "shapes through casts and arithmetic": (
        graph(
            IMAGE,
            "a b c",
            EXTENTS
            + """
            area = Mul (h, w) small = Cast <to = 6> (area) wide = Cast <to = 7> (small)
            flat = Concat <axis = 0> (n0, n_1, wide) a = Reshape (x, flat)
            wanted = Concat <axis = 0> (n_1, n1, h, w) free = Equal (wanted, n_1)
            target = Where (free, n1, wanted) row = ReduceMax (x, n2) b = Expand (row, target)
            real = Cast <to = 1> (w) root = Sqrt (real) c = Div (x, root)""",
            **NUMBERS,
        ),
        IMAGES,
    ),
    "symbolic arguments": (
        graph(
            IMAGE,
            "a b c d e f g",
            EXTENTS
            + """
            half = Div (w, n2) a = Slice (x, half, far, n3)
            counts = Concat <axis = 0> (n1, n2, n1, h) b = Tile (x, counts)
            less = Sub (n2, half) pads = Concat <axis = 0> (h, less)
            c = Pad <mode = "edge"> (x, pads, , n3)
            rest = Sub (w, half) lengths = Concat <axis = 0> (half, rest)
            d, e = Split <axis = 3> (x, lengths)
            k = Min (w, n3) f, unused = TopK (x, k)
            end = Squeeze (h) g = Range (end, zero, minus)""",
            zero=np.int64(0),
            minus=np.int64(-2),
            **NUMBERS,
        ),
        IMAGES,
    ),
    "slices from the end": (
        graph(
            IMAGE,
            "a b c",
            """
            last = Slice (x, n_1, far, n3) a = Sub (x, last) b = Slice (x, n_2, n0, n2, n_2)
            head = Slice (x, n0, n_1, n2) tail = Slice (x, n1, far, n2) c = Sub (tail, head)""",
            **NUMBERS,
        ),
        IMAGES,
    ),
    "arguments from data": (
        graph(
            IMAGE + ", int64[2] v",
            "a b c d e",
            """
            shape = Concat <axis = 0> (n0, v) a = Reshape (x, shape)
            first = Slice (v, n0, n1) b = Slice (x, n1, first, n3) c = Pad (x, v, , n2)
            positive = Greater (x, zero) d = NonZero (positive)
            count = Gather (v, index) e = Range (index, count, one)""",
            zero=np.float32(0),
            index=np.int64(0),
            one=np.int64(1),
            **NUMBERS,
        ),
        [[*IMAGES[0], ints(3, -1)], [*IMAGES[1], ints(-1, 2)]],
    ),
    "extents that are equal, but not provably": (
        graph(
            IMAGE,
            "y",
            """
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)
            q = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, weight) r = Add (p, q)
            u = Resize (r, , twice) y = Concat <axis = 1> (u, x)""",
            weight=noise(4, 4, 3, 3),
            twice=np.float32([1, 1, 2, 2]),
        ),
        IMAGES,
    ),
    "resizing": (
        graph(
            IMAGE,
            "a b c d",
            EXTENTS
            + """
            a = Resize <mode = "linear"> (x, , odd)
            b = Resize <mode = "cubic", exclude_outside = 1> (x, , odd)
            c = Resize <nearest_mode = "floor",
            coordinate_transformation_mode = "asymmetric"> (x, , odd)
            sizes = Concat <axis = 0> (w, h)
            d = Resize <mode = "linear", axes = [2, 3],
            coordinate_transformation_mode = "align_corners"> (x, , , sizes)""",
            odd=np.float32([1, 1, 1.7, 0.6]),
            **NUMBERS,
        ),
        IMAGES,
    ),
    "recurrent layers": (
        graph(
            STEPS,
            "a b c d e f",
            """
            a, b, c = LSTM <hidden_size = 5, direction = "bidirectional"> (x, w4, r4, b4, lengths)
            d = GRU <hidden_size = 5, linear_before_reset = 1> (x, w3, r3, b3)
            e = GRU <hidden_size = 5, direction = "reverse"> (x, w3, r3, b3, lengths)
            f = RNN <hidden_size = 5, activations = ["Relu"]> (x, w1, r1)""",
            **{
                f"{name}{g}": noise(1 + (g == 4), *shape)
                for g in (1, 3, 4)
                for name, shape in {"w": (5 * g, 3), "r": (5 * g, 5), "b": (10 * g,)}.items()
            },
        ),
        SEQUENCES,
    ),
    "extents that are computed in floats": (
        graph(
            IMAGE,
            "a b c d",
            EXTENTS
            + """
            wide = Resize <mode = "nearest"> (x, , up) a = Resize <mode = "linear"> (wide, , down)
            many = Mul (w, n4) real = Cast <to = 1> (many) part = Mul (real, third)
            whole = Cast <to = 7> (part) odd = Mod (whole, n2) b = Slice (x, odd, far, n3)
            root = Sqrt (real) low = Floor (root) few = Cast <to = 7> (low) rows = Tile (part, few)
            high = Ceil (part) more = Cast <to = 7> (high) cells = Tile (root, more)
            c = Relu (rows) d = Relu (cells)""",
            **{"up": np.float32([1, 1, 1, 16]), "down": np.float32([1, 1, 1, 0.3])},
            third=np.float32(0.3),
            **NUMBERS,
        ),
        IMAGES,
    ),
    "same padding, layer after layer": (
        graph(
            "float[1,2,h,w] x0",
            "x2 x8",
            " ".join(
                f'x{i + 1} = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x{i}, k)'
                for i in range(8)
            ),
            k=noise(2, 2, 3, 5),
        ),
        [[noise(1, 2, 300, 37)], [noise(1, 2, 6, 6)]],
    ),
    "only the branch taken runs": (
        graph(
            "float[n] x, int64 i, bool flag",
            "y",
            """
            y = If (flag) <then_branch = yes () => (a) { a = Gather (x, i) },
                           else_branch = no () => (b) { b = ReduceSum <keepdims = 0> (x) }>""",
        ),
        [[noise(4), np.array(2), np.array(True)], [noise(3), np.array(99), np.array(False)]],
    ),
    "a rank that depends on a branch": (
        graph(
            "float[n,3] x",
            "y",
            """
            s = Shape <end = 1> (x) is_one = Equal (s, n1)
            z = If (is_one) <then_branch = yes () => (a) { a = Squeeze (x, n0) },
            else_branch = no () => (b) { b = Identity (x) }>
            y = Softmax <axis = 0> (z)""",
            **NUMBERS,
        ),
        [[noise(1, 3)], [noise(2, 3)]],
    ),
    "quantized operators": (
        graph(
            "uint8[n,4,5,6] x",
            "a b c",
            """
            a = QLinearConv <pads = [1, 1, 1, 1]> (x, s, z, w, each, zs, t, z, bias)
            b = ConvInteger (x, w, z, z)
            c = QLinearMatMul (x, s, z, m, s, z, t, z)""",
            s=np.float32(1 / 64),
            t=np.float32(1 / 4),
            z=np.uint8(120),
            zs=np.full(6, 131, "uint8"),
            w=BYTES,
            m=BYTES.reshape(6, -1),
            each=np.float32(2.0 ** -np.arange(4, 10)),
            bias=np.int32(np.arange(6) * 99),
        ),
        [[RNG.integers(0, 255, (2, 4, 5, 6), "uint8")]],
    ),
    "a detector's head": (
        graph(
            "float[1,n,4] boxes, float[1,2,n] scores",
            "y",
            """
            rows = NonMaxSuppression (boxes, scores, n3, half, least)
            picked = Gather <axis = 1> (rows, index)
            y = Gather <axis = 1> (boxes, picked)""",
            half=np.float32([0.2]),
            least=np.float32([0]),
            index=np.int64(2),
            **NUMBERS,
        ),
        [[noise(1, n, 4), noise(1, 2, n)] for n in (20, 4)],
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_one_compilation_serves_all_sizes(name, load, capfd):
    onnx_model, input_sets = GRAPHS[name]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run = compiled(load(onnx_model))
    assert capfd.readouterr() == ("", "")
    for inputs in input_sets:
        assert_close(run(inputs), run_in_onnxruntime(onnx_model, inputs))


def test_shape_arithmetic_leaves_no_operators(load):
    @I.ir_module
    class Expected:
        @R.function
        def main(x: R.Tensor(("n", 4, "h", "w"), "float32")):
            n, h, w = T.int64(), T.int64(), T.int64()
            R.func_attr({"num_input": 1})
            with R.dataflow():
                y = R.reshape(x, (n, 4, h * w))
                R.output(y)
            return y

    nodes = (
        EXTENTS + "area = Mul (h, w) flat = Concat <axis = 0> (n0, n_1, area) y = Reshape (x, flat)"
    )
    loaded = load(graph(IMAGE, "y", nodes, **NUMBERS))
    tvm.ir.assert_structural_equal(loaded["main"], Expected["main"])


@pytest.mark.parametrize(
    "middle",
    [
        "b = Tile (a, counts)",
        "b = Slice (a, n1, first, n3)",
        "b = GatherElements <axis = 2> (a, picks)",
    ],
)
def test_run_time_arguments_force_no_copy(middle, load):
    nodes = f"""first = Slice (v, n0, n1) last = Slice (v, n2, n4)
        counts = Concat <axis = 0> (n1, n1, last) a = Conv (x, w) {middle} y = Conv (b, w)"""
    onnx_model = graph(
        "float[2,4,6,8] x, int64[4] v",
        "y",
        nodes,
        w=noise(4, 4, 1, 1),
        picks=RNG.integers(-6, 6, (2, 4, 3, 8)),
        **NUMBERS,
    )
    mod, inputs = load(onnx_model), [*IMAGES[0], ints(5, 1, 2, 3)]
    assert len(copies(tle.optimize(mod))) == 2
    assert_close(compiled(mod)(inputs), run_in_onnxruntime(onnx_model, inputs))


LOOP = """last, y = Loop (count, on, start) <body = step (int64 i, bool c, float[?,?] h)
    => (bool again, float[?,?] new, float[?,?] out) {
        row = Gather (x, i) mixed = MatMul (h, w) new = Add (mixed, row)
        out = Tanh (new) again = Less (i, limit) }>"""


def loop(inputs, nodes="", **arrays):
    arrays = {"on": True, "w": noise(3, 3), "limit": np.int64(9), "zero": np.int64(0), **arrays}
    return graph(inputs, "last y", f"start = Gather (x, zero) {nodes} {LOOP}", **arrays)


@pytest.mark.parametrize(("limit", "steps"), [(9, 5), (2, 3)])
def test_a_loop_ends_at_its_count_or_by_its_condition(limit, steps, load):
    nodes = "s = Shape (x) count = Gather (s, zero)"
    onnx_model, inputs = loop("float[5,n,3] x", nodes, limit=np.int64(limit)), [noise(5, 2, 3)]
    mod = load(onnx_model)
    assert len(calls(mod, "matmul")) == steps
    assert_close(compiled(mod)(inputs), run_in_onnxruntime(onnx_model, inputs))


def test_an_endless_loop_is_refused(load):
    nodes = """y = Loop ("", on, x) <body = step (int64 i, bool c, float[2] h)
        => (bool again, float[2] new) { again = Identity (c) new = Neg (h) }>"""
    with pytest.raises(ValueError, match="never ends"):
        load(graph("float[2] x", "y", nodes, on=True))


@pytest.mark.parametrize("shape", [(2, 5, 3), (4, 4, 4)])
def test_a_scan_along_any_axis_and_either_way(shape, load):
    nodes = """start = ReduceMax <keepdims = 0> (x, n1)
        last, y, z = Scan (start, x, x) <num_scan_inputs = 2, scan_input_axes = [1, -2],
        scan_input_directions = [0, 1], scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
        body = step (float[?,?] h, float[?,?] a, float[?,?] b)
        => (float[?,?] new, float[?,?] p, float[?,?] q) {
            p = Mul (h, a) new = Sub (p, b) q = Neg (new) }>"""
    onnx_model = graph(f"float[n,{shape[1]},c] x", "last y z", nodes, n1=ints(1))
    inputs = [noise(*shape)]
    assert_close(compiled(load(onnx_model))(inputs), run_in_onnxruntime(onnx_model, inputs))


def test_random_operators(load):
    nodes = (
        "a = RandomNormalLike <mean = 3.0, scale = 2.0> (x) b = RandomUniformLike <low = -1.0> (x)"
    )
    run, x = compiled(load(graph("float[n] x", "a b", nodes))), np.zeros(50_000, "float32")
    (normal, uniform), again = run([x]), run([x])
    moments = normal.mean(), normal.std(), uniform.mean(), uniform.min(), uniform.max()
    np.testing.assert_allclose(moments, [3, 2, 0, -1, 1], atol=0.05)
    assert abs(np.corrcoef(normal, again[0])[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("onnx_model", "inputs", "message"),
    [
        (
            graph("float[a] x, float[b] z", "y", "y = Add (x, z)"),
            [noise(3), noise(5)],
            "must agree.*axis 0 of 'x'",
        ),
        (
            graph("float[1,k] x", "y", "y = MatMul (x, w)", w=noise(4, 2)),
            [noise(1, 9)],
            "inner extents",
        ),
        (graph("float[n] x", "y", "y = Reshape (x, s)", s=ints(-1, 2)), [noise(5)], "equally many"),
        (
            graph(IMAGE, "y", "y = Conv (x, w)", w=noise(2, 4, 5, 5)),
            IMAGES[1],
            "at least 5 along H.*axis 2 of 'x'",
        ),
        (
            graph("int64[2] i", "y", "y = Gather (t, i)", t=noise(5, 2)),
            [ints(0, 5)],
            "outside its axis",
        ),
        (
            graph("int64[2] i", "y", "y = GatherElements (t, i)", t=noise(5)),
            [ints(0, -6)],
            "outside its axis",
        ),
        (
            graph("int64[1,1] i", "y", "y = ScatterND (t, i, u)", t=noise(5), u=noise(1)),
            [ints([2**40])],
            "outside its axis",
        ),
        (graph("int64[1] s", "y", "y = ConstantOfShape (s)"), [ints(-3)], "negative"),
    ],
)
def test_bad_inputs_are_errors_at_run_time(onnx_model, inputs, message, load):
    run = compiled(load(onnx_model))
    with pytest.raises(ValueError, match=message):
        run(inputs)


@pytest.mark.parametrize(
    ("nodes", "shapes", "message"),
    [
        ("a = Det (x) y = other.Thing (a)", {}, r"Det \(node 'a'\), other.Thing \(node 'y'\)"),
        ("y = Relu <strength = 2> (x)", {}, r"'y' \(Relu\): its attribute strength=2"),
        ("y = Gemm <strength = 2> (x, x)", {}, r"'y' \(Gemm\): its attribute strength=2"),
        ("a, y = Relu (x)", {}, "its output 1"),
        (
            """y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], dilations = [2, 2],
            ceil_mode = 1, count_include_pad = 1> (x)""",
            {},
            "disagree on the divisor",
        ),
        ("y = Squeeze (x)", {}, "give `shapes`"),
        (
            "y = MaxPool <kernel_shape = [3, 3]> (x)",
            {"x": (1, 4, 2, 9)},
            "at least 3 along H, but gets 2",
        ),
        ("y = Relu (x)", {"z": (1,)}, "did you mean 'x'"),
        ("y = Relu (x)", {"x": (1, 5, 2, 2)}, "does not fit"),
        ("y = Relu (x)", {"x": "large"}, "write it as"),
    ],
)
def test_refusals_name_the_node_and_the_cause(nodes, shapes, message, load):
    with pytest.raises(ValueError, match=message):
        load(graph(IMAGE, "y", nodes), shapes=shapes)


def test_ways_to_declare_a_free_extent(load):
    onnx_model = graph("float[n,?,-1,?] a, float[n] b, float[] c", "y", "y = Relu (a)")
    onnx_model.graph.input[0].type.tensor_type.shape.dim[3].dim_param = "?"
    with pytest.raises(ValueError, match="'c' has no declared rank"):
        load(onnx_model)
    free = load(onnx_model, shapes={"c": (2, 3)})["main"].params[0].ty.shape
    assert len(set(free)) == 4
    params = load(onnx_model, shapes={"a": (5, 1, 2, 3), "c": ()})["main"].params
    assert [list(param.ty.shape) for param in params] == [[5, 1, 2, 3], [5], []]


def test_functions_are_expanded(load):
    onnx_model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19, "local": 1]>
        net (float[n,5] x) => (float[n,3] y) <int64[1] size = {3}> {
            a = local.Leaky <slope = 0.5> (x) b = local.Leaky <slope = 3.0> (a)
            y = CenterCropPad <axes = [1]> (b, size) }
        <domain: "local", opset_import: ["": 19]> Leaky <slope> (v) => (w)
            { w = LeakyRelu <alpha: float = @slope> (v) }""")
    mod, x = load(onnx_model), noise(2, 5)
    assert len(calls(mod, "nn.leakyrelu")) == 2
    assert_close(compiled(mod)([x]), [np.where(x < 0, 1.5 * x, x)[:, 1:4]])


# The words of each expected refusal, and the operators that may get it. Any other fails the test.
REFUSALS = {
    "operators that are not supported": """Adagrad Adam ArrayFeatureExtractor Binarizer Col2Im
        DeformConv Det Expm1 FlexAttention Log1p Momentum TreeEnsemble""",
    "(Log1p): it is not supported": "LogCumSumExp",
    "its axes must be constant": """Pad ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
        ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
    "disagree on the divisor": "AveragePool",
    "the inverse of a one-sided transform": "DFT",
    "with antialiasing its scale must be constant": "Resize",
    "the maximum of other values": "RoiAlign",
    "it scans batches": "Scan",
    "reduction='mean'": "ScatterElements ScatterND",
}


def test_a_seeded_part_of_onnxs_node_tests(load):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    types = {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
    plain = [
        case
        for case in cases
        if {
            v.type.tensor_type.elem_type
            for v in [*case.model.graph.input, *case.model.graph.output]
        }
        <= types
        and not any(word in case.name for word in ("expanded", "training", "random", "bernoulli"))
    ]
    for case in np.random.default_rng(0).choice(plain, 40, replace=False):
        inputs, want = (
            [
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
                for x in side
            ]
            for side in case.data_sets[0]
        )
        try:
            mod = load(case.model)
        except ValueError as error:
            expected = " ".join(names for words, names in REFUSALS.items() if words in str(error))
            assert case.model.graph.node[-1].op_type in expected.split(), error
            continue
        assert_close(compiled(mod)(inputs), want, 1e-3)


@pytest.mark.parametrize("flag", ["transA", "transB", "transBatchA", "transBatchB"])
def test_fused_matmul(load, flag):
    node = f"y = com.microsoft.FusedMatMul <alpha = 0.5, {flag} = 1> (a, b)"
    fused = graph("float[3,3,3,3] a, float[3,3,3,3] b", "y", node)
    inputs = [noise(3, 3, 3, 3), noise(3, 3, 3, 3)]
    assert_close(compiled(load(fused))(inputs), run_in_onnxruntime(fused, inputs))
