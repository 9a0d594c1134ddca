"""Work on constants is done once, at compile time."""

from tvm import relax

from ..builder import Builder
from ..rule import Op, rule


@rule(Op(""))
def fold(graph: Builder, call: relax.Call) -> relax.Expr:
    return graph.constants.fold(call)
