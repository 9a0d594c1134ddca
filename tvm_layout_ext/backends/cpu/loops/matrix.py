"""One tile of a product in AMX's registers, each of which holds several rows."""

from tvm import tirx
from tvm.ir import Expr, Var

from ....ir.extents import int64
from ....kernel import emit
from ....kernel.addresses import held, read, write
from ..microkernels import MatrixKernel, Microkernel, amx
from .tile import Place, TileProduct, load


class MatrixProduct(TileProduct):
    """It must run inside its microkernel's `configured`, for this tile and run."""

    kernel: MatrixKernel
    run: int

    def statement(self) -> tirx.Stmt:
        height, lanes, columns = amx.height(self.tile), self.kernel.lanes, self.tile.columns
        firsts = range(0, self.tile.rows, height)
        sums = [
            (amx.SUMS[i][j], self.sums.buffer, self.sums.offset + row * columns + column, columns)
            for i, row in enumerate(firsts)
            for j, column in enumerate(range(0, columns, lanes))
        ]
        begin = emit.sequence(amx.clear(register) for register, *_ in sums)
        if self.resumes is not None:
            begin = tirx.IfThenElse(self.resumes, emit.sequence(amx.load(*s) for s in sums), begin)
        starts = emit.array(self.tile.rows, "int64")

        def start(r: Expr) -> tirx.Stmt:
            return write(starts, r, int64(self.left.row(r)))

        # A register is loaded with one pitch. Rows that lie otherwise are copied together first.
        uneven = [int64(self.left.even(int64(row))) < height for row in firsts]
        copy = emit.array(
            self.tile.rows * self.run * self.kernel.depth, held(self.left.buffer.dtype)
        )
        copying = [emit.allocate(copy), emit.loop(self.tile.rows, start)]
        adding = tirx.IfThenElse(
            tirx.any(*uneven),
            emit.sequence([*copying, self._add(starts, copy, uneven)]),
            emit.sequence([*(start(int64(row)) for row in firsts), self._add(starts, copy, [])]),
        )
        # TVM shrinks an array to the elements that it sees used, and sees only a register's first.
        last = self.sums.offset + self.tile.rows * columns - 1
        touch = write(self.sums.buffer, last, tirx.const(0, self.kernel.total.dtype))
        stores = (amx.store(*s) for s in sums)
        return emit.sequence([emit.allocate(starts), begin, adding, touch, *stores])

    def _add(self, starts: Var, copy: Var, uneven: list[Expr]) -> tirx.Stmt:
        height, span, depth = amx.height(self.tile), amx.span(self.run), self.kernel.depth
        down, across = self.tile.rows // height, self.tile.columns // self.kernel.lanes
        length, width = self.run * depth, self.tile.columns * depth

        def copy_rows(i: int, first: Expr) -> tirx.Stmt:
            def piece(r: Expr, at: Expr, count: int) -> tirx.Stmt:
                source = Place(self.left.buffer, read(starts, r) + first + at)
                return load(Place(copy, r * length + at), source, count)

            def row(r: Expr) -> tirx.Stmt:
                return emit.strips(length, self.kernel.lanes * depth, lambda *at: piece(r, *at))

            return emit.when([uneven[i]], emit.loop(height, row, start=i * height))

        def data(i: int, first: Expr, k: Expr) -> tirx.Stmt:
            at = read(starts, i * height) + first + k * depth
            in_place = amx.load(amx.DATA[i], self.left.buffer, at, self.left.pitch)
            copied = amx.load(amx.DATA[i], copy, i * height * length + k * depth, length)
            return tirx.IfThenElse(uneven[i], copied, in_place) if uneven else in_place

        def turn(first: Expr, k: Expr, step: Expr) -> tirx.Stmt:
            parts = list(self._prefetches(starts, step, span))
            # Each load comes just before its first use, so that it overlaps the product before.
            for i in range(down):
                parts.append(data(i, first, k))
                for j in range(across):
                    at = self.right.offset + step * width + j * self.kernel.lanes * depth
                    parts += [amx.load(amx.WEIGHTS[j], self.right.buffer, at, width)] * (i == 0)
                    parts.append(self.kernel.multiply(amx.SUMS[i][j], amx.DATA[i], amx.WEIGHTS[j]))
            return emit.sequence(parts)

        def one_run(index: Expr, first: Expr) -> tirx.Stmt:
            turns = emit.hidden(
                self.run // span,
                lambda n: emit.loop(
                    n, lambda t: turn(first, t * span, index * self.run + t * span)
                ),
            )
            return emit.sequence([*(copy_rows(i, first) for i in range(len(uneven))), turns])

        return emit.loop(
            self.runs, lambda i: emit.named([self.left.run(i)], lambda at: one_run(i, at[0]))
        )


def tile_product(kernel: Microkernel) -> type[TileProduct]:
    return MatrixProduct if isinstance(kernel, MatrixKernel) else TileProduct
