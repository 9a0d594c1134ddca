"""Runs rewrites over a module, to a fixed point."""

import collections
from collections.abc import Sequence

import tvm
from tvm import relax

from ..compat import Constant
from ..ir.bindings import all_bindings, functions, updated, with_value
from ..ir.operators import may_mutate, qualified
from ..ir.tensor import op_name
from .builder import Builder
from .outcomes import one_sweep
from .patterns import Rewrite, with_args

_VIEWS = qualified("reshape expand_dims squeeze flatten memory.view")


def _written(func: relax.Function) -> set[relax.Expr]:
    """The variables that a call may write to, and those that may share their memory."""
    bindings, written = list(all_bindings(func)), set[relax.Expr]()
    for binding in reversed(bindings):
        value = binding.value
        is_alias = not isinstance(value, relax.Call) or op_name(value) in _VIEWS
        is_dataflow = isinstance(binding.var, relax.DataflowVar)
        if (is_alias and binding.var in written) or may_mutate(value, is_dataflow):
            written.update(relax.analysis.free_vars(value))
    return written


class _Sweep:
    """One walk over a function, in which each variable gives way to what replaced it."""

    def __init__(
        self, mod: tvm.IRModule, func: relax.Function, rewrites: Sequence[Rewrite]
    ) -> None:
        self.graph, self.replaced = (
            Builder(rewrites, mod, may_assert=False),
            dict[relax.Expr, relax.Expr](),
        )
        self.graph.written = _written(func)
        values = [*(binding.value for binding in all_bindings(func)), func.body.body]
        self.graph.uses = collections.Counter(
            var for value in values for var in relax.analysis.free_vars(value)
        )

    def visit(self, expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.Function):
            body = self.visit(expr.body)
            return relax.Function(
                expr.params, body, expr.ret_ty, expr.is_pure, expr.attrs, expr.span
            )
        if isinstance(expr, relax.SeqExpr):
            return relax.SeqExpr(list(map(self._block, expr.blocks)), self.visit(expr.body))
        if isinstance(expr, relax.If):
            branches = map(self._branch, (expr.true_branch, expr.false_branch))
            return relax.If(self.visit(expr.cond), *branches, expr.span)
        if isinstance(expr, relax.TupleGetItem):
            return relax.TupleGetItem(self.visit(expr.tuple_value), expr.index)
        if not isinstance(expr, relax.Tuple | relax.Call):
            return self.replaced.get(expr, expr)
        old = list(expr.fields if isinstance(expr, relax.Tuple) else expr.args)
        new = list(map(self.visit, old))
        if all(a.same_as(b) for a, b in zip(old, new, strict=True)):
            return expr
        return relax.Tuple(new) if isinstance(expr, relax.Tuple) else with_args(expr, new)

    def _branch(self, body: relax.Expr) -> relax.Expr:
        with self.graph.constants.branch():
            return self.visit(body)

    def _block(self, block: relax.BindingBlock) -> relax.BindingBlock:
        with self.graph.block(isinstance(block, relax.DataflowBlock)) as bindings:
            for binding in block.bindings:
                with self.graph.naming(binding.var.name):
                    self._binding(binding)
        return type(block)(bindings)

    def _binding(self, binding: relax.Binding) -> None:
        var, value, graph = binding.var, self.visit(binding.value), self.graph
        if isinstance(binding, relax.MatchCast) or isinstance(
            value, relax.Function | relax.If | relax.SeqExpr
        ):
            graph.append(with_value(binding, value))
        elif not (new := graph.emit(value, var)).same_as(var):
            is_literal = isinstance(new, Constant | relax.ShapeExpr) and var not in graph.written
            is_rewritten = isinstance(binding.value, relax.Call)
            # An output of a dataflow block cannot give way to one of its inner variables.
            is_in_reach = isinstance(var, relax.DataflowVar) or not isinstance(
                new, relax.DataflowVar
            )
            is_inlined = isinstance(new, relax.Var) or (
                isinstance(new, relax.Tuple) and is_rewritten
            )
            if isinstance(new, relax.Tuple) and not isinstance(var, relax.DataflowVar):
                is_in_reach = False
            if not is_literal and not (is_inlined and is_in_reach):
                new = graph.bind(new, var)
            if not new.same_as(var):
                self.replaced[var] = new
                graph.uses[new] += graph.uses[var]


def rewrite(mod: tvm.IRModule, rewrites: Sequence[Rewrite]) -> tvm.IRModule:
    """One sweep suffices, unless a rewrite leaves a tensor with fewer readers than it had."""

    def to_fixed_point(func: relax.Function) -> relax.Function:
        nonlocal mod
        while True:
            sweep = _Sweep(mod, func, rewrites)
            with one_sweep():
                swept = sweep.visit(func)
            if not sweep.graph.fired:
                return func
            mod = sweep.graph.module.get()  # with the kernels that the rewrites wrote
            func = relax.analysis.remove_all_unused(relax.BlockBuilder(mod).normalize(swept))

    changes = {name: to_fixed_point(func) for name, func in functions(mod)}
    return updated(mod, changes)
