"""What the schedule rules share."""

import abc

from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ..compat import Block, BlockRealize
from ..kernel import emit
from ..kernel.stages import variables
from .elementwise import emit_elementwise
from .machine import Machine
from .nests import Nest, read_nests
from .window import emit_reduction


class NestRule(dlight.ScheduleRule, abc.ABC):
    """Takes a kernel that has a nest of its kind. The kernel's other nests get plain vector loops.

    The loops are generated outright: schedule primitives can express a partial tile only as a
    predicate, which undoes the vectorization.
    """

    @abc.abstractmethod
    def loops(self, nest: Nest, machine: Machine) -> tirx.Stmt | None:
        """The loops for a nest of this rule's kind."""

    def is_target_available(self, target: Target) -> bool:
        return target.kind.name == "llvm"

    def apply(
        self, func: tirx.PrimFunc, target: Target, tunable: bool = False
    ) -> s_tir.Schedule | None:
        nests = read_nests(func) if self.is_target_available(target) else None
        if not nests:
            return None
        machine = Machine.of(target)
        own = [self.loops(nest, machine) if isinstance(nest, Nest) else None for nest in nests]
        if all(stmt is None for stmt in own):
            return None
        body = emit.sequence(
            _generic(nest, machine) if stmt is None else stmt
            for nest, stmt in zip(nests, own, strict=True)
        )
        root, used = func.body.block, variables(body) - set(func.params)
        written = [nest.buffer for nest in nests if isinstance(nest, Nest)]
        buffers = [b for b in dict.fromkeys([*root.alloc_buffers, *written]) if b in used]
        block = Block([], [], [], root.name_hint, body, None, buffers, [], root.annotations)
        return s_tir.Schedule(func.with_body(BlockRealize([], True, block)))


def _generic(nest: Nest | tirx.Stmt, machine: Machine) -> tirx.Stmt:
    if not isinstance(nest, Nest):
        return nest
    return (emit_reduction if nest.reduction else emit_elementwise)(nest, machine)
