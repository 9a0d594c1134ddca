"""`load`: a model as a Relax module."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

import tvm
from tvm import relax

from ..errors import UserError, parsing
from ..ir.assertions import settle_assertions
from ..ir.loops import without_unused_steps
from ..runtime.runner import require_module
from .inputs import Shapes, check_shapes, fix_shapes

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

Source: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto | ExportedProgram"


def _reader(name: str, suffix: str, *needed: str) -> ModuleType:
    """The readers import their libraries, and so are imported only when needed."""
    for library in needed:
        try:
            importlib.import_module(library)
        except ImportError:
            remedy = f'Run: pip install {" ".join(needed)} (the "{name}" extra of tvm-layout-ext)'
            raise UserError(f"reading {suffix} files needs {library}. {remedy}") from None
    return importlib.import_module(f".{name}", __name__)


def _onnx() -> ModuleType:
    return _reader("onnx", ".onnx", "onnx", "onnx_ir")


def _torch() -> ModuleType:
    return _reader("torch", ".pt2", "torch")


def _read_json(path: Path, shapes: Shapes) -> tvm.IRModule:
    writer = "tvm.ir.save_json, under this version of TVM"
    with parsing(path, path.stat().st_size, "Relax module", writer):
        mod = tvm.ir.load_json(path.read_text(encoding="utf-8-sig"))
        require_module(mod)
        if not relax.analysis.check_well_formed(mod):
            raise ValueError("it is not well formed")
    return fix_shapes(mod, shapes)


_OTHER_READERS = {
    ".pt2": lambda path, shapes: _torch().read(path, shapes),
    ".json": _read_json,
}
MODEL_SUFFIXES = (".onnx", *_OTHER_READERS)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The libraries warn and log what an error of ours says too."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _is_a(model: object, library: str, kind: str) -> bool:
    """Whoever holds such an object has imported its library."""
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], kind))


def _read_file(path: Path, shapes: Shapes, is_general: bool) -> tvm.IRModule:
    if not path.is_file():
        raise UserError(f"{path} is {'no file' if path.exists() else 'missing'}. Check the path.")
    if not path.stat().st_size:
        raise UserError(f"{path} is empty. Export or copy the model again.")
    reader = _OTHER_READERS.get(path.suffix.lower())
    return reader(path, shapes) if reader else _onnx().read(path, shapes, is_general)


def _read(path: Source, shapes: Shapes, is_general: bool) -> tvm.IRModule:
    if isinstance(path, str | os.PathLike):
        return _read_file(Path(path), shapes, is_general)
    if isinstance(path, bytes | bytearray | memoryview) or _is_a(path, "onnx", "ModelProto"):
        return _onnx().read(path, shapes, is_general)
    if _is_a(path, "torch.export", "ExportedProgram"):
        return _torch().read(path, shapes)
    raise UserError(
        f"cannot load a {type(path).__name__}. Give a path, the bytes of an ONNX model, an "
        "onnx.ModelProto, or the result of torch.export.export."
    )


def load(path: Source, shapes: Shapes | None = None) -> tvm.IRModule:
    """Read a model. `shapes` fixes the dynamic dimensions of inputs, by name.

    `path` names a .pt2 file, a .json file, or an ONNX file of any other suffix. It may also be the
    model itself: ONNX's bytes, an `onnx.ModelProto` or a `torch.export.ExportedProgram`.
    The module's `main` takes the model's inputs in order, and returns a tensor or a tuple of them.
    """
    return load_for_sizes(path, shapes, is_general=False)


def load_for_sizes(path: Source, shapes: Shapes | None, *, is_general: bool) -> tvm.IRModule:
    """A general module takes the sizes for which another raises UnusualSizes, and is slower."""
    with _quietly():
        mod = _read(path, check_shapes(shapes or {}), is_general)
        return settle_assertions(without_unused_steps(mod))


def source_files(path: Path) -> list[Path]:
    """The file, and those that hold its external data if it is an ONNX model."""
    if path.is_file() and path.suffix.lower() not in _OTHER_READERS:
        with contextlib.suppress(UserError):  # `load` says what is wrong with it
            return [path, *_onnx().data_files(path)]
    return [path]
