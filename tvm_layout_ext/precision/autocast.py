"""AutoCast: plans each scope of a module, and carries the plan out."""

import dataclasses
from collections.abc import Callable, Collection, Iterable

import tvm
from tvm import relax

from ..errors import suggestion
from ..ir.bindings import all_bindings, functions, map_scopes, updated
from ..ir.calls import run_only_by
from ..ir.constants import Constants, from_numpy
from ..ir.graph import Ref, Step, Value, weights_of
from ..ir.invariants import CONVERSIONS, hoisted
from ..ir.loops import Loop, is_part_of_a_loop, map_loops
from ..ir.operators import check_op_name
from ..ir.rewriter import Rewriter
from ..ir.tensor import op_name
from ..runtime.runner import entry_name
from . import ranges
from .formats import NARROW_TYPES
from .growth import unbounded
from .library_plan import LibraryCastPlan
from .loops import Planner, from_products, with_narrow_edge
from .nodes import WIDE, Role, Settings, constant_of, narrow_call, with_dtype
from .plan import CastPlan
from .quantized import quantized_region
from .wide import must_stay_wide

_BYTES = ("uint8", "int8")  # both narrow types hold them exactly
Keep = Iterable[str] | Callable[[relax.Call], bool]


def _widened_from(value: Value) -> Value | None:
    step = value.producer
    is_cast = step is not None and op_name(step.binding.value) == "relax.astype"
    return step.operands[0].value if step and is_cast and step.operands else None


class _CastRewriter(Rewriter[str]):
    def __init__(self, plan: CastPlan) -> None:
        super().__init__(plan.graph)
        self.plan, self.settings = plan, plan.settings

    def written_form(self, ref: Ref) -> str:
        return ref.value.tensor.dtype

    def type_in(self, value: Value, form: str) -> relax.TensorType:
        return value.ty if form == value.tensor.dtype else with_dtype(value.ty, form)

    def convert(self, value: Value, want: str) -> relax.Expr:
        if value.is_free and (known := constant_of(value, self.settings)) is not None:
            return from_numpy(known.astype(want))
        if (source := _widened_from(value)) is not None and source.tensor.dtype in (want, *_BYTES):
            narrow = self.fetch(source, source.tensor.dtype)
            return narrow if source.tensor.dtype == want else relax.op.astype(narrow, want)
        return relax.op.astype(self.fetch_shaped(value, next(iter(self.forms(value)))), want)

    def rewrite_node(self, step: Step) -> None:
        role, is_narrow = self.plan.nodes[step].role, step in self.plan.narrow
        narrow, value = self.settings.dtype, step.binding.value
        dtypes = [ref.value.tensor.dtype for ref in step.operands]
        dtypes = [narrow if is_narrow and dtype == WIDE else dtype for dtype in dtypes]
        operands = [self.fetch(r.value, d) for r, d in zip(step.operands, dtypes, strict=True)]
        if role in (Role.NARROWS, Role.WIDENS):
            # The model's own casts are made on demand, and shared, like ours.
            forms = self.forms(step.results[0])
            forms.clear()
            forms[narrow] = operands[0]
            return
        args = self.arguments(step, operands)
        if isinstance(step.binding, relax.MatchCast):
            value = args[0]
        elif is_narrow:
            gives_narrow = self.settings.for_libraries and self.plan.nodes[step].results == (
                narrow,
            )
            value = narrow_call(
                value, args, role, narrow if gives_narrow else self.settings.accumulate
            )
        else:
            value = relax.Call(value.op, args, value.attrs, value.ty_args, value.span, value.ty)
        self.define(step, value, list(map(self.plan.produced_dtype, step.results)))


def read_settings(dtype: str, accumulate: str, keep: Keep) -> Settings:
    dtype, accumulate = str(dtype), str(accumulate)
    if dtype not in NARROW_TYPES:
        raise ValueError(f"cannot cast to {dtype!r}; dtype is 'float16' or 'bfloat16'")
    if accumulate not in (WIDE, dtype):
        raise ValueError(f"cannot accumulate in {accumulate!r}; use {WIDE!r} or {dtype!r}")
    if callable(keep):
        return Settings(dtype, accumulate, keep)
    names = {keep} if isinstance(keep, str) else set(keep)
    for name in names:
        check_op_name(name)
    return Settings(dtype, accumulate, lambda call: op_name(call) in names)


def _declare_narrow(
    mod: tvm.IRModule, names: Collection[str], dtype: str
) -> tuple[tvm.IRModule, set[relax.Var]]:
    """Retype these parameters of the entry functions; each old one is bound to a cast."""
    called = {v for _, func in functions(mod) for v in relax.analysis.all_global_vars(func)}
    entries = [(name, func) for name, func in functions(mod) if name not in called]
    known = {param.name for _, func in entries for param in func.params}
    for name in set(names) - known:
        guess = suggestion(name, known)
        raise ValueError(f"cast_inputs: no entry function has a parameter {name!r}{guess}")

    changes, narrowed = {}, set()
    for name, func in entries:
        new = {}
        for param in (param for param in func.params if param.name in names):
            if getattr(param.ty, "dtype", None) not in (WIDE, dtype):
                raise ValueError(f"cast_inputs: {param.name!r} is {param.ty}, no float32 tensor")
            if param.ty.dtype == WIDE:
                new[param] = relax.Var(param.name, with_dtype(param.ty, dtype))
        if new:
            casts = [relax.VarBinding(old, relax.op.astype(var, WIDE)) for old, var in new.items()]
            body = relax.SeqExpr([relax.DataflowBlock(casts), *func.body.blocks], func.body.body)
            params = [new.get(param, param) for param in func.params]
            retyped = relax.Function(params, body, func.ret_ty, func.is_pure, func.attrs, func.span)
            changes[name] = relax.BlockBuilder(mod).normalize(retyped)
            narrowed |= set(new.values())
    return updated(mod, changes), narrowed


def auto_cast(
    mod: tvm.IRModule,
    settings: Settings,
    cast_inputs: Collection[str] = (),
    on_plan: Callable[[CastPlan], None] | None = None,
) -> tvm.IRModule:
    source, samples = mod, settings.samples
    mod, narrow_inputs = _declare_narrow(mod, cast_inputs, settings.dtype)
    # Samples vouch for the range of what only their own entry runs.
    entry = entry_name(source, settings.entry) if len(samples) else None
    vouched = () if entry is None else run_only_by(mod, entry)
    unseen = [f for n, f in functions(mod) if n not in vouched and settings.dtype == "float16"]
    settings = dataclasses.replace(
        settings,
        narrow_inputs=narrow_inputs,
        out_of_range=ranges.out_of_range(source, samples, settings.dtype, entry) if entry else (),
        unbounded={var for f in unseen if settings.for_libraries for var in unbounded(mod, f)},
        quantized={var for _, func in functions(mod) for var in quantized_region(func)},
        wide={**must_stay_wide(mod, unseen), **settings.wide},
        constants=Constants(),
    )

    settled = from_products(mod, settings.dtype) - {*settings.wide, *settings.out_of_range}

    def planner_for(func: relax.Function) -> Planner:
        weights = weights_of(func) | settled
        for binding in all_bindings(func):
            settings.constants.record(binding.var, binding.value)
            if settings.constants.is_constant(binding.var):
                weights.add(binding.var)
        kind = LibraryCastPlan if settings.for_libraries else CastPlan
        return lambda body: kind(body, weights, settings)

    def rewrite(func: relax.Function, module: relax.BlockBuilder) -> relax.Function:
        planner = planner_for(func)

        def rewrite_scope(body: relax.SeqExpr) -> relax.SeqExpr:
            plan = planner(body)
            if on_plan is not None:
                on_plan(plan)
            return _CastRewriter(plan).run() if plan.changes_anything else body

        live = relax.analysis.remove_all_unused(func)  # dead code would count as a wide reader
        new = map_scopes(live, rewrite_scope)
        if new.same_as(live):
            return func
        return relax.analysis.remove_all_unused(module.normalize(new))

    def rewrite_loop(loop: Loop, module: relax.BlockBuilder) -> Loop:
        loop = with_narrow_edge(loop, module, planner_for(loop.step), settings.dtype, narrow_inputs)
        step = rewrite(loop.step, module)
        if step.same_as(loop.step):
            return loop
        return hoisted(dataclasses.replace(loop, step=step), module, CONVERSIONS)

    mod = map_loops(mod, rewrite_loop)  # a step comes first, since it runs the most often
    others = [(name, func) for name, func in functions(mod) if not is_part_of_a_loop(func)]
    return updated(mod, {name: rewrite(func, relax.BlockBuilder(mod)) for name, func in others})
