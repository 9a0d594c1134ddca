"""What exporters repeat around an attention: heads for each query, and masks for each layer."""

from collections.abc import Hashable

import tvm_ffi
from tvm import relax

from ...ir.constants import is_literal
from ...ir.extents import is_spelt_alike
from ...ir.operators import qualified
from ...ir.tensor import op_name, permutation, tensor, tensors
from ..builder import Builder
from ..patterns import Op, matches

_IN_MASKS = qualified("add broadcast_to expand_dims logical_and logical_not reshape where")
_DEEPEST = 5
_TILED = Op(
    "reshape", Op("broadcast_to", Op("expand_dims reshape", "x", named="single"), named="tiled")
)


def first_alike(graph: Builder, mask: relax.Expr) -> relax.Expr:
    """The first mask that is computed in the same way from the same tensors."""

    def spelling(x: relax.Expr, depth: int) -> Hashable:
        if depth and op_name(call := graph.source(x)) in _IN_MASKS:
            form = tvm_ffi.StructuralKey([call.op, call.attrs, call.ty])
            return form, *(spelling(arg, depth - 1) for arg in call.args)
        is_number = is_literal(x) and all(each.elements == 1 for each in tensors([x]))
        return tvm_ffi.StructuralKey(x) if is_number or isinstance(x, relax.ShapeExpr) else x

    mask = graph.emit(mask)
    return graph.once((first_alike, spelling(mask, _DEEPEST)), lambda: mask)


def _repeated(graph: Builder, x: relax.Expr, order: list[int]) -> relax.Expr | None:
    while op_name(call := graph.source(x)) == "relax.permute_dims":
        x, order = call.args[0], [permutation(call)[axis] for axis in order]
    if order != sorted(order):
        return None
    if op_name(call) == "relax.repeat" and call.attrs.axis in (1, -3):
        return call.args[0]
    for found in matches(_TILED, x, graph, {}):
        parts = [tensor(found[name]) for name in ("x", "single", "tiled")]
        if [part.rank for part in parts] == [4, 5, 5] and all(part.has_shape for part in parts):
            (batch, _, *rest), (_, heads, count, _, _) = tensor(x).shape, parts[2].shape
            wanted = [batch, heads, *rest, batch, heads, 1, *rest, batch, heads, count, *rest]
            if all(map(is_spelt_alike, (n for part in parts for n in part.shape), wanted)):
                return found["x"]
    return None


def without_repeats(
    graph: Builder, transposed_keys: relax.Expr, values: relax.Expr
) -> tuple[relax.Expr, relax.Expr] | None:
    """Both as `[batch, head, position, feature]`, if each head was repeated for some queries."""
    if values.ty.ndim != 4:
        return None
    k, v = _repeated(graph, transposed_keys, [0, 1, 3, 2]), _repeated(graph, values, [0, 1, 2, 3])
    if k is None or v is None or not isinstance(heads := tensor(k).shape[1], int):
        return None
    return (k, v) if is_spelt_alike(heads, tensor(v).shape[1]) else None
