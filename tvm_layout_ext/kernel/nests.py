"""Groups a kernel's stages into loop nests: at most one reduction, then its epilogue."""

import collections
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import tvm
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import Analyzer, Block, Load, intrinsic_name, loaded_buffer
from ..ir.extents import Extent, estimate_elements, int64, substitute
from . import emit
from .formulas import exact, is_float, map_operands, only_moves, reads_memory
from .stages import SLIDING, Stage, find_all, read_kernel, reads_in_place, split_guard, variables

Item: TypeAlias = Stage | tirx.Stmt
Extents = dict[Var, Extent]
_COMBINERS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min)
# A stage is stored once it would be computed in more places, or lie deeper in a formula.
_MOST_COPIES, _MOST_DEPTH = 4, 32


@dataclass(frozen=True)
class Accumulation:
    axes: Extents
    init: Expr
    combine: type  # one of _COMBINERS
    term: Expr
    total: Var  # stands for its result in the nest's value
    description: str | None = None  # what the operator's lowering said that it is


@dataclass(frozen=True)
class Nest:
    """`buffer[axes] = value`."""

    buffer: Var
    axes: Extents
    value: Expr
    accumulation: Accumulation | None = None
    origin: Extents = field(default_factory=dict)  # where it starts, if it fills only a piece

    @property
    def result(self) -> Load:
        """The element that it writes."""
        return emit.load(self.buffer, self._indices({axis: axis for axis in self.axes}))

    @property
    def work(self) -> int:
        reduced = self.accumulation.axes.values() if self.accumulation else ()
        return estimate_elements([*self.axes.values(), *reduced])

    def store(self, at: Mapping[Var, Extent], total: Expr | None = None) -> tirx.Stmt:
        known = dict(at)
        if self.accumulation is not None and total is not None:
            known[self.accumulation.total] = total
        return emit.store(self.buffer, self._indices(at), substitute(self.value, known))

    def _indices(self, at: Mapping[Var, Extent]) -> list[Extent]:
        return [at[a] + self.origin[a] if a in self.origin else at[a] for a in self.axes]


def _analyzer(extents: Extents) -> Analyzer:
    analyzer = Analyzer()
    for var, extent in extents.items():
        analyzer.bind(var, tvm.ir.Range(tirx.const(0, var.ty), int64(extent).astype(var.ty)))
    return analyzer


def simplified(index: Expr, extents: Extents) -> Expr:
    return _analyzer(extents).simplify(index)


def without_cast(expr: Expr) -> Expr:
    return expr.value if isinstance(expr, tirx.Cast) else expr


@dataclass
class _Scope:
    """The values that are named so far, in the whole formula or behind one guard."""

    known: dict[Hashable, Var]
    definitions: list[tuple[Var, Expr]] = field(default_factory=list)


class _Inliner:
    """Writes one formula, in which each element of an inlined stage is computed once."""

    def __init__(self, inlined: Mapping[Var, Stage | Var], extents: Extents) -> None:
        self.inlined, self.simplify = inlined, _analyzer(extents).simplify

    def formula(self, expr: Expr, outer: _Scope | None = None) -> Expr:
        scope = _Scope(dict(outer.known) if outer else {})
        result = self._value(expr, scope)
        if scope.definitions and result.same_as(scope.definitions[-1][0]):
            result = scope.definitions.pop()[1]
        for var, value in reversed(scope.definitions):
            result = tirx.Let(var, value, result)
        return result

    def _index(self, expr: Expr, scope: _Scope) -> Expr:
        return (
            self._value(expr, scope, is_index=True) if reads_memory(expr) else self.simplify(expr)
        )

    def _value(self, expr: Expr, scope: _Scope, is_index: bool = False) -> Expr:
        if isinstance(expr, Load):
            return self._element(map_operands(expr, lambda index: self._index(index, scope)), scope)
        if not reads_memory(expr):
            return self.simplify(expr) if expr.ty == "bool" else expr
        if intrinsic_name(expr) == "if_then_else":
            cases = [self.formula(case, scope) for case in expr.args[1:]]
            return tirx.if_then_else(self._value(expr.args[0], scope), *cases)
        node = map_operands(expr, lambda operand: self._value(operand, scope, is_index))
        return node if is_index else exact(node)

    def _element(self, load: Load, scope: _Scope) -> Expr:
        stage = self.inlined.get(loaded_buffer(load))
        if not isinstance(stage, Stage):
            return load if stage is None else stage
        if only_moves(stage.value) and isinstance(stage.value, Load | tvm.ir.Call):
            moved = self._value(stage.at(load.indices), scope)
            if only_moves(moved):  # in place, so that the schedules see a padding
                return moved
        else:
            moved = None
        key = emit.identity(load)
        if key not in scope.known:
            value = self._value(stage.at(load.indices), scope) if moved is None else moved
            scope.known[key] = Var("v", value.ty)
            scope.definitions.append((scope.known[key], value))
        return scope.known[key]


def _split_reduction(stage: Stage) -> tuple[type, Expr] | None:
    value = stage.value
    if isinstance(value, _COMBINERS) and isinstance(stage.init, tirx.FloatImm | tirx.IntImm):
        for own, term in (value.a, value.b), (value.b, value.a):
            is_own = isinstance(own, Load) and loaded_buffer(own).same_as(stage.buffer)
            if is_own and reads_in_place(own, stage) and stage.buffer not in variables(term):
                return type(value), term
    return None


def _keeps_operands(stage: Stage) -> bool:
    """A matrix product reads each element of its operands many times, and straight from memory."""
    if stage.description is not None:
        return stage.description != SLIDING
    parts = _split_reduction(stage) if stage.init is not None else None
    if parts is None or not isinstance(parts[1], tirx.Mul) or not stage.axes:
        return False
    column = stage.axes[-1]
    grouped = any(div.a.same_as(column) for div in find_all(tirx.FloorDiv, parts[1].a))
    return grouped or any(column not in variables(side) for side in (parts[1].a, parts[1].b))


class _Use(NamedTuple):
    """Where a stage would be computed."""

    root: int  # the position of the item whose formula would hold it
    path: tuple[Hashable, ...]  # the loads on the way that read another element than their own
    depth: int


def _loads_of(item: Item) -> list[tuple[Load, Hashable]]:
    """Each with what tells its element from the reader's own, or None if it is the same."""
    if not isinstance(item, Stage):
        return [(load, None) for load in find_all(Load, item)]
    calls = find_all(tvm.ir.Call, item.value)
    guarded = {
        x for call in calls if intrinsic_name(call) == "if_then_else" for x in find_all(Load, call)
    }
    loads = [
        load for load in find_all(Load, item.value) if not loaded_buffer(load).same_as(item.buffer)
    ]
    return [
        (x, None if reads_in_place(x, item) and x not in guarded else emit.identity(x))
        for x in loads
    ]


def _is_worth_inlining(stage: Stage, uses: set[_Use], items: Sequence[Item]) -> bool:
    roots = [items[index] for index in {use.root for use in uses}]
    if not all(isinstance(root, Stage) and not _keeps_operands(root) for root in roots):
        return False
    if len({use[:2] for use in uses}) > _MOST_COPIES or any(
        use.depth > _MOST_DEPTH for use in uses
    ):
        return False
    if only_moves(stage.value) and (isinstance(stage.value, Load) or len(roots) == 1):
        return True
    size = estimate_elements(stage.shape)
    is_cheap = len(roots) == 1 or isinstance(without_cast(stage.value), Load)
    return is_cheap and all(estimate_elements(root.shape) <= 2 * size for root in roots)


def _plan(
    items: Sequence[Item], temporaries: set[Var]
) -> tuple[dict[Var, Stage], dict[int, Stage]]:
    """The stages to inline, and for each epilogue, by position, the reduction that it ends."""
    uses: dict[Var, set[_Use]] = collections.defaultdict(set)
    inlined: dict[Var, Stage] = {}
    epilogues: dict[int, Stage] = {}
    for index, item in reversed(list(enumerate(items))):
        own = {_Use(index, (), 0)}
        if not isinstance(item, Stage):
            for buffer in variables(item):
                uses[buffer] |= own
            continue
        readers = uses[item.buffer]
        if (
            item.buffer in temporaries
            and item.init is None
            and _is_worth_inlining(item, readers, items)
        ):
            inlined[item.buffer], own = item, readers
        elif (
            item.buffer in temporaries
            and item.init is not None
            and len({use[:2] for use in readers}) == 1
        ):
            root, path, _ = next(iter(readers))
            reader = items[root]
            if (
                not path
                and isinstance(reader, Stage)
                and reader.init is None
                and root not in epilogues
            ):
                epilogues[root] = item
        for load, step in _loads_of(item):
            steps = () if step is None else (step,)
            uses[loaded_buffer(load)] |= {
                _Use(root, path + steps, depth + 1) for root, path, depth in own
            }
    return inlined, epilogues


def _unbounded(combine: type, init: Expr, term: Expr) -> tuple[Expr, Expr]:
    """TVM starts a maximum, and pads a pool, with the lowest finite number. That hides -inf."""
    if combine not in (tirx.Max, tirx.Min) or not is_float(init):
        return init, term
    if (
        init.value
        != (tirx.min_value if combine is tirx.Max else tirx.max_value)(str(init.ty)).value
    ):
        return init, term
    infinity, (guards, inside, fill) = tirx.const(init.value * math.inf, init.ty), split_guard(term)
    is_padded = guards and isinstance(fill, tirx.FloatImm) and fill.value == init.value
    return infinity, tirx.if_then_else(tirx.all(*guards), inside, infinity) if is_padded else term


def _nest(output: Stage, reduced: Stage | None, inlined: dict[Var, Stage]) -> Nest:
    axes = dict(zip(output.axes, output.shape, strict=True))
    if reduced is None:
        return Nest(output.buffer, axes, _Inliner(inlined, axes).formula(output.value))
    combine, term = _split_reduction(reduced) or (tirx.Add, None)
    term = substitute(term, dict(zip(reduced.axes, output.axes, strict=True)))
    inliner = _Inliner(inlined, axes | reduced.reduced)
    # The factors of a product stay apart, for the schedules to find.
    term = (
        map_operands(term, inliner.formula) if isinstance(term, tirx.Mul) else inliner.formula(term)
    )
    total, (init, term) = Var("total", term.ty), _unbounded(combine, reduced.init, term)
    value = (
        total
        if output is reduced
        else _Inliner({**inlined, reduced.buffer: total}, axes).formula(output.value)
    )
    return Nest(
        output.buffer,
        axes,
        value,
        Accumulation(reduced.reduced, init, combine, term, total, reduced.description),
    )


def _written(item: Item) -> set[Var]:
    """A block declares what it writes; it may do so through a call."""
    if isinstance(item, Stage):
        return {item.buffer}
    declared = {loaded_buffer(r) for block in find_all(Block, item) for r in block.writes}
    return declared | {store.buffer for store in find_all(tirx.BufferStore, item)}


def _may_be_rearranged(items: Sequence[Item]) -> bool:
    """Stages may be inlined or delayed only if nothing else writes what they read or write."""
    used_by_stages: set[Var] = set()
    written: set[Var] = set()
    for item in items:
        writes = _written(item)
        if writes & used_by_stages or (isinstance(item, Stage) and writes & written):
            return False
        written |= writes
        if isinstance(item, Stage):
            used_by_stages |= variables(item.value) | writes
    return True


def read_nests(func: tirx.PrimFunc) -> list[Nest | tirx.Stmt] | None:
    """Statements that fit no nest stay as they are. None if nothing can be rearranged safely."""
    items = [
        item.source
        if isinstance(item, Stage) and item.init is not None and not _split_reduction(item)
        else item
        for item in read_kernel(func) or []
    ]
    if not items or not _may_be_rearranged(items):
        return None
    inlined, epilogues = _plan(items, set(func.body.block.alloc_buffers))
    absorbed = {*inlined, *(stage.buffer for stage in epilogues.values())}
    return [
        _nest(item, epilogues.get(index) if item.init is None else item, inlined)
        if isinstance(item, Stage)
        else item
        for index, item in enumerate(items)
        if not isinstance(item, Stage) or item.buffer not in absorbed
    ]
