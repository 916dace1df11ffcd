"""Decodes a picture file with Pillow, and keeps the bits that Pillow alone would drop."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from clflow import limits
from clflow.errors import InputError
from clflow.frame import ORIENTATIONS
from clflow.ir.tensor import Array
from clflow.sources import jpeg_files, tiff_files
from clflow.sources.pixels import Samples, ids, keyed, new_array, of_image, shared_image
from clflow.sources.tiff_files import Tiff, raw_mode, unpacked_as

# Pillow reads more, but some of the rest, such as EPS, run other programs on the file.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000", "ICO", "QOI", "TGA")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1(?!.{4,40}avi[fs]))", re.DOTALL)
_EXIF_ITEM = re.compile(rb"(infe.{8,10})Exif", re.DOTALL)
_ORIENTATION = 0x0112
# Pillow stretches greys of so few bits to 255, by these factors.
_GREY_STEPS = {"1": 255, "L;2": 85, "L;4": 17}


class Decoded(NamedTuple):
    """`turned` says that Pillow has applied the orientation, as it does to a TIFF."""

    picture: Image.Image | Samples
    orientation: int
    turned: bool


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(format for format in _FORMATS if format in Image.OPEN and format != "HEIF")


def _heif_format() -> tuple[str]:
    """A plugin that the program has registered for itself stays."""
    if "HEIF" not in Image.OPEN:
        try:
            import pi_heif
        except ImportError:
            raise InputError("it is a HEIC picture, which needs an extra: pip install 'clflow[heic]'") from None
        pi_heif.register_heif_opener()
    return ("HEIF",)


def format_of(start: bytes) -> str | None:
    """The format whose signature a file starts with, whether or not the rest can be read."""
    if _HEIC.match(start):
        return "HEIF"
    for format in _formats():
        accepts = Image.OPEN[format][1]
        if accepts and accepts(start[:16]):
            return format
    # TGA has no signature, so its whole header must make sense.
    with contextlib.suppress(Exception):
        return Image.OPEN["TGA"][0](io.BytesIO(start), "").format
    return None


def check_signature(start: bytes) -> None:
    if format_of(start) is None:
        raise InputError(f"it is no picture in a format that can be read: {', '.join(_FORMATS)}")


def _check_size(height: int, width: int) -> None:
    Image._decompression_bomb_check((width, height))
    if max(height, width) > limits.IMAGE_SIDE:
        raise InputError(f"it is {height:,} by {width:,}, past the limit of {limits.IMAGE_SIDE:,} a side")


@contextlib.contextmanager
def _explained(data: bytes) -> Iterator[None]:
    """Turns whatever Pillow raises on a file into an error that names the cause."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"the picture is too large: {str(error).partition(', could')[0]}") from error
    except Exception as error:
        check_signature(data)
        if (jpeg := jpeg_files.parse_header(data)) and (kind := jpeg.unusual_kind()):
            raise InputError(f"it is {kind}, which Pillow cannot read; convert it to PNG") from error
        if isinstance(error, UnidentifiedImageError | SyntaxError):
            raise InputError(
                f"its {format_of(data)} header is cut short or damaged, or of a kind that Pillow cannot read"
            ) from error
        raise InputError(f"the picture is damaged or cut short: {error}") from error


def _open(data: bytes) -> Any:
    image: Any
    try:
        if data.startswith(jpeg_files.SIGNATURE):
            # `Image.open` would also read the index of any further pictures, and may refuse a photo for damage to that.
            image = JpegImageFile(io.BytesIO(data))
        elif data.startswith(tiff_files.SIGNATURES):
            image = Tiff(io.BytesIO(data))
        else:
            image = Image.open(io.BytesIO(data), formats=_heif_format() if _HEIC.match(data) else _formats())
    except (ValueError, UnidentifiedImageError):
        # libavif refuses a file whose EXIF is broken, but passes over an item of a type that it does not know.
        if format_of(data) != "AVIF" or not _EXIF_ITEM.search(data):
            raise
        image = Image.open(io.BytesIO(_EXIF_ITEM.sub(rb"\1Skip", data, 1)), formats=["AVIF"])
    _check_size(image.height, image.width)
    if data.startswith(jpeg_files.SIGNATURE):
        if not image.tile:
            raise SyntaxError("it ends before its first scan")
        # libjpeg's arithmetic decoder cannot wait for the next block of a file.
        image.decodermaxblock = len(data)
    return image


def _ordinary_jpeg(data: bytes) -> jpeg_files.JpegHeader | None:
    header = jpeg_files.parse_header(data)
    if header is None or not header.is_ordinary:
        return None
    _check_size(header.height, header.width)
    return header


def measure(data: bytes) -> tuple[int, int, int]:
    """The height, the width and the bytes of one sample, from the header alone."""
    with _explained(data):
        if jpeg := _ordinary_jpeg(data):
            return jpeg.height, jpeg.width, 1
        image = _open(data)
        is_deep = any(";16" in raw_mode(tile) for tile in image.tile[:1]) or _ppm_white(image) > 255
        width, height = image.stored_size if isinstance(image, Tiff) else image.size
        return height, width, max(sample_bytes(image), 1 + is_deep)


def sample_bytes(image: Image.Image) -> int:
    return 4 if image.mode in ("I", "F") else 2 if image.mode.startswith("I;16") else 1


def _low_bytes(data: bytes) -> Array:
    """Pillow keeps only the high bytes of 16-bit colour. Decoding it in the other byte order gives the rest."""
    image = _open(data)
    if isinstance(image, Tiff) and image.has_deep_planes and image.tile[0][0] != "raw":
        raise InputError(
            "Pillow reads only 8 of the 16 bits of a compressed planar TIFF; "
            "declare the dtype uint8, or save it uncompressed or with its samples interleaved"
        )
    swap = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}
    image.tile = [unpacked_as(tile, raw_mode(tile)[:-1] + swap[raw_mode(tile)[-1]]) for tile in image.tile]
    return np.asarray(image)


def _deep_grey_and_alpha(png: Any) -> Samples:
    """Its four bytes a pixel pass through Pillow whole if they are taken for RGBA."""
    png.tile = [unpacked_as(tile, "RGBA") for tile in png.tile]
    return Samples(np.asarray(png).view(">u2").astype(np.uint16)[..., [0, 0, 0, 1]], 16)


def _ppm_white(image: Any) -> int:
    """The value of white in a Netpbm file that Pillow rescales, or else 0."""
    tile = image.tile[0] if image.format == "PPM" else None
    return int(tile.args[1]) if tile and tile[0] != "raw" and isinstance(tile.args, tuple) else 0


def _deep_ppm(ppm: Any, data: bytes) -> Samples:
    """Pillow keeps 16 bits only of grey, so the samples get the header of a grey picture three times as wide."""
    decoder, _, offset, (_, white) = ppm.tile[0]
    header = f"{'P2' if decoder == 'ppm_plain' else 'P5'} {ppm.width * 3} {ppm.height} {white}\n"
    grey = Image.open(io.BytesIO(header.encode() + data[offset:]), formats=["PPM"])
    return Samples(np.asarray(grey).astype(np.uint16).reshape(ppm.height, ppm.width, 3), 16)


def _jpeg_rgb(jpeg: Any) -> Image.Image | Samples:
    """Decoded straight into an array, as Pillow uses the memory that an image already has."""
    memory, array = shared_image(jpeg)
    if ImageFile.LOAD_TRUNCATED_IMAGES:
        # Pillow may then leave pixels unwritten, which must not show an earlier picture.
        array[:] = 0
    jpeg.im = memory
    jpeg.load()
    return Samples(array, 8) if jpeg.im is memory else jpeg


def _picture(image: Any, data: bytes, deep: bool, as_ids: bool = False) -> Image.Image | Samples:
    raw, key = raw_mode(image.tile[0]) if image.tile else "", image.info.get("transparency")
    if image.mode == "RGB" and _ppm_white(image) > 255:
        return _deep_ppm(image, data)
    if raw == "LA;16B":
        return _deep_grey_and_alpha(image)
    if re.fullmatch(r"(R|G|B|A|RGB[AX]?);16[BLN]", raw) and (deep or key is not None):
        return keyed(np.asarray(image, np.uint16) << 8 | _low_bytes(data), key)
    if isinstance(image, Tiff):
        return image.picture(as_ids)
    image.load()
    # The grey that stands for transparency in a PNG is not stretched with the rest.
    if image.format == "PNG" and raw in _GREY_STEPS and isinstance(key, int) and key * _GREY_STEPS[raw] <= 255:
        image.info["transparency"] = key * _GREY_STEPS[raw]
    return of_image(image)


def _ids(image: Any, data: bytes) -> Samples:
    """The numbers that the file holds, before Pillow stretched them to the range of a byte or two."""
    if image.format in ("JPEG2000", "AVIF", "HEIF"):
        raise InputError(f"the values of a {image.format} file are rescaled as it is read; save labels as PNG or TIFF")
    raw = raw_mode(image.tile[0]) if image.tile else ""
    white = _ppm_white(image) or {"L;2": 3, "L;4": 15}.get(raw[:3])
    values = ids(_picture(image, data, deep=True, as_ids=True)).values
    if white:
        values = np.rint(values * (white / np.iinfo(values.dtype).max)).astype(values.dtype)
    return Samples(values, 0)


def _orientation(image: Image.Image) -> int:
    """Viewers show a picture whose EXIF is broken as it is stored, and so it is read here."""
    with contextlib.suppress(Exception):
        if (tag := image.getexif().get(_ORIENTATION)) in ORIENTATIONS:
            return int(tag)
    return 1


def jpeg_orientation(metadata: dict[str, bytes]) -> int:
    if not metadata:
        return 1
    holder = Image.Image()
    holder.info.update(metadata.items())
    return _orientation(holder)


def decode(data: bytes, format: str | None, deep: bool) -> Decoded:
    """The file's first picture, on its way to a format, or to its own. `deep` says that all its bits are wanted."""
    with _explained(data):
        if format != "labels" and (jpeg := _ordinary_jpeg(data)):
            shape = jpeg.height, jpeg.width, 3 if format in ("rgb", "bgr") else jpeg.components
            if (format != "gray" or shape[2] == 1) and (own := jpeg_files.decode(data, new_array(shape))) is not None:
                return Decoded(Samples(own, 8), jpeg_orientation(jpeg.metadata), turned=False)
        image = _open(data)
        if image.format == "JPEG" and image.mode == "RGB" and format in (None, "rgb", "bgr"):
            return Decoded(_jpeg_rgb(image), _orientation(image), turned=False)
        # Pillow turns a TIFF as it loads it, and drops the tag. A PNG may have its EXIF after its pixels.
        tagged = _orientation(image) if isinstance(image, Tiff) else None
        picture = _ids(image, data) if format == "labels" else _picture(image, data, deep)
        return Decoded(picture, tagged or _orientation(image), turned=tagged is not None)
