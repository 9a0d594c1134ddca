"""A kernel that only reshapes becomes a view of its operand."""

import tvm
from tvm import relax, tirx
from tvm.target import Target

from ....compat import Block
from ....ir.bindings import map_bindings, with_value
from ....ir.extents import reshape
from ....ir.tensor import op_name, tensor
from ....kernel.stages import buffers_of, find_all
from ..library import kernels_of
from ..ops.reshapes import RESHAPES


def _is_fixed_and_filled(func: tirx.PrimFunc) -> bool:
    return all(isinstance(e, tirx.IntImm) and e.value for x in buffers_of(func) for e in x.shape)


def _only_reshapes(func: tirx.PrimFunc) -> bool:
    stages = [block for block in find_all(Block, func.body) if block.writes]
    return bool(stages) and all(RESHAPES in stage.annotations for stage in stages)


def reshapes_as_views(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    """TVM's search for them may fail on free or empty extents, so it is not shown such kernels."""
    kernels = {n: f for n, f in kernels_of(mod).items() if not _is_fixed_and_filled(f)}
    marked = {n for n, f in kernels.items() if len(buffers_of(f)) == 2 and _only_reshapes(f)}

    def view(binding: relax.Binding) -> list[relax.Binding]:
        call = binding.value
        if op_name(call) != "relax.call_tir" or call.args[0] not in marked:
            return [binding]
        return [with_value(binding, reshape(call.args[1].fields[0], tensor(call).shape))]

    blank = (map_bindings(mod, view) if marked else mod).clone()
    for name, func in kernels.items():
        blank[name] = func.with_body(tirx.Evaluate(0))
    result = relax.transform.RewriteDataflowReshape()(blank)
    for name, func in kernels.items():
        result[name] = func
    return relax.transform.DeadCodeElimination()(result)
