"""Draws layout plans as Graphviz DOT."""

import itertools
from collections.abc import Iterator, Sequence

from ..ir.graph import Step, Value
from ..layout.plan import LayoutPlan, Port, size
from ..layout.value import LETTERS, Layout
from .causes import operator_of

_LETTERS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}
_ORIGINAL_COLOUR = "#e8e8e8"
_COLOURS = ["#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#ffff99"]


def layout_name(layout: Layout) -> str:
    return "original" if layout.is_original else layout.name(_LETTERS.get(layout.rank, LETTERS))


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def printable(text: str) -> str:
    return "".join(
        letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text
    )


def name_of(value: Value) -> str:
    named = value.producer.binding.var if value.producer else value.expr
    return printable(getattr(named, "name", "constant"))


def _quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'


class _Drawing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._ids: dict[object, str] = {}
        self._colours = {"original": _ORIGINAL_COLOUR}
        self._unused_colours: Iterator[str] = itertools.cycle(_COLOURS)

    def add(self, plan: LayoutPlan) -> None:
        for value, (producer, *readers) in plan.ports.items():
            sources = {plan.order(producer): self._end(plan, producer)}
            for reader in readers:
                if (order := plan.order(reader)) not in sources:
                    change = " to ".join(layout_name(plan.layout(p)) for p in (producer, reader))
                    label = _quoted(f"copy {byte_size(size(value))}", change)
                    style = 'shape=octagon, fillcolor="#d7301f", fontcolor=white'
                    sources[order] = self._node((value, order), f"label={label}, {style}")
                    self.lines.append(f"{self._end(plan, producer)} -> {sources[order]};")
                self.lines.append(f"{sources[order]} -> {self._end(plan, reader)};")

    def _node(self, key: object, attributes: str) -> str:
        if key not in self._ids:
            self._ids[key] = f"n{len(self._ids)}"
            self.lines.append(f"{self._ids[key]} [{attributes}];")
        return self._ids[key]

    def _end(self, plan: LayoutPlan, port: Port) -> str:
        value, layout = port.ref.value, "original"
        source = port.step or (value.producer if port.reader is None else port.reader)
        if source is None:
            label = _quoted(name_of(value), str(value.tensor))
            return self._node(
                value, f'label={label}, shape=ellipse, fillcolor="{_ORIGINAL_COLOUR}"'
            )
        if source in plan.placements:
            operands, results = plan.placements[source].layouts
            layout = layout_name(results[0] if results[0].rank else (*operands, *results)[0])
        if layout not in self._colours:
            self._colours[layout] = next(self._unused_colours)
        label = _quoted(operator_of(source).removeprefix("relax."), layout)
        # An opaque call is one box, whether it is met as a reader or as a producer.
        key = source.binding.value if isinstance(source, Step) and source.node is None else source
        return self._node(key, f'label={label}, fillcolor="{self._colours[layout]}"')


def draw(plans: Sequence[LayoutPlan]) -> str:
    drawing = _Drawing()
    for plan in plans:
        drawing.add(plan)
    lines = ['node [shape=box, style=filled, fontname="Helvetica", fontsize=11];', *drawing.lines]
    return "digraph layouts {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
