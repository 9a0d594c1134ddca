"""Attention as one kernel."""

import functools
import math

import numpy as np
import tvm_ffi
from tvm import relax, te, tirx
from tvm.ir import Expr, Var

from ....compat import Constant
from ....ir.constants import from_numpy, to_numpy
from ....ir.extents import Extent, equals, fixed, int64, plain
from ....ir.operators import static_bounds
from ....ir.tensor import op_name, permutation, tensor, tensors
from ....kernel import emit
from ....precision.formats import FLOAT32
from ....simplify.builder import Builder
from ....simplify.patterns import Op, Rewrite, require
from .. import microkernels
from ..loops.attention import AttentionLoops
from ..loops.few_queries import FewQueryLoops
from ..loops.heads import Heads
from ..loops.narrow_attention import NarrowAttentionLoops
from ..machine import Machine
from .narrow_attention import OPERATORS, narrow_kernel, packed_values, scaled, sizes_of

_FEW_QUERIES = 32  # up to which narrow strips waste less
_FEWEST_LANES = 4


def _transposed_bias(causal: str | None, sizes: list[Extent], *bias: te.Tensor) -> te.Tensor:
    """With the queries last, in whole strips, and the causal mask added."""
    queries, keys, columns = sizes
    shape = [*[1] * 4, *(map(plain, bias[0].shape) if bias else [])][-4:]
    by_query = bool(causal) or not equals(shape[2], 1)

    def element(b: Expr, head: Expr, key: Expr, query: Expr) -> Expr:
        index = [b, head, tirx.min(query, queries - 1), key]
        index = [int64(0) if equals(n, 1) else i for i, n in zip(index, shape, strict=True)]
        value = (bias[0](*index[4 - bias[0].ndim :]) if bias else tirx.const(0)).astype("float32")
        lead = tirx.abs(queries - keys) if causal == "BottomRight" else 0
        return (
            tirx.Select(key <= query + lead, value, tirx.const(-math.inf, "float32"))
            if causal
            else value
        )

    return te.compute([*shape[:2], keys, columns if by_query else 1], element, "bias")


def _by_key(
    graph: Builder, causal: str | None, sizes: list[Extent], *bias: relax.Expr
) -> relax.Expr:
    """The layers of a model share it. A constant, such as a window's, is transposed now."""
    given = bias[0] if bias and not causal and all(isinstance(n, int) for n in sizes) else None
    if isinstance(given, Constant) and list(tensor(given).shape[-2:]) == sizes[:2]:
        turned = np.array(to_numpy(given), "float32", ndmin=4).swapaxes(2, 3)
        return from_numpy(np.pad(turned, [(0, 0)] * 3 + [(0, sizes[2] - sizes[0])], "edge"))
    extents = list(map(int64, sizes))
    return graph.once(
        (causal, *map(emit.identity, extents), *bias),
        lambda: graph.emit(graph.module.call_te(_transposed_bias, causal, extents, *bias)),
    )


def _takes_first_positions(call: relax.Expr, axis: int) -> bool:
    bounds = static_bounds(call) if op_name(call) == "relax.strided_slice" else None
    if not bounds or list(bounds) != [axis] or not tensor(call.args[0]).has_shape:
        return False
    start, _, step = bounds[axis]
    return equals(start, 0) and equals(step, 1)


def _stored(graph: Builder, x: relax.Expr) -> tuple[relax.Expr, bool]:
    """The tensor in which these keys or values lie, and whether its heads come first."""
    is_by_head = False
    while True:
        call = graph.source(x)
        if op_name(call) == "relax.permute_dims" and permutation(call) == [0, 2, 1, 3]:
            is_by_head = not is_by_head
        elif not _takes_first_positions(call, 2 if is_by_head else 1):
            return x, is_by_head
        x = call.args[0]


def _lower(machine: Machine, graph: Builder, call: relax.Call) -> relax.Expr:
    operands, attrs = tensors(call.args), call.attrs
    is_plain = all(x.has_shape for x in operands) and attrs.window_size is None
    pairs = narrow_kernel(machine, call) if operands[0].dtype == "bfloat16" else None
    is_taken = pairs or {x.dtype for x in operands[:4]} == {"float32"}
    require(is_plain and is_taken, "it is no plain attention")
    (_, queries, heads, features), (_, keys, shared, values) = operands[0].shape, operands[2].shape
    is_fixed = all(isinstance(n, int) and n for n in (heads, shared, features, values))
    require(is_fixed, "its heads are not fixed")
    kernel = pairs or microkernels.choose(machine, FLOAT32, FLOAT32, FLOAT32)
    assert kernel is not None
    scale = fixed(features) ** -0.5 if attrs.scale is None else attrs.scale.value
    wide, narrow = (kernel.plan(machine, sizes_of(call, n))[1] for n in (queries, kernel.lanes))
    causal, masks = attrs.causal_mask and str(attrs.causal_mask), list(call.args[3:])
    stored, orders = zip(*(_stored(graph, x) for x in call.args[1:3]), strict=True)

    lanes = math.gcd(kernel.lanes, fixed(features), fixed(values))
    few = lanes // 2 if lanes >= _FEWEST_LANES and not causal and not pairs else 0
    has_few = few > 0 and (not isinstance(queries, int) or queries <= few)
    has_many = not has_few or not isinstance(queries, int)
    width = math.lcm(wide.columns, narrow.columns)
    columns = (queries + width - 1) // width * width
    if has_few and has_many:  # a few queries need no transposed masks
        columns *= tirx.min(queries // (few + 1), 1)
    sizes, strips = [queries, keys, columns], []
    if has_many and (causal or masks):
        strips = [_by_key(graph, causal, sizes, *masks[:1])]
        strips += [_by_key(graph, None, sizes, kept) for kept in masks[1:]]
    args = [call.args[0], *stored, *strips, *masks * has_few]
    if pairs:
        args = [graph.emit(scaled(args[0], scale)), *args[1:], packed_values(graph, call, pairs)]

    def body(length: Extent, inputs: list[Var], outputs: list[Var]) -> tirx.Stmt:
        q, (y,), by_key, by_query = (
            inputs[0],
            outputs,
            inputs[3:][: len(strips)],
            inputs[3:][len(strips) :],
        )
        k, v = (Heads(x, order, length) for x, order in zip(inputs[1:3], orders, strict=True))

        def in_tiles(tile: microkernels.Tile) -> tirx.Stmt:
            loops = functools.partial(NarrowAttentionLoops, inputs[-1]) if pairs else AttentionLoops
            return loops(q, k, v, by_key, y, scale, kernel, tile, machine).statement()

        def one_by_one() -> tirx.Stmt:
            return FewQueryLoops(q, k, v, by_query, y, scale, lanes).statement()

        if isinstance(queries, int):
            return in_tiles(wide) if has_many else one_by_one()
        tiled = tirx.IfThenElse(q.shape[1] > _FEW_QUERIES, in_tiles(wide), in_tiles(narrow))
        return tirx.IfThenElse(q.shape[1] > few, tiled, one_by_one()) if has_few else tiled

    def attention(length: Expr, *inputs: te.Tensor) -> te.Tensor:
        result = [*inputs[0].shape[:3], values], "float32"
        return emit.extern("attention", inputs, [result], functools.partial(body, plain(length)))

    # Layers repeat, and this kernel takes long to write.
    key = tvm_ffi.StructuralKey([attrs, [x.ty for x in args], int64(keys), orders])
    first = graph.once(key, lambda: graph.module.call_te(attention, int64(keys), *args))
    given = relax.Tuple([*args, *first.args[1].fields[len(args) :]])
    y = relax.Call(first.op, [first.args[0], given, *first.args[2:]], first.attrs, first.ty_args)
    return relax.op.astype(graph.emit(y), "bfloat16") if pairs else y


def attention_kernel(machine: Machine) -> Rewrite:
    def attend_in_place(graph: Builder, call: relax.Call) -> relax.Expr:
        return _lower(machine, graph, call)

    return Rewrite([Op(OPERATORS)], attend_in_place, tells_reasons=False)
