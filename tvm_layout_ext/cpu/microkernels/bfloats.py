"""Dot products of bfloat16 pairs. TVM has no LLVM type for them, so they pass as bits."""

from tvm import tirx
from tvm.ir import Expr

from .record import Microkernel

_BFDOT = """
declare <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(<4 x float>, <8 x bfloat>, <8 x bfloat>)
define linkonce_odr <4 x float> @layout_ext_bfdot(<4 x float> %sums, <8 x i16> %a, <8 x i16> %b) {
  %left = bitcast <8 x i16> %a to <8 x bfloat>
  %right = bitcast <8 x i16> %b to <8 x bfloat>
  %result = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(
    <4 x float> %sums, <8 x bfloat> %left, <8 x bfloat> %right)
  ret <4 x float> %result
}
"""


def _bfdot(sums: Expr, left: Expr, right: Expr) -> Expr:
    return tirx.call_pure_extern(sums.ty, "layout_ext_bfdot", sums, left, right)


MICROKERNELS = [
    Microkernel(
        "bfdot",
        "bfloat16",
        "bfloat16",
        "float32",
        frozenset({"bf16"}),
        4,
        _bfdot,
        depth=2,
        imports=_BFDOT,
    )
]
