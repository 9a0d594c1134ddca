"""What a converter is given, and the table of converters.

A converter takes the node and the arguments of PyTorch's operator, so one that it does not know is
an error. Its result is cast to the type that PyTorch gives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from tvm import relax

from ...simplify.builder import Builder
from ..parts.values import cast, is_tensor, scalar

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
# TVM's own converters are right for these.
BY_TVM = """
    _adaptive_avg_pool2d.default _adaptive_avg_pool3d.default _log_softmax.default _softmax.default
    _native_batch_norm_legit_no_training.default _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional.default bucketize.Tensor cond diagonal.default gelu.default
    hamming_window.default hamming_window.periodic hamming_window.periodic_alpha
    hamming_window.periodic_alpha_beta leaky_relu.default log_softmax.int logical_and.default
    logical_not.default logical_or.default logical_xor.default median.default median.dim
    permute.default relu.default roi_align.default round.decimals unsqueeze.default
""".split()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Node:
    graph: Builder
    call: fx.Node

    @property
    def operator(self) -> str:
        return self.call.target.__name__.partition(".")[0]

    @property
    def dtype(self) -> str:
        """That of the result, or of the first one."""
        example = self.call.meta["val"]
        return dtype_name((example[0] if isinstance(example, tuple | list) else example).dtype)

    def operand(self, value: Any, dtype: str = "") -> relax.Expr:
        """A tensor, a number or an extent, as a tensor of `dtype` or else of the result's type."""
        return (cast if is_tensor(value) else scalar)(self.graph, value, dtype or self.dtype)


def converts(names: str) -> Callable[[Converter], Converter]:
    """A name without an overload stands for all. One with it also keeps the operator whole."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register
