"""What a user asked for, checked once for the functions, the session and the command line."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tvm.target import Target

from .backends import backend_for
from .backends.cpu.machine import host_target, parse_target
from .backends.record import Backend
from .errors import UserError
from .layout.plan import LayoutPlan
from .layout.requests import Requests, read_requests
from .precision.autocast import read_settings
from .precision.budget.result import BudgetPlan
from .precision.budget.samples import read_budget, read_samples, require_enough
from .precision.keeping import read_keep
from .precision.nodes import Settings
from .precision.plan import CastPlan
from .runtime.arguments import Inputs

TargetLike: TypeAlias = Target | str | dict[str, object] | None
Plan: TypeAlias = LayoutPlan | CastPlan | BudgetPlan


def read_target(target: TargetLike) -> Target:
    return host_target() if target is None else parse_target(target)


@dataclass(frozen=True)
class Job:
    requests: Requests
    narrowing: Settings | None
    target: Target | None = None
    samples: Sequence[Inputs] = ()
    budget: float | None = None
    keep: Sequence[str] = ()
    entry: str | None = None  # the function that takes the samples, if there are several
    builds: bool = True  # or else the result stays plain Relax, for any pipeline
    on_plan: Callable[[Plan], None] | None = None
    on_stage: Callable[[str], None] = lambda _: None

    @staticmethod
    def of(
        layout: str | Requests | None,
        dtype: str | None,
        target: Target | None = None,
        *,
        samples: Iterable[Inputs] | None = None,
        budget: float | str | None = None,
        keep: str | Iterable[str] = (),
        entry: str | None = None,
        builds: bool = True,
        on_plan: Callable[[Plan], None] | None = None,
        on_stage: Callable[[str], None] = lambda _: None,
    ) -> "Job":
        layout = backend_for(target).channels_last if layout == "channels_last" else layout
        narrowing = None if dtype in (None, "float32") else read_settings(str(dtype), "float32", ())
        given, share = read_samples(samples), None if budget is None else read_budget(budget)
        if share is not None and dtype is not None:
            raise UserError("a budget chooses the types itself. Leave out `dtype`, or the budget.")
        if share is not None:
            require_enough(given)
        elif len(given) and narrowing is None:
            raise UserError("samples alone change nothing. Give a `budget` too, such as 0.01.")
        return Job(
            read_requests({} if layout is None else layout),
            narrowing and replace(narrowing, target=target),
            target,
            given,
            share,
            read_keep(keep),
            entry,
            builds and target is not None,
            on_plan,
            on_stage,
        )

    @property
    def backend(self) -> Backend:
        return backend_for(self.target)
