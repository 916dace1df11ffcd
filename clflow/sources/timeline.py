"""Finds the frame of a number in a video file without decoding the frames before it.

A group is a key frame and the packets up to the next one. Groups are shown in the order in which they are stored, so
a frame's number is the count of frames in earlier groups, plus the rank of its timestamp within its own.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clflow.sources import truncation
from clflow.sources.timing import SEEK_MARGINS
from clflow.sources.tracks import FRAME_PER_PACKET, I_FRAME, Track

if TYPE_CHECKING:
    import av

# An MPEG-4 packet this short may only hold a place, and give no frame.
_MOST_PLACEHOLDER_BYTES = 8
# FFmpeg's field orders that do not mean interlaced.
_UNKNOWN, _PROGRESSIVE = 0, 1


class Irregular(Exception):
    """The file breaks an assumption made here, or is damaged. Only decoding it in order can tell its frames."""


@dataclass
class _Group:
    # How many packets it has, and how many of their frames an edit list leaves on show.
    packets: int
    shown: int
    # A timestamp at which to look for it, and its place in the file, if that is what identifies it.
    aim: int
    position: int | None = None
    # Once its packets have been read: its key frame's timestamp, and those on show, in order.
    key: int = 0
    stamps: list[int] | None = None


def _in_groups(track: Track, entries: Iterable[Any]) -> Iterator[list[Any]]:
    group: list[Any] = []
    for entry in entries:
        if track.codec == "mpeg4" and entry.size <= _MOST_PLACEHOLDER_BYTES:
            raise Irregular
        if entry.is_keyframe and group:
            yield group
            group = []
        elif not (entry.is_keyframe or group):
            raise Irregular
        group.append(entry)
    yield from filter(None, [group])


def _indexed(track: Track) -> list[_Group] | None:
    """The groups by the table of an MP4 or MOV file. Fragments and other containers do not list every frame."""
    if track.demuxer != "mov" or not track.stream.frames:
        return None
    groups = [
        _Group(len(own), sum(not entry.is_discard for entry in own), own[-1].timestamp, own[0].pos)
        for own in _in_groups(track, track.stream.index_entries)
    ]
    # An edit list may show a part twice.
    in_order = all(a.aim < b.aim and (a.position or 0) < (b.position or 0) for a, b in itertools.pairwise(groups))
    return groups if groups and in_order else None


@dataclass(slots=True)
class _Packet:
    """What is kept of one."""

    pts: int
    size: int
    is_keyframe: bool
    is_discard: bool


def _summaries(packets: Iterable[av.Packet[Any]]) -> Iterator[_Packet]:
    for packet in packets:
        if packet.pts is None or packet.is_corrupt:
            raise Irregular
        yield _Packet(packet.pts, packet.size, packet.is_keyframe, packet.is_discard)


def _shown(packets: list[_Packet]) -> list[int]:
    return sorted(packet.pts for packet in packets if not packet.is_discard)


def _scanned(track: Track) -> list[_Group]:
    """The groups by a read of the whole file."""
    groups = []
    for own in _in_groups(track, _summaries(track.packets())):
        stamps = _shown(own)
        groups.append(_Group(len(own), len(stamps), own[0].pts, None, own[0].pts, stamps))
    if not groups or not _rises([stamp for group in groups for stamp in group.stamps or ()]):
        raise Irregular
    return groups


def _rises(stamps: list[int]) -> bool:
    return all(a < b for a, b in itertools.pairwise(stamps))


def _has_frame_per_packet(track: Track) -> bool:
    decoder = track.decoder
    if track.demuxer == "avi" and decoder.has_b_frames:
        # It has no timestamps for the order in which frames are shown.
        return False
    is_progressive = getattr(decoder, "field_order", _UNKNOWN) in (_UNKNOWN, _PROGRESSIVE)
    is_known = track.codec in (*FRAME_PER_PACKET, "mpeg4") or decoder.codec.intra_only
    return is_known and (is_progressive or track.demuxer == "mov")


def _may_skip_frames(track: Track) -> bool:
    """Whether a frame that says that no other is made from it can be taken at its word."""
    header = track.decoder.extradata or b""
    # In HEVC that holds only within a temporal layer. This field of its header counts the layers.
    has_one_layer = len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return track.codec in ("h264", "mpeg1video", "mpeg2video") or (track.codec == "hevc" and has_one_layer)


def _needed(track: Track, packets: Iterator[av.Packet[Any]], wanted: Set[int]) -> Iterator[av.Packet[Any]]:
    """The packets up to the last that is wanted. The decoder is told to skip those that no frame is made from."""
    unsent, may_skip, latest = set(wanted), _may_skip_frames(track), -math.inf
    # A careless muxer stamps B-frames in the order of storage. Until the timestamps are seen to be reordered, nothing
    # is skipped and one more packet is sent, so that such frames come out of order and are noticed.
    is_trusted = False
    for packet in packets:
        if packet.pts is None:
            raise Irregular
        is_trusted, latest, is_extra = is_trusted or packet.pts < latest, packet.pts, not unsent
        track.decoder.skip_frame = "NONREF" if may_skip and is_trusted and packet.pts not in unsent else "DEFAULT"
        unsent.discard(packet.pts)
        yield packet
        if is_extra or (is_trusted and not unsent):
            return


class Timeline:
    """It holds no file open, so each method is lent a track. Any of them may raise Irregular."""

    def __init__(self, track: Track) -> None:
        if not _has_frame_per_packet(track) or truncation.lacks_bytes(track):
            raise Irregular
        self._groups = _indexed(track) or _scanned(track)
        self._firsts = [0, *itertools.accumulate(group.shown for group in self._groups)]
        self.count = self._firsts[-1]
        # Frames before the first key frame may or may not be decodable, and the table may lack the file's end.
        if self._stamps(track, 0)[:1] < [self._groups[0].key] and self._groups[0].shown:
            raise Irregular
        self._stamps(track, len(self._groups) - 1)

    def _packets(self, track: Track, number: int) -> Iterator[av.Packet[Any]]:
        """From the key frame of a group on."""
        group = self._groups[number]
        mark, wanted = ("pts", group.key) if group.position is None else ("pos", group.position)
        for margin in SEEK_MARGINS:
            track.seek(group.aim - round(margin / track.tick))
            packets = track.packets()
            for packet in packets:
                if packet.is_keyframe and (found := getattr(packet, mark)) is not None and found >= wanted:
                    if found == wanted:
                        return itertools.chain([packet], packets)
                    break
        raise Irregular

    def _stamps(self, track: Track, number: int) -> list[int]:
        group = self._groups[number]
        if group.stamps is None:
            is_last = number == len(self._groups) - 1
            own = list(_summaries(itertools.islice(self._packets(track, number), group.packets + is_last)))
            stamps = _shown(own)
            if (len(own), len(stamps)) != (group.packets, group.shown) or not _rises(stamps):
                raise Irregular
            group.key, group.stamps = own[0].pts, stamps
        return group.stamps

    def _place(self, track: Track, index: int) -> tuple[int, int]:
        """A frame's group and its timestamp."""
        number = bisect.bisect_right(self._firsts, index) - 1
        return number, self._stamps(track, number)[index - self._firsts[number]]

    def stamp(self, track: Track, index: int) -> int:
        return self._place(track, index)[1]

    def stretches(self, track: Track, indices: Iterable[int]) -> dict[int, set[int]]:
        """The timestamps of these frames, by the group at which decoding must start."""
        found: dict[int, set[int]] = {}
        for index in indices:
            number, stamp = self._place(track, index)
            # In an open group, the frames that are shown before the key frame are made from the group before too.
            found.setdefault(number - (stamp < self._groups[number].key), set()).add(stamp)
        return found

    def length(self, number: int, wanted: Set[int]) -> int:
        """About how long a stretch is, in the units of its timestamps."""
        return max(wanted) - self._groups[number].aim

    def decode(self, track: Track, number: int, wanted: Set[int]) -> dict[int, av.VideoFrame]:
        """The frames of one of `stretches`, by their timestamps."""
        found: dict[int, av.VideoFrame] = {}
        key, shown = None, -math.inf
        for packet in itertools.chain(_needed(track, self._packets(track, number), wanted), [None]):
            key = packet.pts if key is None and packet is not None else key
            for frame in track.decode(packet):
                if frame.pts is None or key is None:
                    raise Irregular
                if frame.pts < key:
                    continue
                # A key frame that is no I-frame only starts a gradual refresh.
                if frame.is_corrupt or frame.pts <= shown or (frame.pts == key and frame.pict_type != I_FRAME):
                    raise Irregular
                shown = frame.pts
                if shown in wanted:
                    found[shown] = frame
        if len(found) < len(wanted):
            raise Irregular
        return found
