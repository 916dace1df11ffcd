"""Seeded JPEG files: as Pillow and OpenCV write them, as they cannot, and damaged."""

import functools
import io
import struct
from unittest import mock

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFile, ImageOps

from tests.support.common import PHOTO, pick

ORIENTATION = 0x0112


def pillows_pixels(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def with_segments(data, *segments):
    return data[:2] + b"".join(segments) + data[2:]


def split(data):
    """The segments up to the scan's header, and all that follows."""
    found, at = [], 2
    while not found or found[-1][1] != 0xDA:
        found.append(data[at : at + 2 + int.from_bytes(data[at + 2 : at + 4])])
        at += len(found[-1])
    return found, data[at:]


def without(data, marker):
    segments, scan = split(data)
    return data[:2] + b"".join(each for each in segments if each[1] != marker) + scan


def exif_of(orientation, order="<"):
    exif = Image.Exif()
    exif.endian = order
    exif.update({ORIENTATION: orientation, 0x010F: "A camera's maker", 0x011A: 72.0, 0x0128: 2})
    return exif.tobytes()


def xmp_of(text):
    return segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0<rdf:Description " + text.encode() + b"/>")


def by_pillow(pixels, format="JPEG", **options):
    # Pillow's buffer for a file with tables of its own is too small for noise.
    with mock.patch.object(ImageFile, "MAXBLOCK", 4 * pixels.size + 4096):
        Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@functools.cache
def _cat():
    return np.asarray(Image.open(PHOTO))


def photo(rng, height, width):
    top, left = rng.integers(0, 250, 2)
    return np.pad(_cat(), [(0, height), (0, width), (0, 0)], "symmetric")[top : top + height, left : left + width]


def noise(rng, height, width):
    return rng.integers(0, 256, (height, width, 3), np.uint8)


def page(rng, height, width):
    """Lines of text with wide margins."""
    image = Image.new("RGB", (width, height), "white")
    for top in range(height // 4, height * 3 // 4, 40):
        ImageDraw.Draw(image).text((width // 8, top), " ".join(map(str, rng.integers(0, 9999, width // 50))), "black")
    return np.asarray(image)


def stripes(rng, height, width):
    return np.repeat(noise(rng, height, 1), width, axis=1)


def flat(rng, height, width):
    return np.full((height, width, 3), noise(rng, 1, 1))


def ordinary(seed, longest=200):
    """Any size, content, quality, sampling, restart interval and orientation. Pillow and OpenCV write them in turn."""
    rng = np.random.default_rng(seed)
    sides = np.exp(rng.uniform(0, np.log(longest + 1), 2)) if seed % 4 < 2 else rng.uniform(1, longest + 1, 2)
    pixels = pick(rng, [photo, photo, photo, noise, page, stripes, flat])(rng, *sides.astype(int).tolist())
    pixels = np.ascontiguousarray(pixels[..., 0] if rng.random() < 0.15 else pixels)
    quality, own_tables = 1 + seed // 2 % 100, bool(rng.integers(2))
    interval = int(pick(rng, [0, 0, 1, rng.integers(2, 9), rng.integers(9, 300)]))
    if seed % 2:
        sampling = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{pick(rng, [411, 420, 422, 440, 444])}")
        options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, int(own_tables)]
        options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling, cv2.IMWRITE_JPEG_RST_INTERVAL, interval]
        data = cv2.imencode(".jpg", pixels, options)[1].tobytes()
    else:
        color = pick(rng, [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"keep_rgb": True}])
        data = by_pillow(pixels, quality=quality, optimize=own_tables, restart_marker_blocks=interval, **color)
    orientation = int(rng.integers(9))
    return with_segments(data, segment(0xE1, exif_of(orientation, pick(rng, "<>")))) if orientation else data


# Two codes of each of these lengths and the rest of 16 bits, so that short and long ones are both common.
_CODE_LENGTHS = [*np.repeat(range(3, 15), 2).tolist(), *[16] * 232]


def _huffman(rng, values):
    """A table with random codes, as it is defined, and each value's code."""
    values, code, codes = rng.permutation(values).tolist(), 0, {}
    lengths = _CODE_LENGTHS[: len(values)]
    for value, length, before in zip(values, lengths, [3, *lengths]):
        code <<= length - before
        codes[value] = f"{code:0{length}b}"
        code += 1
    return bytes(map(lengths.count, range(1, 17))) + bytes(values), codes


def _coded(codes, zeros, number):
    size = abs(number).bit_length()
    return codes[zeros << 4 | size] + (f"{number - (number < 0) & (1 << size) - 1:0{size}b}" if size else "")


def _block(rng, dc_codes, ac_codes, difference, largest):
    bits, k = _coded(dc_codes, 0, difference), 0
    for place in sorted(rng.choice(np.arange(1, 64), pick(rng, [0, 1, 3, 9]), replace=False).tolist()):
        sixteens, zeros = divmod(place - k - 1, 16)
        number = int(rng.integers(1, largest + 1)) * pick(rng, [-1, 1])
        bits, k = bits + ac_codes[0xF0] * sixteens + _coded(ac_codes, zeros, number), place
    return bits + ac_codes[0] * (k < 63)


def handmade(seed, height, width, factors, *, interval=0, largest=20, names=b"\1\2\3", padding="1", before_marker=b""):
    """Random coefficients up to `largest`, with 16-bit quantizers, and tables of its own for each component.

    `factors` are each component's blocks across and down. `padding` is the bit that fills an interval's last byte.
    """
    rng, count = np.random.default_rng(seed), len(factors)
    ac_values = [0, 0xF0, *(zeros << 4 | size for zeros in range(16) for size in range(1, 16))]
    tables = [(_huffman(rng, range(16)), _huffman(rng, ac_values)) for _ in factors]
    quantizers = b"".join(bytes([0x13 - at]) + rng.integers(1, 7, 64).astype(">u2").tobytes() for at in range(count))
    frame = b"".join(bytes([names[at], 16 * across + down, 3 - at]) for at, (across, down) in enumerate(factors))
    header = [
        segment(0xDB, quantizers),
        segment(0xC1, struct.pack(">BHHB", 8, height, width, count) + frame),
        *(segment(0xC4, bytes([1 + at, *dc[0], 0x13 - at, *ac[0]])) for at, (dc, ac) in enumerate(tables)),
        segment(0xDD, struct.pack(">H", interval)),
        segment(0xDA, bytes([count, *(n for at in range(count) for n in (names[at], 0x13 + 15 * at)), 0, 63, 0])),
    ]
    factors = factors if count > 1 else [(1, 1)]
    mcus = int(np.prod(-(np.array([-width, -height]) // (8 * np.max(factors, axis=0)))))
    intervals = []
    for first in range(0, mcus, interval or mcus):
        bits, last_dc = "", [0] * count
        for _ in range(min(interval or mcus, mcus - first)):
            for at in np.repeat(range(count), np.prod(factors, axis=1)):
                dc = int(rng.integers(-8 * largest, 8 * largest + 1))
                bits += _block(rng, tables[at][0][1], tables[at][1][1], dc - last_dc[at], largest)
                last_dc[at] = dc
        bits += padding * (-len(bits) % 8)
        marker = 0xD0 + len(intervals) % 8 if first + (interval or mcus) < mcus else 0xD9
        coded = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
        intervals.append(coded + before_marker + bytes([0xFF, marker]))
    return b"".join([b"\xff\xd8", *header, *intervals])


def stereo_pair(rng):
    left, right = (photo(rng, 30, 41) for _ in range(2))
    return by_pillow(left, "MPO", save_all=True, append_images=[Image.fromarray(right)])


@functools.cache
def _originals():
    rng = np.random.default_rng(0)
    plain = by_pillow(photo(rng, 20, 27))
    resources = segment(0xED, b"Photoshop 3.0\x008BIM\x03\xed\0\0\0\0\0\x10" + bytes(16))
    return [
        *(ordinary(seed, 60) for seed in range(60, 200, 3)),
        *(handmade(n, 20, 30, [(2, 1), (1, 2), (1, 1)], interval=n, largest=20 + 20 * n) for n in range(4)),
        *[stereo_pair(rng), without(plain, 0xC4), without(with_segments(plain, segment(0xE1, exif_of(6))), 0xE0)] * 2,
        with_segments(plain, xmp_of('tiff:Orientation="8"'), resources, segment(0xE2, b"ICC_PROFILE\0\1\1data")),
    ]


def _damage(rng, data):
    """Changes the bytes in place, as often in the header as after it."""
    scan = max(data.find(b"\xff\xda"), 1)
    at = int(rng.integers(*pick(rng, [(0, scan), (scan - 1, max(len(data), scan))])))
    telling = pick(rng, [0, 1, 2, 3, 0x11, 0x22, 0x41, 0x7F, 0xC0, 0xC4, 0xD0, 0xD1, 0xD9, 0xDA, 0xDB, 0xFF])
    match rng.integers(10):
        case 0 | 1 | 2:
            data[at : at + 1] = bytes(byte ^ 1 << rng.integers(8) for byte in data[at : at + 1])
        case 3 | 4:
            data[at : at + 1] = [telling]
        case 5:
            data[at : at + 5] = rng.bytes(5)
        case 6:
            data[at:at] = pick(rng, [[0xFF, telling], [0xFF], rng.bytes(3), data[at : at + 40]])
        case 7:
            del data[at : at + pick(rng, [1, 2, 30, len(data)])]
        case 8:
            data[-2:] = pick(rng, [b"", b"\xff", b"\0\0\xff\xd9", b"\xff\xd0\xff\xd9", b"\xff\xd9junk", data])
        case _:
            # Most of a header is tables, so this aims at the few bytes that follow a marker.
            at = data.find(b"\xff", at) + int(rng.integers(1, 20))
            data[at : at + 1] = [pick(rng, [telling, rng.integers(256)])]


def mutated(seed):
    """A small file with a few bytes changed, or with whole segments moved, dropped, cut short or taken from another."""
    rng = np.random.default_rng(seed)
    (segments, scan), (others, _) = (split(pick(rng, _originals())) for _ in range(2))
    if rearranged := rng.random() < 0.2:
        at, own = int(rng.integers(len(segments))), pick(rng, segments)
        short = segment(segments[at][1], segments[at][4 : rng.integers(4, len(segments[at]) + 1)])
        segments[at : at + int(rng.integers(2))] = pick(rng, [[], [own], [pick(rng, others)], [short]])
    data = bytearray(b"\xff\xd8" + b"".join(segments) + scan)
    for _ in range(pick(rng, [1, 1, 1, 2, 4]) - rearranged):
        _damage(rng, data)
    return bytes(data)
