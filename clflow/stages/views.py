"""Stages that give several views of one picture, each resized by itself, as some vision-language models want."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from clflow import limits
from clflow.fields import Real, Side
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.sizes import most, size_rule
from clflow.ir.tensor import ceil_div
from clflow.stages.base import Stage, lost, moved
from clflow.stages.layout import to_layout
from clflow.stages.region import Stretch, take, window
from clflow.stages.resampling import Convention, Filter, check_method, display_size, picture_size, resize
from clflow.stages.resize import Resize

_CUT = lost("it holds several views of the picture")


def _repeated(x: Node, count: int, size: tuple[int, int], step: tuple[int, int] = (0, 0)) -> Node:
    """From NHWC, `count` parts of one size along T. The first is at the top left, and each lies `step` further."""

    def source_index(index: Indices) -> Indices:
        item, view, y, across, channel = index
        return item, view * step[0] + y, view * step[1] + across, channel

    type = replace(x.type, shape=(x.type.shape[0], count, *size, x.type.shape[3]), layout="NTHWC")
    return moved(x, type, source_index, replace(_CUT, aspect=x.origin.aspect))


def _one(x: Node) -> Node:
    return _repeated(x, 1, (x.type.size("H"), x.type.size("W")))


def _joined(parts: Sequence[Node]) -> Node:
    """Along T, with zeros below and to the right of those that are smaller than others."""
    height, width = (most(*(part.type.size(letter) for part in parts)) for letter in "HW")
    for part in parts:
        # The parts then share their kernels, rather than make one that holds them all.
        part.stored = part.filters
    padded = tuple(window(part, {2: (0, height), 3: (0, width)}) for part in parts)
    counts = [part.type.size("T") for part in parts]

    def value(index: Indices, *readers: Reader) -> Expr:
        views = [index[1] - sum(counts[:at]) for at in range(len(parts))]
        own = [read(ix.replaced(index, {1: ix.clamp(view, n)})) for read, view, n in zip(readers, views, counts)]
        chosen = own[-1]
        for view, count, each in reversed([*zip(views, counts, own)][:-1]):
            chosen = values.select(values.within(view, count), each, chosen)
        return chosen

    return Node(padded[0].type.resized({1: sum(counts)}), padded, value, _CUT)


@size_rule(0, limits.IMAGE_SIDE)
def _scan(height: int, width: int, least: int, count: int, ratio: float) -> tuple[int, int, int, int, int]:
    """The number of crops, their size, and the step from one to the next."""
    short, long = sorted((height, width))
    count = min(max(min(math.floor(long / short + 0.5), long // least), 2), count)
    length = ceil_div(long, count)
    if long / short < ratio or min(short, length) < least:
        return 0, height, width, 0, 0
    return (count, height, length, 0, length) if width >= height else (count, length, width, length, 0)


class PanAndScan(Stage):
    """The whole picture and then, if it is long, crops along its length, as for Gemma 3. The result is NTHWC.

    There are as many crops as the aspect ratio, rounded, but at least two. Each view is resized by itself.
    """

    op: Literal["pan_and_scan"] = "pan_and_scan"
    height: Side = Field(description="The height of each view.")
    width: Side = Field(description="The width of each view.")
    min_crop: Side = Field(256, description="The least side of a crop. A picture too small for two gets none.")
    max_crops: Side = Field(4, description="The most crops.")
    min_ratio: Real = Field(1.2, description="A picture whose sides are in a lower ratio gets no crops.")
    filter: Filter = Field("linear", description="As in `resize`.")
    convention: Convention = Field("opencv", description="As in `resize`.")

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        check_method(self.filter, self.convention)
        return self

    def build(self, *tensors: Node) -> Node:
        x = to_layout(tensors[0], "NHWC")
        down, across = display_size(x, self.filter)
        if x.origin.aspect != 1:
            x = resize(x, down, across, self.filter, self.convention)
        count, height, width, *step = _scan(down, across, self.min_crop, self.max_crops, self.min_ratio)
        views = [_one(x)]
        if count > 1:
            views.append(_repeated(x, count - 1, (height, width), (step[0], step[1])))
        if count > 0:
            # The last crop is what is left, so it may be shorter.
            top, left = (each * (count - 1) for each in step)
            views.append(_one(take(x, {1: Stretch(top, down - top), 2: Stretch(left, across - left)})))
        return _joined([resize(view, self.height, self.width, self.filter, self.convention) for view in views])


class Quarters(Stage):
    """The picture's four quarters, row by row, and then the whole, as for Idefics 2. The result is NTHWC.

    Each view is resized if a size is given, and then padded with zeros, below and to the right, to the largest of them.
    """

    op: Literal["quarters"] = "quarters"
    height: Side | None = Field(None, description="The height of each view.")
    width: Side | None = Field(None, description="The width of each view.")
    max_side: Side | None = Field(None, description="In place of those: shrink each view until it fits in this.")
    min_side: Side | None = Field(None, description="With `max_side`: then stretch each shorter side to this.")
    filter: Filter = Field("linear", description="As in `resize`.")
    convention: Convention = Field("opencv", description="As in `resize`.")

    def _sizing(self) -> dict[str, int]:
        return {name: side for name in ("height", "width", "max_side", "min_side") if (side := getattr(self, name))}

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        check_method(self.filter, self.convention)
        if self._sizing().keys() not in (set(), {"height", "width"}, {"max_side", "min_side"}):
            raise ValueError("give height and width, or max_side and min_side, or none of them")
        return self

    def build(self, *tensors: Node) -> Node:
        x = to_layout(tensors[0], "NHWC")
        rows, columns = (
            [Stretch(0, size // 2), Stretch(size // 2, size - size // 2)] for size in picture_size(x.type, self.filter)
        )
        views = [*(_one(take(x, {1: row, 2: column})) for row in rows for column in columns), _one(x)]
        if not self._sizing():
            return _joined(views)
        method = {"filter": self.filter, "convention": self.convention}
        each = Resize.model_validate(self._sizing() | method | ({"size_rule": "idefics2"} if self.max_side else {}))
        return _joined([each.build(view) for view in views])
