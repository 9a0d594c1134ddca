"""The body of a Loop or a Scan, as its converter gets it."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir


@dataclass(frozen=True)
class Subgraph:
    graph: ir.Graph
    model: ir.Model
    # Reads it once, from its inputs. `steps_left` says how often that will be done again.
    # Its first outputs must have the ranks of the tensors in `like`.
    read: Callable[..., list[Any]]

    @property
    def operators(self) -> list[str]:
        """Of all its nodes, also those of inner graphs."""
        return [node.op_type for node in ir.traversal.RecursiveGraphIterator(self.graph)]


def _graphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def appends(node: ir.Node) -> bool:
    """Whether it inserts into a sequence, or a node of its graphs does."""
    inner = (each for graph in _graphs(node) for each in graph or ())
    return node.op_type == "SequenceInsert" or any(map(appends, inner))


def _successors(node: ir.Node) -> Iterator[tuple[ir.Value | None, ...]]:
    """The values that are one sequence, before and after the node."""
    graphs = _graphs(node)
    if node.op_type in ("SequenceInsert", "Identity"):
        yield node.inputs[0], node.outputs[0]
    elif node.op_type == "If":
        yield from zip(node.outputs, *(graph.outputs for graph in graphs), strict=False)
    elif node.op_type == "Loop":
        for body in graphs:
            sides = node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs
            yield from zip(*sides, strict=False)


def joining_axis(model: ir.Model, sequence: ir.Value) -> int | None:
    """The axis along which the model joins this sequence, if it does nothing else with it."""
    links = collections.defaultdict[ir.Value | None, list[ir.Value | None]](list)
    for graph in model.graph, *model.functions.values():
        for node in ir.traversal.RecursiveGraphIterator(graph):
            for values in _successors(node):
                for value in values:
                    links[value] += values
    found, pending, axes = set[ir.Value](), list[ir.Value | None]([sequence]), set[int | None]()
    while pending:
        if (value := pending.pop()) is not None and value not in found:
            found.add(value)
            pending += links[value]
    for node, _ in (use for value in found for use in value.uses()):
        if node.op_type == "ConcatFromSequence" and not node.attributes.get_int("new_axis", 0):
            axes.add(node.attributes.get_int("axis"))
        elif node.op_type not in ("SequenceInsert", "Identity", "Loop"):
            return None
    return axes.pop() if len(axes) == 1 else None
