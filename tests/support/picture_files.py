"""Writes the picture files that Pillow cannot, straight from their specifications."""

import io
import struct
import tarfile
import zlib

import numpy as np
from PIL import Image

# How a picture that is stored with each EXIF orientation becomes upright.
UPRIGHT = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: x.swapaxes(0, 1)[:, ::-1],
    7: lambda x: x.swapaxes(0, 1)[::-1, ::-1],
    8: lambda x: x.swapaxes(0, 1)[::-1],
}


def encoded(picture, format="PNG", orientation=None, **options):
    """A PIL image or an array, as Pillow saves it."""
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_of_chunks(**chunks):
    named = [name.encode() + data for name, data in chunks.items() if data is not None]
    framed = (struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data)) for data in named)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def png(samples, depth, transparent=None):
    """(H, W, C) samples of that many bits: grey, grey and alpha, RGB or RGBA."""
    height, width, channels = samples.shape
    bits = np.unpackbits(samples.astype(">u2").view("u1").reshape(-1, 2), axis=1)[:, -depth:]
    rows = np.pad(np.packbits(bits.reshape(height, -1), axis=1), [(0, 0), (1, 0)])
    return png_of_chunks(
        IHDR=struct.pack(">IIBBBBB", width, height, depth, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0),
        tRNS=None if transparent is None else np.array(transparent, ">u2").tobytes(),
        IDAT=zlib.compress(rows.tobytes()),
        IEND=b"",
    )


def png_claiming(height, width):
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return png_of_chunks(IHDR=header, IDAT=zlib.compress(bytes(10)), IEND=b"")


def _box(kind, *parts, version=None):
    body = (b"" if version is None else bytes([version, 0, 0, 0])) + b"".join(parts)
    return struct.pack(">I", len(body) + 8) + kind + body


def heic(grey):
    """One lossless HEVC frame from PyAV, in the boxes of ISO/IEC 23008-12."""
    import av

    height, width = grey.shape
    with av.open(movie := io.BytesIO(), "w", "mp4") as container:
        settings = "lossless=1:range=full:bframes=0:log-level=none"
        stream = container.add_stream("libx265", 1, {"x265-params": settings}, height=height, width=width)
        frame = av.VideoFrame.from_ndarray(np.vstack([grey, np.full((height // 2, width), 128, "uint8")]), "yuv420p")
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(io.BytesIO(movie.getvalue())) as container:
        config, coded = container.streams[0].codec_context.extradata, bytes(next(container.demux()))

    def head(offset):
        properties = _box(b"hvcC", config), _box(b"ispe", struct.pack(">II", width, height), version=0)
        links = _box(b"ipma", struct.pack(">IHBBB", 1, 1, 2, 0x81, 2), version=0)
        return _box(b"ftyp", b"heic\0\0\0\0mif1heic") + _box(
            b"meta",
            _box(b"hdlr", bytes(4), b"pict", bytes(13), version=0),
            _box(b"pitm", b"\0\1", version=0),
            _box(b"iloc", struct.pack(">BBHHHHII", 0x44, 0, 1, 1, 0, 1, offset, len(coded)), version=0),
            _box(b"iinf", b"\0\1", _box(b"infe", b"\0\1\0\0hvc1\0", version=2), version=0),
            _box(b"iprp", _box(b"ipco", *properties), links),
            version=0,
        )

    return head(len(head(0)) + 8) + _box(b"mdat", coded)


def tiff(samples, order="<", planar=False, deflate=False, cmyk=False, twelve_bits=False, white_is_zero=False):
    """(H, W, C) samples of any dtype."""
    height, width, channels = samples.shape
    stored = samples.astype(samples.dtype.newbyteorder(order))
    strips = [part.tobytes() for part in (np.moveaxis(stored, 2, 0) if planar else [stored])]
    if twelve_bits:
        bits = np.unpackbits(samples.astype(">u2").view("u1").reshape(-1, 2), axis=1)[:, 4:]
        strips = [np.packbits(bits.reshape(height, -1), axis=1).tobytes()]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    lengths = [len(strip) for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [12 if twelve_bits else samples.itemsize * 8] * channels,
        259: [8 if deflate else 1],
        262: [5 if cmyk else int(not white_is_zero) if channels == 1 else 2],
        273: [8 + sum(lengths[:at]) for at in range(len(strips))],
        277: [channels],
        278: [height],
        279: lengths,
        284: [1 + planar],
        **({338: [2]} if channels == 4 and not cmyk else {}),
        339: ["uif".index(samples.dtype.kind) + 1] * channels,
    }
    body, entries = b"".join(strips) + bytes(sum(lengths) % 2), []
    for tag, values in tags.items():
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries.append(struct.pack(f"{order}HHI4s", tag, 3, len(values), packed))
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def tar_of(members, compression=""):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()
