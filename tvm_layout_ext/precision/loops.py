"""Chooses the tensors that cross a loop's edge in the narrow type.

A step must get from them what it would have rounded them to anyway. So a state that is summed over
the steps stays wide: its errors would add up without bound.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import tvm
from tvm import relax
from tvm.relax import op

from ..compat import Constant
from ..ir.bindings import all_bindings, functions
from ..ir.constants import to_numpy
from ..ir.graph import Ref, Step, Value
from ..ir.loops import Loop, is_part_of_a_loop, loops_in, starting_with
from ..ir.tensor import op_name, tensor, tensors
from . import ranges
from .nodes import WIDE, Role, policy_of, with_dtype
from .plan import CastPlan
from .policies import COMMUTES_WITH_CASTS, Policy

Planner = Callable[[relax.SeqExpr], CastPlan]


class _Reach:
    """Where a parameter's values get to through calls that only move or select them."""

    def __init__(self, plan: CastPlan, start: Value, results: list[Value | None]) -> None:
        self.is_rounded = self.is_read_wide = False
        self.results: set[int] = set()
        pending, seen = [start], {start}
        while pending:
            value = pending.pop()
            self.results |= {i for i, result in enumerate(results) if result is value}
            for reader in plan.readers.get(value, ()):
                role = plan.nodes[reader].role if isinstance(reader, Step) else None
                if role in (Role.ALWAYS, Role.NARROWS):
                    self.is_rounded = True
                elif role is Role.FOLLOW and _is_exact(reader):
                    pending += (new := [x for x in reader.results if x not in seen])
                    seen.update(new)
                elif not isinstance(reader, relax.SeqExpr):
                    self.is_read_wide = True


def _is_exact(step: Step) -> bool:
    name = op_name(step.binding.value)
    return name in COMMUTES_WITH_CASTS or isinstance(step.binding, relax.MatchCast)


def from_products(mod: tvm.IRModule, dtype: str) -> set[relax.Var]:
    """The fixed parameters that hold what a product gave, which may follow it into the narrow type.

    Their steps take them as weights, so that they are cast once and not what they meet each time.
    """
    loops, found = loops_in(mod), set[relax.Var]()

    def fits(x: relax.Expr) -> bool:
        if isinstance(x, Constant):
            return not ranges.overflows(ranges.largest_magnitude(to_numpy(x)), dtype)
        return x in found or all(each.dtype != WIDE for each in tensors([x]))

    def follow(func: relax.Function) -> None:
        for binding in all_bindings(func):
            value, name = binding.value, op_name(binding.value)
            if (loop := loops.get(binding.var)) is not None:
                found.update(param for param, x in loop.fixed.items() if x in found)
                follow(loop.step)
            elif isinstance(value, relax.Var) and value in found:
                found.add(binding.var)
            elif name and (policy := policy_of(name)) is not Policy.NEVER:
                is_led = not found.isdisjoint(value.args) and all(map(fits, value.args))
                found.update([binding.var] * (policy is Policy.ALWAYS or is_led))

    for _, func in functions(mod) if loops else ():
        if not is_part_of_a_loop(func):
            follow(func)
    return {param for loop in loops.values() for param in loop.fixed if param in found}


def _candidates(loop: Loop, planner: Planner) -> dict[int, _Reach]:
    """The parameters that nothing reads wide, in this step or in the next."""
    plan = planner(body := loop.giving(loop.results))
    tree = next(step.tree for step in plan.graph.steps if step.binding.var.same_as(body.body))
    fields = tree if isinstance(tree, list) else []
    results = [x.value if isinstance(x, Ref) else None for x in fields]
    values, settings = {value.expr: value for value in plan.readers}, plan.settings
    unfit = {*settings.wide, *settings.out_of_range, *settings.unbounded}
    found = {
        i: _Reach(plan, values[param], results)
        for i, param in enumerate(loop.step.params)
        if param in values and unfit.isdisjoint([param, *loop.results[i : i + 1]])
    }
    while wide := [i for i, x in found.items() if x.is_read_wide or x.results - found.keys()]:
        found = {i: reach for i, reach in found.items() if i not in wide}
    return found


def _narrowed(
    loop: Loop,
    module: relax.BlockBuilder,
    chosen: Collection[int],
    dtype: str,
    narrow_inputs: set[relax.Var],
) -> Loop:
    """With casts on both sides of the edge, which the plans of both sides then absorb."""
    params, operands, types = list(loop.step.params), list(loop.operands), list(loop.types)
    results, widened = loop.results, []
    for i in chosen:
        old, params[i] = params[i], relax.Var(params[i].name, with_dtype(params[i].ty, dtype))
        narrow_inputs.add(params[i])
        widened.append(relax.VarBinding(old, op.astype(params[i], WIDE)))
        operands[i] = op.astype(operands[i], dtype)
        if i < len(types):
            results[i], types[i] = op.astype(results[i], dtype), with_dtype(types[i], dtype)

    def after(last: list[relax.Expr]) -> list[relax.Expr]:
        return [op.astype(x, WIDE) if i in chosen else x for i, x in enumerate(last)]

    new = loop.with_step(module, params, starting_with(widened, loop.giving(results)))
    return replace(new, operands=operands, types=types, after=after)


def with_narrow_edge(
    loop: Loop,
    module: relax.BlockBuilder,
    planner: Planner,
    dtype: str,
    narrow_inputs: set[relax.Var],
) -> Loop:
    """`narrow_inputs` receives the new parameters."""
    found = _candidates(loop, planner)
    rounded = {i for i, reach in found.items() if reach.is_rounded}
    while short := {i for i in rounded if found[i].results - rounded}:
        rounded -= short
    # A result that starts empty holds only what the steps give it, which may be narrow already.
    outputs = {
        i for i, x in found.items() if x.results == {i} and tensor(loop.operands[i]).is_empty
    }
    choices = [
        _narrowed(loop, module, sorted(chosen), dtype, narrow_inputs) if chosen else loop
        for chosen in (rounded, *[rounded | outputs] * bool(outputs - rounded))
    ]
    return min(choices, key=lambda choice: len(list(planner(choice.step.body).casts())))
