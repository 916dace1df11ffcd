"""Decodes a track in order, and tells its whole frames from those that damage has ruined."""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from clflow.errors import InputError
from clflow.sources import truncation
from clflow.sources.timing import Clock, packets_from
from clflow.sources.tracks import FRAME_PER_PACKET, Track, pyav

if TYPE_CHECKING:
    import av

_MISSING = "some of its data is missing"
_MOST_HELD = 8
_B_FRAME = 3
_MOST_KEPT_BYTES = 32 << 20
_log = logging.getLogger("clflow")


class _Damage(NamedTuple):
    cause: str
    # The packets that were kept from the decoder. If there are any, each frame before them is whole.
    packets: int = 0
    # How many frames from before it the decoder still holds. A key frame among them mends nothing.
    held: int = 0


def _checked(track: Track, packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any] | _Damage]:
    """Puts damage in the place of the packets in which the demuxer has found data missing."""
    for packet in packets:
        if not packet.is_corrupt:
            yield packet
        elif track.demuxer != "mpegts" or not (following := list(itertools.islice(packets, 2))):
            cause = "the file is cut short, in the middle of a frame" if track.place.size and packet.size else _MISSING
            yield _Damage(cause, packets=1)
        # In MPEG-TS the flag comes early: the break is within the next packet, or just after it.
        elif len(following) == 2 and following[1].is_keyframe and not any(each.is_corrupt for each in following):
            # This is how two recordings look where they have been joined.
            yield from (packet, *following)
        else:
            yield from (packet, _Damage(_MISSING, packets=len(following)))


class Decoding:
    """Iterates over the whole frames and their times.

    Damage ruins each frame up to the next key frame. It raises InputError in their place, unless there is an `on_loss`
    to tell how many were lost. A live source is read for as long as `is_wanted` holds, even if no frame is whole.
    """

    def __init__(
        self,
        track: Track,
        start: float | None = None,
        on_loss: Callable[[int], None] | None = None,
        is_wanted: Callable[[], bool] | None = None,
        advice: str = "",
    ) -> None:
        self._advice = advice
        self._track, self._live, self._on_loss = track, is_wanted is not None, on_loss
        self._packets = (
            itertools.takewhile(lambda _: is_wanted(), track.packets()) if is_wanted else packets_from(track, start)
        )
        self._clock, self._error = Clock(track), pyav().FFmpegError
        # A stream that was joined midway cannot be decoded before its first key frame, which is no damage.
        self._has_begun = track.demuxer == "mov"
        # A B-frame is made from a frame that comes after it, so it waits here until that one has proved whole.
        self._held: deque[tuple[av.VideoFrame, float]] = deque()
        self._last: float | None = None
        # A file's packets since its last key frame, unless they are too many to keep.
        self._since_key: list[av.Packet[Any]] = []
        self._room = 0
        # The packets that the decoder's threads have yet to report on, and whether a key frame came before those.
        self._unreported: deque[av.Packet[Any]] = deque()
        self._has_reported_key, self._delay = False, track.delay

    def _keep(self, packet: av.Packet[Any]) -> None:
        if packet.is_keyframe:
            self._since_key, self._room = [], _MOST_KEPT_BYTES
        self._room -= packet.size
        if self._room >= 0:
            self._since_key.append(packet)
        else:
            self._since_key.clear()

    def _decoded(self, packet: av.Packet[Any] | None) -> Iterator[av.VideoFrame | _Damage]:
        follows_key = self._has_reported_key
        self._unreported += [] if packet is None else [packet]
        if len(self._unreported) > self._delay:
            self._has_reported_key |= self._unreported.popleft().is_keyframe
        try:
            frames = self._track.decode(packet)
        except self._error as error:
            if isinstance(error, MemoryError):
                raise
            if self._has_begun:
                self._clock.note_loss()
                held = self._track.decoder.reorder_depth if follows_key else 0
                yield _Damage(f"it cannot be decoded: {error.strerror}", held=held)
        else:
            held = 0 if packet is None else self._delay + self._track.decoder.reorder_depth
            for place, frame in enumerate(frames, 1):
                self._clock.to_come = held + len(frames) - place
                yield frame

    def _drained(self) -> Iterator[av.VideoFrame | _Damage]:
        """The frames that the decoder holds. PyAV stops at an error among them, so any key frame past it goes again."""
        yield from self._decoded(None)
        left = [*self._unreported]
        while left := [*itertools.dropwhile(lambda each: not (each.is_keyframe and self._clock.awaits(each)), left)]:
            self._clock.note_loss()
            yield _Damage("it cannot be decoded")
            self._track.decoder.flush_buffers()
            self._unreported.clear()
            for packet in (*left, None):
                yield from self._decoded(packet)
            del left[0]
        self._unreported.clear()

    def _frames_and_damage(self) -> Iterator[av.VideoFrame | _Damage]:
        track, clock, awaits_key = self._track, self._clock, False
        for packet in _checked(track, self._packets):
            if isinstance(packet, _Damage):
                for each in self._drained():
                    if isinstance(each, _Damage) or clock.can_time_before_gap:
                        yield each
                    else:
                        clock.note_loss(each)
                track.decoder.flush_buffers()
                clock.has_lost = awaits_key = True
                yield packet
            elif awaits_key and not packet.is_keyframe:
                clock.missed += 1
            else:
                awaits_key = False
                self._has_begun |= packet.is_keyframe
                if self._has_begun:
                    clock.note(packet)
                if not self._live:
                    self._keep(packet)
                yield from self._decoded(packet)
        yield from self._drained()

    def _ending(self, is_interlaced: bool) -> _Damage | None:
        """What is wrong with the end of a file."""
        track, clock = self._track, self._clock
        if truncation.lacks_bytes(track):
            return _Damage("the file is cut short")
        # PyAV says nothing of an error among the last frames, and gives only those before it.
        is_owed = track.codec in FRAME_PER_PACKET and not (is_interlaced or clock.goes_by_order)
        if clock.pending and (is_owed or track.fails_on(self._since_key)):
            return _Damage("its last frames cannot be decoded")
        if claimed := truncation.overstated_duration(track):
            label = track.place.label
            _log.warning("%s: it may be cut short: it ends after %.2f of its %.2f seconds", label, track.end, claimed)
        return None

    def _report(self, damage: _Damage) -> None:
        place = "at its start" if self._last is None else f"after {self._last:.2f} seconds"
        message = f"{self._track.place.label}: {damage.cause}, {place}"
        if self._on_loss is None:
            raise InputError(message + self._advice)
        _log.warning("%s; skipping to the next key frame", message)

    def _release(self, keep: int) -> Iterator[tuple[av.VideoFrame, float]]:
        while len(self._held) > keep:
            self._last = self._held[0][1]
            yield self._held.popleft()

    def _lose(self, frames: int) -> None:
        if self._on_loss:
            self._on_loss(frames + self._clock.missed)
        self._clock.missed = 0

    def __iter__(self) -> Iterator[tuple[av.VideoFrame, float]]:
        track, clock = self._track, self._clock
        is_ruined = is_interlaced = False
        stale = 0
        for each in self._frames_and_damage():
            if not isinstance(each, _Damage):
                is_interlaced, stale = each.interlaced_frame, stale - 1
                if not each.is_corrupt and (not is_ruined or (each.key_frame and stale < 0)):
                    self._held.append((each, clock.time_of(each)))
                    if is_ruined:
                        self._lose(0)
                    is_ruined, self._has_begun, clock.missed = False, True, 0
                    waits = each.pict_type == _B_FRAME and not self._live and track.decoder.has_b_frames
                    yield from self._release(_MOST_HELD if waits else 0)
                    continue
                clock.note_loss(each)
                if is_ruined or not self._has_begun:
                    continue
            damage = each if isinstance(each, _Damage) else _Damage("a frame is damaged or incomplete")
            if damage.packets:
                yield from self._release(0)
            if not is_ruined:
                self._report(damage)
            is_ruined, stale = True, damage.held
            self._lose(len(self._held) + damage.packets)
            self._held.clear()
        yield from self._release(0)
        if not (is_ruined or self._live) and (ending := self._ending(is_interlaced)):
            self._report(ending)
            is_ruined = True
        if is_ruined:
            self._lose(len(clock.pending))
