"""What must stay in float32 whatever the samples say, and why. Every planner of precision asks."""

import collections
from collections.abc import Collection, Iterator

import tvm
from tvm import relax

from ..ir.bindings import all_bindings, functions
from ..ir.loops import loops_in
from ..ir.operators import qualified
from ..ir.tensor import op_name, tensor, tensors
from .growth import beyond_float16

_ANGLE = "it feeds a sine or a cosine, where a rounded angle is another angle"
_INDEX = "it feeds an index, which a rounding could change"
_SHAPE = "it feeds a shape, which a rounding could change"
_INTEGER = "it feeds a cast to an integer, which a rounding could change"
_BRANCH = "it feeds the condition of a branch, which a rounding could change"
_LOOP = "it feeds the condition of a loop, which a rounding could change"

# operators: the arguments in which a small error makes a large one, and the reason
_SENSITIVE = {
    name: entry
    for names, entry in {
        "sin cos tan": (slice(0, 1), _ANGLE),
        """take gather_elements gather_nd index_tensor index_put scatter_elements
        scatter_nd""": (slice(1, 2), _INDEX),
        "one_hot": (slice(0, 1), _INDEX),
        "dynamic_strided_slice": (slice(1, 4), _SHAPE),
        "tensor_to_shape nonzero unique": (slice(0, 1), _SHAPE),
    }.items()
    for name in qualified(names)
}
_READS_NO_VALUES = qualified("shape_of size eye_like ones_like zeros_like")


def _sensitive_operands(value: relax.Expr) -> Iterator[tuple[relax.Expr, str]]:
    if isinstance(value, relax.If):
        yield value.cond, _BRANCH
    elif (name := op_name(value)) in _SENSITIVE:
        arguments, reason = _SENSITIVE[name]
        yield from ((arg, reason) for arg in list(value.args)[arguments])
    # Bytes are left out: they are pixels or quantized values, where one step is an ordinary error.
    elif name == "relax.astype" and tensor(value).dtype.endswith(("int32", "int64")):
        yield from ((arg, _INTEGER) for arg in value.args if "float" in tensor(arg).dtype)


def sources_in(mod: tvm.IRModule) -> dict[relax.Expr, list[relax.Expr]]:
    """The variables whose values each one is computed from, across branches, calls and loops."""
    free_vars = relax.analysis.free_vars
    callees = dict(functions(mod))
    bindings = [binding for func in callees.values() for binding in all_bindings(func)]
    callees |= {b.var: b.value for b in bindings if isinstance(b.value, relax.Function)}
    sources = collections.defaultdict[relax.Expr, list[relax.Expr]](list)
    loops = loops_in(mod)
    for loop in loops.values():
        for param, x in [*zip(loop.step.params, loop.operands), *zip(loop.carried, loop.results)]:  # noqa: B905
            sources[param].extend(free_vars(x))
    for binding in bindings:
        value, own = binding.value, sources[binding.var]
        if binding.var in loops:
            own.extend(loops[binding.var].carried)
        elif isinstance(value, relax.TupleGetItem) and value.tuple_value in loops:
            own.append(loops[value.tuple_value].carried[value.index])
        elif isinstance(value, relax.If):
            own.extend([*free_vars(value.true_branch.body), *free_vars(value.false_branch.body)])
        elif isinstance(value, relax.Call) and (callee := callees.get(value.op)) is not None:
            own.extend(free_vars(callee.body.body))
            for param, arg in zip(callee.params, value.args, strict=True):
                sources[param].extend(free_vars(arg))
        elif op_name(value) not in _READS_NO_VALUES and tensors([binding.var]):
            own.extend(free_vars(value))
    return sources


def _needs_all_digits(mod: tvm.IRModule, exempt: Collection[relax.Var]) -> dict[relax.Var, str]:
    pending = collections.deque(
        (var, reason)
        for _, func in functions(mod)
        for binding in all_bindings(func)
        if binding.var not in exempt
        for operand, reason in _sensitive_operands(binding.value)
        for var in relax.analysis.free_vars(operand)
    )
    pending += [(loop.carried[0], _LOOP) for loop in loops_in(mod).values()]
    sources, found = sources_in(mod) if pending else {}, {}
    while pending:
        var, reason = pending.popleft()
        if var not in found:
            found[var] = reason
            pending += [(source, reason) for source in sources.get(var, ())]
    return found


def must_stay_wide(
    mod: tvm.IRModule,
    may_overflow: Collection[relax.Function] = (),
    exempt: Collection[relax.Var] = (),
) -> dict[relax.Var, str]:
    """The variables that must be computed from unrounded operands and weights, with the reason.

    In the functions of `may_overflow`, activations would have float16's range, and no samples vouch
    for them. What reads a value that nothing bounds is then included too. The variables in
    `exempt` ask nothing of their operands.
    """
    found = _needs_all_digits(mod, exempt)
    for func in may_overflow:
        found = beyond_float16(mod, func) | found
    return found
