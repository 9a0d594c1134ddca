"""For a CPU: 16-bit floats are stored narrow and computed in float32, and booleans as bytes."""

import tvm
from tvm import relax
from tvm.target import Target

from ....compat import replace_attrs
from ....ir.operators import PRODUCTS, attribute, qualified
from ....ir.tensor import op_name, tensor, tensors
from ....precision.formats import NARROW_TYPES
from ....simplify.builder import Builder
from ....simplify.driver import rewrite
from ....simplify.patterns import Op, replaces, require, with_args
from ....simplify.rewrites.folding import fold
from ..machine import Machine
from ..ops import narrow_attention

_ATTENTION = qualified(narrow_attention.OPERATORS)
# TVM moves these as they are, or takes no view of their values.
_EXACT = qualified("""
    astype broadcast_to concat dynamic_strided_slice expand_dims flatten flip gather_elements
    gather_nd layout_transform permute_dims repeat reshape shape_of size split squeeze stack
    strided_slice take tile where
""")


def _widened(x: relax.Expr) -> relax.Expr:
    if isinstance(x, relax.Tuple):
        return relax.Tuple(list(map(_widened, x.fields)))
    is_narrow = isinstance(x.ty, relax.TensorType) and tensor(x).dtype in NARROW_TYPES
    return relax.op.astype(x, "float32") if is_narrow else x


def _as_type(graph: Builder, x: relax.Expr, ty: relax.Type) -> relax.Expr:
    x = graph.emit(x)
    if isinstance(ty, relax.TupleType):
        return relax.Tuple(
            [_as_type(graph, relax.TupleGetItem(x, i), field) for i, field in enumerate(ty.fields)]
        )
    return x if x.ty.dtype == ty.dtype else relax.op.astype(x, ty.dtype)


@replaces(Op(" ".join(PRODUCTS)))
def sum_in_float32(_: Builder, call: relax.Call) -> relax.Expr:
    require(tensor(call).dtype in NARROW_TYPES, "its sums are wide already")
    wide = relax.Call(call.op, call.args, replace_attrs(call.attrs, out_dtype="float32"))
    return relax.op.astype(wide, tensor(call).dtype)


def _in_float32(graph: Builder, call: relax.Call) -> relax.Expr:
    name = op_name(call)
    is_product = (
        name in PRODUCTS and graph.constants.is_constant(call.args[1]) and shares_data(call)
    )
    require(name not in _EXACT and not is_product, "it is exact as it is")
    require(
        not name.startswith(("relax.call", "relax.memory", "relax.builtin", "relax.ccl")),
        "it is opaque",
    )
    require(attribute(name, "FPurity") and tensors([call]), "it computes no tensor")
    direct = [
        x for arg in call.args for x in (arg.fields if isinstance(arg, relax.Tuple) else [arg])
    ]
    narrow = [
        x for x in direct if isinstance(x.ty, relax.TensorType) and tensor(x).dtype in NARROW_TYPES
    ]
    require(narrow, "it has no narrow operand")
    return _as_type(graph, with_args(call, list(map(_widened, call.args))), call.ty)


def shares_data(call: relax.Call) -> bool:
    """A microkernel widens its weight as it loads it, but there is none for a depthwise one."""
    if op_name(call) == "relax.matmul" or call.attrs.groups == 1:
        return True
    return tensor(call.args[1]).shape[call.attrs.kernel_layout.index("O")] != call.attrs.groups


@replaces(Op("max sum min prod", "x"))
def reduce_booleans(_: Builder, call: relax.Call, x: relax.Expr) -> relax.Expr:
    require(tensor(x).dtype == "bool", "TVM lowers it for numbers")
    is_any = op_name(call) in ("relax.max", "relax.sum")
    # "All" is "not any not", which also holds where there are none.
    flags = relax.op.astype(x if is_any else relax.op.logical_not(x), "uint8")
    found = relax.op.astype(relax.op.max(flags, call.attrs.axis, call.attrs.keepdims), "bool")
    return found if is_any else relax.op.logical_not(found)


def widen(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    machine = Machine.of(target)

    @replaces(Op(""))
    def compute_in_float32(graph: Builder, call: relax.Call) -> relax.Expr:
        if op_name(call) in _ATTENTION and tensor(call).dtype == "bfloat16":
            require(not narrow_attention.narrow_kernel(machine, call), "a microkernel takes it")
        return _in_float32(graph, call)

    return rewrite(mod, [fold, reduce_booleans, sum_in_float32, compute_in_float32])
