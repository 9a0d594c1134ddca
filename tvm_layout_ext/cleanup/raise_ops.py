"""RaiseOps: importers' opaque kernels become Relax operators again."""

import functools
from collections.abc import Callable

import tvm
from tvm import relax

from ..compat import Constant
from ..ir.bindings import Scope, all_bindings, functions, rewrite_calls, updated
from ..ir.tensor import Tensor, op_name, provably_equal, tensor
from .recognize import Builder, recognize


def _is_index(expr: relax.Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType) and expr.ty.dtype in ("bool", "int32", "int64")


def _has_type(expr: relax.Expr, wanted: Tensor) -> bool:
    got = tensor(expr)
    is_alike = (got.rank, got.dtype) == (wanted.rank, wanted.dtype)
    return is_alike and all(map(provably_equal, got.shape, wanted.shape))


class _Raiser:
    def __init__(self, builder_of: Callable[[tvm.ir.GlobalVar], Builder | None]) -> None:
        self.builder_of = builder_of
        self.from_shapes: set[relax.Expr] = set()

    def __call__(self, call: relax.Call, scope: Scope) -> relax.Expr | None:
        name = op_name(call)
        if name == "relax.call_tir":
            return self._raise(call, scope)
        known = None
        if name == "relax.shape_of" and isinstance(call.args[0].ty.shape, relax.ShapeExpr):
            known = call.args[0].ty.shape
        elif any(arg in self.from_shapes for arg in call.args) and _is_index(call):
            # Importers wrap negative indices with the shape; a constant becomes one again.
            known = scope.constants.value(call)
        if known is not None:
            self.from_shapes.add(known)
        return known

    def _raise(self, call: relax.Call, scope: Scope) -> relax.Expr | None:
        if len(call.args) != 2 or not isinstance(call.ty, relax.TensorType):
            return None
        if (build := self.builder_of(call.args[0])) is None:
            return None

        def plain_scalar(arg: relax.Expr) -> relax.Expr:
            value = scope.constants.value(arg) if tensor(arg).rank == 0 else None
            return value if isinstance(value, Constant) else arg

        raised = scope.builder.normalize(build([plain_scalar(a) for a in call.args[1].fields]))
        return raised if _has_type(raised, tensor(call)) else None


def _hides_operators(func: relax.Function) -> bool:
    names = ("relax.call_tir", "relax.shape_of")
    return any(op_name(binding.value) in names for binding in all_bindings(func))


def raise_ops(mod: tvm.IRModule) -> tvm.IRModule:
    @functools.cache
    def builder_of(kernel: tvm.ir.GlobalVar) -> Builder | None:
        return recognize(mod[kernel])

    def called(module: tvm.IRModule) -> set[tvm.ir.GlobalVar]:
        return {v for _, func in functions(module) for v in relax.analysis.all_global_vars(func)}

    candidates = [(name, func) for name, func in functions(mod) if _hides_operators(func)]
    result = updated(mod, {n: rewrite_calls(mod, f, _Raiser(builder_of)) for n, f in candidates})
    if not result.same_as(mod):
        for kernel in called(mod) - called(result):
            if "global_symbol" not in (mod[kernel].attrs or {}):
                del result[kernel]
    return result
