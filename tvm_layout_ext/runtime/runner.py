"""Runs a module on NumPy arrays, on this CPU."""

import math
from typing import Any

import numpy as np
import tvm
from tvm import relax

from ..errors import UserError
from ..ir.bindings import all_bindings, functions
from ..ir.calls import entries, without_offloading
from ..ir.extents import declared_bounds, fixed, int64, simplify, size_hint, substitute
from ..ir.memory import pin_memory
from ..ir.operators import qualified
from ..ir.requirements import index_limits
from ..ir.tensor import Tensor, op_name
from ..kernel.appending import append_in_place
from .arguments import Argument, Inputs, checked_array, failure, in_order, require_known, typed
from .buffers import flattened, to_array
from .threads import run_on, thread_count

# A tensor of integers that is no longer may hold a slice's bounds or a shape.
_MOST_BOUNDS = 8
_KEEP_INDICES = qualified("astype reshape expand_dims squeeze broadcast_to permute_dims where")


def require_module(mod: Any) -> None:
    if not isinstance(mod, tvm.IRModule) or not functions(mod):
        raise TypeError(
            f"expected an IRModule with a Relax function, but got {type(mod).__name__}; "
            "import the model first, with tle.load, from_onnx or from_exported_program"
        )


def entry_names(mod: tvm.IRModule) -> list[str]:
    """`main`, or else every public function."""
    require_module(mod)
    public = [name.name_hint for name in entries(mod)]
    return ["main"] if "main" in public else public


def entry_name(mod: tvm.IRModule, wanted: str | None = None) -> str:
    if wanted is not None:
        require_known([wanted], [name.name_hint for name in entries(mod)], "entry function")
        return wanted
    if len(public := entry_names(mod)) != 1:
        raise UserError(
            f"cannot tell which of {public} to run. Name one with `entry` or --entry, "
            "or name the entry function 'main'."
        )
    return public[0]


def _index_limits(func: relax.Function) -> dict[relax.Expr, int]:
    """For each tensor whose values reach a gather's indices as they are, the shortest axis."""
    limits: dict[relax.Expr, int] = {}
    for binding in reversed(list(all_bindings(func))):
        call, found = binding.value, {}
        if (indexing := index_limits(call)) is not None:
            known = [size_hint(extent).least for extent in indexing.extents]
            found = {call.args[indexing.argument]: min(known)}
        elif binding.var in limits and op_name(call) in _KEEP_INDICES:
            found = dict.fromkeys(call.args, limits[binding.var])
        limits |= {x: min(limit, limits.get(x, limit)) for x, limit in found.items()}
    return limits


def random_inputs(mod: tvm.IRModule, entry: str | None = None) -> list[Any]:
    """Seeded. Indices cover their axis. Other integers are mostly ones, like masks and strides."""
    func = mod[entry_name(mod, entry)]
    rng, limits = np.random.default_rng(0), _index_limits(func)

    def made_up(param: relax.Var, ty: relax.Type) -> Any:
        if isinstance(ty, relax.TupleType):
            return tuple(made_up(param, field) for field in ty.fields)
        with declared_bounds(mod):
            symbols = {s: size_hint(s).usual for s in relax.analysis.tir_vars_in_type(ty)}

        def sizes(shape: Any) -> list[Any]:
            return [fixed(simplify(substitute(int64(e), symbols))) for e in shape]

        if isinstance(ty, relax.ShapeType) and ty.values is not None:
            return sizes(ty.values)
        if not isinstance(ty, relax.TensorType) or not Tensor.of(ty).has_shape:
            raise ValueError(f"cannot make up a value for {param.name}: {param.ty}; pass `inputs`")
        shape, dtype = sizes(Tensor.of(ty).shape), Tensor.of(ty).dtype
        values: np.ndarray
        if "float" in dtype:
            values = rng.uniform(-1, 1, shape)
        elif param in limits or dtype.endswith("int8"):
            values = rng.integers(0, max(limits.get(param, 256), 1), shape)
        elif math.prod(shape) <= _MOST_BOUNDS:
            values = np.ones(shape)
        else:
            values = rng.integers(0, 8, shape) > 0
        return np.asarray(values).astype(dtype)

    return [made_up(param, param.ty) for param in func.params]


def _checked(value: Any, name: str, ty: relax.Type) -> Any:
    if isinstance(ty, relax.TupleType):
        return tuple(_checked(x, name, field) for x, field in zip(value, ty.fields, strict=True))
    if isinstance(ty, relax.ShapeType):
        return tvm.runtime.ShapeTuple(list(value))
    is_tensor = isinstance(ty, relax.TensorType)
    return checked_array(value, typed(Argument(name), ty), converts=True) if is_tensor else value


def checked_inputs(inputs: Inputs, func: relax.Function) -> list[Any]:
    """One for each parameter, converted to its type."""
    given = zip(in_order(inputs, [Argument(p.name) for p in func.params]), func.params, strict=True)
    return [_checked(value, param.name, param.ty) for value, param in given]


def _copied(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_copied, value))
    is_array = isinstance(value, np.ndarray)
    return tvm.runtime.tensor(np.asarray(value, order="C")) if is_array else value


class Runner:
    """Calls a module's entry function. Without an executable, TVM's default pipeline builds one."""

    def __init__(self, mod: tvm.IRModule, executable: Any = None, entry: str | None = None) -> None:
        name = entry_name(mod, entry)
        self._source = mod[name]
        self._wanted = [typed(Argument(param.name), param.ty) for param in self._source.params]
        if executable is None:  # that pipeline takes no local functions
            lifted = relax.transform.LambdaLift()(append_in_place(without_offloading(mod)))
            executable = tvm.compile(pin_memory(lifted), "llvm")
        self.machine = relax.VirtualMachine(executable, tvm.cpu())
        self._function = self.machine[name]

    def __call__(self, inputs: Inputs) -> list[np.ndarray]:
        values = checked_inputs(inputs, self._source)
        arguments = _copied(tuple(values))
        try:
            result = run_on(thread_count(), lambda: self._function(*arguments))
        except Exception as error:
            raise failure(error, values, self._wanted) from error
        return [to_array(leaf) for leaf in flattened(result)]
