"""Video files, cameras and network streams as frames, decoded by PyAV (the extra `video`)."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from clflow.errors import ClflowError, InputError
from clflow.frame import Frame
from clflow.signature import YUV_FORMATS
from clflow.tensor import Array

if TYPE_CHECKING:
    import av

__all__ = ["DecodedFrame", "Video", "as_frame", "video"]

# FFmpeg's pixel formats that a kernel reads as they are. The "j" means full range.
PIXEL_FORMATS = {
    "yuv420p": "i420",
    "yuvj420p": "i420",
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
}
# By the matrix codes of H.273, which FFmpeg uses. Codes 0, 2 and 3 say nothing about a YUV frame.
_MATRICES = {0: None, 1: "bt709", 2: None, 3: None, 5: "bt601", 6: "bt601", 9: "bt2020"}
_RANGES = {1: "limited", 2: "full"}
# The scaler's flags for bilinear chroma, rounded properly. By default it truncates, which darkens by about 2.
_EXACT_SCALING = 0x2 | 0x2000 | 0x40000
_LIVE_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "rtp", "srt", "udp")


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodedFrame(Frame):
    """A `Frame` over a decoder's own memory.

    `time` is in seconds, where the source has a clock. `rotation` is how many degrees clockwise a player would
    turn the picture; the planes are not turned.
    """

    time: float | None = None
    rotation: int = 0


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


def as_frame(frame: av.VideoFrame, *, matrix: str | None = None, range: str | None = None) -> DecodedFrame:
    """Describe a PyAV frame without copying it. `matrix` and `range` override what it is tagged with."""
    name = frame.format.name
    if name not in PIXEL_FORMATS:
        raise InputError(
            f"the video's pixel format is {name}, but only {', '.join(PIXEL_FORMATS)} go in as they are; "
            "have it converted on the CPU first, with video(..., convert='yuv420p') or --convert"
        )
    format = PIXEL_FORMATS[name]
    if format in YUV_FORMATS:
        if matrix is None and frame.colorspace not in _MATRICES:
            raise InputError(
                f"the video's colour matrix (code {frame.colorspace}) is none of bt601, bt709 and bt2020; "
                "name the nearest with matrix= or --matrix"
            )
        matrix, range = matrix or _MATRICES[frame.colorspace], range or _range(frame)
    return DecodedFrame(
        tuple(_rows(plane) for plane in frame.planes),
        height=frame.height,
        width=frame.width,
        format=format,
        matrix=matrix,
        range=range,
        time=frame.time if frame.pts is not None and frame.time_base else None,
        rotation=-getattr(frame, "rotation", 0) % 360,
    )


def _range(frame: av.VideoFrame) -> str | None:
    return "full" if frame.format.name.startswith("yuvj") else _RANGES.get(frame.color_range)


def _converted(frame: av.VideoFrame, format: str, matrix: str | None, range: str | None) -> DecodedFrame:
    """FFmpeg's scaler is told both ends' colours, as it would otherwise assume BT.601 limited."""
    if frame.format.is_rgb or frame.format.has_palette:
        matrix, range, full = "bt601", "limited", True
    else:
        matrix, range = matrix or _MATRICES.get(frame.colorspace), range or _range(frame)
        full = range == "full"
    space = {"bt709": 1, "bt2020": 9}.get(matrix or "", 5)
    if PIXEL_FORMATS[format] not in YUV_FORMATS or format.startswith("yuvj"):
        range = "full"
    converted = frame.reformat(
        format=format,
        interpolation=_EXACT_SCALING,
        src_colorspace=space,
        dst_colorspace=space,
        src_color_range=2 if full else 1,
        dst_color_range=2 if range == "full" else 1,
    )
    return as_frame(converted, matrix=matrix or "bt601", range=range)


def _pyav() -> ModuleType:
    try:
        import av
    except ImportError:
        raise ClflowError("reading video needs PyAV: pip install 'clflow[video]'") from None
    return av


def _locate(source: str | int | os.PathLike[str]) -> tuple[str, str | None, bool]:
    """What FFmpeg opens, the demuxer that it needs if it cannot tell, and whether frames come in real time."""
    if isinstance(source, int):
        if sys.platform == "darwin":
            return str(source), "avfoundation", True
        if sys.platform == "win32":
            raise InputError("on Windows a camera goes by name: give 'video=NAME' with the demuxer 'dshow'")
        source = f"/dev/video{source}"
    name = os.fspath(source)
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+]*)://", name):
        return name, None, scheme[1].lower() in _LIVE_SCHEMES
    if os.path.exists(name):
        camera = stat.S_ISCHR(os.stat(name).st_mode) and os.path.realpath(name).startswith("/dev/video")
        # An absolute path keeps FFmpeg from taking "12:30.mp4" for a protocol.
        return os.path.abspath(name), "v4l2" if camera else None, camera
    return name, None, False


class Video:
    """An iterator of `DecodedFrame`s, which opens its source at the first frame and closes it at the last.

    `live` says whether frames come in real time, so that falling behind should drop them. Once the source is
    open, `frames` and `rate` (per second) are what it claims, or None.
    """

    def __init__(
        self,
        source: str | int | os.PathLike[str],
        convert: str | None,
        matrix: str | None,
        range: str | None,
        demuxer: str | None,
        options: Mapping[str, str] | None,
        timeout: float | None,
    ) -> None:
        self._av = _pyav()
        if convert is not None and convert not in PIXEL_FORMATS:
            raise InputError(f"convert is one of {', '.join(PIXEL_FORMATS)}, not {convert!r}")
        self._address, implied, self.live = _locate(source)
        self._demuxer, self._options = demuxer or implied, dict(options or {})
        self.live |= self._demuxer in ("v4l2", "video4linux2", "avfoundation", "dshow")
        remote = "://" in self._address
        if not (remote or self._demuxer or os.path.exists(self._address)):
            raise InputError(f"{self._address}: no such file or camera")
        if self._address.lower().startswith("rtsp"):
            # Over UDP, a busy host loses packets, and the decoder then hands on smeared pictures.
            self._options.setdefault("rtsp_transport", "tcp")
        # Camera addresses often hold a password, which must stay out of logs.
        self._label = re.sub(r"(?<=://).*@|\?.*", "", self._address) if remote else str(source)
        self._timeout = timeout if remote or self.live else None
        self._convert, self._matrix, self._range = convert, matrix, range
        self.frames: int | None = None
        self.rate: float | None = None
        self._remote = remote
        self._iterator = self._read()

    def __iter__(self) -> Iterator[DecodedFrame]:
        # The generator itself, which a stream closes when it is left.
        return self._iterator

    def __next__(self) -> DecodedFrame:
        return next(self._iterator)

    def close(self) -> None:
        self._iterator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A stream's reader may still be blocked in it, and closes it on waking.
        with contextlib.suppress(ValueError):
            self.close()

    def _read(self) -> Generator[DecodedFrame, None, None]:
        count, asked = 0, time.monotonic()
        try:
            with self._open() as container:
                for frame in self._decode(container):
                    if self._convert in (None, frame.format.name):
                        yield as_frame(frame, matrix=self._matrix, range=self._range)
                    else:
                        yield _converted(frame, self._convert or "", self._matrix, self._range)
                    count, asked = count + 1, time.monotonic()
        except self._av.FFmpegError as error:
            # Each demuxer has its own error for having been cut off, so the clock tells.
            timed_out = self._timeout is not None and time.monotonic() - asked >= self._timeout
            cause = f"nothing came for {self._timeout:g} seconds" if timed_out else error.strerror
            kind = ClflowError if self._remote or self.live else InputError
            doing = f"read past frame {count:,}" if count else "read it as video"
            raise kind(f"{self._label}: cannot {doing}: {cause}") from None

    def _open(self) -> av.container.InputContainer:
        if self._demuxer:
            try:
                self._av.ContainerFormat(self._demuxer, "r")
            except ValueError:
                raise InputError(f"this FFmpeg has no demuxer {self._demuxer!r}") from None
        container: av.container.InputContainer = self._av.open(
            self._address, format=self._demuxer, options=self._options, timeout=self._timeout, metadata_errors="replace"
        )
        return container

    def _decode(self, container: av.container.InputContainer) -> Iterator[av.VideoFrame]:
        stream: Any = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise InputError(f"{self._label}: it holds no video that FFmpeg can decode")
        self.frames, self.rate = stream.frames or None, float(stream.average_rate or 0) or None
        # Decoding several frames at once is faster, but holds each one back, which a live source cannot afford.
        stream.thread_type = "SLICE" if self.live else "AUTO"
        # A damaged packet is held back, since as a file's last it would take the frames in the decoder down with it.
        held: list[Any] = []
        for packet in container.demux(stream):
            ready = [packet]
            if packet.size and not self.live:
                ready, held = (held, ready) if packet.is_corrupt else (held + ready, [])
            try:
                for each in ready:
                    yield from each.decode()
            except self._av.InvalidDataError:
                # A live stream that was joined midway, or lost a packet, recovers at its next key frame.
                if not self.live:
                    raise
        if held:
            raise InputError(f"{self._label}: the file is cut short, in the middle of a frame")


def video(
    source: str | int | os.PathLike[str],
    *,
    convert: str | None = None,
    matrix: str | None = None,
    range: str | None = None,
    demuxer: str | None = None,
    options: Mapping[str, str] | None = None,
    timeout: float | None = 10,
) -> Video:
    """The frames of a file, a URL, or a camera (an index or a device's path), as a source for `stream`.

    Planes go in as decoded, with their pitch, matrix and range; `matrix` and `range` override the video's tags.
    Pixel formats that no kernel reads are refused. `convert` names one that is read, such as "yuv420p" or "rgb24",
    and has every frame brought to it on the CPU. `demuxer` and `options` go to FFmpeg, as its `-f` and input
    options do. `timeout` bounds, in seconds, each wait for a camera or the network.

    Every frame has memory of its own, so `stream(..., copy=False)` is safe.
    """
    return Video(source, convert, matrix, range, demuxer, options, timeout)
