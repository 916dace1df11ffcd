import mmap
from dataclasses import replace

import numpy as np
import pytest

from clflow import Frame, InputError
from tests.support import pictures
from tests.support.common import assert_same, engine_with, noise
from tests.support.pictures import F_RGB, OPENCV_SLACK, YUV8, F, assert_close, converting


@pytest.fixture
def rgb(engine):
    return lambda frame, format="nv12": engine.run_sync(converting(format), frame)["output"]


def widened(plane, gap=6):
    """A view of the plane, with junk between its rows."""
    return np.pad(plane, [(0, 0), (0, gap)], constant_values=0xAA)[:, :-gap]


def test_row_pitch(rgb):
    data = np.full(32, 0xAA, np.uint8)
    data[0:4], data[8:12], data[16:20] = F
    assert_same(rgb(Frame(data, height=2, width=4, pitches=(8, 16))), F_RGB)
    assert_same(rgb(Frame(data, height=2, width=4, pitches=8)), F_RGB)


def test_plane_offset(rgb):
    data = np.insert(F, [2, 2], 0xAA, axis=0).tobytes()
    assert_same(rgb(Frame(data, height=2, width=4, offsets=(0, 16))), F_RGB)
    with pytest.raises(InputError, match=r"plane 1 ends at byte 20.* 19"):
        rgb(Frame(data[:-1], height=2, width=4, offsets=(0, 16)))


def test_odd_size(rgb):
    expected = np.full((3, 3, 3), 76, np.uint8)
    expected[2, 2] = 254, 0, 0
    assert_same(rgb(Frame(bytes([81] * 9 + [128] * 6 + [90, 240]), height=3, width=3)), expected)


@pytest.mark.parametrize("size", [(6, 8), (5, 7), (1, 1)])
@pytest.mark.parametrize("format", [*YUV8, "p010"])
def test_every_way_to_hold_a_frame(rgb, format, size):
    samples = pictures.samples(format, *size)
    planes, padded = pictures.planes(format, *samples), pictures.padded_frame(format, *samples)
    tight = Frame(b"".join(plane.tobytes() for plane in planes), height=size[0], width=size[1])
    views = tuple(widened(plane) for plane in planes)
    ways = {
        "tight": tight,
        "one row": replace(tight, data=np.frombuffer(tight.data, np.uint8)[None]),
        "odd address": replace(tight, data=memoryview(b"\xaa" + tight.data)[1:]),
        "padded": padded,
        "odd pitches": pictures.padded_frame(format, *samples, gaps=(1, 3, 5), leads=(1, 2, 3)),
        "planes": replace(tight, data=tuple(planes)),
        "planes of bytes": replace(tight, data=[plane.tobytes() for plane in planes]),
        "planes in one buffer": replace(padded, data=(padded.data,) * len(planes)),
        "views": replace(tight, data=views),
        "views and their pitches": replace(tight, data=views, pitches=[view.strides[0] for view in views]),
        "views and their copies' pitches": replace(tight, data=views, pitches=[view[0].nbytes for view in views]),
        "Fortran order": replace(tight, data=tuple(np.asfortranarray(plane) for plane in planes)),
        "bottom up": replace(tight, data=tuple(plane[::-1].copy()[::-1] for plane in planes)),
        "big-endian": replace(tight, data=tuple(plane.astype(plane.dtype.newbyteorder(">")) for plane in planes)),
    }
    if size == (6, 8):
        array = pictures.plain_array(format, *samples)
        ways["array"] = replace(tight, data=array)
        ways["view of an array"] = replace(tight, data=widened(array.reshape(len(array), -1)))
    expected = pictures.textbook_rgb(*samples) if format == "p010" else pictures.opencv_rgb(format, *samples)
    for way, frame in ways.items():
        assert_close(rgb(frame, format), expected, 1 if format == "p010" else OPENCV_SLACK, way)


def test_a_wider_array_gives_its_pitch_and_planar_chroma_has_half_of_it(rgb):
    y, u, v = pictures.samples("i420", 4, 16)
    frame = Frame(pictures.plain_array("i420", y, u, v), height=4, width=10)
    assert_close(rgb(frame, "i420"), pictures.opencv_rgb("i420", y[:, :10], u[:, :5], v[:, :5]), OPENCV_SLACK)


def test_a_mapped_buffer(rgb):
    mapped = mmap.mmap(-1, 4096)
    mapped[100:112] = F.tobytes()
    assert_same(rgb(Frame(mapped, height=2, width=4, offsets=100)), F_RGB)


@pytest.mark.parametrize("format", YUV8)
def test_a_frames_format_wins_over_the_inputs(rgb, format):
    samples = pictures.samples(format, 5, 7)
    assert_close(rgb(pictures.padded_frame(format, *samples)), pictures.opencv_rgb(format, *samples), OPENCV_SLACK)


@pytest.mark.parametrize(("format", "channels"), [("bgr", [2, 1, 0]), ("rgba", [0, 1, 2]), ("gray", [0, 0, 0])])
def test_frames_that_are_not_yuv(rgb, format, channels):
    picture = noise((5, 7, 1 if format == "gray" else len(format)), "uint8")
    data = b"\xaa" * 3 + (b"\xaa" * 5).join(row.tobytes() for row in picture)
    frame = Frame(data, height=5, width=7, pitches=picture[0].nbytes + 5, offsets=3)
    assert_same(rgb(frame, format), picture[..., channels])


def test_padding_is_left_behind_by_a_real_upload():
    samples = pictures.samples("nv12", 33, 47)
    frame = pictures.padded_frame("nv12", *samples, gaps=(2000, 1000), leads=(5000, 7000))
    with engine_with({"memory": "device"}) as engine:
        actual = engine.run_sync(converting("nv12"), frame)["output"]
        assert engine.stats().bytes_uploaded < len(frame.data) / 10
    assert_close(actual, pictures.opencv_rgb("nv12", *samples), OPENCV_SLACK)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pitches": (3, 4)}, "plane 0 has a pitch of 3"),
        ({"pitches": (4, 2)}, "plane 1 has a pitch of 2"),
        ({"pitches": 5}, "plane 1 ends at"),
        ({"pitches": (0, 4)}, "pitches must be from"),
        ({"pitches": (-4, 4)}, "pitches must be from"),
        ({"pitches": (1 << 32, 4)}, "plane 0 ends at"),
        ({"pitches": (1 << 64, 4)}, "pitches must be from"),
        ({"pitches": (float("nan"), 4)}, "pitches must be whole"),
        ({"pitches": "44"}, "pitches must be whole"),
        ({"pitches": (4, 4, 4)}, "2 planes"),
        ({"pitches": ()}, "2 planes"),
        ({"offsets": (0, 9)}, "plane 1 ends at"),
        ({"offsets": (-1, 8)}, "offsets must be from"),
        ({"offsets": (0, 1 << 32)}, "plane 1 ends at"),
        ({"offsets": [[0, 8]]}, "offsets must be whole"),
        ({"offsets": (0, 8, 10)}, "2 planes"),
        ({"offsets": ()}, "2 planes"),
        ({"height": 0}, "height must be from"),
        ({"height": 3}, "plane 1 ends at"),
        ({"width": 1 << 20}, "width must be from"),
        ({"width": 4.5}, "width must be whole"),
        ({"data": b""}, "plane 0 ends at"),
        ({"data": None}, "array or a buffer"),
        ({"data": F.astype("float32")}, "float32"),
        ({"data": F.ravel().astype("int64")}, "int64"),
        ({"data": (F[:2],)}, "2 planes"),
        ({"data": (F[:2], F[2, :3])}, "plane 1 ends at"),
        ({"format": "bayer_rggb"}, "is bayer_rggb, but the input takes nv12"),
        ({"bits": 10}, "nv12 frame cannot have `bits`"),
        ({"bits": 17}, "bits must be from 8 to 16"),
        ({"format": "i420", "data": F.astype("uint16")}, "say how many `bits`"),
        ({"transfer": "log"}, "transfer is 'log'"),
        ({"aspect": 0}, "aspect must be a number from"),
        ({"aspect": float("nan")}, "aspect must be a number from"),
        ({"aspect": [16, 9]}, "aspect must be a number from"),
        ({"interlaced": "no"}, "`interlaced` must be true or false"),
        ({"format": "mjpeg"}, "format is 'mjpeg'"),
        ({"matrix": "bt2100"}, "matrix is 'bt2100'"),
        ({"range": 255}, "range is 255"),
    ],
)
def test_a_frame_that_does_not_fit_its_buffer_is_refused(engine, rgb, fields, cause):
    launches = engine.stats().kernel_launches
    with pytest.raises(InputError, match=f"input 'x'.*{cause}"):
        rgb(replace(Frame(F.tobytes(), height=2, width=4), **fields))
    assert engine.stats().kernel_launches == launches


def test_any_pitches_and_offsets_read_the_bytes_they_name_or_are_refused(rgb):
    rng, data, accepted = np.random.default_rng(0), noise(60, "uint8"), 0
    choices = [*range(-1, 24), 59, 60, (1 << 31) - 1, 1 << 32, (1 << 32) + 4, 1 << 36]
    for _ in range(300):
        height, width = rng.integers(1, 6, 2).tolist()
        pitches, offsets = rng.choice(choices, (2, 2)).tolist()
        shapes = [(height, width), ((height + 1) // 2, width + width % 2)]
        places = [at + np.arange(h)[:, None] * p + np.arange(w) for (h, w), p, at in zip(shapes, pitches, offsets)]
        frame = Frame(data, height=height, width=width, pitches=pitches, offsets=offsets)
        if all(at.min() >= 0 and at.max() < 60 and pitch >= at.shape[1] for at, pitch in zip(places, pitches)):
            y, uv = (data[at] for at in places)
            assert_close(rgb(frame), pictures.opencv_rgb("nv12", y, uv[:, ::2], uv[:, 1::2]), OPENCV_SLACK, frame)
            accepted += 1
        else:
            with pytest.raises(InputError):
                rgb(frame)
    assert 30 < accepted < 270
