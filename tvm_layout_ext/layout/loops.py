"""The plan of a loop's step, in which the state may cross the edge in any layout."""

from collections.abc import Collection
from typing import NamedTuple

from tvm import relax

from ..ir.graph import Ref, Step, Value, refs
from ..ir.loops import Loop, starting_with
from ..ir.tensor import tensor
from .engine import Site
from .plan import LayoutPlan, Port
from .requests import Requests
from .value import Layout


class Edge(NamedTuple):
    """One node stands for it: that reads a step's result, and gives the next step's parameter."""

    param: Value
    node: Step


class StepPlan(LayoutPlan):
    """What is fixed counts as a weight: its copies are made once, before the loop."""

    def __init__(
        self, loop: Loop, requests: Requests, fixed_permutes: Collection[relax.Var]
    ) -> None:
        self.params, values = loop.carried, loop.results
        self.results = [relax.Var("next", x.ty) for x in values]
        ends, aliases = list(map(relax.VarBinding, self.results, values)), {}
        for i, old in enumerate(loop.carried):
            if isinstance(old.ty, relax.TensorType) and tensor(old).has_shape:
                self.params[i] = relax.Var(old.name, old.ty)
                aliases[i] = relax.VarBinding(old, self.params[i])
                ends[i] = relax.MatchCast(self.results[i], values[i], values[i].ty)
        others = relax.Tuple([x for i, x in enumerate(self.results) if i not in aliases])
        body = starting_with(list(aliases.values()), loop.ending_with(ends, others))
        super().__init__(body, loop.fixed, requests, fixed_permutes)
        steps = {step.binding.var: step for step in self.graph.steps}
        self.edges: dict[int, Edge] = {}
        for i, alias in aliases.items():
            if (node := steps[self.results[i]]) in self.flexible:
                self.edges[i] = Edge(next(refs(steps[alias.var].tree)).value, node)
                self._tie(self.edges[i])

    def _tie(self, edge: Edge) -> None:
        param, node = edge
        node.node = Site("loop", None, node.node.signature, [node.operands[0].tensor, param.tensor])
        port = Port(Ref(param), node, 1)
        self.ports[param] = [port, *self.ports.get(param, [])[1:]]
        self.flexible[node].append(port)

    def layout_of(self, edge: Edge) -> Layout:
        return self.placements[edge.node].layouts.result
