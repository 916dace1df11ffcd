"""Bayer, 4:2:2 and 4:4:4 inputs."""

import cv2
import numpy as np
import pytest

from clflow import ClflowError, Frame, sources
from tests.support import formats, pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.formats import BAYER, FINER
from tests.support.oclgrind import run_under_oclgrind
from tests.support.pictures import OPENCV_SLACK, assert_close, converting

AS_RGB = pipeline([{"op": "to_layout", "layout": "HWC"}], x={"format": "rgb"})


@pytest.mark.parametrize(("format", "dtype"), [*((format, "uint8") for format in BAYER), ("bayer_grbg", "uint16")])
def test_120_mosaics_equal_opencv_on_one_plan(format, dtype):
    sizes = [(3, 3), *np.random.default_rng(0).integers(3, 100, (119, 2))]
    items = [noise(size, dtype, seed) for seed, size in enumerate(sizes)]
    with engine_with({}) as engine:
        for item, actual in zip(items, engine.run_sync(converting(format), items, join=False)["output"], strict=True):
            assert_same(actual, formats.demosaiced(format, item), item.shape)
        assert_same(engine.run_sync(converting(format), items[1])["output"], formats.demosaiced(format, items[1]))
        assert engine.stats().plans == 1


def test_a_mosaic_fuses_with_what_follows_in_the_kernels_of_a_gpu():
    batch = noise((2, 9, 301), "uint16")
    stages = [
        {"op": "convert_color", "to": "bgr"},
        {"op": "flip", "axes": ["W"]},
        {"op": "to_layout", "layout": "NCHW"},
    ]
    with engine_with({"kind": "gpu", "specialise_after": 0, "specialise_from": 0}) as engine:
        actual = engine.run_sync(pipeline(stages, x={"format": "bayer_gbrg"}), batch)["output"]
        assert engine.stats().kernel_launches == 1
    expected = np.stack([formats.demosaiced("bayer_gbrg", item, "bgr") for item in batch])
    assert_same(actual, expected[:, :, ::-1].transpose(0, 3, 1, 2))


def test_bayer_frames_with_gaps_another_pattern_and_an_orientation(engine):
    deep, mosaic = noise((7, 38), "uint16"), noise((7, 38), "uint8")
    frame = formats.padded("bayer_bggr", [deep], orientation=6)
    actual = engine.run_sync(converting("bayer_rggb"), frame)["output"]
    assert_same(actual, np.rot90(formats.demosaiced("bayer_bggr", deep), -1))
    grey = pipeline([{"op": "to_layout", "layout": "HW"}], x={"format": "gray"})
    actual = engine.run_sync(grey, Frame(mosaic.tobytes(), height=7, width=38, format="bayer_grbg"))["output"]
    assert_close(actual, cv2.cvtColor(formats.demosaiced("bayer_grbg", mosaic), cv2.COLOR_RGB2GRAY), OPENCV_SLACK)


@pytest.mark.parametrize("format", FINER)
def test_arrays_and_frames_of_any_size(format):
    convert = converting(format)
    with engine_with({}) as engine:
        for seed, size in enumerate([(1, 1), (3, 3), (5, 38), (2, 67), (9, 4)]):
            samples = formats.finer_samples(format, *size, seed)
            planes, expected = formats.finer_planes(format, *samples), formats.finer_rgb(*samples)
            given = [formats.padded(format, planes), Frame(tuple(planes), height=size[0], width=size[1])]
            if format == "i444" or size[1] % 2 == 0:
                array = formats.finer_array(format, *samples)
                given += [array, Frame(array, height=size[0], width=size[1])]
            for each in given:
                assert_close(engine.run_sync(convert, each)["output"], expected, OPENCV_SLACK, size)
        # Arrays, one buffer, and planes apart.
        assert engine.stats().plans <= 3
    assert convert.infer({"x": (2, *array.shape)})["output"].shape == (2, *expected.shape)


def test_a_lone_pitch_implies_the_others_and_any_8_bit_yuv_input_takes_the_frame(engine):
    for format, pitches in [("i422", (12, 6, 6)), ("i444", (12, 12, 12))]:
        samples = formats.finer_samples(format, 4, 9)
        data = b"".join(np.pad(p, [(0, 0), (0, n - p.shape[1])]).tobytes() for p, n in zip(samples, pitches))
        frame = Frame(data, height=4, width=9, pitches=12, format=format, orientation=3)
        actual = engine.run_sync(converting("nv12"), frame)["output"]
        assert_close(actual, formats.finer_rgb(*samples)[::-1, ::-1], OPENCV_SLACK)


@pytest.mark.parametrize(
    ("name", "dtype"), [("yuv422p", "u1"), ("yuvj444p", "u1"), ("nv16", "u1"), ("bayer_gbrg16be", ">u2")]
)
def test_pyav_frames(engine, name, dtype):
    frame = pytest.importorskip("av").VideoFrame(38, 6, name)
    format = {"yuv422p": "i422", "yuvj444p": "i444", "nv16": "nv16"}.get(name)
    samples = formats.finer_samples(format, 6, 38) if format else [noise((6, 38), "uint16")]
    for plane, rows in zip(frame.planes, formats.finer_planes(format, *samples) if format else samples, strict=True):
        np.frombuffer(plane, dtype).reshape(6, -1)[:, : rows.shape[1]] = rows
    converting = pipeline([{"op": "convert_color", "to": "rgb"}], x={})
    actual = engine.run_sync(converting, frame)["output"]
    if name == "yuvj444p":
        y, u, v = samples
        assert_close(actual, pictures.textbook_rgb(y.repeat(2, 1), u, v, range="full")[:, ::2], 1)
    else:
        expected = formats.finer_rgb(*samples) if format else formats.demosaiced("bayer_gbrg", *samples)
        assert_close(actual, expected, OPENCV_SLACK)


def test_a_video_file_of_mosaics(engine, tmp_path):
    pytest.importorskip("av")
    mosaics = noise((2, 6, 38), "uint8")
    mosaics.tofile(tmp_path / "a.raw")
    options = {"video_size": "38x6", "pixel_format": "bayer_rggb8"}
    frames = list(sources.video(tmp_path / "a.raw", demuxer="rawvideo", options=options))
    expected = np.stack([formats.demosaiced("bayer_rggb", mosaic) for mosaic in mosaics])
    assert_same(engine.run_sync(AS_RGB, frames)["output"], expected)
    with pytest.raises(ClflowError, match="nothing can be converted to bayer_bggr8"):
        next(sources.video(tmp_path / "a.raw", demuxer="rawvideo", options=options, convert="bayer_bggr8"))


@pytest.mark.parametrize(
    ("spec", "data", "cause"),
    [
        ({"format": "bayer_rggb"}, noise((2, 8), "uint8"), "3 pixels a side.*2 high"),
        ({"format": "bayer_rggb"}, noise((8, 8), "float32"), "uint8 or uint16, but got float32"),
        ({"format": "bayer_rggb", "dtype": "uint16"}, Frame(bytes(32), height=4, width=4), "frombuffer"),
        ({"format": "bayer_rggb"}, Frame(bytes(24), height=4, width=4, format="nv12"), "frame is nv12"),
        ({"format": "nv12"}, Frame(bytes(16), height=4, width=4, format="bayer_rggb"), "frame is bayer_rggb"),
        ({"format": "i444"}, noise((4, 6, 3), "uint8"), r"\(3, H, W\)"),
        ({"format": "i444"}, Frame(noise((4, 6, 3), "uint8"), height=4, width=6), r"\(3, H, W\)"),
        ({"format": "i422"}, noise((5, 6), "uint8"), r"\(H\*2, W\)"),
        ({"format": "nv16"}, noise((4, 5), "uint8"), "odd sizes.*Frame"),
    ],
)
def test_refusals(engine, spec, data, cause):
    with pytest.raises(ClflowError, match=cause):
        engine.run_sync(pipeline([{"op": "convert_color", "to": "rgb"}], x=spec), data)


@pytest.mark.heavy
def test_these_and_the_conversions_to_yuv_are_clean_under_oclgrind():
    run_under_oclgrind("tests.support.oclgrind_formats")
