"""`optimize`: from an importer's module to converted, operator-level Relax."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from .cleanup.fold import fold_batch_norm, fold_constants
from .cleanup.raise_ops import raise_ops
from .cleanup.simplify_slices import simplify_slices
from .ir.memory import guard_memory
from .layout.requests import Requests, read_requests
from .layout.rewriter import plan_layout
from .precision.autocast import auto_cast, read_settings
from .running import require_module


def _tidy(mod: tvm.IRModule) -> tvm.IRModule:
    mod = fold_constants(relax.transform.CanonicalizeBindings()(mod))
    return relax.transform.DeadCodeElimination()(mod)


def prepare(mod: tvm.IRModule) -> tvm.IRModule:
    """All that comes before the conversions."""
    require_module(mod)
    return simplify_slices(_tidy(fold_batch_norm(_tidy(raise_ops(mod)))))


def convert(
    mod: tvm.IRModule,
    layout: str | Requests | None,
    dtype: str | None,
    on_plan: Callable[[Any], None] | None = None,
) -> tvm.IRModule:
    requests = {} if layout is None else read_requests(layout)
    settings = None if dtype in (None, "float32") else read_settings(str(dtype), "float32", ())
    mod = prepare(mod)
    mod = _tidy(plan_layout(mod, requests, on_plan))
    if settings is not None:
        mod = _tidy(auto_cast(mod, settings, on_plan=on_plan))
    return mod


def optimize(
    mod: tvm.IRModule, layout: str | Requests | None = "channels_last", dtype: str | None = None
) -> tvm.IRModule:
    """Clean up a module for inference, plan its layout, cast it to `dtype`, and fold its weights.

    `layout` is what PlanLayout takes; None requests no layout.
    """
    return guard_memory(convert(mod, layout, dtype))
