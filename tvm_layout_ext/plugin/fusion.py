"""Keeps FuseOps from moving a kernel above the `match_cast` that defines one of its extents.

The pass orders its groups by the variables that they read, and overlooks the symbols.
"""

from collections.abc import Callable

import tvm
from tvm import relax

from ..ir.bindings import functions, scopes, set_apart, updated


def _defines_symbols(binding: relax.Binding) -> bool:
    if not isinstance(binding, relax.MatchCast):
        return False
    known = set(relax.analysis.tir_vars_in_type(binding.value.ty))
    return not known.issuperset(relax.analysis.definable_tir_vars_in_type(binding.ty))


def _dataflow_blocks(func: relax.Function) -> list[relax.DataflowBlock]:
    return [b for body in scopes(func) for b in body.blocks if isinstance(b, relax.DataflowBlock)]


def _is_at_risk(func: relax.Function) -> bool:
    return any(_defines_symbols(b) for block in _dataflow_blocks(func) for b in block.bindings[:-1])


def fuse_in_order(fuse: Callable[[tvm.IRModule], tvm.IRModule], mod: tvm.IRModule) -> tvm.IRModule:
    """What the pass gets right alone stays as it makes it."""
    fused, at_risk = fuse(mod), [(name, f) for name, f in functions(mod) if _is_at_risk(f)]
    if not at_risk or relax.analysis.check_well_formed(fused):
        return fused
    # Nothing moves out of a dataflow block.
    return fuse(updated(mod, {n: set_apart(mod, f, _defines_symbols) for n, f in at_risk}))
