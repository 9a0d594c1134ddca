"""Describes inputs and outputs, and holds the one check of a run's inputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import tvm
from tvm import relax

from ..errors import UnusualSizes, UserError, failing_with, is_internal, suggestion, summary
from ..ir.assertions import UNUSUAL_SIZES
from ..ir.tensor import Tensor

# One value for each input, in order or by name. A lone array serves a lone input.
Inputs: TypeAlias = Sequence[object] | Mapping[str, object] | np.ndarray
_ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Argument:
    """An input or an output, with the attributes of ONNX Runtime's NodeArg."""

    name: str
    dtype: str | None = None
    shape: list[int | str | None] | None = None  # a free extent is its name, if it has one

    @property
    def type(self) -> str:
        return f"tensor({_ONNX_TYPES.get(str(self.dtype), self.dtype or 'undefined')})"


def typed(told: Argument, ty: relax.Type) -> Argument:
    if not isinstance(ty, relax.TensorType):
        return Argument(told.name)
    tensor = Tensor.of(ty)
    extents: list[Any] = list(tensor.shape) if tensor.has_shape else [None] * ty.ndim
    names = told.shape
    if names is None or len(names) != len(extents):
        names = [e.name if isinstance(e, tvm.ir.Var) else None for e in extents]
    shape = [
        e if isinstance(e, int) else name if isinstance(name, str) else None
        for e, name in zip(extents, names, strict=True)
    ]
    return Argument(told.name, tensor.dtype or None, shape if ty.ndim >= 0 else None)


def require_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            hint = suggestion(str(name), known)
            raise UserError(f"the model has no {what} {name!r}, only {list(known)}{hint}")


def in_order(inputs: Inputs, wanted: Sequence[Argument]) -> list[object]:
    names = [each.name for each in wanted]
    if isinstance(inputs, Mapping):
        require_known(inputs, names, "input")
        if missing := [name for name in names if name not in inputs]:
            raise UserError(f"the inputs {missing} are missing. Pass an array for each.")
        return [inputs[name] for name in names]
    values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise UserError(
            f"the model takes {names}, but there are {len(values)} inputs. Pass an array for each."
        )
    return values


def _keeps_its_values(array: np.ndarray, dtype: np.dtype) -> bool:
    """A float may be rounded, but an integer is never truncated or wrapped."""
    if array.dtype.kind in "cOSU":
        return False
    with np.errstate(invalid="ignore"):
        return "float" in dtype.name or np.array_equal(array.astype(dtype), array)


def _has_shape(array: np.ndarray, wanted: Argument) -> bool:
    if wanted.shape is None or len(wanted.shape) != array.ndim:
        return wanted.shape is None
    for extent, got in zip(wanted.shape, array.shape, strict=True):
        if extent != got and isinstance(extent, int):
            return False
    return True


def checked_array(value: object, wanted: Argument, converts: bool = False) -> np.ndarray:
    """Lists and numbers take the input's type. Arrays and tensors do so only if `converts`."""
    if (
        type(value) is np.ndarray
        and wanted.dtype
        and value.dtype == wanted.dtype
        and _has_shape(value, wanted)
    ):
        return value  # quickly, since a language model has a hundred inputs at each step
    with failing_with(f"the input {wanted.name!r} is no array", "Pass a NumPy array."):
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    dtype = np.dtype(wanted.dtype or array.dtype.name)
    converts = converts or type(value) in (list, tuple, int, float, bool)
    has_type = array.dtype.name == dtype.name or (converts and _keeps_its_values(array, dtype))
    if not (has_type and _has_shape(array, wanted)):
        shape = array.shape if wanted.shape is None else wanted.shape
        raise UserError(
            f"the input {wanted.name!r} is {describe(array)}, but the model takes "
            f"{dtype.name}{list(shape)}. {'Reshape' if has_type else 'Convert'} it."
        )
    return array.astype(dtype, copy=False)


def describe(array: np.ndarray) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _disagreement(arrays: Sequence[np.ndarray], wanted: Sequence[Argument]) -> str | None:
    """Names a dynamic dimension that got two lengths, to explain a run that failed."""
    first: dict[str, tuple[int, str]] = {}
    for array, argument in zip(arrays, wanted, strict=True):
        for axis, (name, length) in enumerate(zip(argument.shape or (), array.shape, strict=False)):
            if isinstance(name, str):
                here = f"{length} at axis {axis} of {argument.name!r}"
                earlier, there = first.setdefault(name, (length, here))
                if earlier != length:
                    return f"the dimension {name!r} is {there}, but {here}"
    return None


def failure(error: Exception, arrays: Sequence[object], wanted: Sequence[Argument]) -> UserError:
    """What a run's error means to the caller. Our own run-time checks speak for themselves."""
    if isinstance(error, ValueError) and not is_internal(error):
        kind = UnusualSizes if UNUSUAL_SIZES in str(error) else UserError
        return kind(f"cannot run the model: {summary(error)}")
    pairs = [(a, x) for a, x in zip(arrays, wanted, strict=True) if isinstance(a, np.ndarray)]
    given = ", ".join(f"{x.name!r} is {describe(array)}" for array, x in pairs) or "it has no input"
    if isinstance(error, MemoryError) or "bad_alloc" in str(error):
        return UserError(
            f"the model needs more memory than there is ({given}). Give smaller inputs."
        )
    cause = _disagreement([a for a, _ in pairs], [x for _, x in pairs])
    return (UnusualSizes if cause else UserError)(
        f"cannot run the model: {cause or f'its operators do not accept these inputs ({given})'}. "
        "Give inputs of the sizes and values that the model was exported for."
    )
