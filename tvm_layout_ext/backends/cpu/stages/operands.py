"""Operators whose kernels read an operand as it is stored, before it is unpacked or permuted."""

import tvm
from tvm.target import Target

from ....ir.bindings import all_bindings, functions
from ....ir.operators import DEQUANTIZE_BLOCKS
from ....ir.tensor import op_name
from ....precision.policies import ATTENTION
from ....simplify.driver import rewrite
from ..machine import Machine
from ..ops.attention import attention_kernel
from ..ops.blocks import packed_matmul


def lower_with_operands(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    used = {op_name(b.value) for _, func in functions(mod) for b in all_bindings(func)}
    if used.isdisjoint([DEQUANTIZE_BLOCKS, *ATTENTION.operators]):
        return mod
    machine = Machine.of(target)
    return rewrite(mod, [packed_matmul(machine), attention_kernel(machine)])
