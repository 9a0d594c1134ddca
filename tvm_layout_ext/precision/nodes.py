"""What each call may do under AutoCast, judged from the call alone."""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.target import Target

from ..compat import attribute_values
from ..ir.constants import Constants
from ..ir.graph import Step, Value
from ..ir.operators import PRODUCTS, attribute
from ..ir.tensor import op_name, tensors
from ..runtime.arguments import Inputs
from . import ranges
from .policies import NO_BFLOAT16, REASONS, Policy
from .sums import AVERAGING, SUMMED_WIDE_BY_TVM

WIDE = "float32"
# A large constant of theirs is a limit, and seldom reaches the result.
_BOUNDING = {"relax.clip", "relax.maximum", "relax.minimum"}
_SUMMED_WIDE = {*AVERAGING, *SUMMED_WIDE_BY_TVM}


@dataclass
class Settings:
    dtype: str
    accumulate: str
    keeps: Callable[[relax.Call], bool]
    # Parameters that were declared narrow for this run.
    narrow_inputs: Collection[relax.Var] = ()
    # Variables whose values on the samples do not fit.
    out_of_range: Collection[relax.Var] = ()
    # Variables that stay as they are, since a cast would change what a quantize makes of them.
    quantized: Collection[relax.Var] = ()
    # Variables that must be computed wide, each with the reason.
    wide: Mapping[relax.Var, str] = field(default_factory=dict)
    samples: Sequence[Inputs] = ()
    entry: str | None = None  # the function that takes the samples, if there are several
    target: Target | None = None
    # Whether an operator that sums may give the narrow type too, so that libraries match it.
    for_libraries: bool = False
    # Variables that may pass the narrow type's range, since nothing bounds them.
    unbounded: Collection[relax.Var] = ()
    constants: Constants = field(default_factory=Constants)


class Role(enum.Enum):
    WIDE = "stays as it was written"
    ALWAYS = "takes narrow operands"
    FOLLOW = "is narrow or wide as a whole"
    NARROWS = "is the model's own cast to the narrow type"
    WIDENS = "is the model's own cast from the narrow type"


class Node(NamedTuple):
    role: Role
    reason: str = ""
    # The dtypes of the results when the operands are narrow.
    results: tuple[str, ...] = ()
    # Whether its result derives from a constant too large for the narrow type.
    is_large: bool = False


def with_dtype(ty: relax.TensorType, dtype: str) -> relax.TensorType:
    return relax.TensorType(ty.shape, dtype, ty.vdevice, ty.ndim if ty.shape is None else -1)


def policy_of(name: str) -> Policy:
    policy = attribute(name, "TMixedPrecisionPolicy")
    return Policy.NEVER if policy is None or policy < 0 else Policy(int(policy))


def narrow_call(call: relax.Call, args: list[relax.Expr], role: Role, acc: str) -> relax.Call:
    """As in TVM's pass, `FInferMixedPrecision` sees the call before its operands are cast."""
    infer = attribute(op_name(call), "FInferMixedPrecision")
    if role is Role.ALWAYS and infer is not None:
        old, call = call.args, infer(call, tvm.DataType(acc))
        new = dict(zip(old, args, strict=True))
        args = [new.get(arg, arg) for arg in call.args]
    return relax.Call(call.op, args, call.attrs, call.ty_args, call.span)


def _stand_in(arg: relax.Expr, dtype: str) -> relax.Expr:
    def narrow(ty: relax.Type) -> relax.Type:
        if isinstance(ty, relax.TupleType):
            return relax.TupleType(list(map(narrow, ty.fields)))
        return with_dtype(ty, dtype) if getattr(ty, "dtype", None) == WIDE else ty

    return relax.Var("narrow", narrow(arg.ty)) if tensors([arg]) else arg


def _is_bias(step: Step) -> bool:
    sources = (op_name(r.value.producer.binding.value) for r in step.operands if r.value.producer)
    return op_name(step.binding.value) == "relax.add" and any(x in PRODUCTS for x in sources)


def _unfit(step: Step, role: Role, settings: Settings) -> Node | None:
    """The verdict if a value that the call reads would not survive."""
    call, dtype = step.binding.value, settings.dtype
    scalars = [arg.value for arg in call.args if isinstance(arg, tirx.FloatImm)]
    scalars += [v for v in attribute_values(call.attrs).values() if isinstance(v, float)]
    is_summed_wide = settings.for_libraries and op_name(call) in _SUMMED_WIDE
    is_term = role is Role.ALWAYS or is_summed_wide or (settings.for_libraries and _is_bias(step))
    scalars = [] if is_summed_wide else scalars  # its epsilon is never narrowed
    free = [r.value for r in step.operands if r.value.is_free and r.value.tensor.dtype == WIDE]
    for values in [*scalars, *(constant_of(value, settings) for value in free)]:
        if values is None:
            continue
        largest = ranges.largest_magnitude(values)
        if ranges.overflows(largest, dtype):
            is_passed_on = role is Role.FOLLOW and op_name(call) not in _BOUNDING
            return Node(Role.WIDE, f"one of its constants overflows {dtype}", (), is_passed_on)
        # Among the terms of a sum, tiny ones matter only if there are no others.
        if ranges.vanishes(largest if is_term else values, dtype):
            return Node(Role.WIDE, f"one of its constants vanishes in {dtype}")
    if any(var in settings.out_of_range for var in relax.analysis.free_vars(call)):
        return Node(Role.WIDE, f"on the samples, an operand leaves the range of {dtype}")
    return None


def constant_of(value: Value, settings: Settings) -> np.ndarray | None:
    return None if value.expr is None else settings.constants.array(value.expr)


def read_node(
    step: Step, settings: Settings, builder: relax.BlockBuilder, reads_large: bool
) -> Node:
    call, dtype = step.binding.value, settings.dtype
    operands = [ref.value.tensor.dtype for ref in step.operands]
    results = [value.tensor.dtype for value in step.results]
    if isinstance(step.binding, relax.MatchCast):
        is_plain = operands == results == [WIDE] and step.operands[0].tensor.rank >= 0
        if is_plain and (reason := settings.wide.get(step.binding.var)):
            return Node(Role.WIDE, reason)
        return Node(Role.FOLLOW, results=(dtype,)) if is_plain else Node(Role.WIDE, "it is a check")

    name = op_name(call)
    if name == "relax.astype" and (operands, results) == ([WIDE], [dtype]):
        return Node(Role.NARROWS, "the model casts here")
    if name == "relax.astype" and (operands, results) == ([dtype], [WIDE]):
        return Node(Role.WIDENS, "the input is declared narrow")
    policy = Policy.FOLLOW if settings.for_libraries and name in _SUMMED_WIDE else policy_of(name)
    role = Role.ALWAYS if policy is Policy.ALWAYS else Role.FOLLOW
    if policy is Policy.NEVER:
        return Node(Role.WIDE, REASONS.get((name, policy), "its policy is never"))
    if WIDE not in operands or set(results) != {WIDE}:
        return Node(Role.WIDE, "it does not compute float32 from float32")
    is_static = all(value.tensor.is_static for value in step.results)
    is_in_pattern = settings.for_libraries and name == "relax.permute_dims"
    if is_static and not is_in_pattern and all(ref.value.is_free for ref in step.operands):
        return Node(Role.WIDE, "it reads only constants")
    if step.binding.var in settings.quantized:
        return Node(Role.WIDE, "it lies in a quantized region")
    if reason := settings.wide.get(step.binding.var):
        return Node(Role.WIDE, reason)
    if settings.keeps(call):
        return Node(Role.WIDE, "`keep` names it")
    if dtype == "bfloat16" and name in NO_BFLOAT16:
        return Node(Role.WIDE, "it has no bfloat16 lowering")
    if reads_large:
        reason = f"an operand holds a constant that overflows {dtype}"
        return Node(Role.WIDE, reason, (), role is Role.FOLLOW)
    if verdict := _unfit(step, role, settings):
        return verdict

    args = [_stand_in(arg, dtype) for arg in call.args]
    trial = narrow_call(call, args, role, settings.accumulate)
    try:
        narrowed = tuple(result.dtype for result in tensors([builder.normalize(trial)]))
    except (TypeError, ValueError, tvm.error.InternalError):
        return Node(Role.WIDE, f"it has no type with {dtype} operands")
    if not set(narrowed) <= ({dtype, WIDE} if role is Role.ALWAYS else {dtype}):
        return Node(Role.WIDE, "its attributes fix the type of its result")
    if dtype in narrowed and step.binding.var in settings.out_of_range:
        return Node(Role.WIDE, f"on the samples, its result leaves the range of {dtype}")
    return Node(role, REASONS.get((name, policy), f"its policy is {policy.name.lower()}"), narrowed)
