"""Works out, on the host, which source pixels each resized pixel mixes and with what weights.

The libraries' own sequence of float32 and float64 operations is repeated exactly, since a last-bit
difference moves a tap or a rounded weight. kernels/taps.cl does the same on a device that has doubles.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from clflow import limits
from clflow.errors import MismatchError
from clflow.ir import filters
from clflow.ir.sizes import least
from clflow.ir.tensor import Array, ceil_div

# The fractional bits of a weight in the passes of Pillow and torch over uint8.
WEIGHT_BITS = 22


class Spans(NamedTuple):
    """The stretch of an axis that each of K pictures covers, as (K, 1) arrays, in an axis of `size`."""

    start: Array
    stop: Array
    size: int

    @classmethod
    def whole(cls, size: int) -> Spans:
        return cls(np.zeros((1, 1)), np.full((1, 1), float(size)), size)

    @property
    def first(self) -> Array:
        return np.floor(self.start).astype(np.int64)

    @property
    def last(self) -> Array:
        return np.ceil(self.stop).astype(np.int64) - 1

    def scale(self, count: int) -> Array:
        scale: Array = 1 / (count / (self.stop - self.start))
        return scale


class TapWindow(NamedTuple):
    """Output i of picture k is the sum over t of weights[k, t, i] * source[first[k, i] + t]."""

    first: Array
    weights: Array

    def rows(self) -> Array:
        """(K, 1 + taps, count) int32: the first pixel, then the weights."""
        weights = self.weights if self.weights.dtype == np.int32 else self.weights.astype(np.float32)
        return np.concatenate([self.first[:, None].astype(np.int32), weights.view(np.int32)], axis=1)


def check_table(entries: int) -> None:
    if entries > limits.TABLE_ENTRIES:
        raise MismatchError(f"its tables would have {entries:,} entries; the limit is {limits.TABLE_ENTRIES:,}")


def opencv_nearest(spans: Spans, count: int) -> Array:
    offsets = np.floor(spans.start - spans.first + np.arange(count) * spans.scale(count))
    nearest: Array = np.minimum(spans.first + offsets.astype(np.int64), spans.last)
    return nearest


def _opencv_positions(spans: Spans, count: int, area: bool) -> tuple[Array, Array]:
    """The pixel at or before each sample, and the float32 distance past it."""
    outputs, scale, shift = np.arange(count), spans.scale(count), spans.start - spans.first
    if area:
        pixel = np.floor(outputs * scale + shift)
        fraction = (outputs + 1 - (pixel + 1 - shift) * (count / (spans.stop - spans.start))).astype(np.float32)
        fraction = np.where(fraction <= 0, np.float32(0), fraction - np.floor(fraction))
    else:
        position = ((outputs + 0.5) * scale - 0.5 + shift).astype(np.float32)
        pixel = np.floor(position)
        fraction = position - pixel
    return spans.first + pixel.astype(np.int64), fraction


def opencv_linear(spans: Spans, count: int, *, horizontal: bool, fixed: bool, area: bool = False) -> Array:
    """(K, 4, count) int32: two pixels, then their weights, out of 2048 if `fixed` and else as float bits.

    Horizontal pixels are always neighbours, so that a kernel can fetch both at once.
    """
    pixel, fraction = _opencv_positions(spans, count, area)
    if horizontal:
        fraction = np.where((pixel < spans.first) | (pixel >= spans.last), np.float32(0), fraction)
        pixel = np.clip(pixel, spans.first, spans.last)
        at_edge = (pixel == spans.size - 1) & (pixel > 0)
        pixels, fraction = [pixel - at_edge, np.minimum(pixel + 1, spans.size - 1)], fraction + at_edge
    else:
        pixels = [np.clip(pixel + tap, spans.first, spans.last) for tap in (0, 1)]
    weights = np.stack([np.float32(1) - fraction, fraction], axis=1)
    bits = np.rint(weights * np.float32(2048)).astype(np.int32) if fixed else weights.view(np.int32)
    return np.concatenate([np.stack(pixels, axis=1).astype(np.int32), bits], axis=1)


def gathered(pixels: Array, weights: Array, size: int, taps: int) -> TapWindow:
    """Gather (K, T, count) pixels and weights into runs of `taps` pixels that lie inside the axis."""
    taps = min(taps, size)
    first = np.minimum(pixels.min(axis=1), size - taps)
    dense = np.zeros((len(pixels), taps, pixels.shape[2]), weights.dtype)
    items, outputs = np.arange(len(pixels))[:, None, None], np.arange(pixels.shape[2])
    np.add.at(dense, (items, np.minimum(pixels - first[:, None], taps - 1), outputs), weights)
    return TapWindow(first, dense)


def opencv_cubic(spans: Spans, count: int) -> TapWindow:
    pixel, fraction = _opencv_positions(spans, count, area=False)
    taps = np.arange(-1, 3)[:, None]
    pixels = np.clip(pixel[:, None] + taps, spans.first[:, None], spans.last[:, None])
    return gathered(pixels, filters.cubic(fraction[:, None] - taps, -0.75), spans.size, 4)


def area_taps(size: int, count: int, whole: int = 0) -> int:
    """The most pixels that one output can overlap. `whole` is 1 if `count` is known to divide `size`."""
    return least(ceil_div(size, count) + (1 - whole), size)


def opencv_area(spans: Spans, count: int, shrinks: Array, summed: bool = False, taps: int | None = None) -> TapWindow:
    """The mean over each output's footprint, or its sum. Unless both axes shrink, OpenCV mixes two pixels instead."""
    taps = taps or area_taps(spans.size, count, summed)
    low = (spans.start + np.arange(count) * spans.scale(count))[:, None]
    high = np.minimum(low + spans.scale(count)[:, None], spans.stop[:, None])
    steps = np.arange(max(taps, 2))[:, None]
    pixels = np.floor(low).astype(np.int64) + steps
    overlap = np.clip(np.minimum(pixels + 1, high) - np.maximum(pixels, low), 0, None)
    # OpenCV leaves out slivers, which matters when they hold infinities.
    mean = np.where(overlap > 1e-3, overlap, 0) / (1 if summed else np.maximum(high - low, 1e-9))
    pixel, fraction = _opencv_positions(spans, count, area=True)
    pair = np.where(steps == 0, 1 - fraction[:, None], np.where(steps == 1, fraction[:, None], 0))
    pixels = np.where(shrinks[:, None], pixels, pixel[:, None] + steps)
    pixels = np.clip(pixels, spans.first[:, None], spans.last[:, None])
    return gathered(pixels, np.where(shrinks[:, None], mean, pair), spans.size, taps)


def pillow_nearest(size: int, count: int, sixteen_bit: bool) -> Array:
    """Pillow keeps a running sum, except for 16-bit pictures, where it multiplies. The two round differently."""
    steps = np.full(count, size / count)
    steps[0] /= 2
    centres = (np.arange(count) + 0.5) * (size / count) if sixteen_bit else np.cumsum(steps)
    nearest: Array = np.minimum(centres.astype(np.int64), size - 1)[None]
    return nearest


def normalised(
    size: int, filter: str, centre: Array, low: Array, high: Array, shrink: Array | float
) -> tuple[Array, Array]:
    """(taps, count) pixels from `low` to `high`, and weights that sum to 1, of a filter stretched by 1 / `shrink`."""
    first, stop = np.maximum((low + 0.5).astype(np.int64), 0), np.minimum((high + 0.5).astype(np.int64), size)
    pixels = first + np.arange(int((stop - first).max()))[:, None]
    weights = np.where(pixels < stop, filters.weight(filter, (pixels - centre + 0.5) * shrink), 0)
    sums = np.cumsum(weights, axis=0)[-1]
    return np.minimum(pixels, size - 1), weights / np.where(sums == 0, 1, sums)


def whole_weights(weights: Array, bits: int) -> Array:
    """Rounded to `bits` fractional bits. They are then padded to `WEIGHT_BITS`, which changes no rounded sum."""
    rounded: Array = np.trunc(weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32)
    return rounded << (WEIGHT_BITS - bits)


def pillow_window(size: int, count: int, filter: str, fixed: bool, taps: int | None = None) -> TapWindow:
    """By default, the window has as few `taps` as it can."""
    scale = size / count
    stretch = max(scale, 1.0)
    support, centre = filters.SUPPORT[filter] * stretch, (np.arange(count) + 0.5) * scale
    pixels, weights = normalised(size, filter, centre, centre - support, centre + support, 1 / stretch)
    weights = whole_weights(weights, WEIGHT_BITS) if fixed else weights
    return gathered(pixels[None], weights[None], size, taps or len(pixels))
