"""Targets and pieces of models that several test files use."""

import numpy as np
from support import symbol
from tvm.relax import op
from tvm.relax.op import nn
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.target import Target


def x86(cpu):
    return Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu})


AVX2, AVX512, VNNI = map(x86, ["haswell", "skylake-avx512", "cascadelake"])
NEON = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu"})


def transformer(g, is_free):
    length = symbol("n") if is_free else 40
    x = g.emit(
        nn.layer_norm(g.given(g.random(1, 40, 64), [1, length, 64]), g.const(64), g.const(64), [-1])
    )
    q, k, v = (op.reshape(op.matmul(x, g.const(64, 64)), (1, length, 2, 32)) for _ in range(3))
    weights = nn.softmax(
        op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 2, 3, 1]))
    )
    y = op.permute_dims(op.matmul(weights, op.permute_dims(v, [0, 2, 1, 3])), [0, 2, 1, 3])
    return nn.gelu(op.matmul(op.reshape(y, (1, length, 64)), g.const(64, 256)) + g.const(256))


@I.ir_module
class ControlFlow:
    @R.function(private=True)
    def helper(x: R.Tensor((4, 4, 4, 4), "float32"), w: R.Tensor((4, 4, 1, 1), "float32")):
        return R.nn.conv2d(x, w)

    @R.function
    def main(
        x: R.Tensor((4, 4, 4, 4), "float32"),
        w: R.Tensor((4, 4, 1, 1), "float32"),
        flag: R.Tensor((), "bool"),
    ):
        with R.dataflow():
            inner = R.nn.conv2d(x, w)
            a = R.nn.relu(inner)
            R.output(a)
        b = R.nn.conv2d(a, w)

        @R.function
        def local(y: R.Tensor((4, 4, 4, 4), "float32"), v: R.Tensor((4, 4, 1, 1), "float32")):
            return R.nn.conv2d(y, v)

        if flag:  # noqa: SIM108
            c = local(b, w)
        else:
            c = R.nn.conv2d(ControlFlow.helper(b, w), w)
        with R.dataflow():
            d = R.nn.conv2d(R.add(a, c), w)
            R.output(d)
        return (d, R.shape([1]))


def control_flow_inputs(flag):
    rng = np.random.default_rng(0)
    return rng.random((4, 4, 4, 4)) - 0.5, rng.random((4, 4, 1, 1)), flag
