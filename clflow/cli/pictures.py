"""Reads picture files, and fits their pixels to what an input declares."""

from __future__ import annotations

import re
import struct
import sys
import warnings
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from clflow import limits
from clflow.errors import InputError
from clflow.frame import Frame
from clflow.pipeline import Pipeline
from clflow.signature import YUV_FORMATS
from clflow.stages import ConvertColor
from clflow.tensor import COLORS, Array, split_layout

# Pillow reads more, but some of the rest, such as EPS, run other programs on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "ICO", "QOI", "TGA")
SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jfif jpe png bmp gif tif tiff webp avif ppm pgm pbm pnm jp2 ico qoi tga".split()  # noqa: SIM905
)
_BY_COUNT = {1: "gray", 3: "rgb", 4: "rgba"}
# The share of red and of blue in luma.
_LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


def _open(file: IO[bytes]) -> Image.Image:
    file.seek(0)
    Image.init()
    image = Image.open(file, formats=[format for format in _FORMATS if format in Image.OPEN])
    if max(image.size) > limits.IMAGE_SIDE:
        raise InputError(f"it is {image.height:,} by {image.width:,}, past the limit of {limits.IMAGE_SIDE:,} a side")
    return image


def _low_bytes(file: IO[bytes]) -> Array | None:
    """Pillow keeps only the high bytes of 16-bit colour. Decoding it in the other byte order gives the rest."""
    image: Any = _open(file)
    tiles = []
    for tile in image.tile:
        raw, *others = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if not (found := re.fullmatch(r"(RGBA?;16)([BLN])", str(raw))):
            return None
        little = found[2] == "L" or (found[2] == "N" and sys.byteorder == "little")
        swapped = found[1] + ("B" if little else "L")
        tiles.append(tile._replace(args=(swapped, *others) if isinstance(tile.args, tuple) else swapped))
    if not tiles:
        return None
    image.tile = tiles
    return np.asarray(ImageOps.exif_transpose(image))


def _pixels(file: IO[bytes]) -> Array:
    image = ImageOps.exif_transpose(_open(file))
    if image.mode.startswith("I"):
        values = np.asarray(image)
        fits = values.min() >= 0 and values.max() <= 0xFFFF
        return values.astype(np.uint16) if fits else values
    if image.mode == "F":
        return np.asarray(image)
    if image.mode in ("RGB", "RGBA") and (low := _low_bytes(file)) is not None:
        return np.asarray(np.asarray(image, np.uint16) << 8 | low)
    gray = image.mode in ("1", "L")
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "L" if gray else "RGB"))


def read_picture(file: IO[bytes]) -> Array:
    """The upright pixels as (H, W, C), where C is 1 for grey, 3 for RGB and 4 for RGBA."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.atleast_3d(_pixels(file))
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(
            "it is no .npy, .npz, .json or picture that can be read; video and raw frames go through `clflow stream`"
        ) from None
    except Image.DecompressionBombError as error:
        raise InputError(f"the picture is too large: {str(error).partition(', could')[0]}") from None
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error) as error:
        raise InputError(f"the picture is damaged or cut short: {error}") from None


def _with_channels(pixels: Array, own: str, wanted: str) -> Array:
    """Alpha is dropped, not blended, and grey is Pillow's, as in the usual training loaders."""
    if own == wanted:
        return pixels
    planes = dict(zip(COLORS[own], np.moveaxis(pixels, 2, 0)))
    if own == "gray":
        planes = dict.fromkeys("RGB", planes["Y"])
    elif wanted == "gray":
        total = sum(planes[c].astype(np.uint32) * w for c, w in zip("RGB", (19595, 38470, 7471)))
        planes["Y"] = np.asarray((total + 0x8000) >> 16, pixels.dtype)
    opaque = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    planes.setdefault("A", np.full(pixels.shape[:2], opaque, pixels.dtype))
    return np.stack([planes[letter] for letter in COLORS[wanted]], axis=2)


def _with_dtype(pixels: Array, dtype: str | None) -> Array:
    """8 and 16 bits are scaled to each other. Any other dtype gets the same numbers, if it can hold them."""
    if dtype in (None, pixels.dtype.name):
        return pixels
    if (pixels.dtype.name, dtype) == ("uint16", "uint8"):
        return (pixels >> 8).astype(np.uint8)
    if (pixels.dtype.name, dtype) == ("uint8", "uint16"):
        return pixels.astype(np.uint16) * 257
    with np.errstate(all="ignore"):
        converted = pixels.astype(dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, pixels):
        raise InputError(f"the picture's {pixels.dtype} values do not fit the input's dtype, {dtype}")
    return converted


def _as_yuv(rgb: Array, format: str, matrix: str, range: str) -> Frame:
    """What a camera would have made of the picture. Chroma is the mean of the pixels that share it."""
    (height, width, _), (red, blue) = rgb.shape, _LUMA[matrix]
    packed, deep = format in ("yuyv", "uyvy"), format == "p010"
    rgb = np.pad(rgb, [(0, 0 if packed else height % 2), (0, width % 2), (0, 0)], "edge")
    unit = rgb.astype(np.float32) / np.iinfo(rgb.dtype).max
    weights = np.array([red, 1 - red - blue, blue], np.float32)
    shared = unit.reshape(-1, 1 if packed else 2, unit.shape[1] // 2, 2, 3).mean(axis=(1, 3))
    chroma = (shared[..., [2, 0]] - (shared @ weights)[..., None]) / [2 - 2 * blue, 2 - 2 * red]
    step, top = (4, 1023) if deep else (1, 255)
    black, luma_span, chroma_span = (0, top, top) if range == "full" else (16 * step, 219 * step, 224 * step)
    y, uv = (
        (np.rint(values).clip(0, top) * (64 if deep else 1)).astype("uint16" if deep else "uint8")
        for values in (unit @ weights * luma_span + black, chroma * chroma_span + 128 * step)
    )
    planes: tuple[Array, ...] = (y, uv)
    if packed:
        pairs = (y, uv.reshape(y.shape))
        planes = (np.stack(pairs if format == "yuyv" else pairs[::-1], axis=2),)
    elif not deep:
        # Any 8-bit YUV input takes an NV12 frame.
        format = "nv12"
    return Frame(planes, height=height, width=width, format=format, matrix=matrix, range=range)


def _pinned(pipeline: Pipeline, field: str, default: str) -> str:
    """The matrix or range that the pipeline will decode with, whatever the frame says."""
    given = (getattr(stage, field) for stage in pipeline.stages if isinstance(stage, ConvertColor))
    return next((value for value in given if value != "auto"), default)


def arrangement(pipeline: Pipeline, name: str, own: str) -> tuple[str, str]:
    """The colour format and the layout in which an input takes a picture whose own format is `own`."""
    spec = pipeline.inputs[name]
    rank = 3 if spec.shape is None else len(spec.shape)
    layout = spec.layout or {2: "HW", 4: "NHWC"}.get(rank, "HWC")
    letters, block = split_layout(layout)
    if spec.image or not set("HW") <= set(letters) <= set("NCHW"):
        form = f"a packed {spec.image} image" if spec.image else layout
        raise InputError(f"input {name!r} takes {form}, which a picture is not; give it a .npy file")
    count: int | str | None = 1 if "C" not in letters else spec.channels
    if count is None and not block and spec.shape is not None and rank == len(letters):
        count = spec.shape[letters.index("C")]
    if not spec.format and isinstance(count, int) and count not in _BY_COUNT:
        raise InputError(f"input {name!r} takes {count} channels, but a picture has 1, 3 or 4")
    return spec.format or (_BY_COUNT[count] if isinstance(count, int) else own), layout


def fit(pixels: Array, pipeline: Pipeline, name: str, own: str | None = None) -> Array | Frame:
    """(H, W, C) pixels, in the format `own` or as `read_picture` gives them, in the form that an input takes."""
    spec, own = pipeline.inputs[name], own or _BY_COUNT[pixels.shape[2]]
    if spec.format in YUV_FORMATS:
        rgb = _with_channels(pixels if pixels.dtype == np.uint16 else _with_dtype(pixels, "uint8"), own, "rgb")
        return _as_yuv(rgb, spec.format, _pinned(pipeline, "matrix", "bt601"), _pinned(pipeline, "range", "limited"))
    format, layout = arrangement(pipeline, name, own)
    letters, block = split_layout(layout)
    array = _with_dtype(_with_channels(pixels, own, format), spec.dtype)[None]
    if block:
        return np.pad(array, [(0, 0)] * 3 + [(0, block - array.shape[3])])[:, None]
    order = ["NHWC".index(letter) for letter in letters]
    spare = [axis for axis in range(4) if axis not in order]
    return array.transpose(spare + order).squeeze(tuple(range(len(spare))))
