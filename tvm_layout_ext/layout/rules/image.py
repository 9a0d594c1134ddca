"""Operators that resample images."""

import re

from tvm import relax

from ...ir.tensor import op_name
from ..signature import Decline, Layouts, Signature, rule
from .nn import letters, spatial

# The layouts that have both a type and a lowering.
_SUPPORTED = {
    "relax.image.resize2d": r"NHWC|NCHW(\d+c)?",
    "relax.image.resize3d": r"NDHWC|NCDHW(\d+c)?",
    "relax.image.grid_sample": r"[NCHW]{4}|NCHW\d+c|NCDHW",
    "relax.vision.roi_align": r"NHWC|NCHW",
}


@rule("image.resize2d image.resize3d image.grid_sample vision.roi_align")
def resample(call: relax.Call) -> Signature:
    data = letters(call.attrs.layout)

    def is_supported(layouts: Layouts) -> None:
        name = layouts.data.name(data)
        if not re.fullmatch(_SUPPORTED[op_name(call)], name):
            raise Decline(f"TVM cannot lower it in {name}")

    return Signature([data], [data], spatial(data), spelled={"layout": 0}, checks=[is_supported])
