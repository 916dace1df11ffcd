"""Reads what the host must know of a JPEG before the device can decode it, and tells whether the device can.

This runs for every file, and limits how many small ones are decoded in a second. So it steps over the segments that
hold tables, which the device reads and checks. And since an encoder writes one header for all its files, but for their
sizes and Huffman tables, each such header of a list is parsed only once.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from clflow import limits
from clflow.ir.tensor import Array
from clflow.jpeg.metadata import Irregular, check_picture_index, orientation_of

# libjpeg's limits.
_LONGEST_SIDE, _MOST_MCU_BLOCKS = min(65500, limits.IMAGE_SIDE), 10
# A position in bits must fit 31 of them, with room to spare.
_LONGEST_FILE = 1 << 27
_MOST_SEGMENTS = 1024
# A longer header has metadata that no other file shares.
_MOST_SHARED_BYTES = 2048
# A block takes a code for its DC coefficient and one for its end, so it has two bits at least.
_MOST_BLOCKS_A_BYTE = 4

_TABLES, _SEQUENTIAL_FRAMES = frozenset((0xFFC4, 0xFFDB)), frozenset((0xFFC0, 0xFFC1))
_START_OF_SCAN, _RESTART_INTERVAL, _COMMENT = 0xFFDA, 0xFFDD, 0xFFFE
_APP0, _APP1, _APP2, _APP13, _APP14, _APP15 = (0xFFE0 + number for number in (0, 1, 2, 13, 14, 15))
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_END_OF_IMAGE = b"\xff\xd9"
_two_numbers = struct.Struct(">HH").unpack_from


class Facts(NamedTuple):
    """What the kernels know of a file. The sides are as they are stored, before the orientation is applied."""

    height: int
    width: int
    orientation: int
    components: int
    # The sampling factors and the tables of each component, packed as kernels/jpeg_common.cl and jpeg_tables.cl say.
    sampling: int
    table_choices: int
    is_ycbcr: int
    # A minimum coded unit's sides in pixels, and its blocks.
    mcu_height: int
    mcu_width: int
    mcu_blocks: int
    # The MCUs between restart markers, which is all of them if there are none.
    interval_mcus: int
    # In bytes: where the first table's segment and the coded data start, and where the file ends.
    first_table: int
    scan_start: int
    file_length: int


_LOWEST = Facts(1, 1, 1, 1, 0, 0, 0, 8, 8, 1, 1, 0, 0, 0)
_HIGHEST = Facts(
    *(_LONGEST_SIDE, _LONGEST_SIDE, 8, 3, 1 << 24, 1 << 48, 1, 32, 32, _MOST_MCU_BLOCKS, 1 << 26), *[_LONGEST_FILE] * 3
)
# The lowest and the highest value of each fact.
FACT_BOUNDS = tuple(zip(_LOWEST, _HIGHEST))
# A file's row: its length, rounded up to the 16-byte boundary at which the next one starts, and then its facts.
ROW = struct.Struct(f"={1 + len(FACT_BOUNDS)}q")
_pack = struct.Struct("=3q64s4q").pack


class _Header(NamedTuple):
    """What a header says, but for the picture's size."""

    # The facts from `orientation` to `mcu_blocks`, packed.
    packed: bytes
    mcu_height: int
    mcu_width: int
    mcu_blocks: int
    interval: int
    first_table: int
    # Where the size lies, and the bytes from there to the scan. Those are `frame`, some tables, and `scan`.
    size_at: int
    rest: bytes
    frame: bytes
    scan: bytes


@functools.lru_cache(256)
def _layout(frame: bytes, scan: bytes, is_ycbcr: bool | None) -> tuple[int, ...]:
    """The facts from `components` to `mcu_blocks`, from the lists of components in the frame's and the scan's headers.

    `is_ycbcr` is what a JFIF or an Adobe segment says. The scan must have all the components, in the frame's order.
    """
    count, names, factors, quantizers, huffman = frame[0], frame[1::3], frame[2::3], frame[3::3], scan[2::2]
    if count not in (1, 3) or (len(frame), len(scan), scan[0]) != (1 + 3 * count, 1 + 2 * count, count):
        raise Irregular
    if scan[1::2] != names or len(set(names)) < count or max(quantizers) > 3 or any(slots & ~0x33 for slots in huffman):
        raise Irregular
    if not all(1 <= factor <= 4 for both in factors for factor in divmod(both, 16)):
        raise Irregular
    # A lone component is coded block by block, whatever its factors.
    factors = factors if count > 1 else b"\x11"
    across, down = zip(*(divmod(both, 16) for both in factors))
    blocks = sum(a * b for a, b in zip(across, down))
    if blocks > _MOST_MCU_BLOCKS or any(max(axis) % factor for axis in (across, down) for factor in axis):
        raise Irregular
    choices = sum((own | quantizer << 8) << 16 * at for at, (own, quantizer) in enumerate(zip(huffman, quantizers)))
    is_ycbcr = count > 1 and (names != b"RGB" if is_ycbcr is None else is_ycbcr)
    return count, int.from_bytes(factors, "little"), choices, is_ycbcr, 8 * max(down), 8 * max(across), blocks


def _parse(data: bytes) -> _Header:
    """If the device cannot take the file, this raises Irregular, or fails to read past its end."""
    if data[:2] != b"\xff\xd8":
        raise Irregular
    at, frame, first_table, interval, has_jfif, adobe_ycbcr, exif, xmp = 2, None, 0, 0, False, None, None, b""
    size_at = tables_end = 0
    for _ in range(_MOST_SEGMENTS):
        marker, length = _two_numbers(data, at)
        start = at + 4
        at += 2 + length
        if marker in _TABLES:
            first_table = first_table or start - 4
            if frame is not None and tables_end == start - 4:
                tables_end = at
        elif marker == _START_OF_SCAN:
            break
        elif marker == _APP0:
            if data[start : start + 4] == b"JFIF":
                if length < 16 or data[start + 4]:
                    raise Irregular
                has_jfif = True
        elif marker in _SEQUENTIAL_FRAMES and frame is None and data[start] == 8:
            size_at, frame, tables_end = start + 1, data[start + 5 : at], at
        elif marker == _RESTART_INTERVAL and length == 4:
            interval = data[start] << 8 | data[start + 1]
        elif marker == _APP1:
            # Further EXIF segments only go on with the first, whose own directory is all that is read.
            if exif is None and data.startswith(_EXIF, start, at):
                exif = data[start + len(_EXIF) : at]
            elif data.startswith(_XMP, start, at):
                xmp = data[start + len(_XMP) : at]
        elif marker == _APP14 and data.startswith(b"Adobe", start, at):
            if length < 14:
                raise Irregular
            adobe_ycbcr = data[start + 11] != 0
        elif marker == _APP2 and data.startswith(b"MPF\0", start, at):
            check_picture_index(data[start + 4 : at])
        elif (
            not (_APP0 <= marker <= _APP15 or marker == _COMMENT)
            # Pillow refuses a colour profile, or a Photoshop resource, that ends within its own header.
            or (marker == _APP2 and length < 16 and data.startswith(b"ICC_PROFILE\0", start, at))
            or (marker == _APP13 and data[at - 6 : at - 2] == b"8BIM")
        ):
            raise Irregular
    if marker != _START_OF_SCAN or frame is None or not first_table:
        raise Irregular
    # The scan's last three bytes matter only to progressive files.
    layout = _layout(frame, data[start : at - 3], has_jfif or adobe_ycbcr)
    packed = struct.pack("=8q", 1 if exif is None and not xmp else orientation_of(exif, xmp), *layout)
    parts = data[size_at + 4 : at], frame, data[tables_end:at]
    return tuple.__new__(_Header, (packed, *layout[4:], interval, first_table, size_at, *parts))


def _scan_start(data: bytes, at: int, frame: bytes, scan: bytes) -> int:
    """Where the coded data starts, if from `at` the file has `frame`, then a few tables, and then `scan`. Or else 0."""
    if data.startswith(frame, at):
        at += len(frame)
        for _ in range(8):
            marker, length = _two_numbers(data, at)
            if marker not in _TABLES:
                return at + len(scan) if data.startswith(scan, at) else 0
            at += 2 + length
    return 0


def read_headers(files: Sequence[bytes | Array]) -> list[bytes]:
    """Each file's packed `ROW`, which is empty if the device cannot decode it. An array is known to be whole."""
    most_pixels, rows, size_at = limits.picture_pixels(), [], 0
    # By the bytes before the size.
    known: dict[bytes, _Header] = {}
    for file in files:
        try:
            at, data = 0, file if isinstance(file, bytes) else file[: 2 * _MOST_SHARED_BYTES].tobytes()
            if header := known.get(data[:size_at]) if size_at < _MOST_SHARED_BYTES else None:
                packed, mcu_height, mcu_width, mcu_blocks, interval, first_table, size_at, rest, frame, scan = header
                at = size_at + 4
                at = at + len(rest) if data.startswith(rest, at) else _scan_start(data, at, frame, scan)
            if not at:
                header = _parse(data := bytes(file))
                packed, mcu_height, mcu_width, mcu_blocks, interval, first_table, size_at, rest, frame, scan = header
                at = size_at + 4 + len(rest)
                if first_table < size_at < _MOST_SHARED_BYTES:
                    known[data[:size_at]] = header
            height, width = _two_numbers(data, size_at)
        except (Irregular, LookupError, struct.error):
            rows.append(b"")
            continue
        mcus, size = -(-height // mcu_height) * -(-width // mcu_width), len(file)
        if (
            0 < mcus * mcu_blocks <= _MOST_BLOCKS_A_BYTE * (size - at)
            and size <= _LONGEST_FILE
            and height <= _LONGEST_SIDE >= width
            and height * width <= most_pixels
            # The kernels would find a file that is cut short too, but its whole list would then have to run again.
            and (not isinstance(file, bytes) or file.rfind(_END_OF_IMAGE, at) > 0)
        ):
            interval = interval if 0 < interval < mcus else mcus
            rows.append(_pack(size + 15 & -16, height, width, packed, interval, first_table, at, size))
        else:
            rows.append(b"")
    return rows


def facts_of(row: bytes) -> Facts:
    return Facts(*ROW.unpack(row)[1:])
