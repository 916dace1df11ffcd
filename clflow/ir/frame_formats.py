"""The pixel formats of cameras and decoders, and where a frame's planes lie."""

from __future__ import annotations

from typing import NamedTuple

from clflow.ir.tensor import Shape, ceil_div

BAYER_FORMATS = ("bayer_rggb", "bayer_bggr", "bayer_grbg", "bayer_gbrg")
# What must go through `convert_color` first. A sensor's mosaic counts as a frame of one plane.
YUV_FORMATS = ("nv12", "nv21", "i420", "yv12", "p010", "yuyv", "uyvy", "i422", "i444", "nv16", *BAYER_FORMATS)


def plane_shapes(format: str, height: int, width: int) -> list[Shape]:
    """A YUV frame's planes in memory order. Odd sides round the chroma up."""
    if format == "i444" or format in BAYER_FORMATS:
        return [(height, width)] * (3 if format == "i444" else 1)
    rows, pairs = height if format in ("i422", "nv16") else ceil_div(height, 2), ceil_div(width, 2)
    if format in ("yuyv", "uyvy"):
        return [(height, pairs, 4)]
    if format in ("i420", "yv12", "i422"):
        return [(height, width), (rows, pairs), (rows, pairs)]
    return [(height, width), (rows, pairs, 2)]


def array_shape(format: str, height: int, width: int) -> Shape:
    """A YUV frame's shape as one plain array."""
    if format in ("yuyv", "uyvy", "i444"):
        return (3, height, width) if format == "i444" else (height, width, 2)
    return sum(plane[0] for plane in plane_shapes(format, height, width)[:2]), width


class Coding(NamedTuple):
    """How a frame's samples are to be read, beyond its format, matrix and range."""

    # The bits in use of each sample; None is the format's own.
    bits: int | None = None
    transfer: str = "sdr"
    interlaced: bool = False
    # Whose arithmetic brings it to an RGB input.
    convention: str = "opencv"


class FrameFacts(NamedTuple):
    format: str
    height: int
    width: int
    # Per plane, in elements.
    offsets: Shape
    pitches: Shape
    matrix: str | None = None
    range: str | None = None
    # As in EXIF.
    orientation: int = 1
    coding: Coding = Coding()
    # A pixel's width over its height, once the frame is upright.
    aspect: float = 1.0
