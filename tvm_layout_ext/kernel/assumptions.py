"""TVM's simplifier concludes from a parameter's extent `2 * n - 11` that `n >= 11`.

It forgets to divide by the factor, and then drops bounds that small sizes need. Of the same extent
spelt `(n - 6) * 2 + 1` it concludes nothing.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from ..ir.extents import is_spelt_alike, simplify, substitute, symbols
from .stages import buffers_of


def _respelt(extent: Expr) -> Expr | None:
    if not isinstance(extent, tirx.Add | tirx.Sub) or len(own := symbols(extent)) != 1:
        return None
    (n,) = own
    offset = simplify(substitute(extent, {n: 0}))
    factor = simplify(substitute(extent, {n: n + 1}) - extent)
    if not isinstance(factor, int) or not isinstance(offset, int) or factor < 2 or offset > -2:
        return None
    shift = -(offset // factor)
    return (n - shift) * factor + offset % factor


def with_safe_extents(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """For a kernel that is about to be built, since simplifying an extent would undo it."""
    extents = (extent for buffer in buffers_of(func) for extent in buffer.shape)
    changes = [(old, new) for old in extents if (new := _respelt(old)) is not None]

    def safe(x: Expr) -> Expr:
        return next((new for old, new in changes if is_spelt_alike(old, x)), x)

    return tvm_ffi.structural_map(func, [(tirx.Add, safe), (tirx.Sub, safe)]) if changes else func


def make_extents_safe(mod: tvm.IRModule) -> tvm.IRModule:
    """Gives a new module."""
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            mod[name] = with_safe_extents(func)
    return mod
