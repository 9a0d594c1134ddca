"""Values that are known at compile time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..compat import Constant, constant_data
from .tensor import op_name, plain, tensor


def to_numpy(constant: relax.Expr) -> np.ndarray:
    return constant_data(constant).numpy()


def from_numpy(array: Any) -> relax.Expr:
    return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))


def _reshape(call: relax.Call, x: np.ndarray, *_: Any) -> np.ndarray:
    return x.reshape(tensor(call).shape)


def _ufunc(name: str) -> Callable[..., Any]:
    return lambda _, *args: getattr(np, name)(*args)


def _take(call: relax.Call, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    mode = "clip" if call.attrs.mode == "clip" else "wrap"
    return x.take(indices, call.attrs.axis, mode=mode)  # type: ignore[call-overload]


# TVM's FoldConstant compiles a kernel for each operator and shape, which takes seconds for the
# weights of one model. NumPy does the operators that importers apply to constants.
_NUMPY: dict[str, Callable[..., Any]] = {
    "astype": lambda _, x: x,
    "broadcast_to": lambda call, x, _: np.broadcast_to(x, tensor(call).shape),
    "permute_dims": lambda call, x: x.transpose(call.attrs.axes and list(call.attrs.axes)),
    "shape_to_tensor": lambda _, shape: np.array(shape),
    "take": _take,
    "tile": lambda call, x: np.tile(x, list(call.attrs.repeats)),
    "divide": lambda _, a, b: a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b,
    **dict.fromkeys(("reshape", "expand_dims", "squeeze", "flatten"), _reshape),
    **{name: _ufunc(name) for name in ("abs", "add", "subtract", "multiply", "sqrt", "arange")},
    **{name: _ufunc(name) for name in ("isnan", "less", "where")},
}


def _python_value(arg: relax.Expr) -> Any:
    if isinstance(arg, Constant):
        return to_numpy(arg)
    return list(map(plain, arg.values)) if isinstance(arg, relax.ShapeExpr) else arg.value


def _fold_with_tvm(call: relax.Call) -> relax.Expr | None:
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        with builder.dataflow():
            result = builder.emit_output(call)
        builder.emit_func_output(result)
    folded = relax.transform.FoldConstant()(builder.get())["main"].body.body
    return folded if isinstance(folded, Constant) else None


def _is_literal(expr: relax.Expr) -> bool:
    if isinstance(expr, relax.Tuple):
        return all(map(_is_literal, expr.fields))
    if isinstance(expr, relax.ShapeExpr):
        return all(map(_is_literal, expr.values))
    return isinstance(expr, Constant | tvm.tirx.IntImm | tvm.tirx.FloatImm)


def _is_foldable(expr: relax.Expr) -> bool:
    return (
        bool(op_name(expr))
        and isinstance(expr.ty, relax.TensorType)
        and tensor(expr).is_static
        and not relax.analysis.contains_impure_call(expr)
    )


def fold(call: relax.Expr) -> relax.Expr | None:
    """The constant that an operator gives when all its arguments are literal."""
    if not _is_foldable(call) or not all(map(_is_literal, call.args)):
        return None
    compute = _NUMPY.get(op_name(call).removeprefix("relax."))
    if compute is None:
        return _fold_with_tvm(call)
    with np.errstate(all="ignore"):
        result = compute(call, *map(_python_value, call.args))
        return from_numpy(np.asarray(result).astype(tensor(call).dtype, copy=False))


class Constants:
    """Evaluates, on request, the variables that depend on constants alone."""

    def __init__(self) -> None:
        self._pending: dict[relax.Var, relax.Expr] = {}
        self._values: dict[relax.Var, relax.Expr | None] = {}

    def record(self, var: relax.Var, value: relax.Expr) -> None:
        """Call for each binding, in order."""
        if self.is_constant(value):
            self._pending[var] = value

    def is_constant(self, expr: relax.Expr) -> bool:
        if isinstance(expr, relax.Tuple):
            return all(map(self.is_constant, expr.fields))
        if op_name(expr):
            return all(map(self.is_constant, expr.args)) and _is_foldable(expr)
        return expr in self._pending or _is_literal(expr)

    def value(self, expr: relax.Expr) -> relax.Expr | None:
        """`expr` as a literal, if it has one."""
        if not self.is_constant(expr):
            return None
        stack = list(relax.analysis.free_vars(expr))
        while stack:
            var = stack[-1]
            needed = [
                v for v in relax.analysis.free_vars(self._pending[var]) if v not in self._values
            ]
            if needed:
                stack += needed
            elif stack.pop() not in self._values:
                self._values[var] = self._evaluate(self._pending[var])
        return self._evaluate(expr)

    def array(self, expr: relax.Expr) -> np.ndarray | None:
        value = self.value(expr)
        return to_numpy(value) if isinstance(value, Constant) else None

    def _evaluate(self, expr: relax.Expr) -> relax.Expr | None:
        if not isinstance(expr, relax.Call | relax.Tuple):
            return self._values.get(expr, expr)
        is_call = isinstance(expr, relax.Call)
        parts = [self._evaluate(part) for part in (expr.args if is_call else expr.fields)]
        if any(part is None for part in parts):
            return None
        if not is_call:
            return relax.Tuple(parts)
        return fold(relax.Call(expr.op, parts, expr.attrs, expr.ty_args, ret_ty=expr.ty))
