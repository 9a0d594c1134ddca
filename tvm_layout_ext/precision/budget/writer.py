"""Writes a plan in Relax: casts for 16 bits, Q/DQ pairs for 8, and packed weights for 4."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op

from ...compat import replace_attrs
from ...ir.bindings import map_bindings, with_value
from ...ir.constants import from_numpy
from ..blocks import Blocks, pack
from ..formats import BLOCK_SIZE, FLOAT32, NIBBLES, Format, Scales
from ..nodes import with_dtype
from ..quantized import output_axis
from .calibration import SMALLEST_STEP, DataRounding, WeightRounding
from .layers import Layer, Operand

_AT_RUN_TIME = Scales.ROW, Scales.BLOCK


class Narrowing(NamedTuple):
    data: DataRounding
    weight: WeightRounding | Format = FLOAT32  # a format alone for an operand that is no constant


def _number(value: float, dtype: str = "float32") -> relax.Expr:
    return from_numpy(np.array(value, dtype))


def _in_blocks(weight: WeightRounding) -> relax.Expr:
    assert weight.scale is not None
    columns, zero = weight.values[0, :, 0].T, 2 ** (NIBBLES.bits - 1)
    blocks = Blocks(NIBBLES.bits, BLOCK_SIZE, columns.shape[1], (), True, rounds_data=True)
    return blocks.of_arrays(pack(columns + zero, blocks.bits), weight.scale, np.array(zero))


class _Writer:
    def __init__(self, plan: Mapping[Layer | Operand, Narrowing]) -> None:
        self.plan = plan
        self.layers = {x.var: x for x in plan if isinstance(x, Layer)}
        self.residuals = {x.var: own.data for x, own in plan.items() if isinstance(x, Operand)}
        self.carried = {
            binding.var: rounding
            for operand in dict.fromkeys(layer.operand for layer in self.layers.values())
            if (rounding := self._sole_rounding(operand)) is not None
            for binding in operand.carriers
        }
        # For a tensor and a rounding of it: its narrow values, and the step of each row.
        self.narrow: dict[tuple[relax.Expr, int], tuple[relax.Expr, relax.Expr | None]] = {}
        self.bindings: list[relax.Binding] = []
        self.is_dataflow = False

    def _sole_rounding(self, operand: Operand) -> DataRounding | None:
        """That which all its readers take, if it can be applied before the tensor is moved."""
        first, *others = (self.plan[x].data if x in self.plan else None for x in operand.layers)
        if first is None or first.format == FLOAT32 or first.format.scales in _AT_RUN_TIME:
            return None
        has_others = operand.readers > len(operand.layers) and operand not in self.plan
        is_sole = not has_others and all(x is first for x in others)
        is_data_alone = not any(x.call.args[1].same_as(operand.var) for x in operand.layers)
        return first if is_sole and is_data_alone else None

    def rewrite(self, binding: relax.Binding) -> list[relax.Binding]:
        self.bindings, self.is_dataflow = [], isinstance(binding.var, relax.DataflowVar)
        if (var := binding.var) in self.carried:
            self._carry(binding, self.carried[var])
        elif var in self.layers:
            self._product(binding, self.layers[var])
        else:
            self.bindings.append(binding)
        if var in self.residuals:
            self._store_narrow(var, self.residuals[var])
        return self.bindings

    def _store_narrow(self, var: relax.Var, rounding: DataRounding) -> None:
        """The variable then holds what the bytes stand for, which fuses into each sum."""
        if (key := (var, id(rounding))) not in self.narrow:
            exact = self._bind(self.bindings.pop().value, var.ty, var.name)
            self.narrow[key] = self._rounded(exact, rounding)
        assert rounding.step is not None
        zero = _number(rounding.zero, rounding.format.dtype)
        value = op.dequantize(self.narrow[key][0], from_numpy(rounding.step), zero, -1)
        shifted = value if rounding.shift is None else value + from_numpy(rounding.shift)
        self.bindings.append(relax.VarBinding(var, shifted))

    def _bind(self, value: relax.Expr, ty: relax.Type, name: str) -> relax.Var:
        var = (relax.DataflowVar if self.is_dataflow else relax.Var)(name, ty)
        self.bindings.append(relax.VarBinding(var, value))
        return var

    def _rounded(
        self, x: relax.Expr, rounding: DataRounding
    ) -> tuple[relax.Expr, relax.Expr | None]:
        if (key := (x, id(rounding))) in self.narrow:
            return self.narrow[key]
        name, dtype, own = getattr(x, "name", "data"), rounding.format.dtype, None
        if rounding.step is None:
            values = op.astype(x, dtype)
        else:
            steps = x if rounding.shift is None else x - from_numpy(rounding.shift)
            is_even = np.ptp(rounding.step) == 0
            steps = steps * from_numpy(1 / (rounding.step[0] if is_even else rounding.step))
            if rounding.format.scales is Scales.ROW:
                steps = self._bind(steps, x.ty, name)
                largest = op.max(op.abs(steps), -1, keepdims=True)
                own = op.maximum(largest * _number(1 / rounding.levels), _number(SMALLEST_STEP))
                ty = relax.TensorType([*x.ty.shape.values[:-1], 1], "float32")
                own = self._bind(own, ty, name)
                steps = steps * self._bind(_number(1) / own, ty, name)
            values = op.quantize(steps, _number(1), _number(rounding.zero, dtype), -1, dtype)
        self.narrow[key] = self._bind(values, with_dtype(x.ty, dtype), name), own
        return self.narrow[key]

    def _carry(self, binding: relax.Binding, rounding: DataRounding) -> None:
        old, value = binding.var, binding.value
        var = type(old)(old.name, with_dtype(old.ty, rounding.format.dtype))
        if isinstance(binding, relax.MatchCast):
            self.bindings.append(relax.MatchCast(var, self._rounded(value, rounding)[0], var.ty))
        else:
            args = [self._rounded(value.args[0], rounding)[0], *value.args[1:]]
            self.bindings.append(relax.VarBinding(var, relax.Call(value.op, args, value.attrs)))
        self.narrow[old, id(rounding)] = var, None

    def _product(self, binding: relax.Binding, layer: Layer) -> None:
        (rounding, weight), call = self.plan[layer], layer.call
        data, own = call.args[0], None
        is_in_blocks = rounding.format.scales is Scales.BLOCK  # the product itself rounds those
        if rounding.format != FLOAT32 and not is_in_blocks:
            data, own = self._rounded(data, rounding)
        if rounding.step is not None:
            zero = _number(rounding.zero, rounding.format.dtype)
            data = op.dequantize(data, _number(1), zero, -1)
        if isinstance(weight, Format):
            right, offset = op.astype(call.args[1], weight.dtype), None
        elif is_in_blocks:
            right, offset = _in_blocks(weight), weight.offset
        else:
            right, offset = from_numpy(layer.as_written(weight.values)), weight.offset
            if weight.scale is not None:
                zeros = from_numpy(np.zeros(len(weight.scale), weight.values.dtype))
                right = op.dequantize(right, from_numpy(weight.scale), zeros, output_axis(call))
        result = relax.Call(call.op, [data, right], replace_attrs(call.attrs, out_dtype="float32"))
        if offset is not None:
            result = self._bind(result, layer.var.ty, layer.var.name)
            result = (result if own is None else result * own) + from_numpy(offset)
        self.bindings.append(with_value(binding, result))


def write(mod: tvm.IRModule, plan: Mapping[Layer | Operand, Narrowing]) -> tvm.IRModule:
    """The variables that held the layers' results go on holding them."""
    return map_bindings(mod, _Writer(plan).rewrite) if plan else mod
