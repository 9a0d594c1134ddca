"""Outlier channel splitting, which is exact: a few large weights become sums of smaller ones.

Without VNNI, the fastest dot product of bytes saturates where two neighbouring weights are large.
With one scale for a whole matrix, few are. Their rows are repeated, and so is their data.
"""

from typing import NamedTuple

import numpy as np
from tvm.relax import Expr, op

from ....ir.constants import from_numpy
from ....simplify.builder import Builder
from ..machine import Machine
from ..microkernels import MOST_STEPS_IN_A_TURN, Microkernel, integer_kernel, pair_sums

# In cycles, for a term of the data:
_COPYING, _GATHERING = 1 / 8, 3


class Split(NamedTuple):
    """`x @ weight` is `split.data(graph, x) @ split.weight`."""

    weight: np.ndarray
    repeated: np.ndarray  # for each row that was added, the one that it stems from
    largest: int  # as a microkernel counts it

    def data(self, graph: Builder, x: Expr) -> Expr:
        if not len(self.repeated):
            return x
        again = op.take(x, from_numpy(self.repeated), x.ty.ndim - 1, mode="fast")
        return graph.emit(op.concat([x, again], -1))


def _cycles(kernel: Microkernel, terms: int, columns: int) -> float:
    return terms / kernel.depth * columns / kernel.lanes * kernel.cycles


def split_outliers(machine: Machine, weight: np.ndarray) -> Split:
    """It adds no rows but to a matrix, and only if that saves time."""
    whole = Split(weight, np.zeros(0, "int64"), int((sizes := np.abs(weight)).max()))
    usual, small = (integer_kernel(machine, 0, largest) for largest in (whole.largest, 0))
    if weight.ndim != 2 or usual is None or small is None or usual is small:
        return whole
    (terms, columns), most = weight.shape, int(small.largest)
    saturates = np.repeat(pair_sums(weight) > 2 * most, 2, 0)[:terms] | (sizes > 127)
    is_split = (saturates & (sizes > most)).any(1)
    if not is_split.any():
        return whole._replace(largest=most)
    # Each pass takes up to `most` more of what is left of a weight.
    tops = sizes.max(1) * is_split
    passes = {done: np.flatnonzero(tops > done) for done in range(most, tops.max(), most)}
    repeated = np.concatenate(list(passes.values()))
    filling = -(terms + len(repeated)) % (MOST_STEPS_IN_A_TURN * small.depth)
    added = len(repeated) + filling
    moving = terms * _COPYING + added * _GATHERING
    if _cycles(small, terms + added, columns) + moving >= _cycles(usual, terms, columns):
        return whole
    first = np.where(is_split[:, None], weight.clip(-most, most), weight)
    rests = (weight[rows] - weight[rows].clip(-done, done) for done, rows in passes.items())
    parts = np.concatenate([first, *(rest.clip(-most, most) for rest in rests)])
    return Split(np.pad(parts, [(0, filling), (0, 0)]), np.pad(repeated, (0, filling)), most)
