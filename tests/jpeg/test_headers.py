"""Which files the device is given, and what is read from their headers."""

import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image

from clflow import jpeg
from clflow.jpeg import FACT_BOUNDS, read_headers
from tests.support import jpeg_files
from tests.support.jpeg_files import by_pillow, exif_of, handmade, segment, with_segments, without, xmp_of

PIXELS = jpeg_files.photo(np.random.default_rng(0), 21, 34)
PLAIN = by_pillow(PIXELS)


def facts_of(data):
    (row,) = read_headers([data])
    return jpeg.facts_of(row) if row else None


def with_size(data, height, width):
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


def exif(orientation, order="<"):
    return segment(0xE1, exif_of(orientation, order))


def test_the_facts_are_pillows_and_within_their_bounds():
    files = [jpeg_files.ordinary(seed, 40) for seed in range(200)]
    for data, row in zip(files, map(jpeg.facts_of, read_headers(files)), strict=True):
        image = Image.open(io.BytesIO(data))
        assert row[:4] == (image.height, image.width, image.getexif().get(0x0112, 1), len(image.getbands()))
        assert all(low <= fact <= high for fact, (low, high) in zip(row, FACT_BOUNDS, strict=True))


@pytest.mark.parametrize(
    ("segments", "orientation"),
    [
        ([exif(6, ">")], 6),
        ([exif(9)], 1),
        ([xmp_of('tiff:Orientation="3"')], 3),
        ([xmp_of("><tiff:Orientation>8</tiff:Orientation")], 8),
        ([xmp_of('tiff:Orientation="3"'), xmp_of('tiff:Orientation="5"')], 5),
        ([xmp_of('tiff:Orientation="3"'), exif(1)], 1),
        ([segment(0xE1, Image.Exif().tobytes()), xmp_of('tiff:Orientation="7"')], 7),
        ([exif(2), exif(4)], 2),
    ],
)
def test_the_orientation_is_the_one_that_pillow_finds(segments, orientation):
    data = with_segments(PLAIN, *segments)
    tag = Image.open(io.BytesIO(data)).getexif()[0x0112]
    assert facts_of(data).orientation == orientation == (tag if tag <= 8 else 1)


LEFT_TO_THE_HOST = {
    "empty": b"",
    "png": by_pillow(PIXELS, "PNG"),
    "progressive": by_pillow(PIXELS, progressive=True),
    "arithmetic": PLAIN.replace(b"\xff\xc0", b"\xff\xc9"),
    "12 bits": PLAIN.replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c"),
    "four components": handmade(0, 8, 8, [(1, 1)] * 3).replace(b"\x00\x08\x03\x01", b"\x00\x08\x04\x01"),
    "a scan for each component": PLAIN.replace(jpeg_files.split(PLAIN)[0][-1], segment(0xDA, b"\1\1\0\0\x3f\0")),
    "fractional sampling": handmade(0, 8, 8, [(3, 1), (2, 1), (1, 1)]),
    "too many blocks in an MCU": handmade(0, 8, 8, [(2, 2)] * 3),
    "no frame": without(PLAIN, 0xC0),
    "no height": with_size(PLAIN, 0, 34),
    "a size that its bytes cannot hold": with_size(PLAIN, 4000, 4000),
    "a side past libjpeg's limit": with_size(PLAIN, 1, 65501) + bytes(1 << 16),
    "cut within its header": PLAIN[:300],
    "cut within its scan": PLAIN[:-20],
    "junk between segments": with_segments(PLAIN, segment(0xFE, b"note"), b"junk"),
    "cut EXIF": with_segments(PLAIN, segment(0xE1, exif_of(6)[:30])),
    "cut colour profile": with_segments(PLAIN, segment(0xE2, b"ICC_PROFILE\0\1")),
    "cut Photoshop resource": with_segments(PLAIN, segment(0xED, b"Photoshop 3.0\x008BIM\x04\x04")),
    "cut MPO index": with_segments(PLAIN, segment(0xE2, b"MPF\0II*\0\x08\0\0\0")),
}


def test_other_files_are_left_to_the_host_and_do_not_disturb_their_neighbours():
    rows = read_headers([each for data in LEFT_TO_THE_HOST.values() for each in (data, PLAIN)])
    assert [name for name, taken in zip(LEFT_TO_THE_HOST, rows[::2]) if taken] == []
    assert {*map(jpeg.facts_of, rows[1::2])} == {facts_of(PLAIN)}


def test_a_header_is_read_alike_whatever_comes_before_it():
    """Each damaged file follows the whole one that it was made from, and so may be taken for another of its kind."""
    rng = np.random.default_rng(0)
    late = [segment(0xDD, b"\0\2"), exif(6), segment(0xEE, b"Adobe\0d\0\0\0\0\0")]
    segments, scan = jpeg_files.split(without(PLAIN, 0xE0))
    originals = [PLAIN, by_pillow(PIXELS, optimize=True), handmade(0, 20, 30, [(2, 1), (1, 1), (1, 1)], interval=2)]
    originals += [
        b"".join([PLAIN[:2], *segments[:at], each, *segments[at:], scan]) for each in late for at in (3, 5, 7)
    ]
    for data in originals:
        header = len(data) - len(jpeg_files.split(data)[1])
        files = [data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :] for at in range(header)]
        alone = [read_headers([each])[0] for each in files]
        assert read_headers([each for other in files for each in (data, other)])[1::2] == alone
        assert read_headers(files) == alone


def test_pillows_limit_on_pixels_holds_whether_or_not_it_is_imported(monkeypatch):
    side = int(Image.MAX_IMAGE_PIXELS**0.5)
    under, over = (with_size(PLAIN, side + more, side + more) + bytes(1 << 20) for more in (0, 1))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 21 * 34 - 1)
    assert not facts_of(PLAIN)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert facts_of(over)
    monkeypatch.delitem(sys.modules, "PIL.Image")
    assert facts_of(under) and not facts_of(over)


def test_a_file_with_tables_of_its_own_costs_one_python_call():
    rng, calls = np.random.default_rng(0), []
    files = [by_pillow(jpeg_files.photo(rng, 30, 20 + n), optimize=True, quality=40 + n) for n in range(50)]
    read_headers(files[:1])
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        read_headers(files)
    finally:
        sys.setprofile(None)
    assert calls.count("call") <= len(files) + 2
