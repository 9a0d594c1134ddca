"""Finds the operator that forced a copy or a cast."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from tvm import relax

from ..ir.drivers import is_driver
from ..ir.graph import Graph, Step, Value
from ..ir.tensor import op_name
from ..layout.plan import LayoutPlan, Port, opaque_reason
from ..layout.planner import adopt
from ..layout.signature import Decline
from ..layout.value import Layout
from ..precision.nodes import WIDE, Role
from ..precision.plan import Cast, CastPlan

_OWN_PERMUTE, _REFUSAL, _BOUNDARY, _REQUEST = range(4)  # the more telling first


class Cause(NamedTuple):
    operator: str
    reason: str


_LOOP_COPY = Cause("loop", "its steps keep the tensor in another layout, so none of them copies it")
LOOP_CAST = Cause("loop", "its steps keep the tensor narrow, so none of them casts it")


def _is_loop(expr: relax.Expr | None) -> bool:
    return is_driver(getattr(expr, "op", None))


def is_from_a_loop(graph: Graph, value: Value) -> bool:
    source = value.producer.binding.value if value.producer else None
    if not isinstance(source, relax.TupleGetItem):
        return False
    values = {step.binding.var: step.binding.value for step in graph.steps}
    return _is_loop(values.get(values.get(source.tuple_value)))


def operator_of(source: Step | relax.Expr) -> str:
    if isinstance(source, Step):
        is_cast = isinstance(source.binding, relax.MatchCast)
        return "match_cast" if is_cast else operator_of(source.binding.value)
    if isinstance(source, relax.SeqExpr):
        return "output"
    if _is_loop(source):
        return "loop"
    return op_name(source) or ("call" if isinstance(source, relax.Call) else type(source).__name__)


def _fixed(plan: LayoutPlan, port: Port) -> tuple[int, Cause]:
    step, producer = port.step, port.ref.value.producer
    if step is not None and step in plan.declined:
        return _REFUSAL, Cause(operator_of(step), plan.declined[step])
    if step is not None:
        return _REQUEST, Cause(operator_of(step), "it was asked for its layout")
    if isinstance(port.reader, relax.SeqExpr):
        return _BOUNDARY, Cause("output", "the output keeps its layout")
    if port.reader is None and producer is None:
        return _BOUNDARY, Cause("input", "the input arrives in its original layout")
    opaque = producer.binding.value if port.reader is None and producer else port.reader
    return _REFUSAL, Cause(operator_of(opaque), opaque_reason(opaque))


def _obstacles(plan: LayoutPlan, start: Port, layout: Layout) -> Iterator[tuple[int, Cause]]:
    """What stops `layout` from spreading from a port on, the nearest first."""
    queue, seen = collections.deque([(start, layout)]), {start.ref.value}
    while queue:
        port, layout = queue.popleft()
        if port.step is None or port.step not in plan.flexible:
            yield _fixed(plan, port)
            continue
        try:
            placement = adopt(port, layout)
        except Decline as reason:
            yield _REFUSAL, Cause(operator_of(port.step), str(reason))
            continue
        for own in plan.flexible[port.step]:
            if own.ref.value not in seen:
                seen.add(own.ref.value)
                order, others = plan.order(own, placement), plan.ports[own.ref.value]
                differing = (o for o in others if o is not own and plan.order(o) != order)
                queue += [(other, plan.layout(own, placement)) for other in differing]


def cause_of_copy(plan: LayoutPlan, producer: Port, reader: Port) -> Cause:
    if _is_loop(reader.reader) or is_from_a_loop(plan.graph, producer.ref.value):
        return _LOOP_COPY
    found = [
        *_obstacles(plan, reader, plan.layout(producer)),
        *_obstacles(plan, producer, plan.layout(reader)),
    ]
    if reader.ref.axes is not None or not found:
        reason = "the model permutes its axes, and no layout absorbs that"
        found.append((_OWN_PERMUTE, Cause("relax.permute_dims", reason)))
    rank, cause = min(found, key=lambda item: item[0])
    request = next((cause for rank, cause in found if rank == _REQUEST), None)
    if rank == _BOUNDARY and request:
        return Cause(request.operator, f"{request.reason}, but {cause.reason}")
    return cause


def cause_of_cast(plan: CastPlan, cast: Cast) -> Cause:
    producer = plan.nodes.get(cast.value.producer) if cast.value.producer else None
    reader = cast.reader
    if cast.dtype == WIDE:
        reason = plan.nodes[reader].reason if reader in plan.nodes else "it keeps its type"
        return Cause(operator_of(reader), reason)
    if cast.value.producer and producer and producer.role is Role.WIDE:
        return Cause(operator_of(cast.value.producer), f"its result is {WIDE}: {producer.reason}")
    origin = f"computed in {WIDE}" if cast.value.producer else f"a {WIDE} input"
    while plan.nodes[reader].role is Role.FOLLOW:  # on to the call that they lead to
        later = (r for value in reader.results for r in plan.readers[value] if r in plan.narrow)
        if (following := next(later, None)) is None:
            break
        reader = following
    return Cause(operator_of(reader), f"it takes {cast.dtype}, and its operand is {origin}")
