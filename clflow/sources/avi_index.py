"""Finds the packets that an AVI file has lost.

Its packets have no timestamps, so FFmpeg counts them, and it passes over one with a damaged header in silence. Only the
index at the file's end shows that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import av

# An entry of the index points to a chunk's header, and a packet to what follows that.
_HEADER_BYTES = 8


def with_losses(packets: Iterator[av.Packet[Any]], entries: Any) -> Iterator[av.Packet[Any]]:
    """The packets with their right timestamps, and an empty, corrupt one in the place of each that is lost."""
    uncounted, following = 0, None
    for packet in packets:
        following = None
        if packet.dts is not None and packet.pos is not None:
            first = place = entries.search_timestamp(packet.dts + uncounted, backward=False, any_frame=True)
            while 0 <= place < len(entries) and entries[place].pos + _HEADER_BYTES < packet.pos:
                place += 1
            # A file may have no index, and a parser may join or split chunks.
            if 0 <= place < len(entries) and (own := entries[place]).pos + _HEADER_BYTES == packet.pos:
                uncounted, following = own.timestamp - packet.dts, place + 1 if own.size == packet.size else None
                yield from map(_stand_in, entries[first:place])
                if uncounted:
                    # For some codecs FFmpeg takes this from the entry that its count points to.
                    packet.is_keyframe = own.is_keyframe
            packet.dts += uncounted
            packet.pts = None if packet.pts is None else packet.pts + uncounted
        yield packet
    yield from map(_stand_in, entries[following:] if following else ())


def _stand_in(entry: Any) -> av.Packet[Any]:
    import av

    packet: av.Packet[Any] = av.Packet()
    packet.pts = packet.dts = entry.timestamp
    packet.is_corrupt = True
    return packet
