"""A transposed convolution as an ordinary one, which multiplies none of the inserted zeros.

Outputs whose positions are equal modulo the stride, a phase, use the same taps of the kernel. One
convolution computes all phases as extra channels, and a copy interleaves them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, te

from ..ir.constants import from_numpy
from ..ir.operators import windows
from ..ir.tensor import tensor


def by_phases(
    bb: relax.BlockBuilder, call: relax.Call, weight: np.ndarray, lower: Callable[..., relax.Expr]
) -> relax.Expr | None:
    """For channels last. `weight` has its spatial axes first, then inputs, then outputs."""
    attrs, window = call.attrs, windows(call.attrs)
    if attrs.groups > 1 or any(w.dilation > 1 for w in window.values()):
        return None
    rank, strides, outputs = len(window), list(attrs.strides), weight.shape[-1]
    taps = [-(-size // stride) for size, stride in zip(weight.shape, strides, strict=False)]
    missing = [taps[a] * strides[a] - weight.shape[a] for a in range(rank)]
    weight = np.pad(weight, [(0, count) for count in [*missing, 0, 0]])
    weight = weight.reshape(*np.ravel([taps, strides], "F"), *weight.shape[rank:])
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    weight = np.flip(weight, tuple(tap_axes)).transpose(*tap_axes, -2, *phase_axes, -1)

    # One more step at the end if the output padding reaches past the last tap.
    extra = [attrs.output_padding[a] > missing[a] + w.after for a, w in enumerate(window.values())]
    convolve = getattr(relax.op.nn, f"conv{rank}d")(
        call.args[0],
        from_numpy(weight.reshape(*weight.shape[: rank + 1], -1)),
        padding=[n - 1 for n in taps] + [n - 1 + e for n, e in zip(taps, extra, strict=True)],
        data_layout=attrs.data_layout,
        kernel_layout="".join(window) + "IO",
        out_dtype=tensor(call).dtype,
    )

    def interleave(phases: te.Tensor, shape: Any) -> te.Tensor:
        def element(batch: Any, *index: Any) -> Any:
            phase, steps = 0, []
            for position, w in zip(index, window.values(), strict=False):
                phase = phase * w.stride + (position + w.before) % w.stride
                steps.append((position + w.before) // w.stride)
            return phases(batch, *steps, phase * outputs + index[-1])

        return te.compute(shape, element, name="interleave")

    return bb.call_te(interleave, bb.emit(lower(bb, bb.normalize(convolve))), call.ty.shape)
