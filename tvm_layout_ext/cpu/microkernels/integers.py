"""Dot products of 8-bit and 16-bit integers into int32. None saturates, as `vpmaddubsw` would."""

from collections.abc import Callable

from tvm import tirx
from tvm.ir import Expr

from .record import Microkernel

Step = Callable[[Expr, Expr, Expr], Expr]


def _accumulating(name: str) -> Step:
    return lambda sums, left, right: tirx.call_llvm_pure_intrin(sums.ty, name, sums, left, right)


def _then_added(name: str) -> Step:
    return lambda sums, left, right: sums + tirx.call_llvm_pure_intrin(sums.ty, name, left, right)


def _bytes(name: str, left: str, features: str, lanes: int, intrinsic: str) -> Microkernel:
    step = _accumulating(f"llvm.{intrinsic}")
    return Microkernel(name, left, "int8", "int32", frozenset(features.split()), lanes, step, 4)


def _words(name: str, feature: str, lanes: int, intrinsic: str) -> Microkernel:
    step = _then_added(f"llvm.{intrinsic}")
    return Microkernel(name, "int16", "int16", "int32", frozenset([feature]), lanes, step, 2, 1)


MICROKERNELS = [
    _bytes("vnni512", "uint8", "avx512vnni", 16, "x86.avx512.vpdpbusd.512"),
    _bytes("vnni256", "uint8", "avxvnni", 8, "x86.avx512.vpdpbusd.256"),
    _bytes("sdot", "int8", "dotprod", 4, "aarch64.neon.sdot"),
    _words("pmaddwd512", "avx512bw", 16, "x86.avx512.pmaddw.d.512"),
    _words("pmaddwd256", "avx2", 8, "x86.avx2.pmadd.wd"),
]
