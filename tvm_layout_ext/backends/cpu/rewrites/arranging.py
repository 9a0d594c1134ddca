"""Moves an operator to where its kernel is fast: to a product's tile, or along the channels."""

import tvm
from tvm import relax
from tvm.relax import op

from ....compat import Constant, replace_attrs
from ....ir.constants import from_numpy, to_numpy
from ....ir.extents import reshape
from ....ir.operators import BROADCASTING, POOLS, PRODUCTS, UNARY, qualified
from ....ir.tensor import op_name, tensor
from ....simplify.builder import Builder
from ....simplify.driver import rewrite
from ....simplify.patterns import Op, quiet, replaces, require, with_args
from ....simplify.rewrites.compounds import reshape_twice

_ELEMENTWISE = set(qualified(UNARY + BROADCASTING))
_LONGEST_EPILOGUE = 16
_FEWEST_CHANNELS = 4


def _ends_a_product(graph: Builder, x: relax.Expr) -> bool:
    for _ in range(_LONGEST_EPILOGUE):
        if op_name(call := graph.source(x)) not in _ELEMENTWISE:
            return op_name(call) in PRODUCTS
        x = next((arg for arg in call.args if not isinstance(arg, Constant)), call.args[0])
    return False


def _reads_a_reshape(graph: Builder, call: relax.Call) -> bool:
    return any(op_name(graph.source(x)) == "relax.reshape" for x in call.args)


@replaces(Op(UNARY + BROADCASTING, where=_reads_a_reshape))
def before_reshape(graph: Builder, call: relax.Call) -> relax.Expr:
    """If its other operands are constants along the last axis, which the reshape leaves whole.

    TVM fuses nothing with a product across a reshape.
    """
    views = [x for x in call.args if not isinstance(x, Constant)]
    require(all(op_name(graph.source(x)) == "relax.reshape" for x in views), "it has other data")
    sources = {x: graph.source(x).args[0] for x in views}
    old, new = tensor(sources[views[0]]), tensor(call)
    require(old.is_static and new.is_static and old.rank and new.rank, "its extents are free")
    for view, source in sources.items():
        is_alike = (tensor(source).shape, tensor(view).shape) == (old.shape, new.shape)
        require(is_alike and _ends_a_product(graph, source), "it follows no product")
    for x in call.args:
        if isinstance(x, Constant) and (size := tensor(x).elements) != 1:
            lengths = {tensor(x).shape[-1], old.shape[-1], new.shape[-1]}
            require(lengths == {size}, "a constant lies along another axis")

    def moved(x: relax.Expr) -> relax.Expr:
        if x in sources:
            return sources[x]
        return x if x.ty.ndim <= 1 else from_numpy(to_numpy(x).ravel())

    return reshape(graph.emit(with_args(call, list(map(moved, call.args)))), new.shape)


@replaces(Op(" ".join(POOLS), "x"))
def pool_with_channels_last(_: Builder, call: relax.Call, x: relax.Expr) -> relax.Expr:
    """Always. Two copies cost less than a window that slides along the lanes of a vector."""
    layout, data = call.attrs.layout, tensor(x)
    is_plain = layout.isalpha() and layout[1] == "C" and call.attrs.out_layout == layout
    require(is_plain and data.has_shape, "its channels are not first")
    channels = data.shape[1]
    require(isinstance(channels, int) and channels >= _FEWEST_CHANNELS, "it has few channels")
    last, sides = layout[0] + layout[2:] + "C", range(2, data.rank)
    attrs = replace_attrs(call.attrs, layout=last, out_layout=last)
    pooled = relax.Call(call.op, [op.permute_dims(x, [0, *sides, 1])], attrs)
    return op.permute_dims(pooled, [0, data.rank - 1, *(axis - 1 for axis in sides)])


def arrange(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, quiet([before_reshape, reshape_twice, pool_with_channels_last]))
