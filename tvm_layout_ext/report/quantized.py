"""Where a quantized module leaves its integers, and why."""

from collections.abc import Iterator

import tvm
from tvm import relax

from ..errors import Decline
from ..ir.bindings import all_bindings, functions
from ..ir.operators import PRODUCTS
from ..ir.tensor import op_name, tensor
from ..precision.policies import COMMUTES_WITH_CASTS
from ..precision.quantized import (
    DEQUANTIZE,
    QUANTIZE,
    activations_of,
    data_of,
    has_weight,
    weight_of,
)
from ..simplify.builder import Builder
from ..simplify.rewrites.quantized import before_dequantizing, dequantized_operand, fields


def requantizations(mod: tvm.IRModule) -> Iterator[tuple[relax.Var, str]]:
    """Each quantize of something that was computed from 8-bit values, with its last operator."""
    for _, func in functions(mod):
        derived: dict[relax.Var, str] = {}
        for binding in all_bindings(func):
            name, value = op_name(binding.value), binding.value
            if name == QUANTIZE and value.args[0] in derived:
                yield binding.var, derived[value.args[0]]
            is_origin = name in (QUANTIZE, DEQUANTIZE) or (
                name in PRODUCTS and tensor(value).dtype == "int32"
            )
            if is_origin or any(var in derived for var in relax.analysis.free_vars(value)):
                derived[binding.var] = name


def _why_in_float(graph: Builder, call: relax.Call) -> str | None:
    operands, name = [x for arg in call.args for x in fields(graph, arg)], op_name(call)
    quantized = [x for x in operands if dequantized_operand(graph, x)]
    is_data = any(not graph.constants.is_constant(x) for x in quantized)
    if not (quantized if name in PRODUCTS else is_data and name != QUANTIZE):
        return None
    try:
        if name in PRODUCTS and not has_weight(call, graph.source):
            activations_of(call, graph.source)
        elif name in PRODUCTS:
            data_of(call, graph.source), weight_of(call, graph.source)
        elif name in COMMUTES_WITH_CASTS:
            before_dequantizing(graph, call)
        elif "attention" in name:
            return "its scores and its softmax are not quantized"
        else:
            return "only products compute in integers"
    except Decline as reason:
        return str(reason)
    return None


def left_in_float(mod: tvm.IRModule) -> Iterator[tuple[relax.Binding, str]]:
    for _, func in functions(mod):
        graph = Builder([], mod)
        for binding in all_bindings(func):
            if op_name(binding.value) and (reason := _why_in_float(graph, binding.value)):
                yield binding, reason
            graph.append(binding)
