"""Operators that exporters spell out in parts are put together again."""

from tvm import relax
from tvm.relax import op

from ...ir.extents import is_same, reshape
from ...ir.requirements import requirements
from ...ir.tensor import tensor
from ..builder import Builder
from ..rule import Op, require, rule, with_args


@rule(Op("power", "x", "exponent"))
def small_power(
    graph: Builder, call: relax.Call, x: relax.Expr, exponent: relax.Expr
) -> relax.Expr:
    count = graph.number(exponent)
    require(count in (1, 2, 3, 4) and call.ty == x.ty, "it is no small whole power")
    # TVM's `power` has the policy never, since it overflows; so has `square`.
    square = op.square(x)
    return {1: x, 2: square, 3: square * x, 4: op.square(square)}[int(count or 0)]


_CENTRED = Op("subtract", "x", Op("mean", "x", named="mean"), named="centred")
_SPREAD = Op(
    "sqrt",
    Op(
        "add",
        Op("mean", Op("square multiply", _CENTRED, named="squared"), named="variance"),
        "epsilon",
    ),
)


@rule(Op("add", Op("multiply", Op("divide", _CENTRED, _SPREAD), "gamma"), "beta"))
def layer_norm(
    graph: Builder,
    call: relax.Call,
    x: relax.Expr,
    gamma: relax.Expr,
    beta: relax.Expr,
    **parts: relax.Expr,
) -> relax.Expr:
    epsilon, last = graph.number(parts["epsilon"]), x.ty.ndim - 1
    require(
        epsilon is not None and call.ty == x.ty and tensor(x).dtype == "float32",
        "it is no plain norm",
    )
    require(
        graph.source(parts["squared"]).args[-1].same_as(graph.source(parts["squared"]).args[0]),
        "it squares nothing",
    )
    for mean in map(graph.source, (parts["mean"], parts["variance"])):
        require(
            mean.attrs.keepdims and list(mean.attrs.axis or []) in ([-1], [last]),
            "it is not over the last axis",
        )
    for weight in tensor(gamma), tensor(beta):
        require(
            weight.rank == 1 and is_same(weight.shape[0], tensor(x).shape[-1]),
            "a weight is no vector",
        )
    return op.nn.layer_norm(x, gamma, beta, [-1], float(epsilon or 0))


_PRODUCT = Op("matmul", "x", "weight", named="product")


@rule(Op("reshape", _PRODUCT), Op("reshape", Op("add", _PRODUCT, "bias")))
def linear_layer(
    graph: Builder,
    call: relax.Call,
    x: relax.Expr,
    weight: relax.Expr,
    product: relax.Expr,
    bias: relax.Expr | None = None,
) -> relax.Expr:
    """ONNX's Gemm takes matrices only. The reshape after it would keep the activation apart."""
    rows, matrix, result = tensor(x), tensor(weight), tensor(call)
    require(
        max(graph.uses[product], graph.uses[call.args[0]]) <= 1, "the product has other readers"
    )
    require(
        rows.rank == matrix.rank == 2 and rows.has_shape and result.has_shape,
        "it is no linear layer",
    )
    require(
        result.rank > 2 and is_same(result.shape[-1], matrix.shape[1]), "it regroups the columns"
    )
    require(
        bias is None or (tensor(bias).rank == 1 and call.args[0].ty == product.ty),
        "its bias is no vector",
    )
    y = with_args(graph.source(product), [reshape(x, [*result.shape[:-1], rows.shape[1]]), weight])
    return y if bias is None else y + bias


@rule(Op("reshape", Op("reshape", "x", named="inner")))
def reshape_twice(graph: Builder, call: relax.Call, x: relax.Expr, inner: relax.Expr) -> relax.Expr:
    require(
        tensor(call).has_shape and not requirements(graph.source(inner)),
        "the first one checks its extents",
    )
    return x if x.ty == call.ty else reshape(x, tensor(call).shape)


RULES = [small_power, layer_norm, linear_layer, reshape_twice]
