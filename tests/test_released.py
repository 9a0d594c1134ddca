"""Every public name of release 0.1.0, used as its manual shows."""

import json

import numpy as np
import tvm
from support import Graph, assert_close
from tvm import relax
from tvm.relax import op
from tvm.s_tir import dlight

import tvm_layout_ext as tle
from tvm_layout_ext import cpu
from tvm_layout_ext.cli import main

GRAPH = Graph(lambda g: op.tile(g.conv((1, 4, 3, 5)), [1, 1, 2, 1]))


def call(executable):
    machine = relax.VirtualMachine(executable, tvm.cpu())
    return [machine["main"](tvm.runtime.tensor(GRAPH.inputs[0])).numpy()]


def test_the_registry():
    tle.uninstall()
    tle.install()
    with tle.stock():
        assert tle.status()["relax.tile"]["FRelaxInferLayout"] == "tvm"
    assert tle.status()["relax.tile"]["FRelaxInferLayout"] == "replaced"
    assert issubclass(tle.LayoutWarning, UserWarning) and issubclass(tle.Decline, Exception)
    assert callable(tle.layout_rule("relax.abs"))
    assert tle.Signature(
        operands=[[0]], results=[[0]], whole=[0], broadcasts=False, attrs={}
    ).whole == [0]


def test_the_passes_and_the_report():
    passes = tle.transform
    cast = passes.AutoCast(
        dtype="float16", accumulate="float32", keep=(), cast_inputs=(), samples=[GRAPH.inputs]
    )
    steps = [
        passes.RaiseOps(),
        passes.SimplifySlices(),
        passes.PlanLayout(desired_layouts="NCHW4c"),
        cast,
    ]
    for after in (
        tvm.transform.Sequential(steps)(GRAPH.mod),
        tle.optimize(mod=GRAPH.mod, layout=None, dtype="float16"),
    ):
        result = tle.verify(before=GRAPH.mod, after=after, inputs={"p0": GRAPH.inputs[0]})
        assert result and result.ok and result.tolerance == 2e-2
        assert 0 < result.outputs[0].max_rel_error <= result.outputs[0].max_abs_error * 9
    report = tle.explain(mod=GRAPH.mod, layout="channels_last", dtype="float16")
    assert set(report.to_dict()) == {"tvm", "ours", "copies", "casts", "unconverted"}
    assert set(report.to_dict()["copies"][0]) == {"tensor", "type", "bytes", "operator", "reason"}
    assert report.to_dot().startswith("digraph")


def test_the_ways_to_compile():
    target, want = tvm.target.Target("llvm"), GRAPH.run()
    assert_close(call(tle.compile(mod=GRAPH.mod, target=target, dtype=None)), want)
    pipeline = relax.get_pipeline("layout_ext", target=target, dtype="bfloat16")
    assert_close(call(tvm.compile(GRAPH.mod, target, relax_pipeline=pipeline)), want, 5e-2)
    rules = (
        cpu.Convolution(),
        cpu.Matmul(),
        cpu.DepthwiseConvolution(),
        cpu.Reduction(),
        cpu.Fallback(),
    )
    with target:
        scheduled = dlight.ApplyDefaultSchedule(*rules)(
            relax.transform.LegalizeOps()(tle.optimize(GRAPH.mod))
        )
    assert_close(call(tvm.compile(scheduled, target)), want)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.json").write_text(tvm.ir.save_json(GRAPH.mod))
    shared = ["m.json", "--layout", "NHWC", "--dtype", "float32", "--shape", "p0=1,4,3,5"]
    assert main(["explain", *shared, "--json", "--dot", "m.dot"]) == 0
    assert json.loads(capsys.readouterr().out)["ours"]["copies"] == 2
    assert (
        main(["convert", *shared, "-o", "out.json"])
        == main(["status"])
        == main(["--cmakedir"])
        == 0
    )
    assert (
        main(
            [
                "compile",
                *shared,
                "--output",
                "m.so",
                "--target",
                "llvm",
                "--verify",
                "--depfile",
                "m.d",
            ]
        )
        == 0
    )
    assert main(["compile", *shared, "-o", "m.tar"]) == 0
    assert main(["compile", "missing.json", "-o", "m.so"]) == 1
    assert np.allclose(call(tvm.runtime.load_module(tmp_path / "m.so")), GRAPH.run(), atol=1e-5)
