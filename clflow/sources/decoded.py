"""PyAV's frames as `Frame`s: their planes, their colours, and how a player would turn them."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from clflow.errors import InputError
from clflow.frame import ORIENTATIONS, Frame, matrix_and_range
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS
from clflow.ir.tensor import Array

if TYPE_CHECKING:
    import av

# FFmpeg's pixel formats that a kernel reads as they are. The "j" means full range.
PIXEL_FORMATS = {
    "yuv420p": "i420",
    "yuvj420p": "i420",
    "yuv422p": "i422",
    "yuvj422p": "i422",
    "yuv444p": "i444",
    "yuvj444p": "i444",
    "nv16": "nv16",
    "nv12": "nv12",
    "nv21": "nv21",
    "yuyv422": "yuyv",
    "uyvy422": "uyvy",
    "p010le": "p010",
    "rgb24": "rgb",
    "bgr24": "bgr",
    "rgba": "rgba",
    "bgra": "bgra",
    "gray": "gray",
    **{format + depth: format for format in BAYER_FORMATS for depth in ("8", "16le", "16be")},
}
# By the matrix codes of H.273, which FFmpeg uses. Codes 0, 2 and 3 say nothing about a YUV frame.
_MATRICES = {0: None, 1: "bt709", 2: None, 3: None, 5: "bt601", 6: "bt601", 9: "bt2020"}
_CODES = {matrix: code for code, matrix in _MATRICES.items() if matrix}
# FCC and SMPTE 240M, which FFmpeg's scaler knows and no kernel does, and what it turns each into.
_SCALER_MATRICES = {4: "bt601", 7: "bt709"}
_UNSPECIFIED, _LIMITED, _FULL = 2, 1, 2
_RANGES = {_LIMITED: "limited", _FULL: "full"}
# The scaler's flags for bilinear chroma, rounded properly. By default it truncates, which darkens by about 2.
_EXACT_SCALING = 0x2 | 0x2000 | 0x40000


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodedFrame(Frame):
    """A `Frame` over a decoder's own memory.

    `time` is in seconds, where the source has a clock. A player would first swap left and right if `mirrored`,
    and then turn the picture `rotation` degrees clockwise; the planes are neither mirrored nor turned.
    Where it was asked for upright, `orientation` says the same, and so has a pipeline do it.
    """

    time: float | None = None
    rotation: int = 0
    mirrored: bool = False


def sample_dtype(pixel_format: str) -> np.dtype[Any]:
    """What the planes of one of `PIXEL_FORMATS` are handed on as. Only Bayer has a depth that its name here lacks."""
    return np.dtype({"16le": "<u2", "16be": ">u2"}.get(pixel_format[-4:], "u1"))


def _rows(plane: Any) -> Array:
    pitch = abs(plane.line_size)
    if plane.line_size > 0:
        return np.frombuffer(plane, np.uint8).reshape(-1, pitch)
    # The rows run down through memory. PyAV releases differ on where such a plane's buffer starts, so go by address.
    interface = {
        "version": 3,
        "data": (plane.buffer_ptr, True),
        "shape": (plane.height, pitch),
        "strides": (-pitch, 1),
        "typestr": "|u1",
    }
    return np.asarray(_Borrowed(interface, plane))


@dataclass
class _Borrowed:
    __array_interface__: dict[str, Any]
    owner: object


def _display(frame: av.VideoFrame) -> tuple[int, bool]:
    """The rotation and the mirroring in a frame's display matrix. PyAV's `rotation` takes a mirror for a turn."""
    from av.sidedata.sidedata import SideDataContainer

    try:
        # In some releases `frame.side_data` makes a reference cycle, which keeps the pixels until the next collection.
        matrix: Any = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:
        # PyAV lists no side data at all if FFmpeg has attached a kind that is newer than it.
        return -frame.rotation % 360, False
    if matrix is None:
        return 0, False
    # A point goes to (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    mirrored = a * d < b * c
    return round(math.degrees(math.atan2(b, a)) + 180 * mirrored) % 360, mirrored


def _tagged_matrix(frame: av.VideoFrame) -> str | None:
    if frame.colorspace not in _MATRICES:
        advice = "name the nearest with matrix= or --matrix"
        if frame.colorspace in _SCALER_MATRICES:
            advice = f"have it converted on the CPU, with video(..., convert='yuv420p') or --convert, or {advice}"
        raise InputError(
            f"the video's colour matrix (code {frame.colorspace}) is none of bt601, bt709 and bt2020; {advice}"
        )
    return _MATRICES[frame.colorspace]


def _tagged_range(frame: av.VideoFrame) -> str | None:
    return "full" if frame.format.name.startswith("yuvj") else _RANGES.get(frame.color_range)


def _orientation(rotation: int, mirrored: bool) -> int:
    for code, shown in ORIENTATIONS.items():
        if shown == (mirrored, rotation):
            return code
    raise InputError(f"players turn the video by {rotation} degrees, but only quarter turns can be made upright")


def as_frame(
    frame: av.VideoFrame, *, matrix: str | None = None, range: str | None = None, upright: bool = False
) -> DecodedFrame:
    """Describe a PyAV frame without copying it. `matrix` and `range` override what it is tagged with.

    With `upright`, a pipeline sees it turned and mirrored as a player would show it.
    """
    name = frame.format.name
    if name not in PIXEL_FORMATS:
        listed = ", ".join(known for known, format in PIXEL_FORMATS.items() if format not in BAYER_FORMATS)
        raise InputError(
            f"the video's pixel format is {name}, but only {listed} and Bayer go in as they are; "
            "have it converted on the CPU first, with video(..., convert='yuv420p') or --convert"
        )
    format = PIXEL_FORMATS[name]
    matrix, range = matrix_and_range(matrix, range)
    if format in YUV_FORMATS and format not in BAYER_FORMATS:
        matrix, range = matrix or _tagged_matrix(frame), range or _tagged_range(frame)
    rotation, mirrored = _display(frame)
    return DecodedFrame(
        tuple(_rows(plane).view(sample_dtype(name)) for plane in frame.planes),
        height=frame.height,
        width=frame.width,
        format=format,
        matrix=matrix,
        range=range,
        orientation=_orientation(rotation, mirrored) if upright else 1,
        time=frame.time if frame.pts is not None and frame.time_base else None,
        rotation=rotation,
        mirrored=mirrored,
    )


def converted(frame: av.VideoFrame, format: str, matrix: str | None, range: str | None, upright: bool) -> DecodedFrame:
    """The frame in one of `PIXEL_FORMATS`, by FFmpeg's scaler if need be. Its tags are overwritten on the way."""
    remixed = None if matrix else _SCALER_MATRICES.get(frame.colorspace)
    if format == frame.format.name and not remixed:
        return as_frame(frame, matrix=matrix, range=range, upright=upright)
    if PIXEL_FORMATS[format] in BAYER_FORMATS:
        raise InputError(f"the video's pixel format is {frame.format.name}, and nothing can be converted to {format}")
    if frame.format.is_rgb or frame.format.has_palette:
        matrix, range, full = "bt601", "limited", True
    else:
        matrix, range = matrix or remixed or _tagged_matrix(frame) or "bt601", range or _tagged_range(frame)
        full = range == "full"
    if PIXEL_FORMATS[format] not in YUV_FORMATS or format.startswith("yuvj"):
        range = "full"
    # The scaler goes by the frame's tags, and PyAV 17 passes on no `src_colorspace` of BT.2020. It also lets the
    # scaler refuse curves and primaries, although neither is to be converted.
    if not remixed:
        frame.colorspace = _CODES[matrix]
    frame.color_trc = frame.color_primaries = _UNSPECIFIED
    scaled = frame.reformat(
        format=format,
        interpolation=_EXACT_SCALING,
        dst_colorspace={"bt601": "itu601", "bt709": "itu709"}.get(matrix),
        src_color_range=_FULL if full else _LIMITED,
        dst_color_range=_FULL if range == "full" else _LIMITED,
    )
    return as_frame(scaled, matrix=matrix, range=range, upright=upright)
