"""TVM's fusion, given only what it can take."""

from collections.abc import Callable, Collection, Hashable

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ....ir.bindings import (
    all_bindings,
    functions,
    map_bindings,
    updated,
    with_value,
    with_variables,
)
from ....ir.extents import symbols
from ....ir.tensor import op_name, tensor
from ....kernel.emit import identity
from ....kernel.stages import UNFUSED, Stage, buffers_of, read_kernel
from .branches import also_in_branches

_passes = relax.transform
_Call = tuple[tvm.ir.GlobalVar, list[relax.Expr]]  # a kernel and its operands


@tirx.transform.prim_func_pass(opt_level=0)
def _isolate_odd_kernels(func: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
    """FuseTIR fails unless each kernel declares its buffers as a lowered operator does."""
    buffers = buffers_of(func)
    is_usual = all(extent.ty == "int64" for buffer in buffers for extent in buffer.shape)
    stages = read_kernel(func) if is_usual else None
    is_usual = stages is not None and any(isinstance(stage, Stage) for stage in stages)
    is_usual = is_usual and all(isinstance(b.elem_offset, tirx.IntImm) for b in buffers)
    # It also confuses symbols that only a value uses, as in `shape_to_tensor`.
    in_shapes = {s for buffer in buffers for extent in buffer.shape for s in symbols(extent)}
    is_usual = is_usual and in_shapes.issuperset(p for p in func.params if p.ty == "int64")
    return func if is_usual else func.with_attr(UNFUSED)


def _isolate_odd_fields(mod: tvm.IRModule) -> tvm.IRModule:
    """A fused kernel takes only tensors with shapes. An output of a block joins no reader."""

    def is_odd(binding: relax.Binding) -> bool:
        ty = binding.var.ty
        is_plain = isinstance(ty, relax.TensorType) and tensor(binding.var).has_shape
        return isinstance(binding.value, relax.TupleGetItem) and not is_plain

    def isolate(func: relax.Function) -> relax.Function:
        new = {b.var: relax.Var(b.var.name, b.var.ty) for b in all_bindings(func) if is_odd(b)}
        return with_variables(mod, func, new)

    return updated(mod, {name: isolate(func) for name, func in functions(mod)})


def _is_symbol(x: relax.Expr) -> bool:
    return isinstance(x, tvm.ir.Var) and x.ty == "int64"


def _with_calls(
    mod: tvm.IRModule,
    kernels: Collection[tvm.ir.GlobalVar],
    new: Callable[[tvm.ir.GlobalVar, list[relax.Expr]], _Call],
) -> tvm.IRModule:
    """`new` gives the kernel and the operands for each call of one of these kernels."""

    def rewrite(binding: relax.Binding) -> list[relax.Binding]:
        call = binding.value
        if op_name(call) != "relax.call_tir" or call.args[0] not in kernels:
            return [binding]
        kernel, operands = new(call.args[0], list(call.args[1].fields))
        args = [kernel, relax.Tuple(operands)]
        return [with_value(binding, relax.Call(call.op, args, call.attrs, call.ty_args))]

    return map_bindings(mod, rewrite)


def _fuse_without_symbols(mod: tvm.IRModule) -> tvm.IRModule:
    """A symbol that occurs only inside extents is passed to its kernel as a scalar.

    FuseOps would make that a new parameter, unrelated to the same symbol in the tensors' types.
    So those scalars are left out, and given back to the kernels that were not fused. A kernel is
    copied for each list of scalars, since fusion may spell the operands' types anew.
    """
    whole = {
        name: func
        for name, func in mod.functions_items()
        if isinstance(func, tirx.PrimFunc)
        and any(map(_is_symbol, func.params))
        and func.attrs["op_pattern"] != UNFUSED["op_pattern"]
    }
    fusing = tvm.transform.Sequential([_passes.FuseOps(), _passes.FuseTIR()])
    if not whole:
        return fusing(mod)
    bare = relax.BlockBuilder(mod.clone())
    stand_ins: dict[Hashable, tvm.ir.GlobalVar] = {}
    left_out: dict[tvm.ir.GlobalVar, tuple[tvm.ir.GlobalVar, dict[int, relax.Expr]]] = {}

    def leave_out(name: tvm.ir.GlobalVar, given: list[relax.Expr]) -> _Call:
        func = whole[name]
        scalars = {i: x for i, x in enumerate(given) if _is_symbol(func.params[i])}
        if (key := (name, identity(list(scalars.values())))) not in stand_ins:
            params = [param for param in func.params if not _is_symbol(param)]
            copy = tirx.PrimFunc(params, func.body, attrs=func.attrs)
            # Numbered, or the builder would take it for one that it has.
            stand_ins[key] = bare.add_func(copy.with_attr("copy", len(stand_ins)), name.name_hint)
            left_out[stand_ins[key]] = name, scalars
        return stand_ins[key], [x for i, x in enumerate(given) if i not in scalars]

    def give_back(stand_in: tvm.ir.GlobalVar, operands: list[relax.Expr]) -> _Call:
        name, scalars = left_out[stand_in]
        for index, scalar in scalars.items():
            operands.insert(index, scalar)
        return name, operands

    for name, func in functions(_with_calls(mod, whole, leave_out)):
        bare.update_func(name, func)
    fused = fusing(bare.get())
    for name, func in whole.items():
        fused[name] = func
    return _passes.DeadCodeElimination()(_with_calls(fused, left_out, give_back))


def fuse(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    steps = [
        _passes.ConvertToDataflow(1),  # only dataflow blocks are fused
        _passes.DeadCodeElimination(),
        _isolate_odd_kernels,
        _passes.AnnotateTIROpPattern(),
    ]
    with target:
        mod = _isolate_odd_fields(tvm.transform.Sequential(steps)(mod))
        return also_in_branches(_fuse_without_symbols, mod)
