"""The `crop_resize` stage. Its taps depend on the boxes, so they are made anew for each run."""

from __future__ import annotations

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow.errors import MismatchError
from clflow.fields import Fill, Margin, Name, Side, Word
from clflow.ir import box_taps, numbers, values
from clflow.ir import index as ix
from clflow.ir.axis_taps import Method
from clflow.ir.box_taps import BoxTaps, Order
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.origin import Following
from clflow.ir.sizes import most
from clflow.ir.tables import position
from clflow.ir.tensor import Misfit, TensorType
from clflow.stages import sampling
from clflow.stages.base import Stage
from clflow.stages.box_tables import box_tables
from clflow.stages.layout import to_layout
from clflow.stages.region import Align, filler, window
from clflow.stages.resampling import Convention, Filter, check_method, method_of, picture_size
from clflow.stages.sampling import DType, Pixels, Taps

# Even round a small picture, a box may reach this far into the padding.
_LEAST_PADDING = 1024
_ORDERS = {"pillow": Order.PILLOW, "pillow12": Order.PILLOW12}


def _in_two_passes(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType, down_first: bool) -> Expr:
    """Each output makes its own share of the first pass, as the boxes' sizes are not known to store that by."""
    between = np.dtype("float32") if dtype == np.float16 else dtype

    def first_pass(across: Index) -> Expr:
        if down_first:
            return sampling.rounded_pass(lambda at: pixels(at, across), rows, dtype, between)
        return sampling.rounded_pass(lambda at: pixels(across, at), columns, dtype, between)

    return sampling.rounded_pass(first_pass, columns if down_first else rows, between, dtype)


def _mixed(taps: BoxTaps, pixels: Pixels, rows: Taps, columns: Taps, dtype: DType, down_first: Index) -> Expr:
    if "NEAREST" in taps.method.name:
        return sampling.nearest(pixels, rows, columns)
    if taps.method is Method.OPENCV_LINEAR:
        return sampling.linear(pixels, rows, columns, dtype, taps.size[1])
    if taps.method < Method.PILLOW_NEAREST:
        return sampling.windows(pixels, rows, columns, dtype)
    usual = _in_two_passes(pixels, rows, columns, dtype, False)
    if taps.order is Order.NEVER:
        return usual
    return values.select(values.within(down_first, 1), usual, _in_two_passes(pixels, rows, columns, dtype, True))


class CropResize(Stage):
    """Cut K boxes out of one picture and resize each. The result is NHWC with N = K.

    Whole-number boxes give the slice, resized (with OpenCV's `area`, to within 1). In OpenCV's convention, fractional
    boxes are sampled at their exact place, from the pixels they touch; in the others they are rounded, as `Image.crop`
    does. A box that has no area (it is inverted, cut to nothing, or holds NaN) gives `fill`, and no boxes give an empty
    batch. Padding reaches as far from the picture as its longer side, or 1,024 pixels; there a box is cut after all.
    """

    op: Literal["crop_resize"] = "crop_resize"
    boxes: Name = Field(description="The name of a (K, 4) input or earlier stage, in pixels.")
    height: Side = Field(description="Each crop's height.")
    width: Side = Field(description="Each crop's width.")
    filter: Filter = Field("linear", description="How source pixels are mixed, as in `resize`.")
    convention: Convention = Field(
        "opencv", description="Whose arithmetic to match, as in `resize`; `torch` antialiases."
    )
    box_format: Annotated[Literal["xyxy", "xywh", "cxcywh"], Word] = Field(
        "xyxy", description="Two corners, the top left corner and the size, or the centre and the size."
    )
    margin: Margin = Field(0.0, description="Move each side of a box outwards by this share of its width or height.")
    edge: Annotated[Literal["cut", "pad"], Word] = Field(
        "cut", description="A box that crosses the picture's edge is cut to it, or keeps its shape and is padded."
    )
    fit: Annotated[Literal["stretch", "pad"], Word] = Field(
        "stretch", description="A box is stretched over the crop, or keeps its aspect ratio, as in `letterbox`."
    )
    align: Align = Field("center", description="With a `fit` of `pad`: where in the crop the box goes.")
    fill: Fill = Field(0, description="The padding: a number, or one per channel.")

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        check_method(self.filter, self.convention)
        if self.align != "center" and self.fit != "pad":
            raise ValueError("align goes with fit pad")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return self.input, self.boxes

    def placed_by(self) -> str | None:
        return self.boxes

    def _picture(self, x: Node) -> tuple[Node, int]:
        """The picture as HWC, and the padding that it has been given on each side."""
        height, width = picture_size(x.type, self.filter)
        if x.type.find("N") is not None and x.type.size("N") != 1:
            raise Misfit(f"takes one picture, but {x.type} holds {x.type.size('N')}; pass them as a list", "N")
        x, padding = to_layout(x, "HWC"), most(height, width, _LEAST_PADDING)
        if self.edge == "cut":
            return x, 0
        spans = {0: (-padding, height + 2 * padding), 1: (-padding, width + 2 * padding)}
        return window(x, spans, self.fill), padding

    def build(self, *tensors: Node) -> Node:
        boxes = tensors[1]
        if boxes.type.rank != 2 or boxes.type.shape[1] != 4 or boxes.type.dtype.kind not in "iuf":
            raise MismatchError(f"boxes must be numbers of shape (K, 4), but {self.boxes!r} is {boxes.type}")
        numbers.require_numeric(boxes.type.dtype)
        pixel = tensors[0].origin.pixel if self.fit == "pad" else (1, 1)
        return self._cropped(*self._picture(tensors[0]), boxes, pixel)

    def _cropped(self, x: Node, padding: int, boxes: Node, pixel: tuple[int, int]) -> Node:
        count, dtype, crop = boxes.type.shape[0], x.type.dtype, (self.height, self.width)
        taps = BoxTaps(
            method_of(self.filter, self.convention, dtype),
            (x.type.shape[0], x.type.shape[1]),
            crop,
            dtype == np.uint8,
            _ORDERS.get(self.convention, Order.NEVER),
            self.box_format,
            self.margin,
            padding,
            self.fit == "pad",
            self.align == "center",
            pixel,
        )
        table = box_tables(boxes, taps)
        loops = [ix.variable(taps.taps(axis)) for axis in (0, 1)]
        type = TensorType(dtype, (count, *crop, x.type.shape[2]), "NHWC", color=x.type.color)
        fill = filler(type, self.fill)

        def value(index: Indices, read: Reader, read_table: Reader) -> Expr:
            def header(place: int, high: int) -> Index:
                return position(read_table((index[0], ix.fixed(place))), 0, high)

            def axis_taps(axis: int) -> Taps:
                def bits(row: Index) -> Expr:
                    return read_table((index[0], row * crop[axis] + index[1 + axis] + taps.start(axis)))

                return Taps(
                    pixel=lambda row: position(bits(ix.fixed(row)), 0, taps.size[axis] - 1),
                    bits=bits,
                    count=header(box_taps.TAPS + axis, taps.taps(axis)),
                    loop=loops[axis],
                )

            def pixels(row: Index, column: Index) -> Expr:
                return read((row, column, index[3]))

            covered = [values.within(header(box_taps.UNUSABLE, 1), 1)]
            for axis, side in enumerate(crop if taps.fits else ()):
                first, last = (header(place + axis, side - 1) for place in (box_taps.FIRST, box_taps.LAST))
                covered += [values.within(gap, side) for gap in (index[1 + axis] - first, last - index[1 + axis])]
            mixed = _mixed(taps, pixels, axis_taps(0), axis_taps(1), dtype, header(box_taps.DOWN_FIRST, 1))
            return values.select(values.every(*covered), mixed, fill(index))

        def replay(mask: Node, how: Following) -> Node:
            nearest = {"filter": "nearest", "convention": how.convention or self.convention, "fill": how.fill}
            return self.model_copy(update=nearest)._cropped(to_layout(mask, "HWC"), padding, boxes, pixel)

        origin = x.origin.per_box(self.boxes, taps).resampled().repeated_by(x.type, replay)
        filters = "NEAREST" not in taps.method.name
        reads = 4 if taps.method is Method.OPENCV_LINEAR else 1 + (filters and taps.order is not Order.NEVER)
        return Node(type, (x, table), value, origin, reads, resamples=True, filters=filters)
