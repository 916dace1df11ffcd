"""Stages that lay a picture on a grid of tiles, and cut it into them."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from clflow import limits
from clflow.fields import Name, Side, Word
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.sizes import least, most
from clflow.ir.tensor import DTYPE, SIZES, Misfit, ceil_div
from clflow.stages.base import Stage, guarded, lost, moved
from clflow.stages.canvases import arranged
from clflow.stages.layout import to_layout
from clflow.stages.region import window
from clflow.stages.resampling import Convention, Filter, check_method, display_size, resize
from clflow.stages.size_formulas import by_shorter_side

_CUT = lost("it was cut into tiles")


def _cut(x: Node, height: int, width: int, rows: int, columns: int) -> Node:
    """An NHWC tensor as NTHWC, with its tiles row by row."""

    def source_index(index: Indices) -> Indices:
        item, tile, y, across, channel = index
        row, column = ix.divide(tile, columns)
        return item, ix.clamp(row, rows) * height + y, column * width + across, channel

    items, _, _, channels = x.type.shape
    type = replace(x.type, shape=(items, rows * columns, height, width, channels), layout="NTHWC")
    return moved(x, type, source_index, _CUT)


class FitCanvas(Stage):
    """Scale the picture onto whichever of some canvases suits it best, ready for `tiles`. The result is NHWC.

    | `rule` | The canvas | The picture |
    |---|---|---|
    | `internvl` | has the nearest aspect ratio | is stretched over it |
    | `cohere` | enlarges the picture least, or else shrinks it least | is stretched over it |
    | `ovis2` | has the fewest tiles that hold 90% of the picture | is stretched over it |
    | `llava` | keeps the most pixels, and then is smallest | keeps its aspect ratio, amid zeros |
    | `mllama` | as for `cohere` | keeps its aspect ratio, at the top left, and is enlarged to one tile at most |

    Only `llava` takes a canvas that ends in part of a tile. That part is enlarged to cover a whole one.
    """

    op: Literal["fit_canvas"] = "fit_canvas"
    tile: tuple[Side, Side] = Field(description="The size of a tile.")
    canvases: tuple[tuple[Side, Side], ...] = Field(
        min_length=1,
        max_length=limits.OBJECT_ENTRIES,
        fail_fast=True,
        description="The sizes to choose from, in order.",
    )
    rule: Annotated[Literal["internvl", "cohere", "ovis2", "llava", "mllama"], Word] = Field(
        description="Whose choice to make."
    )
    filter: Filter = Field("linear", description="As in `resize`.")
    convention: Convention = Field("opencv", description="As in `resize`.")

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        check_method(self.filter, self.convention, True, False)
        if self._is_ragged() and (self.rule != "llava" or self.tile[0] != self.tile[1]):
            raise ValueError("canvases must be made of whole tiles, unless the rule is llava and the tiles are square")
        if self.rule == "ovis2" and sum(self._count(canvas) for canvas in self.canvases) > limits.VALUES:
            raise ValueError(f"the canvases have more tiles in all than the limit of {limits.VALUES:,}")
        return self

    def _count(self, canvas: tuple[int, int]) -> int:
        return canvas[0] // self.tile[0] * (canvas[1] // self.tile[1])

    def _is_ragged(self) -> bool:
        return any(side % unit for canvas in self.canvases for side, unit in zip(canvas, self.tile))

    def build(self, *tensors: Node) -> Node:
        x = to_layout(tensors[0], "NHWC")
        down, across, height, width = arranged(*display_size(x, self.filter), self.rule, self.tile, self.canvases)
        if not self._is_ragged():
            # Written so, later stages can see that the tiles fit.
            down, across = down // self.tile[0] * self.tile[0], across // self.tile[1] * self.tile[1]
        if self.rule not in ("llava", "mllama"):
            return resize(x, down, across, self.filter, self.convention)
        top, left = ((down - height) // 2, (across - width) // 2) if self.rule == "llava" else (0, 0)
        y = window(resize(x, height, width, self.filter, self.convention), {1: (-top, down), 2: (-left, across)})
        return self._with_whole_tiles(y) if self._is_ragged() else y

    def _covering(self, tiles: Node) -> Node:
        """Each tile with its shorter side scaled to a whole tile's, and then cropped to its middle."""
        side = self.tile[0]
        height, width = by_shorter_side(tiles.type.size("H"), tiles.type.size("W"), side, None)
        spans = {2: ((height - side) // 2, side), 3: ((width - side) // 2, side)}
        covering = window(resize(tiles, height, width, self.filter, self.convention), spans)
        covering.stored = True
        return covering

    def _with_whole_tiles(self, x: Node) -> Node:
        """A last row or column that is whole already comes through its resize unchanged."""
        side, (_, down, across, _) = self.tile[0], x.type.shape
        rows, columns = ceil_div(down, side), ceil_div(across, side)
        height, width = (down - 1) % side + 1, (across - 1) % side + 1
        last_row, last_column = (down - height, height), (across - width, width)
        edges = [
            _cut(window(x, {1: last_row, 2: (0, columns * side)}), height, side, 1, columns),
            _cut(window(x, {1: (0, rows * side), 2: last_column}), side, width, rows, 1),
            _cut(window(x, {1: last_row, 2: last_column}), height, width, 1, 1),
        ]
        for edge in edges:
            edge.stored = True
        bottom, right, corner = map(self._covering, edges)

        def value(index: Indices, read: Reader, read_bottom: Reader, read_right: Reader, read_corner: Reader) -> Expr:
            item, channel = index[0], index[3]
            (row, y), (column, at) = ix.divide(index[1], side), ix.divide(index[2], side)
            above, before = values.within(row, rows - 1), values.within(column, columns - 1)
            upper = values.select(before, read(guarded(x, index)), read_right((item, row, y, at, channel)))
            in_corner = read_corner((item, ix.fixed(0), y, at, channel))
            return values.select(
                above, upper, values.select(before, read_bottom((item, column, y, at, channel)), in_corner)
            )

        type = x.type.resized({1: rows * side, 2: columns * side})
        return Node(type, (x, bottom, right, corner), value, _CUT, stored=True)


class Tiles(Stage):
    """Cut the picture into tiles, row by row, and add a view of the whole. The result is NTHWC, with tiles along T."""

    op: Literal["tiles"] = "tiles"
    tile: tuple[Side, Side] = Field(description="The size of a tile, which must divide the picture's.")
    overview: Name | None = Field(None, description="An input or stage of that size, to add as one more tile.")
    place: Annotated[Literal["first", "last"], Word] = Field("last", description="Where the overview goes.")
    always: bool = Field(False, description="Add the overview even if there is only one tile.")

    def operands(self) -> tuple[str | None, ...]:
        return (self.input,) if self.overview is None else (self.input, self.overview)

    def build(self, *tensors: Node) -> Node:
        x, (height, width) = to_layout(tensors[0], "NHWC"), self.tile
        items, down, across, channels = x.type.shape
        if down % height or across % width or not (down and across):
            raise Misfit(f"{x.type} is not made of whole tiles of {height}x{width}", "HW")
        tiles = _cut(x, height, width, down // height, across // width)
        if self.overview is None:
            return tiles
        overview, count = to_layout(tensors[1], "NHWC"), tiles.type.shape[1]
        if overview.type.dtype != x.type.dtype:
            raise Misfit(f"{self.overview!r} is {overview.type.dtype}, but the input is {x.type.dtype}", DTYPE)
        if overview.type.shape != (items, height, width, channels):
            raise Misfit(f"{self.overview!r} is {overview.type}, which is not one tile of {x.type}", SIZES)
        added = 1 if self.always else least(most(count - 1, 0), 1)

        def value(index: Indices, read: Reader, read_overview: Reader) -> Expr:
            tile = index[1] - (added if self.place == "first" else 0)
            own = read(ix.replaced(index, {1: ix.clamp(tile, count)}))
            return values.select(values.within(tile, count), own, read_overview((index[0], *index[2:])))

        return Node(tiles.type.resized({1: count + added}), (tiles, overview), value, _CUT)
