"""Loops whose count comes at run time, in plain Relax.

    packed = driver(step, goes_on, *state, *fixed)
    results = match_cast(packed, Tuple(goes_on, *state))

`step` is a function that takes the same operands, and gives the next `goes_on` and state. The
driver calls it until `goes_on` is false. Passes see a step as they see any other function, and
change what crosses its edge through `map_loops`.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import relax

from .bindings import all_bindings, functions, map_scopes, scopes, set_apart, updated
from .drivers import PART_OF_A_LOOP, driver, is_driver


@dataclass(frozen=True)
class Loop:
    """The operands and what `after` gives may be nested calls."""

    step: relax.Function
    operands: Sequence[relax.Expr]  # one for each parameter of the step
    types: Sequence[relax.Type]  # of the results, one for each parameter that is carried
    before: Sequence[relax.Binding] = ()  # what the operands need
    # From the results, those that the loop's readers expect.
    after: Callable[[list[relax.Expr]], list[relax.Expr]] = list

    @property
    def carried(self) -> list[relax.Var]:
        return list(self.step.params)[: len(self.types)]

    @property
    def fixed(self) -> dict[relax.Var, relax.Expr]:
        """The parameters that are the same in each step, with their operands."""
        return dict(list(zip(self.step.params, self.operands, strict=True))[len(self.types) :])

    @property
    def results(self) -> list[relax.Expr]:
        """What a step gives."""
        return self._ending()[0]

    def ending_with(self, bindings: Sequence[relax.Binding], result: relax.Expr) -> relax.SeqExpr:
        """The step's body with these bindings, which may read `results`, and another result."""
        blocks, index = list(self.step.body.blocks), self._ending()[1]
        if index is None:
            return relax.SeqExpr([*blocks, relax.DataflowBlock(bindings)], result)
        blocks[index] = type(blocks[index])([*blocks[index].bindings, *bindings])
        return relax.SeqExpr(blocks, result)

    def giving(self, results: Sequence[relax.Expr]) -> relax.SeqExpr:
        """The step's body with other results."""
        var = relax.Var("next", relax.AnyType())  # normalizing infers it
        return self.ending_with([relax.VarBinding(var, relax.Tuple(list(results)))], var)

    def with_step(
        self, module: relax.BlockBuilder, params: Sequence[relax.Var], body: relax.SeqExpr
    ) -> "Loop":
        step = relax.Function(params, body, relax.AnyType(), attrs=self.step.attrs)
        return replace(self, step=_tidy(module, step))

    def _ending(self) -> tuple[list[relax.Expr], int | None]:
        """The results, and the block whose variables they may be."""
        body = self.step.body
        found = {b.var: (b.value, i) for i, x in enumerate(body.blocks) for b in x.bindings}
        result, index = body.body, None
        while isinstance(result, relax.Var):
            result, index = found[result]
        return list(result.fields), index


def _tidy(module: relax.BlockBuilder, func: relax.Function) -> relax.Function:
    return relax.analysis.remove_all_unused(module.normalize(func))


def starting_with(bindings: Sequence[relax.Binding], body: relax.SeqExpr) -> relax.SeqExpr:
    return relax.SeqExpr([relax.DataflowBlock(bindings), *body.blocks], body.body)


def loop_bindings(module: relax.BlockBuilder, loop: Loop, var: relax.Var) -> list[relax.Binding]:
    """Binds `var` to the tuple of results. The module receives the step and its driver."""
    step = module.add_func(loop.step.without_attr("global_symbol"), "layout_ext_step")
    # TVM's fusion changes the parameters of a private function, and mends only direct calls of it.
    module.update_func(step, loop.step.with_attr("global_symbol", step.name_hint))
    runner = driver(module, len(loop.types), len(loop.fixed))
    packed, whole = relax.Var(var.name, relax.AnyType()), relax.TupleType(list(loop.types))
    start = [*loop.before, relax.VarBinding(packed, relax.Call(runner, [step, *loop.operands]))]
    if loop.after is list:
        return [*start, relax.MatchCast(var, packed, whole)]
    own = relax.Var(var.name, whole)
    fields = [module.normalize(relax.TupleGetItem(own, i)) for i in range(len(loop.types))]
    expected = relax.VarBinding(var, relax.Tuple(loop.after(fields)))
    return [*start, relax.MatchCast(own, packed, whole), expected]


def _sites(block: relax.BindingBlock) -> Iterator[tuple[relax.Binding, relax.MatchCast]]:
    calls = {b.var: b for b in block.bindings if is_driver(getattr(b.value, "op", None))}
    for binding in block.bindings if calls else ():
        if isinstance(binding, relax.MatchCast) and binding.value in calls:
            yield calls[binding.value], binding


def has_loops(mod: tvm.IRModule) -> bool:
    return any(map(is_driver, mod.get_global_vars()))


def is_part_of_a_loop(func: relax.Function) -> bool:
    return PART_OF_A_LOOP in func.attrs


def loops_in(mod: tvm.IRModule) -> dict[relax.Var, Loop]:
    """By the variable of each one's results."""
    bodies = (body for _, func in functions(mod) if has_loops(mod) for body in scopes(func))
    return {
        cast.var: Loop(mod[call.value.args[0]], list(call.value.args)[1:], list(cast.ty.fields))
        for body in bodies
        for block in body.blocks
        for call, cast in _sites(block)
    }


def with_edges_apart(mod: tvm.IRModule) -> tvm.IRModule:
    """In a dataflow block, TVM's ConvertLayout and ToMixedPrecision take only tuples of tensors."""

    def is_at_an_edge(binding: relax.Binding) -> bool:
        value = binding.value
        whole = value.tuple_value if isinstance(value, relax.TupleGetItem) else value
        fields = getattr(whole.ty, "fields", ())
        is_mixed = any(isinstance(ty, relax.ShapeType) for ty in fields)
        return is_mixed or isinstance(whole.ty, relax.AnyType)

    found = functions(mod) if has_loops(mod) else ()
    return updated(mod, {name: set_apart(mod, func, is_at_an_edge) for name, func in found})


def map_loops(
    mod: tvm.IRModule,
    change: Callable[[Loop, relax.BlockBuilder], Loop],
    is_outer_first: bool = False,
) -> tvm.IRModule:
    """Replaces each loop, inner ones first. A step that several loops share stays as it is."""
    if not has_loops(mod):
        return mod
    module, is_changed = relax.BlockBuilder(mod.clone()), False
    values = (b.value for _, func in functions(mod) for b in all_bindings(func))
    users = collections.Counter(x.args[0] for x in values if is_driver(getattr(x, "op", None)))

    def inside(loop: Loop) -> Loop:
        step = map_scopes(loop.step, scope)
        return loop if step.same_as(loop.step) else replace(loop, step=_tidy(module, step))

    def block(old: relax.BindingBlock) -> relax.BindingBlock:
        new: dict[relax.Var, list[relax.Binding]] = {}
        for call, cast in _sites(old):
            name, *operands = call.value.args
            if users[name] == 1:
                loop = Loop(mod[name], operands, list(cast.ty.fields))
                changed = (
                    inside(change(loop, module)) if is_outer_first else change(inside(loop), module)
                )
                if changed is not loop:
                    new |= {call.var: [], cast.var: loop_bindings(module, changed, cast.var)}
        return type(old)([x for b in old.bindings for x in new.get(b.var, [b])]) if new else old

    def scope(body: relax.SeqExpr) -> relax.SeqExpr:
        blocks = list(map(block, body.blocks))
        is_same = all(new.same_as(old) for new, old in zip(blocks, body.blocks, strict=True))
        return body if is_same else relax.SeqExpr(blocks, body.body)

    for name, func in functions(mod):
        if users[name] != 1 and not (new := map_scopes(func, scope)).same_as(func):
            module.update_func(name, _tidy(module, new))
            is_changed = True
    return without_unused_steps(module.get()) if is_changed else mod


def without_unused_steps(mod: tvm.IRModule) -> tvm.IRModule:
    """They are public, so TVM would keep them."""
    while unused := _unused_parts(mod):
        mod = mod.clone()
        for name in unused:
            del mod[name]
    return mod


def _unused_parts(mod: tvm.IRModule) -> list[tvm.ir.GlobalVar]:
    if not any(is_part_of_a_loop(func) for _, func in functions(mod)):
        return []
    calls = ((n, relax.analysis.all_global_vars(func)) for n, func in functions(mod))
    used = {callee for name, callees in calls for callee in callees if not callee.same_as(name)}
    return [name for name, func in functions(mod) if is_part_of_a_loop(func) and name not in used]
