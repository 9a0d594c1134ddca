"""The record of the CPU back end."""

from ...simplify import FOR_OUR_KERNELS
from ..portable import LIFT, PORTABLE
from ..record import Backend, Lowering
from .checks import add_checks
from .costs import CpuCosts
from .rewrites.arranging import arrange
from .rewrites.narrowing import narrow_weights
from .rewrites.quantized import sum_in_integers
from .rewrites.weights import read_weights_in_place
from .rewrites.widening import widen
from .stages import code, fusion, in_place, joins, legalization, memory, operands, scheduling, views

CPU = Backend(
    name="cpu",
    serves=lambda target: target.kind.name == "llvm",
    channels_last=PORTABLE.channels_last,
    costs=CpuCosts,
    narrow=lambda mod, given, _: narrow_weights(mod, given.dtype, given.wide, given.target),
    rewrites_to_build=FOR_OUR_KERNELS,
    rewrites=PORTABLE.rewrites,
    read_weights_in_place=read_weights_in_place,
    stages=[
        LIFT,
        Lowering("integers", "summing in integers", sum_in_integers),
        Lowering("widen", "widening 16-bit arithmetic", widen),
        Lowering("arrange", "arranging operators", lambda mod, _: arrange(mod)),
        Lowering("checks", "adding run-time checks", lambda mod, _: add_checks(mod)),
        Lowering("operands", "lowering attention and packed weights", operands.lower_with_operands),
        Lowering("legalize", "lowering operators", legalization.legalize),
        Lowering("fuse", "fusing", fusion.fuse),
        Lowering("views", "turning reshapes into views", views.reshapes_as_views),
        Lowering("in_place", "writing caches in place", in_place.add_twins),
        Lowering("joins", "joining in place", joins.join_in_place),
        Lowering("schedule", "scheduling", scheduling.schedule),
        Lowering("memory", "planning memory", memory.plan_memory),
        Lowering("program", "writing the program", code.lower_for_virtual_machine),
    ],
    generate=code.generate,
)
