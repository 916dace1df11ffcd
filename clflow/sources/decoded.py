"""PyAV's frames as `Frame`s: their planes, their colours, and how a player would rotate them."""

from __future__ import annotations

import functools
import math
import struct
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from clflow.errors import InputError
from clflow.frame import ORIENTATIONS, CudaPlane, Frame, frame_planes, known_transfer, matrix_and_range
from clflow.inputs import FORMAT_BY_CHANNELS
from clflow.ir.tensor import Array
from clflow.sources import hardware, pixel_formats
from clflow.sources.pixel_formats import PIXEL_FORMATS, rows, sample_bits, sample_dtype

if TYPE_CHECKING:
    import av

_ORIENTATION_CODES = {shown: code for code, shown in ORIENTATIONS.items()}


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodedFrame(Frame):
    """A `Frame` over a decoder's own memory. An RGB input gets the colours that FFmpeg would give it.

    `time` is in seconds, where the source has a clock. A player would first swap left and right if `mirrored`,
    and then rotate the picture `rotation` degrees clockwise; the planes are neither mirrored nor rotated.
    Unless it was asked for as stored, `orientation` says the same, and so has a pipeline do it.
    """

    time: float | None = None
    rotation: int = 0
    mirrored: bool = False
    convention: ClassVar[str] = "ffmpeg"


class Reading(NamedTuple):
    """How a caller wants frames read. None leaves it to the frame."""

    matrix: str | None = None
    range: str | None = None
    transfer: str | None = None
    upright: bool = True
    convert: str | None = None
    # Whether to make RGB bytes on the CPU, as PyAV does.
    as_rgb: bool = False

    @classmethod
    def checked(cls, matrix: Any, range: Any, transfer: Any, upright: bool, convert: str | None = None) -> Self:
        if convert is not None and convert not in PIXEL_FORMATS:
            raise InputError(f"convert is one of {', '.join(PIXEL_FORMATS)}, not {convert!r}")
        return cls(*matrix_and_range(matrix, range), known_transfer(transfer), upright, convert)


def is_video_frame(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("av"), "VideoFrame", ()))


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


def _orientation(rotation: int, mirrored: bool) -> int:
    if rotation % 90:
        raise InputError(
            f"players rotate the video by {rotation} degrees, but only multiples of 90 can be made upright; "
            "pass upright=False or --no-upright to take it as stored"
        )
    return _ORIENTATION_CODES[mirrored, rotation]


def _downloaded(frame: av.VideoFrame) -> av.VideoFrame:
    return frame.reformat(format=hardware.stored_format(frame))


def _downloaded_plane(frame: av.VideoFrame, number: int, row_bytes: int) -> Array:
    return rows(_downloaded(frame).planes[number])[:, :row_bytes]


def _cuda_planes(frame: av.VideoFrame, name: str) -> tuple[CudaPlane, ...]:
    planes, found = frame.planes, []
    device, itemsize = planes[0].__dlpack_device__()[1], sample_dtype(name).itemsize
    for number, (count, *row) in enumerate(frame_planes(PIXEL_FORMATS[name], frame.height, frame.width)):
        plane, row_bytes = planes[number], math.prod(row) * itemsize
        download = functools.partial(_downloaded_plane, frame, number, row_bytes)
        found.append(CudaPlane(device, plane.buffer_ptr, plane.line_size, count, row_bytes, download))
    return tuple(found)


def _samples(frame: av.VideoFrame, reading: Reading) -> tuple[Any, str, int | None, str | None, str | None]:
    """A `Frame`'s data, format, bits, matrix and range. Only what no kernel reads is converted."""
    matrix, range = reading.matrix, reading.range
    own = hardware.stored_format(frame)
    name = reading.convert or ("rgb24" if reading.as_rgb else pixel_formats.nearest_readable(own))
    as_it_is = name == own and not (matrix is None and frame.colorspace in pixel_formats.SCALER_MATRICES)
    in_cuda = frame.format.name == "cuda" and as_it_is and pixel_formats.is_yuv(name) and hardware.shares_with_cuda()
    if frame.format.name != own and not in_cuda:
        frame = _downloaded(frame)
    if not as_it_is:
        if not reading.convert and (pixels := pixel_formats.float_pixels(frame)) is not None:
            return (pixels,), FORMAT_BY_CHANNELS[pixels.shape[2]], None, None, None
        # Unasked, RGB bytes are those that PyAV gives by default, like those that the device makes.
        exact = bool(reading.convert) or name not in ("rgb24", "rgba")
        frame, matrix, range = pixel_formats.converted(frame, name, matrix, range, exact)
    elif pixel_formats.is_yuv(name):
        matrix, range = matrix or pixel_formats.tagged_matrix(frame), range or pixel_formats.tagged_range(frame, name)
    planes: tuple[Any, ...] = _cuda_planes(frame, name) if in_cuda else tuple(map(rows, frame.planes))
    if len(planes) == 1:
        # It is the dtype that says how deep RGB and Bayer are.
        planes = (planes[0].view(sample_dtype(name)),)
    return planes, PIXEL_FORMATS[name], sample_bits(name), matrix, range


def described(frame: av.VideoFrame, reading: Reading, time: float | None, aspect: float) -> DecodedFrame:
    data, format, bits, matrix, range = _samples(frame, reading)
    rotation, mirrored = _display(frame)
    return DecodedFrame(
        data,
        height=frame.height,
        width=frame.width,
        format=format,
        matrix=matrix,
        range=range,
        orientation=_orientation(rotation, mirrored) if reading.upright else 1,
        bits=bits,
        transfer=reading.transfer or pixel_formats.TRANSFERS.get(frame.color_trc, "sdr"),
        aspect=aspect,
        interlaced=frame.interlaced_frame and not reading.as_rgb,
        time=time,
        rotation=rotation,
        mirrored=mirrored,
    )


def as_frame(
    frame: av.VideoFrame,
    *,
    matrix: str | None = None,
    range: str | None = None,
    transfer: str | None = None,
    upright: bool = True,
    aspect: float = 1,
) -> DecodedFrame:
    """Describe a PyAV frame, in software or hardware. It is copied only if no kernel reads its pixel format.

    `matrix`, `range` and `transfer` override what it is tagged with. With `upright`, a pipeline sees it rotated and
    mirrored as a player would show it. PyAV keeps `aspect` on the stream, as `sample_aspect_ratio`, not on the frame.
    """
    time = frame.time if frame.pts is not None and frame.time_base else None
    return described(frame, Reading.checked(matrix, range, transfer, upright), time, aspect)
