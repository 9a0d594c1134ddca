"""Each kernel gets its loops."""

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from ....ir.bindings import functions, updated, with_variables
from ....kernel.assumptions import make_extents_safe
from ..machine import Machine
from ..schedules import NestRule
from .calls import without_idle_kernels


def _sharing_equal_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """Kernels that were fused from different operators may get the very same loops."""
    firsts: dict[tvm_ffi.StructuralKey, tvm.ir.GlobalVar] = {}
    twins: dict[relax.Expr, relax.Expr] = {}
    for name, func in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
        if isinstance(func, tirx.PrimFunc) and "global_symbol" not in (func.attrs or {}):
            first = firsts.setdefault(tvm_ffi.StructuralKey(func), name)
            twins |= {} if first.same_as(name) else {name: first}
    if not twins:
        return mod
    mod = updated(mod, {n: with_variables(mod, f, twins) for n, f in functions(mod)})
    return without_idle_kernels(mod)


def schedule(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """All the schedules at once, so that each kernel is read only once."""
    machine, mod = Machine.of(target), mod.clone()
    for name, func in mod.functions_items():
        is_open = isinstance(func, tirx.PrimFunc) and "tirx.is_scheduled" not in (func.attrs or {})
        if is_open and (scheduled := NestRule().schedule(func, machine)) is not None:
            mod[name] = scheduled.with_attr("tirx.is_scheduled", True)
    return make_extents_safe(_sharing_equal_kernels(mod))
