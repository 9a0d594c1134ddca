"""How a layer's operands are rounded: scales, smoothing, clipping and bias correction."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..formats import BLOCK_SIZE, FLOAT32, Format, Scales
from .compensation import MOST_CHANNELS, Limits, round_together
from .layers import Layer
from .statistics import Statistics

# The share of a channel's range that smoothing moves from the data into the weight.
_SMOOTHING = 0.3, 0.5, 0.65, 0.8
# The share of the observed range that the steps cover. What lies beyond it is clipped.
_COVERED = 1.0, 0.8, 0.65, 0.5, 0.4
# A channel that the samples left nearly unused gets this share of the usual one's range.
_LEAST_RANGE = 0.2
# How many levels beyond the highest one the extreme of a block may be put.
_BEYOND = 1.0, 0.5, 1.5
SMALLEST_STEP = 1e-30


def _by_block(values: np.ndarray) -> np.ndarray:
    """The last axis becomes two. Zeros fill the last block."""
    *outer, length = values.shape
    values = np.pad(values, [*[(0, 0)] * len(outer), (0, -length % BLOCK_SIZE)])
    return values.reshape(*outer, values.shape[-1] // BLOCK_SIZE, BLOCK_SIZE)


def _spread(of_blocks: np.ndarray, like: np.ndarray) -> np.ndarray:
    return of_blocks.repeat(BLOCK_SIZE, -1)[..., : like.shape[-1]]


@dataclass(frozen=True)
class DataRounding:
    """A byte stands for `shift + (byte - zero) * step`, times the row's own step if it has one."""

    format: Format
    shift: np.ndarray | None = None  # these two have a value for each channel
    step: np.ndarray | None = None
    zero: int = 0

    @property
    def levels(self) -> int:
        """The steps from the zero point to a row's largest value."""
        return 255 - self.zero

    def scaled(self, values: np.ndarray) -> np.ndarray:
        if self.step is None:
            return values
        return (values if self.shift is None else values - self.shift) * (1 / self.step)

    def restored(self, steps: np.ndarray) -> np.ndarray:
        """The inverse of `scaled`."""
        values = steps if self.step is None else steps * self.step
        return values if self.shift is None else values + self.shift

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """What the product gets in place of `scaled(values)`."""
        if self.format.is_float:
            return values.astype(self.format.dtype).astype("float32")
        if self.format.scales is Scales.BLOCK:
            step = _spread(_by_block(np.abs(values)).max(-1) / 127, values).clip(SMALLEST_STEP)
            return np.rint(values / step) * step
        steps, own = self.scaled(values), np.float32(1)
        if self.format.scales is Scales.ROW:
            own = np.maximum(np.abs(steps).max(-1, keepdims=True) / self.levels, SMALLEST_STEP)
            steps /= own
        np.clip(np.rint(steps, out=steps), -self.zero, self.levels, out=steps)
        return steps * own if self.format.scales is Scales.ROW else steps


class _Importance(NamedTuple):
    """Of the weights of all the layers that read one tensor."""

    largest: np.ndarray  # for each channel of the data
    squares: np.ndarray
    by_layer: list[tuple[Layer, np.ndarray]]  # the largest magnitude among a window's taps

    @staticmethod
    def of(layers: Sequence[Layer]) -> "_Importance":
        weights = [layer.weight() for layer in layers]
        magnitudes = [np.abs(weight).max(0) for weight in weights]
        # Each output has a scale of its own, so only sizes within one output count.
        largest = [(m / np.maximum(m.max(0), SMALLEST_STEP)).max(2).T.ravel() for m in magnitudes]
        squares = np.sum([np.einsum("tigo,tigo->gi", w, w).ravel() for w in weights], 0, "float64")
        return _Importance(np.max(largest, 0), squares, list(zip(layers, magnitudes, strict=True)))

    def weight_error(self, step: np.ndarray, seen: Statistics) -> float:
        """The mean square that rounding the weights adds to a row of results."""
        total = 0.0
        for layer, magnitudes in self.by_layer:
            own = (magnitudes * layer.by_input(step)).max(0).astype("float64") / 127
            terms = layer.by_input(seen.variance / step**2).sum(0) * np.prod(
                layer.weight_shape[:-2]
            )
            total += float((own**2 / 12 * terms).sum())
        return total

    def data_error(self, rounding: DataRounding, seen: Statistics) -> float:
        errors = (rounding.rounded(seen.rows) - rounding.scaled(seen.rows)) ** 2
        assert rounding.step is not None
        return float(seen.shares @ errors @ (self.squares * rounding.step.astype("float64") ** 2))


def _raised_to_usual(values: np.ndarray) -> np.ndarray:
    usual = np.median(values[values > 0]) if values.any() else 1
    return np.maximum(values, usual * _LEAST_RANGE)


def _stretches(seen: Statistics, shift: np.ndarray, largest: np.ndarray) -> Iterator[np.ndarray]:
    reach = _raised_to_usual(np.maximum(seen.high - shift, shift - seen.low))
    yield from (reach**share / _raised_to_usual(largest) ** (1 - share) for share in _SMOOTHING)


def _grids(rounding: DataRounding, seen: Statistics) -> Iterator[DataRounding]:
    """With a zero point, and for static scales with the size of a step."""
    assert rounding.step is not None
    low, high = min(rounding.scaled(seen.low).min(), 0), max(rounding.scaled(seen.high).max(), 0)
    if rounding.format.scales is Scales.ROW:
        yield replace(rounding, zero=128 if low else 0)
        return
    for below, above in itertools.product(_COVERED[::2] if low else [1.0], _COVERED):
        size = max((high * above - low * below) / 255, SMALLEST_STEP) if high > low else 1
        step = (rounding.step * size).astype("float32")
        yield replace(rounding, step=step, zero=round(float(-low * below / size)))


def calibrate(to: Format, layers: Sequence[Layer], seen: Statistics) -> DataRounding:
    """The rounding of their common data that is expected to change the layers' results least."""
    if to.is_float or to.scales is Scales.BLOCK:
        return DataRounding(to)
    weights, nothing = _Importance.of(layers), np.zeros_like(seen.low)
    is_by_channel = to.scales is Scales.ROW or layers[0].operand.keeps_channels
    shifts: list[np.ndarray | None] = [None]
    # Padding would stand for the shift, and no longer for zero. Data after a ReLU needs none.
    if is_by_channel and seen.low.min() < 0 and not any(layer.is_padded for layer in layers):
        floor = np.full_like(seen.low, seen.low.min())  # as after a GELU
        shifts += [seen.mean, floor if to.scales is Scales.ROW else (seen.low + seen.high) / 2]
    tried = []
    for shift in shifts:
        smoothed = _stretches(seen, nothing if shift is None else shift, weights.largest)
        for stretch in [nothing + 1, *(smoothed if is_by_channel else ())]:
            grids = _grids(DataRounding(to, shift, stretch.astype("float32")), seen)
            errors = [(weights.data_error(grid, seen), grid) for grid in grids]
            error, best = min(errors, key=lambda pair: pair[0])
            tried.append((error + weights.weight_error(stretch, seen), best))
    return min(tried, key=lambda pair: pair[0])[1]


class WeightRounding(NamedTuple):
    """The layer's result is `rounded data @ (values * scale) + offset`."""

    values: np.ndarray  # shaped as `Layer.weight()`
    scale: np.ndarray | None = None  # for each output, or as `[output, block]`
    offset: np.ndarray | None = None  # for each output

    @property
    def as_floats(self) -> np.ndarray:
        wide = self.values.astype("float32")
        if self.scale is not None and self.scale.ndim == 2:
            return wide * _spread(self.scale, wide[0, :, 0].T).T[:, None]
        return wide if self.scale is None else wide * self.scale.reshape(wide.shape[2:])


def _whole(
    weight: np.ndarray, scale: np.ndarray, limits: Limits, data: DataRounding, seen: Statistics
) -> np.ndarray:
    """The samples say how channels vary together, but not how the taps of a window do."""
    taps, inputs, groups, _ = weight.shape
    step = np.float32(1) if data.step is None else data.step
    variance = (seen.variance / step**2).astype("float32")
    if taps * groups > 1 or inputs > MOST_CHANNELS or not 1e-20 < variance.mean() < 1e20:
        return np.rint(weight / scale).clip(*limits)
    rows = (seen.rows - seen.mean) / step * np.sqrt(seen.shares, dtype="float32")[:, None]
    scale = np.broadcast_to(scale, weight.shape)[0, :, 0]
    return round_together(weight[0, :, 0], rows, variance, scale, limits)[None, :, None]


def _block_scales(columns: np.ndarray, limit: int, importance: np.ndarray) -> np.ndarray:
    """For `[output, input]`. The extreme of a block lies on the side that has one more level."""
    blocks, importance = _by_block(columns), _by_block(importance)
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    extreme = np.where(np.abs(extreme) < SMALLEST_STEP, np.float32(SMALLEST_STEP), extreme)
    scales = [(extreme / -(limit + more)).astype("bfloat16").astype("f4") for more in _BEYOND]
    misses = (np.rint(blocks / scale).clip(-limit - 1, limit) * scale - blocks for scale in scales)
    errors = [np.einsum("obi,obi,bi->ob", miss, miss, importance) for miss in misses]
    return np.choose(np.argmin(errors, 0), [scale[..., 0] for scale in scales])


def round_weight(to: Format, layer: Layer, data: DataRounding, seen: Statistics) -> WeightRounding:
    weight = layer.weight()
    if to.is_float:
        return WeightRounding(weight if to == FLOAT32 else weight.astype(to.dtype))
    smoothed = weight if data.step is None else weight * layer.by_input(data.step)
    limit = 2 ** (to.bits - 1) - 1
    if to.scales is Scales.BLOCK:
        columns = np.ascontiguousarray(smoothed[0, :, 0].T)
        scale = _block_scales(columns, limit, _raised_to_usual(seen.variance).astype("float32"))
        values = _whole(smoothed, _spread(scale, columns).T[:, None], (~limit, limit), data, seen)
    else:
        scale = np.maximum(np.abs(smoothed).max((0, 1)) / limit, SMALLEST_STEP).astype("float32")
        values, scale = _whole(smoothed, scale, (-limit, limit), data, seen), scale.ravel()
    rounding = WeightRounding(values.astype(to.dtype), scale)

    def result(of: np.ndarray, row: np.ndarray) -> np.ndarray:
        return (of.sum(0) * layer.by_input(row)).sum(0, "float64").ravel()

    # The mean row then gets the very result that it had. This also makes up for the shift.
    offset = result(weight, seen.mean) - result(rounding.as_floats, data.scaled(seen.mean))
    return rounding._replace(offset=offset.astype("float32"))
