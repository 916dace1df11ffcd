"""Reads a picture at any point, for `warp` and `remap`.

There are no branches, so a CPU's vectors never part ways. Every read is moved inside the picture, and a row's taps
always read neighbours, which are fetched together. What each tap holds, a pixel or the fill, is picked afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce

from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.real import WHOLE_LIMIT, Real
from clflow.ir.sizes import least, most
from clflow.ir.types import BITS
from clflow.stages.region import INSIDE
from clflow.stages.sampling import DType, Pixels

# Coordinates are cut to this, which is far outside any picture.
_FAR = WHOLE_LIMIT // 2
# The last pixel that OpenCV 4 can name.
_SHORT = (1 << 15) - 1
# The steepness of the cubic curve, and how far from even a small picture OpenCV 5 lets a point be.
_CUBIC, _LEAST_REACH = -0.75, 16


class Arithmetic(Enum):
    """Whose roundings mix the four taps."""

    OPENCV = auto()
    OPENCV4 = auto()
    TORCH = auto()


def bounded(coordinate: Real) -> Real:
    """NaN counts as far before the first pixel."""
    return coordinate.at_least(-_FAR).at_most(_FAR)


def clamped(coordinate: Real, last: int) -> Real:
    return coordinate.at_least(0).at_most(Real.of(last))


def _cubic_weights(past: Real) -> list[Real]:
    """Of the pixels at -1, 0, 1 and 2, for a point this far past pixel 0. OpenCV and torch have the same curve."""
    rest = 1 - past
    outer = past * rest * _CUBIC
    inner = [(each * (_CUBIC + 2) - (_CUBIC + 3)).fma(each * each, 1) for each in (past, rest)]
    return [outer * rest, *inner, outer * past]


@dataclass(frozen=True)
class Sampler:
    height: int
    width: int
    dtype: DType
    border: str
    arithmetic: Arithmetic

    def _meant(self, pixel: Real, size: int) -> Real:
        """The pixel that the border puts in this one's place. With a constant border, it may lie outside."""
        if self.border in ("reflect", "symmetric"):
            return Real.of(INSIDE[self.border](pixel.index(-_FAR - 1, _FAR + 2), size))
        return clamped(pixel, size - 1) if self.border == "edge" else pixel

    def _read_at(self, meant: Real, size: int) -> Real:
        return clamped(meant, size - 1) if self.border == "constant" else meant

    def _named(self, pixel: Real, size: int) -> Real:
        if self.arithmetic is Arithmetic.OPENCV4 and self.border == "reflect":
            return pixel.at_least(-_SHORT - 1).at_most(Real.of(most(size, _SHORT)))
        return pixel

    def nearest(self, pixels: Pixels, x: Real, y: Real, fill: Expr) -> Expr:
        column = self._meant(self._named(bounded(x).rint(), self.width), self.width)
        row = self._meant(self._named(bounded(y).rint(), self.height), self.height)
        across, down = self._read_at(column, self.width), self._read_at(row, self.height)
        bits = pixels(down.index(0, self.height - 1), across.index(0, self.width - 1))
        if self.border != "constant":
            return bits
        return values.choose(row.if_equal(down, column.if_equal(across, 1, 0), 0).index(0, 1), [fill, bits])

    def _taps(self, pixels: Pixels, x: Real, y: Real, fill: Real) -> list[Real]:
        """The values of the 2x2 pixels from a whole `x` and `y` on, row by row."""
        columns = [self._meant(each, self.width) for each in (x, x + 1)]
        step = 1 if self.width > 1 else 0
        last = self.width - 1 - step
        left = clamped(columns[0].at_most(columns[1]) if self.border == "reflect" else x, last)
        taps = []
        for row in (self._meant(each, self.height) for each in (y, y + 1)):
            down = self._read_at(row, self.height)
            places = ((down.index(0, self.height - 1), left.index(0, last) + at) for at in (0, step))
            first, second = (Real(numbers.to_float(pixels(*place), self.dtype)) for place in places)
            if self.border != "constant":
                taps += [column.if_equal(left, first, second) for column in columns]
                continue
            # How far the first tap lies past the first read. In a row outside the picture, too far to matter.
            past = row.if_equal(down, x - left, 2)
            before, after = past.if_equal(-1, first, fill), past.if_equal(1, second, fill)
            taps += (
                [past.if_equal(0, first, after), past.if_equal(0, second, before)]
                if step
                else [
                    past.if_equal(0, first, fill),
                    before,
                ]
            )
        return taps

    def _mixed(self, taps: list[Real], u: Real, v: Real) -> Real:
        if self.arithmetic is Arithmetic.OPENCV or (self.arithmetic is Arithmetic.OPENCV4 and self.dtype == "uint8"):
            # OpenCV 4 has whole numbers here. With fractions in 32nds, these floats are exact too.
            top, bottom = (u.fma(right - left, left) for left, right in (taps[:2], taps[2:]))
            mixed = v.fma(bottom - top, top)
            return mixed if self.arithmetic is Arithmetic.OPENCV else (mixed + 0.5).floor()
        weights = [down * across for down in (1 - v, v) for across in (1 - u, u)]
        total = taps[0] * weights[0]
        for tap, weight in zip(taps[1:], weights[1:]):
            total = tap.fma(weight, total) if self.arithmetic is Arithmetic.TORCH else total + tap * weight
        return total

    def linear(self, pixels: Pixels, x: Real, y: Real, fill: Expr) -> Expr:
        x, y, outside = bounded(x), bounded(y), Real(numbers.to_float(fill, self.dtype))
        left, top = x.floor(), y.floor()
        taps = self._taps(pixels, self._named(left, self.width), self._named(top, self.height), outside)
        mixed = self._mixed(taps, x - left, y - top)
        if self.dtype.kind != "f":
            # A mean of whole numbers needs no saturating.
            return values.convert(mixed.whole(), BITS[self.dtype.itemsize])
        return self._encoded(mixed, left, top, 1, outside)

    def _encoded(self, mixed: Real, left: Real, top: Real, reach: int, fill: Real) -> Expr:
        """A mean of equal floats need not equal them, so where no tap is in the picture, it is the fill itself."""
        if self.border == "constant":
            for pixel, size in ((left, self.width), (top, self.height)):
                mixed = pixel.if_less(-reach, fill, pixel.if_less(Real.of(size + reach - 1), mixed, fill))
        return numbers.encode(mixed.expr, self.dtype)

    def _total(self, weights: Sequence[Real], taps: Sequence[Real]) -> Real:
        total = weights[0].constant(0)
        for weight, tap in zip(weights, taps):
            # A tap that has no weight must not spread its infinity or NaN.
            total = weight.fma(weight.if_equal(0, 0, tap) if self.dtype.kind == "f" else tap, total)
        return total

    def _cubic_axis(self, first: Real, past: Real, size: int) -> tuple[list[Real], list[Real], Real]:
        """The four pixels that are read, their weights, and the weight that goes to the fill instead."""
        meant = [self._meant(self._named(first, size) + step, size) for step in range(-1, 3)]
        read, weights = [self._read_at(each, size) for each in meant], _cubic_weights(past)
        if self.border != "constant":
            return read, weights, past.constant(0)
        inside = [pixel.if_equal(at, weight, 0) for pixel, at, weight in zip(meant, read, weights)]
        return read, inside, reduce(Real.__add__, map(Real.__sub__, weights, inside))

    def _in_reach(self, coordinate: Real, size: int) -> Real:
        """OpenCV 5's cubic filter looks no further from the picture than its size, which shows in a reflection."""
        if self.arithmetic is not Arithmetic.OPENCV:
            return bounded(coordinate)
        reach = most(size, _LEAST_REACH)
        return coordinate.at_least(Real.of(-reach)).at_most(Real.of(2 * reach))

    def cubic(self, pixels: Pixels, x: Real, y: Real, fill: Expr) -> Expr:
        x, y = self._in_reach(x, self.width), self._in_reach(y, self.height)
        outside = Real(numbers.to_float(fill, self.dtype))
        left, top = x.floor(), y.floor()
        columns, across, beside = self._cubic_axis(left, x - left, self.width)
        rows, down, beyond = self._cubic_axis(top, y - top, self.height)
        # The four columns lie in a run of four. At a border, their weights move to the places that they have in it.
        last = most(self.width - 4, 0)
        start = reduce(Real.at_most, columns).at_most(Real.of(last))
        places = [column - start for column in columns]
        across = [reduce(Real.__add__, (p.if_equal(at, w, 0) for p, w in zip(places, across))) for at in range(4)]
        steps = range(4) if self.width >= 4 else [least(at, self.width - 1) for at in range(4)]

        def line(row: Real) -> Real:
            run = (pixels(row.index(0, self.height - 1), start.index(0, last) + step) for step in steps)
            return self._total(across, [Real(numbers.to_float(bits, self.dtype)) for bits in run])

        weights, lines = down, [line(row) for row in rows]
        if self.border == "constant":
            weights, lines = [*down, beside + beyond - beside * beyond], [*lines, outside]
        mixed = self._total(weights, lines)
        if self.dtype.kind != "f":
            return values.convert(clamped(mixed, 256**self.dtype.itemsize - 1).whole(), BITS[self.dtype.itemsize])
        return self._encoded(mixed, left, top, 2, outside)
