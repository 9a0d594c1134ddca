"""Keeps TVM's ConvertLayout and ToMixedPrecision away from the bindings that they mishandle.

Our attributes carry a layout or a narrow type further than TVM's own do, and so as far as faults
that it would not have reached. Both passes give a tensor back as it was written to a binding that
they do not look into. So each wrapper puts such a binding before the reader, and removes it after.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import tvm
from tvm import relax

from ..compat import Constant
from ..ir.bindings import functions, map_scopes, updated, with_value
from ..ir.loops import with_edges_apart
from ..ir.names import with_identifiers
from ..ir.tensor import op_name, tensors
from ..precision.nodes import policy_of
from ..precision.policies import Policy
from ..precision.sums import write_wide_sums
from . import registry
from .fusion import fuse_in_order
from .own_kernels import raise_own_operators

Pass: TypeAlias = tvm.transform.Pass
_Edit = Callable[[relax.Binding], Iterable[relax.Binding]]


def _edited(mod: tvm.IRModule, edit: _Edit) -> tvm.IRModule:
    """With what `edit` gives for each binding of a dataflow block; the passes change no other."""

    def scope(body: relax.SeqExpr) -> relax.SeqExpr:
        blocks, is_same = list(body.blocks), True
        for index, block in enumerate(blocks):
            if isinstance(block, relax.DataflowBlock):
                old = list(block.bindings)
                if (new := [each for binding in old for each in edit(binding)]) != old:
                    blocks[index], is_same = relax.DataflowBlock(new), False
        return body if is_same else relax.SeqExpr(blocks, body.body)

    def function(func: relax.Function) -> relax.Function:
        new = map_scopes(func, scope)
        return func if new.same_as(func) else relax.BlockBuilder(mod).normalize(new)

    return updated(mod, {name: function(func) for name, func in functions(mod)})


def _with_casts_shielded(
    convert: Pass, mod: tvm.IRModule, needs_it: Callable[[relax.MatchCast], bool]
) -> tvm.IRModule:
    """A match_cast that is an output of its block receives the original layout."""
    shields: dict[relax.Var, relax.Expr | None] = {}

    def add(binding: relax.Binding) -> Iterator[relax.Binding]:
        is_inner = isinstance(binding.var, relax.DataflowVar)
        if isinstance(binding, relax.MatchCast) and is_inner and needs_it(binding):
            # TVM tells the outputs of a block apart by their names.
            shield = relax.Var(f"tvm_layout_ext_shield{len(shields)}", binding.ty)
            shields[shield] = None
            yield relax.MatchCast(shield, binding.value, binding.ty)
            binding = with_value(binding, shield)
        yield binding

    def remove(binding: relax.Binding) -> Iterator[relax.Binding]:
        if binding.var in shields:
            shields[binding.var] = binding.value
        else:
            operand = shields.get(binding.value)
            yield binding if operand is None else with_value(binding, operand)

    converted = convert(_edited(mod, add))
    return _edited(converted, remove) if shields else converted


def _loses_its_layout(cast: relax.MatchCast) -> bool:
    """ConvertLayout keeps the old binding unless it has extents of a variable to permute."""
    has_extents = bool(tensors([cast.var])) and all(t.has_shape for t in tensors([cast.var]))
    return not (has_extents and isinstance(cast.value, relax.Var))


def _convert_layout(convert: Pass, mod: tvm.IRModule) -> tvm.IRModule:
    mod = with_edges_apart(mod)
    # A match_cast with extents keeps a permuted layout, which saves copies. But the pass raises on
    # a blocked one, and forgets an operand that it retyped. Only running it tells if either occurs.
    with contextlib.suppress(tvm.error.InternalError):
        result = _with_casts_shielded(convert, mod, _loses_its_layout)
        if not any(relax.analysis.free_vars(func) for _, func in functions(result)):
            return result
    return _with_casts_shielded(convert, mod, lambda _: True)


def _map_operands(expr: relax.Expr, new: Callable[[relax.Expr], relax.Expr]) -> relax.Expr:
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([_map_operands(field, new) for field in expr.fields], expr.span)
    if op_name(expr):
        args = [_map_operands(arg, new) for arg in expr.args]
        return relax.Call(expr.op, args, expr.attrs, expr.ty_args, expr.span, expr.ty)
    return new(expr)


def _is_all_tensors(ty: relax.Type) -> bool:
    if isinstance(ty, relax.TupleType):
        return all(map(_is_all_tensors, ty.fields))
    return isinstance(ty, relax.TensorType)


def _operands_at_risk(call: relax.Expr) -> type[relax.Expr] | None:
    """The kind of operand that ToMixedPrecision would mishandle in this call, if any."""
    if not (name := op_name(call)):
        return None
    if policy_of(name) is Policy.NEVER:
        # It raises as it casts them back, if another argument is no tensor.
        return None if all(_is_all_tensors(arg.ty) for arg in call.args) else relax.Var
    # It would round a constant that is only moved, whatever reads it afterwards.
    is_ours = registry.is_ours(name, "TMixedPrecisionPolicy")
    return Constant if is_ours and not relax.analysis.free_vars(call) else None


def _to_mixed_precision(narrow: Pass, mod: tvm.IRModule) -> tvm.IRModule:
    """An alias has the type that was written, and the pass does not see a constant through it."""
    aliases: set[relax.Var] = set()
    unchanged: dict[relax.Expr, relax.Expr] = {}

    def add(binding: relax.Binding) -> list[relax.Binding]:
        if (kind := _operands_at_risk(binding.value)) is None:
            return [binding]
        added: list[relax.Binding] = []

        def aliased(x: relax.Expr) -> relax.Expr:
            if not isinstance(x, kind) or not any("float" in t.dtype for t in tensors([x])):
                return x
            added.append(relax.VarBinding(relax.DataflowVar("lv", x.ty), x))
            aliases.add(added[-1].var)
            return added[-1].var

        call = _map_operands(binding.value, aliased)
        return [*added, with_value(binding, call)] if added else [binding]

    def remove(binding: relax.Binding) -> Iterator[relax.Binding]:
        value = binding.value
        if binding.var in aliases and isinstance(value, relax.Var | Constant):
            unchanged[binding.var] = value
        elif unchanged.keys().isdisjoint(relax.analysis.free_vars(value)):
            yield binding
        else:
            yield with_value(binding, _map_operands(value, lambda x: unchanged.get(x, x)))

    narrowed = narrow(_edited(with_edges_apart(mod), add))
    return _edited(narrowed, remove) if aliases else narrowed


def _legalize(lower: Pass, mod: tvm.IRModule) -> tvm.IRModule:
    """LLVM takes any name. Other targets get source code, into which a layer's name would leak."""
    mod, target = write_wide_sums(mod), tvm.target.Target.current(allow_none=True)
    if target is None or target.kind.name == "llvm":
        return lower(mod)
    return lower(with_identifiers(raise_own_operators(mod)))


def _wrapped(
    wrapper: Callable[[Pass, tvm.IRModule], tvm.IRModule], make: Callable[..., Pass], *args: object
) -> Pass:
    inner = make(*args)
    return tvm.transform.module_pass(
        lambda mod, _: wrapper(inner, mod), opt_level=inner.info.opt_level, name=inner.info.name
    )


# Each takes TVM's own function that makes the pass, and then that function's arguments.
WRAPPED_PASSES = {
    "ConvertLayout": functools.partial(_wrapped, _convert_layout),
    "FuseOps": functools.partial(_wrapped, fuse_in_order),
    "LegalizeOps": functools.partial(_wrapped, _legalize),
    "ToMixedPrecision": functools.partial(_wrapped, _to_mixed_precision),
}
