"""`desired_layouts`: checking it, and meeting it at one call."""

import difflib
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence

import tvm

from ..errors import nearest
from ..ir.operators import CONVOLUTIONS, SPATIAL, check_op_name
from .engine import Placement, Site
from .signature import Decline
from .value import Layout

Requests = Mapping[str, Sequence[str]]


class LayoutWarning(UserWarning):
    """An operator was left out of the layout that was requested for it."""


def warn_declined(name: str, layouts: Sequence[str], reason: object) -> None:
    message = f"{name} is not converted to {'/'.join(layouts)}: {reason}"
    warnings.warn(message, LayoutWarning, stacklevel=2)


def _parse(op: str, name: str, letters: str) -> Layout:
    try:
        return Layout.parse(name, letters)
    except ValueError as error:
        size = "".join(re.findall(r"[1-9]\d*", name)[:1])
        block = size and size + ("c" if "C" in letters else "o")
        spatial = "".join(letter for letter in letters if letter in "DHW")
        common = {f"NC{spatial}", f"N{spatial}C", f"OI{spatial}", f"O{spatial}I", f"{spatial}IO"}

        def likeness(order: str) -> tuple[float, bool, int]:
            ratio = difflib.SequenceMatcher(None, name.upper(), order).ratio()
            return ratio, order in common, sum(map(str.__eq__, name.upper(), order))

        best = max(map("".join, itertools.permutations(letters)), key=likeness) + block
        raise ValueError(f"{op}: {error}; did you mean {best!r}?") from None


def _letters(op: str) -> list[str]:
    """The axes in each layout that can be requested for an operator; one without has none."""
    if op in CONVOLUTIONS:
        return [prefix + CONVOLUTIONS[op] for prefix in ("NC", "OI", "NC")]
    if match := re.fullmatch(r"relax\.(?:nn\.\w+_pool|image\.resize)([123])d", op):
        return ["NC" + SPATIAL[int(match[1])]] * 2
    return []


def _shorthand(name: str) -> Requests:
    if name == "channels_last":
        return {op: [f"N{axes}C", f"{axes}IO"] for op, axes in CONVOLUTIONS.items()}
    for op, axes in CONVOLUTIONS.items():
        if match := re.fullmatch(f"NC{axes}(?:([1-9][0-9]*)c)?|N{axes}C", name):
            kernel = f"OI{axes}{match[1]}o" if match[1] else f"OI{axes}"
            return {op: [name, f"{axes}IO" if name.endswith("C") else kernel]}
    guess = nearest(name, ["channels_last", "NHWC", "NCHW", "NCHW4c", "NCHW16c", "NDHWC", "NWC"])
    raise ValueError(f"unknown layout {name!r}; did you mean {guess!r}?")


def read_requests(desired: str | Requests) -> Requests:
    """Expand a layout's name to ConvertLayout's dict, or check such a dict."""
    if isinstance(desired, str):
        return _shorthand(desired)
    if not isinstance(desired, Mapping):
        raise TypeError(f"expected a layout's name or a dict of layouts, but got {desired!r}")
    for op, names in desired.items():
        check_op_name(op)
        letters = _letters(op)
        fewest = 2 if op in CONVOLUTIONS else 1
        if isinstance(names, str) or not fewest <= len(names) <= (len(letters) or 3):
            example = _shorthand("channels_last").get(op, ["NHWC"])
            raise ValueError(f"{op} takes a list of layouts such as {example}, not {names!r}")
        for name, axes in zip(names, letters, strict=False):
            _parse(op, name, axes)
    return {str(op): list(map(str, names)) for op, names in desired.items()}


def meet(site: Site, names: Sequence[str]) -> Placement:
    """The placement that `desired_layouts` asks for. Raises Decline."""
    spelled = site.signature.spelled
    if not spelled:
        raise Decline("it has no layout of its own and follows its operands")
    given = {}
    for (attr, slot), name in zip(spelled.items(), names, strict=False):
        given[slot % len(site.tensors)] = _parse(site.name, name, site.attr(attr))
    if site.name in CONVOLUTIONS and site.attr("groups") > 1 and 1 in given:
        # A group's few input channels, one if depthwise, need not fill a block.
        kernel, shape = given[1], site.tensors[1].shape
        narrow = site.attr("kernel_layout").index("O" if "transpose" in site.name else "I")
        if not isinstance(shape[narrow], int) or shape[narrow] % kernel.blocks.get(narrow, 1):
            given[1] = Layout(dim for dim in kernel if not (dim.axis == narrow and dim.block))
    return site.place(given)


def is_met(call: tvm.relax.Call, names: Sequence[str]) -> bool:
    """Whether a call is already written in the requested data layout."""
    attrs = call.attrs
    return names[0] == getattr(attrs, "data_layout", getattr(attrs, "layout", None))
