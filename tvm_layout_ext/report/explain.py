"""The report, and how it is gathered."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from ..backends.record import Remark
from ..errors import UserError
from ..ir.graph import Ref, Value
from ..ir.operators import CONVOLUTIONS, PRODUCTS
from ..ir.tensor import op_name, tensor
from ..job import Plan, TargetLike
from ..layout.plan import LayoutPlan, size
from ..layout.requests import Requests
from ..pipeline import optimizing_job, run
from ..precision.budget.result import BudgetPlan
from ..precision.nodes import Role
from ..precision.plan import CastPlan
from ..runtime.arguments import Inputs
from ..simplify.outcomes import recording
from . import budget as budgets
from .causes import LOOP_CAST, Cause, cause_of_cast, cause_of_copy, is_from_a_loop, operator_of
from .counting import Counts, conversions, count_for_tvm, is_copy
from .dot import byte_size, draw, name_of, printable
from .quantized import left_in_float, requantizations
from .rules import RuleOutcome, describe, rule_outcomes

_REQUANTIZED = "the model rounds its result to a new scale"
_OWN_COPY = Cause("relax.permute_dims", "it is the model's own")
_OWN_CAST = Cause("relax.astype", "it is the model's own")
_BUDGET_CAST = Cause("relax.astype", "the budget allows a narrow type here")


@dataclass(frozen=True)
class Remaining:
    """One copy, cast or requantization of an activation."""

    tensor: str
    type: str
    bytes: int
    operator: str
    reason: str


@dataclass(frozen=True)
class Unconverted:
    tensor: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Report:
    tvm: Counts
    ours: Counts
    copies: list[Remaining]
    casts: list[Remaining]
    unconverted: list[Unconverted]
    _dot: str = field(repr=False)
    requantizations: list[Remaining] = field(default_factory=list)
    rules: list[RuleOutcome] = field(default_factory=list, repr=False)
    budget: BudgetPlan | None = None
    kernels: list[Remark] = field(default_factory=list)

    def to_dict(self, rules: bool = False) -> dict[str, Any]:
        hidden = {"_dot": True, "requantizations": not self.requantizations, "rules": not rules}
        hidden |= {"budget": self.budget is None, "kernels": not self.kernels}
        return {k: value for k, value in dataclasses.asdict(self).items() if not hidden.get(k)}

    def to_text(self, rules: bool = False) -> str:
        return f"{self}\n\n{describe(self.rules)}" if rules else str(self)

    def to_dot(self) -> str:
        return self._dot

    def to_svg(self) -> str:
        """The frontier of a budget: estimated time against error."""
        if self.budget is None:
            raise UserError("this report has no frontier. Call explain with samples and a budget.")
        return budgets.draw_frontier(self.budget)

    def __str__(self) -> str:
        rows = [("", "copies", "copied", "casts")]
        for name, counts in ("TVM alone", self.tvm), ("tvm-layout-ext", self.ours):
            copied = None if counts.bytes_copied is None else byte_size(counts.bytes_copied)
            figures = ["-" if n is None else str(n) for n in (counts.copies, copied, counts.casts)]
            rows.append((name, figures[0], figures[1], figures[2]))
        lines = [f"{name:<15}{a:>7}{b:>10}{c:>7}" for name, a, b, c in rows]
        lines += [f"TVM's {printable(self.tvm.error)}"] if self.tvm.error else []
        lines += _section("Copies that remain", self.copies)
        lines += _section("Casts that remain", self.casts)
        lines += _section("Requantizations", self.requantizations)
        lines += _section("Left unconverted", self.unconverted)
        lines += ["", "Kernels:"] if self.kernels else []
        lines += [
            printable(f"   {each.kernel or 'refused'}: {each.reason}") for each in self.kernels
        ]
        return "\n".join(lines + (budgets.describe(self.budget) if self.budget else []))


def _section(title: str, items: Sequence[Remaining | Unconverted]) -> list[str]:
    """One line for all the items that have the same cause."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[item.operator.removeprefix("relax."), item.reason].append(item)
    lines = ["", f"{title}:"] if items else []
    for (operator, reason), group in groups.items():
        sizes = [item.bytes for item in group if isinstance(item, Remaining)]
        total = byte_size(sum(sizes)) if sizes else group[0].tensor
        lines.append(f"{len(group):>4} x {operator:<22}{total:>9}  {printable(reason)}")
    return lines


def _remaining(value: Value, cause: Cause) -> Remaining:
    return Remaining(name_of(value), str(value.tensor), size(value), *cause)


def _copies(plan: LayoutPlan) -> Iterator[Remaining]:
    for producer, reader in plan.copies():
        yield _remaining(producer.ref.value, cause_of_copy(plan, producer, reader))
    for step in plan.graph.steps:
        call = step.binding.value
        is_own_copy = not step.is_alias and is_copy(call)
        if is_own_copy and isinstance(step.tree, Ref) and not step.tree.value.is_free:
            yield _remaining(step.tree.value, Cause(op_name(call), "it is the model's own"))


def _casts(plan: CastPlan) -> Iterator[Remaining]:
    for cast in plan.casts():
        yield _remaining(cast.value, cause_of_cast(plan, cast))
    for step, node in plan.nodes.items():
        if node.role is Role.WIDENS and is_from_a_loop(plan.graph, step.operands[0].value):
            yield _remaining(step.results[0], LOOP_CAST)


def _as_made(planned: list[Remaining], made: dict[relax.Var, int], other: Cause) -> list[Remaining]:
    """One for each conversion in the result, since later steps fold some and the model has some.

    A conversion is named after its tensor, except where it takes an output's name.
    """
    unused = dict(enumerate(planned))
    found: dict[relax.Var, Remaining] = {}
    for by_name in True, False:
        waiting = collections.defaultdict[str | None, collections.deque[int]](collections.deque)
        for index, item in unused.items():
            waiting[item.tensor if by_name else None].append(index)
        for var in made:
            if var not in found and (queue := waiting[printable(var.name) if by_name else None]):
                found[var] = unused.pop(queue.popleft())
    return [
        found.get(var) or Remaining(printable(var.name), str(tensor(var)), nbytes, *other)
        for var, nbytes in made.items()
    ]


def _unconverted(plan: LayoutPlan, requests: Requests) -> Iterator[Unconverted]:
    for step in plan.graph.steps:
        name, reason = operator_of(step), plan.declined.get(step)
        placement = plan.placements.get(step)
        is_as_written = placement is None or not placement.rewrites
        if requests and name in CONVOLUTIONS and name not in requests and is_as_written:
            reason = "no layout was requested for this operator"
        if reason:
            yield Unconverted(printable(step.binding.var.name), name, reason)


def _left_wide(plan: CastPlan) -> Iterator[Unconverted]:
    for step, node in plan.nodes.items():
        name, is_kept = operator_of(step), step.binding.var in plan.settings.wide
        if (name in CONVOLUTIONS or (name in PRODUCTS and is_kept)) and step not in plan.narrow:
            reason = f"not cast to {plan.settings.dtype}: {node.reason}"
            yield Unconverted(printable(step.binding.var.name), operator_of(step), reason)


def explain(
    mod: tvm.IRModule,
    layout: str | Requests | None = "channels_last",
    dtype: str | None = None,
    *,
    target: TargetLike = None,
    samples: Iterable[Inputs] | None = None,
    budget: float | str | None = None,
    keep: str | Iterable[str] = (),
    entry: str | None = None,
) -> Report:
    """What `optimize` would leave in the module and why, beside what TVM's own passes leave."""
    seen: list[Plan] = []
    job = optimizing_job(layout, dtype, target, samples, budget, keep, entry, seen.append)
    with recording() as outcomes:
        result = run(mod, job, until="precision")
    requests = None if layout is None else job.requests
    plans = [plan for plan in seen if isinstance(plan, LayoutPlan)]
    cast_plans = [plan for plan in seen if isinstance(plan, CastPlan)]
    within = next((plan for plan in seen if isinstance(plan, BudgetPlan)), None)
    copied, cast = conversions(result)
    copies = _as_made([x for plan in plans for x in _copies(plan)], copied, _OWN_COPY)
    casts = [x for plan in cast_plans for x in _casts(plan)]
    casts = _as_made(casts, cast, _OWN_CAST if within is None else _BUDGET_CAST)
    unconverted = [item for plan in plans for item in _unconverted(plan, requests or {})]
    unconverted += [item for plan in cast_plans for item in _left_wide(plan)]
    unconverted += [
        Unconverted(printable(binding.var.name), op_name(binding.value), f"in float: {reason}")
        for binding, reason in left_in_float(result)
    ]
    rounded = [
        Remaining(printable(var.name), str(tensor(var)), tensor(var).nbytes, name, _REQUANTIZED)
        for var, name in requantizations(result)
    ]
    ours = Counts(len(copies), sum(copy.bytes for copy in copies), len(casts))
    theirs = count_for_tvm(mod, requests, dtype)
    rules = rule_outcomes(outcomes)
    kernels = job.backend.remarks(result, job.target)
    return Report(
        theirs, ours, copies, casts, unconverted, draw(plans), rounded, rules, within, kernels
    )
