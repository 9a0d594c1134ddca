"""The one policy for what is constant and what folds, and the values known at compile time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tvm
from tvm import relax, tirx

from ..compat import Constant, constant_data
from ..errors import Decline, UserError
from .elementwise import Element
from .evaluate import EVALUATED, evaluate, objects, typed
from .extents import Extent
from .operators import DEQUANTIZE_BLOCKS, RANDOM_KEY, qualified
from .requirements import index_limits
from .sizes import Sizes
from .tensor import op_name, tensor, tensors

# An array, a list for a tuple, or None for what cannot be computed.
Known: TypeAlias = "np.ndarray | list[Known] | list[np.ndarray] | None"

# A result of more elements folds only if it is not much larger than its operands.
_ALWAYS_FOLDED = 1 << 16
# The limit on all larger results together. Each may double the last, so no limit on one would do.
_FREE_BYTES, _BYTES_PER_BYTE = 128 << 20, 64
# Shapes, bounds and paddings are short. No longer tensor is followed symbolically.
_MOST_SYMBOLS = 64
# Quantized weights stay narrow; external code generators look for them too.
_NEVER_FOLDED = {"relax.dequantize", DEQUANTIZE_BLOCKS}
# Where NumPy declines one of these, the call is still valid.
_FOLDED_BY_TVM_TOO = set(qualified("arange max min prod sum"))


def to_numpy(constant: relax.Expr) -> np.ndarray:
    return constant_data(constant).numpy()


def from_numpy(array: np.ndarray | np.generic) -> relax.Expr:
    if not np.size(array):  # a library that holds an empty constant does not load
        return relax.BlockBuilder().normalize(relax.op.zeros(array.shape, array.dtype.name))
    return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))


def is_literal(expr: relax.Expr) -> bool:
    if isinstance(expr, relax.Tuple):
        return all(map(is_literal, expr.fields))
    if isinstance(expr, relax.ShapeExpr):
        return all(map(is_literal, expr.values))
    return isinstance(expr, Constant | tirx.IntImm | tirx.FloatImm)


def keeps_constant(call: relax.Expr) -> bool:
    """Whether the result of a call on constants counts as a constant, and so costs no time."""
    results = tensors([call]) if op_name(call) not in ("", RANDOM_KEY) else []
    if not results or not all(result.is_static for result in results):
        return False
    elements = sum(result.elements for result in results)
    if elements > _ALWAYS_FOLDED and elements > 2 * sum(t.elements for t in tensors(call.args)):
        return False
    return not relax.analysis.contains_impure_call(call)


def _fold_with_tvm(call: relax.Call) -> np.ndarray | None:
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        with builder.dataflow():
            result = builder.emit_output(call)
        builder.emit_func_output(result)
    try:
        folded = relax.transform.FoldConstant()(builder.get())["main"].body.body
    except tvm.error.InternalError:  # a later stage may still lower it
        return None
    return to_numpy(folded) if isinstance(folded, Constant) else None


def _literal(value: Known) -> relax.Expr:
    if isinstance(value, list):
        return relax.Tuple(list(map(_literal, value)))
    return from_numpy(np.asarray(value))


def _is_numeric(value: Known) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return value is not None and value.dtype != object


def _is_short(expr: relax.Expr) -> bool:
    return all(t.is_static and t.elements <= _MOST_SYMBOLS for t in tensors([expr]))


def _parts(expr: relax.Expr) -> list[relax.Expr]:
    if isinstance(expr, relax.Call):
        return list(expr.args)
    if isinstance(expr, relax.TupleGetItem):
        return [expr.tuple_value]
    return list(expr.fields) if isinstance(expr, relax.Tuple) else []


class Constants:
    """Evaluates, on request, the variables that depend only on constants and on extents."""

    def __init__(self, sizes: Sizes | None = None) -> None:
        self.sizes = Sizes() if sizes is None else sizes
        self._spare_bytes = _FREE_BYTES
        self._counted: set[relax.Expr] = set()  # constants that earn no more of those
        self._constant: set[relax.Var] = set()
        self._pending: dict[relax.Var, relax.Expr] = {}
        self._values: dict[relax.Var, Known] = {}

    def record(self, var: relax.Var, value: relax.Expr) -> None:
        """Call for each binding, in order."""
        self.sizes.add(var)
        if self.is_constant(value):
            self._constant.add(var)
        elif (isinstance(value, relax.Call) and op_name(value) not in EVALUATED) or not _is_short(
            var
        ):
            return
        self._pending[var] = value

    def learn(self, var: relax.Expr, values: Sequence[Element]) -> None:
        """Record the symbols that were given to the elements of a short tensor."""
        self._values[var] = objects(values).reshape(tensor(var).fixed_shape)

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """What is learnt in a branch, of symbols and of extents, does not hold after it."""
        known = dict(self._values), self.sizes.copy()
        try:
            yield
        finally:
            self._values, self.sizes = known

    def is_constant(self, expr: relax.Expr) -> bool:
        if isinstance(expr, relax.Tuple | relax.TupleGetItem):
            return all(map(self.is_constant, _parts(expr)))
        if isinstance(expr, relax.Call):
            return all(map(self.is_constant, expr.args)) and keeps_constant(expr)
        return expr in self._constant or is_literal(expr)

    def array(self, expr: relax.Expr) -> np.ndarray | None:
        """The numbers in a tensor, if all are known."""
        value = self._value(expr)
        return value if isinstance(value, np.ndarray) and _is_numeric(value) else None

    def elements(self, expr: relax.Expr) -> list[Element] | None:
        """Those of a short tensor: each a number, a symbolic expression, or None if unknown."""
        value = self._value(expr)
        return value.ravel().tolist() if isinstance(value, np.ndarray) else None

    def extents(self, expr: relax.Expr) -> list[Extent] | None:
        """The elements of a short tensor, if none can be negative."""
        values = self.elements(expr) or [None]
        known: list[Extent] = [
            v for v in values if v is not None and not isinstance(v, float) and v in self.sizes
        ]
        return known if len(known) == len(values) else None

    def fold(self, call: relax.Call) -> relax.Expr:
        """The literal that takes the place of a call. Raises Decline."""
        if op_name(call) in _NEVER_FOLDED:
            raise Decline("quantized weights stay narrow")
        if not all(map(is_literal, call.args)) or not keeps_constant(call):
            raise Decline("its result is no constant")
        if any(result.is_empty for result in tensors([call])):
            raise Decline("no constant is empty")
        if not _is_numeric(value := self._compute(call)):
            raise Decline("it cannot be computed ahead of time")
        literal = _literal(value)
        self._counted.update(_parts(literal) or [literal])
        return literal

    def _spend(self, call: relax.Call) -> None:
        size = sum(t.nbytes for t in tensors([call]) if t.is_static and t.elements > _ALWAYS_FOLDED)
        self._spare_bytes -= size
        if self._spare_bytes < 0:
            raise UserError(
                f"the model computes more from its constants than {_FREE_BYTES >> 20} MiB and "
                f"{_BYTES_PER_BYTE} times their size. Store the results as weights."
            )

    def _value(self, expr: relax.Expr) -> Known:
        stack = self._missing(expr)  # no recursion, since chains are as long as the graph
        while stack:
            if missing := self._missing(self._pending[stack[-1]]):
                stack += missing
            elif (var := stack.pop()) not in self._values:
                self._values[var] = self._compute(self._pending[var])
        return self._compute(expr)

    def _missing(self, expr: relax.Expr) -> list[relax.Var]:
        if isinstance(expr, relax.Var):
            return [expr] if expr in self._pending and expr not in self._values else []
        return [var for part in _parts(expr) for var in self._missing(part)]

    def _compute(self, expr: relax.Expr) -> Known:
        value = self._apply(expr)
        if value is None and isinstance(expr.ty, relax.TensorType) and _is_short(expr):
            return np.full(tensor(expr).fixed_shape, None)
        return value

    def _apply(self, expr: relax.Expr) -> Known:
        if isinstance(expr, Constant):
            if expr not in self._counted:
                self._counted.add(expr)
                self._spare_bytes += _BYTES_PER_BYTE * tensor(expr).nbytes
            return to_numpy(expr)
        if isinstance(expr.ty, relax.ShapeType) and expr.ty.values is not None:
            return typed(objects(expr.ty.values), "int64")
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return np.asarray(expr.value).astype(str(expr.ty))
        if isinstance(expr, relax.Var):
            return self._values.get(expr)
        parts = list(map(self._compute, _parts(expr)))
        if isinstance(expr, relax.TupleGetItem):
            return None if parts[0] is None else parts[0][expr.index]
        if any(part is None for part in parts):
            return None
        if not op_name(expr):
            return parts if isinstance(expr, relax.Tuple) else None
        self._spend(expr)
        if op_name(expr) in EVALUATED and all(t.is_static for t in tensors([expr])):
            try:
                return evaluate(expr, parts, self.sizes)
            except Decline:
                if op_name(expr) not in _FOLDED_BY_TVM_TOO:
                    return None
        if not _is_numeric(parts) or not keeps_constant(expr):
            return None
        # TVM's kernel would read foreign memory; the compiled model reports the index.
        if (indexing := index_limits(expr)) and not indexing.admits(
            np.asarray(parts[indexing.argument])
        ):
            return None
        pairs = zip(expr.args, parts, strict=True)
        args = [arg if is_literal(arg) or not tensors([arg]) else _literal(v) for arg, v in pairs]
        return _fold_with_tvm(relax.Call(expr.op, args, expr.attrs, expr.ty_args, ret_ty=expr.ty))
