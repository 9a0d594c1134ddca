"""Compiles small graphs for this CPU, and runs or measures them."""

import numpy as np
import pytest
import tvm
from emulation import run_on_arm
from support import Graph
from tvm import tirx

import tvm_layout_ext as tle
from tvm_layout_ext import pipeline
from tvm_layout_ext.backends.cpu.machine import host_target, runs_here
from tvm_layout_ext.runtime.runner import Runner

# Quick, for tests that are about what is computed and not about LLVM.
UNOPTIMIZED = tvm.target.Target({**host_target().export(), "opt-level": 0})


def compiled(body, **options):
    graph = Graph(body)
    return Runner(graph.mod, tle.compile(graph.mod, **options))(graph.inputs)


def run_for(mod, inputs, target):
    if runs_here(target):
        return Runner(mod, tle.compile(mod, target))(inputs)
    if "aarch64" not in str(target):
        pytest.skip("this CPU lacks its instructions")
    return run_on_arm(mod, inputs, target)


def check_exactly(array, cases, **options):
    """Each case is a function in Relax and its result."""
    got = compiled(
        lambda g: (lambda x: [g.emit(f(x)) for f, _ in cases])(g.given(array)), **options
    )
    for ours, (_, want) in zip(got, cases, strict=True):
        np.testing.assert_array_equal(ours, want, strict=True)


def code_size(body):
    """In operations, once TVM has written everything out."""
    target = host_target()
    mod = pipeline.run(Graph(body).mod, pipeline.Job.of("channels_last", None, target=target))
    kernels = [func for func in mod.functions.values() if isinstance(func, tirx.PrimFunc)]
    unrolled = tirx.transform.UnrollLoop()(
        tvm.IRModule({f"f{i}": f for i, f in enumerate(kernels)})
    )
    return sum(len(func.script()) for func in unrolled.functions.values())
