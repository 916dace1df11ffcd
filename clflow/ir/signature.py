"""Everything about an input, short of its values, that a plan depends on."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from clflow.ir.frame_formats import FrameFacts
from clflow.ir.tensor import Shape


class Signature(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    # In elements, counted from the lowest address in use; None means C order.
    strides: Shape | None = None
    # "host" is one stretch of memory; "parts" are host arrays that must first be laid end to end.
    # A "cuda" array is copied into its slot on the device, in place of an upload.
    # So is the "state" that a source's last frame left there. A state input that has no value yet is "initial".
    place: Literal["host", "parts", "cuda", "buffer", "image", "state", "initial"] = "host"
    frame: FrameFacts | None = None
    # Whether a device array starts past the start of its buffer, and if it is on a 16-byte boundary.
    shifted: bool = False
    aligned: bool = True
    # For a decoded picture's HWC pixels, the EXIF orientation that the device is to apply. A frame has its own.
    orientation: int = 1
    # For a JPEG file's bytes, what its header says. The device decodes it.
    jpeg: Shape | None = None


def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """How far the first element lies above the lowest one, and the elements from the lowest to the highest."""
    if 0 in shape:
        return 0, 0
    above = sum((size - 1) * -stride for size, stride in zip(shape, strides) if stride < 0)
    return above, sum((size - 1) * abs(stride) for size, stride in zip(shape, strides)) + 1
