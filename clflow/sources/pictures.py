"""Pictures as users have them, as arrays: paths, encoded bytes, binary files and PIL images.

Pillow is imported only once there is a picture to read.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from pydantic import ValidationError

from clflow.errors import InputError
from clflow.frame import ORIENTATIONS
from clflow.inputs import PICTURE_CHANNELS, Input, arrangement
from clflow.ir.frame_formats import YUV_FORMATS
from clflow.ir.tensor import Array, Shape, split_layout
from clflow.sources.file_bytes import FileBytes, being_read, is_in_memory, is_open_file, named, read_bytes

if TYPE_CHECKING:
    from PIL import Image

# Gives a uint8 array of a shape.
NewPixels = Callable[[Shape], Array]


class Stored(NamedTuple):
    """Pixels as they lie in the file, and the EXIF orientation that makes them upright."""

    pixels: Array
    orientation: int


class PictureSize(NamedTuple):
    """A picture's stored size, and the most bytes that each of its pixels takes in what `stored` gives."""

    height: int
    width: int
    pixel_bytes: int

    @property
    def nbytes(self) -> int:
        return self.height * self.width * self.pixel_bytes


def is_pil_image(value: object) -> bool:
    # Another thread may be halfway through importing the module.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_picture(value: object) -> bool:
    """Whether `image` takes it. It also holds for a str, which `image` refuses with a hint."""
    return isinstance(value, os.PathLike | str) or is_in_memory(value) or is_open_file(value) or is_pil_image(value)


def turned(pixels: Array, orientation: int) -> Array:
    """A view of (H, W, C) pixels with that EXIF orientation, upright."""
    mirrored, degrees = ORIENTATIONS[orientation]
    pixels = pixels[:, ::-1] if mirrored else pixels
    return np.rot90(pixels, -degrees // 90) if degrees else pixels


def _decoded(source: Any, spec: Input, format: str | None, memory: NewPixels | None = None) -> Stored:
    """(H, W, C) pixels in a format, or the picture's own, with the input's dtype and background.

    They are a view where that saves a copy: of Pillow's four bytes a pixel, or with the channels reversed. A kernel
    follows the strides.
    """
    from clflow.sources import picture_files, pixels

    token, name = pixels.new_pixels.set(memory), None
    try:
        if is_pil_image(source):
            with being_read.holding(id(source)):
                picture = pixels.of_callers_image(source, None if format == "labels" else spec.dtype)
            # transformers overlooks an alpha that is only in the palette.
            is_opaque = spec.opaque_files and source.mode == "P" and "transparency" not in source.info
            orientation, is_turned, background = 1, False, None if is_opaque else spec.background
        else:
            file = read_bytes(source)
            name, background = file.name, None if spec.opaque_files else spec.background
            picture, orientation, is_turned = picture_files.decode(file.data, format, deep=spec.dtype != "uint8")
            if spec.opaque_files == "unless_keyed" and (keyed := pixels.with_clear_colour(picture)):
                picture, background = keyed, spec.background
        if format == "gray" and spec.format is None:
            picture = pixels.plain_numbers(picture, spec.dtype)
        found = pixels.converted(picture, format, spec.dtype, background)
    except InputError as error:
        raise named(error, name) from error.__cause__
    finally:
        pixels.new_pixels.reset(token)
    return Stored(turned(found, {6: 8, 8: 6}.get(orientation, orientation)) if is_turned else found, orientation)


def _arrangement(spec: Input) -> tuple[str | None, str]:
    if spec.format in YUV_FORMATS:
        raise InputError(f"the input takes {spec.format} frames; for pictures, declare a format such as rgb")
    if spec.format == "hsv":
        raise InputError("the input takes arrays of hsv; for pictures, declare rgb and start with convert_color")
    return arrangement(spec)


def _laid_out(array: Array, layout: str) -> Array:
    if layout == "HWC":
        return array
    letters, block = split_layout(layout)
    if block:
        return np.pad(array, [(0, 0), (0, 0), (0, block - array.shape[2])])[None, None]
    order = ["NHWC".index(letter) for letter in letters]
    spare = [axis for axis in range(4) if axis not in order]
    return array[None].transpose(spare + order).squeeze(tuple(range(len(spare))))


def stored(source: Any, spec: Input, memory: NewPixels | None = None) -> Stored:
    """The picture in the format, the dtype and the layout that an input takes, but not yet upright.

    `memory` gives memory that is used again. Fresh pages cost a quarter as much as decoding a JPEG does.
    """
    format, layout = _arrangement(spec)
    pixels, orientation = _decoded(source, spec, format, memory)
    return Stored(_laid_out(pixels, layout), orientation)


def for_input(source: Any, spec: Input, memory: NewPixels | None = None) -> Array:
    """As `stored`, as an upright view."""
    format, layout = _arrangement(spec)
    return _laid_out(turned(*_decoded(source, spec, format, memory)), layout)


def measure(source: Any, spec: Input) -> PictureSize:
    """What a PIL image, or what `read_bytes` gave, will take once it is decoded, from its header alone."""
    from clflow.sources import picture_files

    format, layout = _arrangement(spec)
    if is_pil_image(source):
        height, width, sample_bytes = source.height, source.width, picture_files.sample_bytes(source)
    else:
        file = read_bytes(source)
        try:
            height, width, sample_bytes = picture_files.measure(file.data)
        except InputError as error:
            raise named(error, file.name) from error.__cause__
    # Pillow gives RGB a fourth, unused channel.
    channels = split_layout(layout)[1] or (1 if format in ("gray", "labels") else 4)
    return PictureSize(height, width, channels * (np.dtype(spec.dtype).itemsize if spec.dtype else sample_bytes))


def image(
    source: os.PathLike[str] | bytes | FileBytes | IO[bytes] | Image.Image,
    format: str = "rgb",
    background: Sequence[int] | None = None,
    upright: bool = True,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """A picture as an input of that format takes it: a new (H, W, C) array, or (H, W) for "gray" and "labels".

    `source` is a path, encoded bytes, a binary file or a PIL image. With `upright`, all but the last are turned as
    their EXIF says. Transparency is laid over `background`, or else kept or dropped as the format has it. The
    depth is the picture's own unless `dtype` names one: "uint8" brings 16 bits down to 8.
    """
    try:
        spec = Input.model_validate({"format": format, "background": background, "dtype": dtype})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        raise InputError(f"{problem['loc'][0]}: {cause}" if problem["loc"] else cause) from None
    if spec.format not in PICTURE_CHANNELS:
        raise InputError(f"format: expected one of {', '.join(PICTURE_CHANNELS)}, not {format!r}")
    view, orientation = _decoded(source, spec, spec.format)
    view = turned(view, orientation) if upright else view
    # Channel by channel, numpy copies such views several times faster.
    dense = np.stack(list(np.moveaxis(view, 2, 0)), axis=2, out=np.empty(view.shape, view.dtype))
    return dense[..., 0] if view.shape[-1] == 1 else dense
