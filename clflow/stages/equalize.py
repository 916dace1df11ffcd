"""The `equalize` stage."""

from __future__ import annotations

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from clflow import limits
from clflow.fields import Number, Real, Word, pair
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.sizes import either, size_rule
from clflow.ir.tables import position
from clflow.ir.tensor import DTYPE, Misfit, TensorType
from clflow.ir.types import Type
from clflow.stages.base import Stage, buffer_type, retyped
from clflow.stages.histogram import Equalizing, counted

_Tiles = Annotated[int, Field(ge=1, le=limits.GRID_SIDE), Number]
_Grid = Annotated[tuple[_Tiles, _Tiles], BeforeValidator(pair, json_schema_input_type=int | tuple[int, int])]


@size_rule(1, 1 << 33)
def _clip(area: int, limit: float) -> int:
    """The most that one level may count for in a tile."""
    return min(max(int(limit * area / 256), 1), area) if limit else area


def _in_table(type: TensorType, index: Indices, tile: tuple[Index, Index], level: Expr) -> Indices:
    others = (at for axis, at in enumerate(index) if axis not in (type.axis("H"), type.axis("W")))
    return (*others, *tile, position(values.convert(level, Type.I32), 0, 255))


def _corners(tables: Node) -> Node:
    """For each space between the centres of four tiles, their entries as one word: a pixel needs one look-up."""
    *others, rows, columns, levels = tables.type.shape

    def value(index: Indices, read: Reader) -> Expr:
        *plane, y, x, level = index
        tiles = [(ix.clamp(y + down, rows), ix.clamp(x + across, columns)) for down in (-1, 0) for across in (-1, 0)]
        entries = (values.convert(read((*plane, *tile, level)), Type.U32) for tile in tiles)
        return values.add(*(values.apply(Op.SHIFT_LEFT, entry, 8 * at) for at, entry in enumerate(entries)))

    type = TensorType(np.dtype("uint32"), (*others, rows + 1, columns + 1, levels))
    return Node(type, (tables,), value, reads=4, stored=True)


def _between_tiles(at: Index, size: int, tiles: int) -> tuple[Index, Expr]:
    """Which space between tiles' centres a pixel is in, and how far through it."""
    one, own, side = values.literal(1, Type.F32), *(values.of_index(each, Type.F32) for each in (at, ix.fixed(size)))
    place = values.add(values.multiply(own, values.apply(Op.DIVIDE, one, side)), -0.5)
    before = values.apply(Op.FLOOR, place)
    return position(values.add(values.convert(before, Type.I32), 1), 0, tiles), values.apply(Op.SUBTRACT, place, before)


def _blend(first: Expr, second: Expr, share: Expr) -> Expr:
    rest = values.apply(Op.SUBTRACT, values.literal(1, Type.F32), share)
    return values.add(values.multiply(first, rest), values.multiply(second, share))


class Equalize(Stage):
    """Spread the levels of each channel of a uint8 picture evenly. With `clip_limit` or `grid`, it is CLAHE."""

    op: Literal["equalize"] = "equalize"
    convention: Annotated[Literal["opencv", "pillow"], Word] = Field(
        "opencv", description="As `cv2.equalizeHist`, or as `ImageOps.equalize` and torchvision."
    )
    clip_limit: Annotated[Real, Field(ge=0)] | None = Field(
        None, description="CLAHE: the most that a level counts for, in mean counts; 0 for no limit. By default 40."
    )
    grid: _Grid | None = Field(None, description="CLAHE: the tiles along each side, or a pair. By default 8.")

    @property
    def _adaptive(self) -> bool:
        return self.clip_limit is not None or self.grid is not None

    @model_validator(mode="after")
    def _check_convention(self) -> Self:
        if self._adaptive and self.convention != "opencv":
            raise ValueError("Pillow has no CLAHE; leave out `convention`, or `clip_limit` and `grid`")
        return self

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        if x.type.dtype != np.uint8:
            raise Misfit(f"works on uint8, not {x.type.dtype}; cast first", DTYPE)
        height, width = x.type.size("H"), x.type.size("W")
        if height == 0 or width == 0:
            return retyped(x, buffer_type(x))
        if self._adaptive:
            return self._clahe(x, height, width)

        def value(index: Indices, read: Reader, read_table: Reader) -> Expr:
            return read_table(_in_table(x.type, index, (ix.fixed(0), ix.fixed(0)), read(index)))

        table = counted(x, 256, Equalizing(self.convention, (1, 1), (height, width)))
        return Node(buffer_type(x), (x, table), value, x.origin)

    def _clahe(self, x: Node, height: int, width: int) -> Node:
        rows, columns = grid = self.grid or (8, 8)
        # If the tiles do not divide one side, OpenCV extends both, even the one that they do divide.
        extended = either(height % rows + width % columns, 1, 0)
        tile = height // rows + extended, width // columns + extended
        clip = _clip(tile[0] * tile[1], 40.0 if self.clip_limit is None else self.clip_limit)

        def value(index: Indices, read: Reader, read_corners: Reader) -> Expr:
            (row, down), (column, across) = map(_between_tiles, (index[x.type.axis(a)] for a in "HW"), tile, grid)
            word = read_corners(_in_table(x.type, index, (row, column), read(index)))
            entries = (values.apply(Op.BIT_AND, values.shift_right(word, 8 * at), 255) for at in range(4))
            a, b, c, d = (values.convert(values.reinterpret(entry, Type.I32), Type.F32) for entry in entries)
            return numbers.encode(_blend(_blend(a, b, across), _blend(c, d, across), down), x.type.dtype)

        tables = counted(x, 256, Equalizing("clahe", grid, tile, clip))
        return Node(buffer_type(x), (x, _corners(tables)), value, x.origin, cost=3, filters=True)
