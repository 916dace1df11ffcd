"""The taps of torch's `interpolate` on a CPU. It places them in float64 for uint8 pixels, and else in float32."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from clflow.ir import filters, taps
from clflow.ir.columns import clip
from clflow.ir.sizes import column_rule
from clflow.ir.tensor import Array

# For any ratio above 1, an antialiased axis's largest weight times that ratio lies between these.
_PEAK_RANGE = 0.85, 1.15
_STEEP = 64


def scale(size: int, count: int, corners: bool) -> float:
    """It takes columns too."""
    ratio: float = (size - 1) * (count > 1) / (count - (count > 1)) if corners else size / count
    return ratio


def _kept(value: Array | float, double: bool) -> Array:
    return np.asarray(value, np.float64 if double else np.float32).astype(np.float64)


def nearest(size: int, count: int, exact: bool) -> Array:
    places = _kept((np.arange(count) + 0.5 * exact) * _kept(size / count, False), False)
    pixels: Array = np.minimum(places.astype(np.int64), size - 1)[None]
    return pixels


def _antialiased(size: int, count: int, filter: str, corners: bool, double: bool) -> tuple[Array, Array]:
    step = _kept(scale(size, count, corners), double)
    stretch = np.maximum(step, 1)
    support, centre = _kept(filters.SUPPORT[filter] * stretch, double), _kept((np.arange(count) + 0.5) * step, double)
    ends = _kept(centre - support, double), _kept(centre + support, double)
    return taps.normalised(size, filter, centre, *ends, _kept(1 / stretch, double))


def _plain(size: int, count: int, filter: str, corners: bool, double: bool) -> tuple[Array, Array]:
    step, outputs = _kept(scale(size, count, corners), double), np.arange(count)
    place = _kept(step * outputs if corners else step * (outputs + 0.5) - 0.5, double)
    place = np.maximum(place, 0) if filter == "linear" else place
    # It floors in float32, whatever the place was worked out in.
    pixel = np.minimum(np.floor(_kept(place, False)), size - 1)
    steps = (np.arange(2) if filter == "linear" else np.arange(-1, 3))[:, None]
    distance = steps - np.clip(place - pixel, 0, 1)
    weights = 1 - np.abs(distance) if filter == "linear" else filters.cubic(distance, -0.75)
    return np.clip(pixel.astype(np.int64) + steps, 0, size - 1), weights


def window(size: int, count: int, filter: str, antialias: bool, corners: bool, bits: int, width: int | None) -> Array:
    """A table whose weights are rounded to `bits` fractional bits, or are floats if that is 0."""
    pixels, weights = (_antialiased if antialias else _plain)(size, count, filter, corners, bits > 0)
    first, dense = taps.gathered(pixels[None], weights[None], size, width or len(pixels))
    return taps.TapWindow(first, taps.whole_weights(dense, bits) if bits else dense).rows()


def _bits_for(peak: Any) -> Any:
    """The most fractional bits with which a weight, once rounded, fits an int16."""
    exponent = (np.frexp if type(peak) is np.ndarray else math.frexp)(peak * (32768 / 32767.5))[1]
    return clip(15 - exponent, 0, taps.WEIGHT_BITS)


def searched_precision(size: int, count: int, filter: str, antialias: bool, corners: bool) -> int:
    """`precision`, from every weight of the axis."""
    pixels, weights = (_antialiased if antialias else _plain)(size, count, filter, corners, True)
    if not antialias:
        # Taps that fold onto the edge count with each of their running sums.
        for tap in range(1, len(pixels)):
            weights[tap] += np.where(pixels[tap] == pixels[tap - 1], weights[tap - 1], 0)
    return int(_bits_for(float(weights.max())))


def _column_peak(filter: str, ratio: float, centre: float) -> float:
    """The largest weight of one antialiased output, in plain floats, which for so few is far quicker than numpy."""
    support = filters.SUPPORT[filter] * ratio
    pixels = range(max(int(centre - support + 0.5), 0), int(centre + support + 0.5))
    distances = [abs(pixel + 0.5 - centre) / ratio for pixel in pixels]
    if filter == "linear":
        weights = [1 - x for x in distances]
    elif filter == "cubic":
        weights = [(1.5 * x - 2.5) * x * x + 1 if x < 1 else 2 - ((x - 5) * x + 8) * x / 2 for x in distances]
    else:
        angles = (x * math.pi for x in distances)
        weights = [3 * math.sin(x) * math.sin(x / 3) / (x * x) if x else 1 for x in angles]
    return max(weights) / sum(weights)


def _peak_bounds(size: int, count: int, filter: str, antialias: bool) -> tuple[float, float]:
    """Bounds on the largest weight of an axis that shrinks.

    It belongs to an output at the edge, whose window is cut short, or to the one that lies nearest a pixel's centre.
    """
    ratio, edge, common = size / count, int(filters.SUPPORT[filter]), math.gcd(size, count)
    low, high = _PEAK_RANGE[0] / ratio, _PEAK_RANGE[1] / ratio
    if antialias and _bits_for(low) == _bits_for(high):
        return low, high
    pixels, period = size // common, count // common
    odd = (pixels - period) % 2
    gap = odd / (2 * period)
    if not antialias:
        # A place that float32 rounds up to a pixel gives it all the weight.
        gaps = gap, 0 if gap <= size * 2**-24 else gap
        low, high = (1 - x if filter == "linear" else (1.25 * x - 2.25) * x * x + 1 for x in gaps)
        return low, high
    at_edge = max(_column_peak(filter, ratio, (at + 0.5) * ratio) for at in range(edge))
    high = max(at_edge, _column_peak(filter, ratio, math.ceil(edge * ratio) + 0.5 + gap))
    nearest_output = edge + ((odd + period - pixels) // 2 * pow(pixels, -1, period) - edge) % period
    return high if nearest_output < count - edge else at_edge, high


@functools.lru_cache(1024)
def _precision(size: int, count: int, filter: str, antialias: bool, corners: bool) -> int:
    """This runs for each new size, so it looks at every weight only where a few of them leave the answer open."""
    if not (antialias and corners):
        if corners or size <= count:
            return int(_bits_for(1))
        if count > 2 * filters.SUPPORT[filter]:
            low, high = _peak_bounds(size, count, filter, antialias)
            if (bits := _bits_for(low * (1 - 1e-9))) == _bits_for(high * (1 + 1e-9)):
                return int(bits)
    return searched_precision(size, count, filter, antialias, corners)


def _settled_together(size: Array, count: Array, filter: str) -> Array:
    """For antialiased axes that shrink: the bits where the bounds of `_peak_bounds` agree on them, and else 0."""
    ratio, edge = size / count, int(filters.SUPPORT[filter])
    # The outputs at the edge, and then one that lies on a pixel's centre, which no other inside can beat.
    centres = np.array([*((at + 0.5) * ratio for at in range(edge)), np.ceil(edge * ratio) + 0.5]).reshape(-1)
    ratios = np.tile(ratio, edge + 1)
    ends = centres - edge * ratios, centres + edge * ratios
    peaks = taps.normalised(1 << 62, filter, centres, *ends, 1 / ratios)[1].max(axis=0).reshape(edge + 1, -1)
    bits = _bits_for(peaks[:-1].max(axis=0) * (1 - 1e-9))
    return np.where((bits == _bits_for(peaks.max(axis=0) * (1 + 1e-9))) & (count > 2 * edge), bits, 0)


@column_rule(1, taps.WEIGHT_BITS, takes_ints=True)
def precision(size: Any, count: Any, filter: str, antialias: bool, corners: bool) -> Any:
    """The fractional bits of an axis's uint8 weights, which torch takes from the largest of them."""
    if np.ndarray not in (type(size), type(count)):
        return _precision(size, count, filter, antialias, corners)
    size, count = np.broadcast_arrays(size, count)
    bits = np.where((size <= count) & (not corners), _bits_for(1), 0)
    # A steep shrink would make every row of the batch's arrays as long as its own.
    if antialias and not corners and (usual := (size > count) & (size < _STEEP * count)).any():
        bits[usual] = _settled_together(size[usual], count[usual], filter)
    for row in np.flatnonzero(bits == 0).tolist():
        bits[row] = _precision(int(size[row]), int(count[row]), filter, antialias, corners)
    return bits
