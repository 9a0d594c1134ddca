"""SimplifySlices: slices become static, disappear, or turn out to be empty."""

import tvm
from tvm import relax

from ..ir.bindings import Scope, functions, rewrite_calls, updated
from ..ir.tensor import Extent, equals, op_name, provably_equal, tensor, tensors
from ..lowering.slices import LARGEST_EXTENT, static_bounds

_CARRIES_EMPTINESS = {"relax.strided_slice", "relax.nn.pad", "relax.tile", "relax.concat"}


def _takes_all(extent: Extent, begin: Extent, end: Extent, stride: Extent) -> bool:
    if not all(isinstance(bound, int) for bound in (begin, end, stride)):
        return equals(begin, 0) and equals(stride, 1) and provably_equal(end, extent)
    elements = range(extent if isinstance(extent, int) else LARGEST_EXTENT)
    return stride != 0 and elements[begin:end:stride] == elements


def _made_static(call: relax.Call, scope: Scope) -> relax.Expr | None:
    bounds = [scope.constants.array(arg) for arg in call.args[1:]]
    known = [bound.tolist() for bound in bounds if bound is not None]
    data = tensor(call.args[0])
    if len(known) < 3 or 0 in known[2] or data.rank < 0:
        return None
    axes = [a for a in range(data.rank) if not _takes_all(data.shape[a], *(b[a] for b in known))]
    # Clamped, so that TVM's arithmetic on them cannot overflow.
    cuts = [[max(-LARGEST_EXTENT, min(b[a], LARGEST_EXTENT)) for a in axes] for b in known]
    return scope.builder.normalize(relax.op.strided_slice(call.args[0], axes, *cuts))


def _without_empties(call: relax.Call) -> relax.Expr | None:
    result, name = tensor(call), op_name(call)
    if result.is_empty:
        return relax.op.zeros(call.ty.shape, result.dtype)
    if not any(operand.is_empty for operand in tensors(call.args)):
        return None
    if name == "relax.nn.pad" and call.attrs.pad_mode == "constant":
        return relax.op.full(call.ty.shape, relax.const(call.attrs.pad_value, result.dtype))
    if name == "relax.concat" and isinstance(call.args[0], relax.Tuple):
        parts = [part for part in call.args[0].fields if not tensor(part).is_empty]
        return parts[0] if len(parts) == 1 else relax.op.concat(parts, call.attrs.axis)
    return None


def _simplify(call: relax.Call, scope: Scope) -> relax.Expr | None:
    static = _made_static(call, scope) if op_name(call) == "relax.dynamic_strided_slice" else None
    call = call if static is None else static
    if op_name(call) in _CARRIES_EMPTINESS and (emptied := _without_empties(call)) is not None:
        return emptied
    if op_name(call) == "relax.strided_slice" and (bounds := static_bounds(call)) is not None:
        shape = tensor(call.args[0]).shape
        if all(_takes_all(shape[axis], *cut) for axis, cut in bounds.items()):
            return call.args[0]
    return static


def simplify_slices(mod: tvm.IRModule) -> tvm.IRModule:
    return updated(mod, {name: rewrite_calls(mod, f, _simplify) for name, f in functions(mod)})
