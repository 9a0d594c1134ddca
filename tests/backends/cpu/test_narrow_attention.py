"""Attention in bfloat16: where it is chosen, and its values by each microkernel."""

import numpy as np
import pytest
from amx_emulation import Emulated, on_x86_linux
from blocks import x86
from emulation import arm, run_executable
from support import Graph, assert_close, calls, symbol
from tvm import tirx
from tvm.relax import op

import tvm_layout_ext as tle
from tvm_layout_ext.backends.cpu.machine import host_with_amx, runs_here
from tvm_layout_ext.plugin.attention import masked_attention
from tvm_layout_ext.runtime.runner import Runner

ZEN, HASWELL = x86("znver4"), x86("haswell")


@pytest.mark.parametrize(
    ("lengths", "features", "options", "dtype"),
    [
        ((40, 50), 16, {}, "bfloat16"),
        ((symbol("n"),) * 2, 16, {}, "bfloat16"),
        ((symbol("n"), 50), 16, {}, "float32"),  # it may be one query against a long cache
        ((8, 50), 16, {}, "float32"),
        ((40, 50), 15, {}, "float32"),
        ((40, 50), 16, {"target": HASWELL}, "float32"),
        ((40, 50), 16, {"dtype": "float16"}, "float32"),
        ((40, 50), 16, {"keep": "nn.attention"}, "float32"),
    ],
)
def test_it_is_rounded_only_where_that_pays(lengths, features, options, dtype):
    def body(g):
        q, k = (g.given(g.random(1), [1, length, 2, features]) for length in lengths)
        return op.nn.attention(q, k, k)

    mod = tle.optimize(Graph(body).mod, **{"dtype": "bfloat16", "target": ZEN} | options)
    assert [call.ty.dtype for call in calls(mod, "nn.attention")] == [dtype]


def attend(q, k, v, scale, bias=0, kept=True):
    q, k, v = (x.astype("bfloat16").astype("float64") for x in (q, k, v))
    q = (q * scale).astype("bfloat16").astype("float64")
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.where(kept, np.einsum("bqhd,bkhd->bhqk", q, k), 0) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("bhqk,bkhd->bqhd", weights, v).astype("float32")


def awkward_attention(g):
    """Several blocks of an odd count of keys, with shared heads and a mask; and a free length."""
    q, k, v = g.input(2, 37, 4, 40), g.input(2, 301, 2, 40), g.input(2, 301, 2, 35)
    kept = g.rng.random((1, 1, 37, 301)) < 0.7
    kept[..., 5], g.inputs[1][:, 5] = False, np.nan
    masks = (
        g.given(np.where(kept, g.random(1, 4, 37, 301), -np.inf).astype("float32")),
        g.given(kept),
    )
    x = g.given(g.random(1, 70, 2, 64), [1, symbol("n"), 2, 64])
    return [
        masked_attention(q, k, v, *masks, scale=tirx.FloatImm("float32", 1.3)),
        op.nn.attention(x, x, x, causal_mask="TopLeft"),
    ]


def on_this_cpu(target):
    def build(mod, _):
        if not runs_here(target):
            pytest.skip("this CPU lacks its instructions")
        return Runner(mod, tle.compile(mod, target, "bfloat16"))

    return build


def on_arm(mod, _):
    executable = tle.compile(mod, arm("bf16"), "bfloat16")
    return lambda inputs: run_executable(executable, inputs)


def emulated(mod, folder):
    return Emulated(mod, folder, dtype="bfloat16")


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(on_this_cpu(ZEN), id="dpbf16ps"),
        pytest.param(on_arm, id="bfdot", marks=pytest.mark.arm),
        pytest.param(emulated, id="emulated AMX", marks=on_x86_linux),
        pytest.param(on_this_cpu(host_with_amx()), id="AMX", marks=on_x86_linux),
    ],
)
def test_its_values(build, tmp_path):
    graph = Graph(awkward_attention)
    run, (q, k, v, bias, kept, tokens) = build(graph.mod, tmp_path), graph.inputs
    masked = attend(q, k, v, 1.3, bias, kept)
    for length in 70, 1, 33:
        x, causal = tokens[:, :length].copy(), np.triu(np.full((length, length), -np.inf), 1)
        want = [masked, attend(x, x, x, 1 / 8, causal)]
        assert_close(run([q, k, v, bias, kept, x]), want, 6e-3)
    assert build is not emulated or run.products


def test_keys_that_a_bias_hides_still_show_a_value_that_is_no_number():
    """As in float32. They are left out only if they are tame, and from any key on."""
    graph = Graph(
        lambda g: op.nn.attention(
            *(g.input(1, n, 1, 8) for n in (32, 99, 99)),
            g.given(np.where(np.arange(99) < 41, 0, -np.inf).astype("float32")[None, None, None]),
        )
    )
    run, (q, k, v, bias) = on_this_cpu(ZEN)(graph.mod, None), graph.inputs
    v[0, 70, 0, 3] = np.nan
    assert_close(run(graph.inputs), [attend(q, k, v, 8**-0.5, bias)], 6e-3)
