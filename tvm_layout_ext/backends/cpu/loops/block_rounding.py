"""Rounds the data of a matmul to bytes, in the blocks of its weight."""

import math

from tvm import tirx
from tvm.ir import Expr, Var

from ....kernel import emit
from ....kernel.addresses import read, write
from ....kernel.formulas import in_all_lanes
from ....kernel.stages import shape_of
from ....kernel.vector_math import nearest_integer
from ..descriptions import BlockProduct


def _across(name: str, vector: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{name}", vector)


def rounding_loops(product: BlockProduct, inputs: list[Var], outputs: list[Var]) -> tirx.Stmt:
    """Rounds each block of the data to bytes. It also leaves the block's step, and its sum."""
    (x,), (rounded, factors), size = inputs, outputs, product.size
    lanes = math.gcd(size, product.kernel.lanes)
    cells, inverse = emit.array(lanes, "int32"), emit.array(1, "float32")
    held, integers = read(cells, 0, lanes), f"int32x{lanes}"

    def one_block(block: Expr) -> tirx.Stmt:
        def values(i: Expr) -> Expr:
            return read(x, block * size + i * lanes, lanes)

        def measure(i: Expr) -> tirx.Stmt:
            # As integers, since a NaN is then the largest, and makes the step NaN.
            bits = tirx.reinterpret(integers, values(i)) & in_all_lanes(2**31 - 1, lanes, "int32")
            return write(cells, 0, tirx.Max(held, bits), lanes)

        def round_vector(i: Expr) -> tirx.Stmt:
            steps = nearest_integer(values(i) * in_all_lanes(read(inverse, 0), lanes), lanes)
            narrow = steps.astype(f"{rounded.dtype}x{lanes}")
            storing = write(rounded, block * size + i * lanes, narrow, lanes)
            return emit.sequence([storing, write(cells, 0, held + steps, lanes)])

        clear, step = (
            write(cells, 0, in_all_lanes(0, lanes, "int32"), lanes),
            read(factors, block * 2),
        )
        largest = tirx.reinterpret("float32", _across("smax", held))
        return emit.sequence(
            [
                *map(emit.allocate, (cells, inverse)),
                clear,
                emit.loop(size // lanes, measure),
                write(factors, block * 2, largest * tirx.const(1 / 127, "float32")),
                write(inverse, 0, 1 / tirx.Max(step, tirx.const(2**-126, "float32"))),
                clear,
                emit.loop(size // lanes, round_vector),
                write(factors, block * 2 + 1, step * _across("add", held).astype("float32")),
            ]
        )

    *rows, count, _ = shape_of(factors)
    return emit.threads(
        [math.prod(rows)], None, lambda i: emit.loop(count, one_block, start=i[0] * count)
    )
