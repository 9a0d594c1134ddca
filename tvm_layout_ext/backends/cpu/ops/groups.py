"""A convolution whose groups are no wider than a vector, which a product would partly fill."""

import numpy as np
from tvm import relax, te
from tvm.ir import Expr

from ....compat import Constant
from ....errors import Decline
from ....ir.constants import from_numpy, to_numpy
from ....ir.operators import CONVOLUTIONS
from ....ir.tensor import op_name, tensor
from ....kernel.stages import DESCRIPTION, SLIDING
from ....plugin.lowering.convolution import convolve
from ....plugin.lowering.named_axes import Index
from ....precision.formats import FLOAT32
from ....precision.quantized import format_of, require_channels_last
from ..loops.groups import group_kernel
from ..machine import Machine

# A vector of several groups is shuffled for each of their inputs, all written out.
_MOST_SHUFFLES = 8


def lower_narrow_groups(machine: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    (data, given), attrs, axes = call.args, call.attrs, CONVOLUTIONS[op_name(call)]
    if attrs.groups == 1 or op_name(call).endswith("transpose") or not isinstance(given, Constant):
        raise Decline("it has no groups of constant weights")
    if any(tensor(x).is_empty for x in (data, given, call)):
        raise Decline("it is empty")
    require_channels_last(call)
    weight = to_numpy(given).transpose([attrs.kernel_layout.index(a) for a in f"{axes}IO"])
    extents = dict(zip(f"{axes}IO", weight.shape, strict=True))
    inputs, outputs = extents["I"], extents["O"] // attrs.groups
    if inputs == outputs == 1:
        raise Decline("it is depthwise")
    kernel = group_kernel(machine, format_of(data), format_of(call), inputs)
    if kernel is None or kernel.right not in (FLOAT32, format_of(given)):
        raise Decline("it is neither in float32 nor in the types of a dot product")
    lanes, depth = kernel.lanes, kernel.depth
    if lanes % outputs or (outputs < lanes and inputs // depth > min(2 * outputs, _MOST_SHUFFLES)):
        raise Decline("its groups do not fill a vector")
    # Each vector of outputs has its weights in one piece.
    padded = np.pad(weight, [*[(0, 0)] * (weight.ndim - 1), (0, -extents["O"] % lanes)])
    steps = padded.reshape(*weight.shape[:-2], inputs // depth, depth, -1, lanes)
    by_vector = np.moveaxis(steps, [-2, -3], [0, -1])

    def convolution(data: te.Tensor, packed: te.Tensor) -> te.Tensor:
        def read(tap: Index) -> Expr:
            step = [*(tap[axis] for axis in axes), tap["I"] // depth]
            return packed(tap["O"] // lanes, *step, tap["O"] % lanes, tap["I"] % depth)

        return convolve(call, data, extents, read, {DESCRIPTION: SLIDING})

    return bb.call_te(convolution, data, from_numpy(by_vector.astype(kernel.right.dtype)))
