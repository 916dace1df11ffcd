"""Brings a decoded picture to a colour format and a dtype. At 8 bits Pillow does it; deeper pictures follow suit."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from clflow.errors import InputError
from clflow.inputs import FORMAT_BY_CHANNELS
from clflow.ir.tensor import COLORS, Array, Shape

# Modes that Pillow converts only by way of another.
_BY_WAY_OF = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}
# Pillow's grey weights for red, green and blue, out of 2**16.
_GRAY = (19595, 38470, 7471)
_SCALE_THEM = "scale them to whole numbers that do, or declare the dtype float32"
# Where this thread's pictures go, if not in fresh memory.
new_pixels: ContextVar[Callable[[Shape], Array] | None] = ContextVar("new_pixels", default=None)


class Samples(NamedTuple):
    """(H, W, C) grey, RGB or RGBA. White has `bits` ones; with 0 bits, the values are numbers on no known scale."""

    values: Array
    bits: int


def new_array(shape: Shape) -> Array:
    memory = new_pixels.get()
    return memory(shape) if memory else np.empty(shape, np.uint8)


def shared_image(image: Image.Image) -> tuple[Any, Array]:
    """Pixel memory like an image's, for Pillow to write into, and the array that it is. RGB has a fourth byte."""
    mode = "RGBX" if image.mode == "RGB" else image.mode
    array = new_array((image.height, image.width, len(mode)))
    return Image.frombuffer(mode, image.size, array, "raw", mode, 0, 1).im, array[..., : len(image.mode)]


def _array(image: Image.Image) -> Array:
    """One copy that other threads can run beside. `numpy.asarray` makes two, under the GIL."""
    if 0 in image.size:
        return np.empty((image.height, image.width, len(image.mode)), np.uint8)
    memory, array = shared_image(image)
    memory.paste(image.im, (0, 0, *image.size))
    return array


def keyed(values: Array, transparent: int | tuple[int, ...] | None, bits: int = 16) -> Samples:
    """Grey or RGB, as RGBA if one of its colours stands for transparency."""
    if transparent is None:
        return Samples(values, bits)
    alpha = (values != transparent).any(axis=2) * values.dtype.type((1 << bits) - 1)
    return Samples(np.dstack([_with_channels(values, "rgb", 0), alpha]), bits)


def with_clear_colour(picture: Image.Image | Samples) -> Image.Image | None:
    """As RGB, if one of its colours stands for transparency, which `convert` carries over."""
    if isinstance(picture, Samples) or not isinstance(picture.info.get("transparency"), int | tuple):
        return None
    return picture.convert("RGB")


def of_image(image: Image.Image, bits: int = 16) -> Image.Image | Samples:
    """A loaded image as it is, or its samples if they have more than 8 bits, which `convert` would clip."""
    # Pillow opens a 16-bit PGM in the mode that otherwise means 32-bit numbers.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        return keyed(np.asarray(image).astype(np.uint16)[..., None], image.info.get("transparency"), bits)
    return Samples(np.asarray(image)[..., None], 0) if image.mode in ("I", "F") else image


def of_callers_image(image: Image.Image, dtype: str | None) -> Image.Image | Samples:
    """As `of_image`, but plain numbers come down to 8 bits as `convert` brings them, unless that leaves black."""
    try:
        image.load()
    except (OSError, ValueError, SyntaxError, AssertionError, AttributeError) as error:
        raise InputError(f"the PIL image cannot be loaded; its file may be closed or damaged: {error}") from error
    picture = of_image(image)
    if isinstance(picture, Samples) and not picture.bits and dtype == "uint8":
        values = picture.values
        if not ((values <= 1).all() and ((values > 0) & (values < 1)).any()):
            return image.convert("L")
    return picture


def ids(picture: Image.Image | Samples) -> Samples:
    """A mask's one number for each pixel: a palette's index, or a grey. Transparency means nothing to it."""
    if isinstance(picture, Samples):
        values = picture.values[..., :3]
    else:
        has_one_band = picture.mode in ("1", "L", "LA", "P", "PA")
        values = np.atleast_3d(np.asarray(picture.getchannel(0) if has_one_band else _by_pillow(picture, "rgb", None)))
    if values.shape[2] > 1 and (values != values[..., :1]).any():
        raise InputError("the input takes labels, but the picture has colours, not ids; save it with a palette or grey")
    # Pillow's booleans hold 255 for true, which a view would keep.
    return Samples(np.where(values, np.uint8(1), np.uint8(0)) if values.dtype == bool else values[..., :1], 0)


def plain_numbers(picture: Image.Image | Samples, dtype: str | None) -> Image.Image | Samples:
    """For an input of one channel and no format, which may want a mask's ids or a picture's greys."""
    advice = "declare the input's format: labels for the ids, or gray for the brightness"
    if isinstance(picture, Samples):
        if picture.bits > 8 and dtype == "uint8" and 0 < picture.values[..., 0].max() < 1 << picture.bits - 8:
            raise InputError(f"the picture's {picture.bits}-bit values would all be 0 in 8 bits; {advice}")
    elif picture.mode in ("P", "PA"):
        indices = ids(picture)
        used = np.unique(indices.values)
        colours = np.resize(picture.getpalette() or [0], (256, 3))[used]
        if (colours == colours[:, :1]).all() and (colours[:, 0] != used).any():
            raise InputError(f"the picture has a palette of greys, so it may be a mask or a photo; {advice}")
        return indices
    return picture


def _with_channels(values: Array, wanted: str, opaque: float) -> Array:
    own = FORMAT_BY_CHANNELS[values.shape[2]]
    if own == wanted or (wanted in ("rgb", "bgr") and own != "gray"):
        return values[..., 2::-1] if wanted == "bgr" else values[..., : len(COLORS[wanted])]
    planes = dict(zip(COLORS[own], np.moveaxis(values, 2, 0)))
    if own == "gray":
        planes = dict.fromkeys("RGB", planes["Y"])
    elif wanted == "gray":
        total = sum(planes[letter].astype(np.uint32) * weight for letter, weight in zip("RGB", _GRAY))
        planes["Y"] = np.asarray((total + 0x8000) >> 16, values.dtype)
    planes.setdefault("A", np.broadcast_to(np.array(opaque, values.dtype), values.shape[:2]))
    return np.stack([planes[letter] for letter in COLORS[wanted]], axis=2)


def _with_dtype(values: Array, dtype: str | None, bits: int, advice: str = _SCALE_THEM) -> Array:
    """8 bits are scaled to 16. Otherwise the numbers stay, if the dtype can hold them."""
    if dtype is None or dtype == values.dtype:
        return values
    if (bits, dtype) == (8, "uint16"):
        return values.astype(np.uint16) * 257
    with np.errstate(all="ignore"):
        same = values.astype(dtype)
    if same.dtype.kind != "f" and not np.array_equal(same, values):
        raise InputError(
            f"the picture's {values.dtype} values, from {values.min():g} to {values.max():g}, do not fit the input's "
            f"dtype, {dtype}; {advice}"
        )
    return same


def _by_pillow(image: Image.Image, format: str | None, background: tuple[int, int, int] | None) -> Array:
    if image.mode in _BY_WAY_OF:
        image = image.convert(_BY_WAY_OF[image.mode])
    own = "gray" if image.mode in ("1", "L") else "rgb"
    if image.has_transparency_data:
        own, image = "rgba", image if image.mode == "RGBA" else image.convert("RGBA")
        if background:
            own, image = "rgb", Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    mode = {"gray": "L", "rgb": "RGB", "bgr": "RGB"}.get(format or own, "RGBA")
    values = _array(image if image.mode == mode or (image.mode, mode) == ("RGBA", "RGB") else image.convert(mode))
    return _with_channels(values, format or own, 255)


def _over(rgba: Array, background: tuple[int, int, int]) -> Array:
    """16 bits over an 8-bit colour, rounded."""
    alpha = rgba[..., 3:].astype(np.uint32)
    mixed = rgba[..., :3] * alpha + np.array(background, np.uint32) * 257 * (0xFFFF - alpha)
    return np.asarray((mixed + 0x7FFF) // 0xFFFF, np.uint16)


def converted(
    picture: Image.Image | Samples, format: str | None, dtype: str | None, background: tuple[int, int, int] | None
) -> Array:
    """(H, W, C), which may be a view. A format or a dtype of None is the picture's own."""
    if format == "labels":
        return _with_dtype(ids(picture).values, dtype, 0, "ids are never scaled, so declare a dtype that holds them")
    if isinstance(picture, Samples) and picture.bits > 8 and dtype == "uint8":
        high = (picture.values >> picture.bits - 8).astype(np.uint8)
        picture = Image.fromarray(high[..., 0] if high.shape[2] == 1 else high)
    if not isinstance(picture, Samples):
        return _with_dtype(_by_pillow(picture, format, background), dtype, 8)
    values, bits = picture
    if background and values.shape[2] == 4:
        values = _over(values, background)
    format = format or FORMAT_BY_CHANNELS[values.shape[2]]
    if bits:
        return _with_dtype(_with_channels(values, format, (1 << bits) - 1), dtype, bits)
    values = _with_dtype(values, dtype, bits)
    return _with_channels(values, format, np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1)
