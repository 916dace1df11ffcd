"""Counts a video file's frames, and decodes those of given numbers: by seeking if it can, and otherwise in order."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from clflow.errors import InputError
from clflow.sources import tracks
from clflow.sources.decoding import Decoding
from clflow.sources.timeline import Irregular, Timeline
from clflow.sources.tracks import Place, Track
from clflow.util.workers import cores

if TYPE_CHECKING:
    import av

T = TypeVar("T")
# Each has a file open and holds about ten frames, and one for each thread.
# One in hardware is also slow to set up.
_MOST_DECODERS, _MOST_IN_HARDWARE = 8, 3
_MOST_THREADS = 24


class Contents:
    """What is known of a file. That is a timeline to seek by, or else the time of every frame."""

    def __init__(self, track: Track, in_order: bool) -> None:
        self.tick, self._origin = track.tick, track.origin
        self.timeline = None if in_order else Timeline(track)
        self._times = [seconds for *_, seconds in _in_order(track)] if in_order else []
        self.count = self.timeline.count if self.timeline else len(self._times)
        if not self.count:
            raise InputError(f"{track.place.label}: the video has no frames")
        self.rate = track.rate or 0.0

    def times(self, track: Track, indices: Sequence[int]) -> list[float]:
        if self.timeline is None:
            return [self._times[index] for index in indices]
        return [self.timeline.stamp(track, index) / track.ticks_a_second - self._origin for index in indices]

    def frames(self, track: Track, indices: Sequence[int]) -> list[tuple[av.VideoFrame, float]]:
        """Each comes with its aspect."""
        if self.timeline:
            found = _by_seeking(track, self.timeline, indices)
            return [found[self.timeline.stamp(track, index)] for index in indices]
        wanted = set(indices)
        frames = itertools.islice(_in_order(track), max(wanted) + 1)
        found = {index: (frame, aspect) for index, (frame, aspect, _) in enumerate(frames) if index in wanted}
        if len(found) < len(wanted):
            raise InputError(f"{track.place.label}: the file has changed since its frames were counted")
        return [found[index] for index in indices]


def _in_order(track: Track) -> Iterator[tuple[av.VideoFrame, float, float]]:
    """Each frame, its aspect and its time. The file is opened afresh, as not every demuxer can go back to its start."""
    with tracks.opened(track.place) as own:
        own.start_decoder()
        for frame, seconds in Decoding(own):
            yield frame, own.aspect, seconds


def _by_seeking(track: Track, timeline: Timeline, indices: Sequence[int]) -> dict[int, tuple[av.VideoFrame, float]]:
    """Decoders work side by side, each on one stretch after another."""
    stretches = sorted(timeline.stretches(track, indices).items(), key=lambda stretch: timeline.length(*stretch))
    decoders = min(len(stretches), cores(), _MOST_IN_HARDWARE if track.decoder.is_hwaccel else _MOST_DECODERS)
    # A frame that is skipped takes a thread's turn too, so a lone decoder needs many threads to keep the cores busy.
    threads = min((6 if decoders == 1 else 2) * cores() // decoders, _MOST_THREADS)
    found: dict[int, tuple[av.VideoFrame, float]] = {}

    def work(lent: Track | None) -> None:
        try:
            with (
                contextlib.nullcontext(lent) if lent else tracks.opened(track.place, to_seek=True, quietly=True) as own
            ):
                own.start_decoder(threads=threads)
                while stretch := _next(stretches):
                    found.update({at: (frame, own.aspect) for at, frame in timeline.decode(own, *stretch).items()})
        finally:
            # After an error, the others have no need to go on.
            stretches.clear()

    with ThreadPoolExecutor(decoders, "clflow-clip") as pool:
        others = [pool.submit(work, None) for _ in range(decoders - 1)]
        work(track)
    for other in others:
        other.result()
    return found


def _next(stack: list[T]) -> T | None:
    try:
        return stack.pop()
    except IndexError:
        return None


class ClipFile:
    """It keeps the file open only during a call, and may be shared among threads."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._contents: Contents | None = None

    def contents(self) -> Contents:
        return self._contents or self.read(lambda contents, _: contents)

    def read(self, work: Callable[[Contents, Track], T]) -> T:
        """Call `work` on the open file. If seeking proves unsound, it is called again, for decoding in order."""
        error = tracks.pyav().FFmpegError
        try:
            with tracks.opened(self.place, to_seek=True) as track:
                if self._contents is None or self._contents.timeline:
                    with contextlib.suppress(Irregular, error):
                        self._contents = self._contents or Contents(track, in_order=False)
                        return work(self._contents, track)
                    self._contents = Contents(track, in_order=True)
                return work(self._contents, track)
        except error as cause:
            raise InputError(f"{self.place.label}: cannot read it as video: {cause.strerror}") from None
