"""Facts about Relax operators that several passes need."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tvm
from tvm import relax

from ..compat import dict_attrs
from ..errors import nearest
from .assertions import ASSERT
from .extents import Extent, equals, plain
from .tensor import op_name

SPATIAL = {1: "W", 2: "HW", 3: "DHW"}
CONVOLUTIONS = {
    f"relax.nn.conv{rank}d{suffix}": axes
    for rank, axes in SPATIAL.items()
    for suffix in ("", "_transpose")
}
PRODUCTS = [*CONVOLUTIONS, "relax.matmul"]
POOLS = {
    f"relax.nn.{kind}_pool{rank}d": axes
    for rank, axes in SPATIAL.items()
    for kind in ("max", "avg")
}
UNARY = """
    abs acos acosh asin asinh astype atan atanh bitwise_not ceil clip cos cosh erf exp floor
    isfinite isinf isnan log logical_not negative round rsqrt sigmoid sign sin sinh sqrt square
    tan tanh trunc nn.gelu nn.gelu_tanh nn.leakyrelu nn.relu nn.selu nn.silu nn.softplus
"""
BROADCASTING = """
    add atan2 bitwise_and bitwise_or bitwise_xor divide equal floor_divide floor_mod greater
    greater_equal left_shift less less_equal log_add_exp logical_and logical_or logical_xor
    maximum minimum mod multiply not_equal power right_shift subtract where
"""
# Pure, so that it may stand in a dataflow block, and yet no constant.
RANDOM_KEY = "relax.layout_ext.random_key"
DEQUANTIZE_BLOCKS = "relax.layout_ext.dequantize_blocks"
_IN_PLACE = {"relax.call_tir_inplace", "relax.call_inplace_packed"}
_READ_ONLY = {"relax.print", "relax.assert_op", ASSERT}


def qualified(names: str) -> list[str]:
    """The full names of the Relax operators in a space-separated list."""
    return [f"relax.{name.removeprefix('relax.')}" for name in names.split()]


def attribute(name: str, key: str) -> Any:
    """What TVM's op registry holds for an operator, or None."""
    op = tvm.ir.Op.get(name)
    return op.get_attr(key) if op.has_attr(key) else None


def check_op_name(name: str) -> None:
    known = [str(op) for op in tvm.ir.Op.list_op_names()]
    if name not in known:
        by_last_part = {op.rpartition(".")[2]: op for op in known if op.startswith("relax.")}
        guess = by_last_part[nearest(str(name).rpartition(".")[2].lower(), by_last_part)]
        raise ValueError(f"unknown operator {name!r}; did you mean {guess!r}?")


def may_mutate(value: relax.Expr, is_dataflow: bool) -> bool:
    name = op_name(value)
    if is_dataflow or name in _IN_PLACE or name in _READ_ONLY:
        return name in _IN_PLACE
    return not isinstance(value, relax.Function) and relax.analysis.contains_impure_call(value)


def stretching(call: relax.Call) -> relax.Call:
    """A broadcast_to in which a dynamic dimension may be 1. Otherwise it must be the result's."""
    return relax.Call(call.op, call.args, dict_attrs(stretches=True))


def stretches(call: relax.Call) -> bool:
    return call.attrs is not None and "stretches" in call.attrs


class Window(NamedTuple):
    """The attributes of a convolution or a pool along one spatial axis."""

    stride: int
    dilation: int
    before: int
    after: int


def windows(attrs: tvm.ir.Attrs) -> dict[str, Window]:
    rank, padding = len(attrs.strides), list(attrs.padding)
    sides = map(Window, attrs.strides, attrs.dilation, padding[:rank], padding[rank:])
    return dict(zip(SPATIAL[rank], sides, strict=True))


def misread_by_tvm(
    attrs: tvm.ir.Attrs, data: str, kernel: str, extents: Mapping[str, Extent]
) -> str | None:
    """TVM's lowering pairs spatial axes by their position in the layouts, not by their letter."""
    data_axes, kernel_axes = ([a for a in layout if a in "DHW"] for layout in (data, kernel))
    if data_axes == kernel_axes == sorted(data_axes):
        return None
    window = windows(attrs)
    for assumed, actual, in_kernel in zip(window, data_axes, kernel_axes, strict=True):
        if window[assumed] != window[actual]:
            return f"TVM would apply the stride and padding of {assumed} to {actual} in {data}"
        if actual != in_kernel and not (
            equals(extents[actual], 1) and equals(extents[in_kernel], 1)
        ):
            return f"TVM would slide the kernel's {in_kernel} along {actual} in {data}/{kernel}"
    return None


def static_bounds(call: relax.Call) -> dict[int, tuple[Extent, Extent, Extent]] | None:
    """Begin, end and stride of each axis that a strided_slice cuts."""
    if not all(isinstance(arg, relax.Tuple) for arg in call.args[1:]):
        return None
    axes, *bounds = ([plain(field) for field in arg.fields] for arg in call.args[1:])
    rank = getattr(call.args[0].ty, "ndim", -1)
    if rank < 0 or not all(isinstance(axis, int) for axis in axes):
        return None
    begin, end, strides = [*bounds, [1] * len(axes)][:3]
    return {axis % rank: (begin[i], end[i], strides[i]) for i, axis in enumerate(axes)}
