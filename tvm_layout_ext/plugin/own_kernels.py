"""Our own operators as kernels that TVM alone can build, and back.

Each kernel remembers its operator, so that a later pipeline of ours can lower it for its target.
"""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from ..compat import dict_attrs, string_constant
from ..ir.assertions import ASSERT
from ..ir.bindings import all_bindings, functions, map_bindings, with_value
from ..ir.operators import RANDOM_KEY, attribute
from ..ir.tensor import op_name
from .ops import OPERATORS, PORTABLE

_KEY = "layout_ext.operator"


def _kernel_name(call: relax.Expr) -> str | None:
    if not isinstance(call, relax.Call):
        return None
    callee = call.args[0] if op_name(call) and call.args else call.op
    if isinstance(callee, relax.ExternFunc):
        return str(callee.global_symbol)
    return callee.name_hint if isinstance(callee, tvm.ir.GlobalVar) else None


def lower_own_operators(mod: tvm.IRModule, only_portable: bool = False) -> tvm.IRModule:
    own = PORTABLE if only_portable else {*OPERATORS, ASSERT}
    calls = [b.value for _, f in functions(mod) for b in all_bindings(f) if op_name(b.value) in own]
    if not calls:
        return mod
    builder = relax.BlockBuilder(mod.clone())
    with Target("llvm"):
        lowered = {call: attribute(op_name(call), "FLegalize")(builder, call) for call in calls}
    mod = builder.get()
    for call, new in lowered.items():
        record: dict[str, object] = {"name": op_name(call)}
        if op_name(call) != ASSERT:
            record |= {"attrs": call.attrs, "operands": len(call.args)}
        elif isinstance(call.args[0].ty, relax.TensorType):
            record |= {"problem": call.args[1].value}
        else:  # a check of extents runs on the host of any target
            continue
        name = mod.get_global_var(_kernel_name(new))
        mod[name] = mod[name].with_attr(_KEY, record)
    return map_bindings(mod, lambda b: [with_value(b, lowered.get(b.value, b.value))])


def _raised(call: relax.Call, record: Any) -> relax.Call:
    operator = tvm.ir.Op.get(name := str(record["name"]))
    if name == ASSERT:
        return relax.Call(operator, [call.args[0], string_constant(record["problem"])])
    operands, attrs = list(call.args[1].fields), record["attrs"]
    if name == RANDOM_KEY:  # calls that share a kernel differ in their number
        attrs = dict_attrs(**{**dict(attrs), "number": operands[0].value})
    return relax.Call(operator, operands[: record["operands"]], attrs)


def raise_own_operators(mod: tvm.IRModule) -> tvm.IRModule:
    records = {n.name_hint: f.attrs[_KEY] for n, f in mod.functions_items() if _KEY in f.attrs}
    if not records:
        return mod

    def restore(binding: relax.Binding) -> Iterator[relax.Binding]:
        record = records.get(_kernel_name(binding.value))
        yield binding if record is None else with_value(binding, _raised(binding.value, record))

    mod = map_bindings(mod, restore).clone()
    for name in records:
        del mod[name]
    return mod
