"""Decodes ordinary JPEGs with one call of libjpeg-turbo, and names the kinds of JPEG that Pillow lacks.

Pillow has the same library inside, but parses every table in Python, copies each row once more, and gives RGB four
bytes a pixel. simplejpeg does none of that. Any file that libjpeg-turbo so much as warns about is left to Pillow, so
that the pixels and the errors are always Pillow's.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from clflow.ir.tensor import Array

try:
    import simplejpeg
except ImportError:
    # It has wheels for fewer platforms than Pillow has.
    simplejpeg = None

SIGNATURE = b"\xff\xd8\xff"
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHHB")
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
# The start-of-frame markers, by ITU-T T.81, table B.1, and T.87. Each stands for a coding process.
_DCT = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
_LOSSLESS = (0xC3, 0xCB)
_HIERARCHICAL = (0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE)
_JPEG_LS = 0xF7
_FRAMES = frozenset((*_DCT, *_LOSSLESS, *_HIERARCHICAL, _JPEG_LS))
# Tables, the restart interval, application data and comments.
_SKIPPED = frozenset((0xC4, 0xCC, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xF8, 0xFE))


class JpegHeader(NamedTuple):
    process: int
    bits: int
    height: int
    width: int
    components: int
    # "exif" and "xmp", as in a PIL image's `info`.
    metadata: dict[str, bytes]

    @property
    def is_ordinary(self) -> bool:
        return self.process in _DCT and self.bits == 8 and self.components in (1, 3) and self.height * self.width > 0

    def unusual_kind(self) -> str | None:
        """What, in a valid file, Pillow may not be able to read."""
        if self.process == _JPEG_LS:
            return "JPEG-LS"
        if self.process in _HIERARCHICAL:
            return "a hierarchical JPEG"
        if self.process in _LOSSLESS:
            return f"a lossless {self.bits}-bit JPEG"
        if self.bits == 12:
            return "a 12-bit JPEG"
        if self.components == 2 or self.components > 4:
            return f"a JPEG of {self.components} components"
        return "a JPEG that gives its height after its pixels (DNL)" if self.width and not self.height else None


def parse_header(data: bytes) -> JpegHeader | None:
    """None unless it is a JPEG whose segments follow each other, with no junk between, up to its first scan."""
    if not data.startswith(SIGNATURE):
        return None
    at, frame, metadata = 2, None, dict[str, bytes]()
    try:
        while True:
            lead, marker, length = _SEGMENT.unpack_from(data, at)
            if lead != 0xFF or length < 2:
                return None
            start, at = at + 4, at + 2 + length
            if marker == _APP1:
                if data.startswith(_EXIF, start, at):
                    metadata["exif"] = metadata.get("exif", _EXIF) + data[start + len(_EXIF) : at]
                elif data.startswith(_XMP, start, at):
                    metadata["xmp"] = data[start + len(_XMP) : at]
            elif marker in _SKIPPED:
                continue
            elif marker in _FRAMES and (frame is None or frame.process in _HIERARCHICAL):
                bits, height, width, components = _FRAME.unpack_from(data, start)
                frame = frame or JpegHeader(marker, bits, height, width, components, metadata)
            else:
                return frame if marker == _START_OF_SCAN else None
    except struct.error:
        return None


def decode(data: bytes, memory: Array) -> Array | None:
    """An ordinary file's pixels, in `memory` of (H, W, 1) or (H, W, 3), or None if it is for Pillow to decode."""
    if simplejpeg is None:
        return None
    try:
        simplejpeg.decode_jpeg(data, "RGB" if memory.shape[2] == 3 else "GRAY", buffer=memory, strict=True)
    except ValueError:
        return None
    return memory
