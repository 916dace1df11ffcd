"""Takes a mask through the moves that its picture made."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from clflow.errors import MismatchError
from clflow.fields import Fill, Name
from clflow.ir.node import Node
from clflow.ir.origin import Following, Origin
from clflow.ir.tensor import Misfit
from clflow.stages.base import Stage, retyped
from clflow.stages.layout import to_layout
from clflow.stages.resampling import Convention
from clflow.stages.resize import size_of_like


def _require_size(mask: Node, size: tuple[int, int]) -> None:
    if (own := (mask.type.size("H"), mask.type.size("W"))) != size:
        raise MismatchError(f"the mask is {own[0]}x{own[1]}, but its picture is {size[0]}x{size[1]}")


def replayed(mask: Node, origin: Origin, how: Following, since: Origin | None = None) -> Node:
    """The mask after the moves that led to `origin`, from the source or else from `since`."""
    links = origin.links(since)
    start = (links and links[-1].parent) or origin
    moves = [link.move for link in reversed(links) if link.move]
    if (start.lost and since is None) or len(moves) < len(links):
        raise Misfit(f"a mask cannot follow this picture: {origin.lost or 'it mixes tensors that moved apart'}")
    for move in moves:
        _require_size(mask, move.size)
        mask = move.replay(mask, how)
    return mask


class Follow(Stage):
    """Take a mask through the crops, resizes, flips, pads and warps that made `like`, by nearest samples.

    The mask has the size of the picture that `like` was made from, and any dtype. It keeps its layout, but gains an
    axis N where the picture became a batch of crops. Random stages move it by the picture's own draws.
    """

    op: Literal["follow"] = "follow"
    like: Name = Field(description="The name of the stage whose moves are repeated. Its values are not read.")
    fill: Fill = Field(0, description="The mask's own constant padding, such as 255 for pixels to ignore.")
    convention: Convention | None = Field(
        None,
        description="Whose nearest samples to take; by default, those of each stage's own library. torchvision takes "
        "`pillow`'s for a PIL image, and `torch`'s for a `tv_tensors.Mask`.",
    )

    def operands(self) -> tuple[str | None, ...]:
        return self.input, self.like

    def measured(self) -> tuple[int, ...]:
        return (1,)

    def build(self, *tensors: Node) -> Node:
        x, like = tensors
        size = size_of_like(self.like, like)
        mask = replayed(retyped(x, x.type.resized({})), like.origin, Following(self.fill, self.convention))
        _require_size(mask, size)
        # Crops come as NHWC, whatever they are cut from.
        layout = x.type.layout or ""
        gained = "N" if mask.type.find("N") is not None and "N" not in layout else ""
        return mask if mask.type.layout == layout else to_layout(mask, gained + layout)
