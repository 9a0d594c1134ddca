"""The functions that run a loop's steps.

Relax has only recursion, which TVM's virtual machine does on the process's stack. So the calls form
a binary tree with a step at each node, and are never more than 62 deep. The state lies in a list
of TVM's FFI, so that no waiting call keeps an old one alive.
"""

from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from .extents import int64

# The attribute of steps and drivers. Its value tells equal functions apart.
PART_OF_A_LOOP = "layout_ext.loop"
_DRIVER = "layout_ext_loop"
_DEPTH = 62
_ANY = relax.AnyType()


def is_driver(callee: object) -> bool:
    return isinstance(callee, tvm.ir.GlobalVar) and callee.name_hint.startswith(_DRIVER)


class _Code:
    """A sequence of bindings, whose values have no more type than the compiler asks for."""

    def __init__(self) -> None:
        self._bindings: list[relax.Binding] = []

    def bind(self, value: relax.Expr, ty: relax.Type = _ANY) -> relax.Var:
        self._bindings.append(relax.VarBinding(relax.Var("lv", ty), value))
        return self._bindings[-1].var

    def call(self, name: str, *args: relax.Expr, ty: relax.Type = _ANY) -> relax.Var:
        return self.bind(relax.Call(relax.ExternFunc(name), list(args), ty_args=[ty]), ty)

    def when(self, condition: relax.Expr, then: Callable[["_Code"], relax.Expr]) -> relax.Var:
        flag = self.call("vm.builtin.read_if_cond", condition, ty=tvm.ir.PrimType("bool"))
        branch = _Code()
        return self.bind(relax.If(flag, branch.giving(then(branch)), _Code().giving(condition)))

    def giving(self, result: relax.Expr) -> relax.SeqExpr:
        return relax.SeqExpr([relax.BindingBlock(self._bindings)], result)


def _variables(name: str, count: int) -> list[relax.Var]:
    return [relax.Var(f"{name}{i}", _ANY) for i in range(count)]


def _function(
    name: str, params: Sequence[relax.Var], body: relax.SeqExpr, is_pure: bool
) -> relax.Function:
    func = relax.Function(params, body, _ANY, is_pure).with_attr(PART_OF_A_LOOP, name)
    return func.with_attr("relax.force_pure", True) if is_pure else func


def _add_tree(module: relax.BlockBuilder, carried: int, count: int) -> tvm.ir.GlobalVar:
    """It takes a step, and then calls itself twice if `levels` has an item to spend."""
    step, box, levels = (relax.Var(name, _ANY) for name in ("step", "box", "levels"))
    params = [step, box, levels, *(fixed := _variables("fixed", count))]
    name, code = f"layout_ext_steps_{carried}_{count}", _Code()
    tree = module.add_func(_function(name, params, code.giving(box), False), name)

    def item(code: _Code, index: int) -> relax.Var:
        return code.call("vm.builtin.tuple_getitem", state, int64(index))

    def descend(code: _Code) -> relax.Expr:
        level = code.call("ffi.ListPop", levels, int64(0))
        for _ in range(2):
            code.bind(relax.Call(tree, params))
        return code.call("ffi.ListAppend", levels, level)

    def take_step(code: _Code) -> relax.Expr:
        operands = relax.Tuple([*(item(code, i) for i in range(carried)), *fixed])
        following = code.bind(relax.op.invoke_closure(step, operands, _ANY))
        code.call("ffi.ListSetItem", box, int64(0), following)
        return code.when(code.call("ffi.ListSize", levels), descend)

    state = code.call("ffi.ListGetItem", box, int64(0))
    body = code.giving(code.when(item(code, 0), take_step))
    module.update_func(tree, module.normalize(_function(name, params, body, False)))
    return tree


def driver(module: relax.BlockBuilder, carried: int, count: int) -> tvm.ir.GlobalVar:
    """The module's driver for a step that carries so many values, and takes `count` others."""
    name = f"{_DRIVER}_{carried}_{count}"
    if name in (known := module.get()):
        return known.get_global_var(name)
    step, code = relax.Var("step", _ANY), _Code()
    state, fixed = _variables("state", carried), _variables("fixed", count)
    box = code.call("ffi.List", relax.Tuple(state))
    levels = code.call("ffi.List", *map(int64, range(_DEPTH)))
    code.bind(relax.Call(_add_tree(module, carried, count), [step, box, levels, *fixed]))
    body = code.giving(code.call("ffi.ListGetItem", box, int64(0)))
    func = _function(name, [step, *state, *fixed], body, True)
    return module.add_func(module.normalize(func), name)
