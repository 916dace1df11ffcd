"""Clips: some frames of a video, or a list of frames or pictures, as one input with an axis T."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import IO, Any

import numpy as np

from clflow.errors import InputError
from clflow.frame import Frame, Frames, is_sideways
from clflow.inputs import Input, takes_clips
from clflow.ir.tensor import Array
from clflow.sampling import FrameSampling
from clflow.sources import pictures
from clflow.sources.clip_files import ClipFile, Contents
from clflow.sources.decoded import Reading, as_frame, described, is_video_frame
from clflow.sources.hardware import checked_choice
from clflow.sources.timing import Selection
from clflow.sources.tracks import Place, Track, pyav
from clflow.util import tensors
from clflow.util.workers import cores

# The most frames in a clip. That many of 1080p take 200 GB.
MOST_FRAMES = 1 << 16


def _whole(name: str, value: Any, low: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= MOST_FRAMES:
        raise InputError(f"{name} must be a whole number from {low} to {MOST_FRAMES:,}, not {value!r}")
    return number


def _checked_indices(indices: Iterable[int]) -> tuple[int, ...]:
    try:
        found = tuple(map(operator.index, indices))
    except TypeError:
        raise InputError("indices must be a list of whole numbers") from None
    _whole("the number of indices", len(found), 1)
    return found


def _evenly(indices: Sequence[int], count: int) -> list[int]:
    return [indices[round(place)] for place in np.linspace(0, len(indices) - 1, count).tolist()]


class Clip:
    """Some frames of a video file. The file is first read when one of its facts is asked for, or a run takes it.

    `indices` and `times` are those of the frames taken. `count`, `rate` (per second) and `duration` are the whole
    file's. `height` and `width` are those that a pipeline sees.
    """

    def __init__(
        self,
        file: ClipFile,
        reading: Reading,
        frames: int | None,
        fps: float | None,
        indices: tuple[int, ...] | None,
        max_frames: int | None,
    ) -> None:
        self._file, self._reading = file, reading
        self._frames, self._fps, self._indices, self._max_frames = frames, fps, indices, max_frames

    def __repr__(self) -> str:
        return f"<Clip of {self._file.place.label}>"

    @property
    def is_sampled(self) -> bool:
        """Whether it says which frames to take. If not, an input's `sampling` does, and otherwise all are taken."""
        return bool(self._frames or self._fps or self._indices)

    @property
    def count(self) -> int:
        return self._file.contents().count

    @property
    def rate(self) -> float:
        return self._file.contents().rate

    @property
    def duration(self) -> float:
        return self.count / self.rate if self.rate else 0.0

    @property
    def height(self) -> int:
        return self._size[0]

    @property
    def width(self) -> int:
        return self._size[1]

    @cached_property
    def _size(self) -> tuple[int, int]:
        first = self.take([0]).decoded()
        return (first.width, first.height) if is_sideways(first.orientation) else (first.height, first.width)

    @property
    def indices(self) -> tuple[int, ...]:
        return self._file.read(self._chosen) if self._fps else self._chosen(self._file.contents(), None)

    @property
    def times(self) -> tuple[float, ...]:
        return tuple(self._file.read(lambda contents, track: contents.times(track, self._chosen(contents, track))))

    def take(self, indices: Iterable[int]) -> Clip:
        """These frames of the same file."""
        return Clip(self._file, self._reading, None, None, _checked_indices(indices), None)

    def _chosen(
        self, contents: Contents, track: Track | None, sampling: FrameSampling | None = None
    ) -> tuple[int, ...]:
        count = contents.count
        chosen: Sequence[int] = range(count)
        if self._indices:
            if (outside := next((each for each in self._indices if not -count <= each < count), None)) is not None:
                raise InputError(f"{self._file.place.label}: it has no frame {outside:,}, as it has {count:,} in all")
            chosen = [each % count for each in self._indices]
        elif self._frames:
            chosen = _evenly(chosen, self._frames)
        elif self._fps:
            assert track is not None
            selection, times = Selection(self._fps), contents.times(track, chosen)
            chosen = [index for index, seconds in enumerate(times) if selection.takes(seconds, contents.tick)]
        elif sampling:
            chosen = sampling.indices(count, contents.rate)
        return tuple(
            _evenly(chosen, self._max_frames) if self._max_frames and len(chosen) > self._max_frames else chosen
        )

    def decoded(self, sampling: FrameSampling | None = None) -> Frames:
        """Decode the frames now, on this thread and its helpers. The result is an input too, for any number of runs."""

        def decode(contents: Contents, track: Track) -> list[Any]:
            indices = self._chosen(contents, track, sampling)
            if len(indices) > MOST_FRAMES:
                raise InputError(f"a clip of {len(indices):,} frames is past the limit of {MOST_FRAMES:,}")
            return [
                (*each, time) for each, time in zip(contents.frames(track, indices), contents.times(track, indices))
            ]

        found, reading = self._file.read(decode), self._reading
        # Broadcasts switch between interlaced and progressive, while one kernel reads all of a clip alike.
        if (
            len({(each.format.name, each.interlaced_frame, each.colorspace, each.color_range) for each, *_ in found})
            > 1
        ):
            reading = reading._replace(as_rgb=True)
        return _stacked([described(frame, reading, seconds, aspect) for frame, aspect, seconds in found])


def clip(
    source: str | os.PathLike[str] | bytes | IO[bytes],
    frames: int | None = None,
    fps: float | None = None,
    indices: Iterable[int] | None = None,
    max_frames: int | None = None,
    hardware: bool | str = False,
    *,
    upright: bool = True,
    matrix: str | None = None,
    range: str | None = None,
    transfer: str | None = None,
) -> Clip:
    """Some frames of a video file, or of its bytes, as one input with an axis T. Only what they need is decoded.

    Give at most one of three: `frames` spreads that many evenly from the first to the last, `fps` takes the first at or
    after each multiple of 1/fps, and `indices` names them. If that comes to more than `max_frames`, that many of them
    are kept, evenly. The other arguments are as for `video`.
    """
    pyav()
    if sum(each is not None for each in (frames, fps, indices)) > 1:
        raise InputError("give at most one of frames, fps and indices")
    address: str | bytes
    if isinstance(source, str | os.PathLike):
        if not os.path.isfile(source):
            raise InputError(f"{os.fspath(source)}: no such file")
        address, label = os.path.abspath(source), os.fspath(source)
    else:
        address, label = _bytes(source), "the video"
    return Clip(
        ClipFile(Place(address, label, hardware=checked_choice(hardware))),
        Reading.checked(matrix, range, transfer, upright),
        None if frames is None else _whole("frames", frames, 1),
        Selection(fps).fps,
        None if indices is None else _checked_indices(indices),
        None if max_frames is None else _whole("max_frames", max_frames, 1),
    )


def _bytes(source: Any) -> bytes:
    data = source.read() if hasattr(source, "read") else source
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"a clip comes from a path, bytes or a binary file, not {type(data).__name__}")
    return bytes(data)


def _stacked(frames: Sequence[Frame]) -> Frames:
    first = frames[0]
    return Frames(tuple(frames), height=first.height, width=first.width, orientation=first.orientation)


def _is_frame(value: object) -> bool:
    return is_video_frame(value) or (isinstance(value, Frame) and not isinstance(value, Frames))


def _frame_layout(spec: Input) -> str:
    return (spec.layout or "").replace("T", "").replace("N", "")


def is_clip(value: object, spec: Input) -> bool:
    """Whether it is one item, for `for_input` to read. A list is, if it holds single pictures for an input with T."""
    if not (isinstance(value, list | tuple) and value and spec.layout and takes_clips(spec)):
        return isinstance(value, Clip)
    first = value[0]
    return (
        _is_frame(first) or pictures.is_picture(first) or len(getattr(first, "shape", ())) == len(_frame_layout(spec))
    )


def are_clips(value: object, spec: Input) -> bool:
    """Whether it is a batch of them, which may be a list of lists."""
    return isinstance(value, list | tuple) and bool(value) and is_clip(value[0], spec)


def _arrays(items: Sequence[Any], spec: Input) -> Array:
    """Pictures are decoded side by side."""
    layout, letters = spec.layout or "", _frame_layout(spec)
    one = spec.model_copy(update={"layout": letters, "shape": None})

    def read(number: int, item: Any) -> Array:
        try:
            if pictures.is_picture(item):
                return pictures.for_input(item, one)
            return tensors.as_array(item) if tensors.is_tensor(item) else np.asarray(item)
        except (InputError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"frame {number} of the clip: {error}") from None

    with ThreadPoolExecutor(cores(), "clflow-clip") as pool:
        arrays = list((pool.map if any(map(pictures.is_picture, items)) else map)(read, range(len(items)), items))
    for number, array in enumerate(arrays):
        if (array.shape, array.dtype) != (arrays[0].shape, arrays[0].dtype):
            raise InputError(
                f"frame {number} of the clip is {array.dtype}{list(array.shape)}, "
                f"but frame 0 is {arrays[0].dtype}{list(arrays[0].shape)}"
            )
    stacked = np.moveaxis(np.stack(arrays), 0, layout.replace("N", "").index("T"))
    return np.expand_dims(stacked, layout.index("N")) if "N" in layout else stacked


def for_input(value: Any, spec: Input) -> Frames | Array:
    """A value of which `is_clip` holds, decoded. It blocks."""
    if isinstance(value, Clip):
        return value.decoded(spec.sampling)
    frames = sum(map(_is_frame, value))
    if 0 < frames < len(value):
        raise InputError("a clip holds frames, or pictures and arrays, but not both")
    if frames:
        return _stacked([as_frame(each) if is_video_frame(each) else each for each in value])
    return _arrays(value, spec)
