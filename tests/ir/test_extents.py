"""The forms of extents that come from floats or from padding keep their values."""

import operator

import numpy as np
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import tirx

from tvm_layout_ext.ir.extents import (
    broadcast,
    declared_bounds,
    holds,
    int64,
    is_spelt_alike,
    lowest,
    provably_equal,
    rounding,
    simplify,
    size_hint,
    substitute,
)
from tvm_layout_ext.ir.extents.periodic import shortest
from tvm_layout_ext.kernel.stages import find_all

N = tirx.Var("n", "int64")
ROUNDINGS = {rounding.truncated: np.trunc, rounding.floored: np.floor, rounding.ceiled: np.ceil}


@pytest.mark.parametrize("step", [operator.mul, operator.truediv, operator.sub])
@pytest.mark.parametrize("number", [0.1, 0.5, 3.0, -1.25])
def test_roundings(step, number):
    x = step((N - 9).astype("float64"), tirx.const(number, "float64"))
    for ours, numpys in ROUNDINGS.items():
        extent = ours(x)
        assert not find_all(tvm.ir.Call, extent)
        got = [simplify(substitute(extent, {N: n})) for n in range(42)]
        assert got == numpys(step(np.arange(42.0) - 9, number)).tolist()


def test_an_exact_quotient_becomes_one_of_integers():
    half = N.astype("float32") / tirx.const(2, "float32")
    assert is_spelt_alike(simplify(rounding.ceiled(half)), (N + 1) // 2)


def test_nothing_is_proved_of_a_rounded_product():
    extent = ((N * 4).astype("float32") * tirx.const(0.3, "float32")).astype("int64")
    assert not holds(tirx.EQ(extent % 2, extent * 0))
    assert not holds(tirx.EQ(rounding.hide_floats(extent) % 4, extent * 0))


def test_nothing_is_proved_through_a_bound_or_a_wider_float():
    third = N.astype("float32") / tirx.const(3, "float32")
    for x in tirx.min(third, tirx.const(5, "float32")), third.astype("float64"):
        assert not holds(x.astype("int64") <= 1)
        extent = rounding.truncated(x)
        assert simplify(substitute(simplify(tirx.max(extent, 1)), {N: 12})) == 4
        assert is_spelt_alike(rounding.hide_floats(extent), extent)


def test_same_padding_has_a_short_form():
    n = (N + 1) // 2
    total = tirx.max(((n + 1) // 2 - 1) * 2 + 3 - n, 0)
    assert is_spelt_alike(shortest((n + total - 3) // 2 + 1), (N + 3) // 4)
    assert shortest(tirx.truncdiv(total + 1, 2)) == 1


def test_a_strided_extent_is_bounded_by_its_source():
    assert lowest((N + 1) // 2 - (N + 3) // 4 * 2) == -1
    assert lowest(N // 4 - N // 2) < -(2**20)


STEPS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
STEPS += [tirx.min, tirx.max, tirx.truncdiv]


@given(st.integers(0, 2**32))
def test_a_short_form_is_equal_at_every_size(seed):
    rng, parts = np.random.default_rng(seed), [N]
    for _ in range(12):
        step, (a, b) = STEPS[rng.integers(8)], (parts[i] for i in rng.integers(len(parts), size=2))
        takes_any = step in (operator.add, operator.sub, tirx.min, tirx.max) and rng.random() < 0.7
        parts.append(step(a, b if takes_any else int(rng.integers(1, 5))))
        both = parts[-1], shortest(parts[-1])
        for size in *range(9), 1000, 4097:
            assert len({simplify(substitute(int64(e), {N: size})) for e in both}) == 1
            assert lowest(parts[-1]) <= simplify(substitute(int64(parts[-1]), {N: size}))


def test_equality_knows_that_no_symbol_is_negative():
    assert provably_equal(tirx.max(N, 0), N)
    assert provably_equal(2 * (N + 1), N + N + 2)
    assert not provably_equal(tirx.max(N, 1), N)
    assert not provably_equal(N, tirx.Var("n", "int64"))
    assert not provably_equal(None, None)


def test_a_broadcast_mentions_each_extent_once():
    m = tirx.Var("m", "int64")
    both = broadcast([N, m])
    assert is_spelt_alike(broadcast([both, m, N]), both)
    for a, b in (1, 5), (5, 1), (5, 5), (1, 0), (0, 1):
        assert (simplify(substitute(both, {N: a, m: b})),) == np.broadcast_shapes(a, b)


def test_a_hint_keeps_within_declared_bounds():
    bounds = {"tir_var_lower_bound": {"n": 3}, "tir_var_upper_bound": {"n": 8}}
    main = tvm.relax.Function([], tvm.relax.const(0)).with_attr(bounds)
    with declared_bounds(tvm.IRModule({"main": main})):
        assert size_hint(2 * N + 1) == (7, 17, 17)
        assert size_hint(tirx.Var("m", "int64")).usual == 32
    assert size_hint(2 * N + 1)[:2] == (1, 65)
