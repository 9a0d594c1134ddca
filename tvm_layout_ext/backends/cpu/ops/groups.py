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
from ....precision.quantized import require_channels_last
from ..machine import Machine

# A vector of several groups is shuffled for each of their inputs, all written out.
_MOST_SHUFFLES = 8


def lower_narrow_groups(machine: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    (data, given), attrs, axes = call.args, call.attrs, CONVOLUTIONS[op_name(call)]
    if attrs.groups == 1 or op_name(call).endswith("transpose") or not isinstance(given, Constant):
        raise Decline("it has no groups of constant weights")
    if {tensor(data).dtype, tensor(call).dtype} != {"float32"}:
        raise Decline("it is not in float32")
    if any(tensor(x).is_empty for x in (data, given, call)):
        raise Decline("it is empty")
    require_channels_last(call)
    weight = to_numpy(given).transpose([attrs.kernel_layout.index(a) for a in f"{axes}IO"])
    extents, lanes = dict(zip(f"{axes}IO", weight.shape, strict=True)), machine.lanes("float32")
    inputs, outputs = extents["I"], extents["O"] // attrs.groups
    if inputs == outputs == 1:
        raise Decline("it is depthwise")
    if lanes % outputs or (outputs < lanes and inputs > min(2 * outputs, _MOST_SHUFFLES)):
        raise Decline("its groups do not fill a vector")
    # Each vector of outputs has its weights in one piece.
    padded = np.pad(weight, [*[(0, 0)] * (weight.ndim - 1), (0, -extents["O"] % lanes)])
    by_vector = np.moveaxis(padded.reshape(*weight.shape[:-1], -1, lanes), -2, 0)

    def convolution(data: te.Tensor, packed: te.Tensor) -> te.Tensor:
        def read(tap: Index) -> Expr:
            return packed(tap["O"] // lanes, *(tap[a] for a in f"{axes}I"), tap["O"] % lanes)

        return convolve(call, data, extents, read, {DESCRIPTION: SLIDING})

    return bb.call_te(convolution, data, from_numpy(by_vector.astype("float32")))
