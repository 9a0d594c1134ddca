"""TVM's schedule rules for a GPU, such that a rule that fails leaves the kernel to the next."""

import inspect
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

from ...errors import Decline, UserError
from ...kernel.assumptions import make_extents_safe
from ..record import Remark
from .launch import TwoAxes, on_one_thread, starts_threads

# The attribute in which a kernel keeps what `explain` says about it.
_REMARK = "layout_ext.remark"
# They sum across threads, and only lowering shows whether TVM can do that for a kernel.
_FAIL_LATE = "GEMV", "Reduction", "GeneralReduction"


def _speed_up_tvmscript() -> None:
    """TVM parses hundreds of tensor intrinsics on first use, and each time inspects the stack.

    For a frame that has no file, such as the importer's, `inspect` would search all modules.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    known = {frame.f_code.co_filename: frame.f_globals.get("__name__", "") for frame in frames}
    known |= {f"<frozen {x}>": x for x in ("importlib._bootstrap", "importlib._bootstrap_external")}
    inspect.modulesbyfile.update({file: x for file, x in known.items() if file.startswith("<")})


def _applied(rule: Any, kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc | None:
    schedule = rule.apply(kernel, target, False)
    if schedule is None or not starts_threads((result := schedule.mod["main"]).body):
        return None
    if type(rule).__name__ in _FAIL_LATE:
        tirx.build(result.with_attr("global_symbol", "trial"), target)
    return result


def _scheduled(
    name: str, kernel: tirx.PrimFunc, rules: Sequence[Any], target: Target
) -> tirx.PrimFunc:
    failed = []
    for rule in *rules, TwoAxes():
        try:
            result = _applied(rule, kernel, target)
        except Exception:  # any kind, down to a bare assertion
            failed.append(type(rule).__name__)
            continue
        if result is not None:
            remark = f"{' and '.join(failed)} failed, so {type(rule).__name__} schedules it"
            return result.with_attr(_REMARK, remark) if failed else result
    if starts_threads(kernel.body):
        return kernel
    try:
        alone = kernel.with_body(on_one_thread(kernel.body))
    except Decline as reason:
        raise UserError(
            f"the kernel {name} cannot run on {target.kind.name}, since {reason}. "
            "Compile the model for a CPU, or export that part as a model of its own."
        ) from None
    cause = f"{' and '.join(failed)} failed" if failed else "no rule schedules it"
    return alone.with_attr(_REMARK, f"{cause}, so one thread runs it")


def schedule(mod: tvm.IRModule, rules: Sequence[Any], target: Target) -> tvm.IRModule:
    _speed_up_tvmscript()
    mod = make_extents_safe(mod)
    for name, kernel in mod.functions_items():
        is_ready = any(kernel.attrs.get(f"tirx.is_{x}") for x in ("scheduled", "host_func"))
        if isinstance(kernel, tirx.PrimFunc) and not is_ready:
            scheduled = _scheduled(name.name_hint, kernel, rules, target)
            mod[name] = scheduled.with_attr("tirx.is_scheduled", True)
    return mod


def remarks_in(mod: tvm.IRModule) -> list[Remark]:
    found = ((name.name_hint, f.attrs.get(_REMARK)) for name, f in mod.functions_items())
    return [Remark(name, str(remark)) for name, remark in sorted(found) if remark]
