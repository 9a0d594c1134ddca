"""Keeps LLVM from holding an epilogue's constants in the registers that a tile's sums need."""

from tvm import tirx
from tvm.ir import Call

from ....compat import intrinsic_name, llvm_import
from ....kernel import emit
from ....kernel.nests import Nest
from ....kernel.stages import find_all
from ....kernel.vector_math import FUNCTIONS
from ..machine import Machine

# It has no instruction, and only claims to overwrite the registers.
_CLAIM = """
define linkonce_odr void @layout_ext_free_registers() alwaysinline {{
  call void asm sideeffect "", "{}"()
  ret void
}}
"""


def after_tile(machine: Machine, nest: Nest, epilogue: tirx.Stmt) -> tirx.Stmt:
    """A polynomial has many constants. LLVM takes its loops for the hotter ones, loads those once
    for the whole task, and spills the sums, which halves the speed."""
    name = "xmm" if "avx" in machine.features else "q" if "neon" in machine.features else None
    if name is None or FUNCTIONS.keys().isdisjoint(map(intrinsic_name, find_all(Call, nest.value))):
        return epilogue
    code = _CLAIM.format(",".join(f"~{{{name}{i}}}" for i in range(machine.registers)))
    claim = tirx.Evaluate(tirx.call_extern("void", "layout_ext_free_registers"))
    return emit.sequence([llvm_import(code, claim), epilogue])
