"""The latency of a compiled model, and each kernel's share of it."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax

from ..backends.cpu.schedules import TERMS
from ..runtime.runner import Inputs, Runner

_LEAST_SECONDS, _LEAST_RUNS = 1.0, 5


def latencies(call: Callable[[], object]) -> list[float]:
    """In seconds, after a first call that warms the caches."""
    call()
    times: list[float] = []
    while sum(times) < _LEAST_SECONDS or len(times) < _LEAST_RUNS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


@dataclass
class Kernel:
    name: str
    shapes: str
    multiply_adds: float  # of one call, as the operator defines them
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def _describe(func: tvm.tirx.PrimFunc, args: Sequence[Any]) -> tuple[str, float]:
    shapes = [tuple(arg.shape) for arg in args if isinstance(arg, tvm.runtime.Tensor)]
    inputs = [shape for shape in shapes[:-1] if math.prod(shape) > 1][:1]
    text = " -> ".join("x".join(map(str, shape)) for shape in [*inputs, *shapes[-1:]])
    return text, math.prod(shapes[-1]) * float((func.attrs or {}).get(TERMS, 0)) if shapes else 0


def profile(lowered: tvm.IRModule, runner: Runner, inputs: Inputs) -> str:
    """A table of the kernels, the costliest first. `lowered` is the module that was built."""
    kernels: dict[tuple[str, str], Kernel] = {}
    functions = {name.name_hint: func for name, func in lowered.functions_items()}
    started = 0.0

    def note(_: Any, name: str, is_before: bool, __: Any, *args: Any) -> int:
        nonlocal started
        now = time.perf_counter()
        if not is_before and name in functions:
            shapes, work = _describe(functions[name], args)
            kernels.setdefault((name, shapes), Kernel(name, shapes, work)).times.append(
                now - started
            )
        started = time.perf_counter()
        return int(relax.VMInstrumentReturnKind.NO_OP)

    runner.machine.set_instrument(note)
    runs = len(latencies(lambda: runner(inputs))) + 1
    spent = {key: kernel.seconds * len(kernel.times) / runs for key, kernel in kernels.items()}
    lines = [f"{'share':>6} {'ms':>8} {'calls':>5} {'GFLOP/s':>8}  {'shapes':<34} kernel"]
    for key in sorted(spent, key=spent.__getitem__, reverse=True):
        kernel = kernels[key]
        speed = (
            f"{2e-9 * kernel.multiply_adds / kernel.seconds:.1f}" if kernel.multiply_adds else "-"
        )
        lines.append(
            f"{spent[key] / sum(spent.values()):>6.1%} {spent[key] * 1e3:>8.3f} "
            f"{len(kernel.times) // runs:>5} "
            f"{speed:>8}  {kernel.shapes:<34} {kernel.name.removeprefix('fused_')[:60]}"
        )
    return "\n".join(lines)
