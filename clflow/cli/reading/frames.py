"""Opens the sources of `clflow stream`, and reads those that give frames."""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from clflow import limits, sources
from clflow.cli.options import parse_shape
from clflow.cli.reading import camera, data_sets
from clflow.cli.reading.arrays import fill
from clflow.cli.reading.data_sets import DataSet
from clflow.errors import ClflowError, InputError
from clflow.frame import Frame, frame_planes, unpack
from clflow.inputs import Input
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS
from clflow.ir.tensor import COLORS, Array
from clflow.pipeline.model import Pipeline
from clflow.sources.decoded import PIXEL_FORMATS, sample_dtype
from clflow.sources.videos import is_connected_to

_CONVERTED = {"p010": "p010le", "i422": "yuv422p", "nv16": "yuv422p", "i444": "yuv444p"}
_RAW_SUFFIXES = (".raw", ".bin", ".yuv", *(f".{format}" for format in (*YUV_FORMATS, *COLORS)))


@dataclass(frozen=True)
class SourceOptions:
    size: str | None = None
    pixel_format: str | None = None
    matrix: str | None = None
    range: str | None = None
    convert: bool = False
    demuxer: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    timeout: float = 10
    upright: bool = False
    reconnect: bool = False
    recursive: bool = False
    fps: float | None = None


class FrameSource:
    """Nothing is opened before the first frame is asked for. A `video` knows its length and its rate from then on."""

    def __init__(
        self,
        frames: Iterator[Frame],
        length: int | None,
        rate: float | None,
        video: sources.Video | None = None,
        is_http: bool = False,
    ) -> None:
        self._frames, self._length, self._rate, self._video, self._is_http = frames, length, rate, video, is_http
        self._first: list[Frame] = []
        self._error: ClflowError | None = None

    def __iter__(self) -> Iterator[Frame]:
        if self._error:
            raise self._error
        while self._first:
            yield self._first.pop()
        yield from self._frames

    def is_live(self) -> bool:
        """Over HTTP, only the server's answer tells a camera from a file, so this may wait for the first frame."""
        if self._video is None:
            return False
        if self._is_http and not self._video.live:
            try:
                self._first += itertools.islice(self._frames, 1)
            except ClflowError as error:
                self._error = error
        return self._video.live

    @property
    def total(self) -> int | None:
        return self._video.frames if self._video else self._length

    @property
    def rate(self) -> float | None:
        return self._video.rate if self._video else self._rate

    @property
    def skipped(self) -> int:
        return getattr(self._video, "skipped", 0)


def _size(text: str) -> tuple[int, int]:
    """Height and width, from FFmpeg's order."""
    size = parse_shape(text)
    if len(size) != 2 or not all(1 <= side <= limits.IMAGE_SIDE for side in size):
        raise InputError(f"--size is WIDTHxHEIGHT, each from 1 to {limits.IMAGE_SIDE:,}, not {text}")
    return size[1], size[0]


def _chunks(path: str, nbytes: int, what: str) -> Iterator[Array]:
    label = "standard input" if path == "-" else path
    try:
        # Unbuffered, since Python aborts at exit if a thread is blocked inside a buffered file.
        with open(sys.stdin.fileno() if path == "-" else path, "rb", 0, closefd=path != "-") as file:
            for count in itertools.count():
                data = np.empty(nbytes, np.uint8)
                if not (read := fill(file, data)):
                    return
                if read < nbytes:
                    raise InputError(
                        f"{label} ended {read:,} bytes into frame {count:,}, but {what} takes {nbytes:,}; "
                        "check --size and --pixel-format"
                    )
                yield data
    except OSError as error:
        raise InputError(f"{label}: {error.strerror}") from None


def _raw(path: str, spec: Input, options: SourceOptions) -> FrameSource:
    given = (options.pixel_format or spec.format or "").lower()
    format = PIXEL_FORMATS.get(given, given)
    if format not in (*YUV_FORMATS, *COLORS):
        known = ", ".join(dict.fromkeys((*YUV_FORMATS, *COLORS, *PIXEL_FORMATS)))
        raise InputError(f"raw frames need a --pixel-format among {known}" + f", not {given}" * bool(given))
    if options.size is None:
        raise InputError(
            "raw frames need their size, such as --size 1920x1080; encoded video needs a --demuxer, such as mpegts"
        )
    height, width = _size(options.size)
    dtype = sample_dtype(given)
    if format == "p010" or (given in BAYER_FORMATS and spec.format in BAYER_FORMATS and spec.dtype == "uint16"):
        dtype = np.dtype("<u2")
    nbytes = sum(map(math.prod, frame_planes(format, height, width))) * dtype.itemsize
    range = options.range or ("full" if given.startswith("yuvj") else None)
    frames = (
        Frame(data.view(dtype), height=height, width=width, format=format, matrix=options.matrix, range=range)
        for data in _chunks(path, nbytes, f"{width}x{height} {given}")
    )
    return FrameSource(frames, os.path.getsize(path) // nbytes if os.path.isfile(path) else None, options.fps)


def _video(given: str, spec: Input, options: SourceOptions) -> FrameSource:
    source: str | int = int(given) if given.isdecimal() and not os.path.isfile(given) else given
    if options.size:
        _size(options.size)
    # These are what a camera is asked for.
    wishes = {"video_size": options.size, "input_format": options.pixel_format}
    # A video for a Bayer input comes as RGB, and is then made a mosaic as a picture is.
    is_yuv = spec.format in YUV_FORMATS and spec.format not in BAYER_FORMATS
    convert = _CONVERTED.get(str(spec.format), "yuv420p") if is_yuv else "rgb24"
    video = sources.video(
        "pipe:0" if given == "-" else source,
        convert=convert if options.convert else None,
        matrix=options.matrix,
        range=options.range,
        demuxer=options.demuxer,
        options={key: value for key, value in wishes.items() if value} | options.options,
        timeout=options.timeout,
        upright=options.upright,
        reconnect=options.reconnect and is_connected_to(source, options.demuxer),
    )
    return FrameSource(iter(video), None, None, video, is_http=given.lower().startswith(("http://", "https://")))


def open_source(given: str, spec: Input, options: SourceOptions, outputs: Collection[str]) -> DataSet | FrameSource:
    """`outputs` are the files that the command will write."""
    path = Path(given)
    if os.path.isdir(given):
        return data_sets.folder(given, options.recursive, outputs)
    is_file, is_raw = os.path.isfile(given), given == "-" or path.suffix.lower() in _RAW_SUFFIXES
    if is_file and not (is_raw or options.demuxer) and (found := data_sets.open_file(given)):
        return found
    stored = given == "-" or is_file or ("://" not in given and path.is_fifo())
    if stored and not options.demuxer and (is_raw or options.size):
        return _raw(given, spec, options)
    return _video(given, spec, options)


def _as_image(frame: Frame) -> Image.Image:
    """An RGB, BGR or grey frame, as it is stored."""
    signature, (data,) = unpack(frame, None)
    assert signature.frame is not None
    letters, (offset,), (pitch,) = COLORS[signature.frame.format], signature.frame.offsets, signature.frame.pitches
    pixels = np.ndarray((frame.height, frame.width, len(letters)), np.uint8, data, offset, (pitch, len(letters), 1))
    in_order = [letters.index(letter) for letter in "RGBA" if letter in letters]
    return Image.fromarray(pixels[..., in_order or 0])


def for_input(frame: Frame, pipeline: Pipeline, name: str) -> Frame:
    if frame.format in COLORS and pipeline.inputs[name].format in YUV_FORMATS:
        return camera.photographed(_as_image(frame), pipeline, name, frame.orientation)
    return frame
