"""Reads a graph of ATen operators that torch.compile has traced, and whose guards it checks."""

import operator
from collections.abc import Mapping

import torch
import tvm
from torch import fx

from ...errors import UserError
from ...ir.assertions import settle_assertions
from ...ir.loops import without_unused_steps
from .arguments import Argument
from .indexing import random
from .sizes import Sizes
from .walk import Walk, calls, converter_of, parameter, to_numpy, unsupported


class TracedGraph:
    """The inputs at the positions in `weights` are constants. `params` has those to pass."""

    def __init__(self, module: fx.GraphModule, weights: Mapping[int, torch.Tensor]) -> None:
        if listed := unsupported(module):
            raise UserError(f"it has operators that are not supported: {listed}")
        if any(converter_of(node) is random for node in calls(module)):
            raise UserError("it draws random numbers, which must come from PyTorch's generator")
        self._module, self._nodes = module, module.graph.find_nodes(op="placeholder")
        examples = {i: n.meta.get("val") for i, n in enumerate(self._nodes) if i not in weights}
        sizes = Sizes({f"input_{i}": getattr(x, "shape", ()) for i, x in examples.items()})
        self._known: dict[int, Argument] = dict(weights)
        self.params = {}
        for index, example in examples.items():
            name, is_size = f"input_{index}", isinstance(example, int | torch.SymInt)
            # A dynamic dimension is passed as a number too, which its tensor makes needless.
            if is_size and (extent := sizes.extent_of(example)) is not None:
                self._known[index] = extent
            elif isinstance(example, torch.Tensor) or self._nodes[index].users:
                self.params[index] = parameter(name, example, sizes.shapes[name])

    def description(self) -> object:
        """All that `read` depends on, but the values of the weights."""
        held = [
            operator.attrgetter(node.target)(inner)
            for inner in self._module.modules()
            for node in inner.graph.find_nodes(op="get_attr")
        ]
        text = self._module.print_readable(print_output=False, include_stride=True)
        return text, [to_numpy(x) for x in held if isinstance(x, torch.Tensor)]

    def read(self) -> tvm.IRModule:
        walk = Walk()

        def given(index: int, node: fx.Node) -> Argument:
            if (param := self.params.get(index)) is None:
                return self._known.get(index)
            return param if isinstance(node.meta["val"], torch.Tensor) else walk.number(param)

        def outputs() -> list[tvm.relax.Expr]:
            return walk.run(self._module, *[given(*each) for each in enumerate(self._nodes)])

        mod = walk.module(list(self.params.values()), outputs, {})
        return settle_assertions(without_unused_steps(mod))
