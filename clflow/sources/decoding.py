"""Decodes a track in order, and tells its whole frames from those that damage has ruined."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from clflow.errors import InputError
from clflow.sources import truncation
from clflow.sources.timing import Clock, packets_from
from clflow.sources.tracks import FRAME_PER_PACKET, Track, pyav

if TYPE_CHECKING:
    import av

# MPEG-TS flags a packet up to this far before the place where its count of packets breaks.
_FLAG_LEAD = 3
_MOST_HELD = 8
_B_FRAME = 3
_log = logging.getLogger("clflow")


class _Damage(NamedTuple):
    cause: str
    # Whether every frame before it is known to be whole, and how many older frames the decoder still holds.
    follows_whole_frames: bool = False
    held: int = 0


def _checked(packets: Iterator[av.Packet]) -> Iterator[av.Packet | _Damage]:
    """Marks where the demuxer has found data missing. Just before a key frame, that is only a joint of two files."""
    suspects: list[av.Packet] = []
    for packet in packets:
        if suspects and packet.is_keyframe:
            yield from suspects
            suspects = []
        if not (suspects or packet.is_corrupt):
            yield packet
            continue
        suspects.append(packet)
        if len(suspects) > _FLAG_LEAD:
            yield _Damage("some of its data is missing", True)
            yield from suspects
            suspects = []
    if suspects:
        yield _Damage("the file is cut short, in the middle of a frame", True)
        yield from suspects


class Decoding:
    """Iterates over the whole frames and their times.

    Damage ruins each frame up to the next key frame. It raises InputError in their place, unless there is an `on_loss`
    to tell how many were lost.
    """

    def __init__(
        self, track: Track, live: bool = False, start: float | None = None, on_loss: Callable[[int], None] | None = None
    ) -> None:
        self._track, self._live, self._start, self._on_loss = track, live, start, on_loss
        self._clock, self._error = Clock(track), pyav().FFmpegError
        # A stream that was joined midway cannot be decoded before its first key frame, which is no damage.
        self._has_begun = False
        self._last: float | None = None

    def _decoded(self, packet: av.Packet | None) -> Iterator[av.VideoFrame | _Damage]:
        try:
            frames = self._track.decode(packet)
        except self._error as error:
            if isinstance(error, MemoryError):
                raise
            if self._has_begun:
                self._clock.note_failure()
                yield _Damage(f"it cannot be decoded: {error.strerror}", held=self._track.decoder.reorder_depth)
        else:
            yield from frames

    def _frames_and_damage(self) -> Iterator[av.VideoFrame | _Damage]:
        track, clock, awaits_key = self._track, self._clock, False
        for packet in _checked(packets_from(track, self._start)):
            if isinstance(packet, _Damage):
                yield from self._decoded(None)
                track.decoder.flush_buffers()
                awaits_key = True
                yield packet
            elif awaits_key and (packet.is_corrupt or not packet.is_keyframe):
                clock.missed += 1
            else:
                awaits_key = False
                self._has_begun |= packet.is_keyframe
                if self._has_begun:
                    clock.note(packet)
                yield from self._decoded(packet)
        yield from self._decoded(None)

    def _ending(self, is_interlaced: bool) -> _Damage | None:
        """What is wrong with the end of a file."""
        track, clock = self._track, self._clock
        if truncation.lacks_bytes(track):
            return _Damage("the file is cut short", True)
        # PyAV says nothing of an error among the last frames, and gives only those before it.
        if clock.pending and track.codec in FRAME_PER_PACKET and not (is_interlaced or clock.goes_by_order):
            return _Damage("its last frames cannot be decoded")
        if claimed := truncation.overstated_duration(track):
            label = track.place.label
            _log.warning("%s: it may be cut short: it ends after %.2f of its %.2f seconds", label, track.end, claimed)
        return None

    def _report(self, damage: _Damage) -> None:
        place = "at its start" if self._last is None else f"after {self._last:.2f} seconds"
        message = f"{self._track.place.label}: {damage.cause}, {place}"
        if self._on_loss is None:
            raise InputError(f"{message}; errors='skip' or --errors skip would go on without those frames")
        _log.warning("%s; skipping to the next key frame", message)

    def _release(self, held: deque[tuple[av.VideoFrame, float]], keep: int) -> Iterator[tuple[av.VideoFrame, float]]:
        while len(held) > keep:
            self._last = held[0][1]
            yield held.popleft()

    def __iter__(self) -> Iterator[tuple[av.VideoFrame, float]]:
        track, clock = self._track, self._clock
        # A B-frame is made from a frame that comes after it, so it waits here until that one has proved whole.
        held: deque[tuple[av.VideoFrame, float]] = deque()
        is_ruined = is_interlaced = False
        stale = 0

        def lose(frames: int) -> None:
            if self._on_loss:
                self._on_loss(frames + clock.missed)
            clock.missed = 0

        for each in self._frames_and_damage():
            damage = each if isinstance(each, _Damage) else None
            if not isinstance(each, _Damage):
                held.append((each, clock.time_of(each)))
                is_interlaced, stale = each.interlaced_frame, stale - 1
                if each.is_corrupt and not self._has_begun:
                    held.clear()
                    continue
                if each.is_corrupt:
                    damage = _Damage("a frame is damaged or incomplete")
                elif not is_ruined:
                    clock.missed = 0
                elif each.key_frame and stale < 0:
                    is_ruined = False
                    lose(0)
            if damage:
                if damage.follows_whole_frames:
                    yield from self._release(held, 0)
                if not is_ruined:
                    self._report(damage)
                is_ruined, stale = True, damage.held
            if is_ruined:
                lose(len(held))
                held.clear()
            elif held:
                self._has_begun = True
                waits = held[-1][0].pict_type == _B_FRAME and not self._live and track.decoder.has_b_frames
                yield from self._release(held, _MOST_HELD if waits else 0)
        yield from self._release(held, 0)
        if not (is_ruined or self._live) and (damage := self._ending(is_interlaced)):
            self._report(damage)
            is_ruined = True
        if is_ruined:
            lose(len(clock.pending))
