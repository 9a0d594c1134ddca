"""Graph rewrites that come before and between the conversions, and the sets they run in."""

from collections.abc import Sequence

import tvm
from tvm import relax

from ..ir.bindings import functions
from ..ir.calls import inline_calls, sparing_offloaded
from ..ir.invariants import hoist_invariants, sink_constants
from ..plugin.own_kernels import raise_own_operators
from ..precision.quantized import formats_in
from .driver import rewrite
from .patterns import Rewrite, quiet
from .rewrites import (
    attention,
    blocks,
    compounds,
    folding,
    norms,
    quantized,
    raising,
    shapes,
    slices,
    sums,
)

# What a back end adds depends on who will lower the result.
FOR_OUR_KERNELS = (*attention.REWRITES, *sums.REWRITES)
FOR_PLAIN_TVM = (*attention.PLAIN_REWRITES, *sums.REWRITES)


def raise_ops(mod: tvm.IRModule) -> tvm.IRModule:
    def called(module: tvm.IRModule) -> set[tvm.ir.GlobalVar]:
        callers = (f for f in module.functions.values() if isinstance(f, relax.Function))
        return {name for func in callers for name in relax.analysis.all_global_vars(func)}

    if not any(raising.hides_operators(func) for _, func in functions(mod)):
        return mod
    result = rewrite(mod, raising.rewrites(mod))
    if not result.same_as(mod):
        for kernel in called(mod) - called(result):
            if "global_symbol" not in (mod[kernel].attrs or {}):
                del result[kernel]
    return result


def simplify_slices(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, slices.REWRITES)


def fold_constants(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, [folding.fold])


def _canonical(mod: tvm.IRModule) -> tvm.IRModule:
    return sparing_offloaded(relax.transform.CanonicalizeBindings(), mod)


def _without_dead_code(mod: tvm.IRModule) -> tvm.IRModule:
    return sparing_offloaded(relax.transform.DeadCodeElimination(), mod)


def tidy(mod: tvm.IRModule) -> tvm.IRModule:
    """Fold what a conversion did to the weights."""
    return _without_dead_code(fold_constants(_canonical(mod)))


def simplify(mod: tvm.IRModule, of_target: Sequence[Rewrite] = FOR_OUR_KERNELS) -> tvm.IRModule:
    """All the rewrites that hold on any target together, with those of one back end."""
    # Dead code would count as a reader.
    mod = _without_dead_code(_canonical(sink_constants(inline_calls(raise_own_operators(mod)))))
    rewrites = [
        folding.fold,
        *raising.rewrites(mod),
        *quiet([*slices.REWRITES, *shapes.REWRITES]),
        *norms.REWRITES,
        *compounds.REWRITES,
        *of_target,
        *quantized.REWRITES,
        *blocks.REWRITES,
    ]
    return tidy(hoist_invariants(rewrite(mod, rewrites)))


def rewrite_quantized(mod: tvm.IRModule, rewrites: Sequence[Rewrite]) -> tvm.IRModule:
    """A module that has no 8-bit tensor is not even swept."""
    return rewrite(mod, rewrites) if any(each.is_byte for each in formats_in(mod)) else mod


def copy_before_dequantizing(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite_quantized(mod, quantized.COPY_REWRITES)
