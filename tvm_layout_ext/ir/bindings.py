"""Walks over a module's bindings, for the passes that look at one call at a time."""

from collections.abc import Callable, Iterator

import tvm
from tvm import relax

from ..compat import Constant
from .constants import Constants


def functions(mod: tvm.IRModule) -> list[tuple[tvm.ir.GlobalVar, relax.Function]]:
    found = [item for item in mod.functions_items() if isinstance(item[1], relax.Function)]
    return sorted(found, key=lambda item: item[0].name_hint)


def updated(mod: tvm.IRModule, changes: dict[tvm.ir.GlobalVar, relax.Function]) -> tvm.IRModule:
    """A module with these functions replaced; `mod` stays as it is."""
    if all(func.same_as(mod[name]) for name, func in changes.items()):
        return mod
    builder = relax.BlockBuilder(mod.clone())
    for name, func in changes.items():
        builder.update_func(name, func)
    return builder.get()


def all_bindings(expr: relax.Expr) -> Iterator[relax.Binding]:
    """In order, those of branches and local functions included."""
    if isinstance(expr, relax.Function):
        yield from all_bindings(expr.body)
    elif isinstance(expr, relax.If):
        yield from all_bindings(expr.true_branch)
        yield from all_bindings(expr.false_branch)
    elif isinstance(expr, relax.SeqExpr):
        for block in expr.blocks:
            for binding in block.bindings:
                if isinstance(value := binding.value, relax.Function | relax.If | relax.SeqExpr):
                    yield from all_bindings(value)
                yield binding


def with_value(binding: relax.Binding, value: relax.Expr) -> relax.Binding:
    if isinstance(binding, relax.MatchCast):
        return relax.MatchCast(binding.var, value, binding.ty, binding.span)
    return relax.VarBinding(binding.var, value, binding.span)


ScopeRewrite = Callable[[relax.SeqExpr], relax.SeqExpr]


def map_scopes(
    expr: relax.Expr, rewrite: ScopeRewrite, in_branch: ScopeRewrite = lambda body: body
) -> relax.Expr:
    """Apply `rewrite` to each sequence of bindings, inner ones first. It must keep their types."""
    if isinstance(expr, relax.Function):
        body = map_scopes(expr.body, rewrite, in_branch)
        if body.same_as(expr.body):
            return expr
        return relax.Function(expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs, expr.span)
    if isinstance(expr, relax.If):
        old = expr.true_branch, expr.false_branch
        new = [in_branch(map_scopes(branch, rewrite, in_branch)) for branch in old]
        is_same = all(a.same_as(b) for a, b in zip(old, new, strict=True))
        return expr if is_same else relax.If(expr.cond, *new, expr.span)
    if not isinstance(expr, relax.SeqExpr):
        return expr
    blocks, is_same = [], True
    for block in expr.blocks:
        bindings = list(block.bindings)
        for index, binding in enumerate(bindings):
            value = binding.value
            if not (new_value := map_scopes(value, rewrite, in_branch)).same_as(value):
                bindings[index], is_same = with_value(binding, new_value), False
        blocks.append(type(block)(bindings))
    return rewrite(expr if is_same else relax.SeqExpr(blocks, expr.body))


class Scope:
    """What is known where a binding is being rewritten."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self.builder = builder
        self.constants = Constants()


Rewrite = Callable[[relax.Call, Scope], relax.Expr | None]


@relax.expr_functor.mutator
class _CallRewriter(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, rewrite: Rewrite) -> None:
        super().__init__(mod)
        self.rewrite, self.scope, self.changed = rewrite, Scope(self.builder_), False
        self.literals: dict[relax.Var, relax.Expr] = {}  # written in place at each use

    def visit_var_(self, var: relax.Var) -> relax.Expr:
        if var in self.literals:
            return self.literals[var]
        renamed = self.get_var_remap(var)
        return var if renamed is None else renamed

    visit_dataflow_var_ = visit_var_

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        var, value = binding.var, self.visit_expr(binding.value)
        if isinstance(value, relax.Call) and (new := self.rewrite(value, self.scope)) is not None:
            value, self.changed = self.builder_.normalize(new), True
            if isinstance(value, Constant | relax.ShapeExpr):
                self.literals[var] = value
            if isinstance(value, relax.Var) and isinstance(var, relax.DataflowVar):
                self.set_var_remap(var, value)
                return
        if not value.same_as(binding.value) and value.ty != var.ty:
            var = type(var)(var.name, value.ty)
            self.set_var_remap(binding.var, var)
        self.builder_.emit_normalized(relax.VarBinding(var, value))
        self.scope.constants.record(var, value)


def rewrite_calls(mod: tvm.IRModule, func: relax.Function, rewrite: Rewrite) -> relax.Function:
    """Replace each call for which `rewrite` gives an expression, and drop what that leaves dead."""
    rewriter = _CallRewriter(mod, rewrite)
    result = rewriter.visit_expr(func)
    return relax.analysis.remove_all_unused(result) if rewriter.changed else func
