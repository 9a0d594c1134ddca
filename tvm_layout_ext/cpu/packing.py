"""Lowerings that pack a constant weight, at compile time, in the order that the tiles read it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, te

from ..compat import Constant
from ..ir.constants import from_numpy, to_numpy
from ..ir.operators import CONVOLUTIONS, attribute
from ..ir.tensor import Extent, op_name, tensor
from ..plugin.lowering.convolution import convolve
from ..plugin.lowering.named_axes import Index
from .machine import Machine
from .transposed import by_phases


def _pack(weight: np.ndarray, groups: int, width: int) -> relax.Expr:
    """[..., outputs] becomes [groups, strips, ..., width]."""
    grouped = weight.reshape(*weight.shape[:-1], groups, -1)
    if missing := -grouped.shape[-1] % width:
        grouped = np.pad(grouped, [(0, 0)] * weight.ndim + [(0, missing)])
    strips = grouped.reshape(*grouped.shape[:-1], -1, width)
    return from_numpy(np.moveaxis(strips, (-3, -2), (0, 1)))


def _read(packed: te.Tensor, columns: int, index: list[Any], output: Any) -> Any:
    groups, width = int(packed.shape[0]), int(packed.shape[-1])
    group, column = (output // columns, output % columns) if groups > 1 else (0, output)
    return packed(group, column // width, *index, column % width)


def _strip_width(machine: Machine, call: relax.Call, columns: int) -> int:
    *extents, _ = tensor(call).shape
    rows: Extent = math.prod(extents[len(extents) > 1 and not isinstance(extents[0], int) :])
    return machine.tile(rows, columns, tensor(call).dtype).columns


def _matmul(machine: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    if tensor(call.args[1]).rank != 2:
        return None
    (depth, columns), dtype = tensor(call.args[1]).shape, tensor(call).dtype
    packed = _pack(to_numpy(call.args[1]), 1, _strip_width(machine, call, columns))

    def matmul(data: te.Tensor, weight: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, depth), "k")

        def element(*index: Any) -> Any:
            left, right = data(*index[:-1], k), _read(weight, columns, [k], index[-1])
            return te.sum(left.astype(dtype) * right.astype(dtype), axis=k)

        return te.compute([*data.shape[:-1], columns], element, name="matmul")

    return bb.call_te(matmul, call.args[0], packed)


def _convolution(machine: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    attrs, axes = call.attrs, CONVOLUTIONS[op_name(call)]
    if not (attrs.data_layout == attrs.out_layout == f"N{axes}C" and attrs.kernel_layout.isalpha()):
        return None
    weight = to_numpy(call.args[1]).transpose([attrs.kernel_layout.index(a) for a in f"{axes}IO"])
    if op_name(call).endswith("transpose"):
        return by_phases(
            bb, call, weight, lowerings(machine)[op_name(call).removesuffix("_transpose")]
        )
    extents = dict(zip(f"{axes}IO", weight.shape, strict=True))
    columns = extents["O"] // attrs.groups
    if columns == 1:
        return None
    packed = _pack(weight, attrs.groups, _strip_width(machine, call, columns))

    def convolution(data: te.Tensor, weight: te.Tensor) -> te.Tensor:
        def read(tap: Index) -> Any:
            return _read(weight, columns, [tap[a] for a in f"{axes}I"], tap["O"])

        return convolve(call, data, extents, read)

    return bb.call_te(convolution, call.args[0], packed)


def lowerings(machine: Machine) -> dict[str, Callable[..., relax.Expr]]:
    """For LegalizeOps."""

    def lower(packing: Callable[..., Any], bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        weight = call.args[1]
        is_packable = isinstance(weight, Constant) and not tensor(weight).is_empty
        lowered = packing(machine, bb, call) if is_packable else None
        return attribute(op_name(call), "FLegalize")(bb, call) if lowered is None else lowered

    packings = {"relax.matmul": _matmul} | dict.fromkeys(CONVOLUTIONS, _convolution)
    return {name: functools.partial(lower, packing) for name, packing in packings.items()}
