"""LSTM, GRU and RNN at any length. Relax has no loop, so the steps run in one kernel.

The product with the input does not depend on the state, and is an ordinary matmul ahead of it.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, te, tirx
from tvm.ir import Expr, Var
from tvm.relax import op

from ...compat import assertion
from ...errors import Decline
from ...ir.tensor import int64
from ...kernel import emit as loops
from ...simplify.builder import Builder
from . import moving
from .values import cast, computing_type, constant, dtype_of, emit, scalar, shape_of

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
Activation = Callable[[Expr], Expr]
# LLVM splits a vector that is wider than the CPU's.
_LANES, _COLUMNS = 16, 64


@dataclass(frozen=True)
class Cell:
    """Gates come in ONNX's order: i, o, f, c for an LSTM, and z, r, h for a GRU."""

    kind: str
    activations: Sequence[Activation]
    is_reversed: bool = False
    resets_after_product: bool = False
    couples_gates: bool = False


class _Steps:
    """The kernel. `extra` holds an LSTM's peepholes, or the last recurrent bias of a GRU."""

    def __init__(self, cell: Cell, inputs: list[Var], outputs: list[Var]) -> None:
        self.cell = cell
        self.given, self.weight, self.first_h, self.first_c, self.lengths, self.extra = inputs
        self.y, self.h, self.c, self.sums, self.reset = outputs
        self.size = int(self.h.shape[1])
        self.zero = tirx.const(0, self.h.dtype)

    def statement(self) -> tirx.Stmt:
        steps, batch, _ = self.y.shape

        def sequence(b: Expr) -> tirx.Stmt:
            length = self.lengths[b]
            return loops.sequence(
                [
                    assertion(
                        tirx.all(length >= 0, length <= steps),
                        "a sequence length lies outside its axis",
                    ),
                    self._units(
                        lambda j: [
                            (self.h, [b, j], self.first_h[b, j]),
                            (self.c, [b, j], self.first_c[b, j]),
                        ]
                    ),
                    loops.loop(
                        length,
                        lambda t: self._step(b, length - 1 - t if self.cell.is_reversed else t),
                    ),
                    loops.loop(
                        steps - length,
                        lambda t: self._units(lambda j: [(self.y, [t + length, b, j], self.zero)]),
                    ),
                ]
            )

        return loops.loop(batch, sequence)

    def _units(self, stores: Callable[[Expr], list[tuple[Var, list[Any], Expr]]]) -> tirx.Stmt:
        def strip(start: Expr, count: int) -> tirx.Stmt:
            return loops.vector(
                count, lambda i: loops.sequence(loops.store(*s) for s in stores(start + i))
            )

        return loops.strips(self.size, _LANES, strip)

    def _project(self, state: Callable[[Expr], Expr], first: int, gates: int) -> tirx.Stmt:
        """Fills `sums` with the state's product with the weights of some gates."""

        def strip(start: Expr, count: int) -> tirx.Stmt:
            column = start + first * self.size

            def add(sums: list[Var], k: Expr, i: Expr) -> tirx.Stmt:
                return loops.store(sums[0], [i], sums[0][i] + state(k) * self.weight[k, column + i])

            def accumulate(sums: list[Var]) -> tirx.Stmt:
                return loops.loop(
                    self.size,
                    lambda k: loops.vectors(count, _LANES, functools.partial(add, sums, k)),
                )

            def finish(_: int, i: Expr, total: Expr) -> tirx.Stmt:
                return loops.store(self.sums, [column + i], total)

            return loops.register_tile((1, count), _LANES, self.zero, accumulate, finish)

        return loops.strips(gates * self.size, _COLUMNS, strip)

    def _step(self, b: Expr, t: Expr) -> tirx.Stmt:
        cell, size = self.cell, self.size
        f, g, out = (list(cell.activations) * 3)[:3]  # an RNN has one, a GRU two

        def gate(index: int, j: Expr) -> Expr:
            return self.given[t, b, index * size + j] + self.sums[index * size + j]

        def result(j: Expr, value: Expr) -> list[tuple[Var, list[Any], Expr]]:
            return [(self.h, [b, j], value), (self.y, [t, b, j], self.h[b, j])]

        def lstm(j: Expr) -> list[tuple[Var, list[Any], Expr]]:
            def opening(index: int) -> Expr:
                return f(gate(index, j) + self.extra[index * size + j] * self.c[b, j])

            forget = 1 - opening(0) if cell.couples_gates else opening(2)
            memory = forget * self.c[b, j] + opening(0) * g(gate(3, j))
            return [(self.c, [b, j], memory), *result(j, opening(1) * out(self.c[b, j]))]

        def gru(j: Expr) -> list[tuple[Var, list[Any], Expr]]:
            recurrent = self.sums[2 * size + j] + self.extra[j]
            recurrent = f(gate(1, j)) * recurrent if cell.resets_after_product else recurrent
            new, kept = g(self.given[t, b, 2 * size + j] + recurrent), self.reset[j]
            return [
                (self.reset, [j], f(gate(0, j))),
                *result(j, (1 - kept) * new + kept * self.h[b, j]),
            ]

        if cell.kind == "GRU" and not cell.resets_after_product:
            reset = self._units(lambda j: [(self.reset, [j], f(gate(1, j)) * self.h[b, j])])
            products = [
                self._project(lambda k: self.h[b, k], 0, 2),
                reset,
                self._project(lambda k: self.reset[k], 2, 1),
            ]
        else:
            products = [self._project(lambda k: self.h[b, k], 0, GATES[cell.kind])]
        update = {"LSTM": lstm, "GRU": gru, "RNN": lambda j: result(j, f(gate(0, j)))}[cell.kind]
        return loops.sequence([*products, self._units(update)])


@dataclass(frozen=True)
class Weights:
    """Those of one direction, with all gates along the first axis."""

    input: relax.Expr
    recurrent: relax.Expr
    input_bias: relax.Expr | None = None
    recurrent_bias: relax.Expr | None = None
    peepholes: relax.Expr | None = None


def recur(
    graph: Builder,
    cell: Cell,
    x: relax.Expr,
    weights: Weights,
    states: Sequence[relax.Expr | None],
    lengths: relax.Expr | None = None,
) -> list[relax.Expr]:
    """From `x[step, batch, feature]` and the first h and c to all h, and the last h and c."""
    (steps, batch, _), size, dtype = shape_of(x), shape_of(weights.recurrent)[1], computing_type(x)
    if not isinstance(size, int):
        raise Decline("its hidden size must be fixed")
    columns = GATES[cell.kind] * size

    def wide(given: relax.Expr | None, *shape: Any) -> relax.Expr:
        return moving.full(
            graph, shape, constant(0, dtype) if given is None else cast(graph, given, dtype)
        )

    bias, extra = wide(weights.recurrent_bias, columns), wide(weights.peepholes, 3 * size)
    if cell.kind == "GRU":  # the reset gate may scale the last one
        extra = moving.cut(graph, bias, 0, 2 * size, columns)
        bias = op.concat([moving.cut(graph, bias, 0, 0, 2 * size), wide(None, size)])
    given = cast(graph, op.matmul(x, op.permute_dims(weights.input)), dtype) + (
        wide(weights.input_bias, columns) + bias
    )
    lengths = scalar(graph, steps) if lengths is None else cast(graph, lengths, "int64")
    operands = [
        given,
        op.permute_dims(wide(weights.recurrent, columns, size)),
        *(wide(state, batch, size) for state in states),
        moving.full(graph, [batch], lengths),
        extra,
    ]

    def kernel(*inputs: te.Tensor) -> list[te.Tensor]:
        state = list(inputs[2].shape)
        shapes = [[inputs[0].shape[0], *state], state, state, [int64(columns)], [int64(size)]]
        return loops.extern(
            "steps",
            inputs,
            [(shape, dtype) for shape in shapes],
            lambda i, o: _Steps(cell, i, o).statement(),
        )

    args = [emit(graph, operand) for operand in operands]
    results = graph.emit(graph.module.call_te(kernel, *args, primfunc_name_hint=cell.kind.lower()))
    return [cast(graph, relax.TupleGetItem(results, index), dtype_of(x)) for index in range(3)]
