"""Intel's AMX: eight registers of up to 16 rows of 64 bytes, and products of whole registers."""

from dataclasses import dataclass

from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import assertion, llvm_import
from ....ir.extents import Extent, fixed, int64, size_hint
from ....kernel import emit
from ....kernel.addresses import read, write
from ....precision.formats import BFLOAT16, FLOAT32, INT8, INT32, UINT8, Format
from ..machine import Machine
from .record import Microkernel, Sizes, Tile, usual_count

_SIDE = 16  # the most rows of a register, and the most words in a row
_WORD = 4
# A tile is up to two by two registers of sums, from two of data and two of weights.
SUMS, DATA, WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
# In cycles: a product of registers, a row from the second-level cache, and what a register of sums
# takes to leave through memory. The last two are fitted to times on Sapphire Rapids.
_PRODUCT, _ROW, _LEAVING = 16, 2, 100

# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). A grant holds for the process and its forks.
REQUEST = """
@layout_ext_tiles_granted = linkonce_odr hidden global i32 0
declare i64 @syscall(i64, ...)
define linkonce_odr hidden i32 @layout_ext_request_tiles() {
  %known = load atomic i32, ptr @layout_ext_tiles_granted acquire, align 4
  %is_known = icmp ne i32 %known, 0
  br i1 %is_known, label %done, label %ask
done:
  ret i32 1
ask:
  %status = call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)
  %is_granted = icmp eq i64 %status, 0
  %granted = zext i1 %is_granted to i32
  store atomic i32 %granted, ptr @layout_ext_tiles_granted release, align 4
  ret i32 %granted
}
"""
_DENIED = (
    "this model was compiled for AMX, and Linux denies the process its use. That takes a CPU with "
    "AMX, Linux 5.16 or later, and no signal stack too small for the tiles. Compile for a target "
    "without AMX in its mattr."
)


def instruction(name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *operands)


def _register(number: int) -> Expr:
    return tirx.const(number, "int8")


def _transfer(name: str, register: int, buffer: Var, offset: Extent, pitch: Extent) -> tirx.Stmt:
    """`pitch` counts the elements from one row to the next."""
    start, size = tirx.address_of(read(buffer, offset)), Format.of(str(buffer.dtype)).bits // 8
    return tirx.Evaluate(instruction(name, _register(register), start, int64(pitch * size)))


def load(register: int, buffer: Var, offset: Extent, pitch: Extent) -> tirx.Stmt:
    return _transfer("tileloadd64", register, buffer, offset, pitch)


def store(register: int, buffer: Var, offset: Extent, pitch: Extent) -> tirx.Stmt:
    return _transfer("tilestored64", register, buffer, offset, pitch)


def clear(register: int) -> tirx.Stmt:
    return tirx.Evaluate(instruction("tilezero", _register(register)))


def height(tile: Tile) -> int:
    """The rows in each of its registers."""
    return tile.rows if tile.rows <= _SIDE else tile.rows // 2


def span(run: int) -> int:
    """The steps that one product of registers takes. It divides the run, so none reads past it."""
    return max(n for n in range(1, _SIDE + 1) if run % n == 0)


@dataclass(frozen=True)
class MatrixKernel(Microkernel):
    """Its weight lies as for a dot product of vectors. `step` takes the numbers of registers."""

    def _cycles(self, tile: Tile, sizes: Sizes) -> float:
        rows, steps = height(tile), sizes.run // self.depth
        down, across, terms = tile.rows // rows, tile.columns // self.lanes, span(steps)
        # A register whose rows are not evenly spaced is loaded from a copy.
        line = sizes.line if isinstance(sizes.line, int) else usual_count(sizes.line) - 1
        copied = min((rows - 1) / line, 1) if line % rows else 0
        loads = down * rows * (1 + 2 * copied) + across * terms
        turn = max(down * across * _PRODUCT, loads * _ROW)
        tiles = -(-usual_count(sizes.rows) // tile.rows) * -(-sizes.columns // tile.columns)
        return tiles * (sizes.runs * steps // terms * turn + down * across * _LEAVING)

    def plan(self, machine: Machine, sizes: Sizes) -> tuple[float, Tile]:
        heights = [*range(2 * _SIDE, _SIDE, -2), *range(_SIDE, 0, -1)]
        tiles = [
            Tile(rows, across * self.lanes)
            for rows in heights
            for across in (2, 1)
            if rows <= size_hint(sizes.rows).most + 1
        ]
        best = min(tiles, key=lambda tile: self._cycles(tile, sizes))
        return self._cycles(best, sizes), best

    def short_tile(self, tile: Tile) -> Tile:
        return Tile(height(tile), tile.columns)

    def multiply(self, sums: int, data: int, weights: int) -> tirx.Stmt:
        return tirx.Evaluate(self.step(*map(_register, (sums, data, weights))))

    def permitted(self, body: tirx.Stmt) -> tirx.Stmt:
        """Unasked, Linux would end the process at the first instruction."""

        def checked(answer: Var) -> tirx.Stmt:
            asking = write(answer, 0, tirx.call_extern("int32", "layout_ext_request_tiles"))
            check = assertion(read(answer, 0) > 0, _DENIED)
            return emit.sequence([llvm_import(REQUEST, asking), check, body])

        return emit.local(1, "int32", checked)

    def configured(self, tile: Tile, run: Extent, body: tirx.Stmt) -> tirx.Stmt:
        """Released, the registers cost nothing when the thread is switched or idle."""
        rows, terms = height(tile), span(fixed(run))
        shapes = [(rows, _SIDE)] * 4 + [(rows, terms)] * 2 + [(terms, _SIDE)] * 2
        palette = bytearray(64)
        palette[0] = 1
        for register, (count, words) in enumerate(shapes):
            palette[16 + 2 * register], palette[48 + register] = words * _WORD, count

        def with_cell(cell: Var) -> tirx.Stmt:
            words = enumerate(memoryview(palette).cast("q"))
            return emit.sequence(
                [
                    *(write(cell, index, int64(word)) for index, word in words),
                    tirx.Evaluate(instruction("ldtilecfg", tirx.address_of(read(cell, 0)))),
                    body,
                    tirx.Evaluate(instruction("tilerelease")),
                ]
            )

        return emit.local(8, "int64", with_cell)


def _matrices(name: str, feature: str, left: Format, right: Format, total: Format) -> MatrixKernel:
    def step(*registers: Expr) -> Expr:
        return instruction(name, *registers)

    depth = _WORD * 8 // left.bits
    return MatrixKernel(name, left, right, total, frozenset([feature]), _SIDE, step, depth)


MICROKERNELS = [
    _matrices("tdpbusd", "amx-int8", UINT8, INT8, INT32),
    _matrices("tdpbf16ps", "amx-bf16", BFLOAT16, BFLOAT16, FLOAT32),
]
