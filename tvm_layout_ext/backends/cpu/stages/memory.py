"""Gives each tensor its memory, which must not grow with the number of sizes that were seen.

In each scope, tensors whose lives do not overlap take turns in a few blocks. The virtual machine
makes one tensor for each block and shape, so layers that repeat cost it nothing but their calls.
"""

import bisect
import collections
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from ....ir.bindings import functions, map_scopes, updated
from ....ir.extents import Extent, int64, shape_expr, symbols
from ....ir.tensor import op_name, tensor
from ..library import kernels_of
from .calls import bindings_of, explicit_calls

# The end of a tensor that more than kernels get to see. Its block is its own.
_NEVER = math.inf
# A tensor leaves a block that is this many times its size to larger ones.
_ROOMIEST = 16


class _Size(NamedTuple):
    formula: Extent  # of bytes
    hint: int
    # Hints compare only sizes that grow alike. Were `n * n` to share with `384 * n` because they
    # are alike at the hint, every block would end up with the square.
    growth: Hashable

    @staticmethod
    def of(var: relax.Var) -> "_Size":
        own = tensor(var)
        growth = collections.Counter(s for extent in own.shape for s in symbols(extent))
        formula = math.prod(own.shape) * own.itemsize
        return _Size(formula, own.nbytes, frozenset(growth.items()))


@dataclass(eq=False)
class _Block:
    growth: Hashable
    hint: int = 0
    formulas: dict[Hashable, Extent] = field(default_factory=dict)  # by the tensors' types

    def size(self) -> Extent:
        """TVM's pool reuses a block only for its own size, and never frees one. So a free size
        rounds up to a power of two; pages that are never touched cost nothing."""
        if not self.growth or not self.hint:  # an empty tensor may have free extents
            return self.hint
        # The highest bit of their union is the largest one's. TVM is slow on nested maxima.
        lasts = (tirx.max(int64(size - 1), int64(1)) for size in self.formulas.values())
        # TVM 0.26 takes a call directly inside a call for one of Relax, hence the casts.
        union = functools.reduce(lambda a, b: tirx.Cast("int64", a | b), lasts)
        return int64(1) << (64 - tirx.clz(union).astype("int64"))


def _viewed(binding: relax.Binding) -> relax.Expr | None:
    """The operand, if the binding only gives its memory another name."""
    value = binding.value
    if op_name(value) == "relax.reshape":
        return value.args[0]
    return value if isinstance(value, relax.Var) else None


def _ends(
    bindings: Sequence[relax.Binding], result: relax.Expr, kernels: Collection[relax.Expr]
) -> dict[relax.Expr, float]:
    """For each variable that is used, the position of the last use of it or of a view of it."""
    ends = dict.fromkeys(relax.analysis.free_vars(result), _NEVER)
    for position, binding in reversed(list(enumerate(bindings))):
        value = binding.value
        if isinstance(value, relax.Call) and value.op in kernels:
            for arg in value.args[:]:
                ends.setdefault(arg, position)
        elif (source := _viewed(binding)) is not None:
            ends[source] = max(ends.get(source, position), ends.get(binding.var, position))
        elif not _allocates(binding):
            ends |= dict.fromkeys(relax.analysis.free_vars(value), _NEVER)
    return ends


def _allocates(binding: relax.Binding) -> bool:
    return op_name(binding.value) == "relax.builtin.alloc_tensor" and tensor(binding.var).has_shape


def _take(idle: list[_Block], size: _Size) -> _Block:
    """The smallest that fits, or else one that has to grow. `idle` is sorted by size."""
    index = bisect.bisect_left(idle, size.hint, key=lambda block: block.hint)
    if index < len(idle) and idle[index].hint <= _ROOMIEST * size.hint:
        return idle.pop(index)
    return idle.pop(index - 1) if index else _Block(size.growth)


def _blocks(
    bindings: Sequence[relax.Binding], ends: dict[relax.Expr, float]
) -> dict[relax.Expr, _Block]:
    """For the tensors that the scope allocates, and the views of those that share a block."""
    blocks: dict[relax.Expr, _Block] = {}
    sizes: dict[Hashable, _Size] = {}
    idle = collections.defaultdict[Hashable, list[_Block]](list)
    ending = collections.defaultdict[float, list[_Block]](list)
    for position, binding in enumerate(bindings):
        var = binding.var
        if _allocates(binding):
            if (key := tvm_ffi.StructuralKey(var.ty)) not in sizes:
                sizes[key] = _Size.of(var)
            size, end = sizes[key], ends.get(var, position)
            blocks[var] = block = _take([] if end == _NEVER else idle[size.growth], size)
            block.hint, block.formulas[key] = max(block.hint, size.hint), size.formula
            ending[end].append(block)
        elif (source := _viewed(binding)) in blocks and ends[source] != _NEVER:
            blocks[var] = blocks[source]
        for block in ending.pop(position, ()):
            bisect.insort_left(idle[block.growth], block, key=lambda block: block.hint)
    return blocks


def _plan(kernels: Collection[relax.Expr], body: relax.SeqExpr) -> relax.SeqExpr:
    bindings = bindings_of(body)
    ends = _ends(bindings, body.body, kernels)
    blocks, planned = _blocks(bindings, ends), list[relax.Binding]()
    normalize, memory = relax.BlockBuilder().normalize, relax.op.memory

    def bound(name: str, call: relax.Call) -> relax.Var:
        call = normalize(call)
        planned.append(relax.VarBinding(relax.Var(name, call.ty), call))
        return planned[-1].var

    @functools.cache
    def storage(block: _Block) -> relax.Var:
        size = shape_expr([block.size()])
        return bound("storage", memory.alloc_storage(size, 0, "global", "uint8"))

    @functools.cache
    def view(block: _Block, ty: tvm_ffi.StructuralKey) -> relax.Var:
        shape, dtype = ty.key.shape, str(ty.key.dtype)
        return bound("alloc", memory.alloc_tensor(storage(block), 0, shape, dtype))

    for binding in bindings:
        var = binding.var
        if var in blocks and isinstance(binding, relax.VarBinding) and tensor(var).has_shape:
            planned.append(relax.VarBinding(var, view(blocks[var], tvm_ffi.StructuralKey(var.ty))))
        else:
            planned.append(binding)
    return relax.SeqExpr([relax.BindingBlock(planned)], body.body)


def plan_memory(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    passes = relax.transform
    after = [passes.Normalize(), passes.LowerAllocTensor(), passes.KillAfterLastUse()]
    with target:
        mod = explicit_calls(mod)
        plan = functools.partial(_plan, kernels_of(mod))
        mod = updated(mod, {name: map_scopes(func, plan) for name, func in functions(mod)})
        return tvm.transform.Sequential(after)(mod)
