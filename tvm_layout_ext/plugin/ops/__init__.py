"""Operators of our own, for what Relax lacks. Each file has one: its call, type and lowering."""

import tvm
from tvm import relax
from tvm.target import Target

from ...errors import UserError
from ...ir.bindings import all_bindings, functions
from ...ir.tensor import op_name
from . import blocks, cache, lookup, random_key, recurrent, suppression

_FILES = {file.NAME: file for file in (blocks, cache, lookup, random_key, recurrent, suppression)}
# These are formulas, which any target can schedule.
PORTABLE = blocks.NAME, cache.NAME


def _require_kernel(name: str, target: Target | None, error: type[ValueError] = UserError) -> None:
    """Theirs run on a CPU, which cannot read another device's memory."""
    if (
        name in _FILES
        and name not in PORTABLE
        and target is not None
        and target.kind.name != "llvm"
    ):
        raise error(
            f"the model has {_FILES[name].DESCRIPTION}, for which there is no {target.kind.name} "
            "kernel. Compile it for a CPU, or for a GPU with tvm_layout_ext.compile."
        )


def require_kernels(mod: tvm.IRModule, target: Target) -> None:
    for _, func in functions(mod):
        for binding in all_bindings(func):
            _require_kernel(op_name(binding.value), target)


def _lower(bb: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    # On its way out of TVM's pass, a subclass would become a RuntimeError.
    _require_kernel(op_name(call), Target.current(allow_none=True), ValueError)
    return _FILES[op_name(call)].lower(bb, call)


OPERATORS = {
    name: {"FInferType": file.infer_type, "FLegalize": _lower, "FPurity": True}
    for name, file in _FILES.items()
}
