"""The back end of a target that has none of its own: AutoCast, and TVM's default pipeline."""

from collections.abc import Callable

import tvm
from tvm import relax
from tvm.target import Target

from ..ir.calls import without_offloading
from ..ir.memory import pin_memory
from ..ir.names import with_identifiers
from ..kernel.appending import append_in_place
from ..layout.requests import read_requests
from ..plugin.ops import require_kernels
from ..precision.autocast import auto_cast
from ..precision.costs import Costs
from ..precision.nodes import Settings
from ..precision.plan import CastPlan
from ..simplify import FOR_PLAIN_TVM, tidy
from .record import Backend, Lowering


def cast_activations(
    mod: tvm.IRModule, settings: Settings, on_plan: Callable[[CastPlan], None] | None
) -> tvm.IRModule:
    return tidy(auto_cast(mod, settings, on_plan=on_plan))


def generate(mod: tvm.IRModule, target: Target) -> tvm.runtime.Executable:
    return tvm.compile(mod, target, relax_pipeline=None)


def _lower(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    require_kernels(mod, target)
    with target:
        return relax.get_pipeline("default")(with_identifiers(mod))


def _lift(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    """An offloaded function that `RunCodegen` has not taken is compiled like any other."""
    return relax.transform.LambdaLift()(append_in_place(without_offloading(mod)))


PIN_MEMORY = Lowering("pin_memory", "pinning memory", lambda mod, _: pin_memory(mod))
LIFT = Lowering("lift", "lifting functions", _lift)

PORTABLE = Backend(
    name="portable",
    serves=lambda _: True,
    channels_last=read_requests("channels_last"),
    costs=lambda _: Costs(),
    narrow=cast_activations,
    stages=[PIN_MEMORY, LIFT, Lowering("lower", "lowering", _lower)],
    generate=generate,
    rewrites_to_build=FOR_PLAIN_TVM,
    rewrites=FOR_PLAIN_TVM,
)
