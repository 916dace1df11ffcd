"""The `crop_resize` stage. Its taps depend on the boxes, so the host makes them for each run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from clflow.errors import MismatchError
from clflow.fields import Name, Side
from clflow.geometry import Origin
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.stages import sampling, taps
from clflow.stages.base import Stage
from clflow.stages.layout import to_layout
from clflow.stages.resize import Filter, picture_size
from clflow.tensor import Array, Misfit, TensorType

_ENTRIES_AT_ONCE = 1 << 16


def _clip(boxes: Array, height: int, width: int) -> tuple[Array, Array]:
    """The boxes cut to the frame, and which of them have any area left. NaN has none."""
    cut = np.clip(np.asarray(boxes, np.float64).reshape(-1, 4), 0, [width, height, width, height])
    usable = (cut[:, 2] - cut[:, 0] > 1e-6) & (cut[:, 3] - cut[:, 1] > 1e-6)
    return cut, usable


class CropResize(Stage):
    """Cut K boxes out of one picture and resize each, in OpenCV's convention. The result is NHWC with N = K.

    Whole-number boxes give exactly the slice, resized. Fractional boxes are sampled at their exact place,
    from the pixels they touch. A box that crosses the picture's edge is first cut to it. One that then has
    no area (it is inverted, outside, or holds NaN) gives zeros, and no boxes give an empty batch.
    """

    op: Literal["crop_resize"] = "crop_resize"
    boxes: Name = Field(description="The name of a (K, 4) input: x1, y1, x2, y2 in pixels.")
    height: Side = Field(description="Each crop's height.")
    width: Side = Field(description="Each crop's width.")
    filter: Filter = Field("linear", description="How source pixels are mixed.")

    def operands(self) -> tuple[str | None, ...]:
        return self.input, self.boxes

    def build(self, *tensors: Node) -> Node:
        x, boxes = tensors
        if boxes.type.rank != 2 or boxes.type.shape[1] != 4 or boxes.type.dtype.kind not in "iuf":
            raise MismatchError(f"boxes must be numbers of shape (K, 4), but {self.boxes!r} is {boxes.type}")
        size = picture_size(x.type, self.filter)
        if x.type.find("N") is not None and x.type.size("N") != 1:
            raise Misfit(f"takes one picture, but {x.type} holds {x.type.size('N')}; pass them as a list", "N")
        x = to_layout(x, "HWC")
        count, dtype = boxes.type.shape[0], x.type.dtype
        most = [self._most_taps(*pair) for pair in zip(size, (self.height, self.width))]
        # A box's table: whether it is usable, its taps down and across, then the rows of each axis.
        starts = (4, 4 + (1 + most[0]) * self.height)
        length = starts[1] + (1 + most[1]) * self.width
        taps.check_table(max(count, 1) * length)
        table = Node(
            TensorType(np.dtype("int32"), (count, length)),
            input=self.boxes,
            derive=partial(self._tables, length=length, size=size, fixed=dtype == np.uint8),
        )
        loops = [ix.variable(taps_) for taps_ in most]

        def value(index: Indices, read: Reader, read_table: Reader) -> Expr:
            def axis_taps(axis: int, positions: int) -> sampling.Taps:
                def bits(row: Index) -> Expr:
                    return read_table((index[0], row * positions + index[1 + axis] + starts[axis]))

                return sampling.Taps(
                    pixel=lambda row: values.position(bits(ix.fixed(row)), 0, size[axis] - 1),
                    bits=bits,
                    count=values.position(read_table((index[0], ix.fixed(1 + axis))), 0, most[axis]),
                    loop=loops[axis],
                )

            both = (
                (lambda row, column: read((row, column, index[3]))),
                axis_taps(0, self.height),
                axis_taps(1, self.width),
            )
            if self.filter == "nearest":
                mixed = sampling.nearest(*both)
            elif self.filter == "linear":
                mixed = sampling.linear(*both, dtype, size[1])
            else:
                mixed = sampling.windows(*both, dtype)
            unusable = values.position(read_table((index[0], ix.fixed(0))), 0, 1)
            return values.select(values.within(unusable, 1), mixed, values.literal(0, mixed.type))

        type = TensorType(dtype, (count, self.height, self.width, x.type.shape[2]), "NHWC", color=x.type.color)
        origin = Origin(x.origin, per_box=partial(self._matrices, size=size))
        reads = 4 if self.filter == "linear" else 1
        return Node(type, (x, table), value, origin, reads, resamples=True, filters=self.filter != "nearest")

    def _most_taps(self, size: int, count: int) -> int:
        """The table rows of one axis, less the first."""
        return {"nearest": 0, "linear": 3, "cubic": min(4, size), "area": taps.area_taps(size, count)}[self.filter]

    def _tables(self, boxes: Array, length: int, size: tuple[int, int], fixed: bool) -> Array:
        """A few boxes at a time, since the arrays on the way are many times the size of the tables."""
        tables, step = np.empty((len(boxes), length), np.int32), max(_ENTRIES_AT_ONCE // length, 1)
        for at in range(0, len(boxes), step):
            tables[at : at + step] = self._rows(boxes[at : at + step], size, fixed)
        return tables

    def _rows(self, boxes: Array, size: tuple[int, int], fixed: bool) -> Array:
        cut, usable = _clip(boxes, *size)
        cut = np.where(usable[:, None], cut, [0, 0, 1, 1])
        spans = [taps.Spans(cut[:, 1:2], cut[:, 3:4], size[0]), taps.Spans(cut[:, 0:1], cut[:, 2:3], size[1])]
        shrinks = (spans[0].scale(self.height) >= 1) & (spans[1].scale(self.width) >= 1)
        header = np.zeros((len(cut), 4), np.int32)
        header[:, 0] = ~usable
        parts = [header]
        for axis, (span, count) in enumerate(zip(spans, (self.height, self.width))):
            if self.filter == "nearest":
                rows = taps.opencv_nearest(span, count)[:, None].astype(np.int32)
            elif self.filter == "linear":
                rows = taps.opencv_linear(span, count, horizontal=axis == 1, fixed=fixed)
            else:
                window = (
                    taps.opencv_cubic(span, count) if self.filter == "cubic" else taps.opencv_area(span, count, shrinks)
                )
                rows = sampling.window_rows(window)
                used = (window.weights != 0).any(axis=2)
                header[:, 1 + axis] = used.shape[1] - used[:, ::-1].argmax(axis=1)
            parts.append(rows.reshape(len(cut), rows.shape[1] * count))
        return np.concatenate(parts, axis=1)

    def _matrices(self, inputs: Mapping[str, Array], size: tuple[int, int]) -> Array:
        cut, usable = _clip(inputs[self.boxes], *size)
        matrices = np.tile(np.eye(3), (len(cut), 1, 1))
        matrices[:, 0, 0] = (cut[:, 2] - cut[:, 0]) / self.width
        matrices[:, 1, 1] = (cut[:, 3] - cut[:, 1]) / self.height
        matrices[:, :2, 2] = cut[:, :2]
        matrices[~usable] = np.nan
        return matrices
