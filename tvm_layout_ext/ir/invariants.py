"""What is the same in each step of a loop: constants move into the step, and work moves out."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import tvm
from tvm import relax

from .bindings import all_bindings, functions
from .extents import Extent, holds, int64, shape_expr, substitute
from .loops import Loop, has_loops, map_loops, starting_with
from .operators import BROADCASTING, PRODUCTS, RANDOM_KEY, UNARY, qualified
from .requirements import requirements
from .tensor import op_name, tensor, tensors

CONVERSIONS = qualified("astype layout_transform permute_dims reshape")
_DIVISIONS = qualified("divide floor_divide floor_mod mod")
# These fail only as `requirements` says. A dequantize stays with the product that absorbs it.
_MOVABLE = {
    *CONVERSIONS,
    *PRODUCTS,
    *qualified(f"{UNARY} {BROADCASTING} concat expand_dims squeeze stack quantize nn.layer_norm"),
}


def _with_fixed(
    loop: Loop, module: relax.BlockBuilder, fixed: Mapping[relax.Var, relax.Expr], body: relax.Expr
) -> Loop:
    """Of these parameters, the step takes the tensors that it reads, and the extents."""
    body = loop.with_step(module, [*loop.carried, *fixed], body).step.body
    read = set(relax.analysis.free_vars(body))
    fixed = {p: x for p, x in fixed.items() if p in read or isinstance(p.ty, relax.ShapeType)}
    operands = [*loop.operands[: len(loop.types)], *fixed.values()]
    return replace(loop.with_step(module, [*loop.carried, *fixed], body), operands=operands)


def _moved(expr: relax.Expr, new: Mapping[relax.Expr, relax.Expr]) -> relax.Expr:
    """With other variables and symbols."""
    if isinstance(expr, relax.Call):
        args = [_moved(arg, new) for arg in expr.args]
        return relax.Call(expr.op, args, expr.attrs, expr.ty_args)
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([_moved(field, new) for field in expr.fields])
    if isinstance(expr, relax.TupleGetItem):
        return relax.TupleGetItem(_moved(expr.tuple_value, new), expr.index)
    if isinstance(expr, relax.ShapeExpr):
        symbols = {s: x for s, x in new.items() if tvm.ir.is_prim_expr(s)}
        return shape_expr([substitute(extent, symbols) for extent in expr.values])
    return new.get(expr, expr)


def _is_from(constants: Collection[relax.Var], binding: relax.Binding) -> bool:
    value, results = binding.value, tensors([binding.var])
    is_plain = isinstance(binding, relax.VarBinding) and op_name(value) != RANDOM_KEY
    return (
        is_plain
        and not isinstance(value, relax.If)
        and bool(results)
        and all(var in constants for var in relax.analysis.free_vars(value))
        and not relax.analysis.free_symbolic_vars(value)
        and not relax.analysis.contains_impure_call(value)
    )


def sink_constants(mod: tvm.IRModule) -> tvm.IRModule:
    """A step gets its own copy of what comes from constants, so that its weights fold and pack."""
    constants: dict[relax.Var, relax.Expr] = {}

    def note(func: relax.Function) -> None:
        for binding in all_bindings(func):
            if _is_from(constants, binding):
                constants[binding.var] = binding.value

    def sink(loop: Loop, module: relax.BlockBuilder) -> Loop:
        fixed = {
            p: x for p, x in loop.fixed.items() if not _is_from(constants, relax.VarBinding(p, x))
        }
        if len(fixed) == len(loop.fixed):
            return loop
        sunk = {param: x for param, x in loop.fixed.items() if param not in fixed}
        needed = {var for x in sunk.values() for var in relax.analysis.free_vars(x)}
        for var in reversed(constants):
            needed.update(relax.analysis.free_vars(constants[var]) if var in needed else ())
        copies = {var: relax.Var(var.name, var.ty) for var in constants if var in needed}
        values = {**{new: constants[old] for old, new in copies.items()}, **sunk}
        bindings = [relax.VarBinding(var, _moved(x, copies)) for var, x in values.items()]
        loop = _with_fixed(loop, module, fixed, starting_with(bindings, loop.step.body))
        note(loop.step)
        return loop

    for _, func in functions(mod) if has_loops(mod) else ():
        note(func)
    return map_loops(mod, sink, is_outer_first=True)


def _cannot_fail(call: relax.Call) -> bool:
    """A loop may take no step, and then nothing in it may raise."""
    result = tensor(call)
    if op_name(call) in _DIVISIONS and "float" not in result.dtype:
        return False
    has_extents = result.has_shape and all(holds(int64(n) >= 0) for n in result.shape)
    return has_extents and not requirements(call)


def _is_worth_storing(call: relax.Call) -> bool:
    """A broadcast is cheaper inside the kernel that reads it."""
    operands = sum(operand.elements for operand in tensors(call.args))
    return op_name(call) in PRODUCTS or tensor(call).elements <= operands


def hoisted(loop: Loop, module: relax.BlockBuilder, operators: Collection[str] = _MOVABLE) -> Loop:
    """Calls of these operators that read only what is fixed run once, before the loop."""
    fixed, before = loop.fixed, list(loop.before)
    outside: dict[relax.Expr, relax.Expr | Extent] = {**fixed}
    for param, operand in loop.fixed.items():
        if isinstance(param.ty, relax.ShapeType) and isinstance(operand, relax.ShapeExpr):
            pairs = zip(param.ty.values or (), operand.values, strict=False)
            outside |= {symbol: x for symbol, x in pairs if isinstance(symbol, tvm.ir.Var)}

    def kept(binding: relax.Binding) -> relax.Binding:
        var, value = binding.var, binding.value
        if isinstance(binding, relax.MatchCast):
            return binding
        if isinstance(value, relax.Var) and value in outside:
            outside[var] = outside[value]
        if op_name(value) not in operators or not (read := relax.analysis.free_vars(value)):
            return binding
        is_fixed = all(x in outside for x in [*read, *relax.analysis.tir_vars_in_type(var.ty)])
        if not (is_fixed and _cannot_fail(value) and _is_worth_storing(value)):
            return binding
        call, param = module.normalize(_moved(value, outside)), relax.Var(var.name, var.ty)
        outside[var] = fixed[param] = relax.Var(var.name, call.ty)
        before.append(relax.VarBinding(outside[var], call))
        return relax.VarBinding(var, param)

    blocks = [type(block)(list(map(kept, block.bindings))) for block in loop.step.body.blocks]
    if len(fixed) == len(loop.fixed):
        return loop
    body = relax.SeqExpr(blocks, loop.step.body.body)
    return replace(_with_fixed(loop, module, fixed, body), before=before)


def hoist_invariants(mod: tvm.IRModule) -> tvm.IRModule:
    return map_loops(mod, hoisted)
