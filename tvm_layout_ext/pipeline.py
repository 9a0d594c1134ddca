"""The way of a module: the stages that every target shares, and then those of its back end."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import tvm
from tvm import relax
from tvm.runtime import Executable
from tvm.target import Target

from .backends import backend_for
from .backends.cpu.machine import host_target, runs_here
from .backends.record import Lowering
from .errors import suggestion
from .ir.bindings import all_bindings, functions
from .ir.calls import run_only_by
from .ir.extents import declared_bounds
from .ir.invariants import hoist_invariants
from .ir.memory import pin_memory
from .job import Job, Plan, TargetLike, read_target
from .kernel.appending import append_in_place
from .layout.plan_layout import plan_layout
from .layout.requests import Requests
from .plugin.own_kernels import lower_own_operators
from .precision.budget.search import Request, narrow_within
from .precision.keeping import check_keep, kept
from .precision.sums import declare_wide_sums
from .progress import show_stage
from .runtime.arguments import Inputs
from .runtime.interface import ACCURACY, Accuracy, Interface
from .runtime.runner import Runner, entry_name, entry_names, require_module
from .runtime.sharing import Sharing
from .simplify import copy_before_dequantizing, simplify, tidy
from .simplify.outcomes import recording

PIPELINE_NAME = "layout_ext"


class Stage(NamedTuple):
    key: str
    progress: str
    run: Callable[[tvm.IRModule, Job], tvm.IRModule]


def _simplify(mod: tvm.IRModule, job: Job) -> tvm.IRModule:
    check_keep(mod, job.keep)  # while it still has all its layers
    return simplify(mod, job.backend.rewrites_to_build if job.builds else job.backend.rewrites)


def _plan_layout(mod: tvm.IRModule, job: Job) -> tvm.IRModule:
    mod = plan_layout(mod, job.requests, job.on_plan, job.backend.has_libraries)
    mod = copy_before_dequantizing(mod)
    return tidy(job.backend.read_weights_in_place(mod) if job.builds else mod)


def _plan_within_budget(mod: tvm.IRModule, job: Job, budget: float) -> tvm.IRModule:
    """The costs are the target's, and the errors are measured on this CPU."""
    target, entry = read_target(job.target), entry_name(mod, job.entry)
    here = Job({}, None, target if runs_here(target) else host_target())

    def build_here(candidate: tvm.IRModule) -> Runner:
        with recording():  # these rewrites are no part of the result
            lowered = run(job.backend.finish_budget(candidate), here, after="precision")
        return Runner(candidate, here.backend.generate(lowered, here.target), entry)

    costs, wide = backend_for(target).costs(target), kept(mod, job.keep)
    own, reason = run_only_by(mod, entry), f"the samples measure only what {entry} alone runs"
    wide |= {b.var: reason for n, f in functions(mod) if n not in own for b in all_bindings(f)}
    request = Request(budget, job.samples, entry, wide, costs, build_here, job.on_stage)
    mod, plan = narrow_within(mod, request, has_frontier=job.on_plan is not None)
    if job.on_plan is not None:
        job.on_plan(plan)
    with recording():
        return hoist_invariants(job.backend.finish_budget(mod))


def _choose_types(mod: tvm.IRModule, job: Job) -> tvm.IRModule:
    if job.budget is not None:
        return _plan_within_budget(mod, job, job.budget)
    if job.narrowing is None:
        return mod
    settings = replace(
        job.narrowing,
        wide=kept(mod, job.keep),
        samples=job.samples,
        entry=job.entry,
        for_libraries=job.backend.has_libraries,
    )
    # An error that was measured before would no longer be this module's.
    return job.backend.narrow(mod, settings, job.on_plan).without_attr(ACCURACY)


def _plan_precision(mod: tvm.IRModule, job: Job) -> tvm.IRModule:
    mod = _choose_types(mod, job)
    return declare_wide_sums(mod) if job.backend.has_libraries else mod


SHARED = [
    Stage("simplify", "simplifying", _simplify),
    Stage("layout", "planning the layout", _plan_layout),
    Stage("precision", "planning the precision", _plan_precision),
]


def stages(job: Job) -> list[Stage]:
    def as_stage(step: Lowering) -> Stage:
        return Stage(step.key, step.progress, lambda mod, job: step.run(mod, job.target))

    return [*SHARED, *map(as_stage, job.backend.stages)]


def run(
    mod: tvm.IRModule, job: Job, until: str | None = None, after: str | None = None
) -> tvm.IRModule:
    """The module after the stage with the key `until`, or else ready for `generate`."""
    require_module(mod)
    if job.entry is not None:
        entry_name(mod, job.entry)  # refuses an unknown one
    steps = stages(job)
    keys = [stage.key for stage in steps]

    def end_of(key: str) -> int:
        if key not in keys:
            raise KeyError(f"the stages are {keys}, not {key!r}{suggestion(key, keys)}")
        return keys.index(key) + 1

    with declared_bounds(mod):
        for stage in steps[end_of(after) if after else 0 : end_of(until or keys[-1])]:
            job.on_stage(stage.progress)
            mod = stage.run(mod, job)
    return mod


def generate(lowered: tvm.IRModule, job: Job, source: tvm.IRModule) -> Executable:
    """The executable for a module that has been through all the stages since `source`."""
    job.on_stage("generating code")
    if job.entry is not None or len(entry_names(source)) == 1:
        lowered = Sharing.of_module(source, lowered, job.entry).compiled_into(lowered)
        interface = Interface.of_module(source, job.target, job.entry)
        lowered = replace(interface, accuracy=Accuracy.of_module(lowered)).compiled_into(lowered)
    return job.backend.generate(lowered, job.target)


def build(mod: tvm.IRModule, job: Job) -> Executable:
    return generate(run(mod, job), job, mod)


def _progress_for(budget: float | str | None) -> Callable[[str], None]:
    """A function stays silent, unless it has a budget to plan for, which takes a while."""
    return (lambda _: None) if budget is None else show_stage


def optimizing_job(
    layout: str | Requests | None,
    dtype: str | None,
    target: TargetLike,
    samples: Iterable[Inputs] | None,
    budget: float | str | None,
    keep: str | Iterable[str],
    entry: str | None,
    on_plan: Callable[[Plan], None] | None = None,
) -> Job:
    """What `optimize` does, and so what `explain` describes."""
    return Job.of(
        layout,
        dtype,
        None if target is None else read_target(target),
        samples=samples,
        budget=budget,
        keep=keep,
        entry=entry,
        builds=False,
        on_plan=on_plan,
        on_stage=_progress_for(budget),
    )


def optimize(
    mod: tvm.IRModule,
    layout: str | Requests | None = "channels_last",
    dtype: str | None = None,
    *,
    target: TargetLike = None,
    samples: Iterable[Inputs] | None = None,
    budget: float | str | None = None,
    keep: str | Iterable[str] = (),
    entry: str | None = None,
) -> tvm.IRModule:
    """Clean up a module for inference, plan its layout and its types, and fold its weights.

    `layout` is what PlanLayout takes; None requests no layout. The types are `dtype`, or else the
    fastest whose error on `samples` is within `budget`. What `keep` names stays in float32.
    """
    job = optimizing_job(layout, dtype, target, samples, budget, keep, entry)
    mod = append_in_place(run(mod, job, until="precision"))
    return pin_memory(lower_own_operators(mod, only_portable=target is not None))


def compile(
    mod: tvm.IRModule,
    target: TargetLike = None,
    dtype: str | None = None,
    *,
    samples: Iterable[Inputs] | None = None,
    budget: float | str | None = None,
    keep: str | Iterable[str] = (),
    entry: str | None = None,
) -> Executable:
    """Optimize, fuse, schedule and build. Without a target, for this CPU."""
    job = Job.of(
        "channels_last",
        dtype,
        read_target(target),
        samples=samples,
        budget=budget,
        keep=keep,
        entry=entry,
        on_stage=_progress_for(budget),
    )
    return build(mod, job)


def _pipeline(target: TargetLike = None, dtype: str | None = None) -> tvm.transform.Pass:
    def apply(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = Target.current(allow_none=True) if target is None else target
        return run(mod, Job.of("channels_last", dtype, target=read_target(chosen)))

    return tvm.transform.module_pass(apply, opt_level=0, name=PIPELINE_NAME)


def register_pipeline() -> None:
    if PIPELINE_NAME not in relax.pipeline.PIPELINE_MAP:
        relax.register_pipeline(PIPELINE_NAME)(_pipeline)
