"""`Session`: a compiled model that is called as ONNX Runtime's InferenceSession is."""

import contextlib
import copy
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.target import Target

from .. import files, pipeline
from ..backends.cpu.machine import architecture, lacking_here, runs_here
from ..errors import UnusualSizes, UserError, failing_with
from ..precision.budget.samples import read_budget, read_samples
from ..precision.keeping import read_keep
from ..read import MODEL_SUFFIXES, Source
from ..read.inputs import Shapes
from ..runtime.arguments import Argument, Inputs, checked_array, in_order, require_known
from ..runtime.interface import Accuracy, Metadata
from ..runtime.library import Library, is_library
from ..runtime.model import CompiledModel
from . import options
from .binding import IOBinding, OrtValue
from .recipe import Recipe

_MOST_VARIANTS = 4  # of a model, for different sets of initializers that are fed


def _require_this_cpu(target: Target) -> None:
    if target.kind.name != "llvm":
        raise UserError("a session runs on a CPU. For other targets, call `compile`.")
    if not runs_here(target):
        lacking = ", ".join(sorted(lacking_here(target)))
        raise UserError(
            f"the target is {target.attrs.get('mcpu', architecture(target))}, and this "
            f"CPU lacks {lacking or 'its instructions'}. Compile for this CPU, or for an older one."
        )


def _open_library(path: Path) -> tuple[Library, CompiledModel]:
    remedy = "Give a model, or a library that was compiled for this machine."
    with failing_with(f"cannot open {path}", remedy), path.open("rb") as file:
        library = Library(file)
        if not library.mod.implements_function("vm_load_executable"):
            raise ValueError("it holds no compiled model")
        model = CompiledModel(library.mod)
    if model.interface.target is not None:
        _require_this_cpu(Target(model.interface.target))
    return library, model


def _model_of(code: Library | tvm.runtime.Executable) -> CompiledModel:
    with failing_with("cannot start the compiled model", "Please report this model."):
        return CompiledModel(code.mod)


def _plain(model: Source) -> Source:
    """In a form that has a key in the cache, and that no later change of folder affects."""
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    if isinstance(model, bytearray | memoryview):
        return bytes(model)
    return model.SerializeToString() if hasattr(model, "SerializeToString") else model


class Session:
    """Compiles a model for a CPU, or opens a library that `save` wrote."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: object = None,
        providers: options.Providers | None = None,
        provider_options: object = None,
        *,
        shapes: Shapes | None = None,
        dtype: str | None = None,
        target: pipeline.TargetLike = None,
        samples: Iterable[Inputs] | None = None,
        budget: float | str | None = None,
        keep: str | Iterable[str] = (),
        **ignored: object,
    ) -> None:
        options.check_keywords(ignored, inspect.getfullargspec(Session.__init__).kwonlyargs)
        options.check_providers(providers)
        self._options = options.SessionOptions() if sess_options is None else sess_options
        self._threads = options.read_threads(self._options)
        source = _plain(path_or_bytes)
        self._recipe: Recipe | None = None
        self._code: Library | tvm.runtime.Executable
        if isinstance(source, Path) and is_library(source):
            if shapes or dtype or target or keep or budget is not None or samples is not None:
                raise UserError(
                    f"{path_or_bytes!s} is compiled already. Leave out shapes, dtype, target, "
                    "samples, budget and keep."
                )
            self._code, self._model = _open_library(source)
        else:
            _require_this_cpu(chosen := pipeline.read_target(target))
            self._recipe = Recipe.of(
                source,
                shapes,
                layout="channels_last",
                dtype=dtype,
                target=chosen,
                samples=read_samples(samples) or None,
                budget=None if budget is None else read_budget(budget),
                keep=read_keep(keep),
            )
            self._code = self._recipe.open()
            self._model = _model_of(self._code)
        self._input_names = [each.name for each in self._model.interface.inputs]
        self._output_names = [each.name for each in self._model.interface.outputs]
        self._output_index = {name: index for index, name in enumerate(self._output_names)}
        self._variants: dict[Hashable, CompiledModel] = {}

    def get_inputs(self) -> list[Argument]:
        return copy.deepcopy(self._model.interface.inputs)

    def get_outputs(self) -> list[Argument]:
        return copy.deepcopy(self._model.interface.outputs)

    def get_overridable_initializers(self) -> list[Argument]:
        return copy.deepcopy(self._model.interface.initializers) if self._recipe else []

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._model.interface.metadata)

    def get_accuracy(self) -> Accuracy | None:
        """The budget that the types were chosen for, and the error that was measured."""
        return self._model.interface.accuracy

    def get_session_options(self) -> object:
        return self._options

    def get_providers(self) -> list[str]:
        return [options.CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {options.CPU: {}}

    def set_providers(
        self, providers: options.Providers | None = None, provider_options: object = None
    ) -> None:
        options.check_providers(providers)

    def enable_fallback(self) -> None:
        """There is one provider, so this changes nothing."""

    def disable_fallback(self) -> None:
        """There is one provider, so this changes nothing."""

    def end_profiling(self) -> str:
        """No file, as when ONNX Runtime's profiler is off. `bench --profile` times the kernels."""
        return ""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: object = None,
    ) -> list[np.ndarray]:
        """The outputs named, or all of them."""
        if run_options is not None:
            options.check_run_options(run_options)
        model = self._model
        if type(input_feed) is dict and list(input_feed) == self._input_names:
            values = list(input_feed.values())
        else:
            model = self._model_for(input_feed)
            values = in_order(input_feed, model.interface.inputs)
        indices = self._indices(output_names) if output_names else None
        try:
            return model.run(values, indices, self._threads)
        except UnusualSizes:
            if self._recipe is None:
                raise
        return self._model_for(input_feed, is_general=True).run(values, indices, self._threads)

    def _indices(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise UserError(f"output_names is one name. Give a list, such as [{names!r}], or None.")
        require_known(names, self._output_index, "output")
        return [self._output_index[name] for name in names]

    def _model_for(self, feed: Mapping[str, object], is_general: bool = False) -> CompiledModel:
        """Initializers are folded into the code, so a feed that has some needs other code."""
        if not isinstance(feed, Mapping):
            raise UserError(
                f"input_feed is a {type(feed).__name__}. Give a dict with an array for each of the "
                f"names {self._input_names}."
            )
        fed = [each for each in self._model.interface.initializers if each.name in feed]
        if not fed and not is_general:
            return self._model
        shapes = tuple((each.name, checked_array(feed[each.name], each).shape) for each in fed)
        if (model := self._variants.get(key := (shapes, is_general))) is None:
            if self._recipe is None:
                raise UserError(
                    f"{fed[0].name!r} is a constant of this library. To feed it, open the model."
                )
            model = _model_of(self._recipe.again(dict(shapes), is_general).open())
            self._variants = dict([*self._variants.items(), (key, model)][-_MOST_VARIANTS:])
        return model

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, object],
        run_options: object = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[np.ndarray], Any, str], object],
        user_data: object,
        run_options: object = None,
    ) -> None:
        """Another thread calls `callback` with the results, `user_data` and any error's text."""

        def work() -> None:
            try:
                results, problem = self.run(output_names, input_feed, run_options), ""
            except UserError as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        initializers = [each.name for each in self._model.interface.initializers]
        return IOBinding(self._input_names + initializers, self._output_names)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not iobinding.outputs:
            raise UserError("no output is bound. Call bind_output for each that you want.")
        model, inputs, names = self._model, iobinding.inputs, list(iobinding.outputs)
        caches = {self._output_names[o]: self._input_names[i] for i, o in model.caches}
        if run_options is not None:
            options.check_run_options(run_options)
        if caches and inputs.keys() == set(self._input_names) and iobinding.shares(caches):
            others = [name for name in names if name not in caches]
            # If it fails, the usual run says why, or serves the unusual sizes.
            with contextlib.suppress(UserError):
                values = in_order(inputs, model.interface.inputs)
                results = model.run(values, self._indices(others), self._threads, in_place=True)
                return iobinding.deliver(dict(zip(others, results, strict=True)))
        results = self.run(names, inputs, run_options)
        return iobinding.deliver(dict(zip(names, results, strict=True)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the library, which opens without compiling. Linking it needs a C++ compiler."""
        path, code = Path(path), self._code
        files.check_library_name(path, MODEL_SUFFIXES)
        files.check_outputs([path], self._recipe.files() if self._recipe else [])
        if isinstance(code, Library) and self._recipe and path.suffix == ".tar":
            code = self._recipe.again({}).build()  # the cache keeps no object files
        if isinstance(code, Library):
            files.write_whole(path, code.write_to)
        else:
            files.write_library(path, lambda draft: files.export(code, draft, path))
