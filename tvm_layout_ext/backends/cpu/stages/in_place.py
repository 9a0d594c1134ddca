"""A twin of a function that writes a step's keys and values into the caches that it is given.

It shares the function's kernels and weights. A session calls it only if its caller has bound one
buffer as both past and present.
"""

import collections
from collections.abc import Iterator

import tvm
from tvm import relax, te, tirx
from tvm.ir import Expr, Var
from tvm.target import Target

from ....compat import Block, BlockRealize
from ....ir.bindings import all_bindings, functions
from ....ir.extents import int64
from ....ir.tensor import op_name, tensor
from ....kernel import emit
from ....plugin.ops.cache import WRITES_CACHE
from ....runtime.sharing import CACHES, in_place_name
from .calls import bindings_of

_EXPONENT = tirx.const(0x7F800000, "int32")


def _kernel(dtype: str) -> tirx.PrimFunc:
    batch, heads, slots, count, features = (te.var("n", "int64") for _ in range(5))
    cache, new, starts, used = params = [
        tirx.decl_buffer(shape, own, "operand", layout=None)
        for shape, own in [
            ([batch, heads, slots, features], dtype),
            ([batch, heads, count, features], dtype),
            ([batch, int64(1)], "int64"),
            ([], "int64"),
        ]
    ]

    def one_head(b: Expr, head: Expr) -> tirx.Stmt:
        def copy(i: Expr, d: Expr) -> tirx.Stmt:
            return emit.store(cache, [b, head, start + i, d], new[b, head, i, d])

        def clean(i: Expr, d: Expr) -> tirx.Stmt:
            at = [b, head, start + count + i, d]
            bits = tirx.reinterpret("int32", emit.load(cache, at).astype("float32"))
            is_not_finite = tirx.EQ(bits & _EXPONENT, _EXPONENT)
            return emit.when([is_not_finite], emit.store(cache, at, tirx.const(0, dtype)))

        start = tirx.max(starts[b, 0], int64(0))
        copies = [tirx.min(count, slots - start), features]
        unwritten = [tirx.min(used[()], slots) - start - count, features]
        return emit.sequence(
            [emit.loops(copies, lambda at: copy(*at)), emit.loops(unwritten, lambda at: clean(*at))]
        )

    body = emit.loops([batch, heads], lambda at: one_head(*at))
    root = BlockRealize([], True, Block([], [], [], "root", body))
    return tirx.PrimFunc(params, root).with_attr("tirx.is_scheduled", True)


def _caches(mod: tvm.IRModule, func: relax.Function) -> dict[Var, tuple[int, int]]:
    """The outputs that are an input with new slots, if nothing else reads that input."""
    values = {binding.var: binding.value for binding in all_bindings(func)}
    result = func.body.body
    reads = (x for value in (*values.values(), result) for x in relax.analysis.free_vars(value))
    readers, result = collections.Counter(reads), values.get(result, result)
    inputs = {param: index for index, param in enumerate(func.params) if readers[param] == 1}
    outputs = list(result.fields) if isinstance(result, relax.Tuple) else []
    if not all(isinstance(x.ty, relax.TensorType) for x in outputs):
        return {}
    return {
        var: (inputs[call.args[1][0]], index)
        for index, var in enumerate(outputs)
        if op_name(call := values.get(var, var)) == "relax.call_tir"
        and WRITES_CACHE in (mod[call.args[0]].attrs or {})
        and call.args[1][0] in inputs
    }


def _twin(builder: relax.BlockBuilder, func: relax.Function, name: str) -> relax.Function:
    func = relax.utils.copy_with_new_vars(func)
    caches = _caches(builder.get(), func)
    kernels = {
        dtype: builder.add_func(_kernel(dtype), "write_cache_in_place")
        for dtype in dict.fromkeys(tensor(var).dtype for var in caches)
    }

    def rewritten(binding: relax.Binding) -> Iterator[relax.Binding]:
        if (var := binding.var) not in caches:
            yield binding
            return
        past, new, starts, _, used = binding.value.args[1].fields[:5]
        # The view fails, before anything is written, unless the past has all the slots.
        yield relax.VarBinding(var, builder.normalize(relax.op.reshape(past, var.ty.shape)))
        call = builder.normalize(kernels[tensor(var).dtype](var, new, starts, used))
        yield relax.VarBinding(relax.Var("written", call.ty), call)

    bindings = [new for old in bindings_of(func.body) for new in rewritten(old)]
    body = relax.SeqExpr([relax.BindingBlock(bindings)], func.body.body)
    twin = relax.Function(func.params, body, func.ret_ty, False, func.attrs)
    return twin.with_attr({"global_symbol": name, CACHES: list(caches.values())})


def add_twins(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    if not any(WRITES_CACHE in (func.attrs or {}) for func in mod.functions.values()):
        return mod
    plain = [relax.transform.ToNonDataflow(), relax.transform.CanonicalizeBindings()]
    builder = relax.BlockBuilder((mod := tvm.transform.Sequential(plain)(mod)).clone())
    for name, func in functions(mod):
        if "global_symbol" in func.attrs and _caches(mod, func):
            own = in_place_name(name.name_hint)
            builder.add_func(_twin(builder, func, own), own)
    return builder.get()
