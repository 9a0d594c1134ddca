"""Finds the Relax operator that a kernel computes, by proving their formulas equal."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.ir import Expr, Var

from ..compat import Analyzer, Load, loaded_buffer
from ..ir.extents import Extent, equals, int64, plain, provably_equal, substitute
from .stages import Stage, is_buffer, read_kernel, shape_of, split_guard, variables

# Builds the operator from the kernel's arguments.
Builder = Callable[[Sequence[relax.Expr]], relax.Expr]

_BINARY = {
    tirx.Add: relax.op.add,
    tirx.Sub: relax.op.subtract,
    tirx.Mul: relax.op.multiply,
    tirx.Div: relax.op.divide,
    tirx.Max: relax.op.maximum,
    tirx.Min: relax.op.minimum,
}
_OUTSIDE = tirx.IntImm("int64", -1)
_if = tirx.if_then_else

# Where element i of a padded axis comes from, for `n` elements and `b` added before them.
# Over a symbolic extent, TVM cannot prove two spellings of one mode equal.
_PADDINGS: dict[str, Callable[[Any, Any, Any], list[Expr]]] = {
    "constant": lambda i, n, b: [tirx.Select(tirx.all(i >= b, i < n + b), i - b, _OUTSIDE)],
    "reflect": lambda i, n, b: [
        _if(i >= n + b, 2 * (n - 1) - (i - b), _if(i < b, -(i - b), i - b))
    ],
    "replicate": lambda i, n, b: [
        tirx.max(int64(0), tirx.min(n - 1, i - b)),
        _if(i < b, int64(0), _if(i >= n + b, n - 1, i - b)),
    ],
    "circular": lambda i, n, b: [(i - b + n) % n],
}


def _agree(a: Expr, b: Expr, axis: Var, extent: Extent) -> bool:
    """Whether two indices are equal all along an axis."""
    a, b = int64(a).astype("int64"), int64(b).astype("int64")
    analyzer = Analyzer()
    analyzer.bind(axis, tvm.ir.Range(tirx.const(0, axis.ty), int64(extent).astype(axis.ty)))
    if tvm_ffi.structural_equal(analyzer.simplify(a), analyzer.simplify(b)):
        return True
    if not isinstance(extent, int):
        return analyzer.can_prove_equal(a, b)
    points = ({axis: tirx.const(i, axis.ty)} for i in range(extent))
    return all(equals(plain(analyzer.simplify(substitute(a - b, at))), 0) for at in points)


def _constant(expr: Expr) -> int | None:
    value = plain(Analyzer().simplify(int64(expr)))
    return value if isinstance(value, int) else None


def _along_axes(stage: Stage, load: Any) -> Iterator[tuple[Expr, Var, Extent, Extent]]:
    """Index, result axis, operand extent and result extent, paired from the last axis back."""
    added = len(stage.axes) - len(load.indices)
    shape = shape_of(loaded_buffer(load))
    return zip(load.indices, stage.axes[added:], shape, stage.shape[added:], strict=True)


def _tile(stage: Stage, load: Any) -> Builder | None:
    repeats = stage.shape[: len(stage.axes) - len(load.indices)]
    for index, axis, n, extent in _along_axes(stage, load):
        if equals(n, 0) or not _agree(index, axis % int64(n), axis, extent):
            return None
        count = _constant(substitute(int64(extent), dict.fromkeys(variables(n), 1)))
        unit = _constant(substitute(int64(n), dict.fromkeys(variables(n), 1)))
        if not count or not unit or not provably_equal(n * (count // unit), extent):
            return None
        repeats.append(count // unit)
    is_constant = repeats and all(isinstance(count, int) for count in repeats)
    return (lambda args: relax.op.tile(args[0], repeats)) if is_constant else None


def _flip(stage: Stage, load: Any) -> Builder | None:
    flipped = []
    for position, (index, axis, n, extent) in enumerate(_along_axes(stage, load)):
        if not provably_equal(n, extent):
            return None
        if not _agree(index, axis, axis, extent):
            if not _agree(index, int64(n) - 1 - axis, axis, extent):
                return None
            flipped.append(position)
    return (lambda args: relax.op.flip(args[0], flipped[0])) if len(flipped) == 1 else None


def _pad_widths(stage: Stage, load: Any, guards: list[Expr], mode: str) -> list[int] | None:
    widths = []
    for index, axis, n, extent in _along_axes(stage, load):
        if own := [guard for guard in guards if axis in variables(guard)]:
            index = tirx.Select(tirx.all(*own), index.astype("int64"), _OUTSIDE)
        total = _constant(extent - n)
        if total is None or total < 0:
            return None
        # Relax's reflect and circular modes go no further than once over the axis.
        limit = n - (mode == "reflect") if isinstance(n, int) else total
        for before in range(total + 1):
            if mode in ("reflect", "circular") and max(before, total - before) > limit:
                continue
            sources = _PADDINGS[mode](axis, int64(n), int64(before)) if total else [axis]
            if any(_agree(index, source, axis, extent) for source in sources):
                widths += [before, total - before]
                break
        else:
            return None
    return widths


def _pad(stage: Stage, load: Any, guards: list[Expr], fill: Expr | None) -> Builder | None:
    if any(len(variables(guard) & set(stage.axes)) != 1 for guard in guards):
        return None
    if guards and not isinstance(fill, tirx.FloatImm | tirx.IntImm):
        return None
    value = 0.0 if fill is None else fill.value
    if abs(value) > 2**53 and isinstance(value, int):  # the attribute is a double
        return None
    for mode in ["constant"] if guards else ["reflect", "replicate", "circular"]:
        if widths := _pad_widths(stage, load, guards, mode):
            return lambda args: relax.op.nn.pad(args[0], widths, mode, float(value))
    return None


def _binary(stage: Stage, inputs: list[Var]) -> Builder | None:
    def operand(expr: Expr) -> Builder | None:
        if isinstance(expr, tirx.FloatImm | tirx.IntImm):
            return lambda _: relax.const(expr.value, str(expr.ty))
        if not isinstance(expr, Load) or len(expr.indices) > len(stage.axes):
            return None
        for index, axis, n, extent in _along_axes(stage, expr):
            fits = equals(n, 1) or provably_equal(n, extent)
            if not fits or not _agree(index, 0 if equals(n, 1) else axis, axis, extent):
                return None
        position = [buffer.same_as(loaded_buffer(expr)) for buffer in inputs].index(True)
        return lambda args: args[position]

    left, right = operand(stage.value.a), operand(stage.value.b)
    if left is None or right is None:
        return None
    return lambda args: _BINARY[type(stage.value)](left(args), right(args))


def recognize(func: tvm.ir.BaseFunc) -> Builder | None:
    """Tile, flip, pad in any mode, or a broadcasting binary operator such as half of a clip."""
    stages = read_kernel(func)
    if not stages or len(stages) > 1 or not isinstance(stage := stages[0], Stage):
        return None
    *inputs, output = func.params
    if stage.init is not None or not stage.buffer.same_as(output):
        return None
    if not all(map(is_buffer, inputs)):
        return None
    if not variables(stage.value).isdisjoint(func.body.block.alloc_buffers):
        return None
    if type(stage.value) in _BINARY:
        return _binary(stage, inputs)
    guards, load, fill = split_guard(stage.value)
    if len(inputs) != 1 or not isinstance(load, Load) or len(load.indices) > len(stage.axes):
        return None
    tile = None if guards else _tile(stage, load)
    if tile or len(load.indices) < len(stage.axes):
        return tile
    return (None if guards else _flip(stage, load)) or _pad(stage, load, guards, fill)
