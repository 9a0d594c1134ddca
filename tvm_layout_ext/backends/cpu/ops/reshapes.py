"""A reshape that leaves the free axes whole fuses like any other. One that does not is a view."""

import math
from collections.abc import Sequence

from tvm import relax, te
from tvm.ir import Expr

from ....errors import Decline
from ....ir.extents import Extent, int64, provably_equal, reshape
from ....ir.tensor import op_name, tensor
from ....kernel import emit
from ..machine import Machine

# The annotation of a stage that leaves each element at its place in memory.
RESHAPES = "tvm_layout_ext.reshapes"
# kInjective, of TVM's OpPatternKind: it joins other copies, and never a product's epilogue.
_AS_A_COPY = {"op_pattern": 2}


def _runs(shape: Sequence[Extent]) -> list[slice]:
    """The runs of fixed axes, which may be empty, and between them each free axis."""
    free = [axis for axis, extent in enumerate(shape) if not isinstance(extent, int)]
    cuts = [0, *(cut for axis in free for cut in (axis, axis + 1)), len(shape)]
    return list(map(slice, cuts, cuts[1:]))


def lower_reshape(_: Machine, bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    source, result = tensor(call.args[0]), tensor(call)
    if source.is_static and result.is_static:
        raise Decline("its extents are fixed")
    old, new = source.shape, result.shape
    pairs = list(zip(_runs(old), _runs(new), strict=False))
    is_plain = source.has_shape and result.has_shape and not source.is_empty
    if not (
        is_plain
        and len(_runs(old)) == len(_runs(new))
        and all(provably_equal(math.prod(old[a]), math.prod(new[b])) for a, b in pairs)
    ):
        # Fused, it would divide by a free extent for each element.
        return call if op_name(call) == "relax.reshape" else reshape(call.args[0], new)

    def place(index: Sequence[Expr], shape: Sequence[Extent]) -> Extent:
        return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))

    def moved(x: te.Tensor) -> te.Tensor:
        def element(*index: Expr) -> Expr:
            return x(*(i for a, b in pairs for i in emit.unravel(place(index[b], new[b]), old[a])))

        return te.compute(list(map(int64, new)), element, "reshape", attrs={RESHAPES: 1})

    return bb.call_te(moved, call.args[0], primfunc_name_hint="reshape", primfunc_attrs=_AS_A_COPY)
