"""The passes from optimized Relax to scheduled kernels and a program for TVM's virtual machine."""

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as generic
from tvm.s_tir import dlight
from tvm.target import Target

from ..ir.bindings import functions
from ..ir.memory import misleads_planner
from . import Convolution, DepthwiseConvolution, Fallback, Matmul, Reduction
from .machine import Machine
from .packing import lowerings


def schedule(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Lower operators to kernels, fuse them, and schedule them."""
    passes = relax.transform
    rules = Convolution(), Matmul(), DepthwiseConvolution(), Reduction(), Fallback()
    steps = [
        passes.DeadCodeElimination(),
        *generic.library_dispatch_passes(target),
        passes.ConvertToDataflow(),
        passes.LegalizeOps(lowerings(Machine.of(target))),
        passes.AnnotateTIROpPattern(),
        passes.FuseOps(),
        passes.FuseTIR(),
        # Before scheduling, after which a reshape would not be recognized.
        passes.RewriteDataflowReshape(),
        passes.DeadCodeElimination(),
        dlight.ApplyDefaultSchedule(*rules),
    ]
    with target:
        return tvm.transform.Sequential(steps)(mod)


def finalize(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    skipped = {"RewriteDataflowReshape"}
    if any(misleads_planner(func) for _, func in functions(mod)):
        skipped.add("StaticPlanBlockMemory")  # see ir/memory.py; fusion drops its guards
    steps = generic.dataflow_lower_passes(target) + generic.finalize_passes(target)
    with target:
        return tvm.transform.Sequential([s for s in steps if s.info.name not in skipped])(mod)
