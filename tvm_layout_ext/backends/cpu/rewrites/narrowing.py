"""16 bits on a CPU, which computes in float32 anyway: weights are narrow, and little is cast."""

from collections.abc import Mapping

import tvm
from tvm import relax
from tvm.target import Target

from ....compat import Constant, replace_attrs
from ....ir.bindings import all_bindings, functions
from ....ir.constants import from_numpy, to_numpy
from ....ir.operators import PRODUCTS
from ....ir.tensor import tensor
from ....precision import ranges
from ....precision.wide import must_stay_wide
from ....simplify.builder import Builder
from ....simplify.driver import rewrite
from ....simplify.patterns import Op, Rewrite, replaces, require, with_args
from ..machine import Machine
from ..ops import narrow_attention
from .widening import shares_data

# A table of shorter rows may hold numbers that must stay exact, and takes little memory.
_LEAST_EMBEDDING = 32


def _exact_operands(mod: tvm.IRModule, kept: Mapping[relax.Var, str]) -> dict[relax.Expr, str]:
    """The operands that must not be rounded, with the reason."""
    wide = {**must_stay_wide(mod), **kept}
    return {
        arg: wide[binding.var]
        for _, func in functions(mod)
        for binding in all_bindings(func)
        if binding.var in wide and isinstance(binding.value, relax.Call)
        for arg in binding.value.args
    }


def rewrites(
    mod: tvm.IRModule, dtype: str, kept: Mapping[relax.Var, str], target: Target | None
) -> list[Rewrite]:
    exact = _exact_operands(mod, kept)

    def narrowed(graph: Builder, weight: relax.Expr) -> relax.Expr:
        require(isinstance(weight, Constant) and tensor(weight).dtype == "float32", "no weight")
        require(weight not in exact, exact.get(weight, ""))

        def make() -> relax.Expr:
            values = to_numpy(weight)
            largest = ranges.largest_magnitude(values)
            is_lost = ranges.overflows(largest, dtype) or ranges.vanishes(largest, dtype)
            require(not is_lost, f"it leaves the range of {dtype}")
            return from_numpy(values.astype(dtype))

        return graph.once(("narrowed", weight), make)

    @replaces(Op(" ".join(PRODUCTS), "data", "weight"))
    def narrow_weight(
        graph: Builder, call: relax.Call, data: relax.Expr, weight: relax.Expr
    ) -> relax.Expr:
        require(tensor(call).dtype == "float32" and shares_data(call), "its weight is small")
        attrs = replace_attrs(call.attrs, out_dtype="float32")
        return relax.Call(call.op, [data, narrowed(graph, weight)], attrs)

    @replaces(Op("take", "table"))
    def narrow_embedding(graph: Builder, call: relax.Call, table: relax.Expr) -> relax.Expr:
        is_rows = table.ty.ndim == 2 and tensor(table).is_static and call.attrs.axis in (0, -2)
        require(is_rows and tensor(table).shape[1] >= _LEAST_EMBEDDING, "it is no embedding")
        return relax.op.astype(with_args(call, [narrowed(graph, table), call.args[1]]), "float32")

    @replaces(Op(narrow_attention.OPERATORS))
    def round_attention(_: Builder, call: relax.Call) -> relax.Expr:
        require(tensor(call).dtype == "float32", "it is narrow already")
        q, k, v, *masks = call.args
        require(q not in exact, exact.get(q, ""))
        pays = target and narrow_attention.narrow_kernel(Machine.of(target), call)
        require(pays, "it is as fast in float32")
        rounded = [relax.op.astype(x, dtype) for x in (q, k, v)]
        return relax.op.astype(with_args(call, [*rounded, *masks]), "float32")

    return [narrow_weight, narrow_embedding, *[round_attention] * (dtype == "bfloat16")]


def narrow_weights(
    mod: tvm.IRModule,
    dtype: str,
    kept: Mapping[relax.Var, str] | None = None,
    target: Target | None = None,
) -> tvm.IRModule:
    return rewrite(mod, rewrites(mod, dtype, kept or {}, target))
