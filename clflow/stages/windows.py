"""The `windows` stage."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from clflow.fields import Fill, Pair, Word
from clflow.ir import index as ix
from clflow.ir.index import Indices
from clflow.ir.node import Node
from clflow.ir.origin import Following, Grid, Stops
from clflow.ir.sizes import least, most
from clflow.ir.tensor import ceil_div
from clflow.stages.base import Stage, moved
from clflow.stages.layout import to_layout
from clflow.stages.region import window


class Windows(Stage):
    """Cut the picture into windows, which may overlap, row by row. The result is NHWC, and each has its geometry.

    The windows of a batch follow each other, picture by picture. A side that is shorter than a window is padded at its
    end, or with `drop` gives no windows.
    """

    op: Literal["windows"] = "windows"
    size: Pair = Field(description="A window's [height, width], or one number for both.")
    step: Pair | None = Field(None, description="From one window to the next, down and across; by default, `size`.")
    edge: Annotated[Literal["shift", "pad", "drop"], Word] = Field(
        "shift", description="A last window that crosses the edge moves inwards, is padded, or is left out."
    )
    fill: Fill = Field(0, description="The padding: a number, or one per channel.")

    def _stops(self, side: int, size: int, step: int) -> Stops:
        if self.edge == "drop":
            count = most((side - size) // step + 1, 0)
        elif self.edge == "shift":
            return Stops(ceil_div(most(side - size, 0), step) + least(side, 1), step, most(side - size, 0))
        else:
            # Where windows leave gaps, the next might start past the edge.
            count = least(ceil_div(most(side - size, 0), step) + 1, ceil_div(side, step))
        return Stops(count, step, most(count - 1, 0) * step)

    def _replay(self, mask: Node, how: Following) -> Node:
        return self.model_copy(update={"fill": how.fill}).build(mask)

    def build(self, *tensors: Node) -> Node:
        x = to_layout(tensors[0], "NHWC")
        items, *sides, _ = x.type.shape
        down, across = stops = list(map(self._stops, sides, self.size, self.step or self.size))
        origin = x.origin.per_window(Grid(items, down, across)).repeated_by(x.type, self._replay)
        if self.edge != "drop":
            x = window(x, {1: (0, down.last + self.size[0]), 2: (0, across.last + self.size[1])}, self.fill)

        def source_index(index: Indices) -> Indices:
            item, row, column = ix.unravel(index[0], (items, down.count, across.count))
            top, left = (ix.clamp(at * own.step, own.last + 1) for at, own in zip((row, column), stops))
            return item, top + index[1], left + index[2], index[3]

        type = x.type.resized({0: items * down.count * across.count, 1: self.size[0], 2: self.size[1]})
        return moved(x, type, source_index, origin)
