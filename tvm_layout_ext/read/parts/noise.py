"""Random numbers that need nothing at run time but the C library."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op

from ...ir.extents import product
from ...ir.tensor import Extent
from ...kernel import emit as loops
from ...simplify.builder import Builder
from . import moving
from .values import arange, cast, constant, emit

RANDOM_KEY = "random_key"  # the name of the kernel that draws


def _key(graph: Builder, seed: float | None) -> relax.Expr:
    """New at each call, unless there is a seed."""
    if seed is not None:
        return constant(struct.unpack("Q", struct.pack("d", seed))[0] | 1, "uint64")

    def draw(_: Any, outputs: list[Any]) -> tirx.Stmt:
        return loops.store(outputs[0], [0], tirx.call_extern("int32", "rand").astype("uint64"))

    def kernel() -> te.Tensor:
        return loops.extern("key", [], [([1], "uint64")], draw)

    return emit(graph, graph.module.call_te(kernel, primfunc_name_hint=RANDOM_KEY))


def _scrambled(graph: Builder, bits: relax.Expr) -> relax.Expr:
    """The finalizer of SplitMix64."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        mixed = op.bitwise_xor(bits, op.right_shift(bits, constant(shift, "uint64")))
        bits = emit(graph, mixed * constant([factor], "uint64"))
    return bits


def _uniforms(graph: Builder, shape: Sequence[Extent], seed: float | None) -> list[relax.Expr]:
    """Two independent tensors in [0, 1)."""
    key = _scrambled(graph, moving.reshape(graph, _key(graph, seed), [1]))
    counts = arange(graph, product(shape), "uint64") * constant([0x9E3779B97F4A7C15], "uint64")
    bits, mask = _scrambled(graph, emit(graph, counts + key)), constant(2**24 - 1, "uint64")
    fields = [op.bitwise_and(op.right_shift(bits, constant(n, "uint64")), mask) for n in (8, 40)]
    values = [
        cast(graph, op.astype(f, "int32"), "float32") * constant(2**-24, "float32") for f in fields
    ]
    return [moving.reshape(graph, emit(graph, value), shape) for value in values]


def uniform(graph: Builder, shape: Sequence[Extent], seed: float | None = None) -> relax.Expr:
    return _uniforms(graph, shape, seed)[0]


def normal(graph: Builder, shape: Sequence[Extent], seed: float | None = None) -> relax.Expr:
    """By Box and Muller's method."""
    radius, angle = _uniforms(graph, shape, seed)
    length = op.sqrt(op.log(constant(1, "float32") - radius) * constant(-2, "float32"))
    return emit(graph, length * op.cos(angle * constant(2 * math.pi, "float32")))
