"""The `histogram` stage, and the counting that `equalize` shares."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from clflow import limits
from clflow.fields import Number, Real
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Boxes, DeviceFacts, Launch, Program, Scratch
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader, whole
from clflow.ir.ops import Op
from clflow.ir.sizes import as_one, most
from clflow.ir.tables import Constants, position
from clflow.ir.tensor import DTYPE, Array, Misfit, Shape, TensorType, ceil_div
from clflow.ir.types import Type
from clflow.stages.base import Stage, buffer_type, handwritten, lost
from clflow.stages.plain_nodes import zeros
from clflow.stages.planes import Planes

# The counters in a work-group's local memory.
_COUNTERS = 4096
# A work-group counts at least this many elements, and a picture has at most this many partial counts.
_BAND_ELEMENTS = {"cpu": 1 << 17, "gpu": 1 << 14}
_PARTIAL_COUNTS = 1 << 15
# Up to here, float32 holds every whole number.
_EXACT = 1 << 24


class Equalizing(NamedTuple):
    """A function of kernels/histogram.cl that turns counts into a table, and the tiles that each get one."""

    function: str
    grid: tuple[int, int]
    tile: tuple[int, int]
    clip: int = 0


def other_sizes(type: TensorType) -> Shape:
    """Those of the axes that are not H and W."""
    return tuple(size for axis, size in enumerate(type.shape) if axis not in (type.axis("H"), type.axis("W")))


def counted(x: Node, bins: int, equalizing: Equalizing | None = None) -> Node:
    """How often each number below `bins` is in each plane of `x`; or else each tile's table, after the grid's axes."""
    planes = Planes(x, interleave=4 * bins <= _COUNTERS)
    function, grid, (height, width), clip = equalizing or ("", (1, 1), (planes.height, planes.width), 0)

    def program(device: DeviceFacts, needed: Boxes) -> Program:
        defines, sizes, count = planes.macros(whole(planes.type.shape))
        tiles, share = count * math.prod(grid), min(bins, _COUNTERS)
        least_rows = ceil_div(_BAND_ELEMENTS[device.kind], width * planes.channels)
        rows = as_one(most(least_rows, ceil_div(height, max(_PARTIAL_COUNTS // bins, 8))))
        bands, group = as_one(ceil_div(height, rows)), device.group if device.kind == "gpu" else 1
        copies = 4 if group == 1 and 4 * planes.channels * share <= _COUNTERS else 1
        defines |= {"GROUP": group, "BINS": bins, "SLICE": share, "COPIES": copies}
        sizes |= {"GRID_ROWS": grid[0], "GRID_COLUMNS": grid[1], "TILE_HEIGHT": height, "TILE_WIDTH": width}
        return Program(
            ["planes", "teamwork", "histogram"],
            [
                Launch("count", tiles * bands * ceil_div(bins, share), group),
                Launch("finish", tiles * planes.channels * ceil_div(bins, 256), group),
            ],
            defines=defines | ({"EQUALIZE": function} if equalizing else {}),
            numbers=sizes | {"BANDS": bands, "BAND_HEIGHT": rows, "CLIP": values.from_bits(clip, Type.I64)},
            scratch={"PARTIAL": Scratch("uint32", tiles * planes.channels * bands * bins)},
            divides=bool(equalizing),
        )

    dtype, shape = ("uint8", (*grid, bins)) if equalizing else ("int64", (bins,))
    type = TensorType(np.dtype(dtype), (*other_sizes(x.type), *shape))
    (result,) = handwritten({"X": planes.node}, {"RESULT": type}, program, fused=["X"], merged=["X"] * planes.merged)
    result.origin = lost("it holds counts")
    return result


def _starts(edges: Array) -> Array:
    """The least float32 in each bin, and then the least beyond them all. The last bin includes its upper edge."""
    starts = edges.astype(np.float32)
    too_low = np.append(starts[:-1] < edges[:-1], starts[-1] <= edges[-1])
    return np.where(too_low, np.nextafter(starts, np.float32(np.inf)), starts)


def _bin_numbers(x: Node, edges: Array) -> Node:
    """An estimate is within one of the right bin, whose edges settle it. What is in no bin gets their count."""
    bins, starts = len(edges) - 1, _starts(edges)
    table, dtype = Constants(starts), np.dtype("uint16" if bins < 1 << 16 else "uint32")

    def value(index: Indices, read: Reader) -> Expr:
        number = numbers.to_float(read(index), x.type.dtype)
        offset = values.apply(Op.SUBTRACT, number, values.real(starts[0]))
        estimate = values.multiply(offset, values.real(bins / (float(edges[-1]) - float(edges[0]))))
        near = values.apply(Op.MIN, values.apply(Op.IF_LESS, values.real(0), estimate, estimate, 0), bins - 1)
        near = values.convert(near, Type.I32)
        start, stop = (values.reinterpret(table.bits(position(near, 0, bins - 1) + at), Type.F32) for at in (0, 1))
        step = values.apply(Op.IF_LESS, number, start, -1, values.apply(Op.IF_LESS, number, stop, 0, 1))
        # NaN is less than nothing, so it goes with what lies above every bin.
        step = values.apply(Op.IF_LESS, number, values.real(starts[-1]), step, bins)
        found = values.reinterpret(values.add(near, values.convert(step, Type.I32)), Type.U32)
        return numbers.encode(values.apply(Op.MIN, found, bins), dtype)

    return Node(buffer_type(x, dtype=dtype), (x,), value, cost=2)


class Histogram(Stage):
    """Count each picture's and each channel's values, as `numpy.histogram` does.

    The result is int64. H and W are gone, and a last axis has the bins. NaN and values outside the range are left out.
    """

    op: Literal["histogram"] = "histogram"
    bins: Annotated[int, Field(ge=1, le=limits.HISTOGRAM_BINS), Number] = Field(256, description="How many equal bins.")
    range: tuple[Real, Real] | None = Field(
        None,
        description="The first bin's lower edge, and the last one's upper. By default [0, 256] for uint8, and likewise "
        "all of any dtype of 8 or 16 bits.",
    )

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.range:
            low, high = self.range
            if not low < high:
                raise ValueError(f"range must rise, but is {list(self.range)}")
            # Each bin must span a few float32 numbers, for the estimate of a value's bin to be close enough.
            if not max(abs(low), abs(high), 1e-20) / (1 << 21) <= (high - low) / self.bins <= 1e38 / self.bins:
                raise ValueError(f"float32 cannot tell {self.bins} bins in the range {list(self.range)} apart")
        return self

    def _edges(self, dtype: np.dtype[np.generic]) -> Array:
        whole_numbers = not numbers.is_float(dtype)
        if self.range is None:
            if not whole_numbers or dtype.itemsize > 2:
                raise Misfit(f"give the `range` of the {dtype} values", DTYPE)
            low = np.iinfo(dtype.name).min if dtype.kind == "i" else 0
            return np.linspace(low, low + (1 << 8 * dtype.itemsize), self.bins + 1)
        if dtype == np.float64:
            raise Misfit("works on float32, not float64; cast first", DTYPE)
        if whole_numbers and max(map(abs, self.range)) >= _EXACT:
            raise Misfit(f"the range of whole numbers must lie within {_EXACT:,} of 0", DTYPE)
        # numpy rounds the edges to the dtype of floats.
        return np.linspace(*self.range, self.bins + 1, dtype=np.float64 if whole_numbers else np.float32)

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        numbers.require_numeric(x.type.dtype)
        edges, others = self._edges(x.type.dtype), other_sizes(x.type)
        if x.type.size("H") == 0 or x.type.size("W") == 0:
            return zeros(TensorType(np.dtype("int64"), (*others, self.bins)))
        plain = x.type.dtype.name in ("uint8", "uint16") and edges[0] == 0 and edges[-1] == self.bins
        # With an upper edge that a value can equal, the last bin takes that value too.
        if not (plain and self.bins >= 1 << 8 * x.type.dtype.itemsize):
            x = _bin_numbers(x, edges)
        return counted(x, self.bins)
