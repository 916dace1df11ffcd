"""Encodes one output of a stream as H.264, with PyAV."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import numpy as np

from clflow.cli.reading.camera import pinned
from clflow.cli.writing.outputs import Target, output_types, pixel_aspect
from clflow.cli.writing.preview import history, picture
from clflow.errors import ClflowError, InputError
from clflow.frame import Frame
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS
from clflow.pipeline.model import Pipeline
from clflow.result import Result
from clflow.stages import ConvertColor

try:
    import av
except ImportError:
    raise ClflowError("writing video needs PyAV: pip install 'clflow[video]'") from None

_PIXEL_FORMATS = {"nv12": "nv12", "i420": "yuv420p", "yuyv": "yuyv422"}
# By ITU-T H.273, which FFmpeg follows for matrices.
_MATRIX_CODES = {"bt709": 1, "bt601": 6, "bt2020": 9}
_RANGE_CODES = {"limited": 1, "full": 2}
_YUV = tuple(format for format in YUV_FORMATS if format not in BAYER_FORMATS)
_TICKS, _DEFAULT_RATE = 90_000, 25
# An MP4 is written in fragments, which can be played if it is never closed. Closing makes an ordinary file of it.
_IN_FRAGMENTS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "1000000"}
_QUALITY = {"crf": "18", "preset": "veryfast"}


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise OSError(error.strerror) from None


class VideoFile:
    """An output that the pipeline has made YUV is encoded as it is. Any other is shown as in a picture, in BT.709."""

    def __init__(self, target: Target, pipeline: Pipeline, rate: float | None) -> None:
        self._path, self._name, self._pipeline = target.path, target.names[0], pipeline
        self._rate = Fraction(rate or _DEFAULT_RATE).limit_denominator(1001)
        self._step = round(_TICKS / self._rate)
        stages, source = history(pipeline, self._name)
        last = stages[0] if stages else None
        self._to_yuv = last if isinstance(last, ConvertColor) and last.to in _PIXEL_FORMATS else None
        self._takes_frames_tags = len(stages) == 1 and pipeline.inputs[source].format in (None, *_YUV)
        self._container: Any = None
        self._stream: Any = None
        # What is added to the source's times, and the last frame's time, in ticks.
        self._offset, self._last = 0, -self._step

    def _colours(self, stage: ConvertColor, source: Frame | None) -> tuple[str, str]:
        """The matrix and the range that the stage has used: its own, or else those of the frame that it read."""
        matrix, range = None, None
        if self._takes_frames_tags and (source is None or source.format in _YUV):
            matrix, range = (source.matrix, source.range) if source else pinned(self._pipeline)
        return (
            matrix or "bt601" if stage.matrix == "auto" else stage.matrix,
            range or "limited" if stage.range == "auto" else stage.range,
        )

    def _frame(self, result: Result, source: Frame | None) -> Any:
        array = result[self._name]
        if stage := self._to_yuv:
            rank = 3 if stage.to == "yuyv" else 2
            if array.size != np.prod(array.shape[-rank:]):
                raise InputError(f"-o {self._path}: output {self._name!r} holds several YUV frames for each one read")
            matrix, range = self._colours(stage, source)
            frame = av.VideoFrame.from_ndarray(array.reshape(array.shape[-rank:]), _PIXEL_FORMATS[stage.to])
            frame.colorspace, frame.color_range = _MATRIX_CODES[matrix], _RANGE_CODES[range]
            return frame.reformat(format="yuv422p") if stage.to == "yuyv" else frame
        rgb = np.asarray(picture(array, output_types(result)[self._name], self._pipeline, self._name).convert("RGB"))
        # Most players take only 4:2:0, which has even sides.
        rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(
            format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        frame.colorspace, frame.color_range = _MATRIX_CODES["bt709"], _RANGE_CODES["limited"]
        return frame

    def _open(self, like: Any, aspect: float) -> None:
        options = {} if os.fspath(self._path).lower().endswith(".mkv") else _IN_FRAGMENTS
        # An absolute path keeps FFmpeg from taking "12:30.mp4" for a protocol.
        self._container = av.open(os.path.abspath(self._path), "w", container_options=options)
        self._stream = self._container.add_stream("libx264", self._rate, _QUALITY)
        encoder = self._stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = like.width, like.height, like.format.name
        encoder.colorspace, encoder.color_range = like.colorspace, like.color_range
        encoder.sample_aspect_ratio = Fraction(aspect).limit_denominator(1 << 12)
        encoder.time_base, encoder.thread_type = Fraction(1, _TICKS), "AUTO"

    def _time(self, seconds: float) -> int:
        """The file starts at 0, and goes on where a source's times start again."""
        ticks = round(seconds * _TICKS)
        if self._last < 0 or ticks + self._offset <= self._last:
            self._offset = self._last + self._step - ticks
        self._last = ticks + self._offset
        return self._last

    def add(self, result: Result, source: Frame | None) -> None:
        with _as_os_error():
            frame = self._frame(result, source)
            if self._container is None:
                self._open(frame, pixel_aspect(result, self._name))
            encoder = self._stream.codec_context
            if any(
                getattr(frame, field) != getattr(encoder, field)
                for field in ("width", "height", "colorspace", "color_range")
            ):
                raise InputError(
                    f"-o {self._path}: frame {result.index:,} differs from the first in size or colour tags; "
                    "a video needs a pipeline that settles those"
                )
            seconds = getattr(source, "time", None)
            frame.pts = self._time(float(result.index / self._rate) if seconds is None else seconds)
            frame.time_base = encoder.time_base
            self._mux(frame)

    def _mux(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            # The last frame has no next one to take its length from.
            packet.duration = self._step
            self._container.mux(packet)

    def close(self) -> None:
        if self._stream is not None:
            with _as_os_error(), self._container:
                self._mux(None)
