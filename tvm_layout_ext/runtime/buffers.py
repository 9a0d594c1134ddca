"""Moves arrays into and out of the virtual machine, with a copy only where one is needed."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi

_ALIGNMENT = 64  # what kernels demand of their arguments
# A smaller array is copied, which takes less time than sharing it, and less memory than the
# whole pages that the virtual machine allocates.
_LEAST_SHARED_BYTES = 1 << 16


def _aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, "uint8")
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def can_share(array: np.ndarray) -> bool:
    flags = array.flags  # DLPack takes no read-only array
    return flags.c_contiguous and flags.writeable and not array.ctypes.data % _ALIGNMENT


class InputBuffer:
    """Aligned memory for one input, which serves again while its size stays about the same."""

    def __init__(self, may_share: bool) -> None:
        self._may_share = may_share
        self._array, self._tensor = np.empty(0, "V0"), None
        self._memory = np.empty(0, "uint8")

    def refilled(self, value: object) -> Any:
        """The tensor, if the value is small and like the last one, and so needs no check."""
        last = self._array
        is_alike = (
            type(value) is np.ndarray and value.shape == last.shape and value.dtype == last.dtype
        )
        if not is_alike or last.nbytes >= _LEAST_SHARED_BYTES:
            return None
        last[...] = value
        return self._tensor

    def tensor(self, array: np.ndarray) -> Any:
        # NumPy's DLPack knows no type of ml_dtypes, and gives an empty array odd strides.
        if array.dtype.isbuiltin == 2 or not array.size:
            return tvm.runtime.tensor(np.asarray(array, order="C"))
        if array.nbytes >= _LEAST_SHARED_BYTES and self._may_share and can_share(array):
            return tvm_ffi.from_dlpack(array)
        if array.shape != self._array.shape or array.dtype != self._array.dtype:
            # A cache grows at each step, so the memory has room to spare.
            if not array.nbytes <= self._memory.size <= max(2 * array.nbytes, _LEAST_SHARED_BYTES):
                self._memory = _aligned_bytes(array.nbytes * 5 // 4)
            fresh = np.ndarray(array.shape, array.dtype, self._memory)
            self._array, self._tensor = fresh, tvm_ffi.from_dlpack(fresh)
        self._array[...] = array
        return self._tensor


def flattened(result: Any) -> list[Any]:
    if type(result) is not tvm_ffi.Array:
        return [] if result is None else [result]
    fields = result[:]  # a slice takes half as many calls into TVM as a loop
    if tvm_ffi.Array in map(type, fields) or type(None) in map(type, fields):
        return [leaf for field in fields for leaf in flattened(field)]
    return fields


def to_array(result: Any, is_fresh: bool = False) -> np.ndarray:
    """`is_fresh` says that nothing else refers to the result's memory."""
    if not isinstance(result, tvm_ffi.Tensor):
        return np.asarray(result)
    try:
        array = np.from_dlpack(result)
    except (BufferError, RuntimeError):  # a type from ml_dtypes
        return result.numpy()
    keeps = is_fresh and array.nbytes >= _LEAST_SHARED_BYTES and array.flags.writeable
    return array if keeps else array.copy()
