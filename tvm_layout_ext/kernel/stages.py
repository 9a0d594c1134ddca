"""Reads a PrimFunc as a list of stages, each of which defines one buffer by a formula."""

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import Expr, Var

from ..compat import BlockRealize, intrinsic_name, loaded_buffer
from ..ir.extents import Extent, equals, plain, provably_equal, substitute

# The annotation in which a lowering tells the schedules what a stage is, in JSON.
DESCRIPTION = "tvm_layout_ext.description"
# That of a sum whose window slides over its data, and so wants no padded copy of it.
SLIDING = '{"Sliding": {}}'
# The attribute that keeps a kernel out of fusion: kOpaque, of TVM's OpPatternKind.
UNFUSED = {"op_pattern": 8}


@dataclass(frozen=True)
class Stage:
    """`buffer[axes] = value`. A reduction starts at `init`, and its `value` reads `buffer`."""

    buffer: Var
    axes: list[Var]
    value: Expr
    reduced: dict[Var, Extent]
    init: Expr | None = None
    source: tirx.Stmt | None = None  # the loops that it was read from
    description: str | None = None  # what the operator's lowering said that it is

    @property
    def shape(self) -> list[Extent]:
        return shape_of(self.buffer)

    def at(self, indices: Any) -> Expr:
        return substitute(self.value, dict(zip(self.axes, indices, strict=True)))


def is_buffer(param: Var) -> bool:
    return isinstance(param.ty, tirx.BufferType)


def buffers_of(func: tirx.PrimFunc) -> list[Var]:
    return list(filter(is_buffer, func.params))


def shape_of(buffer: Var) -> list[Extent]:
    return [plain(extent) for extent in buffer.shape]


def find_all(kind: Any, node: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def variables(node: Any) -> set[Var]:
    """The variables and buffers that an expression or a statement mentions."""
    return set(find_all(Var, node))


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]


def split_guard(expr: Expr) -> tuple[list[Expr], Expr, Expr | None]:
    """The conditions, the value inside them and the value outside; padding has this form."""
    if intrinsic_name(expr) == "if_then_else":
        condition, inside, outside = expr.args
        return conjuncts(condition), inside, outside
    return [], expr, None


def reads_in_place(load: Any, stage: Stage) -> bool:
    """Whether `load` reads, from a buffer of the stage's shape, the element being written."""
    shape = shape_of(loaded_buffer(load))
    return len(shape) == len(stage.axes) and all(
        provably_equal(extent, own)
        and (index.same_as(axis) or (equals(own, 1) and equals(plain(index), 0)))
        for index, axis, extent, own in zip(
            load.indices, stage.axes, shape, stage.shape, strict=True
        )
    )


def _is_plain_store(stmt: tirx.Stmt) -> bool:
    return isinstance(stmt, tirx.BufferStore) and getattr(stmt, "predicate", None) is None


def _read_stage(stmt: tirx.Stmt) -> Stage | None:
    loops: dict[Var, Extent] = {}
    source = stmt
    while isinstance(stmt, tirx.For):
        if stmt.kind != tirx.ForKind.SERIAL or not equals(plain(stmt.min), 0) or stmt.step:
            return None
        if variables(stmt.extent) & set(loops):
            return None
        loops[stmt.loop_var] = plain(stmt.extent)
        stmt = stmt.body
    if not isinstance(stmt, BlockRealize) or not equals(plain(stmt.predicate), 1):
        return None
    block, store, init = stmt.block, stmt.block.body, stmt.block.init
    if not _is_plain_store(store) or block.alloc_buffers or block.match_buffers:
        return None

    spatial: dict[Var, Extent] = {}
    reduced: dict[Var, Extent] = {}
    for axis, value in zip(block.iter_vars, stmt.iter_values, strict=True):
        extent = 1 if equals(plain(value), 0) else loops.pop(value, None)
        if extent is None:
            return None
        (reduced if axis.iter_type == tirx.IterVar.CommReduce else spatial)[axis.var] = extent
    if any(not equals(extent, 1) for extent in loops.values()):
        return None

    axes = []
    for index, extent in zip(store.indices, shape_of(store.buffer), strict=True):
        is_unit = equals(plain(index), 0)
        if not provably_equal(1 if is_unit else spatial.pop(index, None), extent):
            return None
        axes.append(Var("unit", "int64") if is_unit else index)
    if any(not equals(extent, 1) for extent in spatial.values()):
        return None
    value = substitute(store.value, dict.fromkeys(spatial, 0))
    if init is None:
        is_sound = not reduced and store.buffer not in variables(value)
    else:
        is_sound = _is_plain_store(init) and init.buffer.same_as(store.buffer)
    if not is_sound:
        return None
    description = block.annotations.get(DESCRIPTION)
    first = None if init is None else init.value
    return Stage(
        store.buffer, axes, value, reduced, first, source, description and str(description)
    )


def read_kernel(func: tvm.ir.BaseFunc) -> list[Stage | tirx.Stmt] | None:
    """The function's statements, as stages where they have that form."""
    if not isinstance(func, tirx.PrimFunc) or not isinstance(func.body, BlockRealize):
        return None
    root = func.body.block
    if root.iter_vars or root.match_buffers:
        return None
    statements = root.body.seq if isinstance(root.body, tirx.SeqStmt) else [root.body]
    return [_read_stage(stmt) or stmt for stmt in statements]
