"""Presents a picture of any layout to a hand-written kernel as planes of rows. kernels/planes.cl is its other half."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from clflow import limits
from clflow.errors import MismatchError
from clflow.ir.node import Node
from clflow.ir.sizes import as_one, is_known
from clflow.ir.tensor import TensorType
from clflow.stages.base import retyped
from clflow.stages.layout import permute

_MOST_CHANNELS = 4


class Planes:
    """`node` has the picture's axes in the order: others, H, W, and then `channels` if those stay interleaved."""

    def __init__(self, x: Node, interleave: bool = True) -> None:
        type, rank = x.type, x.type.rank
        h, w = type.axis("H"), type.axis("W")
        self.height, self.width = type.shape[h], type.shape[w]
        if self.height > limits.IMAGE_SIDE or self.width > limits.IMAGE_SIDE:
            raise MismatchError(f"{type} has a side longer than the limit of {limits.IMAGE_SIDE:,}")
        last = type.shape[-1]
        self.merged = interleave and (h, w) == (rank - 3, rank - 2) and is_known(last) and 0 < last <= _MOST_CHANNELS
        self.channels = last if self.merged else 1
        self._order = [*range(rank)] if self.merged else [*(a for a in range(rank) if a not in (h, w)), h, w]
        self._block = type.block
        plain = self._order == [*range(rank)] and not (type.block or type.packing)
        self.node = x if plain else permute(x, self._order)
        # How many axes come before H.
        self.axes = rank - 2 - self.merged

    @property
    def type(self) -> TensorType:
        return self.node.type

    def restored(self, y: Node) -> Node:
        """A tensor with `node`'s axes, back in the picture's own layout."""
        if self._order != sorted(self._order):
            y = permute(y, [self._order.index(axis) for axis in range(y.type.rank)])
        return retyped(y, replace(y.type, block=self._block)) if self._block else y

    def macros(self, box: Sequence[tuple[int, int]]) -> tuple[dict[str, int | str], dict[str, int], int]:
        """The defines and the numbers of planes.cl, for the planes that lie in `box`; and how many those are."""
        sizes = [stop - start for start, stop in box[: self.axes]]
        numbers = {"HEIGHT": self.height, "WIDTH": self.width}
        indices = []
        for axis, size in enumerate(sizes):
            numbers[f"FIRST_{axis}"] = box[axis][0]
            index = "(number)"
            if axis < self.axes - 1:
                numbers[f"STEP_{axis}"] = math.prod(sizes[axis + 1 :])
                index += f" / STEP_{axis}"
            if axis:
                numbers[f"COUNT_{axis}"] = size
                index += f" % COUNT_{axis}"
            indices.append(f"FIRST_{axis} + {index}")
        defines: dict[str, int | str] = {"CHANNELS": self.channels, "PLANE_AXES": self.axes}
        defines["PLANE(number)"] = f"((Plane){{{{{', '.join([*indices, '0'])}}}}})"
        outer = "".join(f"(plane).at[{axis}], " for axis in range(self.axes))
        for suffix in ("", "_16", "_AT"):
            value = "" if suffix == "_AT" else ", value"
            defines[f"READ{suffix}(plane, y, i)"] = f"X{suffix}({outer}y, i)"
            defines[f"WRITE{suffix}(plane, y, i{value})"] = f"Y{suffix}({outer}y, i{value})"
        return defines, numbers, as_one(math.prod(sizes))
