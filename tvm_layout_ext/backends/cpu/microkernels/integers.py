"""Dot products of 8-bit and 16-bit integers into int32. None saturates."""

from collections.abc import Callable

from tvm import tirx
from tvm.ir import Expr

from ....precision.formats import INT8, INT16, INT32, UINT8, Format
from .record import Microkernel

Step = Callable[[Expr, Expr, Expr], Expr]


def _accumulating(name: str) -> Step:
    return lambda sums, left, right: tirx.call_llvm_pure_intrin(sums.ty, name, sums, left, right)


def _then_added(name: str) -> Step:
    def step(sums: Expr, left: Expr, right: Expr) -> Expr:
        added = sums + tirx.call_llvm_pure_intrin(sums.ty, name, left, right)
        # The fence has no instruction. Without it, LLVM adds the products of several steps to one
        # another first, and spills the sums to make room for them.
        bits = tirx.reinterpret(str(sums.ty).replace("int", "float"), added)
        fenced = tirx.call_llvm_pure_intrin(bits.ty, "llvm.arithmetic.fence", bits)
        return tirx.reinterpret(sums.ty, fenced)

    return step


def _bytes(name: str, left: Format, features: str, lanes: int, intrinsic: str) -> Microkernel:
    step = _accumulating(f"llvm.{intrinsic}")
    return Microkernel(name, left, INT8, INT32, frozenset(features.split()), lanes, step, 4)


def _words(name: str, feature: str, lanes: int, intrinsic: str) -> list[Microkernel]:
    step, features = _then_added(f"llvm.{intrinsic}"), frozenset([feature])
    return [
        Microkernel(own, INT16, right, INT32, features, lanes, step, depth=2, scratch=1, cycles=0.6)
        for own, right in ((name, INT16), (f"{name} by int8", INT8))
    ]


def _small_bytes(name: str, feature: str, lanes: int, pairs: str, words: str) -> Microkernel:
    """Pairs of products are added in 16 bits first, which hold 2 * 255 * 64."""

    def step(sums: Expr, left: Expr, right: Expr) -> Expr:
        halves = tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", f"llvm.{pairs}", left, right)
        ones = tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes)
        return _then_added(f"llvm.{words}")(sums, halves, ones)

    types, features = (UINT8, INT8, INT32), frozenset([feature])
    return Microkernel(
        name, *types, features, lanes, step, depth=4, largest=64, scratch=2, cycles=1
    )


MICROKERNELS = [
    _bytes("vnni512", UINT8, "avx512vnni", 16, "x86.avx512.vpdpbusd.512"),
    _bytes("vnni256", UINT8, "avxvnni", 8, "x86.avx512.vpdpbusd.256"),
    _bytes("sdot", INT8, "dotprod", 4, "aarch64.neon.sdot"),
    _small_bytes(
        "pmaddubsw512", "avx512bw", 16, "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"
    ),
    _small_bytes("pmaddubsw256", "avx2", 8, "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    *_words("pmaddwd512", "avx512bw", 16, "x86.avx512.pmaddw.d.512"),
    *_words("pmaddwd256", "avx2", 8, "x86.avx2.pmadd.wd"),
]
