"""Everything about an input, short of its values, that a plan depends on."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from clflow.tensor import Shape, ceil_div

YUV_FORMATS = ("nv12", "nv21", "i420", "yv12", "p010", "yuyv", "uyvy")


def plane_shapes(format: str, height: int, width: int) -> list[Shape]:
    """A YUV frame's planes in memory order. Odd sides round the chroma up."""
    rows, pairs = ceil_div(height, 2), ceil_div(width, 2)
    if format in ("yuyv", "uyvy"):
        return [(height, pairs, 4)]
    if format in ("i420", "yv12"):
        return [(height, width), (rows, pairs), (rows, pairs)]
    return [(height, width), (rows, pairs, 2)]


class FrameFacts(NamedTuple):
    format: str
    height: int
    width: int
    # Per plane, in elements.
    offsets: Shape
    pitches: Shape
    matrix: str | None = None
    range: str | None = None


class Signature(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    # In elements, counted from the lowest address in use; None means C order.
    strides: Shape | None = None
    # "host" is one stretch of memory; "parts" are host arrays that must first be laid end to end.
    place: Literal["host", "parts", "buffer", "image"] = "host"
    frame: FrameFacts | None = None
    # Whether a device array starts past the start of its buffer, and if it is on a 16-byte boundary.
    shifted: bool = False
    aligned: bool = True


def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How far the first element lies above the lowest one, and the elements from the lowest to the highest."""
    if 0 in shape:
        return 0, 0
    ends = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return -sum(end for end in ends if end < 0), sum(map(abs, ends)) + 1
