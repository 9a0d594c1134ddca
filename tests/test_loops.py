"""Loops whose count comes at run time: read, planned across their edge, and run."""

import collections

import numpy as np
import pytest
import tvm
from compiling import UNOPTIMIZED
from onnx_models import graph, run_in_onnxruntime
from support import NHWC, assert_close, run
from tvm import relax
from tvm.relax.transform import ConvertLayout, ToMixedPrecision

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.compat import Constant
from tvm_layout_ext.ir.bindings import all_bindings
from tvm_layout_ext.ir.loops import loops_in
from tvm_layout_ext.ir.tensor import op_name, tensor
from tvm_layout_ext.report.counting import is_copy
from tvm_layout_ext.runtime.runner import Runner

RNG = np.random.default_rng(0)


def noise(*shape):
    return RNG.uniform(-1, 1, shape).astype("float32")


def number(value):
    return np.array(value, "int64")


def loop(results, start, state, gives, nodes, count="n"):
    """Its body's names are the graph's too, so they must differ from loop to loop."""
    i = f"i_{results.split(',')[0]}"
    typed = [f"int64 {i}", f"bool c{i}", *state], [f"bool d{i}", *gives]
    ends = "" if "GOES_ON" in nodes else "GOES_ON = Identity (WENT_ON)"
    nodes = f"{nodes} {ends}".replace("GOES_ON", f"d{i}").replace("WENT_ON", f"c{i}")
    body = f"b ({', '.join(typed[0])}) => ({', '.join(typed[1])}) {{ {nodes.replace('STEP', i)} }}"
    return f"{results} = Loop ({', '.join([count, 'yes', *start])}) <body = {body}>"


def net(inputs, outputs, *nodes, **arrays):
    numbers = {"yes": True, "zero": number(0), "two": number(2), "back": number(-1)}
    numbers |= {"axis0": number([0]), "axis1": number([1])}
    used = {name: x for name, x in numbers.items() if any(name in node for node in nodes)}
    return graph(inputs, outputs, " ".join(nodes), **used, **arrays)


def compiled(mod):
    assert relax.analysis.check_well_formed(mod)
    return Runner(mod, tle.compile(mod, UNOPTIMIZED))


def check(model, *input_sets):
    ours = compiled(mod := tle.load(model))
    for inputs in input_sets:
        assert_close(ours(inputs), run_in_onnxruntime(model, inputs))
    return mod, ours


def in_steps(mod, *names):
    values = [b.value for each in loops_in(mod).values() for b in all_bindings(each.step)]
    return [x for x in values if op_name(x).removeprefix("relax.") in names]


def copies_in_steps(mod):
    return list(filter(is_copy, in_steps(mod, "permute_dims", "layout_transform")))


def test_decoding_until_an_end_token_with_a_cache_that_grows():
    step = """row = Gather (table, token) all = Concat <axis = 0> (keys, row) t = Transpose (all)
        s = MatMul (row, t) p = Softmax (s) v = MatMul (p, all) sum = Add (v, row)
        logits = MatMul (sum, w) next = ArgMax <axis = 1, keepdims = 0> (logits)
        ends = Equal (next, zero) more = Not (ends) GOES_ON = Squeeze (more)
        out = Identity (next)"""
    state = ["int64[1] token", "float[?,6] keys"]
    gives = ["int64[1] next", "float[?,6] all", "int64[1] out"]
    decoding = loop("last, cache, tokens", ["first", "past"], state, gives, step, "most")
    arrays = {"table": np.eye(6, dtype="float32"), "most": number(4)}
    arrays["w"] = np.roll(arrays["table"], 1, 1)
    model = net("int64[1] first, float[n,6] past", "last cache tokens", decoding, **arrays)
    inputs = [[number([first]), noise(n, 6) / 9] for first, n in ((4, 0), (5, 3), (1, 1))]
    _, ours = check(model, *inputs)
    assert [len(ours(each)[2]) for each in inputs] == [2, 1, 4]


def test_nested_loops_a_branch_and_a_state_that_stretches():
    inner = loop("g", ["h"], ["float[?,3] k"], ["float[?,3] l"], "l = Add (k, x)", "STEP")
    step = f"""{inner} m = Mod (STEP, two) odd = Cast <to = 9> (m) new = If (odd) <
        then_branch = t () => (float[?,3] p) {{ a = MatMul (g, w) p = Tanh (a) }},
        else_branch = e () => (float[?,3] q) {{ q = Neg (g) }}>"""
    outer = loop("y", ["h0"], ["float[?,3] h"], ["float[?,3] new"], step)
    model = net("float[b,3] x, int64 n", "y", outer, h0=noise(1, 3), w=noise(3, 3))
    sizes = (4, 5), (3, 0), (1, 2), (3, -1)
    mod, _ = check(model, *([noise(b, 3), number(n)] for b, n in sizes))
    fused = pipeline.run(mod, pipeline.Job.of(None, None, target=UNOPTIMIZED), until="fuse")
    assert any("matmul" in x.name_hint and "tanh" in x.name_hint for x in fused.get_global_vars())


def sequence_loop(result, start, nodes):
    names = f"seq(float[?]) old{result}", f"seq(float[?]) new{result}"
    nodes = nodes.replace("OLD", f"old{result}").replace("NEW", f"new{result}")
    return loop(result, [start], names[:1], names[1:], nodes)


def test_sequences_that_grow():
    reading = """r = SequenceAt (rows, STEP) p = SequenceAt (OLD, back) a = Sub (r, p)
        NEW = SequenceInsert (OLD, a)"""
    ragged = (
        """u = Unsqueeze (STEP, axis0) t = Slice (h0, axis0, u) NEW = SequenceInsert (OLD, t)"""
    )
    chosen = """row = Gather (x, STEP) m = Mod (STEP, two) odd = Cast <to = 9> (m) NEW = If (odd) <
        then_branch = t () => (seq(float[3]) more) { more = SequenceInsert (OLD, row) },
        else_branch = e () => (seq(float[3]) same) { same = Identity (OLD) }>"""
    model = net(
        "float[t,3] x",
        "stacked count joined odds",
        "rows = SplitToSequence <keepdims = 0> (x) n = SequenceLength (rows)",
        "e1 = SequenceConstruct (h0) e2 = SequenceEmpty () e3 = SequenceEmpty ()",
        *map(sequence_loop, ("s1", "s2", "s3"), ("e1", "e2", "e3"), (reading, ragged, chosen)),
        "stacked = ConcatFromSequence <axis = 1, new_axis = 1> (s1) count = SequenceLength (s1)",
        "joined = ConcatFromSequence <axis = 0> (s2)",
        "odds = ConcatFromSequence <axis = 0, new_axis = 1> (s3)",
        h0=noise(3),
    )
    mod, _ = check(model, [noise(7, 3)], [noise(3, 3)])
    assert len(in_steps(tle.optimize(mod), "call_tir_inplace")) == 3


def test_a_long_scan_along_any_axis_and_either_way(tmp_path):
    nodes = """last, y, z = Scan (start, x, x) <num_scan_inputs = 2, scan_input_axes = [1, -1],
        scan_input_directions = [0, 1], scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
        body = step (float[2] h, float[2] a, float[2] b) => (float[2] new, float[2] p, float[2] q)
        { new = Max (h, a) p = Sub (new, b) q = Neg (a) }>"""
    mod = tle.load(net("float[2] start, float[2,t] x", "last y z", nodes))
    tle.compile(mod, UNOPTIMIZED).export_library(tmp_path / "scan.so")
    with tle.stock():
        ours = Runner(mod, tvm.runtime.load_module(tmp_path / "scan.so"))
    for steps in 100_000, 2, 0:
        start, x = np.float32([-1, 0]), noise(2, steps)
        peaks = np.maximum.accumulate(np.concatenate([start[:, None], x], 1), 1)
        assert_close(ours([start, x]), [peaks[:, -1], peaks[:, :0:-1] - x, -x.T], 0)


def test_outputs_whose_shape_only_a_step_can_tell():
    step = "u = Unsqueeze (STEP, axis0) end = Add (u, k) o = Slice (x, u, end)"
    model = net("float[m] x, int64 n, int64[1] k", "y", loop("y", [], [], ["float[?] o"], step))
    _, ours = check(model, [noise(9), number(4), number([3])])
    with pytest.raises(ValueError, match="outputs of different shapes"):
        ours([noise(5), number(4), number([3])])


def counted(count, step="new = Neg (h)"):
    nodes = loop(
        "y, z", ["x"], ["float[?] h"], ["float[?] new", "float[?] h2"], f"{step} h2 = Abs (h)"
    )
    return tle.load(net("float[2] x", "y z", nodes, n=number(count)))


@pytest.mark.parametrize(("count", "loops"), [(0, 1), (3, 0), (17, 1), (10**9, 1)])
def test_only_a_few_steps_are_unrolled_and_a_fixed_count_gives_a_fixed_shape(count, loops):
    mod = counted(count)
    assert len(loops_in(mod)) == loops
    assert list(mod["main"].ret_ty.fields[1].shape) == [count, 2]


def test_a_state_whose_rank_changes_needs_counted_steps():
    nodes = loop("y", ["x"], ["float[] h"], ["float[] new"], "new = Unsqueeze (h, axis0)")
    assert tle.load(net("float[2] x", "y", nodes, n=number(18)))["main"].ret_ty.ndim == 19
    with pytest.raises(ValueError, match=r"\(Loop\): its state changes from float32\[2\]"):
        tle.load(net("float[2] x, int64 n", "y", nodes))


def test_a_branch_that_would_change_the_states_rank_raises_only_if_it_is_taken():
    step = """u = Unsqueeze (STEP, axis0) end = Add (u, k) part = Slice (x, u, end)
        size = Shape <end = 1> (part) is_one = Equal (size, axis1)
        row = If (is_one) <then_branch = t () => (float[] a) { a = Squeeze (part, axis0) },
            else_branch = e () => (float[] b) { b = Identity (part) }>
        new = Add (h, row)"""
    nodes = loop("y", ["h0"], ["float[] h"], ["float[] new"], step)
    model = net("float[t,5] x, float[5] h0, int64 n, int64[1] k", "y", nodes)
    mod, ours = check(model, [noise(4, 5), noise(5), number(3), number([1])])
    assert list(mod["main"].ret_ty.shape) == [5]
    with pytest.raises(ValueError, match="changes the rank of a loop's state"):
        ours([noise(4, 5), noise(5), number(3), number([2])])


def with_list(step):
    nodes = loop("last", ["start"], ["seq(float[?]) old"], ["seq(float[?]) new"], step)
    ends = "y = SequenceAt (last, zero) z = SequenceAt (last, back)"
    return net(
        "float[3] a, float[m] b, int64 n", "y z", "start = SequenceConstruct (a, b)", nodes, ends
    )


def test_the_items_of_a_sequence_that_keeps_its_length_may_be_replaced():
    step = """p = SequenceAt (old, zero) q = Cos (p) rest = SequenceErase (old, zero)
        new = SequenceInsert (rest, q, zero)"""
    check(with_list(step), *([noise(3), noise(5), number(n)] for n in (0, 3)))


def test_the_items_of_a_growing_sequence_that_is_read_need_one_shape():
    step = "p = SequenceAt (old, back) q = Cos (p) new = SequenceInsert (old, q)"
    _, ours = check(with_list(step), [noise(3), noise(3), number(3)])
    with pytest.raises(ValueError, match="the items of a sequence differ in shape"):
        ours([noise(3), noise(5), number(3)])


@pytest.mark.parametrize("rows", [3, "t"])
def test_unbind_as_pytorch_exports_it_drops_the_axis(rows):
    nodes = "items = SplitToSequence <keepdims = 0> (x, one) y = SequenceAt (items, two)"
    check(net(f"float[{rows},5] x", "y", nodes, one=number(1)), [noise(3, 5)])


def test_work_leaves_the_step_unless_it_may_fail():
    step = """a = MatMul (x, w) b = Gather (x, k) q = Div (k, k) c = Gather (x, q)
        new = Sum (h, a, b, c)"""
    nodes = loop("y", ["x"], ["float[3] h"], ["float[3] new"], step)
    mod = tle.optimize(tle.load(net("float[3] x, int64 n, int64 k", "y", nodes, w=noise(3, 3))))
    assert [len(in_steps(mod, name)) for name in ("matmul", "take", "divide")] == [0, 2, 1]


def recurrence(shape, update="new = Tanh (sum)"):
    """With a state, a scanned and a fixed input, an output, and a weight that needs folding."""
    dims, channels = ",".join(map(str, shape)), shape[1]
    step = f"""x = Gather (xs, STEP) a = Conv <pads = [1,1,1,1]> (h, turned) b = Conv (x, u)
        c = Conv (z, u) sum = Sum (a, b, c) {update} out = Identity (new)"""
    state, *gives = (f"float[{dims}] {name}" for name in ("h", "new", "out"))
    model = net(
        f"float[t,{dims}] xs, float[{dims}] h0, float[{dims}] z",
        "last ys",
        "s = Shape (xs) n = Gather (s, zero) turned = Transpose <perm = [1,0,2,3]> (w)",
        loop("last, ys", ["h0"], [state], gives, step),
        w=noise(channels, channels, 3, 3) / 9,
        u=noise(channels, channels, 1, 1) / 3,
    )
    inputs = [noise(3, *shape), noise(*shape), noise(*shape)]
    return tle.load(model), inputs, run_in_onnxruntime(model, inputs)


@pytest.mark.parametrize(
    ("shape", "layout", "stored"),
    [((2, 8, 3, 5), "channels_last", (2, 3, 5, 8)), ((4, 4, 4, 4), "NCHW2c", (4, 2, 4, 4, 2))],
)
def test_the_state_keeps_its_layout_from_step_to_step(shape, layout, stored):
    mod, inputs, want = recurrence(shape, "t = Tanh (sum) new = Add (h, t)")
    optimized = tle.optimize(mod, layout)
    (only,) = loops_in(optimized).values()
    assert tensor(only.carried[2]).shape == stored
    assert not copies_in_steps(optimized)
    assert all(isinstance(conv.args[1], Constant) for conv in in_steps(optimized, "nn.conv2d"))
    assert_close(run(optimized, *inputs), want)


def test_explain_names_the_loop():
    report = tle.explain(recurrence((2, 8, 3, 5))[0], dtype="float16")
    assert sorted(copy.operator for copy in report.copies) == ["loop"] * 4 + ["relax.nn.conv2d"]
    assert "loop" in {cast.operator for cast in report.casts}
    assert report.tvm.error is None


def casts_in_steps(mod):
    return collections.Counter(tensor(cast).dtype for cast in in_steps(mod, "astype"))


def test_the_state_stays_narrow_from_step_to_step():
    mod, inputs, want = recurrence((2, 8, 3, 5))
    narrow = tle.transform.AutoCast(accumulate="float16")(
        tle.transform.PlanLayout("channels_last")(mod)
    )
    (only,) = loops_in(narrow).values()
    assert tensor(only.carried[2]).dtype == "float16"
    assert not casts_in_steps(narrow)
    assert_close(run(narrow, *inputs), want, 1e-2)


def test_tvms_own_passes_take_a_loop():
    mod = relax.get_pipeline("zero")(ToMixedPrecision()(ConvertLayout(NHWC)(counted(99))))
    assert relax.analysis.check_well_formed(mod)
    assert_close(run(mod, np.float32([1, -2]))[:1], [np.float32([-1, 2])])


def test_a_state_that_is_summed_over_the_steps_stays_wide():
    mod, *_ = recurrence((2, 8, 3, 5), "new = Add (h, sum)")
    (only,) = loops_in(tle.transform.AutoCast(accumulate="float16")(mod)).values()
    assert tensor(only.carried[2]).dtype == "float32"


@pytest.mark.parametrize(
    ("before", "step", "after", "wide"),
    [
        ("", "", "", 0),
        ("", "m = ReduceMax <keepdims = 0> (new) GOES_ON = Less (m, limit)", "", 1),
        ("", "", "k = Cast <to = 7> (y)", 1),
        ("xt = Transpose (x) square = MatMul (xt, x)", "", "", 2),
    ],
)
def test_what_must_stay_wide_is_followed_across_the_edge(before, step, after, wide):
    start = "square" if before else "x"
    nodes = loop("y", [start], ["float[3,3] h"], ["float[3,3] new"], f"new = MatMul (h, w) {step}")
    arrays = {"w": noise(3, 3), "limit": np.float32(9)}
    last = f"{after} last = MatMul (y, w)"
    model = net("float[3,3] x, int64 n", "last" + " k" * bool(after), before, nodes, last, **arrays)
    narrow = tle.transform.AutoCast()(tle.load(model))
    outside = [b.value for b in all_bindings(narrow["main"]) if op_name(b.value) == "relax.matmul"]
    dtypes = [tensor(x.args[0]).dtype for x in (*in_steps(narrow, "matmul"), outside[-1])]
    assert dtypes == ["float32"] * wide + ["float16"] * (2 - wide)
