"""When attention pays in bfloat16, and how its values are packed."""

from tvm import relax, te, tirx
from tvm.ir import Var

from ....ir.extents import Extent, fixed, provably_equal, size_hint
from ....ir.tensor import tensor, tensors
from ....kernel import emit
from ....precision.formats import BFLOAT16, FLOAT32
from ....simplify.builder import Builder
from ..loops.narrow_attention import keys_in_a_chunk, pack_values
from ..machine import Machine
from ..microkernels import Microkernel, Sizes, choose, fastest
from ..microkernels.record import usual_count

OPERATORS = "nn.attention nn.attention_bias layout_ext.masked_attention"
_LEAST_QUERIES = 32  # that outweigh rounding and packing all the keys and values


def sizes_of(call: relax.Call, queries: Extent) -> Sizes:
    """One tile serves both products."""
    features, values = (fixed(x.shape[-1]) for x in tensors(call.args)[1:3])
    return Sizes(values, usual_count(queries), 1, features, values)


def narrow_kernel(machine: Machine, call: relax.Call) -> Microkernel | None:
    """The microkernel of bfloat16 that is faster for this attention than float32's, if any."""
    q, _, v, *_ = operands = tensors(call.args)
    if not all(x.has_shape for x in operands) or call.attrs.window_size is not None:
        return None
    (_, queries, *fixed_in_q), (_, keys, *fixed_in_v) = q.shape, v.shape
    is_fixed = all(isinstance(n, int) and n for n in (*fixed_in_q, *fixed_in_v))
    # If the two lengths are one, few queries have few keys to pack.
    is_free_alike = not isinstance(queries, int) and provably_equal(queries, keys)
    if not is_fixed or not (is_free_alike or size_hint(queries).least >= _LEAST_QUERIES):
        return None
    sizes = sizes_of(call, queries)
    usual = choose(machine, BFLOAT16, BFLOAT16, FLOAT32, sizes.run)
    usual = usual or choose(machine, FLOAT32, FLOAT32, FLOAT32)
    kernel = usual and fastest(machine, usual, BFLOAT16, BFLOAT16, sizes)
    return kernel if kernel and kernel.left == BFLOAT16 else None


def scaled(q: relax.Expr, scale: float) -> relax.Expr:
    wide = relax.op.astype(q, "float32") * relax.const(scale, "float32")
    return relax.op.astype(wide, "bfloat16")


def packed_values(graph: Builder, call: relax.Call, kernel: Microkernel) -> relax.Expr:
    size = keys_in_a_chunk(kernel, fixed(tensor(call.args[0]).shape[-1]))

    def body(inputs: list[Var], outputs: list[Var]) -> tirx.Stmt:
        return pack_values(inputs[0], outputs[0], kernel.lanes)

    def pack(v: te.Tensor) -> te.Tensor:
        batch, keys, heads, values = v.shape
        shape = [batch, heads, (keys + size - 1) // size, values, size]
        return emit.extern("packed_values", [v], [(shape, "uint16")], body)

    return graph.emit(graph.module.call_te(pack, call.args[2]))
