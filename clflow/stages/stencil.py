"""The stencil node: each element is made from a window round it. It has one skeleton for GPUs and one for CPUs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from clflow import limits
from clflow.fields import Number, pair
from clflow.ir import numbers
from clflow.ir.handwritten import Boxes, DeviceFacts, Launch, Program
from clflow.ir.node import Node
from clflow.ir.sizes import as_one, is_known, least, most
from clflow.ir.tensor import DTYPE, Array, Misfit, ceil_div
from clflow.stages.base import handwritten
from clflow.stages.plain_nodes import cast
from clflow.stages.planes import Planes

_Side = Annotated[int, Field(ge=1, le=limits.SEPARABLE_FILTER_SIDE), Number]
Sides = Annotated[tuple[_Side, _Side], BeforeValidator(pair, json_schema_input_type=int | tuple[int, int])]

# A longer separable filter takes two kernels, as its halo would crowd out a tile.
ONE_PASS_SIDE = 47

_FLOAT32 = np.dtype("float32")
# Every device has this much local memory, and on a large GPU it leaves room for several groups in each unit.
_TILE_BYTES = 32768
_TILE_ELEMENTS = 8192
# Fewer items, each with more to do, spend less on finding their place.
_GROUP = 128
# A CPU's ring should stay in the first cache, and a work-item have enough to do to hide its overhead.
_RING_BYTES = 32768
_ITEM_ELEMENTS = 65536
_LANES = 64


@dataclass(frozen=True)
class Stencil:
    """A filter of kernels/stencil_filters.cl, and its window. Sizes that are symbols must be within the limits."""

    # The macros that choose the filter, and those that it needs.
    defines: Mapping[str, int | str]
    size: tuple[int, int]
    border: str
    separable: bool = False
    # The tap that lies over the element that is made; by default, the middle one.
    anchor: tuple[int, int] | None = None
    # What lies beyond a constant border, in OpenCL C.
    outside: str = "0"
    # Whether bytes are widened to 16 bits between the two passes of a separable filter.
    widens: bool = False
    # The most taps that are worth unrolling, on a GPU and on a CPU, if the filter is not separable.
    most_unrolled: tuple[int, int] = (49, 49)
    weights: Mapping[str, Array | Node] = field(default_factory=dict)

    @property
    def before(self) -> tuple[int, int]:
        """The taps above the element that is made, and those to its left."""
        return self.anchor or (self.size[0] // 2, self.size[1] // 2)

    @property
    def largest(self) -> tuple[int, int]:
        rows, columns = (side if is_known(side) else limits.SEPARABLE_FILTER_SIDE for side in self.size)
        return rows, columns

    def unrolled(self, kind: str) -> bool:
        rows, columns = self.largest
        return max(rows, columns) <= 15 if self.separable else rows * columns <= self.most_unrolled[kind == "cpu"]


class _Shapes(NamedTuple):
    """What the size of a tile follows from."""

    stencil: Stencil
    channels: int
    cell_bytes: int

    @property
    def middle_bytes(self) -> int:
        return (2 if self.stencil.widens else self.cell_bytes) * self.stencil.separable

    def lead(self, multiple: int) -> int:
        """The room on each side of a tile's row, for its halo."""
        columns, anchor = self.stencil.largest[1], self.stencil.anchor
        reach = max(anchor[1], columns - 1 - anchor[1]) if anchor else columns // 2
        return ceil_div(reach * self.channels, multiple) * multiple


def _gpu_tile(shapes: _Shapes) -> dict[str, int] | None:
    """The tile that loads the fewest cells for each element that it makes, if any fits."""
    rows, lead = shapes.stencil.largest[0], shapes.lead(16 // shapes.cell_bytes)
    costs = {}
    for width, height in itertools.product((256, 128, 64, 32, 16), (4, 8, 16, 32, 64, 128)):
        cells = (height + rows - 1) * (width + 2 * lead)
        nbytes = cells * shapes.cell_bytes + height * (width + 2 * lead) * shapes.middle_bytes
        if nbytes <= _TILE_BYTES - 64 and width * height <= _TILE_ELEMENTS:
            # Each row costs a few bytes more, as memory is fetched in sectors.
            costs[width, height] = (cells + (height + rows - 1) * 32 // shapes.cell_bytes) / (width * height)
    if not costs:
        return None
    width, height = min(costs, key=costs.__getitem__)
    # The deeper a block, the more its windows share, and the more registers it takes.
    depth = min(8 if max(shapes.stencil.largest) <= 5 and shapes.cell_bytes == 1 else 4, height)
    share, depth = (4, depth) if shapes.stencil.unrolled("gpu") else (1, 1)
    sizes = {"TILE_WIDTH": width, "TILE_HEIGHT": height, "LEAD": lead, "PITCH": width + 2 * lead}
    return sizes | {"SHARE": share, "DEPTH": depth}


def _cpu_tile(shapes: _Shapes, length: int) -> tuple[dict[str, int], dict[str, int]]:
    """The defines, and the numbers. A row of `length` is cut into equal strips, as wide as the ring allows."""
    stencil, lead = shapes.stencil, shapes.lead(_LANES)
    least_pitch = _LANES * (4 if stencil.largest[0] <= limits.FILTER_SIDE else 1) + 2 * lead
    most_pitch = max(_RING_BYTES // 4 // shapes.cell_bytes, least_pitch)
    ring = max(_RING_BYTES // shapes.cell_bytes, stencil.largest[0] * least_pitch)
    widest = (least(ring // stencil.size[0], most_pitch) - 2 * lead) // _LANES * _LANES
    width = as_one(ceil_div(ceil_div(length, ceil_div(length, widest)), _LANES) * _LANES)
    height = most(2 * stencil.size[0], _ITEM_ELEMENTS // width)
    defines = {"LEAD": lead, "RING_CELLS": ring, "MOST_PITCH": most_pitch}
    return defines, {"TILE_WIDTH": width, "TILE_HEIGHT": height, "PITCH": width + 2 * lead}


def _program(stencil: Stencil, planes: Planes, device: DeviceFacts, needed: Boxes) -> Program:
    box, dtype, channels = needed["Y"], planes.type.dtype, planes.channels
    (top, bottom), (left, right) = box[planes.axes : planes.axes + 2]
    defines, sizes, count = planes.macros(box)
    shapes = _Shapes(stencil, channels, dtype.itemsize)
    group = min(device.group, _GROUP) if device.kind == "gpu" else 1
    if device.kind == "cpu":
        fixed, tile = _cpu_tile(shapes, (right - left) * channels)
        defines |= {**fixed, "VECTORS": device.vectors}
        sizes |= tile
    else:
        tile = _gpu_tile(shapes) or {}
        defines |= {**tile, "GROUP": group, "VALUE": "X_TYPE" if dtype.itemsize == 4 else "int"}
    tiles = ceil_div(bottom - top, tile["TILE_HEIGHT"]), ceil_div((right - left) * channels, tile["TILE_WIDTH"])
    sizes |= {"TOP": top, "BOTTOM": bottom, "LEFT": left * channels, "RIGHT": right * channels}
    sizes |= {"TILES_DOWN": tiles[0], "TILES_ACROSS": tiles[1]}
    for name, size in zip(("ROWS", "COLUMNS", "ANCHOR_Y", "ANCHOR_X"), (*stencil.size, *stencil.before)):
        (defines if is_known(size) else sizes)[name] = size
    defines |= {
        "MOST_ROWS": stencil.largest[0],
        "BORDER": stencil.border.upper(),
        "OUTSIDE": stencil.outside,
        "SEPARABLE": stencil.separable,
        "UNROLLED": stencil.unrolled(device.kind),
        "WIDENS": stencil.widens,
    }
    return Program(
        ["planes", "stencil_cells", "stencil_filters", f"stencil_{device.kind}"],
        [Launch("stencil", count * tiles[0] * tiles[1], group)],
        defines={**defines, **stencil.defines},
        numbers=sizes,
        tables={name: own for name, own in stencil.weights.items() if not isinstance(own, Node)},
        vectors=True,
    )


def filtered(x: Node, stencil: Stencil) -> Node:
    """`x` has a dtype of OpenCL C's, of at most four bytes, which the result keeps."""
    planes = Planes(x)
    if not _gpu_tile(_Shapes(stencil, planes.channels, x.type.dtype.itemsize)):
        planes = Planes(x, interleave=False)

    def needs(needed: Boxes) -> Boxes:
        box = list(needed["Y"])
        for axis, side, before in zip((planes.axes, planes.axes + 1), stencil.size, stencil.before):
            # The longer reach is taken on both sides, since a border reflects one into the other.
            reach = most(before, side - 1 - before)
            box[axis] = box[axis][0] - reach, box[axis][1] + reach
        return {"X": (*box[: planes.axes + 2], *[(0, planes.channels)] * planes.merged)}

    (y,) = handwritten(
        {"X": planes.node} | {name: own for name, own in stencil.weights.items() if isinstance(own, Node)},
        {"Y": planes.type},
        lambda device, needed: _program(stencil, planes, device, needed),
        fused=["X", "Y"],
        merged=["X", "Y"] * planes.merged,
        needs=needs,
    )
    y.origin = x.origin
    return planes.restored(y)


def check_dtype(dtype: np.dtype[Any]) -> None:
    numbers.require_numeric(dtype)
    if dtype.itemsize > 4:
        raise Misfit(f"works on numbers of up to 32 bits, not {dtype}; cast first", DTYPE)


def in_floats(x: Node) -> Node:
    """A resize or a change of colours is not fused into a filter, and is better stored before it is widened."""
    x.stored |= x.reads > 1 or x.resamples
    return cast(x, _FLOAT32)


def comparable(x: Node) -> Node:
    """The same values, in a dtype that OpenCL C can compare."""
    dtype = x.type.dtype
    return cast(x, _FLOAT32 if numbers.is_float(dtype) else np.dtype("uint8") if dtype.kind == "b" else dtype)


def weighted(x: Node, down: Array | Node, across: Array | Node, border: str) -> Node:
    """The picture in float32, summed by float32 weights down each column and then across each row."""
    rows, columns = (own.type.shape[0] if isinstance(own, Node) else len(own) for own in (down, across))
    both = Stencil({"WEIGHTED": 1}, (rows, columns), border, separable=True)
    x = in_floats(x)
    if max(both.largest) <= ONE_PASS_SIDE:
        return filtered(x, replace(both, weights={"WEIGHTS_DOWN": down, "WEIGHTS_ACROSS": across}))
    for size, weights in (((rows, 1), down), ((1, columns), across)):
        x = filtered(x, Stencil({"WEIGHTED": 1}, size, border, weights={"WEIGHTS": weights}))
    return x
