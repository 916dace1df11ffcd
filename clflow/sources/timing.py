"""Gives a video's frames their times, and chooses frames by time."""

from __future__ import annotations

import itertools
import math
import numbers
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from clflow.errors import InputError
from clflow.sources.tracks import Track, pyav

if TYPE_CHECKING:
    import av

_MICROSECOND = 1e-6
_MOST_UNSEEN = 256
# In seconds, how far before its aim each try at a seek goes. A demuxer may land past the key frame that is needed.
SEEK_MARGINS = (0, 1, 8, 64)


class Clock:
    """Seconds from the video's start, which rise from frame to frame whatever the timestamps do.

    `missed` counts the packets that are known to have given no frame.
    """

    def __init__(self, track: Track) -> None:
        self._track = track
        self._ticks, self._origin = (1e6, 0.0) if track.is_jpeg_camera else (track.ticks_a_second, track.origin)
        self._period = 1 / (track.rate or 25)
        # The timestamps of the packets whose frames are still to come.
        self.pending: list[int] = []
        # Those of the recent packets from which no frame has come, which a frame's place in the order does not tell.
        self._unseen: deque[int] = deque(maxlen=_MOST_UNSEEN)
        self.has_lost = False
        self._latest, self._reordered = -math.inf, False
        self._last: float | None = None
        self._first_arrival: float | None = None
        self.missed = 0
        # The most frames that can follow the present one from the packets so far, if the decoding says.
        self.to_come = _MOST_UNSEEN

    @property
    def goes_by_order(self) -> bool:
        """Whether frames are reordered but timestamps are not, as in AVI. The nth frame then takes the nth of them."""
        return not self._reordered and self._track.decoder.has_b_frames

    @property
    def can_time_before_gap(self) -> bool:
        """For a frame that is drained before missing packets. The last few may have been shown after some of those."""
        return not self.goes_by_order or self.to_come >= self._track.decoder.reorder_depth

    def note(self, packet: av.Packet[Any]) -> None:
        """Call it just before the packet is decoded."""
        if self._track.is_jpeg_camera:
            now = time.monotonic()
            self._first_arrival = self._first_arrival or now
            packet.pts = round((now - self._first_arrival) / _MICROSECOND)
        elif self._track.demuxer == "avi":
            packet.pts = packet.dts
        if (stamp := packet.pts) is not None:
            self._reordered |= stamp < self._latest
            self._latest = stamp
            if not packet.is_discard:
                self.pending.append(stamp)
                self._unseen.append(stamp)

    def awaits(self, packet: av.Packet[Any]) -> bool:
        """Whether a packet that was noted has given no frame, and no later frame has come."""
        return packet.pts in self.pending and packet.pts in self._unseen

    def note_loss(self, frame: av.VideoFrame | None = None) -> None:
        """Call it for a frame that is left out. Where frames have their own timestamps, the gap will show."""
        self.has_lost = True
        if frame is not None:
            self._note_frame(frame)
        if self.goes_by_order or self._latest == -math.inf:
            self.missed += 1
            del self.pending[:1]

    def _note_frame(self, frame: av.VideoFrame) -> None:
        """After damage, a decoder may drop frames in silence. Those from before a key frame will never come."""
        if (own := frame.pts) is None or own not in self._unseen:
            return
        if self.has_lost and frame.key_frame and self.goes_by_order:
            # Nor will B-frames that are shown just before it, though their packets follow its own.
            dropped = max(len(self.pending) - min(sum(stamp >= own for stamp in self._unseen), self.to_come + 1), 0)
            self.missed, self.pending = self.missed + dropped, self.pending[dropped:]
        self._unseen.remove(own)

    def time_of(self, frame: av.VideoFrame) -> float:
        self._note_frame(frame)
        stamp = frame.pts
        if stamp is not None and self.pending and self.goes_by_order:
            stamp = self.pending.pop(0)
        elif stamp is not None:
            later = [each for each in self.pending if each > stamp]
            self.missed += max(len(self.pending) - len(later) - 1, 0)
            self.pending = later
        following = 0.0 if self._last is None else self._last + self._period
        seconds = following if stamp is None else stamp / self._ticks - self._origin
        if self._last is not None and seconds <= self._last:
            if self._last - seconds < self._period / 2:
                seconds = self._last + _MICROSECOND
            else:
                # Recordings have been joined, or a counter has wrapped round.
                self._origin, seconds = self._origin - (following - seconds), following
        self._last = seconds
        return seconds


def _number(name: str, value: Any, positive: bool = False) -> float | None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value < math.inf and (value or not positive)):
        raise InputError(f"{name} must be a finite number {'above' if positive else 'from'} 0, not {value!r}")
    return None if value is None else float(value)


class Selection:
    """The frames from `start` until just before `end` that are the first at or after a multiple of 1/fps."""

    def __init__(self, fps: Any = None, start: Any = None, end: Any = None) -> None:
        self.fps, self.start, self.end = _number("fps", fps, True), _number("start", start), _number("end", end, True)
        if self.start and self.end and self.end <= self.start:
            raise InputError(f"end must come after start, but they are {self.end:g} and {self.start:g}")
        self._period: int | None = None

    def takes_all(self) -> bool:
        return not (self.fps or self.start or self.end)

    def has_ended(self, seconds: float, tick: float) -> bool:
        return self.end is not None and _latest(seconds, tick) >= self.end

    def takes(self, seconds: float, tick: float) -> bool:
        """Ask it of each frame in turn."""
        seconds = _latest(seconds, tick)
        if self.fps:
            before, self._period = self._period, math.floor(seconds * self.fps)
            if before == self._period:
                return False
        return not self.start or seconds >= self.start


def _latest(seconds: float, tick: float) -> float:
    """The most that a time can have been before it was rounded, as Matroska rounds 1/30 to 0.033."""
    return seconds + (tick / 2 if tick <= 1e-3 else 0) + 1e-9


def _skipped_to(track: Track, aim: int, packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
    """The packets from the last key frame before a timestamp. Those before it are read, but not decoded."""
    kept: list[av.Packet[Any]] = []
    latest, has_skipped = -math.inf, False
    for packet in packets:
        stamp = packet.pts
        if stamp is None or stamp >= aim or (packet.is_keyframe and stamp <= latest):
            return itertools.chain(kept, [packet], packets)
        if packet.is_keyframe and kept:
            if not has_skipped and track.starts_refresh(packet):
                return itertools.chain(kept, [packet], packets)
            kept, has_skipped = [], True
        kept.append(packet)
        latest = max(latest, stamp)
    return iter(kept)


def packets_from(track: Track, start: float | None) -> Iterator[av.Packet[Any]]:
    """Enough packets to decode the frames from that time on, and the one before, by which `fps` goes."""
    if not start or (track.demuxer == "avi" and track.decoder.has_b_frames):
        return track.packets()
    aim = math.floor((start + track.origin) / track.tick) - 1
    # Seeking goes by timestamps, which say nothing of the place in a file where they may jump.
    if not track.may_jump and track.stream.start_time is not None and (track.container.size or 0) > 0:
        stamps = (aim - round(margin / track.tick) for margin in SEEK_MARGINS)
        for stamp in (*(each for each in stamps if each > track.stream.start_time), track.stream.start_time):
            try:
                track.seek(stamp)
            except pyav().FFmpegError:
                continue
            packets = track.packets()
            first = list(itertools.islice(packets, 1))
            is_early = first and first[0].is_keyframe and first[0].pts is not None and first[0].pts < aim
            if stamp == track.stream.start_time or (is_early and not track.starts_refresh(first[0])):
                return _skipped_to(track, aim, itertools.chain(first, packets))
    return _skipped_to(track, aim, track.packets())
