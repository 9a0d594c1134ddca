"""What a converter is given, and the table of converters.

A converter takes the node, its inputs in order, and its attributes by name. An attribute that it
does not name is refused, unless it has its default value. Where an older opset has an attribute
in place of an input, the same parameter gets either. A graph comes as a function of its inputs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import onnx
from tvm.relax import Expr

from ...errors import Decline
from ...simplify.builder import Builder
from ..parts.values import cast, dtype_of

# A tensor, a sequence of them, or an optional value that is absent.
Value: TypeAlias = Expr | list[Expr] | None
# Gives a tuple for several outputs.
Converter: TypeAlias = Callable[..., Value | tuple[Value, ...]]
_C = TypeVar("_C", bound=Converter)
CONVERTERS: dict[str, Converter] = {}
MICROSOFT = "com.microsoft"
_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"


@dataclass(frozen=True)
class Node:
    graph: Builder
    operator: str  # with its domain, unless that is ONNX's own
    opset: int
    # For each output, whether anything reads it.
    wanted: list[bool]


class UseDefinition(Decline):
    """The converter leaves this node to ONNX's function body."""


def converts(names: str, domain: str = "") -> Callable[[_C], _C]:
    def register(converter: _C) -> _C:
        CONVERTERS.update({f"{domain}.{name}".lstrip("."): converter for name in names.split()})
        return converter

    return register


def refuse_if(condition: object, **attribute: object) -> None:
    """For an attribute of which a converter follows only some values."""
    if condition:
        ((name, value),) = attribute.items()
        raise Decline(f"its attribute {name}={value!r} is not supported")


def in_full_precision(converter: Callable[..., Expr]) -> Callable[..., Expr]:
    """For a formula whose steps would overflow or round in the type of its data.

    It gets 16-bit floats as float32, and integers as float64. Its result is rounded once.
    """

    @functools.wraps(converter)
    def convert(node: Node, x: Expr, *others: Expr | None, **attributes: object) -> Expr:
        dtype = dtype_of(x)
        wide = "float32" if "float" in dtype and dtype != "float64" else "float64"
        widened = [
            each if each is None or dtype_of(each) != dtype else cast(node.graph, each, wide)
            for each in (x, *others)
        ]
        return cast(node.graph, converter(node, *widened, **attributes), dtype)

    return convert


def element_type(code: int) -> str:
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name if code else "undefined"
    if name not in _TYPES.split():
        raise Decline(f"the type {onnx.TensorProto.DataType.Name(code).lower()} is not supported")
    return name
