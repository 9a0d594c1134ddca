"""A scope as a function of its own."""

from collections.abc import Collection, Sequence

import tvm
import tvm_ffi
from tvm import relax

from .extents import shape_expr


def closed(
    module: relax.BlockBuilder,
    body: relax.SeqExpr,
    params: Sequence[relax.Var] = (),
    own: Collection[tvm.ir.Var] = (),
    is_pure: bool = True,
) -> tuple[relax.Function, list[relax.Expr]]:
    """It takes `params`, and then the operands that come with it: what the body reads from outside.

    The first of those is a shape of all the symbols but its `own`, if there are any.
    """

    def function(*others: relax.Var) -> relax.Function:
        return relax.Function([*params, *others], body, relax.AnyType(), is_pure)

    body = relax.analysis.remove_all_unused(module.normalize(function())).body
    free = [x for x in relax.analysis.free_vars(function()) if not tvm.ir.is_prim_expr(x)]
    in_types = (s for x in [*params, *free] for s in relax.analysis.tir_vars_in_type(x.ty))
    wanted = {*in_types, *relax.analysis.free_symbolic_vars(function(*free))}.difference(own)
    seen: list[tvm.ir.Var] = []  # in an order that is the same in each run
    tvm_ffi.structural_walk(function(*free), (tvm.ir.Var, seen.append))
    symbols = [symbol for symbol in dict.fromkeys([*seen, *wanted]) if symbol in wanted]
    extents = [relax.Var("extents", relax.ShapeType(symbols))] if symbols else []
    func = relax.utils.copy_with_new_vars(module.normalize(function(*extents, *free)))
    return func, [*[shape_expr(symbols)] * len(extents), *free]
