"""What is known of a tensor before it has any values: dtype, shape, axis letters and storage."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from clflow import limits
from clflow.errors import MismatchError
from clflow.ir.sizes import most

Shape = tuple[int, ...]
Array = np.ndarray[Any, np.dtype[Any]]

IMAGE_DTYPES = ("float32", "float16", "uint8")
# The channels of each pixel format, in memory order; Y is grey.
COLORS = {"rgb": "RGB", "bgr": "BGR", "rgba": "RGBA", "bgra": "BGRA", "gray": "Y"}


class Misfit(MismatchError):
    """A mismatch that follows from rank and layout, whatever the sizes, and so can be found with no data.

    `rests_on` names what else it follows from: axis letters for their sizes, SIZES for all of those, and DTYPE.
    """

    def __init__(self, message: str, rests_on: str = "") -> None:
        super().__init__(message)
        self.rests_on = rests_on


DTYPE, SIZES = "#", "*"


class ImagePacking(NamedTuple):
    """How a tensor lies in an RGBA image: `lane` is cut in fours, and the axes run slowest first."""

    layout: str
    lane: str
    across: str
    down: str


PACKINGS = {
    "activation": ImagePacking("NCHW", lane="C", across="CW", down="NH"),
    "conv_filter": ImagePacking("OIHW", lane="O", across="I", down="OHW"),
    "depthwise_filter": ImagePacking("MIHW", lane="I", across="HWM", down="I"),
    "argument": ImagePacking("L", lane="L", across="L", down=""),
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def distinct(*arrays: Array) -> Array:
    """Their values, in order. `np.unique` would import `numpy.ma`, and stall an event loop for 10 ms."""
    values = np.sort(np.concatenate(arrays, axis=None))
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def dense_strides(shape: Sequence[int]) -> Shape:
    """C-order strides, in elements."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def split_layout(layout: str) -> tuple[str, int]:
    """The letters of a layout and its channel block, which is 0 unless it is one such as NC4HW4."""
    blocked = re.fullmatch(r"NC(4|8|16)HW\1", layout)
    return ("NCHW", int(blocked[1])) if blocked else (layout, 0)


@dataclass(frozen=True)
class TensorType:
    """`shape` and `layout` are logical; `block` and `packing` only say how the elements are stored."""

    dtype: np.dtype[Any]
    shape: Shape
    layout: str | None = None
    block: int = 0
    packing: str | None = None
    color: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def describe(self) -> str:
        layout = f"NC{self.block}HW{self.block}" if self.block else self.layout
        words = [str(self), layout, self.color, self.packing and f"{self.packing} image"]
        return " ".join(word for word in words if word)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def stored_shape(self) -> Shape:
        """The shape of the array that a caller gives or gets."""
        if self.packing:
            packing, sizes = PACKINGS[self.packing], self.image_sizes()
            return math.prod(sizes[a] for a in packing.down), math.prod(sizes[a] for a in packing.across), 4
        if self.block:
            n, c, h, w = self.shape
            return n, ceil_div(c, self.block), h, w, self.block
        return self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    def image_letters(self) -> str:
        return "L" if self.packing == "argument" else self.layout or ""

    def image_sizes(self) -> dict[str, int]:
        """The extent of each of the packing's axes, with the lane axis counted in pixels."""
        packing = PACKINGS[self.packing or ""]
        sizes = dict.fromkeys(packing.layout, 1) | dict(zip(self.image_letters(), self.shape))
        sizes[packing.lane] = ceil_div(sizes[packing.lane], 4)
        return sizes

    def find(self, letter: str) -> int | None:
        return self.layout.index(letter) if self.layout and letter in self.layout else None

    def axis(self, axis: str | int) -> int:
        """The position of an axis given by its letter or its index."""
        if isinstance(axis, int):
            if not -self.rank <= axis < self.rank:
                raise Misfit(f"axis {axis} is out of range for {self}")
            return axis % self.rank
        position = self.find(axis)
        if position is None:
            has = f"has layout {self.layout}" if self.layout else "has no layout; declare one on the input"
            raise Misfit(f"needs axis {axis}, but {self} {has}")
        return position

    def size(self, letter: str) -> int:
        return self.shape[self.axis(letter)]

    def resized(self, sizes: dict[int, int]) -> TensorType:
        """A buffer of the same kind, with new extents on some axes."""
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))
        channels = self.find("C")
        color = self.color if channels is None or shape[channels] == self.shape[channels] else None
        return replace(self, shape=shape, packing=None, color=color)

    def packed(self, packing: str) -> TensorType:
        """The same tensor, stored as an image."""
        if self.dtype.name not in IMAGE_DTYPES:
            raise Misfit(f"an image holds float32, float16 or uint8, not {self.dtype}; cast first", DTYPE)
        letters = set(PACKINGS[packing].layout)
        required = letters - set("NC") if packing == "activation" else letters
        if packing == "argument":
            if self.rank != 1:
                raise Misfit(f"the argument packing takes one axis, but {self} has {self.rank}")
        elif not required <= set(self.layout or "") <= letters:
            has = f"layout {self.layout}" if self.layout else "no layout; declare one on the input"
            raise Misfit(f"the {packing} packing takes axes {PACKINGS[packing].layout}, but {self} has {has}")
        return replace(self, block=0, packing=packing)

    def check_limits(self) -> None:
        if self.rank > limits.RANK:
            raise Misfit(f"{self} has {self.rank} axes; the limit is {limits.RANK}")
        # Empty axes count as 1, since numpy cannot even describe an empty array that is too large otherwise.
        nbytes = math.prod(most(size, 1) for size in self.stored_shape) * self.dtype.itemsize
        if nbytes > limits.TENSOR_BYTES:
            raise MismatchError(f"{self} takes {nbytes:,} bytes; the limit is {limits.TENSOR_BYTES:,}")
