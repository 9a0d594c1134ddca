"""The operators that have a lowering of their own on a CPU."""

import contextlib
import functools
from collections.abc import Callable, Collection

from tvm import relax, topi

from ....errors import Decline
from ....ir.operators import CONVOLUTIONS, attribute, qualified
from ....ir.tensor import op_name, tensor
from ....plugin.lowering import indexing
from ..machine import Machine
from .groups import lower_narrow_groups
from .lookup import lower_lookup
from .norms import lower_norm
from .pools import lower_adaptive_pool
from .products import lower_convolution, lower_matmul
from .reshapes import lower_reshape
from .rounding import lower_dequantize, lower_quantize
from .serial import lower_recurrent, lower_scan, lower_scatter
from .wide import lower_join, lower_split


def _lower_scalars(_: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM writes a constant into the kernel, which would make one kernel for each layer's scale."""
    if call.ty.ndim or tensor(call).dtype != "float32":
        raise Decline("it is no product of two scales")
    return bb.call_te(topi.multiply, *call.args)


def _lower_convolution(
    transformable: Collection[relax.Expr],
    machine: Machine,
    bb: relax.BlockBuilder,
    call: relax.Call,
) -> relax.Expr:
    with contextlib.suppress(Decline):
        return lower_narrow_groups(machine, bb, call)
    return lower_convolution(transformable, machine, bb, call)


# Each raises Decline to leave the call to the op registry.
Lowering = Callable[[Machine, relax.BlockBuilder, relax.Call], relax.Expr]
_LOWERINGS: dict[str, Lowering] = {
    "matmul": lower_matmul,
    "nn.layer_norm nn.instance_norm nn.group_norm": lower_norm,
    "multiply": _lower_scalars,
    "quantize": lower_quantize,
    "dequantize": lower_dequantize,
    "cumsum cumprod": lower_scan,
    "layout_ext.recurrent": lower_recurrent,
    "layout_ext.lookup": lower_lookup,
    "concat stack": lower_join,
    "nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d": lower_adaptive_pool,
    "split": lower_split,
    "reshape expand_dims squeeze flatten": lower_reshape,
    # The run-time checks have covered these.
    "scatter_elements scatter_nd": lower_scatter,
    "broadcast_to": lambda _, bb, call: indexing.lower_checked_broadcast(bb, call),
    "take": lambda _, bb, call: indexing.lower_checked_take(bb, call),
}


def lowerings(
    machine: Machine, transformable: Collection[relax.Expr]
) -> dict[str, Callable[..., relax.Expr]]:
    """For LegalizeOps. `transformable` is the data that Winograd's algorithm may take."""
    convolutions = {" ".join(CONVOLUTIONS): functools.partial(_lower_convolution, transformable)}

    def lower(lowering: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        try:
            return lowering(machine, bb, call)
        except Decline:
            stock = attribute(op_name(call), "FLegalize")
            return call if stock is None else stock(bb, call)

    return {
        name: functools.partial(lower, each)
        for names, each in (_LOWERINGS | convolutions).items()
        for name in qualified(names)
    }
