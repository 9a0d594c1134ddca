"""PlanLayout: plans each scope of a module, and carries the plan out."""

from collections.abc import Callable, Collection
from dataclasses import replace

import tvm
from tvm import relax

from ..ir.bindings import ScopeRewrite, all_bindings, functions, map_scopes, updated
from ..ir.extents import int64
from ..ir.graph import Ref, Step, Value, weights_of
from ..ir.invariants import hoisted
from ..ir.loops import Loop, is_part_of_a_loop, map_loops
from ..ir.rewriter import Rewriter
from ..ir.tensor import Tensor, op_name, permutation, tensor
from . import copies
from .loops import StepPlan
from .plan import SHAPE_OF, LayoutPlan, on_ref, on_value, written_layout
from .planner import minimize
from .requests import Requests, warn_declined
from .value import Layout


class _LayoutRewriter(Rewriter[Layout]):
    def __init__(self, plan: LayoutPlan) -> None:
        super().__init__(plan.graph)
        self.plan = plan

    def written_form(self, ref: Ref) -> Layout:
        return written_layout(ref)

    def type_in(self, value: Value, form: Layout) -> relax.TensorType:
        return copies.physical_type(value.ty, form)

    def convert(self, value: Value, want: Layout) -> relax.Expr:
        made = list(self.forms(value))
        have = next((form for form in made if not form.moves_data(want, value.tensor)), made[0])
        return copies.convert(self.fetch_shaped(value, have), value.tensor, have, want)

    def rewrite_node(self, step: Step) -> None:
        if step.node == SHAPE_OF:
            self._shape_of(step)
            return
        site, placement = step.node, self.plan.placements[step]
        layouts, operands = placement.layouts, []
        for slot, (ref, layout) in enumerate(zip(step.operands, layouts.operands, strict=True)):
            operand = self.fetch(ref.value, on_value(layout, ref))
            missing = site.missing_dims(placement, slot)
            operands.append(relax.op.expand_dims(operand, missing) if missing else operand)
        args = self.arguments(step, operands)
        if site.call is None:  # a match_cast
            self.define(step, args[0], layouts.results)
            return
        for index, arg in site.new_args(placement, args).items():
            args[index] = arg
        call, ty = site.call, self.result_type(step, layouts.results)
        value = relax.Call(call.op, args, site.new_attrs(placement), call.ty_args, call.span, ty)
        self.define(step, value, layouts.results)

    def _shape_of(self, step: Step) -> None:
        ref = step.operands[0]
        have = next(iter(self.forms(ref.value)))
        layout, extents = on_ref(have, ref), ref.tensor.shape
        if ref.tensor.has_shape:
            shape = relax.ShapeExpr(list(map(int64, extents)))
        elif layout.is_original:
            shape = relax.op.shape_of(self.fetch(ref.value, have))
        else:  # permuted, since blocking needs known extents
            stored = self.fetch_shaped(ref.value, have).ty.shape
            shape = relax.ShapeExpr([stored[layout.position(a)] for a in range(len(layout))])
        self.define(step, shape, [])


class _StepRewriter(_LayoutRewriter):
    def __init__(self, plan: StepPlan) -> None:
        super().__init__(plan)
        self.params, self.results = list(plan.params), list(plan.results)
        self.layouts = {i: plan.layout_of(edge) for i, edge in plan.edges.items()}
        self.ends = {edge.node: i for i, edge in plan.edges.items()}
        for i, (param, _) in plan.edges.items():
            self.params[i] = relax.Var(self.params[i].name, self.type_in(param, self.layouts[i]))
            self._forms[param] = {self.layouts[i]: self.params[i]}

    def rewrite_node(self, step: Step) -> None:
        if (i := self.ends.get(step)) is None:
            super().rewrite_node(step)
            return
        (ref,), layout = step.operands, self.layouts[i]
        self.results[i] = relax.Var("next", copies.physical_type(step.binding.var.ty, layout))
        self.fetch(ref.value, on_value(layout, ref), into=self.results[i])

    def loop(self, old: Loop, module: relax.BlockBuilder) -> Loop:
        """Its state is copied before and after it, where the outer scope's plan may absorb that."""
        operands, types = list(old.operands), list(old.types)
        for i, layout in self.layouts.items():
            original = Layout.original(layout.rank)
            operands[i] = copies.convert(operands[i], tensor(operands[i]), original, layout)
            types[i] = copies.physical_type(types[i], layout)

        def after(last: list[relax.Expr]) -> list[relax.Expr]:
            for i, layout in self.layouts.items():
                original = Layout.original(layout.rank)
                last[i] = copies.convert(last[i], Tensor.of(old.types[i]), layout, original)
            return last

        body = relax.SeqExpr(self.run().blocks, relax.Tuple(self.results))
        new = old.with_step(module, [*self.params, *old.fixed], body)
        return replace(new, operands=operands, types=types, after=after)


def _transposed_operands(func: relax.Function) -> set[relax.Var]:
    """The second operands of matmuls that only swap the last two axes of another tensor."""
    values = {binding.var: binding.value for binding in all_bindings(func)}

    def is_swap(call: relax.Expr | None) -> bool:
        if call is None or op_name(call) != "relax.permute_dims" or (rank := call.ty.ndim) < 2:
            return False
        return permutation(call) == [*range(rank - 2), rank - 1, rank - 2]

    operands = (call.args[1] for call in values.values() if op_name(call) == "relax.matmul")
    return {x for x in operands if is_swap(values.get(x))}


def plan_layout(
    mod: tvm.IRModule,
    requests: Requests,
    on_plan: Callable[[LayoutPlan], None] | None = None,
    keeps_transposed_operands: bool = False,
) -> tvm.IRModule:
    """`on_plan` sees each scope's plan. Without it, unmet requests are warned about."""

    def chosen(plan: LayoutPlan) -> bool:
        """Whether the plan is worth carrying out."""
        minimize(plan)
        if on_plan is not None:
            on_plan(plan)
        else:
            for step, reason in plan.declined.items():
                name = op_name(step.binding.value)
                warn_declined(name, requests[name], reason)
        return plan.changes_anything()

    def fixed_permutes(func: relax.Function) -> Collection[relax.Var]:
        return _transposed_operands(func) if keeps_transposed_operands else ()

    def for_scopes_of(func: relax.Function) -> ScopeRewrite:
        weights, fixed = weights_of(func), fixed_permutes(func)

        def rewrite_scope(body: relax.SeqExpr) -> relax.SeqExpr:
            plan = LayoutPlan(body, weights, requests, fixed)
            return _LayoutRewriter(plan).run() if chosen(plan) else body

        return rewrite_scope

    def rewrite_loop(loop: Loop, module: relax.BlockBuilder) -> Loop:
        step = map_scopes(loop.step, lambda body: body, in_branch=for_scopes_of(loop.step))
        loop = hoisted(loop.with_step(module, step.params, step.body), module)
        plan = StepPlan(loop, requests, fixed_permutes(loop.step))
        return hoisted(_StepRewriter(plan).loop(loop, module), module) if chosen(plan) else loop

    def rewrite(func: relax.Function) -> relax.Function:
        new = func if is_part_of_a_loop(func) else map_scopes(func, for_scopes_of(func))
        return func if new.same_as(func) else relax.BlockBuilder(mod).normalize(new)

    mod = map_loops(mod, rewrite_loop)  # a step comes first, since it runs the most often
    return updated(mod, {name: rewrite(func) for name, func in functions(mod)})
