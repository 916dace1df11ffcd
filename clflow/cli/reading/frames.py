"""Opens the sources of `clflow stream`, and reads those that give frames."""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from clflow import limits, sources
from clflow.cli.options import parse_shape
from clflow.cli.reading import data_sets
from clflow.cli.reading.arrays import fill
from clflow.cli.reading.data_sets import DataSet
from clflow.errors import ClflowError, InputError
from clflow.frame import Frame, frame_planes
from clflow.inputs import Input
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS
from clflow.ir.tensor import COLORS, Array
from clflow.sources.pixel_formats import PIXEL_FORMATS, sample_bits, sample_dtype
from clflow.sources.videos import is_connected_to

_RAW_SUFFIXES = (".raw", ".bin", ".yuv", *(f".{format}" for format in (*YUV_FORMATS, *COLORS)))


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    size: str | None
    pixel_format: str | None
    matrix: str | None
    range: str | None
    transfer: str | None
    fps: float | None
    start: float | None
    end: float | None
    hardware: bool
    errors: Literal["raise", "skip"] | None
    upright: bool
    demuxer: str | None
    options: dict[str, str]
    timeout: float
    reconnect: bool
    recursive: bool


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
    def has_times(self) -> bool:
        return self._video is not None

    @property
    def total(self) -> int | None:
        return self._video.frames if self._video else self._length

    @property
    def rate(self) -> float | None:
        return self._video.rate if self._video else self._rate

    @property
    def skipped(self) -> int:
        return self._video.skipped if self._video else 0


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
    as_frame = partial(
        Frame,
        height=height,
        width=width,
        format=format,
        bits=sample_bits(given),
        matrix=options.matrix,
        range=range,
        transfer=options.transfer or "sdr",
    )
    frames = (as_frame(data.view(dtype)) for data in _chunks(path, nbytes, f"{width}x{height} {given}"))
    return FrameSource(frames, os.path.getsize(path) // nbytes if os.path.isfile(path) else None, options.fps)


def _video(given: str, options: SourceOptions) -> FrameSource:
    source: str | int = int(given) if given.isdecimal() and not os.path.isfile(given) else given
    if options.size:
        _size(options.size)
    # These are what a camera is asked for.
    wishes = {"video_size": options.size, "input_format": options.pixel_format}
    video = sources.video(
        "pipe:0" if given == "-" else source,
        fps=options.fps,
        start=options.start,
        end=options.end,
        hardware=options.hardware,
        errors=options.errors,
        transfer=options.transfer,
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
    return _video(given, options)
