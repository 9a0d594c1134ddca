"""The cheapest way to move some of a set of nodes, as a minimum cut."""

import math
from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np

Node = TypeVar("Node", bound=Hashable)

_SOURCE, _SINK = 0, 1
# SciPy's capacities are 32-bit, and it adds those of opposite edges.
_UNBREAKABLE = 2**30 - 1


class Choice(Generic[Node]):
    """Each node stays or moves. Among the choices of least size, the fewest costs are paid."""

    def __init__(self) -> None:
        self._vertices: dict[Node, int] = {}
        self._count = 2
        self._edges: list[tuple[int, int, int]] = []  # a size of 0 is unbreakable

    def pay_if_any_stays(self, size: int, nodes: Iterable[Node]) -> None:
        hub = self._new_vertex()
        self._edges += [(_SOURCE, hub, size), *((hub, self._vertex(n), size) for n in nodes)]

    def pay_if_any_moves(self, size: int, nodes: Iterable[Node]) -> None:
        hub = self._new_vertex()
        self._edges += [(hub, _SINK, size), *((self._vertex(n), hub, size) for n in nodes)]

    def require(self, moving: Node, must_move: Node) -> None:
        self._edges.append((self._vertex(moving), self._vertex(must_move), 0))

    def solve(self) -> Collection[Node]:
        """The smallest of the cheapest sets to move."""
        # Loaded here, to keep the package's import quick.
        from scipy.sparse import csgraph, csr_array

        sizes = {size for _, _, size in self._edges if size}
        if not sizes:
            return set()
        steps = max(sizes) // math.gcd(*sizes)
        edges = list(dict.fromkeys(self._edges))
        # To cut all that leaves the source must cost less than to break one requirement.
        paid = [size for tail, _, size in edges if tail == _SOURCE]
        scale = min(
            steps * 1024 / max(sizes), (_UNBREAKABLE - 2 * len(paid) - 4) / max(sum(paid), *sizes)
        )
        tails, heads, weights = zip(*edges, strict=True)
        costs = [round(size * scale) + 1 if size else _UNBREAKABLE for size in weights]
        ends = np.array(tails, "int32"), np.array(heads, "int32")
        graph = csr_array((np.array(costs, "int32"), ends), shape=(self._count, self._count))
        slack = (graph - csgraph.maximum_flow(graph, _SOURCE, _SINK).flow) > 0
        reached = set(csgraph.breadth_first_order(slack, _SOURCE, return_predecessors=False))
        return {node for node, vertex in self._vertices.items() if vertex in reached}

    def _new_vertex(self) -> int:
        self._count += 1
        return self._count - 1

    def _vertex(self, node: Node) -> int:
        if node not in self._vertices:
            self._vertices[node] = self._new_vertex()
        return self._vertices[node]
