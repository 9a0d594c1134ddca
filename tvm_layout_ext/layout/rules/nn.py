"""Convolutions, pools, norms and matmul."""

from tvm import relax

from ...ir.operators import misread_by_tvm
from ...ir.tensor import op_name, tensor, tensors
from ..signature import (
    Decline,
    Layouts,
    Signature,
    axes_of,
    innermost,
    position,
    positions,
    rule,
)


def letters(*layouts: str) -> str:
    """A layout attribute's letters, which serve as labels."""
    if not all(layout.isalpha() for layout in layouts):
        raise Decline("it is already written in a blocked layout")
    return layouts[0]


def spatial(layout: str) -> list[str]:
    return [letter for letter in layout if letter in "DHW"]


@rule("nn.conv1d nn.conv2d nn.conv3d nn.conv1d_transpose nn.conv2d_transpose nn.conv3d_transpose")
def convolution(call: relax.Call) -> Signature:
    attrs = call.attrs
    data, kernel, out = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    letters(data, kernel, out)

    def lowers_correctly(layouts: Layouts) -> None:
        if op_name(call).endswith("transpose"):
            return
        weight = layouts.operands[1]
        names = layouts.data.name(data), weight.name(kernel)
        shape = dict(zip(kernel, tensor(call.args[1]).shape, strict=True))
        if reason := misread_by_tvm(attrs, *names, shape):
            raise Decline(reason)

    return Signature(
        [data, [f"kernel {letter}" for letter in kernel]],
        [out],
        spatial(data) + [f"kernel {letter}" for letter in spatial(kernel)],
        spelled={"data_layout": 0, "kernel_layout": 1, "out_layout": -1},
        checks=[lowers_correctly],
    )


@rule("""
    nn.max_pool1d nn.max_pool2d nn.max_pool3d nn.avg_pool1d nn.avg_pool2d nn.avg_pool3d
    nn.adaptive_avg_pool1d nn.adaptive_avg_pool2d nn.adaptive_avg_pool3d
""")
def pool(call: relax.Call) -> Signature:
    data, out = letters(call.attrs.layout, call.attrs.out_layout), call.attrs.out_layout

    def has_one_layout(layouts: Layouts) -> None:
        if layouts.data.name(data) != layouts.result.name(out):
            raise Decline("TVM cannot lower a pool whose result has another layout")

    spelled = {"layout": 0, "out_layout": -1}
    return Signature([data], [out], spatial(data), spelled=spelled, checks=[has_one_layout])


@rule("nn.batch_norm")
def batch_norm(call: relax.Call) -> Signature:
    axes, axis = axes_of(call.args[0]), call.attrs.axis
    return Signature([axes], [axes, None, None], [axes[axis]], attrs={"axis": position(axis)})


@rule("nn.layer_norm nn.rms_norm")
def layer_norm(call: relax.Call) -> Signature:
    axes = axes_of(call)
    normalized = [axes[axis] for axis in call.attrs.axes]

    def new_axes(layouts: Layouts) -> list[int]:
        # The weights' dimensions follow the order of this list.
        return [layouts.data.index(dim) for dim in layouts.operands[1].renamed(normalized)]

    weights = [normalized] * (len(call.args) - 1)
    return Signature([axes, *weights], [axes], attrs={"axes": new_axes})


@rule("nn.group_norm nn.instance_norm")
def channel_norm(call: relax.Call) -> Signature:
    axes = axes_of(call)
    channel, normalized = axes[call.attrs.channel_axis], [axes[a] for a in call.attrs.axes]
    attrs = {"channel_axis": position(channel), "axes": positions(normalized)}
    return Signature([axes], [axes], [channel], attrs=attrs)


@rule("matmul")
def matmul(call: relax.Call) -> Signature:
    left, right = (operand.rank for operand in tensors(call.args))
    result = range(-call.ty.ndim, 0)
    if min(left, right) < 2:
        raise Decline("one operand is a vector")
    if right == 2:  # the rows of a linear layer are one more batch axis
        return Signature([result], [result], [-1], checks=[innermost(left - 1)])
    checks = [innermost(n - 2, n - 1, operand=i) for i, n in enumerate((left, right)) if n > 2]
    operands = [result[-left:], result[-right:]]
    return Signature(operands, [result], [-2, -1], broadcasts=True, checks=checks)
