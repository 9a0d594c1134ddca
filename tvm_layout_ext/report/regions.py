"""Compares a quantized module region by region. A region ends where a tensor is rounded to bytes.

Two right programs differ there by a step now and then, and later layers would spread that. So
each region gets the reference's own bytes as its input.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from ..ir.bindings import all_bindings, functions
from ..ir.loops import loops_in
from ..ir.operators import PRODUCTS
from ..ir.tensor import op_name
from ..precision.quantized import QUANTIZE, format_of
from ..precision.taps import Through, tap_variables
from ..precision.wide import sources_in
from .dot import printable

# Of a region's elements. Where more are a step off, that is a bias, and no flipped rounding.
_MOST_FLIPPED = 1 / 3
Bytes = Mapping[str, np.ndarray]


def region_ends(mod: tvm.IRModule) -> tuple[dict[str, relax.Var], bool]:
    """The results of quantizes, by their layers' names, and whether those are all the roundings."""
    bindings = (binding for _, func in functions(mod) for binding in all_bindings(func))
    ends = [binding.var for binding in bindings if op_name(binding.value) == QUANTIZE]
    counts = collections.Counter(var.name for var in ends)
    # One in a loop has other bytes in each step.
    counts.update(b.var.name for loop in loops_in(mod).values() for b in all_bindings(loop.step))
    named = {var.name: var for var in ends if counts[var.name] == 1 and format_of(var).is_byte}
    return named, len(named) == len(ends)


@dataclass(frozen=True)
class Mismatch:
    end: str
    layers: Sequence[str]  # the convolutions and matmuls in the region
    steps: int
    share: float

    def __str__(self) -> str:
        inside = f", with {', '.join(map(repr, self.layers))}" * bool(self.layers)
        return printable(
            f"the region that ends in {self.end!r}{inside}: {self.share:.0%} of its values differ, "
            f"by up to {self.steps} steps: MISMATCH"
        )


class Regions:
    """`module` is the model with a tap at the end of each region."""

    def __init__(self, mod: tvm.IRModule, through: Through, tolerance: float = 0) -> None:
        """`tolerance` is the share of the range by which narrow floats may move a value."""
        self._mod, self._tolerance = mod, tolerance
        self.ends, self._are_all = region_ends(mod)
        self.module = tap_variables(
            mod,
            {var: functools.partial(self._tap, name) for name, var in self.ends.items()},
            through,
        )
        self._given: Bytes = {}
        self.seen: dict[str, np.ndarray] = {}

    def run(self, run: Callable[[], list[np.ndarray]], given: Bytes) -> list[np.ndarray]:
        """The outputs, when each region's result gives way to that in `given`."""
        self._given, self.seen = given, {}
        return run()

    def _tap(self, name: str, tensor: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        self.seen[name] = tensor.numpy()
        return tvm.runtime.tensor(self._given[name]) if self._has_twin(name) else tensor

    def _has_twin(self, name: str) -> bool:
        own, other = self.seen[name], self._given.get(name)
        return other is not None and (own.shape, own.dtype) == (other.shape, other.dtype)

    @property
    def compared(self) -> list[str]:
        return list(filter(self._has_twin, self.seen))

    @property
    def were_all_replaced(self) -> bool:
        return self._are_all and len(self.compared) == len(self.seen)

    def mismatches(self) -> list[Mismatch]:
        found = []
        for name in self.compared:
            gaps = np.abs(self.seen[name].astype("int16") - self._given[name])
            steps, flipped = int(gaps.max(initial=0)), np.count_nonzero(gaps)
            is_biased = not self._tolerance and flipped > 2 + _MOST_FLIPPED * gaps.size
            if is_biased or steps > 1 + 255 * self._tolerance:
                found.append(Mismatch(name, self._layers(name), steps, flipped / gaps.size))
        return found

    @functools.cached_property
    def _graph(self) -> tuple[dict[relax.Expr, list[relax.Expr]], set[relax.Var]]:
        bindings = (binding for _, func in functions(self._mod) for binding in all_bindings(func))
        return sources_in(self._mod), {b.var for b in bindings if op_name(b.value) in PRODUCTS}

    def _layers(self, end: str) -> list[str]:
        """The nearest products before it."""
        (sources, products), ends = self._graph, set(self.ends.values())
        found, seen, pending = [], set(), list(sources[self.ends[end]])
        while pending:
            if (var := pending.pop()) not in seen and var not in ends:
                seen.add(var)
                found += [var.name] * (var in products)
                pending += [] if var in products else sources.get(var, [])
        return sorted(set(found))[:4]
