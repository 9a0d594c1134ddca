"""`compile`: from an importer's module to an executable."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from .layout.requests import Requests
from .optimization import optimize

PIPELINE_NAME = "layout_ext"


def read_target(target: Any) -> Target:
    from .cpu.machine import host_target

    return host_target() if target is None else Target(target)


def lower(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """All the Relax passes that follow `optimize`."""
    from .cpu.pipeline import finalize, schedule  # here, to keep the package's import quick

    mod = relax.transform.LambdaLift()(mod)
    if target.kind.name == "llvm":
        return finalize(schedule(mod, target), target)
    # As tvm.compile chooses.
    default = (
        relax.get_default_pipeline(target)
        if "gpu" in target.keys
        else relax.get_pipeline("default")
    )
    with target:
        return default(mod)


def build(
    mod: tvm.IRModule,
    target: Any,
    layout: str | Requests | None,
    dtype: str | None,
    on_stage: Callable[[str], None] = lambda _: None,
) -> Any:
    target = read_target(target)
    on_stage("optimizing")
    mod = optimize(mod, layout, dtype)
    on_stage("scheduling")
    mod = lower(mod, target)
    on_stage("generating code")
    return tvm.compile(mod, target, relax_pipeline=None)


def compile(mod: tvm.IRModule, target: Any = None, dtype: str | None = None) -> Any:
    """Optimize, fuse, schedule and build. Without a target, for this CPU."""
    return build(mod, target, "channels_last", dtype)


def _pipeline(target: Any = None, dtype: str | None = None) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = Target.current(allow_none=True) if target is None else target
        return lower(optimize(mod, dtype=dtype), read_target(chosen))

    return tvm.transform.module_pass(run, opt_level=0, name=PIPELINE_NAME)


def register_pipeline() -> None:
    if PIPELINE_NAME not in relax.pipeline.PIPELINE_MAP:
        relax.register_pipeline(PIPELINE_NAME)(_pipeline)
