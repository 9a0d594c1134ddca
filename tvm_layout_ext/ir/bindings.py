"""Walks over a module's bindings, for the passes that look at one call at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import tvm
from tvm import relax


def is_offloaded(func: object) -> bool:
    """Whether an external code generator takes it as it is, or a pattern has matched it for one."""
    return isinstance(func, relax.Function) and any(
        x in func.attrs for x in ("Codegen", "Composite")
    )


def functions(mod: tvm.IRModule) -> list[tuple[tvm.ir.GlobalVar, relax.Function]]:
    """Those that are ours to read and to rewrite."""
    items = mod.functions_items()
    found = [(n, f) for n, f in items if isinstance(f, relax.Function) and not is_offloaded(f)]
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


def with_value(
    binding: relax.Binding, value: relax.Expr, var: relax.Var | None = None
) -> relax.Binding:
    var = binding.var if var is None else var
    if isinstance(binding, relax.MatchCast):
        return relax.MatchCast(var, value, binding.ty, binding.span)
    return relax.VarBinding(var, value, binding.span)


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


def map_bindings(
    mod: tvm.IRModule, rewrite: Callable[[relax.Binding], Iterable[relax.Binding]]
) -> tvm.IRModule:
    """Replace each binding by those that `rewrite` gives for it, whose calls may nest."""

    def scope(body: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [
            type(block)([new for old in block.bindings for new in rewrite(old)])
            for block in body.blocks
        ]
        return relax.SeqExpr(blocks, body.body)

    builder = relax.BlockBuilder(mod)
    return updated(mod, {n: builder.normalize(map_scopes(f, scope)) for n, f in functions(mod)})


def scopes(func: relax.Function) -> list[relax.SeqExpr]:
    """Its body, and those of its branches and local functions, the inner ones first."""
    found: list[relax.SeqExpr] = []

    def note(body: relax.SeqExpr) -> relax.SeqExpr:
        found.append(body)
        return body

    map_scopes(func, note)
    return found


@relax.expr_functor.mutator
class _Replacing(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, new: Mapping[relax.Expr, relax.Expr]) -> None:
        super().__init__(mod)
        self.new = new

    def visit_var_def_(self, var: relax.Var) -> relax.Var:
        return self.new.get(var, var)

    def visit_dataflow_var_def_(self, var: relax.Var) -> relax.Var:
        return self.new.get(var, var)

    def visit_global_var_(self, name: tvm.ir.GlobalVar) -> relax.Expr:
        return self.new.get(name, name)


def with_variables(
    mod: tvm.IRModule, func: relax.Function, new: Mapping[relax.Expr, relax.Expr]
) -> relax.Function:
    """With variables or global names replaced. `structural_map` may fail on that in TVM 0.26."""
    return _Replacing(mod, new).visit_expr(func) if new else func


def set_apart(
    mod: tvm.IRModule, func: relax.Function, is_chosen: Callable[[relax.Binding], bool]
) -> relax.Function:
    """With the chosen bindings between dataflow blocks."""

    def split(block: relax.BindingBlock) -> list[relax.BindingBlock]:
        runs = itertools.groupby(block.bindings, is_chosen)
        return [(relax.BindingBlock if chosen else type(block))(list(run)) for chosen, run in runs]

    def scope(body: relax.SeqExpr) -> relax.SeqExpr:
        return relax.SeqExpr([part for block in body.blocks for part in split(block)], body.body)

    outputs: set[relax.Var] = set()
    blocks = (b for body in scopes(func) for b in body.blocks if isinstance(b, relax.DataflowBlock))
    for part in (part for block in blocks for part in split(block)):
        defined = {binding.var for binding in part.bindings}
        read = {var for b in part.bindings for var in relax.analysis.free_vars(b.value)}
        outputs |= read - defined if isinstance(part, relax.DataflowBlock) else read | defined
    new = {v: relax.Var(v.name, v.ty) for v in outputs if isinstance(v, relax.DataflowVar)}
    return relax.BlockBuilder(mod).normalize(map_scopes(with_variables(mod, func, new), scope))
