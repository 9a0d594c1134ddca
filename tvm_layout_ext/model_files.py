"""Reads models from files, and writes results so that a failure leaves the old file whole."""

import contextlib
import importlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from .ir.tensor import Tensor, provably_equal
from .names import nearest
from .running import entry_name

Shapes = Mapping[str, Sequence[int]]


class UserError(Exception):
    """Its message names the cause and the remedy."""


def summary(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextlib.contextmanager
def failing_with(cause: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{cause}: {summary(error).rstrip('.')}. {remedy}") from error


def _optional(name: str, suffix: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        remedy = f'Run: pip install {name} (the "{name}" extra of tvm-layout-ext)'
        raise UserError(f"reading {suffix} files needs {name}. {remedy}") from None


def _importing(path: Path) -> contextlib.AbstractContextManager[None]:
    remedy = "Export the model without what TVM lacks, or with fixed input shapes."
    return failing_with(f"TVM cannot import {path}", remedy)


def _check_shapes(shapes: Shapes, declared: Mapping[str, Sequence[Any]]) -> None:
    for name, shape in shapes.items():
        if name not in declared:
            guess = f"; did you mean {nearest(name, declared)!r}?" if declared else ""
            raise UserError(
                f"--shape: the model's inputs are {list(declared)}, not {name!r}{guess}"
            )
        pairs = zip(declared[name], shape, strict=False)
        if len(shape) != len(declared[name]) or any(
            isinstance(a, int) and a != b for a, b in pairs
        ):
            raise UserError(
                f"--shape: {name} is declared as {list(declared[name])}, which {list(shape)} does "
                "not fit. Change only its dynamic extents, or export the model again."
            )


def _read_onnx(path: Path, shapes: Shapes) -> tvm.IRModule:
    onnx = _optional("onnx", ".onnx")
    from tvm.relax.frontend.onnx import from_onnx

    with failing_with(f"{path} is no whole ONNX model", "Export or copy it again."):
        model = onnx.load(path, load_external_data=False)
        if not model.graph.output or not model.opset_import:
            raise ValueError("it has no outputs or no opset")
    with failing_with(f"cannot read the weights of {path}", "Put its data files beside it."):
        onnx.load_external_data_for_model(model, str(path.parent))
    weights = {weight.name for weight in model.graph.initializer}
    declared = {
        given.name: [
            dim.dim_value or dim.dim_param or "?" for dim in given.type.tensor_type.shape.dim
        ]
        for given in model.graph.input
        if given.name not in weights
    }
    _check_shapes(shapes, declared)
    with _importing(path):
        return from_onnx(model, shape_dict={name: list(s) for name, s in shapes.items()} or None)


def _bind_shapes(mod: tvm.IRModule, shapes: Shapes) -> tvm.IRModule:
    if not shapes:
        return mod
    name = entry_name(mod)
    params = [param for param in mod[name].params if isinstance(param.ty, relax.TensorType)]
    declared = {param.name: Tensor.of(param.ty).shape for param in params}
    _check_shapes(shapes, declared)
    pairs = [pair for n, shape in shapes.items() for pair in zip(declared[n], shape, strict=True)]
    values = {old: new for old, new in pairs if isinstance(old, tvm.ir.Var)}
    mod = relax.transform.BindSymbolicVars(values, name)(mod)
    for param in (param for param in mod[name].params if param.name in shapes):
        if not all(map(provably_equal, Tensor.of(param.ty).shape, shapes[param.name])):
            raise UserError(f"--shape: {param.name} becomes {param.ty}; give shapes that agree")
    return mod


def _read_pt2(path: Path, shapes: Shapes) -> tvm.IRModule:
    torch = _optional("torch", ".pt2")
    from tvm.relax.frontend.torch import from_exported_program

    with failing_with(f"{path} is no whole exported program", "Save it with torch.export.save."):
        program = torch.export.load(path)
    with _importing(path):
        return _bind_shapes(from_exported_program(program, unwrap_unit_return_tuple=True), shapes)


def _read_json(path: Path, shapes: Shapes) -> tvm.IRModule:
    remedy = "Write it with tvm.ir.save_json, under this version of TVM."
    with failing_with(f"{path} is no whole Relax module", remedy):
        mod = tvm.ir.load_json(path.read_text(encoding="utf-8-sig"))
        entry_name(mod)
        if not relax.analysis.check_well_formed(mod):
            raise ValueError("it is not well formed")
    return _bind_shapes(mod, shapes)


_READERS = {".onnx": _read_onnx, ".pt2": _read_pt2, ".json": _read_json}


def read_model(path: Path, shapes: Shapes) -> tvm.IRModule:
    if not path.is_file():
        raise UserError(f"{path} is {'no file' if path.exists() else 'missing'}. Check the path.")
    if path.suffix.lower() not in _READERS:
        raise UserError(
            f"{path} is no kind of model that can be read. Give a .onnx, .pt2 or .json."
        )
    if not path.stat().st_size:
        raise UserError(f"{path} is empty. Export or copy the model again.")
    # The importers print and log what the error already says.
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _READERS[path.suffix.lower()](path, shapes)
    finally:
        logging.disable(logging.NOTSET)


def source_files(path: Path) -> list[Path]:
    """The model's file and those that hold its external data."""
    if path.suffix.lower() != ".onnx":
        return [path]
    model = _optional("onnx", ".onnx").load(path, load_external_data=False)
    entries = (entry for weight in model.graph.initializer for entry in weight.external_data)
    return [path, *sorted({path.parent / e.value for e in entries if e.key == "location"})]


def check_output(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise UserError(f"cannot write {path}. Name a file in an existing, writable folder.")


def write_whole(path: Path, write: Callable[[Path], Any]) -> None:
    """`write` fills a temporary file, which takes the place of `path` only if it succeeds."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tvm-layout-ext-") as folder:
        write(draft := Path(folder, path.name))
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    write_whole(path, lambda draft: draft.write_text(text, encoding="utf-8"))
