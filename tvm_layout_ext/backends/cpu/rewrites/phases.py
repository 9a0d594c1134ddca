"""A transposed convolution as an ordinary one, whose channels then spread out into pixels.

The outputs at one place between two strides, a phase, all take the same taps. So each phase has a
small window and channels of its own, and every sum has as many terms: a zero point folds as usual.
"""

import math
from collections.abc import Callable

import numpy as np
from tvm import relax
from tvm.relax import Expr, op

from ....ir.constants import from_numpy
from ....ir.extents import int64, reshape
from ....ir.tensor import tensor
from ....precision.quantized import spread_windows
from ....simplify.builder import Builder


def _by_phase(weight: np.ndarray, axis: int, stride: int, dilation: int) -> np.ndarray:
    """An axis of taps becomes the phases' windows, and a new last axis counts the phases."""
    weight = np.moveaxis(weight, axis, -1)
    reach = (weight.shape[-1] - 1) * dilation + 1
    dense = np.zeros([*weight.shape[:-1], math.ceil(reach / stride) * stride], weight.dtype)
    dense[..., :reach:dilation] = weight
    return np.moveaxis(dense.reshape(*weight.shape[:-1], -1, stride)[..., ::-1, :], -2, axis)


def by_phases(
    graph: Builder,
    call: relax.Call,
    weight: np.ndarray,
    sums: Callable[[relax.Call, np.ndarray], Expr],
) -> Expr:
    """`sums` computes an ordinary convolution. Weights have their output channels last."""
    attrs, window, groups = call.attrs, spread_windows(call), call.attrs.groups
    axes, rank, own = "".join(window), len(window), attrs.kernel_layout.replace("O", "")
    weight = weight.transpose(*map(own.index, f"{axes}I"), -1)
    *taps, inputs, outputs = weight.shape
    before, after, starts = [], [], []
    for axis, w in enumerate(window.values()):
        weight = _by_phase(weight, axis, w.stride, w.dilation)
        # Whole strides that the padding would cut off are not computed.
        skipped = min(w.before // w.stride, weight.shape[axis] - 1)
        reach = (taps[axis] - 1) * w.dilation + attrs.output_padding[axis] - w.after
        before.append(weight.shape[axis] - 1 - skipped)
        after.append(max(reach // w.stride, 0))
        starts.append(w.before - skipped * w.stride)
    short, strides = weight.shape[:rank], weight.shape[-rank:]
    # [tap, group, input, output, phase] becomes [tap, input, (group, phase, output)].
    weight = weight.reshape(-1, groups, inputs // groups, outputs, math.prod(strides))
    weight = weight.transpose(0, 2, 1, 4, 3).reshape(*short, inputs // groups, -1)
    ordinary = getattr(op.nn, f"conv{rank}d")(
        call.args[0],
        from_numpy(weight),
        padding=before + after,
        groups=groups,
        data_layout=attrs.data_layout,
        kernel_layout=f"{axes}IO",
        out_dtype="int32",
    )
    cells = graph.emit(sums(ordinary, weight))
    batch, *sides, _ = tensor(cells).shape
    pairs = [index for axis in range(rank) for index in (1 + axis, rank + 2 + axis)]
    pixels = op.permute_dims(
        reshape(cells, [batch, *sides, groups, *strides, outputs]), [0, *pairs, rank + 1, -1]
    )
    whole = reshape(
        pixels, [batch, *map(math.prod, zip(sides, strides, strict=True)), groups * outputs]
    )
    ends = [int64(start + n) for start, n in zip(starts, tensor(call).shape[1:-1], strict=True)]
    return op.strided_slice(whole, list(range(1, rank + 1)), starts, ends, assume_inbound=True)
