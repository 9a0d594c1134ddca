"""Tensor types as plain Python values."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from ..compat import Analyzer

# An int, a symbolic expression, or None where the type gives only a rank.
Extent = Any

# What a symbolic extent counts as wherever sizes are compared.
NOMINAL_EXTENT = 32
LARGEST_EXTENT = 2**40


class Tensor(NamedTuple):
    rank: int  # -1 if unknown
    shape: tuple[Extent, ...]
    dtype: str

    @staticmethod
    def of(ty: relax.TensorType) -> "Tensor":
        shape, rank = ty.shape, ty.ndim
        known = isinstance(shape, relax.ShapeExpr)
        extents = tuple(map(plain, shape.values)) if known else (None,) * rank
        return Tensor(rank, extents, "" if ty.dtype is None else str(ty.dtype))

    @property
    def has_shape(self) -> bool:
        return self.rank >= 0 and all(extent is not None for extent in self.shape)

    @property
    def is_static(self) -> bool:
        return self.rank >= 0 and all(isinstance(extent, int) for extent in self.shape)

    @property
    def is_empty(self) -> bool:
        return any(equals(extent, 0) for extent in self.shape)

    @property
    def elements(self) -> int:
        return estimate_elements(self.shape)

    @property
    def itemsize(self) -> int:
        return tvm.DataType(self.dtype or "float32").itemsize

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize

    def __str__(self) -> str:
        extents = ", ".join("?" if extent is None else str(extent) for extent in self.shape)
        return f"{self.dtype}[{extents}]"


def tensor(expr: relax.Expr) -> Tensor:
    return Tensor.of(expr.ty)


def tensor_types(ty: relax.Type) -> Iterator[relax.TensorType]:
    """The tensors in a type, with tuples flattened."""
    if isinstance(ty, relax.TensorType):
        yield ty
    elif isinstance(ty, relax.TupleType):
        for field in ty.fields:
            yield from tensor_types(field)


def tensors(exprs: Iterable[relax.Expr]) -> list[Tensor]:
    return [Tensor.of(ty) for expr in exprs for ty in tensor_types(expr.ty)]


def op_name(expr: relax.Expr) -> str:
    """The operator that `expr` calls, or "" if it is anything else."""
    if isinstance(expr, relax.Call) and isinstance(op := expr.op, tvm.ir.Op):
        return op.name
    return ""


def permutation(call: relax.Call) -> list[int]:
    """The axes of a permute_dims, spelled out."""
    axes = range(call.ty.ndim)
    return [axes[axis] for axis in (axes[::-1] if call.attrs.axes is None else call.attrs.axes)]


def plain(extent: Extent) -> Extent:
    return extent.value if isinstance(extent, tirx.IntImm) else extent


def equals(extent: Extent, number: int) -> bool:
    return isinstance(extent, int) and extent == number


def provably_equal(a: Extent, b: Extent) -> bool:
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return a is not None and b is not None and Analyzer().can_prove_equal(int64(a), int64(b))


def int64(value: Any) -> tvm.ir.Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def substitute(expr: Any, values: dict[tvm.ir.Var, Any]) -> Any:
    new = {var: int64(value) for var, value in values.items()}
    new = {var: value if value.ty == var.ty else value.astype(var.ty) for var, value in new.items()}
    return tvm_ffi.structural_map(expr, (tvm.ir.Var, lambda var: new.get(var, var)))


def estimate_elements(shape: Iterable[Extent], known: dict[tvm.ir.Var, int] | None = None) -> int:
    return math.prod(_estimate(extent, known or {}) for extent in shape)


def _estimate(extent: Extent, known: dict[tvm.ir.Var, int]) -> int:
    if extent is not None and not isinstance(extent, int):
        nominal = {s: known.get(s, NOMINAL_EXTENT) for s in tirx.analysis.undefined_vars(extent)}
        extent = plain(Analyzer().simplify(substitute(extent, nominal)))
        return max(extent, 1) if isinstance(extent, int) else NOMINAL_EXTENT
    return NOMINAL_EXTENT if extent is None else extent
