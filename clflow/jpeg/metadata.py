"""Reads the metadata that bears on what Pillow makes of a JPEG, where that metadata is well formed.

Pillow has its own way with each kind of damage: it skips it, warns, or refuses the file. So these raise `Irregular`
for anything out of the ordinary, and Pillow gets the file.
"""

from __future__ import annotations

import re
import struct

# The bytes of a value of each type in a TIFF directory.
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
_SHORT, _LONG, _RATIONAL, _UNDEFINED = 3, 4, 5, 7
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_ORIENTATION, _X_RESOLUTION, _RESOLUTION_UNIT = 0x0112, 0x011A, 0x0128
_MP_COUNT, _MP_ENTRIES = 0xB001, 0xB002
# The types and counts of the fields that Pillow reads. It looks at the resolution as it opens a file.
_WHOLE = ((_SHORT, 1), (_LONG, 1))
_USUAL_FORMS = {_ORIENTATION: _WHOLE, _RESOLUTION_UNIT: _WHOLE, _X_RESOLUTION: (*_WHOLE, (_RATIONAL, 1))}
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')

# A field's type, its count, and the four bytes that hold its value or else say where that is.
Field = tuple[int, int, int]


class Irregular(Exception):
    """The file is left to the host."""


def _first_directory(tiff: bytes) -> tuple[str, dict[int, Field]]:
    """The byte order, and the fields by their tags."""
    order = _BYTE_ORDERS[tiff[:4]]
    (start,) = struct.unpack_from(f"{order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{order}H", tiff, start)
    stop, fields, spent = start + 2 + 12 * count, {}, 0
    for tag, type, length, value in struct.iter_unpack(f"{order}HHII", tiff[start + 2 : stop]):
        fields[tag] = type, length, value
        if (size := length * _TYPE_BYTES[type]) > 4:
            spent += size
            if value + size > len(tiff):
                raise Irregular
    if len(fields) < count or max(stop + 4, spent) > len(tiff):
        raise Irregular
    return order, fields


def orientation_of(exif: bytes | None, xmp: bytes) -> int:
    """EXIF's orientation, or else XMP's. One that is not from 1 to 8 counts as 1."""
    order, fields = ("", {}) if exif is None else _first_directory(exif)
    for tag, forms in _USUAL_FORMS.items():
        if tag in fields and fields[tag][:2] not in forms:
            raise Irregular
    if _ORIENTATION in fields:
        type, _, value = fields[_ORIENTATION]
        code = value if type == _LONG else value & 0xFFFF if order == "<" else value >> 16
    else:
        code = int(found[1]) if (found := _XMP_ORIENTATION.search(xmp)) else 1
    return code if 1 <= code <= 8 else 1


def check_picture_index(tiff: bytes) -> None:
    """An MPO file's list of its pictures (CIPA DC-007), which must all be JPEGs."""
    order, fields = _first_directory(tiff)
    type, length, count = fields[_MP_COUNT]
    entries_type, size, start = fields[_MP_ENTRIES]
    if (type, length, entries_type, size) != (_LONG, 1, _UNDEFINED, 16 * count) or not count:
        raise Irregular
    for (attributes,) in struct.iter_unpack(f"{order}I12x", tiff[start : start + size]):
        if attributes >> 24 & 7:
            raise Irregular
