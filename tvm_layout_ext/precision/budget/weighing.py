"""Finds each layer's options: the schemes that are faster, and the error that each adds."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import tvm

from ...errors import Decline
from ...ir.bindings import all_bindings, functions
from ...ir.extents import estimate_elements
from ...ir.operators import PRODUCTS
from ...ir.tensor import op_name, tensor, tensors
from ...runtime.arguments import Inputs
from ..costs import Costs, Workload
from ..formats import FLOAT32, SCHEMES, WIDE, Format, Scales, Scheme
from ..policies import ATTENTION, MOVING
from .calibration import DataRounding, calibrate, round_weight
from .layers import Layer, Operand
from .measure import Errors
from .probe import Probe, Simulation
from .solver import Option
from .statistics import Statistics
from .writer import Narrowing

# The estimates are rough, so a scheme must promise this share of its layer's time.
_LEAST_GAIN = 0.05
# What gets a format: a layer, or a residual that is stored as its layers take it.
Part = Layer | Operand


def schemes_for(layer: Layer, costs: Costs, work: Workload | None = None) -> dict[Scheme, float]:
    """The narrow ones that the target has kernels for, with their times."""
    work = work or layer.workload(1, 1, 1, 1)

    def fits(scheme: Scheme) -> bool:
        if scheme.data.scales is Scales.ROW:  # a window would sum rows of different scales
            is_by_row = math.prod(work.window) == 1 and work.is_dense and not layer.is_padded
            if not (is_by_row and layer.groups == 1 and tensor(layer.operand.var).has_shape):
                return False
        if scheme.weight.scales is Scales.BLOCK:
            return layer.operator == "relax.matmul" and layer.has_weight
        return scheme != WIDE and (layer.has_weight or scheme.data == scheme.weight)

    times = {scheme: costs.product(work, scheme) for scheme in filter(fits, SCHEMES)}
    return {scheme: time for scheme, time in times.items() if time is not None}


class Survey:
    """The sizes and the values that the layers meet on the calibration samples."""

    def __init__(self, layers: Sequence[Layer], open_to: Sequence[Layer]) -> None:
        self._layers, self.runs = layers, 0
        # One of the layers that share a tensor records it.
        self._recording = {layer.operand: layer for layer in open_to if layer.has_weight}
        self._elements: collections.Counter[tuple[Layer, int]] = collections.Counter()
        self._channels: dict[Layer, int] = {}
        self.statistics: dict[Operand, Statistics] = {}

    def take(self, probe: Probe, sample: Inputs) -> None:
        probe.run(sample, watcher=self._see)
        self.runs += 1

    def _see(self, layer: Layer, slot: int, values: np.ndarray) -> None:
        self._elements[layer, slot] += values.size
        if slot or not values.size:
            return
        self._channels[layer] = max(self._channels.get(layer, 0), values.shape[-1])
        if self._recording.get(layer.operand) is layer:
            if layer.operand not in self.statistics:
                self.statistics[layer.operand] = Statistics(values.shape[-1])
            self.statistics[layer.operand].add(values)

    def workloads(self) -> dict[Layer, Workload]:
        """Of the layers that ran."""

        def weights(layer: Layer) -> float:
            seen = self._elements[layer, 1] / self.runs
            return seen or tensor(layer.call.args[1]).elements

        total = sum(weights(layer) for layer in self._channels if layer.has_weight)
        return {
            layer: layer.workload(self._elements[layer, 0] / self.runs, weights(layer), size, total)
            for layer, size in self._channels.items()
        }


def other_work(mod: tvm.IRModule, costs: Costs, workloads: Mapping[Layer, Workload]) -> float:
    """The time of what is no layer. Dynamic sizes are scaled as those of the layers' data are."""
    guessed = sum(tensor(layer.operand.var).elements for layer in workloads)
    factor = sum(work.data for work in workloads.values()) / max(guessed, 1)
    total = 0.0
    for binding in (binding for _, func in functions(mod) for binding in all_bindings(func)):
        name, results = op_name(binding.value), tensors([binding.var])
        elements = sum(t.elements * (1 if t.is_static else factor) for t in results)
        if name in ATTENTION.operators:  # two products, each as long as the keys
            keys = tensor(binding.value.args[1])
            length = estimate_elements(keys.shape[1:2]) * (1 if keys.is_static else factor)
            width = estimate_elements(keys.shape[-1:])
            work = Workload("relax.matmul", elements / width, 0, 0, 0, width, math.ceil(length))
            total += 2 * (costs.product(work, WIDE) or 0)
        elif name and name not in (*PRODUCTS, *MOVING.operators):
            total += costs.elementwise(elements)
    return total


class Weighing:
    def __init__(self, probe: Probe, survey: Survey, costs: Costs) -> None:
        self._probe, self._statistics, self._costs = probe, survey.statistics, costs
        self.workloads = survey.workloads()
        self._rounding = functools.cache(self._calibrated)
        self.narrowing = functools.cache(self._narrowing)

    def _calibrated(self, operand: Operand, to: Format) -> DataRounding:
        if to.is_float:
            return DataRounding(to)
        layers = [x for x in operand.layers if x.has_weight and np.isfinite(x.weight()).all()]
        return calibrate(to, layers, self._statistics[operand])

    def _narrowing(self, layer: Part, scheme: Scheme) -> Narrowing:
        if isinstance(layer, Operand):
            return Narrowing(self._rounding(layer, scheme.data))
        data = self._rounding(layer.operand, scheme.data)
        if not layer.has_weight:
            return Narrowing(data, scheme.weight)
        with np.errstate(over="ignore"):
            seen = self._statistics[layer.operand]
            return Narrowing(data, round_weight(scheme.weight, layer, data, seen))

    def simulation(self, layer: Part, scheme: Scheme) -> Simulation:
        data, weight = self.narrowing(layer, scheme)
        if isinstance(weight, Format):
            return Simulation(data, weight)
        assert isinstance(layer, Layer)
        return Simulation.of(layer, data, weight)

    def wide(self, layer: Layer) -> Option:
        time = self._costs.product(work, WIDE) if (work := self.workloads.get(layer)) else 0
        return Option(WIDE, time or 0, np.zeros(1), {})

    def _needs(self, layer: Layer, scheme: Scheme) -> dict[Hashable, float]:
        work, operand, needs = self.workloads[layer], layer.operand, dict[Hashable, float]()
        if scheme.data != FLOAT32:
            is_fused = operand.readers == len(operand.layers)
            needs[operand, scheme.data] = self._costs.conversion(work.data, scheme.data, is_fused)
        if not layer.has_weight:
            needs[layer] = self._costs.conversion(work.weights, scheme.weight, True)
        return needs

    def faster(self, layer: Layer) -> list[Option]:
        """With no error yet. Raises Decline if there is none."""
        if layer not in self.workloads:
            raise Decline("no calibration sample runs it")
        seen = self._statistics.get(layer.operand)
        if layer.has_weight and not (seen and seen.is_finite and np.isfinite(layer.weight()).all()):
            raise Decline("its data or its weight is not finite")
        options, limit = [], self.wide(layer).time * (1 - _LEAST_GAIN)
        for scheme, time in schemes_for(layer, self._costs, self.workloads[layer]).items():
            needs = self._needs(layer, scheme)
            if time + sum(needs.values()) / len(layer.operand.layers) < limit:
                options.append(Option(scheme, time, np.zeros(1), needs))
        if not options:
            raise Decline("no narrower format is faster on this target")
        return options

    def stored_narrow(
        self, operand: Operand, options: Mapping[Layer, list[Option]]
    ) -> list[Option]:
        """Its producer then stores only bytes, if all its layers take them with static scales."""
        static = [
            option
            for layer in operand.layers
            for option in options.get(layer, ())
            if option.scheme.data.scales is Scales.TENSOR
        ]
        if not operand.is_residual or len(static) != len(operand.layers):
            return []
        elements, scheme = self.workloads[operand.layers[0]].data, static[0].scheme
        apart, fused = (self._costs.conversion(elements, scheme.data, f) for f in (False, True))
        return [Option(scheme, fused - apart, np.zeros(1), {}, static)]

    def weigher(self, samples: Sequence[Inputs]) -> Callable[[Part, Option], Option]:
        """Gives an option the error that it alone makes on these samples."""
        references = list(map(self._probe.run, samples))

        def weigh(layer: Part, option: Option) -> Option:
            alone = {layer: self.simulation(layer, option.scheme)}
            results = (self._probe.run(sample, alone) for sample in samples)
            errors = Errors(zip(references, results, strict=True))
            return replace(option, squares=errors.squares)

        return weigh
