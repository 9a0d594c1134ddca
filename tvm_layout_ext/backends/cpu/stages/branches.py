"""FuseOps does not look into an If. So while it runs, each branch is a function of its own."""

from collections.abc import Callable

import tvm
from tvm import relax

from ....ir.bindings import functions, map_scopes
from ....ir.closures import closed
from ....ir.tensor import op_name
from .calls import bindings_of


def _map_branches(
    func: relax.Function, rewrite: Callable[[relax.SeqExpr], relax.SeqExpr]
) -> relax.Function:
    return map_scopes(func, lambda body: body, in_branch=rewrite)


def also_in_branches(
    fuse: Callable[[tvm.IRModule], tvm.IRModule], mod: tvm.IRModule
) -> tvm.IRModule:
    module, outlined = relax.BlockBuilder(mod.clone()), list[str]()

    def outline(body: relax.SeqExpr) -> relax.SeqExpr:
        values = [binding.value for binding in bindings_of(body)]
        if sum(op_name(value) == "relax.call_tir" for value in values) < 2:
            return body
        func, operands = closed(module, body, is_pure=False)
        outlined.append(name := f"layout_ext_branch{len(outlined)}")
        # Public, or FuseTIR would change its parameters.
        callee = module.add_func(func.with_attr("global_symbol", name), name)
        return module.normalize(relax.SeqExpr([], relax.Call(callee, operands)))

    def inline(body: relax.SeqExpr) -> relax.SeqExpr:
        match [binding.value for binding in bindings_of(body)]:
            case [relax.Call(op=tvm.ir.GlobalVar() as name) as call] if name.name_hint in outlined:
                func = _map_branches(fused[name], inline)
                pairs = zip(func.params, call.args, strict=True)
                given = relax.BindingBlock([relax.MatchCast(p, x, p.ty) for p, x in pairs])
                return relax.SeqExpr([given, *func.body.blocks], func.body.body)
        return body

    for name, func in functions(mod):
        module.update_func(name, _map_branches(func, outline))
    if not outlined:
        return fuse(mod)
    fused = fuse(module.get())
    module = relax.BlockBuilder(fused.clone())
    for name, func in functions(fused):
        if name.name_hint not in outlined:
            module.update_func(name, module.normalize(_map_branches(func, inline)))
    result = module.get()
    for name in outlined:
        del result[name]
    return relax.transform.CanonicalizeBindings()(result)
