"""Reductions, scans and sorts."""

from tvm import relax

from ...ir.tensor import op_name, tensors
from ..signature import Decline, Signature, axes_of, position, positions, rule


def _reduced(call: relax.Call, named: list[int] | None) -> tuple[list[int], list[int], list[int]]:
    """The operand's axes, those that are reduced, and the result's."""
    axes = axes_of(call.args[0])
    reduced = axes if named is None else [axes[axis] for axis in named]
    if axes and not reduced:
        raise Decline("TVM types and lowers an empty list of axes differently")
    return axes, reduced, [axis for axis in axes if call.attrs.keepdims or axis not in reduced]


@rule("max mean min prod std sum variance")
def reduction(call: relax.Call) -> Signature:
    axes, reduced, result = _reduced(call, call.attrs.axis)
    return Signature([axes], [result], broadcasts=True, attrs={"axis": positions(reduced)})


@rule("argmax argmin")
def arg_reduction(call: relax.Call) -> Signature:
    axis = call.attrs.axis
    if axis is None:
        raise Decline("without an axis it gives a position in the flattened tensor")
    axes, reduced, result = _reduced(call, [axis])
    return Signature([axes], [result], reduced, attrs={"axis": position(axis)})


@rule("median")
def median(call: relax.Call) -> Signature:
    if call.attrs.axis is None and not call.attrs.keepdims:
        return Signature([axes_of(call.args[0])], [[]])
    axes, reduced, result = _reduced(call, call.attrs.axis)
    if len(reduced) != 1:
        raise Decline("TVM lowers it for one axis only")
    results = [result] * len(tensors([call]))
    return Signature([axes], results, reduced, attrs={"axis": positions(reduced)})


@rule("size")
def size(call: relax.Call) -> Signature:
    return Signature([axes_of(call.args[0])], [[]])


@rule("argsort cumprod cumsum flip repeat sort topk nn.log_softmax nn.softmax")
def along_one_axis(call: relax.Call) -> Signature:
    axes, axis = axes_of(call.args[0]), call.attrs.axis
    if axis is None or not axes:
        raise Decline(f"without an axis, {op_name(call)} works on the flattened tensor")
    results = [axes] * len(tensors([call]))
    return Signature([axes], results, [axes[axis]], attrs={"axis": position(axis)})
