"""Walks an ONNX graph node by node, with its branches and the bodies of its functions."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
import tvm
from tvm import relax

from ...compat import Constant
from ...errors import Decline, UserError, summary
from ...ir.constants import from_numpy
from ...ir.extents import Formula
from ...ir.tensor import tensor
from ...simplify.builder import Builder
from ..parts import branching
from ..parts.values import elements, emit, is_numeric, is_tensor
from . import lists, ops  # noqa: F401  (fills the table)
from .choices import Alias, Step, Trial, find_join, first_reader, nodes_before_next_choice, outline
from .limits import Growth, Stop
from .node import CONVERTERS, Converter, Node, UseDefinition, element_type
from .subgraphs import Subgraph, appends, joining_axis

# What a value of the graph holds: a tensor, a list for a sequence, or None for an empty optional.
Held: TypeAlias = "Formula | list[Held] | None"
_DEQUANTIZING = {"DequantizeLinear", "GatherBlockQuantized"}


class Refusal(UserError):
    """It names the node already."""


def _operator(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain not in ("", "ai.onnx") else node.op_type


def _label(node: ir.Node) -> str:
    return node.name or next((output.name for output in node.outputs if output.name), "")


@functools.cache
def _schema(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


def has_definition(operator: str, opset: int) -> bool:
    schema = _schema(operator, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def unsupported(model: ir.Model) -> dict[str, str]:
    """Each operator that cannot be read, with the name of a node that uses it."""
    opset, missing = model.opset_imports.get("", 1), dict[str, str]()
    for graph in model.graph, *model.functions.values():
        for node in ir.traversal.RecursiveGraphIterator(graph):
            operator = _operator(node)
            is_known = operator in (*CONVERTERS, "If") or node.op_identifier() in model.functions
            if not is_known and not has_definition(operator, opset):
                missing.setdefault(operator, _label(node))
    return missing


def _value(attr: ir.Attr) -> Any:
    if attr.type == ir.AttributeType.TENSOR:
        element_type(attr.value.dtype)
        return attr.value.numpy()
    return list(attr.value) if isinstance(attr.value, tuple | list) else attr.value


def _array(value: ir.Value, weight: ir.TensorProtocol) -> np.ndarray:
    """Integers of under a byte become int8, if their readers only take their values."""
    readers = {use.node.op_type for use in value.uses()}
    is_short = weight.dtype.is_integer() and weight.dtype.bitwidth < 8
    if is_short and readers <= _DEQUANTIZING and not value.is_graph_output():
        return weight.numpy().astype("int8")
    element_type(weight.dtype)
    return weight.numpy()


@functools.cache
def _parameter_names(converter: Converter) -> set[str] | None:
    parameters = inspect.signature(converter).parameters.values()
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return None if takes_all else {p.name for p in parameters}


@functools.cache
def _defaults(operator: str, opset: int) -> dict[str, Any]:
    attributes = schema.attributes if (schema := _schema(operator, opset)) else {}
    protos = {name: a.default_value for name, a in attributes.items() if a.default_value.name}
    return {name: _value(ir.serde.deserialize_attribute(proto)) for name, proto in protos.items()}


class Walk:
    """`weights` keeps the constants that were read, for another walk over the same model."""

    def __init__(
        self, model: ir.Model, graph: Builder, weights: dict[ir.Value, relax.Expr]
    ) -> None:
        self.model, self.graph, self.weights, self.growth = model, graph, weights, Growth(model)
        self.opsets: Mapping[str, int] = model.opset_imports
        self.arguments: Mapping[str, ir.Attr] = {}  # the attributes of the function being expanded
        self.caller: str | None = None  # and the name of the node that calls it
        self.values: dict[ir.Value, Held] = {}
        self.is_in_loop = False
        self.ranks: dict[ir.Value, int] = {}  # that the next state of a loop must have

    def module(self, params: Mapping[ir.Value, relax.Var]) -> tvm.IRModule:
        self.values = {**self.weights, **params}
        self.model.graph.sort()
        nodes = [node for node in self.model.graph if self.weights.keys().isdisjoint(node.outputs)]
        with self.graph.block() as bindings:
            results = self._run(nodes, self.model.graph.outputs)
            for output, result in zip(self.model.graph.outputs, results, strict=True):
                if not is_tensor(result):
                    raise UserError(
                        f"the output {output.name!r} is no tensor. Export only tensors."
                    )
            output = self.graph.emit(results[0] if len(results) == 1 else relax.Tuple(results))
            output = output if isinstance(output, relax.Var) else self.graph.bind(output)
        body = relax.SeqExpr([relax.BindingBlock(bindings)], output)
        free = {
            s: s for param in params.values() for s in relax.analysis.tir_vars_in_type(param.ty)
        }
        main = relax.Function(
            list(params.values()), body, relax.analysis.erase_to_well_defined(output.ty, free)
        )
        main = main.with_attr({"global_symbol": "main", "num_input": len(params)})
        self.graph.module.add_func(
            relax.analysis.remove_all_unused(self.graph.module.normalize(main)), "main"
        )
        return relax.transform.ConvertToDataflow(1)(
            relax.transform.DeadCodeElimination()(self.graph.module.get())
        )

    @staticmethod
    def _nodes(graph: ir.Graph) -> list[Step]:
        graph.sort()
        return list(graph)

    def _get(self, value: ir.Value | None) -> Held:
        if value is None or not (value.name or value in self.values):
            return None
        if value not in self.values:
            if (weight := value.const_value) is None:
                raise Decline(f"nothing defines its input {value.name!r}")
            self.values[value] = self.weights[value] = from_numpy(_array(value, weight))
            if isinstance(weight, ir.ExternalTensor):
                weight.release()
        known = self.values[value]
        return self.graph.emit(known) if isinstance(known, relax.Call) else known

    def _run(self, nodes: Sequence[Step], outputs: Sequence[ir.Value]) -> list[Held]:
        pending, postponed = collections.deque(nodes), set[ir.Node]()
        while pending:
            node = pending.popleft()
            if isinstance(node, Alias):
                self.values.update(zip(node.outputs, map(self._get, node.sources), strict=True))
                continue
            self.growth.count(node)
            with self._blaming(node), self.graph.naming(self._layer(node)):
                if _operator(node) != "If":
                    self._define(node, self._convert(node))
                    continue
                condition, branches = self._get(node.inputs[0]), self._branches(node)
                if not is_tensor(condition):
                    raise Decline("its condition is no tensor")
                if is_numeric(known := elements(self.graph, condition)):
                    pending.extendleft(reversed(branches[not known[0]]))
                elif (results := self._choose(condition, branches, node.outputs)) is not None:
                    self._define(node, results)
                elif node not in postponed and (delay := first_reader(node, pending)):
                    postponed.add(node)
                    pending.insert(delay, node)
                elif not self._join_where_ranks_agree(node, condition, pending):
                    # What follows depends on the ranks, and so becomes part of each branch.
                    self.growth.split()
                    both = [
                        functools.partial(self._run_forked, [*branch, *pending], outputs)
                        for branch in branches
                    ]
                    return branching.fork(self.graph, condition, both)
        return list(map(self._get, outputs))

    def _run_forked(self, nodes: Sequence[Step], outputs: Sequence[ir.Value]) -> list[Held]:
        """Exporters write branches of another rank that are never taken, as for a squeeze."""
        results = self._run(nodes, outputs)
        for output, x in zip(outputs, results, strict=True):
            if output in self.ranks and is_tensor(x) and x.ty.ndim != self.ranks[output]:
                raise UserError(f"{output.name!r} changes the rank of a loop's state")
        return results

    def _join_where_ranks_agree(
        self, choice: ir.Node, condition: relax.Expr, pending: collections.deque[Step]
    ) -> bool:
        """Takes into each branch only as many of the pending nodes as even out its results."""
        ahead = nodes_before_next_choice(pending)
        trials = [self._try(branch, choice, ahead) for branch in self._branches(choice)]
        if (join := find_join(choice, pending, trials)) is None:
            return False
        self._run(join.outside, ())
        both = [
            functools.partial(self._run_forked, [*branch, *join.inside], join.results)
            for branch in self._branches(choice)
        ]
        results = branching.fork(self.graph, condition, both)
        self.values.update(zip(join.results, results, strict=True))
        for _ in *join.outside, *join.inside:
            pending.popleft()
        return True

    def _try(self, branch: Sequence[Step], choice: ir.Node, ahead: Sequence[ir.Node]) -> Trial:
        """What each node would give after this branch, as far as they can be read."""
        found: Trial = {}
        with self.graph.constants.branch(), self.graph.block(), contextlib.suppress(UserError):
            for node in choice, *ahead:
                self._run(branch if node is choice else [node], ())
                found |= {v: outline(self.graph, self.values.get(v)) for v in node.outputs}
        return found

    def _layer(self, node: ir.Node) -> str:
        """The nodes in a function's body are named after the node that calls it."""
        if self.caller is None:
            return _label(node)
        return f"{self.caller}/{node.name}" if node.name else self.caller

    def _branches(self, node: ir.Node) -> list[list[Step]]:
        graphs = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        return [[*graph, Alias(node.outputs, graph.outputs)] for graph in graphs]

    def _choose(
        self,
        condition: relax.Expr,
        branches: list[list[Step]],
        outputs: Sequence[ir.Value],
    ) -> list[Held] | None:
        both = [functools.partial(self._run, branch, outputs) for branch in branches]
        steps = (step for branch in branches for step in branch if isinstance(step, ir.Node))
        if self.is_in_loop and any(map(appends, steps)):
            axes = [joining_axis(self.model, output) for output in outputs]
            with contextlib.suppress(Refusal):  # that of a branch which may never be taken
                return lists.choose(self.graph, condition, both, axes)
        return branching.choose(self.graph, condition, both)

    @contextlib.contextmanager
    def _blaming(self, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except (Refusal, Stop):
            raise
        except Exception as error:
            cause = summary(error).rstrip(".")
            raise Refusal(f"node {_label(node)!r} ({_operator(node)}): {cause}.") from error

    def _define(self, node: ir.Node, results: Sequence[Held]) -> None:
        for index, output in enumerate(node.outputs):
            if index < len(results) and (results[index] is not None or node.op_type == "Optional"):
                self.values[output] = value = self._emitted(results[index])
                if (
                    not node.inputs
                    and node.graph is self.model.graph
                    and isinstance(value, Constant)
                ):
                    self.weights[output] = value
            elif output.uses() or output.is_graph_output():
                raise Decline(f"its output {index} is not supported")

    def _emitted(self, result: Held) -> Held:
        if isinstance(result, list):
            return list(map(self._emitted, result))
        return emit(self.graph, result) if isinstance(result, relax.Expr) else result

    def _attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        given = {
            name: self.arguments.get(a.ref_attr_name) if a.is_ref() else a
            for name, a in node.attributes.items()
        }
        return {name: ir.Attr(name, a.type, a.value) for name, a in given.items() if a is not None}

    def _convert(self, node: ir.Node) -> Sequence[Held]:
        operator, opset = _operator(node), self.opsets.get(node.domain, 1)
        inputs, attributes = list(map(self._get, node.inputs)), self._attributes(node)
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            return self._expand(node, function, inputs, attributes)
        with contextlib.suppress(UseDefinition):
            if operator in CONVERTERS:
                wanted = [
                    bool(output.uses()) or output.is_graph_output() for output in node.outputs
                ]
                return self._call(Node(self.graph, operator, opset, wanted), inputs, attributes)
        try:
            function = self._definition(node, inputs, attributes)
            return self._expand(node, function, inputs, attributes)
        except Refusal as refusal:
            raise Decline(f"in its definition, {refusal}") from refusal

    def _call(
        self, node: Node, inputs: list[Held], attributes: Mapping[str, ir.Attr]
    ) -> Sequence[Held]:
        converter, defaults = CONVERTERS[node.operator], _defaults(node.operator, node.opset)
        values: dict[str, Any] = {
            name: Subgraph(attr.value, self.model, functools.partial(self._apply, attr.value))
            if attr.type == ir.AttributeType.GRAPH
            else _value(attr)
            for name, attr in attributes.items()
        }
        names = _parameter_names(converter)
        for name, value in list(values.items()):
            is_default = name in defaults and np.array_equal(value, defaults[name])
            if is_default and (names is None or name not in names):
                del values[name]
            elif names is not None and name not in names:
                raise Decline(f"its attribute {name}={value!r} is not supported")
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        results = converter(node, *inputs, **values)
        return results if isinstance(results, tuple) else [results]

    def _apply(
        self, body: ir.Graph, *inputs: Held, steps_left: int = 0, like: Sequence[Held] = ()
    ) -> list[Held]:
        self.values.update(zip(body.inputs, inputs, strict=True))
        before, outer = self.growth.repeats, (self.is_in_loop, self.ranks)
        pairs = zip(body.outputs, like, strict=False)
        self.is_in_loop, self.ranks = True, {v: x.ty.ndim for v, x in pairs if is_tensor(x)}
        try:
            results = self._run(list(body), body.outputs)
        finally:
            self.is_in_loop, self.ranks = outer
        self.growth.expect((self.growth.repeats - before) * steps_left)
        return results

    def _definition(
        self, node: ir.Node, inputs: list[Held], attributes: dict[str, ir.Attr]
    ) -> ir.Function:
        """ONNX's own function body. Some depend on the attributes and on the inputs' types."""
        opset = self.opsets[node.domain]
        if (
            not has_definition(_operator(node), opset)
            or (schema := _schema(node.op_type, opset)) is None
        ):
            raise Decline("it is not supported")
        for name, declared in schema.attributes.items():
            if declared.default_value.name:
                attributes.setdefault(name, ir.serde.deserialize_attribute(declared.default_value))
        if schema.has_function:
            version = min(schema.function_opset_versions, key=lambda v: (v > opset, -v))
            body = schema.get_function_with_opset_version(version)
        else:
            names = [
                [f"{i}" if v is not None and v.name else "" for i, v in enumerate(side)]
                for side in (node.inputs, node.outputs)
            ]
            proto = onnx.helper.make_node(node.op_type, *names)
            proto.attribute.extend(map(ir.serde.serialize_attribute, attributes.values()))
            version = min(
                schema.context_dependent_function_opset_versions, key=lambda v: (v > opset, -v)
            )
            body = schema.get_context_dependent_function_with_opset_version(
                version,
                proto.SerializeToString(),
                [_type_proto(x).SerializeToString() for x in inputs],
            )
        if not body:
            raise Decline("ONNX defines no function for these attributes and types")
        function = onnx.FunctionProto.FromString(body)
        # An optional output that was not asked for has no node.
        made = {name for inner in function.node for name in inner.output}
        function.input.extend(name for name in function.output if name not in made)
        return ir.serde.deserialize_function(function)

    def _expand(
        self,
        node: ir.Node,
        function: ir.Function,
        inputs: list[Held],
        attributes: Mapping[str, ir.Attr],
    ) -> list[Held]:
        outer = self.opsets, self.arguments, self.caller
        self.caller = self._layer(node)
        defaults = {
            name: attr for name, attr in function.attributes.items() if attr.value is not None
        }
        self.opsets, self.arguments = (
            {**self.opsets, **function.opset_imports},
            {**defaults, **attributes},
        )
        self.values.update(
            zip(function.inputs, [*inputs, *[None] * len(function.inputs)], strict=False)
        )
        try:
            return self._run(list(function), function.outputs)
        finally:
            self.opsets, self.arguments, self.caller = outer


def _type_proto(x: Held) -> onnx.TypeProto:
    if not is_tensor(x):
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor(x).dtype))
    return onnx.helper.make_tensor_type_proto(
        code, [e if isinstance(e, int) else None for e in tensor(x).shape]
    )
