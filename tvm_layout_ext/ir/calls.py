"""Calls between the functions of a module, and the functions that are another compiler's."""

from collections.abc import Iterable

import tvm
from tvm import relax

from .bindings import functions, is_offloaded, map_scopes, updated, with_value
from .loops import is_part_of_a_loop


def callees(mod: tvm.IRModule, roots: Iterable[tvm.ir.GlobalVar]) -> set[tvm.ir.GlobalVar]:
    """All that these functions call, directly or not."""
    own, found, pending = dict(functions(mod)), set[tvm.ir.GlobalVar](), list(roots)
    while pending:
        if (func := own.get(pending.pop())) is not None:
            pending += (new := set(relax.analysis.all_global_vars(func)) - found)
            found |= new
    return found


def entries(mod: tvm.IRModule) -> list[tvm.ir.GlobalVar]:
    """The functions that a user may call."""
    public = ((name, func) for name, func in functions(mod) if "global_symbol" in func.attrs)
    return [name for name, func in public if not is_part_of_a_loop(func)]


def run_only_by(mod: tvm.IRModule, entry: str) -> set[tvm.ir.GlobalVar]:
    """The functions that this entry runs, and no other."""
    own = mod.get_global_var(entry)
    others = [name for name in entries(mod) if not name.same_as(own)]
    return {own, *callees(mod, [own])} - {*others, *callees(mod, others)}


def sparing_offloaded(rewrite: tvm.transform.Pass, mod: tvm.IRModule) -> tvm.IRModule:
    """Runs a pass of TVM's that keeps signatures, and puts the offloaded functions back."""
    result = rewrite(mod)
    left = {name.name_hint for name in result.get_global_vars()}
    spared = {n: f for n, f in mod.functions_items() if is_offloaded(f) and n.name_hint in left}
    return updated(result, spared)


def inline_calls(mod: tvm.IRModule) -> tvm.IRModule:
    """So that a layout or a type carries across a call. Loops and recursive functions stay."""
    own = dict(functions(mod))
    called = {name for func in own.values() for name in relax.analysis.all_global_vars(func)}
    plain = {
        name
        for name in called.intersection(own)
        if "Primitive" not in own[name].attrs and not is_part_of_a_loop(own[name])
        if name not in callees(mod, [name])
    }
    if not plain:
        return mod
    # A callee's blocks could not stand inside a dataflow block.
    flat = relax.transform.ToNonDataflow()(mod)
    bodies = {name: flat[name] for name in plain}
    callers = (n for n, f in own.items() if plain.intersection(relax.analysis.all_global_vars(f)))
    builder = relax.BlockBuilder(flat)
    inlined = {name: builder.normalize(flat[name].inline_functions(bodies)) for name in callers}
    whole = relax.transform.ConvertToDataflow(1)(updated(flat, inlined))
    return updated(mod, {name: whole[name] for name in inlined})


def without_offloading(mod: tvm.IRModule) -> tvm.IRModule:
    """With each offloaded function as a private, ordinary one, which computes the same."""

    def plain(value: relax.Expr) -> relax.Expr:
        if not is_offloaded(value):
            return value
        body = map_scopes(value.body, scope)
        return relax.Function(value.params, body, value.ret_ty, value.is_pure, span=value.span)

    def scope(body: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [
            type(block)([with_value(each, plain(each.value)) for each in block.bindings])
            for block in body.blocks
        ]
        return relax.SeqExpr(blocks, body.body)

    found = {name: func for name, func in mod.functions_items() if is_offloaded(func)}
    changes = {name: relax.BlockBuilder(mod).normalize(plain(f)) for name, f in found.items()}
    return relax.transform.LambdaLift()(updated(mod, changes)) if changes else mod
