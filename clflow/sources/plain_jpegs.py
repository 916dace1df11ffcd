"""The short way for the commonest picture: an ordinary JPEG, for an input that takes RGB bytes as they are decoded.

Each decode empties the core's caches, so the general way's Python takes a tenth as long as a small photo itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clflow import limits
from clflow.inputs import Input
from clflow.ir.tensor import Array, Shape
from clflow.sources import jpeg_files
from clflow.sources.file_bytes import FileBytes


@dataclass(frozen=True, slots=True)
class PlainJpeg(FileBytes):
    """A file whose header has been read. The general way takes it as it does any other."""

    shape: Shape = ()
    orientation: int = 1

    def decoded(self, memory: Callable[[Shape], Array]) -> Array | None:
        """The pixels as they are stored, or None if the file must go the general way after all."""
        return jpeg_files.decode(self.data, memory(self.shape))


def as_plain(value: Any, spec: Input) -> PlainJpeg | None:
    if spec.format != "rgb" or spec.dtype not in (None, "uint8") or spec.layout not in (None, "HWC") or spec.image:
        return None
    data, name = (value.data, value.name) if type(value) is FileBytes else (value, None)
    header = jpeg_files.parse_header(data) if type(data) is bytes and len(spec.shape or "HWC") == 3 else None
    if header is None or not header.is_ordinary:
        return None
    height, width, orientation = header.height, header.width, 1
    if max(height, width) > limits.IMAGE_SIDE or height * width > limits.picture_pixels():
        return None
    if header.metadata:
        from clflow.sources.picture_files import jpeg_orientation

        orientation = jpeg_orientation(header.metadata)
    return PlainJpeg(data, name, (height, width, 3), orientation)
