"""Runs a saved library with AMX's instructions replaced by their definitions, on any x86 CPU.

Its inputs and its kernels' temporaries end at a page that may not be touched.
"""

import ctypes
import functools
import platform
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, tirx

import tvm_layout_ext as tle
from tvm_layout_ext.backends.cpu.machine import host_with_amx
from tvm_layout_ext.backends.cpu.microkernels import amx
from tvm_layout_ext.runtime.library import linker

on_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="AMX is for x86 Linux"
)


@functools.cache
def _definitions():
    source = Path(__file__).with_suffix(".cc")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O1", "-shared", "-fPIC", "-o", path := f"{folder}/amx.so"]
        subprocess.run([*linker(), source, *flags], check=True)
        definitions = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    definitions.fenced.restype = ctypes.c_void_p
    definitions.emulated_outcome.restype = ctypes.c_char_p
    return definitions


def _fenced(array):
    start = _definitions().fenced(ctypes.c_uint64(array.nbytes), ctypes.c_uint64(64))
    ctypes.memmove(start, array.tobytes(), array.nbytes)
    memory = np.frombuffer((ctypes.c_char * array.nbytes).from_address(start), "uint8")
    return tvm.runtime.from_dlpack(memory)._create_view(array.shape, str(array.dtype))


def _emulated(name, *operands):
    return tirx.call_extern("int32", f"emulated_{name}", *operands)


class Emulated:
    """Calling it gives the outputs. `products` then counts the products of registers."""

    def __init__(self, mod, folder, **options):
        definitions, path = _definitions(), str(folder / "emulated.so")
        request = amx.REQUEST.replace("@syscall", "@emulated_syscall")
        with mock.patch.multiple(amx, instruction=_emulated, REQUEST=request):
            tle.compile(mod, host_with_amx(), **options).export_library(path)
        self.machine = relax.VirtualMachine(tvm_ffi.load_module(path), tvm.cpu())
        library = ctypes.CDLL(path)
        for name, own in ("Alloc", definitions.fenced_workspace), ("Free", definitions.unfence):
            pointer = ctypes.c_void_p.in_dll(library, f"__TVMBackend{name}Workspace")
            pointer.value = ctypes.cast(own, ctypes.c_void_p).value

    def __call__(self, inputs):
        outputs, count = self.machine["main"](*map(_fenced, inputs)), ctypes.c_int64()
        fault = _definitions().emulated_outcome(ctypes.byref(count))
        assert fault is None, fault
        self.products = count.value
        is_single = isinstance(outputs, tvm.runtime.Tensor)
        return [x.numpy() for x in ([outputs] if is_single else outputs)]
