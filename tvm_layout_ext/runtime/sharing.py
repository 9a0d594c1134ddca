"""Which inputs and outputs of a library may share their memory with the caller's arrays."""

import collections
import dataclasses
import json
from dataclasses import dataclass

import tvm
from tvm import relax

from ..compat import string_constant
from ..ir.bindings import all_bindings, functions
from ..ir.tensor import op_name
from .runner import entry_name

# The library's function. It returns JSON, and another meaning would get another name.
_KEY = "layout_ext_sharing"
_IN_PLACE = {"relax.call_tir_inplace", "relax.call_inplace_packed"}
# The attribute of a function that writes into its inputs, as in `Sharing.caches`.
CACHES = "layout_ext.caches"
# The indices that lead to one tensor in nested tuples.
_Path = tuple[int, ...]


def in_place_name(entry: str) -> str:
    return f"layout_ext_{entry}_in_place"


def _leaves(ty: relax.Type) -> dict[_Path, relax.Type]:
    if not isinstance(ty, relax.TupleType):
        return {(): ty}
    return {
        (i, *path): x for i, field in enumerate(ty.fields) for path, x in _leaves(field).items()
    }


class _Origins:
    """Follows a result of a lowered module back to the storage that it lies in."""

    def __init__(self, lowered: tvm.IRModule) -> None:
        self._functions = dict(functions(lowered))
        self._values = {b.var: b.value for f in self._functions.values() for b in all_bindings(f)}

    def storages(self, result: relax.Expr, path: _Path) -> set[relax.Expr | None]:
        """One for each branch. None stands for any memory that the run did not allocate."""
        found, pending, seen = set[relax.Expr | None](), [(result, path)], set()
        while pending:
            if (step := pending.pop()) in seen:
                continue
            seen.add(step)
            if op_name(step[0]) == "relax.vm.alloc_tensor":
                found.add(step[0].args[0])
            elif sources := self._sources(*step):
                pending += sources
            else:
                found.add(None)
        return found

    def _sources(self, expr: relax.Expr, path: _Path) -> list[tuple[relax.Expr, _Path]]:
        match expr:
            case relax.SeqExpr():
                return [(expr.body, path)]
            case relax.If():
                return [(expr.true_branch, path), (expr.false_branch, path)]
            case relax.Tuple():
                return [(expr.fields[path[0]], path[1:])]
            case relax.TupleGetItem():
                return [(expr.tuple_value, (expr.index, *path))]
            case relax.Call(op=relax.ExternFunc(global_symbol="vm.builtin.reshape")):
                return [(expr.args[0], path)]
            case relax.Call() if expr.op in self._functions:
                return [(self._functions[expr.op].body, path)]
        return [(self._values[expr], path)] if expr in self._values else []


@dataclass(frozen=True)
class Sharing:
    """The defaults are safe for a library that says nothing."""

    only_reads_inputs: bool = False
    # Allocated by the run: neither an input, nor a constant, nor another output.
    fresh_outputs: tuple[int, ...] = ()
    # Pairs of an input and an output. The entry has a twin that writes each output into its input.
    caches: tuple[tuple[int, ...], ...] = ()

    @staticmethod
    def of_module(
        source: tvm.IRModule, lowered: tvm.IRModule, entry: str | None = None
    ) -> "Sharing":
        entry = entry_name(source, entry)
        used = {op_name(b.value) for _, func in functions(source) for b in all_bindings(func)}
        leaves, origins = _leaves(source[entry].ret_ty), _Origins(lowered)
        are_tensors = all(isinstance(ty, relax.TensorType) for ty in leaves.values())
        outputs = [origins.storages(lowered[entry].body, path) for path in leaves if are_tensors]
        uses = collections.Counter(storage for storages in outputs for storage in storages)
        fresh = [
            index
            for index, storages in enumerate(outputs)
            if all(storage is not None and uses[storage] == 1 for storage in storages)
        ]
        twins = (f for name, f in functions(lowered) if name.name_hint == in_place_name(entry))
        caches = tuple(tuple(map(int, pair)) for twin in twins for pair in twin.attrs[CACHES])
        return Sharing(used.isdisjoint(_IN_PLACE), tuple(fresh), caches)

    def compiled_into(self, lowered: tvm.IRModule) -> tvm.IRModule:
        builder = relax.BlockBuilder(lowered.clone())
        with builder.function(_KEY, []):
            builder.emit_func_output(string_constant(json.dumps(dataclasses.asdict(self))))
        return builder.get()

    @staticmethod
    def of_library(library: tvm.runtime.Module, machine: relax.VirtualMachine) -> "Sharing":
        if not library["has_function"](_KEY):
            return Sharing()
        fields = json.loads(str(machine[_KEY]()))
        caches = tuple(map(tuple, fields.get("caches", ())))
        return Sharing(fields["only_reads_inputs"], tuple(fields["fresh_outputs"]), caches)
