"""The table of microkernels. Each file here lists its own, the fastest first."""

import importlib
import math
import pkgutil

from ....precision.formats import INT8, INT16, INT32, UINT8, Format
from ..machine import Machine
from .amx import MatrixKernel
from .record import MOST_STEPS_IN_A_TURN, Microkernel, Sizes, Tile, pair_sums

__all__ = [
    "MICROKERNELS",
    "MOST_STEPS_IN_A_TURN",
    "MatrixKernel",
    "Microkernel",
    "Sizes",
    "Tile",
    "choose",
    "fastest",
    "integer_kernel",
    "pair_sums",
]

MICROKERNELS: dict[str, Microkernel] = {
    kernel.name: kernel
    for module in pkgutil.iter_modules(__path__)
    for kernel in getattr(importlib.import_module(f".{module.name}", __name__), "MICROKERNELS", [])
}
# Data and weight, the fastest first. 16 bits hold any value less its zero point.
_OPERANDS = [(UINT8, INT8), (INT8, INT8), (INT16, INT16)]


def choose(
    machine: Machine,
    left: Format,
    right: Format,
    total: Format,
    run: int = 1,
    largest: float = math.inf,
    of_matrices: bool = False,
) -> Microkernel | None:
    """The one that does the most in a step. `run` counts the terms that lie side by side.

    `largest` bounds the weight's magnitude, or at least half its `pair_sums`.
    """
    fitting = [
        kernel
        for kernel in MICROKERNELS.values()
        if (kernel.left, kernel.right, kernel.total) == (left.unscaled, right.unscaled, total)
        and kernel.features <= machine.features
        and isinstance(kernel, MatrixKernel) == of_matrices
        and largest <= kernel.largest
        and run % kernel.depth == 0
    ]
    return max(fitting, key=lambda kernel: kernel.lanes * kernel.depth, default=None)


def fastest(
    machine: Machine, usual: Microkernel, left: Format, right: Format, sizes: Sizes
) -> Microkernel:
    """One of matrices for these formats, unless there are too few rows or terms for it to pay."""
    matrices = choose(machine, left, right, usual.total, sizes.run, of_matrices=True)
    kernels = [usual, matrices] if matrices else []
    return min(kernels, key=lambda kernel: kernel.plan(machine, sizes)[0], default=usual)


def integer_kernel(machine: Machine, run: int, largest: int) -> Microkernel | None:
    """The dot product for bytes, if the CPU has one. See `choose`."""
    kernels = (choose(machine, *pair, INT32, run, largest) for pair in _OPERANDS)
    return next(filter(None, kernels), None)
