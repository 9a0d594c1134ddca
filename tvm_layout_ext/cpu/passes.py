"""The steps from optimized Relax to scheduled kernels and a program for TVM's virtual machine."""

import tvm
from tvm import relax, tirx
from tvm.relax.backend.cpu_generic import pipeline as generic
from tvm.s_tir import dlight
from tvm.target import Target

from ..ir.bindings import functions
from ..ir.memory import misleads_planner
from ..kernel.stages import Stage, read_kernel
from ..plugin.lowering.indexing import lower_checked_broadcast, lower_checked_take
from . import Convolution, DepthwiseConvolution, Fallback, Matmul, Reduction
from .machine import Machine
from .packing import lowerings

_passes = relax.transform
_OPAQUE = 8  # of TVM's OpPatternKind


def _run(mod: tvm.IRModule, target: Target, *steps: tvm.transform.Pass) -> tvm.IRModule:
    with target:
        return tvm.transform.Sequential(steps)(mod)


def legalize(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    lower = _passes.LegalizeOps(
        lowerings(Machine.of(target))
        | {"relax.broadcast_to": lower_checked_broadcast, "relax.take": lower_checked_take}
    )
    return _run(mod, target, *generic.library_dispatch_passes(target), lower)


@tirx.transform.prim_func_pass(opt_level=0)
def _isolate_odd_kernels(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    """FuseTIR fails unless each kernel declares its buffers as a lowered operator does."""
    buffers = [param for param in func.params if isinstance(param.ty, tirx.BufferType)]
    is_usual = all(extent.ty == "int64" for buffer in buffers for extent in buffer.shape)
    stages = read_kernel(func) if is_usual else None
    is_usual = stages is not None and any(isinstance(stage, Stage) for stage in stages)
    is_usual = is_usual and all(isinstance(b.elem_offset, tirx.IntImm) for b in buffers)
    return func if is_usual else func.with_attr("op_pattern", _OPAQUE)


def fuse(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    mod = _run(mod, target, _passes.ConvertToDataflow(1))  # only dataflow blocks are fused
    mod = _run(
        mod,
        target,
        _isolate_odd_kernels,
        _passes.AnnotateTIROpPattern(),
        _passes.FuseOps(),
        _passes.FuseTIR(),
    )
    # Before scheduling, after which a reshape would not be recognized.
    return _run(mod, target, _passes.RewriteDataflowReshape(), _passes.DeadCodeElimination())


def schedule(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    rules = Convolution(), Matmul(), DepthwiseConvolution(), Reduction(), Fallback()
    return _run(mod, target, dlight.ApplyDefaultSchedule(*rules))


def finalize(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    skipped = {"RewriteDataflowReshape"}
    if any(misleads_planner(func) for _, func in functions(mod)):
        skipped.add("StaticPlanBlockMemory")  # see ir/memory.py; fusion drops its guards
    steps = generic.dataflow_lower_passes(target) + generic.finalize_passes(target)
    return _run(mod, target, *[step for step in steps if step.info.name not in skipped])
