"""A loop that only appends to a tensor would copy all of it in each step.

It gets a store with room to spare instead, which doubles when it is full, and is written in place.
"""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import tvm
from tvm import relax, tirx
from tvm.relax import op

from ..compat import Block, BlockRealize
from ..ir.bindings import all_bindings, map_scopes, scopes, with_value
from ..ir.extents import Extent, equal, fresh, int64, provably_equal, reshape, shape_expr
from ..ir.loops import Loop, map_loops
from ..ir.memory import pin_memory
from ..ir.tensor import Tensor, op_name, tensor
from . import emit
from .stages import UNFUSED


class _Append(NamedTuple):
    """The next value is the last one in this shape, and then the pieces."""

    shape: Sequence[Extent]
    pieces: list[relax.Expr]
    axis: int
    takes: list[relax.Call]  # all else that reads it picks items along that axis


def _appends(loop: Loop) -> dict[int, _Append]:
    values = {b.var: b.value for b in all_bindings(loop.step) if isinstance(b, relax.VarBinding)}
    read = [
        b.value.cond if isinstance(b.value, relax.If) else b.value for b in all_bindings(loop.step)
    ]
    read += [scope.body for scope in scopes(loop.step)]
    readers = collections.Counter(var for x in read for var in relax.analysis.free_vars(x))
    nothing = relax.Tuple([])
    takes = [x for x in values.values() if op_name(x) == "relax.take" and x.attrs.mode == "fast"]

    def source(x: relax.Expr) -> relax.Expr:
        """What it is bound to, or nothing if anything else reads it."""
        if readers[x] != 1:
            return nothing
        return source(values[x]) if isinstance(values.get(x), relax.Var) else values.get(x, x)

    found, results = {}, loop.results
    for i, (param, result) in enumerate(zip(loop.carried, results, strict=True)):
        join = source(result) if sum(map(result.same_as, results)) == 1 else nothing
        if op_name(join) != "relax.concat" or not isinstance(join.args[0], relax.Tuple):
            continue
        (head, *pieces), axis = join.args[0].fields, (join.attrs.axis or 0) % join.ty.ndim
        own = [x for x in takes if x.args[0].same_as(param) and x.attrs.axis == axis]
        readers[param] -= len(own)
        if op_name(old := source(head)) == "relax.reshape":
            old = source(old.args[0])
        is_shaped = tensor(result).has_shape and tensor(param).has_shape
        is_alone = param.same_as(old) and not any(map(head.same_as, pieces))
        if pieces and is_alone and is_shaped and join.attrs.axis is not None:
            found[i] = _Append(tensor(head).shape, pieces, axis, own)
    return found


def _with(shape: Sequence[Extent], axis: int, extent: Extent) -> list[Extent]:
    return [*shape[:axis], extent, *shape[axis + 1 :]]


def _store(name: str, like: Tensor, axis: int) -> relax.Var:
    shape = shape_expr(_with(like.shape, axis, fresh("room")))
    return relax.Var(name, relax.TensorType(shape, like.dtype))


def _in_use(store: relax.Expr, shape: Sequence[Extent], axis: int) -> relax.Expr:
    return op.strided_slice(store, [axis], [int64(0)], [int64(shape[axis])], assume_inbound=True)


def _taken(take: relax.Call, store: relax.Var, used: Extent) -> relax.Call:
    """An index of the spare room becomes one that fails its check."""
    indices = op.astype(take.args[1], "int64")
    limit = reshape(op.shape_to_tensor(shape_expr([used])), [])
    inside = op.where(op.less(indices, limit), indices, relax.const(-1, "int64"))
    return relax.Call(take.op, [store, inside], take.attrs)


def _writer(piece: Tensor, axis: int) -> tirx.PrimFunc:
    """Copies a piece into a store, at an offset. As a block, which any target can schedule."""
    shape = [int64(n) if isinstance(n, int) else fresh() for n in piece.shape]
    new = tirx.decl_buffer(shape, piece.dtype, "piece")
    store = tirx.decl_buffer(_with(shape, axis, fresh("room")), piece.dtype, "store")
    offset, axes = fresh("offset"), [fresh("v") for _ in shape]
    place = _with(axes, axis, axes[axis] + offset)

    def region(buffer: tvm.ir.Var, at: Sequence[Extent]) -> list[tirx.BufferRegion]:
        return [tirx.BufferRegion(buffer, [tvm.ir.Range.from_min_extent(i, int64(1)) for i in at])]

    iterators = [
        tirx.IterVar(tvm.ir.Range(int64(0), n), v, tirx.IterVar.DataPar)
        for n, v in zip(shape, axes, strict=True)
    ]
    copy = emit.store(store, place, emit.load(new, axes))
    block = Block(iterators, region(new, axes), region(store, place), "append", copy)
    indices = [fresh("i") for _ in shape]
    body = BlockRealize(indices, True, block)
    for i, n in zip(indices[::-1], shape[::-1], strict=True):  # TVM's schedules want unit loops too
        body = tirx.For(i, int64(0), n, emit.Kind.SERIAL, body)
    root = BlockRealize([], True, Block([], [], [], "root", body))
    return tirx.PrimFunc([store, new, offset], root).with_attr({**UNFUSED, "s_tir": True})


def _appended(
    module: relax.BlockBuilder, store: relax.Var, old: Tensor, piece: relax.Var, append: _Append
) -> tuple[list[relax.Binding], list[relax.Expr]]:
    """The bindings that append, the store that results, and the extents that are in use.

    The first store is the loop's operand. It has no room to spare, and so is never written to.
    """
    shape, axis = append.shape, append.axis
    needed = int64(shape[axis] + tensor(piece).shape[axis])
    pairs = zip(old.shape, shape, strict=True)
    same = [equal(*pair) for pair in pairs if not provably_equal(*pair)]
    fits = tirx.all(needed <= tensor(store).shape[axis], *same)
    kept = _in_use(store, old.shape, axis)
    spare = op.zeros(shape_expr(_with(shape, axis, needed)), old.dtype)
    larger = op.concat([reshape(kept, shape) if same else kept, spare], axis)
    either = relax.Var(store.name, relax.TensorType(None, old.dtype, ndim=old.rank))
    roomy = _store(store.name, old._replace(shape=tuple(shape)), axis)
    kernel = module.add_func(_writer(tensor(piece), axis), "append")
    write = op.call_tir_inplace(kernel, (roomy, piece, int64(shape[axis])), [0], roomy.ty)
    bindings = [
        relax.VarBinding(either, relax.If(fits, store, larger)),
        relax.MatchCast(roomy, either, roomy.ty),
        relax.VarBinding(written := relax.Var(store.name, roomy.ty), write),
    ]
    return bindings, [written, shape_expr(_with(shape, axis, needed))]


def _with_stores(loop: Loop, module: relax.BlockBuilder) -> Loop:
    """Each store's extents in use are carried after the rest of the state."""
    if not (appends := _appends(loop)):
        return loop
    params, types, count = loop.carried, list(loop.types), len(loop.types)
    operands, values = list(loop.operands[:count]), loop.results
    for i, (_, pieces, axis, _) in appends.items():
        values[i] = pieces[0] if len(pieces) == 1 else module.normalize(op.concat(pieces, axis))
    results: list[relax.Expr] = [relax.Var("next", x.ty) for x in values]
    body = loop.ending_with(list(map(relax.VarBinding, results, values)), relax.Tuple([]))
    bindings, takes = list[relax.Binding](), dict[relax.Expr, relax.Expr]()
    for i, append in appends.items():
        old, last = tensor(params[i]), Tensor.of(types[i])
        params[i] = _store(params[i].name, old, append.axis)
        takes |= {x: _taken(x, params[i], old.shape[append.axis]) for x in append.takes}
        params.append(relax.Var("used", relax.ShapeType(list(map(int64, old.shape)))))
        types[i] = _store("", last, append.axis).ty
        types.append(relax.ShapeType(list(map(int64, last.shape))))
        operands.append(shape_expr(tensor(operands[i]).shape))
        more, (results[i], used) = _appended(module, params[i], old, results[i], append)
        bindings += more
        results.append(used)

    def after(last: list[relax.Expr]) -> list[relax.Expr]:
        for i, append in appends.items():
            last[i] = _in_use(last[i], Tensor.of(loop.types[i]).shape, append.axis)
        return last[:count]

    def with_takes(scope: relax.SeqExpr) -> relax.SeqExpr:
        blocks = [
            type(block)([with_value(b, takes.get(b.value, b.value)) for b in block.bindings])
            for block in scope.blocks
        ]
        return relax.SeqExpr(blocks, scope.body)

    body = map_scopes(body, with_takes)
    body = relax.SeqExpr([*body.blocks, relax.BindingBlock(bindings)], relax.Tuple(results))
    changed = loop.with_step(module, [*params, *loop.fixed], body)
    return replace(changed, operands=[*operands, *loop.fixed.values()], types=types, after=after)


def append_in_place(mod: tvm.IRModule) -> tvm.IRModule:
    changed = map_loops(mod, _with_stores)
    return mod if changed.same_as(mod) else pin_memory(changed)
