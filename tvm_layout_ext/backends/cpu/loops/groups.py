"""Loops for a convolution whose groups are no wider than a vector.

They are those of a depthwise one, but each lane takes its data from its own group. Neighbouring
outputs share that shuffled vector, as they would a load.
"""

from tvm import tirx
from tvm.ir import Expr, Var

from ....compat import Load, loaded_buffer
from ....ir.extents import fixed, substitute
from ....kernel import emit
from ....kernel.addresses import offset_of, read, write
from ....kernel.nests import Accumulation, Nest
from ....kernel.stages import shape_of
from ..blocking import is_far
from ..machine import Machine
from .tile import Place
from .window import At, WindowLoops, without_padding


class GroupLoops(WindowLoops):
    def __init__(self, nest: Nest, sums: Accumulation, machine: Machine) -> None:
        super().__init__(nest, sums, machine)
        self.data, self.weight = self.term.a, self.term.b
        self.inputs = fixed(shape_of(loaded_buffer(self.weight))[-2])
        data = loaded_buffer(self.data)
        groups = fixed(shape_of(data)[-1]) // self.inputs
        self.outputs = fixed(nest.axes[self.channel]) // groups
        # A shuffle's pattern is a constant. A lone group needs none.
        self.member = list(sums.axes)[-1] if self.inputs > 1 else Var("none", "int64")
        self.written_out = {self.member: self.inputs} if self.outputs < self.lanes else {}
        self.far = [self.data] * is_far(machine, data)

    @staticmethod
    def fits(sums: Accumulation) -> bool:
        """Not if fusion has put a formula in the place of the data."""
        term = without_padding(sums)[1]
        return isinstance(term, tirx.Mul) and isinstance(term.a, Load) and isinstance(term.b, Load)

    def _update(self, at: At, guards: list[Expr], totals: Place, count: int) -> tirx.Stmt:
        def vector(start: int) -> tirx.Stmt:
            here, own = at | {self.channel: at[self.channel] + start}, totals.offset + start
            lanes, weight = min(self.lanes, count - start), substitute(self.weight, here)
            term = self._spread(here, lanes) * read(loaded_buffer(weight), offset_of(weight), lanes)
            return write(totals.buffer, own, read(totals.buffer, own, lanes) + term, lanes)

        vectors = emit.sequence(map(vector, range(0, count, self.lanes)))
        return emit.when([substitute(guard, at) for guard in guards], vectors)

    def _spread(self, at: At, lanes: int) -> Expr:
        """For each lane, one input of its group."""
        if self.outputs == lanes:
            element = substitute(self.data, at)
            return tirx.Broadcast(element, lanes) if lanes > 1 else element
        start = offset_of(substitute(self.data, at | {self.member: 0}))
        groups = read(loaded_buffer(self.data), start, lanes // self.outputs * self.inputs)
        member = fixed(at.get(self.member, 0))
        picks = [lane // self.outputs * self.inputs + member for lane in range(lanes)]
        # TVM wants no fewer lanes to pick from than it picks.
        return tirx.Shuffle([groups] * -(-self.outputs // self.inputs), picks)
