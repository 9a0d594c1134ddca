"""Operators that rearrange, join, cut or extend tensors."""

import itertools
from typing import Any

from tvm import relax, tirx

from ...ir.tensor import permutation, tensors
from ..signature import Decline, Layouts, Signature, axes_of, innermost, position, rule
from ..value import Dim


@rule("permute_dims")
def permute_dims(call: relax.Call) -> Signature:
    order = permutation(call)

    def axes(layouts: Layouts) -> list[int]:
        return [layouts.data.index(dim) for dim in layouts.result.renamed(order)]

    return Signature([sorted(order)], [order], attrs={"axes": axes})


@rule("tile")
def tile(call: relax.Call) -> Signature:
    result = axes_of(call)
    added = len(result) - call.args[0].ty.ndim
    repeats = [1] * (len(result) - len(call.attrs.repeats)) + list(call.attrs.repeats)

    def new_repeats(layouts: Layouts) -> list[int]:
        if any(dim.axis >= added for dim in layouts.result[:added]):
            raise Decline("the axes that it adds must stay first")
        return [1 if dim.block else repeats[dim.axis] for dim in layouts.result]

    return Signature([result[added:]], [result], result[:added], attrs={"repeats": new_repeats})


@rule("concat")
def concat(call: relax.Call) -> Signature:
    axes, axis = axes_of(call), call.attrs.axis
    if axis is None:
        raise Decline("without an axis it joins flattened tensors")
    return Signature([axes] * len(call.args[0].ty.fields), [axes], attrs={"axis": position(axis)})


@rule("stack")
def stack(call: relax.Call) -> Signature:
    result = axes_of(call)
    added = result[call.attrs.axis or 0]
    operands = [[axis for axis in result if axis != added]] * len(call.args[0].ty.fields)
    return Signature(
        operands, [result], [added], attrs={"axis": lambda at: at.result.position(added)}
    )


@rule("split")
def split(call: relax.Call) -> Signature:
    axes, parts = axes_of(call.args[0]), tensors([call])
    axis, cuts = axes[call.attrs.axis], call.attrs.indices_or_sections

    def new_cuts(layouts: Layouts) -> Any:
        block = layouts.data.blocks.get(axis)
        if not block or isinstance(cuts, tirx.IntImm):
            return cuts
        if list(map(int, cuts)) != list(itertools.accumulate(p.shape[axis] for p in parts[:-1])):
            raise Decline("its cuts are out of order or out of range")
        return [tirx.IntImm("int64", int(cut) // block) for cut in cuts]

    attrs = {"axis": position(axis), "indices_or_sections": new_cuts}
    return Signature([axes], [axes] * len(parts), attrs=attrs)


@rule("nn.pad")
def pad(call: relax.Call) -> Signature:
    axes, widths = axes_of(call), list(call.attrs.pad_width)
    # These modes would mirror or repeat whole blocks, not elements.
    by_element = call.attrs.pad_mode in ("reflect", "replicate")
    whole = [axis for axis in axes if by_element and any(widths[2 * axis : 2 * axis + 2])]

    def new_widths(layouts: Layouts) -> list[int]:
        def sides(dim: Dim) -> list[int]:
            block = layouts.data.blocks.get(dim.axis, 1)
            pair = widths[2 * dim.axis : 2 * dim.axis + 2]
            if any(width % block for width in pair):
                raise Decline(f"its padding of axis {dim.axis} does not divide by {block}")
            return [0 if dim.block else width // block for width in pair]

        return [width for dim in layouts.data for width in sides(dim)]

    return Signature([axes], [axes], whole, attrs={"pad_width": new_widths})


@rule("reverse_sequence")
def reverse_sequence(call: relax.Call) -> Signature:
    axes = axes_of(call)
    named = {name: axes[getattr(call.attrs, name)] for name in ("seq_axis", "batch_axis")}
    attrs = {name: position(axis) for name, axis in named.items()}
    return Signature([axes], [axes], list(named.values()), attrs=attrs)


@rule("tril triu")
def triangle(call: relax.Call) -> Signature:
    axes = axes_of(call)
    return Signature([axes], [axes], axes[-2:], checks=[innermost(*axes[-2:])])
