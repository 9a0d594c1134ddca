"""The local choice: which of its operands' layouts a call adopts."""

from collections.abc import Iterator, Sequence

from .engine import Placement, Site
from .signature import Decline
from .value import Layout


def options(site: Site, have: Sequence[Layout], free: Sequence[bool]) -> list[Placement]:
    """Placements, those that copy the fewest bytes first. Ties fall as in TVM's own rules."""
    if all(layout.is_original for layout in have):
        return [site.as_written]

    def cost(placement: Placement) -> tuple[int, bool, bool]:
        wanted = placement.layouts.operands
        copied = sum(
            tensor.nbytes
            for tensor, a, b, is_free in zip(site.tensors, have, wanted, free, strict=False)
            if not is_free and a.moves_data(b, tensor)
        )
        is_blocked = any(size > 1 for layout in wanted for size in layout.blocks.values())
        # A layout that only constants or unit axes hold is no reason to leave a converted one.
        keeps_none = not any(
            a == b and not is_free and (not a.is_original or len(a.memory_order(tensor)) > 1)
            for tensor, a, b, is_free in zip(site.tensors, have, wanted, free, strict=False)
        )
        leaves = site.signature.prefers_converted and not placement.rewrites
        return copied, keeps_none or leaves, not is_blocked

    return sorted([*_adopted(site, have), site.as_written], key=cost)


def _adopted(site: Site, have: Sequence[Layout]) -> Iterator[Placement]:
    for slot, layout in enumerate(have):
        try:
            yield site.as_written if layout.is_original else site.follow(slot, layout)
        except Decline:
            continue
