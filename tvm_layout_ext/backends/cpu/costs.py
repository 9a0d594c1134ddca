"""What a product costs on a CPU, in cycles of one core, by the microkernel that it would get."""

import math

from tvm.target import Target

from ...precision.blocks import Blocks
from ...precision.costs import Costs, Workload
from ...precision.formats import (
    BFLOAT16,
    BLOCK_SIZE,
    FLOAT32,
    INT16,
    INT32,
    Format,
    Scales,
    Scheme,
)
from .machine import Machine
from .microkernels import Microkernel, Sizes, choose, integer_kernel
from .ops import winograd
from .ops.blocks import block_kernel

_CALL = 1500  # for one more kernel
_DATA_BYTES_PER_CYCLE = 12  # from beyond the core's cache, or to it
# For each vector of elements:
_STORING, _SCALING, _ROUNDING, _WIDENING, _ELEMENTWISE = 1.5, 1.0, 3.0, 0.6, 1.5
_DEPTHWISE_STEP, _UNPACKING, _SCALING_A_BLOCK = 0.8, 0.6, 1.8


class CpuCosts(Costs):
    def __init__(self, target: Target) -> None:
        self.machine = Machine.of(target)
        self.lanes = self.machine.lanes("float32")

    def _kernel(self, work: Workload, scheme: Scheme) -> Microkernel | None:
        if not scheme.data.is_float:
            run = work.inputs * (work.groups > 1)  # outside groups, channels are added as needed
            return integer_kernel(self.machine, run, largest=127)
        if not self.machine.widens(scheme.weight.dtype):
            return None
        return choose(self.machine, scheme.data, scheme.weight, FLOAT32, work.inputs)

    def _traffic(self, elements: float, stored: Format) -> float:
        size = stored.nbytes(elements)
        return size / _DATA_BYTES_PER_CYCLE * self.machine.outgrows_cache(size)

    def _depthwise(self, work: Workload, scheme: Scheme) -> float | None:
        """It has no microkernel, and its weight is small. Bytes only save reading the data."""
        if scheme.data.is_float != (scheme.weight == FLOAT32):
            return None
        steps = work.multiply_adds / self.lanes * _DEPTHWISE_STEP
        return steps * (1 if scheme.data.is_float else 1.25)

    def _streaming(self, work: Workload, stored: Format) -> float:
        """What the weight takes to arrive."""
        is_far = self.machine.outgrows_cache(FLOAT32.nbytes(work.all_weights))
        return stored.nbytes(work.weights) / winograd.WEIGHT_BYTES_PER_CYCLE * is_far

    def _dense(self, work: Workload, scheme: Scheme) -> float | None:
        if not work.is_constant and scheme.weight != FLOAT32:
            return None
        if scheme.weight.scales is Scales.BLOCK:
            return self._in_blocks(work, scheme)
        times = self._in_vectors(work, scheme), self._in_matrices(work, scheme)
        return min((time for time in times if time is not None), default=None)

    def _in_blocks(self, work: Workload, scheme: Scheme) -> float:
        blocks = Blocks(scheme.weight.bits, BLOCK_SIZE, work.inputs, rounds_data=True)
        kernel = block_kernel(self.machine, blocks)
        steps = work.weights / kernel.lanes / kernel.depth
        scaling = work.weights / kernel.lanes / BLOCK_SIZE * _SCALING_A_BLOCK
        busy = work.rows * (steps * kernel.cycles + scaling) + steps * _UNPACKING
        return max(busy, self._streaming(work, scheme.weight))

    def _in_matrices(self, work: Workload, scheme: Scheme) -> float | None:
        is_float, is_grouped = scheme.data.is_float, work.groups > 1
        run = work.inputs if is_float or is_grouped else math.ceil(work.inputs / 4) * 4
        joined = work.window[-1] if work.window and not is_grouped else 1
        formats = scheme.data, scheme.weight, FLOAT32 if is_float else INT32
        if (kernel := choose(self.machine, *formats, run * joined, of_matrices=True)) is None:
            return None
        rows, taps = max(round(work.rows), 1), math.prod(work.window)
        line = rows if taps == 1 and work.is_dense else round(rows ** (1 / (len(work.window) or 1)))
        sizes = Sizes(rows, work.outputs, taps // joined, run * joined, line)
        busy = kernel.plan(self.machine, sizes)[0] * work.groups
        return max(busy, self._streaming(work, kernel.right))

    def _in_vectors(self, work: Workload, scheme: Scheme) -> float | None:
        if (kernel := self._kernel(work, scheme)) is None:
            return None
        steps = work.rows * math.prod(work.window) * work.groups
        steps *= math.ceil(work.inputs / kernel.depth) * math.ceil(work.outputs / kernel.lanes)
        busy = steps * kernel.cycles
        if kernel.widens:
            busy += work.weights / self.lanes * _WIDENING
        direct = max(busy, self._streaming(work, scheme.weight.unscaled))
        is_square = work.window == (3, 3) and work.is_dense and work.groups == 1
        may_transform = kernel.left in (FLOAT32, BFLOAT16, INT16) and kernel.right.bits > 8
        if not (is_square and may_transform and work.inputs % kernel.lanes == 0):
            return direct
        inner = kernel if kernel.left == INT16 else choose(self.machine, FLOAT32, FLOAT32, FLOAT32)
        assert inner is not None
        pixels, channels = [1, *[max(round(work.rows**0.5), 1)] * 2], (work.inputs, work.outputs)
        speed = inner.depth / inner.cycles / 2
        least = min(
            winograd.cycles(self.machine, inner, n, pixels, *channels, speed) for n in (2, 4)
        )
        return least if least * winograd.LEAST_GAIN < direct else direct

    def product(self, work: Workload, scheme: Scheme) -> float | None:
        is_depthwise = work.groups > 1 and work.outputs == 1
        if (summing := (self._depthwise if is_depthwise else self._dense)(work, scheme)) is None:
            return None
        finishing = _STORING + _SCALING * (scheme.weight.scales is not Scales.NONE)
        results = work.rows * work.outputs * work.groups / self.lanes
        return _CALL + summing + results * finishing + self._traffic(work.data, scheme.data)

    def conversion(self, elements: float, to: Format, is_fused: bool) -> float:
        rounding = elements / self.lanes * _ROUNDING
        apart = _CALL + self._traffic(elements, FLOAT32) + self._traffic(elements, to)
        if to.scales in (
            Scales.ROW,
            Scales.BLOCK,
        ):  # one pass finds each scale, and a second applies it
            return 2 * (rounding + apart)
        saved = self._traffic(elements, FLOAT32) - self._traffic(elements, to)
        return max(rounding - saved, 0) if is_fused else rounding + apart

    def elementwise(self, elements: float) -> float:
        return elements / self.lanes * _ELEMENTWISE
