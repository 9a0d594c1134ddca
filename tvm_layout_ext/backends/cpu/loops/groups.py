"""Loops for a convolution whose groups are no wider than a vector.

They are those of a depthwise one, but each lane takes its data from its own group. Neighbouring
outputs share that shuffled vector, as they would a load.
"""

from dataclasses import replace

from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load, loaded_buffer
from ....ir.extents import fixed, substitute
from ....kernel import emit
from ....kernel.addresses import offset_of, read, write
from ....kernel.formulas import is_float
from ....kernel.nests import Accumulation, Nest, without_cast
from ....kernel.stages import shape_of
from ....precision.formats import FLOAT32, INT8, INT32, Format
from ..blocking import is_far
from ..machine import Machine
from ..microkernels import Microkernel, choose
from .tile import Place
from .window import At, WindowLoops, without_padding


def _operands(sums: Accumulation) -> tuple[Expr, Expr]:
    term = without_padding(sums)[1]
    return (term.a, term.b) if is_float(term) else (without_cast(term.a), without_cast(term.b))


def group_kernel(machine: Machine, data: Format, total: Format, inputs: int) -> Microkernel | None:
    """One whose step takes 32 bits of data for each lane: a float, or several integers."""
    weight = INT8 if data.is_byte else data
    kernel = choose(machine, data, weight, total, inputs)
    return kernel if kernel and (data == FLOAT32 or (total == INT32 and kernel.depth > 1)) else None


class GroupLoops(WindowLoops):
    def __init__(self, nest: Nest, sums: Accumulation, machine: Machine) -> None:
        data, weight = _operands(sums)
        *_, self.steps, _, depth = map(fixed, shape_of(loaded_buffer(weight)))
        inputs = self.steps * depth
        kernel = group_kernel(machine, Format.of(data.ty), Format.of(sums.term.ty), inputs)
        assert kernel is not None
        # From here on, the last summed axis counts the steps through a group.
        self.kernel, self.member = kernel, Var("none", "int64")
        if inputs > 1:
            self.member = list(sums.axes)[-1]
            term = substitute(sums.term, {self.member: self.member * depth})
            sums = replace(sums, axes=sums.axes | {self.member: self.steps}, term=term)
        super().__init__(nest, sums, machine)
        self.data, self.weight, self.lanes = *_operands(sums), kernel.lanes
        groups = fixed(shape_of(loaded_buffer(data))[-1]) // inputs
        self.outputs = fixed(nest.axes[self.channel]) // groups
        # A shuffle's pattern is a constant. A lone group needs none.
        self.written_out = {self.member: self.steps} if self.outputs < self.lanes else {}
        self.far = [self.data] * is_far(machine, loaded_buffer(data))

    @staticmethod
    def fits(sums: Accumulation) -> bool:
        """Not if fusion has put a formula in the place of the data."""
        is_product = isinstance(without_padding(sums)[1], tirx.Mul)
        return is_product and all(isinstance(x, Load) for x in _operands(sums))

    def _update(self, at: At, guards: list[Expr], totals: Place, count: int) -> tirx.Stmt:
        """A last vector is whole too: the totals and the weight have room for it."""
        lanes, terms = self.lanes, self.lanes * self.kernel.depth

        def vector(start: int) -> tirx.Stmt:
            here, own = at | {self.channel: at[self.channel] + start}, totals.offset + start
            weight = substitute(self.weight, here)
            total = self.kernel.step(
                read(totals.buffer, own, lanes),
                self._spread(here, min(lanes, count - start) // self.outputs),
                read(loaded_buffer(weight), offset_of(weight), terms),
            )
            return write(totals.buffer, own, total, lanes)

        vectors = emit.sequence(map(vector, range(0, count, lanes)))
        return emit.when([substitute(guard, at) for guard in guards], vectors)

    def _spread(self, at: At, groups: int) -> Expr:
        """For each lane, one step's inputs of its group. Lanes beyond the last group repeat it."""
        depth, words = self.kernel.depth, 1 if groups == 1 else groups * self.steps
        start = offset_of(substitute(self.data, at if groups == 1 else at | {self.member: 0}))
        source = read(loaded_buffer(self.data), start, words * depth)
        if depth > 1:
            source = tirx.reinterpret(f"int32x{words}" if words > 1 else "int32", source)
        if groups == 1:
            spread = tirx.Broadcast(source, self.lanes)
        else:
            member, owners = fixed(at.get(self.member, 0)), range(self.lanes)
            picks = [min(lane // self.outputs, groups - 1) * self.steps + member for lane in owners]
            # TVM wants no fewer lanes to pick from than it picks.
            spread = tirx.Shuffle([source] * -(-self.lanes // words), picks)
        dtype = f"{self.kernel.left.dtype}x{self.lanes * depth}"
        return tirx.reinterpret(dtype, spread) if depth > 1 else spread
