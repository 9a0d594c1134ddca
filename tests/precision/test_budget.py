"""An error budget: the plan, its promise, its report and its refusals."""

import functools
import json
import xml.dom.minidom

import numpy as np
import pytest
import tvm
from blocks import AVX2, VNNI, x86
from support import Graph, calls, symbol
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn
from tvm.target import Target

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.cli import main
from tvm_layout_ext.ir.tensor import tensor
from tvm_layout_ext.precision.budget import search
from tvm_layout_ext.runtime.interface import Accuracy
from tvm_layout_ext.runtime.runner import Runner

SSE = x86("x86-64")
HOPPER = {"kind": "cuda", "arch": "sm_90"}


def layer(g, x, outputs, name):
    x = g.bb.normalize(x)
    call = g.bb.normalize(op.matmul(x, g.const(int(x.ty.shape[-1]), outputs)))
    g.bb.emit_normalized(relax.VarBinding(var := relax.DataflowVar(name, call.ty), call))
    return var


def perceptron(g):
    x = g.given(g.random(40, 256), [symbol("n"), 256])
    return -layer(g, nn.relu(layer(g, nn.relu(layer(g, x, 256, "a.0")), 256, "a.1")), 256, "head")


PERCEPTRON = Graph(perceptron)


def rows(count, seed=0):
    """They differ in size."""
    rng = np.random.default_rng(seed)
    return [[rng.standard_normal((30 + i, 256), "float32")] for i in range(count)]


def like_inputs(graph, count=8):
    return [
        [g if g.dtype != "float32" else graph.random(*g.shape) for g in graph.inputs]
        for _ in range(count)
    ]


def error(got, want):
    a, b = (np.concatenate([outputs[0].ravel() for outputs in each]) for each in (got, want))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def planned(mod, samples, budget, target=VNNI, **options):
    """What `optimize` gives, and the plan."""
    seen = []
    job = pipeline.Job.of(
        "channels_last", None, Target(target), samples=samples, budget=budget, builds=False,
        on_plan=seen.append, **options,
    )  # fmt: skip
    return pipeline.run(mod, job, "precision"), seen[-1]


def formats(plan):
    return [each.format for each in plan.layers]


@functools.cache
def report(budget):
    return tle.explain(PERCEPTRON.mod, target=VNNI, samples=rows(8), budget=budget)


def test_a_looser_budget_narrows_more_layers():
    tight, loose = report(0.008).budget, report(0.05).budget
    assert 0 < formats(tight).count("float32") < 3
    assert all(name.startswith("int8") for name in formats(loose))
    assert loose.time < tight.time < 1
    assert 0 < tight.accuracy.error <= 0.008 and tight.accuracy.error < loose.accuracy.error <= 0.05


def test_single_rows_get_4_bit_weights_layer_by_layer():
    """The second layer's result counts for a hundredth."""

    def body(g):
        x = g.given(g.random(1, 600), [symbol("n"), 600])
        return layer(g, x, 512, "main") + layer(g, x, 512, "minor") * relax.const(0.01)

    graph = Graph(body)
    samples = like_inputs(graph, 24)
    mod, plan = planned(graph.mod, samples[:16], 0.02)
    assert [name == "int4" for name in formats(plan)] == [False, True]
    assert len(calls(mod, "layout_ext.dequantize_blocks")) == 1

    narrow = tle.optimize(graph.mod, target=VNNI, samples=samples[:16], budget=0.1)
    runs = (Runner(each, tle.compile(each)) for each in (narrow, graph.mod))
    assert 0.03 < error(*(list(map(run, samples[16:])) for run in runs)) < 0.1
    assert len(calls(narrow, "call_tir")) == 2


def test_the_report_names_layers_shares_reasons_and_the_frontier():
    shown = report(0.008)
    plan, text = shown.budget, str(shown)
    assert [each.name for each in plan.layers] == ["a.0", "a.1", "head"]
    assert sum(each.error_share for each in plan.layers) == pytest.approx(1)
    for each in plan.layers:
        assert ("it alone would make an error" in each.reason) == (each.format == "float32")
        assert each.name in text and 0 < each.time_share < 1
    errors, times = zip(*[(point.error, point.time) for point in plan.frontier], strict=True)
    assert (errors[0], times[0], plan.frontier[-1].narrow_layers) == (0, 1, 3)
    assert list(errors) == sorted(errors) and list(times) == sorted(times, reverse=True)
    picture = xml.dom.minidom.parseString(shown.to_svg())
    assert len(picture.getElementsByTagName("circle")) == len(errors) + 1
    assert json.loads(json.dumps(shown.to_dict()))["budget"]["accuracy"]["budget"] == 0.008


def test_tvm_alone_builds_the_result_and_the_same_arguments_give_the_same_one():
    mod, again = (
        tle.optimize(PERCEPTRON.mod, target=VNNI, samples=rows(8), budget="3%") for _ in range(2)
    )
    tvm.ir.assert_structural_equal(mod, again)
    unseen = rows(4, seed=1)
    with tle.stock():
        plain = list(map(Runner(mod), unseen))
    ours, want = (list(map(Runner(m, tle.compile(m)), unseen)) for m in (mod, PERCEPTRON.mod))
    assert 0.003 < error(ours, want) <= 0.03
    assert error(ours, plain) < error(ours, want) / 4  # a few roundings flip


def test_a_plan_that_fails_its_check_is_widened(monkeypatch):
    monkeypatch.setattr(search._Search, "_allowance", lambda _: 1.0)
    _, plan = planned(PERCEPTRON.mod, rows(8), 0.008)
    assert plan.accuracy.error <= 0.008 and "float32" in formats(plan)


def test_samples_that_calibration_did_not_see_decide():
    samples = rows(8)
    for index in 3, 7:
        samples[index][0] *= 50
    _, plan = planned(PERCEPTRON.mod, samples, 0.05)
    assert plan.accuracy.error <= 0.05 and "int8" not in formats(plan)


def test_keep_takes_patterns_and_operators():
    _, plan = planned(PERCEPTRON.mod, rows(4), 0.1, keep=["a"])
    assert [each.reason for each in plan.layers] == ["`keep` names it"] * 2 + [""]
    for keep, narrow in (["a.*"], 1), (["relax.matmul"], 0), ("head", 2):
        for target in None, AVX2:
            half = tle.optimize(PERCEPTRON.mod, dtype="float16", target=target, keep=keep)
            weights = [tensor(call.args[1]).dtype for call in calls(half, "matmul")]
            assert weights.count("float16") == narrow


def test_the_target_decides_which_formats_are_faster():
    _, plan = planned(PERCEPTRON.mod, rows(4), 0.1, SSE)
    assert set(formats(plan)) == {"float32"} and plan.accuracy.error == 0
    assert all("no narrower" in each.reason for each in plan.layers)
    graph = Graph(lambda g: layer(g, g.input(512, 512), 512, "large"))
    mod, plan = planned(graph.mod, like_inputs(graph, 4), 0.1, HOPPER)
    assert formats(plan) == ["float16"] and 0 < plan.accuracy.error < 1e-3
    assert [tensor(x).dtype for x in calls(mod, "matmul")[0].args] == ["float16"] * 2


def test_one_row_gets_narrow_weights_and_uneven_rows_a_scale_each():
    graph = Graph(lambda g: layer(g, g.input(1, 1024), 1024, "token"))
    assert formats(planned(graph.mod, like_inputs(graph, 4), 1e-3)[1]) == ["float16 weights"]
    graph = Graph(lambda g: nn.rms_norm(layer(g, g.input(64, 256), 512, "tokens"), g.const(512)))
    sizes = np.geomspace(1, 1000, 64, dtype="float32")[:, None]
    samples = [[x * sizes] for (x,) in like_inputs(graph)]
    assert formats(planned(graph.mod, samples, 0.02)[1]) == ["int8 by row"]


def test_smoothing_and_a_shift_rescue_channels_of_very_different_sizes():
    sizes = np.where(np.arange(256) < 4, 100, 1).astype("float32")

    def body(g):
        return op.matmul(g.input(64, 256), relax.const(g.random(256, 256) / sizes[:, None]))

    graph = Graph(body)
    samples = [[(x + 5 * (sizes > 1)) * sizes] for (x,) in like_inputs(graph)]
    assert formats(planned(graph.mod, [[x.astype("f4")] for (x,) in samples], 0.03)[1]) == ["int8"]


@pytest.mark.parametrize("shape", [(1, 64, 20, 24), (32, 32, 32, 32)], ids=["distinct", "equal"])
def test_the_three_operators_carry_8_bits(shape):
    def body(g):
        x = op.tile(nn.relu(g.conv(shape)), [1, 1, 2, 1])
        x = op.gather_elements(x, g.indices(shape[3], *shape), 3)
        bounds = [0, 0, 1, 2], [*shape[:2], 18, 19], [1] * 4
        x = g.emit(op.dynamic_strided_slice(x, *(g.given(np.array(b)) for b in bounds)))
        x = g.bb.match_cast(x, relax.TensorType([*shape[:2], symbol("h"), symbol("w")], "float32"))
        return g.conv(x, 128)

    graph = Graph(body)
    mod, plan = planned(graph.mod, like_inputs(graph, 4), 0.1)
    assert formats(plan)[-1] == "int8"
    for name in "tile", "gather_elements", "dynamic_strided_slice":
        assert [tensor(call).dtype for call in calls(mod, name)] == ["uint8"]
    assert error([graph.run(mod)], [graph.run()]) < 0.05


def test_a_residual_is_stored_once_in_8_bits():
    def body(g):
        x = g.emit(nn.relu(g.conv((1, 64, 48, 48))))
        grouped = nn.relu(g.conv(x, 64, 3, groups=2, padding=1) * relax.const(0.1))
        return g.conv(nn.relu(g.conv(grouped) * relax.const(0.2) + x))

    graph = Graph(body)
    mod, plan = planned(graph.mod, like_inputs(graph, 4), 0.1)
    assert set(formats(plan)) == {"int8"}
    fused = pipeline.run(mod, pipeline.Job.of("channels_last", None, VNNI), "fuse")
    assert [tensor(call).dtype for call in calls(fused, "call_tir")].count("float32") <= 2
    assert error([Runner(mod, tle.compile(mod))(graph.inputs)], [graph.run()]) < 0.05


def test_a_choice_is_measured_at_the_floats_that_decide_it():
    def body(g):
        scores = layer(g, g.input(200, 256), 256, "scores")
        best = g.emit(op.topk(scores, 3, ret_type="indices", dtype="int64"))
        return [op.argmax(scores, 1), op.gather_elements(scores, best, 1)]

    graph = Graph(body)
    _, plan = planned(graph.mod, like_inputs(graph), 0.02)
    assert formats(plan) == ["int8"]
    assert 0.002 < plan.accuracy.error < 0.02 and 0 < plan.accuracy.choices_changed < 0.2


def test_what_decides_the_data_of_later_layers_stays_wide():
    def body(g):
        x = g.input(200, 256)
        chosen = op.take(x, op.argmax(layer(g, x, 256, "router"), 0), 0, mode="clip")
        return layer(g, chosen, 256, "expert")

    graph = Graph(body)
    _, plan = planned(graph.mod, like_inputs(graph, 4), 0.05)
    assert formats(plan) == ["float32", "int8"] and "index" in plan.layers[0].reason


def test_layers_in_branches_share_no_rounding():
    builder, g = relax.BlockBuilder(), PERCEPTRON
    x, flag = (
        relax.Var("x", relax.TensorType((64, 256), "float32")),
        relax.Var("c", relax.TensorType((), "bool")),
    )
    with builder.function("main", [x, flag]):
        both = (relax.SeqExpr([], op.matmul(x, g.const(256, 256))) for _ in range(2))
        builder.emit_func_output(relax.If(flag, *both))
    samples = [[g.random(64, 256), np.array(i % 3 > 0)] for i in range(16)]
    mod, plan = planned(source := builder.get(), samples, 0.05)
    assert relax.analysis.check_well_formed(mod) and "int8" in formats(plan)
    got, want = (list(map(Runner(m, tle.compile(m)), samples[:2])) for m in (mod, source))
    assert error(got, want) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": rows(3)}, "at least 4 samples"),
        ({"samples": None}, "at least 4 samples"),
        ({"samples": {"p0": rows(1)[0][0]}}, "list of samples"),
        ({"samples": [*rows(4), [np.ones((2, 9), "float32")]]}, r"sample 4 does not fit.*\[2, 9\]"),
        ({"samples": [[np.full((2, 256), np.nan)], *rows(4)]}, "sample 0 has a NaN in 'p0'"),
        *(({"budget": budget}, "positive") for budget in (0, -0.01, np.nan, "much", True)),
        ({"budget": 3}, "Write 1% as 0.01"),
        ({"dtype": "float16"}, "Leave out `dtype`"),
        ({"budget": None}, "Give a `budget`"),
        ({"keep": ["haed"]}, "did you mean 'head'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        tle.compile(PERCEPTRON.mod, **{"samples": rows(4), "budget": 0.01} | options)


def test_the_command_and_the_session_record_the_budget(tmp_path, capsys):
    model, library, samples = (tmp_path / name for name in ("m.json", "m.so", "s.npz"))
    model.write_text(tvm.ir.save_json(PERCEPTRON.mod))
    np.savez(samples, p0=np.stack([x[:30] for (x,) in rows(8)]))
    assert (
        main(
            [
                *map(
                    str,
                    [
                        "compile",
                        model,
                        "-o",
                        library,
                        "--verify",
                        "--samples",
                        samples,
                        "--budget",
                        "5%",
                    ],
                )
            ]
        )
        == 0
    )
    stored = tle.Session(library).get_accuracy()
    assert stored == Accuracy(0.05, stored.error, 2) and stored.error <= 0.05
    given = ({"p0": x} for x in np.load(samples)["p0"])
    assert tle.Session(model, samples=given, budget=0.05).get_accuracy() == stored
    assert tle.Session(model).get_accuracy() is None
    np.savez(samples, wrong=np.ones((3, 30, 256)))
    assert main([*map(str, ["explain", model, "--samples", samples, "--budget", "5%"])]) == 1
    assert "at least 4 samples, but there are 3" in capsys.readouterr().err
