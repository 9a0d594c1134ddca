"""optimize, verify and explain."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import tvm
from support import BLOCKED, DISTINCT, SHAPES, Graph, assert_rewrites, calls, copies
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn
from tvm.script import ir as I
from tvm.script import relax as R

import tvm_layout_ext as tle
from tvm_layout_ext.report.counting import Counts, count


def test_batch_norm_becomes_weight_and_bias():
    def filled(value, *shape, dtype="float32"):
        return relax.const(np.full(shape, value, dtype))

    @I.ir_module
    class Before:
        @R.function
        def main(x: R.Tensor((1, 2, 3, 5), "float32")):
            with R.dataflow():
                y = R.nn.conv2d(x, filled(1, 4, 2, 1, 1))
                unused = R.zeros_like(y)  # noqa: F841
                normal = R.nn.batch_norm(
                    y, filled(6, 4), filled(5, 4), filled(1, 4), filled(4, 4), 1, 0, training=False
                )
                z = normal[0]
                R.output(z)
            return z

    @I.ir_module
    class After:
        @R.function
        def main(x: R.Tensor((1, 2, 3, 5), "float32")):
            with R.dataflow():
                x1 = R.astype(x, "float16")
                x2 = R.permute_dims(x1, [0, 2, 3, 1])
                y = R.nn.conv2d(
                    x2,
                    filled(3, 1, 1, 2, 4, dtype="float16"),
                    data_layout="NHWC",
                    kernel_layout="HWIO",
                    out_dtype="float32",
                )
                z1 = R.add(y, filled(2, 1, 1, 1, 4))
                z = R.permute_dims(z1, [0, 3, 1, 2])
                R.output(z)
            return z

    assert_rewrites(lambda mod: tle.optimize(mod, dtype="float16"), Before, After, 2e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_batch_norm_in_other_places(shape):
    def body(g):
        def norm(x, axis=1, training=False, **flags):
            x = g.bb.normalize(x)
            vectors = [op.exp(g.const(int(x.ty.shape[axis]))) for _ in range(4)]
            return g.emit(g.emit(nn.batch_norm(x, *vectors, axis, training=training, **flags))[0])

        shared = g.conv(shape)
        return [
            norm(g.conv(shape) + g.const(8, 1, 1)),
            norm(nn.conv2d_transpose(shared, g.const(8, 8, 2, 2)), scale=False),
            norm(nn.conv2d_transpose(shared, g.const(8, 4, 2, 2), groups=2), center=False),
            norm(g.conv(shape), -1),
            norm(shared),
            norm(shared, training=True),
        ]

    after = Graph(body).check(tle.optimize)
    assert (len(calls(after, "nn.batch_norm")), len(calls(after, "nn.conv2d"))) == (1, 3)


def test_optimize_wants_a_module():
    with pytest.raises(TypeError, match="import the model first"):
        tle.optimize("model.onnx")


def test_verify_reports_each_output():
    def module(function):
        return Graph(lambda g: (lambda x: [x, g.emit(function(x))])(g.input(3))).mod

    doubled, inputs = module(lambda x: x + x), [[1, 2, -4]]
    result = tle.verify(module(op.abs), doubled, inputs)
    assert [(o.max_abs_error, o.max_rel_error) for o in result.outputs] == [(0, 0), (12, 3)]
    assert not result.ok
    assert "MISMATCH" in str(result)
    assert tle.verify(doubled, doubled)
    assert tle.verify(doubled, module(op.log), inputs).outputs[1].max_abs_error == np.inf
    assert not tle.verify(doubled, module(op.sum))


def relu6_network(g):
    return g.conv(nn.softmax(g.conv(op.clip(g.conv(DISTINCT), 0, 6)), 1))


def test_explain_counts_and_gives_reasons():
    mod = Graph(relu6_network).mod
    report = tle.explain(mod, BLOCKED, "float16")
    assert report.ours == Counts(4, 4 * 960, 3)
    assert count(tle.optimize(mod, BLOCKED, "float16")).casts == 3
    assert (report.tvm.copies, report.tvm.casts) == (6, None)
    assert "ToMixedPrecision raises" in str(report)
    assert [(c.operator, c.bytes) for c in report.copies] == [
        (f"relax.nn.{name}", 960) for name in ("conv2d", "softmax", "softmax", "conv2d")
    ]
    assert report.copies[1].reason == "it acts along axis 1, which is blocked"
    assert "accumulates" in report.casts[2].reason
    assert json.loads(json.dumps(report.to_dict()))["ours"]["copies"] == 4


def test_explain_names_own_permutations_and_unconverted_convolutions():
    graph = Graph(lambda g: g.conv(op.permute_dims(g.conv(DISTINCT), [0, 1, 3, 2]), 6))
    report = tle.explain(graph.mod)
    assert len(report.copies) == len(copies(tle.optimize(graph.mod))) == 3
    assert report.copies[1].operator == "relax.permute_dims"
    (left,) = tle.explain(graph.mod, "NCHW4c").unconverted
    assert "does not divide by 4" in left.reason


def test_explain_survives_a_crash_in_tvms_pass():
    mod = Graph(lambda g: op.add(g.conv(DISTINCT), tvm.tirx.const(1.0, "float32"))).mod
    report = tle.explain(mod)
    assert report.tvm.error.startswith("ConvertLayout")
    assert report.ours.copies == 2


def test_names_stay_text_in_the_drawing():
    def body(g):
        g.params.append(relax.Var('x" ]; evil [label="\\N&lt;\n', relax.TensorType(DISTINCT)))
        return g.conv(g.params[0])

    dot = tle.explain(Graph(body).mod).to_dot()
    assert r'label="x\" ]; evil [label=\"\\N&amp;lt;' in dot
    assert dot.count("octagon") == 2
    if shutil.which("dot"):
        plain = subprocess.run(["dot", "-Tplain"], input=dot, capture_output=True, text=True).stdout
        assert plain.count("\nnode ") == 5
