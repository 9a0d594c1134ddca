"""Cross-compiles a module for AArch64, and runs it under QEMU.

It needs Debian's qemu-user and g++-aarch64-linux-gnu. TVM's runtime comes from the aarch64 wheels
of the installed releases, which pip puts under build/ on first use.
"""

import functools
import hashlib
import io
import math
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np
from tvm.target import Target

import tvm_layout_ext as tle

COMPILER = "aarch64-linux-gnu-g++"
SOURCE = Path(__file__).with_name("run_library.cc")
CACHE = Path(__file__).parents[1] / "build" / "aarch64"


def arm(*features, **attrs):
    """As in `arm("dotprod", "i8mm")` or `arm(mcpu="neoverse-n1")`."""
    mattr = [f"+{feature}" for feature in ("neon", *features)]
    return Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": mattr, **attrs})


def execute(*command, stdin=b""):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True)
    assert done.returncode == 0, f"{command[0]}: {done.returncode}\n{done.stderr.decode()}"
    return done.stdout


def emulate(*command, cpu="max", stdin=b""):
    libc = execute(COMPILER, "-print-file-name=libc.so.6").decode().strip()
    root = Path(libc).resolve().parents[1]
    return execute("qemu-aarch64", "-L", root, "-cpu", cpu, *command, stdin=stdin)


def _cached(name, make):
    """`make` fills a draft, so that no other process sees half of it."""
    if not (path := CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(draft := Path(folder, name))
            if not path.exists():
                draft.replace(path)
    return path


def runtime():
    """The folder that holds the aarch64 wheels' `tvm` and `tvm_ffi`."""
    wheels = [f"{name}=={version(name)}" for name in ("apache-tvm", "apache-tvm-ffi")]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", *wheels]
    platform = ["--platform", "manylinux_2_28_aarch64", "--only-binary", ":all:"]
    name = "-".join(wheels).replace("==", "-")
    return _cached(name, lambda draft: execute(*pip, *platform, "--target", draft))


@functools.cache
def _program():
    root = runtime()
    flags = ["-std=c++17", f"-I{root}/tvm_ffi/include", "-Wl,--no-as-needed"]
    flags += [f"-{flag}{root}/{p}/lib" for p in ("tvm", "tvm_ffi") for flag in ("L", "Wl,-rpath,")]
    flags += ["-ltvm_runtime", "-ltvm_runtime_extra", "-ltvm_ffi"]
    digest = hashlib.sha256(SOURCE.read_bytes() + str(flags).encode()).hexdigest()[:12]
    return _cached(f"run-{digest}", lambda draft: execute(COMPILER, SOURCE, *flags, "-o", draft))


def _encode(array):
    header = " ".join(map(str, [array.dtype.name, array.ndim, *array.shape]))
    return f"{header}\n".encode() + array.tobytes()


def _decode(stream):
    while header := stream.readline():
        dtype, _, *extents = header.decode().split()
        shape = list(map(int, extents))
        data = stream.read(math.prod(shape) * np.dtype(dtype).itemsize)
        yield np.frombuffer(data, dtype).reshape(shape)


def run_library(library, inputs, cpu="max"):
    stdin = b"".join(_encode(np.asarray(array)) for array in inputs)
    return list(_decode(io.BytesIO(emulate(_program(), library, cpu=cpu, stdin=stdin))))


def run_executable(executable, inputs, cpu="max"):
    with tempfile.TemporaryDirectory() as folder:
        executable.export_library(library := f"{folder}/model.so", cc=COMPILER)
        return run_library(library, inputs, cpu)


def run_on_arm(mod, inputs, target=None, dtype=None, cpu="max"):
    """`cpu` is QEMU's: "max" has every extension, and "cortex-a53" has none."""
    return run_executable(tle.compile(mod, target or arm(), dtype), inputs, cpu)
