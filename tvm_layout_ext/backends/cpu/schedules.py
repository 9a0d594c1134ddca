"""The schedule rules: which nests each takes, and which loops those get."""

import math
from collections.abc import Sequence

import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ...compat import Block, BlockRealize
from ...ir.extents.rounding import hide_floats
from ...kernel import emit
from ...kernel.addresses import flatten
from ...kernel.assumptions import with_safe_extents
from ...kernel.nests import Nest, read_nests
from ...kernel.stages import SLIDING, variables
from .descriptions import BlockProduct, Product
from .loops.blocks import BlockLoops
from .loops.elementwise import elementwise_loops
from .loops.groups import GroupLoops
from .loops.product import ProductLoops
from .loops.reduction import reduction_loops, runs_along
from .loops.rows import row_by_row
from .loops.winograd import WinogradLoops
from .machine import Machine
from .recognize import recognize_product

# The attribute of a scheduled kernel that lists what each of its nests was taken for.
KINDS = "tvm_layout_ext.kinds"
# And the one that counts the terms in each of its sums of products.
TERMS = "tvm_layout_ext.terms"
AnyProduct = Product | BlockProduct


def _terms(nest: Nest, product: AnyProduct | None, kind: str) -> int:
    """Winograd's convolution counts as the direct one, which makes speeds comparable."""
    sums = nest.accumulation
    if sums is None or kind == "reduction":
        return 0
    extents = list(sums.axes.values())
    is_winograd = isinstance(product, Product) and product.winograd
    terms = 9 * extents[-1] if is_winograd else math.prod(extents)
    return terms if isinstance(terms, int) else 0


def _has_narrow_groups(nest: Nest) -> bool:
    return nest.accumulation is not None and nest.accumulation.description == SLIDING


def _product(nest: Nest, machine: Machine) -> AnyProduct | None:
    if _has_narrow_groups(nest):
        return None
    return BlockProduct.told_by(nest) or Product.told_by(nest) or recognize_product(nest, machine)


def kind_of(nest: Nest, product: AnyProduct | None) -> str:
    if product is not None:
        return product.operator
    if nest.accumulation is None:
        return "elementwise"
    if _has_narrow_groups(nest):
        return "convolution"
    term = nest.accumulation.term
    sides = [term.a, term.b] if isinstance(term, tirx.Mul) and nest.axes else []
    is_per_channel = sides and all(runs_along(side, list(nest.axes)[-1]) for side in sides)
    is_square = sides and tvm_ffi.structural_equal(*sides)
    return "depthwise" if is_per_channel and not is_square else "reduction"


def _loops(nest: Nest, product: AnyProduct | None, machine: Machine) -> tirx.Stmt:
    if isinstance(product, BlockProduct):
        return BlockLoops(nest, product, machine).statement()
    if product is not None:
        return (WinogradLoops if product.winograd else ProductLoops)(
            nest, product, machine
        ).statement()
    if nest.accumulation and _has_narrow_groups(nest) and GroupLoops.fits(nest.accumulation):
        return GroupLoops(nest, nest.accumulation, machine).statement()
    return (reduction_loops if nest.accumulation else elementwise_loops)(nest, machine)


class NestRule(dlight.ScheduleRule):
    """Takes a kernel that has a nest of one of its kinds, and schedules all the kernel's nests.

    The loops are generated outright: schedule primitives can express a partial tile only as a
    predicate, which undoes the vectorization.
    """

    kinds: tuple[str, ...] = ("convolution", "matmul", "depthwise", "reduction", "elementwise")

    def is_target_available(self, target: Target) -> bool:
        return target.kind.name == "llvm"

    def apply(
        self, func: tirx.PrimFunc, target: Target, tunable: bool = False
    ) -> s_tir.Schedule | None:
        scheduled = (
            self.schedule(func, Machine.of(target)) if self.is_target_available(target) else None
        )
        return None if scheduled is None else s_tir.Schedule(with_safe_extents(scheduled))

    def schedule(self, func: tirx.PrimFunc, machine: Machine) -> tirx.PrimFunc | None:
        return self.with_loops(func := hide_floats(func), read_nests(func) or [], machine)

    def with_loops(
        self, func: tirx.PrimFunc, items: Sequence[Nest | tirx.Stmt], machine: Machine
    ) -> tirx.PrimFunc | None:
        """The kernel with these for its body."""
        nests = [item for item in items if isinstance(item, Nest)]
        products = [_product(nest, machine) for nest in nests]
        kinds = list(map(kind_of, nests, products))
        if set(kinds).isdisjoint(self.kinds):
            return None
        loops = (
            _loops(nest, product, machine) for nest, product in zip(nests, products, strict=True)
        )
        root, body = func.body.block, None
        if len(nests) == len(items) and {"elementwise", "reduction"}.issuperset(kinds):
            temporaries, lanes = set(root.alloc_buffers), machine.lanes("float32")
            body = row_by_row(nests, temporaries, lanes, lambda n: _loops(n, None, machine))
        if body is None:
            body = emit.sequence(next(loops) if isinstance(x, Nest) else x for x in items)
        used = variables(body)
        buffers = [buffer for buffer in root.alloc_buffers if buffer in used]
        # A statement that is left as it was would need its temporaries as they were.
        if not variables([item for item in items if not isinstance(item, Nest)]).isdisjoint(
            buffers
        ):
            return None
        block = Block(
            [], [], [], root.name_hint, flatten(body, buffers), None, [], [], root.annotations
        )
        notes = {KINDS: " ".join(kinds), TERMS: max(map(_terms, nests, products, kinds))}
        return func.with_body(BlockRealize([], True, block)).with_attr(notes)


class Convolution(NestRule):
    """Dense and grouped, of any rank, stride and dilation. Fastest with the channels last."""

    kinds = ("convolution",)


class Matmul(NestRule):
    """Batched or not, down to a single row."""

    kinds = ("matmul",)


class DepthwiseConvolution(NestRule):
    """For channels last or blocked. The padding is skipped, not materialized."""

    kinds = ("depthwise",)


class Reduction(NestRule):
    """Sums, products, maxima and minima, also inside pools, softmax and the norms."""

    kinds = ("convolution", "matmul", "depthwise", "reduction")


class Fallback(NestRule):
    """Tile, gather, slice, concat and the like. It fits nearly every kernel, so apply it last."""

    kinds = ("elementwise",)
