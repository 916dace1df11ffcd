"""Tells whether a video was cut short. FFmpeg ends such a file as it ends a whole one."""

from __future__ import annotations

import io
import os

from clflow.sources.tracks import Place, Track

# The demuxers whose duration comes from a header. The others work it out from whatever is there.
_STATE_A_DURATION = {"matroska", "mov", "avi", "flv", "ivf", "mxf"}
# Recorders that time a video by the wall clock overstate it a little.
_SLACK_SECONDS = 0.25
_MATROSKA_SEGMENT = 0x08538067


def _ebml_number(file: io.BufferedIOBase) -> int | None:
    """An element's ID or size, whose leading zeros count its further bytes. None is "unknown", which is all ones."""
    first = file.read(1)
    length = 9 - first[0].bit_length() if first else 1
    if length > 8:
        raise ValueError("no EBML number")
    data = first + file.read(length - 1)
    if len(data) < length:
        raise EOFError
    ones = (1 << 7 * length) - 1
    number = int.from_bytes(data) & ones
    return None if number == ones else number


def _matroska_is_cut(place: Place, size: int) -> bool:
    """Whether an element runs past the end. Those of unknown size, as a recorder leaves them, are stepped into."""
    with place.open() as file:
        try:
            while file.tell() < size:
                name, length = _ebml_number(file), _ebml_number(file)
                if length is not None and (name == _MATROSKA_SEGMENT or file.tell() + length > size):
                    return file.tell() + length > size
                file.seek(length or 0, os.SEEK_CUR)
        except (EOFError, ValueError) as error:
            return isinstance(error, EOFError)
    return False


def lacks_bytes(track: Track) -> bool:
    """Whether the file's own structure reaches past its end, which is proof."""
    if (size := track.place.size) is None:
        return False
    if track.demuxer == "mov":
        return any(entry.pos + entry.size > size for entry in track.stream.index_entries)
    return track.demuxer == "matroska" and _matroska_is_cut(track.place, size)


def overstated_duration(track: Track) -> float | None:
    """The seconds that the header claims, if every stream has ended well before. The header may be what is wrong."""
    if track.demuxer not in _STATE_A_DURATION:
        return None
    # FFmpeg scales an AVI file's duration down to its size, but leaves its count of frames.
    claimed = track.stream.frames * track.tick if track.demuxer == "avi" else (track.container.duration or 0) / 1e6
    return claimed if claimed > track.end + 1 / (track.rate or 1) + _SLACK_SECONDS else None
