"""The stage that pads to a size, which may be that of a list's largest item."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from clflow import limits
from clflow.errors import MismatchError
from clflow.fields import Axes, Count, Fill, Positive, Word
from clflow.ir.node import Node
from clflow.ir.sizes import most, same
from clflow.ir.tensor import Shape, TensorType, ceil_div
from clflow.stages.base import Stage, distinct_axes, retyped
from clflow.stages.region import Align, PadMode, extended


class PadTo(Stage):
    """Extend some axes to a size, and then to a multiple.

    In a list that is joined, `largest` is the most that any item has along each axis. For one item, and with
    `join=False`, it is the item's own size.
    """

    op: Literal["pad_to"] = "pad_to"
    axes: Axes = Field(("H", "W"), description="The axes to extend.")
    size: Annotated[tuple[Positive, ...], Field(max_length=limits.RANK, fail_fast=True)] | None = Field(
        None, description="One size for each axis."
    )
    match: Annotated[Literal["largest", "square"], Word] | None = Field(
        None, description="In place of `size`: the `largest` in a list, or for a `square` the longest of the axes."
    )
    multiple: Positive = Field(1, description="Round each size up to a multiple of this.")
    margin: Count = Field(0, description="Add at least this many elements to each axis.")
    longer: Annotated[Literal["refuse", "keep"], Word] = Field(
        "refuse", description="What becomes of an axis that is longer than its `size`."
    )
    align: Align = Field("top_left", description="Where the input goes. An odd element goes at the end.")
    mode: PadMode = Field("constant", description="What the new elements hold, as in `numpy.pad`.")
    fill: Fill = Field(0, description="The constant: a number, or one per channel.")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.size is not None and self.match:
            raise ValueError("give either size or match")
        if self.size is not None and len(self.size) != len(self.axes):
            raise ValueError(f"size has {len(self.size)} entries, but axes has {len(self.axes)}")
        return self

    def extents(self, type: TensorType) -> Shape:
        """The sizes of the stage's axes in a tensor."""
        return tuple(type.shape[axis] for axis in distinct_axes(type, self.axes))

    def in_list(self, largest: Shape) -> PadTo:
        """The stage as it is for an item of a list with these largest sizes, which may be symbols."""
        fields: dict[str, Any] = dict(self) | {"size": largest, "match": None, "longer": "keep"}
        return self.model_construct(**fields)

    def _square(self, x: Node) -> Shape:
        """Sizes that look equal, which for pixels that are not square are not the same numbers."""
        units = [x.origin.pixel[axis == x.type.find("W")] for axis in distinct_axes(x.type, self.axes)]
        side = most(*(size * unit for size, unit in zip(self.extents(x.type), units)))
        return tuple((side + unit // 2) // unit for unit in units)

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        own = self.extents(x.type)
        wanted = self._square(x) if self.match == "square" else self.size or own
        if self.size and self.longer == "refuse" and any(size > room for size, room in zip(own, wanted)):
            raise MismatchError(f"{x.type} is larger than the size {list(wanted)} that it is to be padded to")
        spans = {}
        for axis, size, room in zip(distinct_axes(x.type, self.axes), own, wanted):
            padded = ceil_div(most(size + self.margin, room), self.multiple) * self.multiple
            if not same(padded, size):
                spans[axis] = (-((padded - size) // 2) if self.align == "center" else 0, padded)
        if not spans:
            return retyped(x, x.type.resized({}))
        return extended(x, spans, self.mode, self.fill)
