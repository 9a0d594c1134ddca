"""Chooses the placements that copy the fewest bytes.

A wave is what one layout becomes as it spreads, forward and backward, through every call that
accepts it. Starting from ConvertLayout's greedy choice, each wave in turn takes over the calls
that a minimum cut picks, until no wave lowers the cost.
"""

import collections
import contextlib
import heapq
import itertools
from collections.abc import Iterator

from ..compat import Constant
from ..ir.cut import Choice
from ..ir.graph import Step, Value
from . import greedy
from .engine import Placement
from .plan import LayoutPlan, Port, on_ref, size
from .signature import Decline, Layouts
from .value import Layout

Wave = dict[Step, Placement]
Offered = dict[Step, list[Layouts]]

# Bounds the work per call, which keeps the time linear.
MOST_WAVES_PER_CALL = 8


def adopt(port: Port, layout: Layout) -> Placement:
    """The placement in which a call takes or gives its value in `layout`. Raises Decline."""
    assert port.step is not None
    layout, site = on_ref(layout, port.ref), port.step.node
    return site.as_written if layout.is_original else site.follow(port.slot, layout)


def _choose_greedily(plan: LayoutPlan) -> None:
    for step in plan.flexible:
        have = []
        for ref in step.operands:
            ports = plan.ports.get(ref.value)
            layout = plan.layout(ports[0]) if ports else Layout.original(ref.value.tensor.rank)
            have.append(layout if ref.axes is None else on_ref(layout, ref).in_order())
        free = [isinstance(ref.value.expr, Constant) for ref in step.operands]
        plan.placements[step] = greedy.options(step.node, have, free)[0]


def _seeds(plan: LayoutPlan) -> Iterator[tuple[Step, Placement]]:
    for ports in plan.ports.values():
        fixed = dict.fromkeys(plan.layout(p) for p in ports if p.step not in plan.flexible)
        for layout, port in itertools.product(fixed, ports):
            if port.step is not None and port.step in plan.flexible:
                with contextlib.suppress(Decline):
                    yield port.step, adopt(port, layout)
    for step in plan.flexible:
        yield step, step.node.as_written


def _has_room(offered: list[Layouts], placement: Placement) -> bool:
    """The first waves flood a connected graph, so as much room again is kept for new layouts."""
    return len(offered) < MOST_WAVES_PER_CALL * (1 if placement.layouts in offered else 2)


def _spread(plan: LayoutPlan, start: Step, placement: Placement, offered: Offered) -> Wave:
    """Where two paths disagree about a call, the larger tensor decides."""
    wave: Wave = {}
    queue: list[tuple[int, int, Value, Layout]] = []
    reached: set[Value] = set()

    def take(step: Step, placement: Placement) -> None:
        wave[step] = placement
        for port in plan.flexible[step]:
            if (value := port.ref.value) not in reached:
                reached.add(value)
                entry = -value.elements, len(reached), value, plan.layout(port, placement)
                heapq.heappush(queue, entry)

    take(start, placement)
    while queue:
        _, _, value, layout = heapq.heappop(queue)
        for port in plan.ports[value]:
            step = port.step
            if step in plan.flexible and step not in wave:
                with contextlib.suppress(Decline):
                    if _has_room(offered[step], adopted := adopt(port, layout)):
                        take(step, adopted)
    return wave


def waves(plan: LayoutPlan) -> list[Wave]:
    found: list[Wave] = []
    offered: Offered = collections.defaultdict(list)
    for start, placement in _seeds(plan):
        if placement.layouts in offered[start] or not _has_room(offered[start], placement):
            continue
        found.append(_spread(plan, start, placement, offered))
        for step, taken in found[-1].items():
            offered[step].append(taken.layouts)
    return found


def _improve(plan: LayoutPlan, wave: Wave) -> bool:
    moves = {s: new for s, new in wave.items() if new.layouts != plan.placements[s].layouts}
    values = dict.fromkeys(port.ref.value for step in moves for port in plan.flexible[step])
    before = plan.cost(values)
    if before == (0, 0):
        return False

    # A tensor costs its size for each order in memory that any of its ports has.
    choice: Choice[Step] = Choice()
    for value in values:
        certain, staying, moving = (
            set(),
            collections.defaultdict(list),
            collections.defaultdict(list),
        )
        for port in plan.ports[value]:
            now = plan.order(port)
            if port.step in moves and (then := plan.order(port, moves[port.step])) != now:
                staying[now].append(port.step)
                moving[then].append(port.step)
            else:
                certain.add(now)
        for pay, groups in (choice.pay_if_any_stays, staying), (choice.pay_if_any_moves, moving):
            for order, steps in groups.items():
                if order not in certain:
                    pay(size(value), steps)

    old = {step: plan.placements[step] for step in choice.solve()}
    plan.placements.update({step: moves[step] for step in old})
    if old and plan.cost(values) < before:
        return True
    plan.placements.update(old)
    return False


def minimize(plan: LayoutPlan) -> None:
    _choose_greedily(plan)
    candidates = waves(plan)
    while any([_improve(plan, wave) for wave in candidates]):  # noqa: C419  (all get their turn)
        pass
