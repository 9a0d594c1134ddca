"""`CompiledModel`: runs a library on NumPy arrays, for any number of callers at once."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ..compat import release_pooled_memory
from ..errors import UserError
from .arguments import checked_array, failure
from .buffers import InputBuffer, flattened, to_array
from .interface import Interface
from .sharing import Sharing, in_place_name
from .threads import run_on, thread_count

# A run of less work than this many seconds ends before a pool would have started on it.
_QUICK = 3e-4


class _Machine:
    """What serves one run at a time."""

    def __init__(
        self, machine: relax.VirtualMachine, interface: Interface, sharing: Sharing
    ) -> None:
        self.function = machine[interface.entry]
        self.in_place = machine[in_place_name(interface.entry)] if sharing.caches else None
        self.buffers = [InputBuffer(sharing.only_reads_inputs) for _ in interface.inputs]


class CompiledModel:
    def __init__(self, module: tvm.runtime.Module) -> None:
        first = relax.VirtualMachine(module, tvm.cpu())
        self.interface = Interface.of_library(module, first)
        self._module, self._sharing = module, Sharing.of_library(module, first)
        self._idle = [_Machine(first, self.interface, self._sharing)]
        self._quick_bytes = -1  # inputs up to this size have made quick runs
        weakref.finalize(self, _release, self._idle).atexit = False

    @property
    def caches(self) -> Sequence[Sequence[int]]:
        """Each is an input and an output, which a run `in_place` keeps in the input's memory."""
        return self._sharing.caches

    def run(
        self,
        values: list[Any],
        outputs: list[int] | None = None,
        threads: int = 0,
        in_place: bool = False,
    ) -> list[np.ndarray]:
        """`values` has one for each input. `threads` is as `thread_count` takes it."""
        try:
            machine = self._idle.pop()
        except IndexError:
            another = relax.VirtualMachine(self._module, tvm.cpu())
            machine = _Machine(another, self.interface, self._sharing)
        try:
            results = self._run(machine, values, threads, in_place)
            fresh = self._sharing.fresh_outputs
            if outputs is None:
                arrays = [to_array(result, i in fresh) for i, result in enumerate(results)]
            else:
                arrays = [
                    to_array(results[i], i in fresh and outputs.count(i) < 2) for i in outputs
                ]
        except UserError:
            self._idle.append(machine)
            raise
        self._idle.append(machine)  # not after Ctrl-C, when a pool may still be running it
        return arrays

    def _run(self, machine: _Machine, values: list[Any], threads: int, in_place: bool) -> list[Any]:
        tensors, size, written = [], 0, {index for index, _ in self.caches} if in_place else ()
        for index, buffer in enumerate(machine.buffers):
            if index in written:
                values[index] = checked_array(values[index], self.interface.inputs[index])
                tensor = tvm_ffi.from_dlpack(values[index])
            elif (tensor := buffer.refilled(values[index])) is None:
                values[index] = checked_array(values[index], self.interface.inputs[index])
                tensor = buffer.tensor(values[index])
            tensors.append(tensor)
            size += values[index].nbytes
        count = 1 if threads == 1 or size <= self._quick_bytes else thread_count(threads)
        function = machine.in_place if in_place and machine.in_place else machine.function
        try:
            seconds, result = run_on(count, lambda: _timed(function, tensors))
        except Exception as error:
            raise failure(error, values, self.interface.inputs) from error
        if (is_quick := seconds * count < _QUICK) != (size <= self._quick_bytes):
            self._quick_bytes = size if is_quick else size - 1
        return flattened(result)


def _timed(function: Callable[..., Any], tensors: list[Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), function(*tensors)
    return time.perf_counter() - start, result


def _release(machines: list[_Machine]) -> None:
    machines.clear()  # each holds its last result
    release_pooled_memory()
