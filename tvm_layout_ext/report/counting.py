"""Counts the copies and casts of activations in a module, and in what TVM alone makes of it."""

import contextlib
import multiprocessing
import os
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import tvm
from tvm import relax

from ..ir.bindings import all_bindings, functions, map_scopes
from ..ir.graph import Graph, weights_of
from ..ir.loops import with_edges_apart
from ..ir.tensor import op_name, permutation, tensor
from ..layout.plan import size
from ..layout.requests import Requests
from ..layout.value import Layout
from ..plugin.install import stock
from ..simplify import fold_constants


@dataclass(frozen=True)
class Counts:
    """A figure is None if the pass behind it failed; `error` then says how."""

    copies: int | None
    bytes_copied: int | None
    casts: int | None
    error: str | None = None


def _activations(mod: tvm.IRModule) -> Iterator[relax.Binding]:
    for _, func in functions(mod):
        fixed = weights_of(func)
        for binding in all_bindings(func):
            if fixed.issuperset(relax.analysis.free_vars(binding.value)):
                fixed.add(binding.var)
            elif op_name(binding.value):
                yield binding


def _sizes(mod: tvm.IRModule) -> dict[relax.Expr, int]:
    """Bytes, estimated as the planner does where a shape is unknown."""
    sizes = {}

    def read(body: relax.SeqExpr) -> relax.SeqExpr:
        steps = Graph(body, (), lambda *_: True).steps
        sizes.update({step.binding.var: size(value) for step in steps for value in step.results})
        return body

    for _, func in functions(mod):
        map_scopes(func, read)
    return sizes


def is_copy(call: relax.Expr) -> bool:
    """A permutation of unit axes moves no data."""
    if op_name(call) != "relax.permute_dims":
        return op_name(call) == "relax.layout_transform"
    original = Layout.original(call.ty.ndim)
    return original.moves_data(original.renamed(permutation(call)), tensor(call.args[0]))


def _is_cast(call: relax.Call) -> bool:
    if op_name(call) != "relax.astype":
        return False
    dtypes = {tensor(call).dtype, tensor(call.args[0]).dtype}
    return dtypes in ({"float32", "float16"}, {"float32", "bfloat16"})


def conversions(mod: tvm.IRModule) -> tuple[dict[relax.Var, int], dict[relax.Var, int]]:
    """The results of the copies and those of the casts, each with its bytes."""
    bindings, sizes = list(_activations(mod)), _sizes(mod)
    copies, casts = (
        {b.var: sizes.get(b.var, tensor(b.var).nbytes) for b in bindings if is_one(b.value)}
        for is_one in (is_copy, _is_cast)
    )
    return copies, casts


def count(mod: tvm.IRModule) -> Counts:
    copies, casts = conversions(mod)
    return Counts(len(copies), sum(copies.values()), len(casts))


def prepare_as_tvm_would(mod: tvm.IRModule) -> tvm.IRModule:
    """Batch norm decomposed and constants folded, as TVM's passes need."""
    for step in (
        relax.transform.DecomposeOpsForInference(),
        relax.transform.CanonicalizeBindings(),
        fold_constants,
        relax.transform.DeadCodeElimination(),
        with_edges_apart,
    ):
        mod = step(mod)
    return mod


def _raised(name: str, error: Exception) -> str:
    summary = textwrap.shorten(str(error), 80, placeholder="...") or type(error).__name__
    return f"{name} raises: {summary}"


def _run_tvm(
    mod: tvm.IRModule, requests: Requests | None, dtype: str | None, tell: Callable[[Counts], None]
) -> None:
    """Before each pass, tells what to report should that pass crash."""
    counts = Counts(None, None, None)

    @contextlib.contextmanager
    def attempt(name: str) -> Iterator[None]:
        tell(replace(counts, error=f"{name} crashes"))
        try:
            yield
        except Exception as error:
            tell(replace(counts, error=_raised(name, error)))
            raise

    with stock(), contextlib.suppress(Exception):
        with attempt("ConvertLayout"):
            mod = mod if requests is None else relax.transform.ConvertLayout(dict(requests))(mod)
            counts = count(mod)
        if dtype == "bfloat16":
            counts = replace(counts, casts=None, error="ToMixedPrecision has no bfloat16")
        elif dtype == "float16":
            counts = replace(counts, casts=None)
            with attempt("ToMixedPrecision"):
                counts = replace(counts, casts=count(relax.transform.ToMixedPrecision()(mod)).casts)
        tell(counts)


def count_for_tvm(mod: tvm.IRModule, requests: Requests | None, dtype: str | None) -> Counts:
    """Some graphs make TVM's passes segfault, so they run in a child process where one can fork."""
    try:
        # Not in the child: folding runs kernels, which would wait for threads that it lacks.
        with stock():
            mod = prepare_as_tvm_would(mod)
    except Exception as error:
        return Counts(None, None, None, _raised("constant folding", error))
    told: list[Counts] = []
    if not hasattr(os, "fork"):
        _run_tvm(mod, requests, dtype, told.append)
        return told[-1]

    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):  # multiprocessing would refuse inside a pool's worker
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            _run_tvm(mod, requests, dtype, sender.send)
        finally:
            os._exit(0)
    sender.close()
    with receiver, contextlib.suppress(EOFError):
        while True:
            told.append(receiver.recv())
    os.waitpid(child, 0)
    return told[-1]
