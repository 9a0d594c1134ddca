"""Groups a kernel's stages into loop nests: at most one reduction, then its epilogue."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import Analyzer, Block, Load, loaded_buffer
from ..ir.tensor import Extent, estimate_elements, int64, substitute
from ..kernel import emit
from ..kernel.stages import Stage, find_all, read_kernel, reads_in_place, replace_loads, variables
from .vector_math import vectorizable

_COMBINERS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min)
# Inlining a stage that is read twice doubles the formula; this ends the doubling.
_MOST_INLINED_LOADS = 48


@dataclass(frozen=True)
class Reduction:
    axes: dict[Var, Extent]
    init: Expr
    combine: Any  # one of _COMBINERS
    term: Expr
    total: Var  # stands for its result in the nest's value


@dataclass(frozen=True)
class Nest:
    """`buffer[axes] = value`."""

    buffer: Var
    axes: dict[Var, Extent]
    value: Expr
    reduction: Reduction | None = None

    @property
    def work(self) -> int:
        reduced = self.reduction.axes.values() if self.reduction else ()
        return estimate_elements([*self.axes.values(), *reduced])

    def store(self, at: dict[Var, Any], total: Expr | None = None) -> tirx.Stmt:
        known = at if self.reduction is None else at | {self.reduction.total: total}
        value = vectorizable(substitute(self.value, known))
        return emit.store(self.buffer, [at[axis] for axis in self.axes], value)


def simplified(expr: Expr, extents: dict[Var, Extent]) -> Expr:
    analyzer = Analyzer()
    for var, extent in extents.items():
        analyzer.bind(var, tvm.ir.Range(tirx.const(0, var.ty), int64(extent).astype(var.ty)))
    return analyzer.simplify(expr)


def without_cast(expr: Expr) -> Expr:
    return expr.value if isinstance(expr, tirx.Cast) else expr


def _split_reduction(stage: Stage) -> tuple[Any, Expr] | None:
    value = stage.value
    if isinstance(value, _COMBINERS) and stage.buffer not in variables(stage.init):
        for own, term in (value.a, value.b), (value.b, value.a):
            is_own = isinstance(own, Load) and loaded_buffer(own).same_as(stage.buffer)
            if is_own and reads_in_place(own, stage) and stage.buffer not in variables(term):
                return type(value), term
    return None


def _rereads_operands(stage: Stage) -> bool:
    """Whether it is a product in which each element of the data serves many output channels."""
    parts = _split_reduction(stage) if stage.init is not None else None
    if parts is None or not isinstance(parts[1], tirx.Mul) or not stage.axes:
        return False
    column = stage.axes[-1]
    grouped = any(div.a.same_as(column) for div in find_all(tirx.FloorDiv, parts[1].a))
    return grouped or any(column not in variables(side) for side in (parts[1].a, parts[1].b))


def _is_worth_inlining(stage: Stage, readers: Sequence[Stage | tirx.Stmt]) -> bool:
    if not all(isinstance(reader, Stage) for reader in readers):
        return False
    stages = [reader for reader in readers if isinstance(reader, Stage)]
    if isinstance(stage.value, Load):
        return True
    if len(find_all(Load, stage.value)) > _MOST_INLINED_LOADS:
        return False
    size = estimate_elements(stage.shape)
    return not any(
        _rereads_operands(reader) or estimate_elements(reader.shape) > 2 * size for reader in stages
    )


def _reads(item: Stage | tirx.Stmt, buffer: Var) -> bool:
    return buffer in variables([item.value, item.init] if isinstance(item, Stage) else item)


def _inline(items: list[Any], temporaries: set[Var]) -> list[Any]:
    kept = []
    for index, item in enumerate(items):
        if isinstance(item, Stage) and item.init is None and item.buffer in temporaries:
            later = [i for i in range(index + 1, len(items)) if _reads(items[i], item.buffer)]
            if _is_worth_inlining(item, [items[i] for i in later]):
                for i in later:
                    value = replace_loads(items[i].value, item.buffer, item.at)
                    extents = dict(zip(items[i].axes, items[i].shape, strict=True))
                    value = simplified(value, extents | items[i].reduced)
                    items[i] = dataclasses.replace(items[i], value=value)
                continue
        kept.append(item)
    return kept


def _widen_operands(items: list[Any], temporaries: set[Var]) -> list[Any]:
    """A product's narrow data is converted once, in a stage of its own, not at each use."""
    result = []
    for item in items:
        if isinstance(item, Stage) and _rereads_operands(item):
            cast = _split_reduction(item)[1].a  # type: ignore[index]
            if isinstance(cast, tirx.Cast) and isinstance(cast.value, Load):
                narrow = loaded_buffer(cast.value)
                wide = tirx.decl_buffer(narrow.shape, cast.ty, "wide", layout=None)
                axes = [Var("i", "int64") for _ in narrow.shape]
                result.append(Stage(wide, axes, emit.load(narrow, axes).astype(cast.ty), {}))
                temporaries.add(wide)

                def widened(node: Any, cast: Any = cast, wide: Var = wide) -> Expr:
                    return emit.load(wide, cast.value.indices) if node.same_as(cast) else node

                value = tvm_ffi.structural_map(item.value, (tirx.Cast, widened))
                item = dataclasses.replace(item, value=value)
        result.append(item)
    return result


def _nest(output: Stage, reduced: Stage | None) -> Nest:
    axes = dict(zip(output.axes, output.shape, strict=True))
    if reduced is None:
        return Nest(output.buffer, axes, simplified(output.value, axes))
    combine, term = _split_reduction(reduced) or (None, None)
    renaming = dict(zip(reduced.axes, output.axes, strict=True))
    term = simplified(substitute(term, renaming), axes | reduced.reduced)
    total = Var("total", term.ty)
    reduction = Reduction(reduced.reduced, reduced.init, combine, term, total)
    value = (
        total if output is reduced else replace_loads(output.value, reduced.buffer, lambda _: total)
    )
    return Nest(output.buffer, axes, value, reduction)


def _is_epilogue(stage: Any, reduced: Stage) -> bool:
    if not isinstance(stage, Stage) or stage.init is not None:
        return False
    loads = [x for x in find_all(Load, stage.value) if loaded_buffer(x).same_as(reduced.buffer)]
    return all(reads_in_place(load, stage) for load in loads)


def _is_understood(stage: Stage) -> bool:
    if stage.init is None:
        return True
    is_fixed = isinstance(stage.init, tirx.FloatImm | tirx.IntImm)
    return is_fixed and _split_reduction(stage) is not None


def read_nests(func: tirx.PrimFunc) -> list[Nest | tirx.Stmt] | None:
    """Statements that fit no nest stay as they are. None if nothing can be rearranged safely."""
    stages = read_kernel(func)
    if stages is None:
        return None
    items = [s.source if isinstance(s, Stage) and not _is_understood(s) else s for s in stages]
    # Stages may be inlined or delayed only if no other statement writes what they read or write.
    writes = [{item.buffer} if isinstance(item, Stage) else _written(item) for item in items]
    for index, written in enumerate(writes):
        earlier = [item for item in items[:index] if isinstance(item, Stage)]
        if any(item.buffer in written or any(_reads(item, b) for b in written) for item in earlier):
            return None
        if isinstance(items[index], Stage) and any(written & other for other in writes[:index]):
            return None

    temporaries = set(func.body.block.alloc_buffers)
    items = _inline(_widen_operands(items, temporaries), temporaries)
    nests: list[Nest | tirx.Stmt] = []
    fused: dict[int, Stage] = {}  # by the position of the epilogue
    for index, item in enumerate(items):
        if not isinstance(item, Stage):
            nests.append(item)
        elif item.init is None:
            nests.append(_nest(item, fused.get(index)))
        else:
            later = [i for i in range(index + 1, len(items)) if _reads(items[i], item.buffer)]
            is_sole = len(later) == 1 and item.buffer in temporaries and later[0] not in fused
            if is_sole and _is_epilogue(items[later[0]], item):
                fused[later[0]] = item
            else:
                nests.append(_nest(item, item))
    return nests


def _written(stmt: tirx.Stmt) -> set[Var]:
    """A block declares what it writes; it may do so through a call."""
    declared = {loaded_buffer(r) for block in find_all(Block, stmt) for r in block.writes}
    return declared | {store.buffer for store in find_all(tirx.BufferStore, stmt)}
