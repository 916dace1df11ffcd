"""The sources of `clflow stream`, and how their frames are brought to a pipeline's input."""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clflow import limits, sources, stages
from clflow.cli import pictures
from clflow.cli.arrays import fill
from clflow.cli.inputs import files_in, read_file
from clflow.cli.messages import note
from clflow.cli.options import parse_shape
from clflow.errors import InputError
from clflow.frame import Frame, unpack
from clflow.inputs import Input
from clflow.pipeline import Pipeline
from clflow.signature import YUV_FORMATS, plane_shapes
from clflow.tensor import COLORS, Array, split_layout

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


@dataclass
class Source:
    """Nothing is opened before the first item is asked for. `video` knows its length from then on."""

    items: Iterator[Any]
    length: int | None = None
    video: sources.Video | None = None

    @property
    def live(self) -> bool:
        return bool(self.video and self.video.live)

    @property
    def total(self) -> int | None:
        return self.video.frames if self.video else self.length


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


def _raw(path: str, spec: Input, options: SourceOptions) -> Source:
    given = (options.pixel_format or spec.format or "").lower()
    format = sources.PIXEL_FORMATS.get(given, given)
    if format not in (*YUV_FORMATS, *COLORS):
        known = ", ".join(dict.fromkeys((*YUV_FORMATS, *COLORS, *sources.PIXEL_FORMATS)))
        raise InputError(f"raw frames need a --pixel-format among {known}" + f", not {given}" * bool(given))
    if options.size is None:
        raise InputError(
            "raw frames need their size, such as --size 1920x1080; encoded video needs a --demuxer, such as mpegts"
        )
    height, width = _size(options.size)
    shapes = [(height, width, len(COLORS[format]))] if format in COLORS else plane_shapes(format, height, width)
    nbytes = sum(map(math.prod, shapes)) * (2 if format == "p010" else 1)
    range = options.range or ("full" if given.startswith("yuvj") else None)
    frames = (
        Frame(data, height=height, width=width, format=format, matrix=options.matrix, range=range)
        for data in _chunks(path, nbytes, f"{width}x{height} {given}")
    )
    return Source(frames, os.path.getsize(path) // nbytes if os.path.isfile(path) else None)


def _video(given: str, spec: Input, options: SourceOptions) -> Source:
    source: str | int = int(given) if given.isdecimal() and not os.path.isfile(given) else given
    if options.size:
        _size(options.size)
    # These are what a camera is asked for.
    wishes = {"video_size": options.size, "input_format": options.pixel_format}
    convert = "p010le" if spec.format == "p010" else "yuv420p" if spec.format in YUV_FORMATS else "rgb24"
    video = sources.video(
        "pipe:0" if given == "-" else source,
        convert=convert if options.convert else None,
        matrix=options.matrix,
        range=options.range,
        demuxer=options.demuxer,
        options={key: value for key, value in wishes.items() if value} | options.options,
        timeout=options.timeout,
    )
    return Source(iter(video), video=video)


def open_source(given: str, pipeline: Pipeline, name: str, options: SourceOptions) -> Source:
    path, spec = Path(given), pipeline.inputs[name]
    if os.path.isdir(given) or (path.suffix.lower() in pictures.SUFFIXES - {".gif"} and os.path.isfile(given)):
        files = files_in(path) if path.is_dir() else [path]
        return Source((read_file(str(file), pipeline, name) for file in files), len(files))
    stored = given == "-" or os.path.isfile(given) or ("://" not in given and path.is_fifo())
    if stored and not options.demuxer and (given == "-" or options.size or path.suffix.lower() in _RAW_SUFFIXES):
        return _raw(given, spec, options)
    return _video(given, spec, options)


def _fed_yuv(pipeline: Pipeline, name: str, format: str) -> tuple[Pipeline, str]:
    """The pipeline behind stages that make its input from YUV, which fuse with its own; and its new input's name."""
    spec, (color, layout) = pipeline.inputs[name], pictures.arrangement(pipeline, name, "rgb")
    source = f"{name[:100]} as {format}"
    steps: list[stages.Stage] = [stages.ConvertColor.model_validate({"to": color, "input": source})]
    own = "uint16" if format == "p010" else "uint8"
    if {own, spec.dtype} == {"uint8", "uint16"}:
        steps.append(stages.Normalize.model_validate({"scale": 257 if own == "uint8" else 1 / 257}))
    if spec.dtype not in (None, own):
        steps.append(stages.Cast.model_validate({"dtype": spec.dtype}))
    if layout == "HW":
        steps.append(stages.Rearrange.model_validate({"pattern": "h w c -> h (w c)", "layout": layout}))
    elif layout != "HWC":
        steps.append(stages.ToLayout.model_validate({"layout": layout}))
    steps[-1] = steps[-1].model_copy(update={"name": name})
    others = {other: spec for other, spec in pipeline.inputs.items() if other != name}
    inputs = {source: Input.model_validate({"format": format}), **others}
    return Pipeline(inputs=inputs, stages=(*steps, *pipeline.stages), outputs=pipeline.outputs), source


def _check_size(frame: Frame, pipeline: Pipeline, name: str) -> None:
    """The input's declared sides, which no longer guard it once it is a stage."""
    layout = pictures.arrangement(pipeline, name, "rgb")[1]
    shape = pipeline.inputs[name].shape or ()
    sides = dict(zip(split_layout(layout)[0], shape))
    for letter, side in (("H", frame.height), ("W", frame.width)):
        if isinstance(sides.get(letter), int) and sides[letter] != side:
            raise InputError(
                f"input {name!r} takes shape {list(shape)}, but the frame is {frame.height} high and {frame.width} wide"
            )


def adapt(items: Iterator[Any], pipeline: Pipeline, name: str) -> tuple[Pipeline, Iterator[dict[str, Any]]]:
    """Wait for the first item, and give the pipeline that suits it, with the inputs that each item makes."""
    first = next(items, None)
    if first is None:
        raise InputError("the source has no frames")
    if isinstance(first, sources.DecodedFrame) and first.rotation:
        note(f"players turn this video {first.rotation} degrees clockwise; a `rotate` stage does the same")
    adapted, key = pipeline, name
    if isinstance(first, Frame) and first.format in YUV_FORMATS and pipeline.inputs[name].format not in YUV_FORMATS:
        adapted, key = _fed_yuv(pipeline, name, first.format)

    def fitted(item: Any) -> dict[str, Any]:
        if isinstance(item, Frame) and item.format in COLORS:
            item = pictures.fit(unpack(item, None)[1][0], adapted, key, item.format)
        if isinstance(item, Frame) and adapted is not pipeline:
            _check_size(item, pipeline, name)
        return {key: item}

    return adapted, map(fitted, itertools.chain([first], items))
