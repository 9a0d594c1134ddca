"""Each rewrite beside its near misses: another axis, a second reader, NaN and infinity, and an
empty or unit extent. All the graphs of one rewrite are the outputs of one model.
"""

from pathlib import Path

import numpy as np
import pytest
import tvm
from support import Graph, assert_close, calls, symbol
from tvm import relax
from tvm.relax import const, op
from tvm.relax.op import nn

import tvm_layout_ext as tle
from tvm_layout_ext.ir.bindings import all_bindings
from tvm_layout_ext.ir.tensor import op_name
from tvm_layout_ext.runtime.runner import Runner
from tvm_layout_ext.simplify import simplify
from tvm_layout_ext.simplify.outcomes import recording
from tvm_layout_ext.simplify.rewrites import (
    attention,
    compounds,
    folding,
    norms,
    quantized,
    raising,
    shapes,
    slices,
    sums,
)

LOWEST, INF = np.finfo("float32").min, np.float32(np.inf)
CAUSAL = np.tri(5, dtype=bool)
PADDED = np.array([0, 0, 1, 1, 1], bool)


def odd(g, *shape):
    """An input whose first three rows hold a NaN, an infinity, and both infinities."""
    x = g.random(*shape)
    rows = x.reshape(-1, shape[-1])
    rows[0, 0], rows[1, 0], rows[2, :2] = np.nan, INF, (INF, -INF)
    return g.given(x)


def check(rewrite, matches, misses):
    """It fires on each of `matches` and none of `misses`, and all keep their values."""
    for bodies, should_fire in (matches, True), (misses, False):
        for name, body in bodies.items():
            with recording() as outcomes:
                simplify(Graph(body).mod)
            fired = any(o.rewrite == rewrite and o.reason is None for o in outcomes)
            assert fired == should_fire, name

    def together(g):
        results = [body(g) for body in (matches | misses).values()]
        return [g.emit(y) for ys in results for y in (ys if isinstance(ys, list) else [ys])]

    graph = Graph(together)
    assert_close(Runner(graph.mod, tle.compile(graph.mod))(graph.inputs), graph.run())


def attend(g, masking=lambda s: s, axis=-1, k=None, queries=5, also=None):
    q, k = g.input(1, 2, queries, 4), g.input(1, 2, 4, 5) if k is None else g.given(k)
    scores = g.emit(masking(g.emit(op.matmul(q, k))))
    weights = g.emit(nn.softmax(scores, axis))
    y = op.matmul(weights, g.input(1, 2, 5, 3))
    return y if also is None else [y, {"scores": scores, "weights": weights}[also]]


def filled(scores, seen, fill=LOWEST):
    return op.where(const(seen), scores, const(fill))


def stale_keys(g, value):
    k = g.random(1, 2, 4, 5)
    k[..., :2] = value
    return k


def two_softmaxes(g):
    scores = g.emit(op.matmul(g.input(1, 2, 5, 4), g.input(1, 2, 4, 5)) + odd(g, 5, 5))
    weights = op.where(op.isnan(nn.softmax(scores, 2)), const(0.0), nn.softmax(scores, 3))
    return op.matmul(weights, g.input(1, 2, 5, 3))


def by_window(scores, masking, split=(2, 3), merged=None):
    shape = list(scores.ty.shape)
    return op.reshape(masking(op.reshape(scores, [*split, *shape[1:]])), merged or shape)


def windows(g, masking, batch=(6, 2), tokens=5, features=4):
    q, k = g.input(*batch, tokens, features), g.input(*batch, features, tokens)
    scores = g.emit(op.matmul(q, k) + g.const(batch[-1], tokens, tokens))
    return op.matmul(nn.softmax(masking(scores)), g.input(*batch, tokens, features + 1))


def test_attention_in_windows():
    matches = {
        "a bias alone": lambda g: windows(g, lambda s: s, tokens=19, features=20),
        "a mask for each window": lambda g: windows(
            g, lambda s: by_window(s, lambda s: s + g.const(3, 1, 5, 5))
        ),
        "one fill for all heads": lambda g: windows(
            g, lambda s: by_window(s, lambda s: filled(s, [[[PADDED]], [[~PADDED]]])), batch=(6,)
        ),
        "rank 5": lambda g: windows(g, lambda s: s + g.const(3, 1, 5, 5), batch=(2, 3, 4)),
        "all equal": lambda g: windows(g, lambda s: s + g.input(2, 1, 1, 1, 2), (2, 2, 2), 2, 2),
    }
    misses = {
        "other matrices": lambda g: op.matmul(
            nn.softmax(
                by_window(
                    g.emit(op.matmul(g.input(6, 2, 4), g.input(6, 4, 5))),
                    lambda s: s + g.const(3, 2, 5),
                    merged=(6, 5, 2),
                )
            ),
            g.input(6, 2, 3),
        )
    }
    check("attention", matches, misses)


def test_attention():
    matches = {
        "two fills": lambda g: attend(g, lambda s: filled(filled(s, CAUSAL), PADDED)),
        "fill, then bias": lambda g: attend(g, lambda s: filled(s, CAUSAL) + odd(g, 5, 5)),
        "bias, then fill": lambda g: attend(g, lambda s: filled(s + odd(g, 5, 5), PADDED)),
        "fill where true": lambda g: attend(g, lambda s: op.where(const(PADDED), const(-INF), s)),
        "masked NaN": lambda g: attend(
            g, lambda s: filled(s, PADDED, -INF), k=stale_keys(g, np.nan)
        ),
        "masked overflow": lambda g: attend(g, lambda s: filled(s, PADDED), k=stale_keys(g, 3e38)),
        "NaN for some": lambda g: attend(g, lambda s: filled(s, ~CAUSAL), k=stale_keys(g, np.nan)),
        "NaN under a bias": lambda g: attend(
            g, lambda s: s + const(np.where(PADDED, 0, -INF), "float32"), k=stale_keys(g, np.nan)
        ),
        "a factor for each head": lambda g: attend(g, lambda s: s * g.const(2, 1, 1) + g.const(5)),
        "one query": lambda g: attend(g, lambda s: filled(s, PADDED), queries=1),
    }
    misses = {
        "another axis": lambda g: attend(g, axis=2),
        "scores are read": lambda g: attend(g, also="scores"),
        "weights are read": lambda g: attend(g, also="weights"),
        "an ordinary fill": lambda g: attend(g, lambda s: filled(s, CAUSAL, np.float32(1))),
        "scaled after its mask": lambda g: attend(g, lambda s: filled(s, CAUSAL) * const(0.5)),
        "factors out of range": lambda g: attend(g, lambda s: s * const(1e-30) * const(1e-30)),
        "a factor for each key": lambda g: attend(g, lambda s: s * g.const(2, 1, 5)),
        "two softmaxes": two_softmaxes,
    }
    check("attention", matches, misses)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_selecting_mask_is_lowered_by_tvms_own_pipeline(dtype):
    graph = Graph(lambda g: attend(g, lambda s: filled(s, PADDED, -INF), k=stale_keys(g, np.nan)))
    assert not calls(tle.optimize(graph.mod), "layout_ext.masked_attention")
    narrow = tle.transform.AutoCast(dtype) if dtype else lambda mod: mod
    after = graph.check(lambda mod: narrow(simplify(mod)), 5e-3)
    assert [c.ty.dtype for c in calls(after, "layout_ext.masked_attention")] == [dtype or "float32"]
    tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(after)), after)


def norm(g, x=None, above=-1, below=-1, spread=-1, weights=(6,), also=False):
    x = g.input(2, 6, 6) if x is None else x
    centred, again = (g.emit(x - op.mean(x, [axis], True)) for axis in (above, below))
    deviation = op.sqrt(op.mean(again * again, [spread], True) + const(1e-5))
    y = centred / deviation * g.const(*weights) + g.const(*weights)
    return [y, centred] if also else y


def by_groups(g, x=(2, 6, 4, 5), rows=(2, 3, -1), back=None, is_neutral=True):
    x = g.input(*x) if isinstance(x, tuple) else x
    ones = np.ones(rows[1], "float32")
    weights = [const(ones), const(ones * 0)] if is_neutral else [g.const(rows[1])] * 2
    y = nn.instance_norm(op.reshape(x, rows), *weights, 1, [2])
    return g.emit(op.reshape(y, back or x.ty.shape))


def test_group_norm():
    matches = {
        "a weight for each group": lambda g: by_groups(g, is_neutral=False),
        "free": lambda g: by_groups(g, g.given(g.random(2, 6, 3), [2, 6, symbol("w")])),
    }
    misses = {
        "parts of channels": lambda g: by_groups(g, rows=(2, 4, -1)),
        "across images": lambda g: by_groups(g, rows=(1, 3, -1)),
        "another shape": lambda g: by_groups(g, back=(2, 4, 6, 5)),
    }
    check("group_norm", matches, misses)


def test_group_norm_weight():
    def equal(g):
        return by_groups(g, (2, 2, 2, 2), (2, 2, -1))

    matches = {"both": lambda g: equal(g) * g.const(2, 1, 1) + g.const(1, 2, 1, 1)}
    misses = {
        "along the rows": lambda g: equal(g) * g.const(2, 1),
        "weighted already": lambda g: by_groups(g, is_neutral=False) * g.const(6, 1, 1),
    }
    check("group_norm_weight", matches, misses)


def test_layer_norm():
    matches = {
        "centred twice": norm,
        "a second reader": lambda g: norm(g, also=True),
        "NaN and infinity": lambda g: norm(g, odd(g, 2, 6, 6)),
        "one feature": lambda g: norm(g, g.input(3, 1), weights=(1,)),
        "no rows": lambda g: norm(g, g.given(g.random(0, 6), [symbol("n"), 6])),
    }
    misses = {
        "numerator": lambda g: norm(g, above=1),
        "denominator": lambda g: norm(g, below=1),
        "variance": lambda g: norm(g, spread=1),
        "weights along another axis": lambda g: norm(g, weights=(6, 1)),
    }
    check("layer_norm", matches, misses)


def batch_normed(g, x, axis=1, variance=0.5, also=False):
    conv = g.conv(x)
    weights = g.const(4), g.const(4), g.const(4), const(np.float32([variance, 1, 2, 3]))
    y = g.emit(nn.batch_norm(conv, *weights, axis, 0.0, training=False))[0]
    return [y, conv] if also else y


def test_batch_norm_into_convolution():
    matches = {
        "NaN and infinity": lambda g: batch_normed(g, odd(g, 1, 4, 4, 4)),
        "one pixel": lambda g: batch_normed(g, (1, 4, 1, 1)),
    }
    misses = {
        "another axis": lambda g: batch_normed(g, (1, 4, 4, 4), axis=2),
        "a second reader": lambda g: batch_normed(g, (1, 4, 4, 4), also=True),
    }
    check("batch_norm_into_convolution", matches, misses)
    mod = Graph(lambda g: batch_normed(g, (1, 4, 4, 4), variance=0)).mod
    assert calls(simplify(mod), "multiply")


def linear(g, x, columns=4, shape=(2, 3, 4), bias=(4,), also=False):
    product = g.emit(op.matmul(x, g.input(5, columns)))
    y = relax.Call(
        tvm.ir.Op.get("relax.reshape"), [product + g.input(*bias), relax.ShapeExpr(shape)]
    )
    return [y, product] if also else y


def test_linear_layer():
    matches = {
        "NaN and infinity": lambda g: linear(g, odd(g, 6, 5)),
        "one column": lambda g: linear(g, g.input(6, 5), 1, (2, 3, 1), (1,)),
    }
    misses = {
        "columns regrouped": lambda g: linear(g, g.input(6, 5), shape=(6, 2, 2)),
        "a bias for each row": lambda g: linear(g, g.input(6, 5), bias=(6, 1)),
        "a second reader": lambda g: linear(g, g.input(6, 5), also=True),
        "no columns": lambda g: linear(g, g.input(6, 5), 0, (5, 5, 0), (1,)),
    }
    check("linear_layer", matches, misses)


def test_small_power():
    matches = {n: lambda g, n=n: op.power(odd(g, 4, 3), const(float(n))) for n in (1, 2, 3, 4)}
    misses = {n: lambda g, n=n: op.power(odd(g, 4, 3), const(float(n))) for n in (0, -2, 2.0001)}
    misses["broadcasts"] = lambda g: op.power(g.input(3), const([[2.0]]))
    check("small_power", matches, misses)


def test_transpose_between_reshapes():
    def turned(old, middle, order, new):
        return lambda g: op.reshape(op.permute_dims(op.reshape(g.input(*old), middle), order), new)

    matches = {"a unit extent": turned((2, 3, 1, 4), (6, 1, 4), [0, 2, 1], (2, 3, 4, 1))}
    misses = {
        "another axis": turned((2, 2, 4, 4), (4, 4, 4), [1, 0, 2], (2, 2, 4, 4)),
        "other matrices": turned((2, 2, 4, 4), (4, 2, 8), [0, 2, 1], (2, 2, 4, 4)),
        "another batch": turned((2, 3, 4, 5), (6, 4, 5), [0, 2, 1], (3, 2, 5, 4)),
    }
    check("transpose_between_reshapes", matches, misses)


@pytest.mark.parametrize(
    "step", [lambda x: x + x, lambda x: x * const(1.001), lambda x: filled(x, CAUSAL)]
)
def test_a_chain_before_a_softmax_may_be_longer_than_the_stack(step):
    def body(g):
        x = first = g.input(1, 5, 5)
        for _ in range(1100):
            x = g.emit(step(x))
        return op.matmul(nn.softmax(x), first)

    *_, last = (b.value for b in all_bindings(simplify(Graph(body).mod)["main"]))
    assert op_name(last) == "relax.matmul"


def test_every_rewrite_says_when_it_is_exact():
    page = (Path(__file__).parents[2] / "docs" / "optimize.md").read_text(encoding="utf-8")
    sets = attention, compounds, norms, quantized, shapes, slices, sums
    every = [folding.fold, *raising.rewrites(tvm.IRModule())]
    for rewrite in (*every, *(each for module in sets for each in module.REWRITES)):
        assert rewrite.replace.__doc__ and f"`{rewrite.name}`" in page, rewrite.name
