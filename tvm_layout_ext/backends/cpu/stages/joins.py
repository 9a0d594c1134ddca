"""The kernels that produce the parts of a concat write them straight into the joined tensor.

Those that read a part find it there too. They all take its start as an operand, so that layers
which repeat still share their code.
"""

import collections
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import tvm
from tvm import relax, tirx
from tvm.ir import Var
from tvm.target import Target

from ....compat import intrinsic_name
from ....ir.bindings import functions, map_scopes, with_value
from ....ir.extents import (
    Extent,
    estimate_elements,
    fresh,
    int64,
    provably_equal,
    simplify,
    substitute,
)
from ....ir.extents.rounding import hide_floats
from ....ir.tensor import op_name, tensor
from ....kernel.nests import Nest, read_nests
from ....kernel.pieces import Piece, copied, moved, pieces
from ....kernel.stages import buffers_of, find_all, is_buffer, shape_of, variables
from ..descriptions import Product
from ..library import kernels_of
from ..machine import Machine
from ..schedules import TERMS, NestRule
from .calls import bindings_of, explicit_calls, without_idle_kernels

# A smaller part is copied sooner than its kernels could be compiled a second time.
_LEAST_BYTES = 1 << 11
# With fewer elements side by side, its kernels would lose their vectors.
_SHORTEST_RUN = 8

Places = Mapping[relax.Expr, Piece]  # in the program's terms, not in a kernel's


def _may_join(func: tirx.PrimFunc) -> bool:
    stores = find_all(tirx.BufferStore, func.body)
    return bool(stores) and intrinsic_name(stores[-1].value) == "if_then_else"


def _may_read_anywhere(nest: Nest, buffer: Var) -> bool:
    """A lowering that describes a sum relies on how its operands lie, unless it is pointwise."""
    sums = nest.accumulation
    if sums is None or sums.description is None or buffer not in variables(sums.term):
        return True
    product = Product.told_by(nest)
    return product is not None and product.adjacent == 1 and not product.winograd


class _Kernel(NamedTuple):
    """With no nests if it cannot be changed."""

    func: tirx.PrimFunc
    nests: list[Nest]

    @staticmethod
    def of(func: tirx.PrimFunc) -> "_Kernel":
        is_usual = all(
            extent.ty == "int64" for buffer in buffers_of(func) for extent in buffer.shape
        )
        is_open = is_usual and "tirx.is_scheduled" not in (func.attrs or {})
        items = (read_nests(func := hide_floats(func)) if is_open else None) or []
        nests = [item for item in items if isinstance(item, Nest)]
        return _Kernel(func, nests if len(nests) == len(items) else [])

    def symbols_in(self, call: relax.Call) -> dict[Var, Extent]:
        """What the call makes of the kernel's own."""
        values: dict[Var, Extent] = {}
        for param, arg in zip(self.func.params, call.args, strict=True):
            if not is_buffer(param):
                values[param] = arg
            elif tensor(arg).has_shape:
                pairs = zip(param.shape, tensor(arg).shape, strict=False)
                values |= {own: extent for own, extent in pairs if isinstance(own, Var)}
        return values


class _Kernels:
    """Reads each kernel once, and adds each variant of it once."""

    def __init__(self, mod: tvm.IRModule, machine: Machine) -> None:
        self.module, self._machine = relax.BlockBuilder(mod.clone()), machine
        functions = kernels_of(mod)
        self._read = functools.cache(lambda name: _Kernel.of(functions[name]))
        self._names, self._variants = set(functions), dict[Hashable, tvm.ir.GlobalVar]()
        joining = (name for name, f in functions.items() if _may_join(f) and self._read(name).nests)
        self.pieces = {name: pieces(self._read(name).nests[-1]) for name in joining}

    def parts(self, call: relax.Call) -> Iterator[tuple[int, relax.Expr, Piece]]:
        """The operands that a call only copies, each with its piece's number and its place."""
        kernel = self._read(call.op)
        args = dict(zip(kernel.func.params, call.args, strict=True))
        values = kernel.symbols_in(call)
        for index, nest in enumerate(self.pieces[call.op]):
            buffer, piece = copied(nest) or (None, None)
            if piece is None or buffer not in args or piece.whole not in args:
                continue
            own = (int64(extent) for extent in (piece.start, *nest.axes.values()))
            start, *shape = (simplify(substitute(extent, values)) for extent in own)
            part = tensor(args[buffer])
            fits = part.rank == len(shape) and all(map(provably_equal, part.shape, shape))
            run = estimate_elements(shape[piece.axis :])
            if fits and part.nbytes >= _LEAST_BYTES and run >= _SHORTEST_RUN:
                yield index, args[buffer], Piece(args[piece.whole], piece.axis, start)

    def may_move(self, part: relax.Expr, user: relax.Expr) -> bool:
        if not isinstance(user, relax.Call) or user.op not in self._names:
            return False
        func, nests = self._read(user.op)
        own = [p for p, arg in zip(func.params, user.args, strict=True) if arg.same_as(part)]
        return bool(nests) and all(
            len(buffer.shape) == part.ty.ndim and _may_read_anywhere(nest, buffer)
            for nest in nests
            for buffer in own
        )

    def redirected(self, call: relax.Call, places: Places, done: set[int]) -> relax.Call | None:
        """With the joined tensors for their parts, and without the pieces that are `done`."""
        func, nests = kernel = self._read(call.op)
        if done:
            nests = nests[:-1] + [x for i, x in enumerate(self.pieces[call.op]) if i not in done]
        if not nests:
            return None
        given = list(zip(func.params, call.args, strict=True))
        wholes = {arg: param for param, arg in given if arg not in places}
        scalars, own = dict[Var, Extent](), dict[Var, Piece]()
        for param, arg in given:
            if (place := places.get(arg)) is not None:
                if place.whole not in wholes:
                    wholes[place.whole] = _lengthened(param, place)
                own[param] = Piece(wholes[place.whole], place.axis, fresh("start"))
                scalars[own[param].start] = place.start
        # The result stays the last of the tensors.
        pairs = [(own[p].whole, places[x].whole) if p in own else (p, x) for p, x in given]
        operands = dict(reversed(dict(reversed(pairs)).items()))
        # A part's buffer may have been all that told the kernel one of its extents.
        told = {x for p in operands for x in (p.shape if is_buffer(p) else [p])}
        operands |= scalars | {s: x for s, x in kernel.symbols_in(call).items() if s not in told}
        params = list(operands)
        outline = [
            (params.index(x.whole), x.axis, str(x.whole.shape[x.axis])) if x else None
            for x in map(own.get, func.params)
        ]
        if (key := (call.op, frozenset(done), *outline)) not in self._variants:
            variant = _variant(func, params, [moved(x, own) for x in nests], self._machine)
            self._variants[key] = self.module.add_func(variant, call.op.name_hint)
        args = [int64(x) for x in operands.values()]
        return relax.Call(self._variants[key], args, ret_ty=call.ty)


def _variant(
    func: tirx.PrimFunc, params: Sequence[Var], nests: Sequence[Nest], machine: Machine
) -> tirx.PrimFunc:
    """It gets its loops at once, since a nest that fills only a piece is no stage."""
    bare = tirx.PrimFunc(params, func.body, attrs=func.attrs).without_attr("global_symbol")
    variant = NestRule().with_loops(bare, nests, machine)
    assert variant is not None
    # The profile counts a kernel's work by the size of its result.
    own, whole = map(estimate_elements, (nests[-1].axes.values(), shape_of(nests[-1].buffer)))
    terms = int(variant.attrs[TERMS]) * own / max(whole, 1)
    return variant.with_attr({"tirx.is_scheduled": True, TERMS: terms})


def _lengthened(buffer: Var, place: Piece) -> Var:
    """The joined tensor, as a kernel of one of its parts declares it."""
    shape, length = list(buffer.shape), tensor(place.whole).shape[place.axis]
    shape[place.axis] = int64(length) if isinstance(length, int) else fresh()
    return tirx.decl_buffer(shape, buffer.dtype, "joined", layout=None)


def _plan(
    kernels: _Kernels, bindings: Sequence[relax.Binding], result: relax.Expr
) -> tuple[Places, dict[int, set[int]]]:
    """The place of each part, and by the position of a concat, the pieces that it need not copy."""
    values = [*(binding.value for binding in bindings), result]
    users = collections.defaultdict[relax.Expr, list[int]](list)
    for position, value in enumerate(values):
        for var in relax.analysis.free_vars(value):
            users[var].append(position)
    places, done = dict[relax.Expr, Piece](), collections.defaultdict[int, set[int]](set)
    allocated, axes = set[relax.Expr](), dict[relax.Expr, int]()
    for position, (binding, value) in enumerate(zip(bindings, values, strict=False)):
        # The joined tensor cannot be allocated before its symbols are defined.
        if isinstance(binding, relax.MatchCast) or binding.var.ty == "int64":
            allocated.clear()
        elif op_name(value) == "relax.builtin.alloc_tensor":
            allocated.add(binding.var)
        elif isinstance(value, relax.Call) and value.op in kernels.pieces:
            for index, part, place in kernels.parts(value):
                if (
                    {part, place.whole} <= allocated
                    # Afterwards the joined tensor may be changed in place.
                    and users[part][-1] == users[place.whole][0] == position
                    and all(axes.get(x, place.axis) == place.axis for x in (part, place.whole))
                    and all(kernels.may_move(part, values[user]) for user in users[part])
                ):
                    places[part], axes[place.whole] = place, place.axis
                    done[position].add(index)
                    allocated.remove(part)
    for part, place in reversed(list(places.items())):  # a joined tensor may be a part in turn
        if (outer := places.get(place.whole)) is not None:
            places[part] = outer._replace(start=simplify(outer.start + place.start))
    return places, done


def _join(kernels: _Kernels, body: relax.SeqExpr) -> relax.SeqExpr:
    places, done = _plan(kernels, bindings := bindings_of(body), body.body)
    wholes = {place.whole for place in places.values()}
    waiting, new = {b.var: b for b in bindings if b.var in wholes}, []
    for position, binding in enumerate(bindings):
        var, call = binding.var, binding.value
        if var in places or var in wholes:  # allocated when its first part would have been
            whole = places[var].whole if var in places else var
            new += [waiting.pop(whole)] if whole in waiting else []
        elif not isinstance(call, relax.Call) or places.keys().isdisjoint(call.args[:]):
            new.append(binding)
        elif (call := kernels.redirected(call, places, done[position])) is not None:
            new.append(with_value(binding, call))
    return relax.SeqExpr([relax.BindingBlock(new)], body.body)


def join_in_place(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """A module that has a concat comes back with explicit calls, in the place of `call_tir`."""
    kernels = _Kernels(mod, Machine.of(target))
    if all(len(nests) == 1 for nests in kernels.pieces.values()):
        return mod
    for name, func in functions(explicit_calls(mod)):
        joined = map_scopes(func, functools.partial(_join, kernels))
        kernels.module.update_func(name, kernels.module.normalize(joined))
    return without_idle_kernels(kernels.module.get())
