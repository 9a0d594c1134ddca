"""Finds the values that may leave float16's range, from the form of a graph alone.

A trained layer keeps its activations in range. A long sum does not, nor does a product of two
activations, unless a softmax or a norm has bounded them. Such a value stays large until something
bounds it, or a division brings it back.
"""

import enum
import math
from collections.abc import Sequence

import tvm
from tvm import relax, tirx

from ..compat import Constant
from ..ir.bindings import all_bindings
from ..ir.constants import to_numpy
from ..ir.extents import Extent
from ..ir.graph import weights_of
from ..ir.loops import Loop, is_part_of_a_loop, loops_in
from ..ir.operators import PRODUCTS, qualified
from ..ir.tensor import op_name, tensor, tensors
from .policies import ATTENTION, COMMUTES_WITH_CASTS

# From this many terms on, a sum of values near 64 overflows.
_LONG = 1024
_SATURATING = qualified("""
    cos erf sigmoid sign sin tanh nn.batch_norm nn.group_norm nn.instance_norm nn.layer_norm
    nn.rms_norm
""")


class Size(enum.IntEnum):
    FIXED = enum.auto()  # a weight, or anything else that no input's values change
    SHARES = enum.auto()  # parts of a whole, such as a softmax's, so that their sum is bounded too
    BOUNDED = enum.auto()  # whatever the input, or by weights that follow such a value
    INPUT = enum.auto()  # as large as an input, before any convolution or matmul
    PLAIN = enum.auto()  # any other activation
    SMALL = enum.auto()  # the reciprocal of a large value
    LARGE = enum.auto()


def _is_long(extents: Sequence[Extent | None]) -> bool:
    return math.prod(n if isinstance(n, int) else _LONG for n in extents) >= _LONG


def _summed_extents(call: relax.Call) -> Sequence[Extent | None]:
    name, data = op_name(call), tensors(call.args)[0]
    if data.rank < 0:
        return [None]
    if name == "relax.matmul":
        return data.shape[-1:]
    if name == "relax.einsum":
        terms, _, kept = str(call.attrs.subscripts).replace(" ", "").partition("->")
        extents: dict[str, Extent] = {}
        for term, operand in zip(terms.split(","), tensors(call.args), strict=True):
            before, _, after = term.partition("...")
            extents.update(zip(before, operand.shape, strict=False))
            extents.update(zip(after[::-1], operand.shape[::-1], strict=False))
        return [extent for letter, extent in extents.items() if letter not in kept]
    axes = call.attrs.axis
    axes = range(data.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return [data.shape[axis] for axis in axes]


def _number(expr: relax.Expr) -> float | None:
    """The magnitude of a constant that has one element."""
    if isinstance(expr, tirx.FloatImm | tirx.IntImm):
        return abs(expr.value)
    is_single = isinstance(expr, Constant) and tensor(expr).elements == 1
    return abs(float(to_numpy(expr).item())) if is_single else None


def _clamps(name: str, call: relax.Call) -> bool:
    if name not in ("relax.clip", "relax.minimum"):
        return False
    limits = [number for arg in call.args if (number := _number(arg)) is not None]
    return len(limits) == len(call.args) - 1 and max(limits) < _LONG


class _Sizes:
    def __init__(self, func: relax.Function) -> None:
        self.known: dict[relax.Expr, Size] = dict.fromkeys(weights_of(func), Size.FIXED)
        # Where no attribute tells them apart, weights may come as matrices after the first input.
        self.maybe_weights = set(list(func.params)[1:] if not weights_of(func) else ())

    def of(self, expr: relax.Expr) -> Size:
        if isinstance(expr, relax.Var):
            return self.known.get(expr, Size.INPUT if tensors([expr]) else Size.FIXED)
        if isinstance(expr, relax.If):
            return max(self.of(expr.true_branch.body), self.of(expr.false_branch.body))
        return max(map(self.of, relax.analysis.free_vars(expr)), default=Size.FIXED)

    def record(self, var: relax.Var, value: relax.Expr) -> None:
        name, types = op_name(value), tensors([var])
        is_moved = not name or name in COMMUTES_WITH_CASTS
        if is_moved and self.maybe_weights.issuperset(relax.analysis.free_vars(value)):
            self.maybe_weights.add(var)
        size = self._of_call(name, value) if name else self.of(value)
        if not types:
            size = Size.FIXED
        elif not any("float" in each.dtype for each in types):
            size = min(size, Size.BOUNDED if types[0].dtype == "bool" else Size.INPUT)
        self.known[var] = size

    def _of_call(self, name: str, call: relax.Call) -> Size:
        if (largest := self.of(call)) is Size.FIXED:
            return largest
        if name == "relax.nn.softmax":
            return Size.SHARES
        if name in _SATURATING or _clamps(name, call):
            return Size.BOUNDED
        if name in ATTENTION.operators:
            return max(self.of(call.args[2]), Size.BOUNDED)
        if name in COMMUTES_WITH_CASTS:  # an index or a condition adds nothing
            data = [arg for arg in call.args if any("float" in t.dtype for t in tensors([arg]))]
            return max(Size.SHARES, *map(self.of, data)) if data else largest
        if name in (*PRODUCTS, "relax.einsum"):
            size = self._of_product(name, call)
            return Size.PLAIN if size is Size.INPUT else size
        if name in ("relax.sum", "relax.cumsum") and largest is not Size.SHARES:
            return Size.LARGE if _is_long(_summed_extents(call)) else largest
        if name == "relax.multiply":
            return self._of_multiple(*call.args)
        if name == "relax.divide":
            return self._of_ratio(*call.args)
        if name in ("relax.square", "relax.power") and largest >= Size.INPUT:
            return Size.LARGE
        if largest is Size.LARGE and name in ("relax.log", "relax.rsqrt"):
            return Size.PLAIN if name == "relax.log" else Size.SMALL
        return largest if name == "relax.astype" else max(largest, Size.BOUNDED)

    def _of_product(self, name: str, call: relax.Call) -> Size:
        operands = list(call.args)
        if name == "relax.einsum" and isinstance(operands[0], relax.Tuple):
            operands = list(operands[0].fields)
        *others, largest = sorted(map(self.of, operands))
        second = others[-1] if others else Size.FIXED
        if name not in ("relax.matmul", "relax.einsum") or second <= Size.SHARES:
            return max(largest, Size.BOUNDED)
        if _is_long(_summed_extents(call)):
            return Size.LARGE
        is_layer = operands[-1] in self.maybe_weights and tensor(operands[-1]).rank <= 2
        return largest if second is Size.BOUNDED or is_layer else Size.LARGE

    def _of_multiple(self, *factors: relax.Expr) -> Size:
        lesser, greater = sorted(map(self.of, factors))
        if Size.SMALL in (lesser, greater) and lesser is not Size.FIXED:
            return Size.BOUNDED
        is_mean = any((_number(factor) or 1) <= 1 / _LONG for factor in factors)
        if greater is Size.LARGE and is_mean:
            return Size.PLAIN
        return Size.LARGE if lesser is Size.PLAIN else max(greater, Size.BOUNDED)

    def _of_ratio(self, above: relax.Expr, below: relax.Expr) -> Size:
        top, bottom = self.of(above), self.of(below)
        if bottom is Size.LARGE:
            return Size.SMALL if top is Size.FIXED else Size.SHARES
        # A divisor that is fixed, but not known, is a dynamic count of terms.
        is_mean = bottom is Size.FIXED and (_number(below) or _LONG) >= _LONG
        return Size.PLAIN if top is Size.LARGE and is_mean else max(top, bottom, Size.BOUNDED)


def _cause(call: relax.Expr) -> str:
    is_sum = op_name(call) in ("relax.sum", "relax.cumsum")
    return "a long sum" if is_sum else "a product of two activations"


def _inherited(value: relax.Expr, causes: dict[relax.Var, str]) -> str | None:
    return next((causes[v] for v in relax.analysis.free_vars(value) if v in causes), None)


class _Walk:
    """Over a function, and the steps of its loops."""

    def __init__(self, mod: tvm.IRModule, func: relax.Function) -> None:
        self._sizes, self._loops = _Sizes(func), loops_in(mod)
        self.causes: dict[relax.Var, str] = {}
        self.values: dict[relax.Var, relax.Expr] = {}
        if not is_part_of_a_loop(func):
            self._function(func)

    def _function(self, func: relax.Function) -> None:
        for binding in all_bindings(func):
            var, value = binding.var, binding.value
            if var in self._loops:
                self._loop(self._loops[var])
            elif isinstance(value, relax.TupleGetItem) and value.tuple_value in self._loops:
                value = self._loops[value.tuple_value].carried[value.index]
            self.values[var] = value
            self._sizes.record(var, value)
            self._note(var, value)

    def _loop(self, loop: Loop) -> None:
        """The state is as large as it is at the start or after any step."""
        sizes = self._sizes
        for param, operand in zip(loop.step.params, loop.operands, strict=True):
            sizes.record(param, operand)
            self._note(param, operand)
        larger = [(param, param) for param in loop.carried]
        while larger:
            for param, result in larger:
                sizes.known[param] = sizes.of(result)
                self._note(param, result)
            self._function(loop.step)
            pairs = zip(loop.carried, loop.results, strict=True)
            larger = [(param, x) for param, x in pairs if sizes.of(x) > sizes.of(param)]

    def _note(self, var: relax.Var, value: relax.Expr) -> None:
        if self._sizes.of(var) >= Size.SMALL:
            self.causes[var] = _inherited(value, self.causes) or _cause(value)


def unbounded(mod: tvm.IRModule, func: relax.Function) -> dict[relax.Var, str]:
    """The variables that hold such a value, each with what it comes from."""
    return _Walk(mod, func).causes


def beyond_float16(mod: tvm.IRModule, func: relax.Function) -> dict[relax.Var, str]:
    """The variables that are computed from such a value, with the reason."""
    walk = _Walk(mod, func)
    return {
        var: f"an operand comes from {cause} that nothing bounds, and may overflow"
        for var, value in (walk.values.items() if walk.causes else ())
        if (cause := _inherited(value, walk.causes))
    }
