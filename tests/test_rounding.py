"""Extents that are computed in floats come to what NumPy computes, and hold no call."""

import operator

import numpy as np
import pytest
import tvm
from tvm import tirx

from tvm_layout_ext.ir import rounding
from tvm_layout_ext.ir.extents import holds, is_same, simplify
from tvm_layout_ext.ir.tensor import substitute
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
    assert is_same(simplify(rounding.ceiled(half)), (N + 1) // 2)


def test_nothing_is_proved_of_a_rounded_product():
    extent = ((N * 4).astype("float32") * tirx.const(0.3, "float32")).astype("int64")
    assert not holds(tirx.EQ(extent % 2, extent * 0))
    assert not holds(tirx.EQ(rounding.hide_floats(extent) % 4, extent * 0))
