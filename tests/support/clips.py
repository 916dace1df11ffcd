"""Real encoded video for tests, and what other libraries make of it."""

import struct

import numpy as np
from PIL import Image

from tests.support.common import PHOTO

BT709, BT601 = 1, 6


def encode(path, sizes, *, colorspace=BT601, full=False, format="yuv420p", codec="libx264", **container):
    """The photo, drifting sideways, with one frame per (height, width). A change of size needs a bare .h264."""
    import av

    with open(path, "wb") as file:
        for height, width in dict.fromkeys(sizes):
            photo = np.asarray(Image.open(PHOTO).resize((width, height)))
            with av.open(file, "w", **container) as output:
                stream = output.add_stream(codec, rate=25, width=width, height=height, pix_fmt=format)
                stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, 2 if full else 1
                stream.codec_context.options = {"g": "5"} | ({"preset": "ultrafast"} if codec == "libx264" else {})
                for at in range(sizes.count((height, width))):
                    frame = av.VideoFrame.from_ndarray(np.roll(photo, 7 * at, axis=1), "rgb24").reformat(format=format)
                    output.mux(stream.encode(frame))
                output.mux(stream.encode())
    return path


def packets(path):
    """Each frame's bytes, and where they start in the file."""
    import av

    with av.open(str(path)) as container:
        return [(bytes(packet), packet.pos) for packet in container.demux(video=0) if packet.size]


def cut(path, frame, share):
    """End the file after that share of a frame."""
    whole, found = path.read_bytes(), packets(path)
    data, start = found[frame]
    before, at = found[frame - 1]
    end = start + int(len(data) * share) if share else whole.index(before, at) + len(before)
    path.write_bytes(whole[:end])
    return path


def displayed(path, a, b, c, d):
    """Give an .mp4 file's track the display matrix that takes (x, y) to (a x + c y, b x + d y)."""
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *(round(each * 65536) for each in (a, b, 0, c, d)))
    path.write_bytes(data)
    return path


def decoded(path, format=None):
    """Each frame as PyAV gives it: by default its I420 planes, as (H*3/2, W)."""
    import av

    with av.open(str(path)) as container:
        return [frame.to_ndarray(format=format) for frame in container.decode(video=0)]


def rgb_by_formula(i420, red, blue, full=False):
    """The standards' own arithmetic, in float64."""
    height, width = i420.shape[0] * 2 // 3, i420.shape[1]
    y = i420[:height].astype(float)
    u, v = i420[height:].reshape(2, height // 2, width // 2).repeat(2, 1).repeat(2, 2) - 128.0
    if not full:
        y, u, v = np.maximum(y - 16, 0) * 255 / 219, u * 255 / 224, v * 255 / 224
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    return np.stack([r, (y - red * r - blue * b) / (1 - red - blue), b], axis=2).clip(0, 255)


def letterboxed(rgb):
    """OpenCV's resize and border to 640x640, as (1, 3, 640, 640) from 0 to 1."""
    import cv2

    ratio = 640 / max(rgb.shape[:2])
    height, width = (round(side * ratio) for side in rgb.shape[:2])
    top, left = (640 - height) // 2, (640 - width) // 2
    small = cv2.resize(rgb, (width, height))
    boxed = cv2.copyMakeBorder(
        small, top, 640 - height - top, left, 640 - width - left, cv2.BORDER_CONSTANT, value=(114,) * 3
    )
    return (boxed * np.float32(1 / 255)).transpose(2, 0, 1)[None]


def numbered(count, size=(48, 64)):
    """Frames that all differ, and move smoothly enough for an encoder to choose B-frames."""
    photo = np.asarray(Image.open(PHOTO).resize(size[::-1]))
    return [np.roll(photo, (at // size[1], at), axis=(0, 1)) for at in range(count)]


def write(path, pictures, codec="libx264", format="yuv420p", *, stamps=None, rate=25, muxing=None, **settings):
    """RGB arrays or PyAV frames as a video. `settings` are the encoder's attributes, and `stamps` count 1/rate."""
    import av

    frames = [
        av.VideoFrame.from_ndarray(each, "rgb24").reformat(format=format) if isinstance(each, np.ndarray) else each
        for each in pictures
    ]
    with av.open(str(path), "w", options=muxing) as file:
        stream = file.add_stream(codec, rate=rate, width=frames[0].width, height=frames[0].height, pix_fmt=format)
        stream.codec_context.thread_count = 1
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame, stamp in zip(frames, stamps or range(len(frames))):
            frame.pts, frame.pict_type = stamp, 0
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def x264(extra="", keyint=12):
    """The options for groups of that length, with three B-frames in a row."""
    return {"preset": "veryfast", "x264-params": f"keyint={keyint}:scenecut=0:bframes=3:b-adapt=0:{extra}".strip(":")}


def remux(source, path, change, muxing=None):
    """The packets that `change(number, packet)` gives, unless that is None, in a new file."""
    import av

    with av.open(str(source)) as old, av.open(str(path), "w", options=muxing) as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(old.demux(video=0)):
            if packet.size and (packet := change(number, packet)) is not None:
                packet.stream = stream
                new.mux(packet)
    return path


def luma(frame):
    """The Y plane of a frame that clflow has decoded."""
    return frame.data[0][: frame.height, : frame.width]


def lumas(path):
    """Those that PyAV gives, decoding in order."""
    return [planes[: len(planes) * 2 // 3] for planes in decoded(path)]


def in_stored_order(number, packet):
    """For `remux`: the timestamps that a careless muxer gives."""
    packet.pts = packet.dts = number * packet.duration
    return packet


def spoil(path, frame):
    """Give a packet of an MP4 or Matroska file of H.264 a length that cannot be."""
    whole = bytearray(path.read_bytes())
    data, start = packets(path)[frame]
    struct.pack_into(">I", whole, whole.index(data, start), 1 << 30)
    path.write_bytes(whole)
    return path
