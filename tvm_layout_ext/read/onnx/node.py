"""What a converter is given, and the table of converters.

A converter takes the node, its inputs in order, and its attributes by name. An attribute that it
does not name is refused, unless it has its default value. Where an older opset has an attribute
in place of an input, the same parameter gets either. A graph comes as a function of its inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx

from ...errors import Decline
from ...simplify.builder import Builder

# Gives a tensor, a tuple for several outputs, or a list for a sequence.
Converter = Callable[..., Any]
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


def converts(names: str, domain: str = "") -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update({f"{domain}.{name}".lstrip("."): converter for name in names.split()})
        return converter

    return register


def element_type(code: int) -> str:
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name if code else "undefined"
    if name not in _TYPES.split():
        raise Decline(f"the type {onnx.TensorProto.DataType.Name(code).lower()} is not supported")
    return name
