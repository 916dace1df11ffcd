"""Stages that change the size of the whole picture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow import limits
from clflow.errors import MismatchError
from clflow.fields import Fill, Side, Word
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.stages import sampling, taps
from clflow.stages.base import Stage, shifted_origin
from clflow.stages.region import window
from clflow.stages.sampling import Taps
from clflow.tensor import DTYPE, Array, Misfit, TensorType

Filter = Annotated[Literal["nearest", "linear", "cubic", "area"], Word]
Convention = Annotated[Literal["opencv", "pillow"], Word]
_FILTER = "How source pixels are mixed. Pillow's `area` is its box filter."
_CONVENTION = "Whose arithmetic to match. Pillow's antialiases when it shrinks; OpenCV's does not."
# `shorter_side` stretches a thin picture far past any side that can be named, and a crop then keeps little of it.
_LONGEST_SIDE = 16 * limits.IMAGE_SIDE


def picture_size(type: TensorType, filter: str) -> tuple[int, int]:
    """The height and width of a tensor, once it is known to be one that can be resized."""
    height, width = type.size("H"), type.size("W")
    if filter != "nearest" and type.dtype.name not in ("uint8", "uint16", "float16", "float32"):
        raise Misfit(f"filter {filter} works on uint8, uint16, float16 and float32, not {type.dtype}", DTYPE)
    if not (0 < height <= limits.IMAGE_SIDE and 0 < width <= limits.IMAGE_SIDE):
        raise MismatchError(f"cannot resize {height}x{width}: sides must be from 1 to {limits.IMAGE_SIDE:,}")
    return height, width


def _constant_taps(rows: Array) -> Callable[[Index], Taps]:
    """The taps of each output position, from a (1, rows, positions) table."""
    _, count, positions = rows.shape
    pixels = [values.Table(row.astype(np.int32)) for row in rows[0, :2]]
    table, loop = values.Table(rows.astype(np.int32)), ix.variable(count - 1)
    return lambda at: Taps(
        pixel=lambda row: pixels[row].index(at),
        bits=lambda row: table.bits(row * positions + at),
        count=ix.fixed(count - 1),
        loop=loop,
    )


def _evenly_spaced(taps_at: Callable[[Index], Taps], pixels: Array) -> Callable[[Index], Taps]:
    """Where a whole ratio picks pixels a few apart, they need no table, and can be loaded as vectors."""
    steps = np.unique(np.diff(pixels)).tolist()
    if len(pixels) < 16 or len(steps) != 1 or not 1 <= steps[0] <= 4:
        return taps_at
    return lambda at: replace(taps_at(at), pixel=lambda row: at * steps[0] + int(pixels[0]))


def _one_pass(x: Node, rows: Array, columns: Array, mix: Callable[..., Expr], reads: int) -> Node:
    h, w = x.type.axis("H"), x.type.axis("W")
    row_taps, column_taps = _constant_taps(rows), _constant_taps(columns)
    if mix is sampling.nearest:
        column_taps = _evenly_spaced(column_taps, columns[0, 0])

    def value(index: Indices, read: Reader) -> Expr:
        def pixels(row: Index, column: Index) -> Expr:
            return read(ix.replaced(index, {h: row, w: column}))

        return mix(pixels, row_taps(index[h]), column_taps(index[w]))

    type = x.type.resized({h: rows.shape[2], w: columns.shape[2]})
    return Node(type, (x,), value, reads=reads, resamples=True, filters=mix is not sampling.nearest)


def _only_pixel(table: Array) -> Array | None:
    """The one pixel that each output of a linear table copies, if none of them mixes two."""
    first, second, first_weight, second_weight = table[0]
    if ((first_weight != 0) & (second_weight != 0)).any():
        return None
    only: Array = np.where(first_weight != 0, first, second)[None, None]
    return only


def _opencv(x: Node, height: int, width: int, filter: str) -> Node:
    dtype, old_height, old_width = x.type.dtype, x.type.size("H"), x.type.size("W")
    down, across = taps.Spans.whole(old_height), taps.Spans.whole(old_width)
    shrinks = height <= old_height and width <= old_width
    if filter == "nearest":
        rows, columns = taps.opencv_nearest(down, height), taps.opencv_nearest(across, width)
        return _one_pass(x, rows[:, None], columns[:, None], sampling.nearest, 1)
    if filter == "linear" or (filter == "area" and not shrinks):
        pairs = partial(taps.opencv_linear, fixed=dtype == np.uint8, area=filter == "area")
        rows, columns = pairs(down, height, horizontal=False), pairs(across, width, horizontal=True)
        only_rows, only_columns = _only_pixel(rows), _only_pixel(columns)
        if only_rows is not None and only_columns is not None:
            return _one_pass(x, only_rows, only_columns, sampling.nearest, 1)
        return _one_pass(x, rows, columns, partial(sampling.linear, dtype=dtype, width=old_width), 4)
    make = taps.opencv_cubic if filter == "cubic" else partial(taps.opencv_area, shrinks=np.ones((1, 1), bool))
    rows, columns = sampling.window_rows(make(down, height)), sampling.window_rows(make(across, width))
    return _one_pass(x, rows, columns, partial(sampling.windows, dtype=dtype), 1)


def _in_eights(plain: Taps, size: int) -> Taps:
    """Taps that claim to reach a multiple of 8 pixels, where the axis has room.

    Only the pixels in reach of a crop are computed by the pass before. Rounding their number keeps that
    pass on one kernel, with whole words to store, whatever the frame's size.
    """
    first, count = plain.pixel(0), plain.count.constant
    spare = -(first.high + count - first.low) % 8
    high = min(first.high + spare, size - count)
    low = max(first.low - (spare - (high - first.high)), 0)
    return replace(plain, pixel=lambda row: values.position(plain.bits(ix.fixed(row)), low, high))


def _pillow_pass(x: Node, letter: str, size: int, filter: str, dtype: np.dtype[np.generic], second: bool) -> Node:
    axis = x.type.axis(letter)
    weights = taps.pillow_window(x.type.shape[axis], size, filter, fixed=x.type.dtype == np.uint8)
    taps_at = _constant_taps(sampling.window_rows(weights))

    def value(index: Indices, read: Reader) -> Expr:
        def bits_at(at: Index) -> Expr:
            return read(ix.replaced(index, {axis: at}))

        own = taps_at(index[axis])
        return sampling.pillow_pass(
            bits_at, _in_eights(own, x.type.shape[axis]) if second else own, x.type.dtype, dtype
        )

    # Counted as a resample, a sliver would get a kernel of its own for each thickness, to save next to nothing.
    sliver = not second and min(x.type.size("H"), x.type.size("W")) < 8
    type = replace(x.type.resized({axis: size}), dtype=dtype)
    return Node(type, (x,), value, resamples=not sliver, filters=True)


def _pillow(x: Node, height: int, width: int, filter: str) -> Node:
    dtype, old_height, old_width = x.type.dtype, x.type.size("H"), x.type.size("W")
    if filter == "nearest":
        pick = partial(taps.pillow_nearest, sixteen_bit=dtype == np.uint16)
        rows, columns = pick(old_height, height), pick(old_width, width)
        return _one_pass(x, rows[:, None], columns[:, None], sampling.nearest, 1)
    passes = [("W", width), ("H", height)]
    # The order shows in the result, because the first pass is rounded. This is Pillow 13's rule.
    if old_height - height > max(2 * (old_width - width), 0):
        passes.reverse()
    between = np.dtype("float32") if dtype == np.float16 else dtype
    halfway = _pillow_pass(x, *passes[0], filter, between, second=False)
    return _pillow_pass(halfway, *passes[1], filter, dtype, second=True)


def resize(x: Node, height: int, width: int, filter: str, convention: str) -> Node:
    old_height, old_width = picture_size(x.type, filter)
    if max(height, width) > _LONGEST_SIDE:
        raise MismatchError(f"cannot resize to {height}x{width}: the limit on a side is {_LONGEST_SIDE:,}")
    y = (_pillow if convention == "pillow" else _opencv)(x, height, width, filter)
    y.origin = shifted_origin(x, {x.type.axis("H"): (old_height / height, 0), x.type.axis("W"): (old_width / width, 0)})
    return y


class Resize(Stage):
    """Scale the picture to `height` and `width`, or by its `shorter_side`. The dtype stays as it is.

    Each channel is resized alone; Pillow itself would premultiply RGBA by alpha.
    """

    op: Literal["resize"] = "resize"
    height: Side | None = Field(None, description="The result's height.")
    width: Side | None = Field(None, description="The result's width.")
    fit: bool = Field(
        False, description="Keep the aspect ratio, and fit within `height` and `width`; sizes are truncated."
    )
    shorter_side: Side | None = Field(None, description="Keep the aspect ratio, and give the shorter side this.")
    max_side: Side | None = Field(None, description="With `shorter_side`, a cap on the longer side.")
    size_rule: Annotated[Literal["torchvision", "detr"], Word] = Field(
        "torchvision", description="Whose rounding settles the sizes under `max_side`."
    )
    filter: Filter = Field("linear", description=_FILTER)
    convention: Convention = Field("opencv", description=_CONVENTION)

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        given = (self.height is not None, self.width is not None, self.shorter_side is not None)
        if given not in ((True, True, False), (False, False, True)):
            raise ValueError("give either height and width, or shorter_side")
        if self.max_side is not None and self.shorter_side is None:
            raise ValueError("max_side goes with shorter_side")
        if self.fit and self.shorter_side is not None:
            raise ValueError("fit goes with height and width")
        return self

    def build(self, *tensors: Node) -> Node:
        height, width = picture_size(tensors[0].type, self.filter)
        if self.shorter_side is not None:
            short, long = self._sides(self.shorter_side, min(height, width), max(height, width))
            height, width = (long, short) if width < height else (short, long)
        else:
            assert self.height is not None and self.width is not None
            ratio = min(self.height / height, self.width / width)
            height, width = (int(height * ratio), int(width * ratio)) if self.fit else (self.height, self.width)
        return resize(tensors[0], max(height, 1), max(width, 1), self.filter, self.convention)

    def _sides(self, side: int, short: int, long: int) -> tuple[int, int]:
        if self.size_rule == "detr":
            capped = self.max_side is not None and long / short * side > self.max_side
            exact = (self.max_side or 0) * short / long if capped else side
            return (short, long) if round(exact) == short else (round(exact), int(exact * long / short))
        other = int(side * long / short)
        if self.max_side is not None and other > self.max_side:
            return int(self.max_side * side / other), self.max_side
        return side, other


class Letterbox(Stage):
    """Scale the picture to fit, keeping its aspect ratio, and pad the rest, as Ultralytics does."""

    op: Literal["letterbox"] = "letterbox"
    height: Side = Field(description="The result's height.")
    width: Side = Field(description="The result's width.")
    fill: Fill = Field(114, description="The padding: a number, or one per channel.")
    align: Annotated[Literal["center", "top_left"], Word] = Field("center", description="Where the picture goes.")
    stride: Side | None = Field(None, description="Take the padding modulo this, for the smallest such result.")
    upscale: bool = Field(True, description="Whether a small picture is enlarged.")
    filter: Filter = Field("linear", description=_FILTER)
    convention: Convention = Field("opencv", description=_CONVENTION)

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        height, width = picture_size(x.type, self.filter)
        ratio = min(self.height / height, self.width / width, float("inf") if self.upscale else 1.0)
        height, width = max(1, round(height * ratio)), max(1, round(width * ratio))
        spans = {}
        for letter, size, room in (("H", height, self.height), ("W", width, self.width)):
            padding = (room - size) % self.stride if self.stride else room - size
            spans[x.type.axis(letter)] = (-(padding // 2) if self.align == "center" else 0, size + padding)
        return window(resize(x, height, width, self.filter, self.convention), spans, self.fill, always_test=True)
