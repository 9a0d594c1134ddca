"""Kernels are given their results as operands, which are allocated ahead of the call."""

from collections.abc import Collection

import tvm
from tvm import relax

from ....ir.bindings import functions, map_scopes, updated
from ....kernel.stages import find_all
from ..library import kernels_of


def bindings_of(body: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in body.blocks for binding in block.bindings[:]]


def without(
    bindings: list[relax.Binding], unused: Collection[relax.Expr], result: relax.Expr
) -> relax.SeqExpr:
    kept = [binding for binding in bindings if binding.var not in unused]
    return relax.SeqExpr([relax.BindingBlock(kept)], result)


def _without_idle_tuples(body: relax.SeqExpr) -> relax.SeqExpr:
    """A kernel's several results make one, which their readers have since taken apart."""
    bindings = bindings_of(body)
    plain = (b for b in bindings if isinstance(b, relax.VarBinding))
    tuples = {b.var: b.value for b in plain if isinstance(b.value, relax.Tuple)}
    if not tuples:
        return body
    rest = without(bindings, tuples, body.body)
    used = relax.analysis.free_vars(relax.Tuple([rest, *tuples.values()]))
    return without(bindings, tuples.keys() - set(used), body.body)


def explicit_calls(mod: tvm.IRModule) -> tvm.IRModule:
    """From here on no pass may drop a call because nothing uses its value."""
    passes = relax.transform
    steps = [
        passes.ToNonDataflow(),
        passes.RemovePurityChecking(),
        passes.CallTIRRewrite(),
        passes.CanonicalizeBindings(),
    ]
    mod = tvm.transform.Sequential(steps)(mod)
    changes = {name: map_scopes(func, _without_idle_tuples) for name, func in functions(mod)}
    new = updated(mod, changes)
    return mod if new.same_as(mod) else passes.Normalize()(new)


def without_idle_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    kernels, mod = kernels_of(mod), mod.clone()
    programs = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    called = {name for func in programs for name in relax.analysis.all_global_vars(func)}
    called.update(find_all(tvm.ir.GlobalVar, [func.body for func in kernels.values()]))
    for name, func in kernels.items():
        if name not in called and "global_symbol" not in (func.attrs or {}):
            del mod[name]
    return mod
