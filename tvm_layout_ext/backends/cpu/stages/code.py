"""The program for TVM's virtual machine, and the machine code of the kernels."""

import functools
import itertools
from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir.transform import PassContext
from tvm.target import Target

from ....ir.bindings import functions, map_scopes, updated, with_value
from ....runtime.threads import side_by_side
from ..library import Executable, kernels_of, leaving_out
from ..machine import triple
from .calls import bindings_of, without

_LEAST_IN_A_PART, _MOST_PARTS = 8, 8
# These read the table of extents, where each entry is written once.
_READS_EXTENTS = {"vm.builtin.make_shape", "vm.builtin.make_prim_value"}


def _reading_extents_once(body: relax.SeqExpr) -> relax.SeqExpr:
    """TVM builds a shape anew for each tensor, and a scalar for each call."""
    firsts: dict[tvm_ffi.StructuralKey, relax.Var] = {}
    twins: dict[relax.Expr, relax.Var] = {}
    bindings = bindings_of(body)
    for index, binding in enumerate(bindings):
        if not isinstance(call := binding.value, relax.Call):
            continue
        if isinstance(op := call.op, relax.ExternFunc) and op.global_symbol in _READS_EXTENTS:
            first = firsts.setdefault(tvm_ffi.StructuralKey(call), binding.var)
            twins |= {} if first.same_as(binding.var) else {binding.var: first}
        elif twins and not twins.keys().isdisjoint(args := call.args[:]):
            args = [twins.get(arg, arg) for arg in args]
            new = relax.Call(op, args, call.attrs, call.ty_args, ret_ty=call.ty)
            bindings[index] = with_value(binding, new)

    if not twins:
        return body
    # Those in a tuple or in a branch are still needed.
    used = relax.analysis.free_vars(without(bindings, twins, body.body))
    return without(bindings, twins.keys() - used, body.body)


def lower_for_virtual_machine(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    passes = relax.transform
    steps = [
        passes.LowerRuntimeBuiltin(),
        passes.ComputePrimValue(),
        passes.VMShapeLower(),
        passes.AttachGlobalSymbol(),
    ]
    with target:
        mod = tvm.transform.Sequential(steps)(mod)
    changes = {name: map_scopes(func, _reading_extents_once) for name, func in functions(mod)}
    return passes.Normalize()(updated(mod, changes))


def _calls_a_kernel(kernel: tirx.PrimFunc) -> bool:
    called: list[tvm.ir.GlobalVar] = []
    tvm_ffi.structural_walk(kernel.body, (tvm.ir.GlobalVar, called.append))
    return bool(called)


def _parts(mod: tvm.IRModule, target: Target) -> list[list[tvm.ir.GlobalVar]]:
    """Sets of kernels to compile side by side with the program, which keeps the first two.

    They do not depend on the count of CPUs, so that every machine writes the same library.
    """
    kernels = kernels_of(mod)
    names = sorted(kernels, key=lambda name: name.name_hint)[2:]
    count = min(len(names) // _LEAST_IN_A_PART, _MOST_PARTS)
    # These are for the whole process, or for the whole module.
    is_tied = len(PassContext.current().instruments) or "cl-opt" in target.attrs
    is_tied = is_tied or "system_lib_prefix" in (mod.attrs or {}) or "wasm" in triple(target)
    if count < 2 or is_tied or any(map(_calls_a_kernel, kernels.values())):
        return []
    return [names[start::count] for start in range(count)]


def generate(mod: tvm.IRModule, target: Target) -> Executable:
    outer, parts = PassContext.current(), _parts(mod, target)
    # LLVM does the work of these two passes sooner. One merges arrays meant for registers.
    config = {"tirx.disable_cse_tir": True, "tirx.disable_storage_rewrite": True, **outer.config}
    passes = [list(x) for x in (outer.required_pass, outer.disabled_pass, outer.instruments)]

    def build_program() -> tvm.runtime.Module:
        with PassContext(outer.opt_level, *passes, config):
            program = leaving_out(mod, itertools.chain(*parts))
            return tvm.compile(program, target, relax_pipeline=None).mod

    def build_part(names: list[tvm.ir.GlobalVar]) -> tvm.runtime.Module:
        with PassContext(outer.opt_level, *passes, config):
            return tirx.build(tvm.IRModule({name: mod[name] for name in names}), target)

    jobs: list[Callable[[], tvm.runtime.Module]] = [functools.partial(build_part, p) for p in parts]
    built, *rest = side_by_side([build_program, *jobs])
    for part in rest:
        built.import_module(part)
    return Executable(built, mod, target)
