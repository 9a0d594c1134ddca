"""Guards against a fault in TVM's memory planner.

StaticPlanBlockMemory reuses storage that was allocated inside one branch of an `If` in the other
branch, or after it, where the allocation may not have run: a segfault. Converting a branch gives
it the temporaries that provoke this. The planner leaves alone any tensor whose `shape_of` is read.
"""

import tvm
from tvm import relax

from .bindings import all_bindings, functions, map_scopes, updated
from .tensor import op_name


def has_branches(func: relax.Function) -> bool:
    return any(isinstance(binding.value, relax.If) for binding in all_bindings(func))


def _guard(body: relax.SeqExpr) -> relax.SeqExpr:
    values = [binding.value for block in body.blocks for binding in block.bindings]
    done = {body.body, *(value.args[0] for value in values if op_name(value) == "relax.shape_of")}
    blocks = []
    for block in body.blocks:
        bindings = list(block.bindings)
        for var in [binding.var for binding in bindings]:
            if isinstance(var.ty, relax.TensorType) and var not in done:
                read = relax.BlockBuilder().normalize(relax.op.shape_of(var))
                bindings.append(relax.VarBinding(type(var)("unplanned", read.ty), read))
        blocks.append(type(block)(bindings))
    return relax.SeqExpr(blocks, body.body)


def guard_branches(mod: tvm.IRModule) -> tvm.IRModule:
    def guard(func: relax.Function) -> relax.Function:
        new = map_scopes(func, lambda body: body, in_branch=_guard)
        return relax.BlockBuilder(mod).normalize(new)

    return updated(mod, {name: guard(func) for name, func in functions(mod) if has_branches(func)})
