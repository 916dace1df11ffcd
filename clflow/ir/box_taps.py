"""The table of taps for the boxes of `crop_resize`, and the way back through those boxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar, cast

import numpy as np

from clflow.ir import filters, taps
from clflow.ir.axis_taps import AxisTaps, Method
from clflow.ir.columns import clip, floor
from clflow.ir.real import Real
from clflow.ir.sizes import column_rule, least
from clflow.ir.tensor import Array

T = TypeVar("T", Real, Array)

# A box's table starts with these. Down and then across, TAPS has the taps in its windows, and FIRST and LAST the
# outputs that its pixels cover. kernels/box_taps.cl has the same names.
UNUSABLE, DOWN_FIRST, TAPS, FIRST, LAST, HEADER = 0, 1, 2, 4, 6, 8
_ENTRIES_AT_ONCE = 1 << 16


class Order(IntEnum):
    """Whose rule says if the vertical pass comes first."""

    NEVER = 0
    PILLOW = 1
    PILLOW12 = 2


@column_rule(1, 1 << 31, takes_ints=True)
def _most_taps(height: int, width: int, crop: tuple[int, int], axis: int, fits: bool, support: float | None) -> int:
    """In the window of any box. A filter that stretches has a `support`."""
    scales = height / crop[0], width / crop[1]
    # A fitted side of 1.5 pixels may be rounded down to 1.
    scale = 1.5 * clip(scales[0], scales[1], math.inf) if fits else scales[axis]
    return 1 + cast(int, -floor(-scale) if support is None else floor(2 * support * clip(scale, 1, math.inf) + 0.25))


class BoxTaps(NamedTuple):
    """Boxes in a picture of `size` become crops of `crop`; both are a height and a width."""

    method: Method
    size: tuple[int, int]
    crop: tuple[int, int]
    # Whether weights are whole numbers, where the method has those.
    fixed: bool
    order: Order
    form: str
    margin: float
    # How much of `size`, on each side, is padding that the boxes do not count from.
    padding: int
    # Whether a box keeps its aspect ratio; if so, whether it lies in the middle, and a pixel's height and width.
    fits: bool
    centred: bool
    pixel: tuple[int, int]

    def taps(self, axis: int) -> int:
        """The most rows that an axis has after the first."""
        method = self.method
        if "NEAREST" in method.name or method is Method.OPENCV_LINEAR:
            return 3 * (method is Method.OPENCV_LINEAR)
        if method is Method.OPENCV_CUBIC:
            return least(4, self.size[axis])
        support = None if method is Method.OPENCV_AREA else filters.SUPPORT[method.filter]
        height, width = (side * own for side, own in zip(self.size, self.pixel))
        crop = self.crop[0] * self.pixel[axis], self.crop[1] * self.pixel[axis]
        return least(_most_taps(height, width, crop, axis, self.fits, support), self.size[axis])

    def start(self, axis: int) -> int:
        """Where in a box's table the rows of an axis start. For 2, that is the table's length."""
        return HEADER + sum((1 + self.taps(before)) * self.crop[before] for before in range(axis))

    def corners(self, given: Sequence[T], rint: Callable[[T], T]) -> list[T]:
        """x1, y1, x2, y2 from a box's four numbers in float64. One definition serves the host and the device."""
        low, high = list(given[:2]), list(given[2:])
        if self.form == "xywh":
            high = [at + size for at, size in zip(low, high)]
        elif self.form == "cxcywh":
            halves = [size * 0.5 for size in high]
            low, high = [at - by for at, by in zip(low, halves)], [at + by for at, by in zip(low, halves)]
        if self.margin:
            margins = [(b - a) * self.margin for a, b in zip(low, high)]
            low, high = [a - by for a, by in zip(low, margins)], [b + by for b, by in zip(high, margins)]
        # Pillow and torch crop at whole pixels.
        return [each if self.method < Method.PILLOW_NEAREST else rint(each) for each in low + high]

    @np.errstate(all="ignore")
    def _cut(self, boxes: Array) -> tuple[Array, Array]:
        """The boxes cut to the picture, and which of them have any area left. NaN has none."""
        corners = np.array(self.corners(list(np.asarray(boxes, np.float64).reshape(-1, 4).T), np.rint)).T
        cut = np.clip(corners + self.padding, 0, self.size[::-1] * 2)
        usable = (cut[:, 2] - cut[:, 0] > 1e-6) & (cut[:, 3] - cut[:, 1] > 1e-6)
        return np.where(usable[:, None], cut, [0, 0, 1, 1]), usable

    def _covered(self, cut: Array) -> tuple[Array, Array]:
        """For each box, down and across: the first output that its pixels cover, and how many."""
        crop, sides = np.array(self.crop), (cut[:, 2:] - cut[:, :2])[:, ::-1] * self.pixel
        fitted = np.maximum(np.rint(sides * (crop / sides).min(axis=1, keepdims=True)), 1)
        counts = fitted.astype(np.int64) if self.fits else np.broadcast_to(crop, sides.shape)
        return (crop - counts) // 2 * self.centred, counts

    def entries(self, boxes: Array) -> Array:
        """On the host, a few boxes at a time, since the arrays on the way are many times the size of the tables."""
        (cut, usable), length = self._cut(boxes), self.start(2)
        tables, (firsts, counts) = np.zeros((len(cut), length), np.int32), self._covered(cut)
        tables[:, UNUSABLE], tables[:, FIRST:LAST], tables[:, LAST:HEADER] = ~usable, firsts, firsts + counts - 1
        height, width = (cut[:, 2:] - cut[:, :2]).T[::-1]
        longer = np.maximum(2 * (width - counts[:, 1]), 0) if self.order is Order.PILLOW else 0
        thin = height > 100 * width if self.order is Order.PILLOW12 else self.order is Order.PILLOW
        tables[:, DOWN_FIRST] = (height - counts[:, 0] > longer) & thin
        step = 1 if self.fits or self.method >= Method.PILLOW_NEAREST else max(_ENTRIES_AT_ONCE // length, 1)
        for at in range(0, len(cut), step):
            own = tables[at : at + step]
            for axis, rows in enumerate(self._rows(cut[at : at + step], counts[at].tolist())):
                whole = own[:, self.start(axis) : self.start(axis + 1)].reshape(len(own), -1, self.crop[axis])
                whole[:, : rows.shape[1], firsts[at, axis] :][..., : rows.shape[2]] = rows
                # Rows that no output gives a weight need no turn of the loop.
                own[:, TAPS + axis] = rows.shape[1] - 1 - (rows != 0).any(axis=2)[:, ::-1].argmax(axis=1)
        return tables

    def _rows(self, cut: Array, counts: list[int]) -> list[Array]:
        """For each axis, (K, rows, count). There is one box, unless the method is OpenCV's."""
        spans = [taps.Spans(cut[:, 1:2], cut[:, 3:4], self.size[0]), taps.Spans(cut[:, 0:1], cut[:, 2:3], self.size[1])]
        shrinks = (spans[0].scale(counts[0]) >= 1) & (spans[1].scale(counts[1]) >= 1)
        found = []
        for axis, (span, count) in enumerate(zip(spans, counts)):
            if self.method is Method.OPENCV_NEAREST:
                rows = taps.opencv_nearest(span, count)[:, None]
            elif self.method is Method.OPENCV_LINEAR:
                rows = taps.opencv_linear(span, count, horizontal=axis == 1, fixed=self.fixed)
            elif self.method is Method.OPENCV_CUBIC:
                rows = taps.opencv_cubic(span, count).rows()
            elif self.method is Method.OPENCV_AREA:
                rows = taps.opencv_area(span, count, shrinks, taps=self.taps(axis)).rows()
            else:
                rows = AxisTaps(self.method, (span.last + 1 - span.first).item(), count, self.fixed).entries()[None]
                rows[:, 0] += span.first.item()
            found.append(rows)
        return found

    def matrices(self, boxes: Array) -> Array:
        cut, usable = self._cut(boxes)
        firsts, counts = (each[:, ::-1] for each in self._covered(cut))
        matrices, scales = np.tile(np.eye(3), (len(cut), 1, 1)), (cut[:, 2:] - cut[:, :2]) / counts
        matrices[:, [0, 1], [0, 1]], matrices[:, :2, 2] = scales, cut[:, :2] - firsts * scales
        matrices[~usable] = np.nan
        return matrices
