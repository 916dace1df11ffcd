"""The table of taps for one axis of a resize. Where sizes are symbols, it is made anew for each run."""

from __future__ import annotations

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from clflow.ir import filters, taps, torch_taps
from clflow.ir.access import load
from clflow.ir.columns import clip, floor, truncate
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Launch, Program
from clflow.ir.index import Index
from clflow.ir.memory import Memory
from clflow.ir.sizes import as_one, column_rule, least, trace_of
from clflow.ir.symbols import Trace
from clflow.ir.tables import Table
from clflow.ir.tensor import Array, ceil_div

_ANY = 1 << 31
# The host keeps the tables of axes whose two lengths come to less than this.
_KEPT_SIDES = 8192


class Method(IntEnum):
    """kernels/taps.cl lists them in the same order."""

    OPENCV_NEAREST = 0
    OPENCV_LINEAR = 1
    # What OpenCV's `area` does unless both axes shrink.
    OPENCV_AREA_PAIR = 2
    OPENCV_CUBIC = 3
    OPENCV_AREA = 4
    PILLOW_NEAREST = 5
    PILLOW_NEAREST_16 = 6
    PILLOW_AREA = 7
    PILLOW_LINEAR = 8
    PILLOW_CUBIC = 9
    PILLOW_HAMMING = 10
    PILLOW_LANCZOS = 11
    TORCH_ANTIALIASED_LINEAR = 12
    TORCH_ANTIALIASED_CUBIC = 13
    TORCH_ANTIALIASED_LANCZOS = 14
    TORCH_LINEAR = 15
    TORCH_CUBIC = 16
    TORCH_NEAREST = 17
    TORCH_NEAREST_EXACT = 18
    # Not taps, but one entry: 1 / size, rounded to float32 as not every device's division would.
    RECIPROCAL = 19

    @property
    def filter(self) -> str:
        return self.name.rpartition("_")[2].lower()


_NEAREST = {method for method in Method if "NEAREST" in method.name}
_PAIRS = {Method.OPENCV_LINEAR, Method.OPENCV_AREA_PAIR}
# Their filters widen as the picture shrinks.
_STRETCHED = {method for method in Method if Method.PILLOW_AREA <= method < Method.TORCH_LINEAR}
_TORCH_WINDOWS = {method for method in Method if method.name.startswith("TORCH")} - _NEAREST


@column_rule(1, _ANY, takes_ints=True)
def _stretched_taps(size: int, count: int, filter: str, fixed: bool, corners: bool, single: bool) -> int:
    width = 2 * filters.SUPPORT[filter] * clip(torch_taps.scale(size, count, corners), 1, _ANY)
    # Rounding can add a tap at the edge of a window of a whole width. In whole numbers, only a box gives it weight.
    slack = (size + width) * 2**-21 if single else 1e-7
    most: int = clip(-floor(-width) if fixed and filter != "area" else floor(width + slack) + 1, 1, size)
    return most


class AxisTaps(NamedTuple):
    """`size` pixels become `count`. The table has a column for each of those; its first row is the first pixel read."""

    method: Method
    size: int
    count: int  # type: ignore[assignment]
    # Whether weights are whole numbers, and whether a pair of pixels must be neighbours.
    fixed: bool = False
    horizontal: bool = False
    # torch's `align_corners`.
    corners: bool = False
    # 1 where OpenCV's `area` adds pixels up with weights of 1. It may be a symbol.
    summed: int = 0

    @property
    def taps(self) -> int:
        """The rows after the first."""
        method, size, count, fixed, _, corners, summed = self
        if method in _STRETCHED:
            return cast(int, _stretched_taps(size, count, method.filter, fixed, corners, method in _TORCH_WINDOWS))
        if method is Method.OPENCV_AREA:
            return taps.area_taps(size, count, summed)
        if method in _NEAREST or method is Method.RECIPROCAL:
            return 0
        return 3 if method in _PAIRS else least(4 if method.filter == "cubic" else 2, size)

    @property
    def bits(self) -> int:
        """The fractional bits that a window's weights are rounded to; 0 for floats."""
        if self.fixed and self.method in _TORCH_WINDOWS:
            antialias = self.method in _STRETCHED
            return cast(int, torch_taps.precision(self.size, self.count, self.method.filter, antialias, self.corners))
        return taps.WEIGHT_BITS if self.fixed else 0

    def entries(self, trimmed: bool = False) -> Array:
        """(1 + taps, count) int32, worked out on the host. A `trimmed` table has no taps to spare."""
        method, size, count, fixed, horizontal, corners, summed = self
        spans, width = taps.Spans.whole(size), None if trimmed else self.taps
        if method in _TORCH_WINDOWS:
            rows = torch_taps.window(size, count, method.filter, method in _STRETCHED, corners, self.bits, width)
        elif method in _STRETCHED:
            rows = taps.pillow_window(size, count, method.filter, fixed, width).rows()
        elif method in _PAIRS:
            area = method is Method.OPENCV_AREA_PAIR
            rows = taps.opencv_linear(spans, count, horizontal=horizontal, fixed=fixed, area=area)
        elif method is Method.OPENCV_CUBIC:
            rows = taps.opencv_cubic(spans, count).rows()
        elif method is Method.OPENCV_AREA:
            rows = taps.opencv_area(spans, count, np.ones((1, 1), bool), bool(summed)).rows()
        elif method is Method.RECIPROCAL:
            rows = np.full((1, 1, 1), 1 / size, np.float32).view(np.int32)
        elif method is Method.OPENCV_NEAREST:
            rows = taps.opencv_nearest(spans, count)[None]
        elif method in (Method.TORCH_NEAREST, Method.TORCH_NEAREST_EXACT):
            rows = torch_taps.nearest(size, count, method is Method.TORCH_NEAREST_EXACT)[None]
        else:
            rows = taps.pillow_nearest(size, count, method is Method.PILLOW_NEAREST_16)[None]
        entries: Array = rows[0].astype(np.int32)
        return entries


@lru_cache(256)
def _kept_entries(axis: AxisTaps) -> Array:
    return axis.entries()


class TapsOnHost(NamedTuple):
    """The tables of some axes, end to end, for a device that has no doubles to make them with."""

    axes: tuple[AxisTaps, ...]

    def entries(self, given: None) -> Array:
        tables = (_kept_entries(axis) if axis.size + axis.count < _KEPT_SIDES else axis.entries() for axis in self.axes)
        return np.concatenate([table.reshape(-1) for table in tables])


class TapTables:
    """The one buffer that holds all the tables of a run, so that one launch makes them."""

    def __init__(self) -> None:
        self.memory = Memory(4, made=True)
        self.tables: list[tuple[AxisTaps, int]] = []

    @classmethod
    def of(cls, trace: Trace) -> TapTables:
        shared: TapTables = trace.attached.setdefault(cls, cls())
        return shared

    def place(self, axis: AxisTaps) -> int:
        self.tables.append((axis, self.memory.length))
        self.memory.length = as_one(self.memory.length + (1 + axis.taps) * axis.count)
        return self.tables[-1][1]

    def on_host(self) -> TapsOnHost:
        return TapsOnHost(tuple(axis for axis, _ in self.tables))

    def program(self, largest_group: int) -> Program:
        """It fills the buffer, which it calls TABLES."""
        numbers, columns, group = dict[str, int](), 0, min(largest_group, 64)
        for at, (axis, start) in enumerate(self.tables):
            facts = {"FIRST": columns, "START": start, "METHOD": int(axis.method), "SIZE": axis.size}
            facts |= {"COUNT": axis.count, "TAPS": axis.taps, "BITS": axis.bits}
            facts["FLAGS"] = int(axis.horizontal) + 2 * axis.corners + 4 * axis.summed
            numbers |= {f"AXIS{at}_{name}": number for name, number in facts.items()}
            columns += axis.count
        lists = {"AXIS": range(len(self.tables)), "METHOD": sorted({int(axis.method) for axis, _ in self.tables})}
        return Program(
            ["taps", "axis_taps"],
            [Launch("axis_tables", ceil_div(columns, group), group)],
            defines={f"EACH_{name}(step)": " ".join(f"step({at})" for at in own) for name, own in lists.items()},
            numbers=numbers | {"COLUMNS": columns},
            doubles=True,
        )


@column_rule(0, _ANY, takes_ints=True)
def _reach(
    size: int, count: int, corners: bool, span: int, before: float, after: float, low: int, high: int
) -> tuple[int, int]:
    """Bounds on the first of `span` pixels, which lies from `before` to `after` footprints from an output's edge."""
    scale, last = torch_taps.scale(size, count, corners), size - span
    stretch = clip(scale, 1, _ANY)
    first, final = truncate(low * scale + before * stretch) - 2, truncate(high * scale + after * stretch) + 2
    return clip(first, 0, last), clip(final, 0, last)


@column_rule(0, _ANY, takes_ints=True)
def _growth(size: int, count: int, corners: bool, apart: int) -> int:
    if corners:
        size, count = size - (count > 1), count - (count > 1)
    # Positions in float32 can be off by 1/256.
    return ceil_div(100 * apart * size + count, 100 * count)


class MadeTable(Table):
    """One of the `TapTables`, from its row `row` on. What it knows of its entries holds for that row of pixels."""

    def __init__(self, axis: AxisTaps, memory: Memory, start: int, row: int = 0) -> None:
        self._axis, self._memory, self._start, self._row = axis, memory, start, row

    @classmethod
    def placed(cls, axis: AxisTaps) -> MadeTable:
        shared = TapTables.of(trace_of(*axis))
        return cls(axis, shared.memory, shared.place(axis))

    def row(self, row: int) -> MadeTable:
        return MadeTable(self._axis, self._memory, self._start, row)

    def bits(self, at: Index) -> Expr:
        return load(self._memory, at + (self._start + self._row * self._axis.count))

    def reach(self, at: Index) -> tuple[int, int]:
        method, size, count, _, horizontal, corners, _ = self._axis
        span = 1 if method in _NEAREST else least(1 + horizontal, size) if method in _PAIRS else self._axis.taps
        support = filters.SUPPORT[method.filter] if method in _STRETCHED else 0
        return cast(tuple[int, int], _reach(size, count, corners, span, -support, 0.5 - support, at.low, at.high))

    def growth(self, at: Index, apart: int) -> int | None:
        return cast(int, _growth(self._axis.size, self._axis.count, self._axis.corners, apart))
