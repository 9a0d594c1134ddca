"""Sizes that exporters did not think of give ONNX Runtime's values, or else a ValueError."""

import numpy as np
import onnx
import pytest
from onnx_models import graph, run_in_onnxruntime
from support import assert_close, calls
from tvm import relax

import tvm_layout_ext as tle
from tvm_layout_ext.ir.extents import is_long
from tvm_layout_ext.ir.tensor import tensor
from tvm_layout_ext.runtime.runner import Runner

FIRST, LAST = -(2**63), 2**63 - 1


def rand(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")


def ints(*values):
    return np.array(values, "int64")


def compiled(net):
    mod = tle.load(net)
    assert relax.analysis.check_well_formed(mod)
    return Runner(mod, tle.compile(mod))


def check(net, *input_sets):
    run = compiled(net)
    for inputs in input_sets:
        assert_close(run(inputs), run_in_onnxruntime(net, inputs))
    return run


def test_slices_at_every_short_length():
    cuts = [(-5, FIRST, -1), (FIRST, FIRST, -2), (-1, 1, -1), (1, -1, 1), (2, 5, 2), (3, LAST, 1)]
    cuts += [(-4, 3, 1), (0, 10**9, 1)]
    arrays = {
        f"{k}{i}": ints(n) for i, cut in enumerate(cuts) for k, n in zip("bes", cut, strict=True)
    }
    nodes = " ".join(f"y{i} = Slice (x, b{i}, e{i}, z, s{i})" for i in range(len(cuts)))
    nodes += (
        " n = Shape (x)  d = Sub (b0, n)  v = Slice (x, d, e0, z, s0)  w = Slice (x, b, e0, z, s0)"
    )
    outputs = " ".join(f"y{i}" for i in range(len(cuts))) + " v w"
    net = graph("float[n] x, int64[1] b", outputs, nodes, z=ints(0), **arrays)
    check(net, *([rand(n), ints(-5)] for n in range(9)))


@pytest.mark.parametrize("rest", ["", "p = MatMul (m, m)"])
def test_an_end_of_a_billion_is_no_infinity(rest):
    nodes = f"a = ConstantOfShape (n)  b = Slice (a, z, e)  y = Shape (b) {rest}"
    net = graph("int64[1] n", "y", nodes, z=ints(0), e=ints(10**9), m=rand(2, 2))
    session = tle.Session(net)
    for n in 7, 10**9 + 5:
        assert session.run(None, {"n": ints(n)})[0] == min(n, 10**9)


def test_formulas_stay_short():
    """Each crop mentions the length before it many times, and so does each square."""
    crops = " ".join(
        f"n{i} = Shape (v{i})  e{i} = Sub (n{i}, k)  v{i + 1} = Slice (v{i}, b, e{i})"
        f" a{i} = Mul (c{i}, c{i})  c{i + 1} = Mod (a{i}, p)"
        for i in range(8)
    )
    nodes = f"c0 = Shape (v0) {crops} y = ConstantOfShape (c8)"
    net = graph("float[n] v0", "v8 y", nodes, b=ints(-40), k=ints(2), p=ints(7))
    assert not any(
        is_long(tensor(c.args[0]).shape[0]) for c in calls(tle.load(net), "strided_slice")
    )
    check(net, [rand(50)], [rand(3)])


def test_what_a_branch_knows_stays_in_it():
    nodes = """n = Shape (x)  d = Sub (n, k)  c = Greater (d, z)
        y = If <then_branch = t () => (float[?] o) { a = ConstantOfShape (d)  o = Slice (a, z, d) },
                else_branch = e () => (float[?] p) { p = Neg (x) }> (c)
        r = Slice (x, d, e)"""
    check(
        graph("float[n] x", "y r", nodes, k=ints(5), z=ints(0), e=ints(LAST)), [rand(8)], [rand(3)]
    )


def test_arithmetic_on_extents_wraps():
    factors = {"int8": 50, "uint8": 99, "int32": 1103515245, "int64": 6364136223846793005}
    nodes, arrays = "n = Shape (x)  d = Sub (n, five)  t = Cast <to=9> (d)  e = Cast <to=7> (t)", {}
    for (dtype, factor), code in zip(factors.items(), (3, 2, 6, 7), strict=True):
        arrays |= {f"k{code}": np.array(factor, dtype), f"p{code}": np.array(7, dtype)}
        nodes += f""" a{code} = Cast <to={code}> (n)  b{code} = Mul (a{code}, k{code})
            c{code} = Mod (b{code}, p{code})  d{code} = Cast <to=7> (c{code})
            y{code} = ConstantOfShape (d{code})"""
    nodes += " y = ConstantOfShape (e)"
    run = compiled(graph("float[n] x", "y3 y2 y6 y7 y", nodes, five=ints(5), **arrays))
    for n in 2, 5, 300:
        wanted = [(ints(n).astype(t) * np.array(k, t) % 7).item() for t, k in factors.items()]
        assert list(map(len, run([rand(n)]))) == [*wanted, n != 5]


def test_a_size_that_overflows_int32_raises():
    nodes = """a = ConstantOfShape (s)  n = Shape (a)  b = Cast <to=6> (n)  c = Mul (b, k)
        d = Mod (c, p)  e = Cast <to=7> (d)  y = ConstantOfShape (e)"""
    run = check(graph("int64[1] s", "y", nodes, k=np.int32([4]), p=np.int32([7])), [ints(5)])
    with pytest.raises(ValueError, match="overflows the model's int32"):
        run([ints(2**30)])


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_never_ends_the_process(dtype):
    nodes = "q = Div (a, b)  m = Mod (a, b)  f = Mod <fmod=1> (a, b)  c = Div (a, k)"
    run = compiled(graph(f"{dtype}[3] a, {dtype}[3] b", "q m f c", nodes, k=np.array(-1, dtype)))
    least = np.iinfo(dtype).min
    got = run([[least, -7, 7], [-1, 2, -1]])
    assert [a.tolist() for a in got] == [[least, -3, -7], [0, 1, 0], [0, -1, 0], [least, 7, -7]]
    with pytest.raises(ValueError, match="divided by zero"):
        run([[1, 2, 3], [1, 0, 1]])


@pytest.mark.parametrize("nodes", ["y = Div (k, n)", "d = Div (k, n)  y = ConstantOfShape (d)"])
def test_division_by_an_empty_axis_raises(nodes):
    run = check(graph("float[n] x", "y", f"n = Shape (x) {nodes}", k=ints(6)), [rand(2)])
    with pytest.raises(ValueError, match="divided by zero"):
        run([rand(0)])


def test_a_size_that_overflows_raises():
    run = check(graph("float[1] x, int64[2] s", "y", "y = Expand (x, s)"), [rand(1), ints(2, 3)])
    for shape in (2**31, 2**31), (2**62, 4), (2**40 - 1, 2**40 - 1):
        with pytest.raises(ValueError, match="larger than any memory"):
            run([rand(1), ints(*shape)])
    with pytest.raises(ValueError, match="larger than any memory"):
        tle.load(graph("float[1] x", "y", "y = Expand (x, s)", s=ints(2**31, 2**31)))


def test_either_side_of_a_broadcast_may_be_one():
    nodes = "s = Add (a, b)  t = Mul (s, a)  u = Sub (a, c)  n = Shape (b)  e = Expand (a, n)"
    net = graph("float[n,k] a, float[n,m] b", "t u e", nodes, c=rand(3, 20))
    shapes = [(3, 20), (1, 20), (3, 1), (1, 1)]
    run = check(
        net, *([rand(*a), rand(*b)] for a in shapes for b in shapes), [rand(1, 1), rand(0, 5)]
    )
    with pytest.raises(ValueError, match="must agree"):
        run([rand(3, 20), rand(2, 20)])


def test_joined_tensors_do_not_broadcast():
    run = compiled(graph("float[n,2] a, float[m,2] b", "y", "y = Concat <axis=1> (a, b)"))
    with pytest.raises(ValueError, match="must agree"):
        run([rand(3, 2), rand(1, 2)])


def test_a_session_serves_the_sizes_that_the_usual_code_refuses():
    nodes = "p = MatMul (x, w)  q = Add (p, a)  y = Mul (q, b)"
    net = graph("float[n,4] x, float[m,1] a, float[n,5] b", "y", nodes, w=rand(4, 5))

    def inputs(*rows):
        return [rand(n, width) for n, width in zip(rows, (4, 1, 5), strict=True)]

    run, session = check(net, inputs(3, 3, 3), inputs(3, 1, 3), inputs(1, 1, 1)), tle.Session(net)
    with pytest.raises(ValueError, match="compiled for the usual case"):
        run(inputs(1, 3, 1))
    for rows in (1, 3, 1), (3, 3, 1), (1, 1, 3), (2, 2, 2):
        got = session.run(None, dict(zip("xab", inputs(*rows), strict=True)))
        assert_close(got, run_in_onnxruntime(net, inputs(*rows)))


def test_one_name_is_one_symbol_only_where_the_model_needs_that():
    nodes = (
        "t = Transpose <perm=[0,2,1]> (k)  s = MatMul (q, t)  p = Softmax (s)  y = MatMul (p, k)"
    )
    net = graph("float[batch,length,8] q, float[batch,length,8] k", "y", nodes)
    q, k = (tensor(param).shape for param in tle.load(net)["main"].params)
    assert q[0].same_as(k[0])
    assert not q[1].same_as(k[1])
    check(net, [rand(2, 1, 8), rand(2, 7, 8)])
    for shapes, wanted in (
        ({"q": (2, 1, 8)}, (2, 1, 8)),
        ({"q": (2, 1, 8), "k": (2, 7, 8)}, (2, 7, 8)),
    ):
        assert tensor(tle.load(net, shapes)["main"].params[1]).shape == wanted


def choice(i, source):
    return f"""u{i} = If <then_branch = t () => (float[4] o{i}) {{ o{i} = Squeeze ({source}, z) }},
        else_branch = e () => (float[1,4] p{i}) {{ p{i} = Neg ({source}) }}> (c)"""


def test_branches_join_where_their_ranks_agree():
    chain = " ".join(
        f"{choice(i, f'v{i}')} k{i} = Constant <value_ints=[1,4]> ()  a{i} = Add (u{i}, u{i})"
        f" v{i + 1} = Reshape (a{i}, k{i})"
        for i in range(5)
    )
    apart = " ".join(choice(i, "v5") for i in range(5, 9))
    apart += " ".join(f" r{i} = Flatten <axis=0> (u{i})" for i in range(5, 8))
    nodes = f"{chain} {apart} y = Sum (r5, r6, r7)"
    net = graph("float[1,4] v0, bool c", "y u8", nodes, z=ints(0))
    assert tle.load(net).script().count("else:") == 9
    check(net, *([rand(1, 4), np.array(c)] for c in (True, False)))


def test_a_rank_that_is_read_later_splits_the_rest():
    nodes = f"{choice(0, 'x')} n = Shape (u0)  r = Size (n)  y = Range (zero, r, one)"
    net = graph("float[1,4] x, bool c", "y", nodes, z=ints(0), zero=np.int64(0), one=np.int64(1))
    check(net, *([rand(1, 4), np.array(c)] for c in (True, False)))


def test_growth_has_limits():
    nested = graph("float[1] x", "y", "y = own.f17 (x)")
    nested.opset_import.append(onnx.helper.make_opsetid("own", 1))
    for d in range(18):
        body = f"t = own.f{d - 1} (a) b = own.f{d - 1} (t)" if d else "b = Neg (a)"
        header = '<domain: "own", opset_import: ["": 19, "own": 1]>'
        nested.functions.append(
            onnx.parser.parse_function(f"{header} f{d} (a) => (b) {{ {body} }}")
        )
    with pytest.raises(ValueError, match="adds over 65,536 nodes"):
        tle.load(nested)
    doubling = " ".join(
        f"d{i} = Neg (c{i})  c{i + 1} = Concat <axis=0> (c{i}, d{i})" for i in range(34)
    )
    mod = tle.load(graph("float[1] x", "y", f"{doubling} y = Add (c34, x)", c0=rand(2)))
    with pytest.raises(ValueError, match="computes more from its constants"):
        tle.optimize(mod)
