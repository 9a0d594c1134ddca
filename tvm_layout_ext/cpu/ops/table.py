"""The operators that have a lowering of their own on a CPU."""

import functools
from collections.abc import Callable

from tvm import relax

from ...errors import Decline
from ...ir.operators import CONVOLUTIONS, attribute, qualified
from ...ir.tensor import op_name
from ...plugin.lowering import indexing
from ..machine import Machine
from .attention import lower_attention
from .norms import lower_norm
from .products import lower_convolution, lower_matmul

# Each raises Decline to leave the call to the op registry.
Lowering = Callable[[Machine, relax.BlockBuilder, relax.Call], relax.Expr]
_LOWERINGS: dict[str, Lowering] = {
    " ".join(CONVOLUTIONS): lower_convolution,
    "matmul": lower_matmul,
    "nn.attention nn.attention_bias": lower_attention,
    "nn.layer_norm nn.instance_norm nn.group_norm": lower_norm,
    # The guards have checked these.
    "broadcast_to": lambda _, bb, call: indexing.lower_checked_broadcast(bb, call),
    "take": lambda _, bb, call: indexing.lower_checked_take(bb, call),
}


def lowerings(machine: Machine) -> dict[str, Callable[..., relax.Expr]]:
    """For LegalizeOps."""

    def lower(lowering: Lowering, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        try:
            return lowering(machine, bb, call)
        except Decline:
            return attribute(op_name(call), "FLegalize")(bb, call)

    return {
        name: functools.partial(lower, each)
        for names, each in _LOWERINGS.items()
        for name in qualified(names)
    }
