"""Pictures as users have them, as arrays: paths, encoded bytes, binary files and PIL images.

Pillow is imported only once there is a picture to read.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike
from pydantic import ValidationError

from clflow.errors import InputError
from clflow.frame import ORIENTATIONS
from clflow.inputs import Input, arrangement
from clflow.ir.frame_formats import YUV_FORMATS
from clflow.ir.tensor import COLORS, Array, Shape, split_layout
from clflow.util.workers import KeyedLocks

if TYPE_CHECKING:
    from PIL import Image

# Gives a uint8 array of a shape.
NewPixels = Callable[[Shape], Array]
# A larger file may be no picture at all, which its first bytes would show.
_MOST_READ_AHEAD = 64 << 20
# By id. Reading moves a file's position and loads a lazy image, and one of those may be in a list twice.
_being_read = KeyedLocks()


class _FileRead(io.BytesIO):
    """What a file held, under its name."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self.path = path
        with open(path, "rb") as file:
            super().__init__(file.read())


def _is_pil_image(value: object) -> bool:
    # Another thread may be halfway through importing the module.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _is_encoded(value: object) -> TypeGuard[bytes | bytearray | memoryview]:
    return isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and value.ndim == 1)


def is_picture(value: object) -> bool:
    """Whether `image` takes it. It also holds for a str, which `image` refuses with a hint."""
    is_file = hasattr(value, "read") and not hasattr(value, "__array__")
    return is_file or isinstance(value, os.PathLike | str) or _is_encoded(value) or _is_pil_image(value)


def encoded_copy(source: object, may_block: bool) -> object | None:
    """A picture's bytes, safe from what the caller does to it next, or None if it had better be decoded at once."""
    if _is_encoded(source) and (type(source) is bytes or may_block):
        return bytes(source)
    # Decoding names the cause of any error.
    with contextlib.suppress(OSError, ValueError):
        if may_block and isinstance(source, os.PathLike) and 0 < os.path.getsize(source) <= _MOST_READ_AHEAD:
            return _FileRead(source)
        if may_block and isinstance(source, io.BufferedIOBase):
            with _being_read.holding(id(source)):
                if source.seek(0, os.SEEK_END) <= _MOST_READ_AHEAD:
                    source.seek(0)
                    return source.read()
    return None


@contextlib.contextmanager
def _as_file(source: Any) -> Iterator[IO[bytes]]:
    if isinstance(source, os.PathLike | _FileRead):
        path = source.path if isinstance(source, _FileRead) else source
        try:
            with source if isinstance(source, _FileRead) else open(path, "rb") as file:
                yield file
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{os.fsdecode(path)}: {cause}") from error.__cause__
    elif _is_encoded(source):
        yield io.BytesIO(source)
    elif isinstance(source, str):
        raise InputError("a str is never opened as a file, as it may be a stranger's text; pass pathlib.Path(name)")
    elif not hasattr(source, "read"):
        raise InputError(f"expected a path, bytes, a binary file or a PIL image, not {type(source).__name__}")
    elif isinstance(source, io.TextIOBase):
        raise InputError("the file is open as text; open it with mode 'rb'")
    elif inspect.iscoroutinefunction(source.read):
        raise InputError("the file is asynchronous; pass `await file.read()`")
    else:
        with _being_read.holding(id(source)):
            yield source


def turned(pixels: Array, orientation: int) -> Array:
    """A view of (H, W, C) pixels with that EXIF orientation, upright."""
    mirrored, degrees = ORIENTATIONS[orientation]
    pixels = pixels[:, ::-1] if mirrored else pixels
    return np.rot90(pixels, -degrees // 90) if degrees else pixels


def read(
    source: Any, format: str | None, dtype: str | None, background: tuple[int, int, int] | None, upright: bool = True
) -> Array:
    """(H, W, C) pixels. A format or a dtype of None is the picture's own.

    They are a view where that saves a copy: of Pillow's four bytes a pixel, turned, or with the channels reversed.
    A kernel follows the strides, and so does all three as it reads.
    """
    from clflow.sources import picture_files, pixels

    if _is_pil_image(source):
        with _being_read.holding(id(source)):
            return pixels.converted(pixels.of_callers_image(source, dtype), format, dtype, background)
    with _as_file(source) as file:
        picture, tagged, done = picture_files.decode(file, rgb=format in (None, "rgb", "bgr"), deep=dtype != "uint8")
        found = pixels.converted(picture, format, dtype, background)
    if upright:
        return found if done else turned(found, tagged)
    return turned(found, {6: 8, 8: 6}.get(tagged, tagged)) if done else found


def for_input_in(memory: NewPixels, source: Any, spec: Input) -> Array:
    """As `for_input`, in memory that is used again. Fresh pages cost a quarter as much as decoding a JPEG does."""
    from clflow.sources.pixels import new_pixels

    token = new_pixels.set(memory)
    try:
        return for_input(source, spec)
    finally:
        new_pixels.reset(token)


def for_input(source: Any, spec: Input) -> Array:
    """The picture in the format, the dtype and the layout that an input takes."""
    if spec.format in YUV_FORMATS:
        raise InputError(f"the input takes {spec.format} frames; for pictures, declare a format such as rgb")
    format, layout = arrangement(spec)
    array = read(source, format, spec.dtype, spec.background)
    if layout == "HWC":
        return array
    letters, block = split_layout(layout)
    if block:
        return np.pad(array, [(0, 0), (0, 0), (0, block - array.shape[2])])[None, None]
    order = ["NHWC".index(letter) for letter in letters]
    spare = [axis for axis in range(4) if axis not in order]
    return array[None].transpose(spare + order).squeeze(tuple(range(len(spare))))


def image(
    source: os.PathLike[str] | bytes | IO[bytes] | Image.Image,
    format: str = "rgb",
    background: Sequence[int] | None = None,
    upright: bool = True,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """A picture as an input of that format would take it: a new (H, W, C) array, or (H, W) for "gray".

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
    if spec.format not in COLORS:
        raise InputError(f"format: expected one of {', '.join(COLORS)}, not {format!r}")
    view = read(source, spec.format, spec.dtype, spec.background, upright)
    # Channel by channel, numpy copies such views several times faster.
    dense = np.stack(list(np.moveaxis(view, 2, 0)), axis=2, out=np.empty(view.shape, view.dtype))
    return dense[..., 0] if spec.format == "gray" else dense
