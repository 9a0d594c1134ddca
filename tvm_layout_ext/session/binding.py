"""`OrtValue` and `IOBinding`, with ONNX Runtime's methods. Its own OrtValues are taken too."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import UserError
from ..runtime.arguments import Argument, describe, require_known
from ..runtime.buffers import can_share

# By their numbers in ONNX's TensorProto.
_ELEMENT_TYPES = """void float32 uint8 int8 uint16 int16 int32 int64 str bool float16 float64
    uint32 uint64 complex64 complex128 bfloat16""".split()


class OrtValue:
    """A tensor on the CPU, which shares its memory with a NumPy array."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def numpy(self) -> np.ndarray:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return Argument("", self._array.dtype.name).type

    def element_type(self) -> int:
        return _ELEMENT_TYPES.index(self._array.dtype.name)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def has_value(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, array: np.ndarray) -> None:
        np.copyto(self._array, array.reshape(self._array.shape), "equiv")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return (np.array if copy else np.asarray)(self._array, dtype)

    def __dlpack__(self, **options: Any) -> object:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def _require_cpu(name: str, device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UserError(f"{name!r} is bound to {device_type!r}. Bind it to 'cpu'.")


def _memory(element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """The caller's own, which it keeps alive."""
    dtype = np.dtype(_ELEMENT_TYPES[element_type] if type(element_type) is int else element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))


def _memory_of(bound: Any) -> np.ndarray:
    return _memory(bound.element_type(), bound.shape(), bound.data_ptr()).numpy()


class IOBinding:
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._input_names, self._output_names = inputs, outputs
        self.inputs: dict[str, object] = {}
        # Where each output goes; None asks for new memory at each run.
        self.outputs: dict[str, Any] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        require_known([name], self._input_names, "input")
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: object) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: object,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(name, device_type)
        self.bind_cpu_input(name, _memory(element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        require_known([name], self._output_names, "output")
        if ortvalue is not None:
            _require_cpu(name, ortvalue.device_name())
        self.outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: object = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(name, device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
        elif element_type is None or shape is None:
            raise UserError(
                f"{name!r} is bound to an address. Give its element_type and shape too."
            )
        else:
            self.bind_ortvalue_output(name, _memory(element_type, shape, buffer_ptr))

    def shares(self, inputs: Mapping[str, str]) -> bool:
        """Whether each of these outputs is bound to its input, in memory that kernels can write."""
        addresses = set()
        for output, name in inputs.items():
            if (bound := self.outputs.get(output)) is None:
                return False
            value, memory = self.inputs[name], _memory_of(bound)
            given = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
            is_same = describe(given) == describe(memory) and given.ctypes.data == bound.data_ptr()
            if not (is_same and given.size and can_share(given)):
                return False
            addresses.add(bound.data_ptr())
        return len(addresses) == len(inputs)

    def deliver(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes a run's results. Those that it lacks were written in place."""
        self._results = {}
        for name, bound in self.outputs.items():
            if bound is not None and name in arrays:
                memory, array = _memory_of(bound), arrays[name]
                if (memory.shape, memory.dtype) != (array.shape, array.dtype):
                    raise UserError(
                        f"the output {name!r} is {describe(array)}, but is bound to "
                        f"{describe(memory)}. Bind it to memory that fits, or to none."
                    )
                memory[...] = array
            self._results[name] = OrtValue(arrays[name]) if bound is None else bound

    def get_outputs(self) -> list[Any]:
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [value.numpy().copy() for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self.outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """On a CPU there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """On a CPU there is nothing to wait for."""
