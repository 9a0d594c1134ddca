"""Many float32 weights were trained or published in 16 bits, and lose nothing in them."""

import numpy as np

from ....precision.formats import NARROW_TYPES
from ..machine import Machine

_FIRST_LOOK = 256  # values, which rule out nearly all others


def narrowest(machine: Machine, values: np.ndarray) -> np.ndarray:
    """The same numbers, in 16 bits if those hold them exactly."""

    def holds(dtype: str, some: np.ndarray) -> bool:
        with np.errstate(over="ignore"):
            return bool((some.astype(dtype).astype("float32") == some).all())

    for dtype in sorted(filter(machine.widens, NARROW_TYPES)):
        if holds(dtype, values.flat[:_FIRST_LOOK]) and holds(dtype, values):
            return values.astype(dtype)
    return values
