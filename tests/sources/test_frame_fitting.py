"""Frames that are turned, or in another format than their input's. The device does both."""

import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

from clflow import Engine, Frame, Input, InputError, PipelineError
from clflow.planner import decisions
from tests.support import pictures
from tests.support.common import assert_same, noise, pipeline
from tests.support.picture_files import UPRIGHT
from tests.support.pictures import OPENCV_SLACK, assert_close, converting

RGBA = noise((5, 7, 4), "uint8")
RGB = RGBA[..., :3].copy()


def frame_of(pixels, format, **fields):
    return Frame(pixels, height=pixels.shape[0], width=pixels.shape[1], format=format, **fields)


def seen(engine, frame, **spec):
    """What the stages get, after a check that it took no kernel of its own."""
    copy = pipeline([{"op": "flip", "axes": []}], x=spec)
    assert sum(step.kind == "kernel" for step in engine.prepare_sync(copy, frame).steps) == 1
    return engine.run_sync(copy, frame)["output"]


@pytest.mark.parametrize("orientation", UPRIGHT)
def test_orientation(engine, orientation):
    upright = UPRIGHT[orientation]
    assert_same(seen(engine, frame_of(RGB, "rgb", orientation=orientation), format="rgb"), upright(RGB))
    # With odd sides, turning the planes before the conversion would move the chroma.
    samples = pictures.samples("nv12", 5, 7)
    frame = replace(pictures.padded_frame("nv12", *samples), orientation=orientation)
    expected = upright(pictures.opencv_rgb("nv12", *samples))
    assert_close(seen(engine, frame, format="rgb"), expected, OPENCV_SLACK)
    assert_close(engine.run_sync(converting("nv12"), frame)["output"], expected, OPENCV_SLACK)


@pytest.mark.parametrize(
    ("preset", "format", "orientation"), [("camera_nv12", "nv12", 6), ("letterbox", "i420", 7), ("imagenet", "bgr", 8)]
)
def test_a_preset_gives_and_maps_back_to_the_upright_picture(engine, preset, format, orientation, monkeypatch):
    if format == "bgr":
        stored = noise((270, 480, 3), "uint8")
        data, rgb = stored, stored[..., ::-1]
    else:
        samples = pictures.samples(format, 270, 480)
        data = pictures.plain_array(format, *samples)
        rgb = engine.run_sync(converting(format), data)["output"]
    frame = Frame(data, height=270, width=480, format=format, orientation=orientation)
    plain = "imagenet" if format == "bgr" else "letterbox"
    upright = UPRIGHT[orientation](rgb).copy()
    found, expected = engine.run_sync(preset, frame), engine.run_sync(plain, upright)
    assert_same(found["tensor"], expected["tensor"].astype(found["tensor"].dtype))
    box = [[10, 20, 100, 200]]
    assert np.allclose(found.geometry["tensor"].to_source(box), expected.geometry["tensor"].to_source(box))
    # A rotation needs no kernel of its own, though the planner may store its result where that is faster.
    monkeypatch.setattr(decisions, "cuts_by_cost", lambda *_, **__: set())
    with Engine() as fusing:
        assert len(fusing.prepare_sync(preset, frame).steps) == len(fusing.prepare_sync(plain, upright).steps)


def test_boxes_are_in_the_upright_picture(engine):
    stages = [{"op": "crop_resize", "input": "x", "boxes": "b", "height": 4, "width": 2}]
    inputs = {"x": frame_of(RGB, "rgb", orientation=6), "b": [[1, 3, 3, 7]]}
    result = engine.run_sync(pipeline(stages, x={"format": "rgb"}, b={}), inputs)
    assert_same(result["output"][0], UPRIGHT[6](RGB)[3:7, 1:3])
    assert result.geometry["output"].to_source([0, 0, 2, 4]).tolist() == [1, 3, 3, 7]


@pytest.mark.parametrize(
    ("own", "wanted", "code"),
    [
        ("bgr", "rgb", cv2.COLOR_BGR2RGB),
        ("rgb", "bgra", cv2.COLOR_RGB2BGRA),
        ("bgra", "gray", cv2.COLOR_BGRA2GRAY),
        ("gray", "rgb", cv2.COLOR_GRAY2RGB),
    ],
)
def test_another_colour_format(engine, own, wanted, code):
    pixels = RGBA[..., : 1 if own == "gray" else len(own)].copy()
    assert_same(seen(engine, frame_of(pixels, own), format=wanted), np.atleast_3d(cv2.cvtColor(pixels, code)))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, RGB[..., ::-1]),
        ({"format": "rgb", "layout": "NCHW", "dtype": "float32"}, RGB.transpose(2, 0, 1)[None].astype("float32")),
        ({"format": "rgb", "dtype": "uint16", "shape": [1, 5, 7, 3]}, RGB[None].astype("uint16") * 257),
        ({"format": "gray", "shape": ["h", "w"]}, cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)[..., None]),
        ({"format": "gray", "shape": ["n", 5, 7]}, cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)[None, ..., None]),
        ({"format": "rgb", "layout": "NC4HW4", "channels": 3}, np.pad(RGB, [(0, 0), (0, 0), (0, 1)])[None, None]),
    ],
    ids=range(6),
)
def test_a_frame_suits_the_declared_dtype_and_layout(engine, spec, expected):
    assert_same(seen(engine, frame_of(RGB[..., ::-1], "bgr"), **spec), expected)


def test_ten_bits_into_eight(engine):
    samples = pictures.samples("p010", 5, 7)
    found = seen(engine, pictures.padded_frame("p010", *samples), format="rgb", dtype="uint8")
    assert found.dtype == np.uint8
    assert abs(found - pictures.textbook_rgb(*samples) / 257).max() < 0.51


@pytest.mark.parametrize("format", ["rgba", "bgra"])
def test_a_background_equals_pillows_composite_for_every_level_and_alpha(engine, format):
    level, alpha = np.indices((256, 256), "uint8")
    rgba = np.dstack([level, level[::-1], level, alpha])
    expected = Image.alpha_composite(Image.new("RGBA", (256, 256), (255, 77, 0)), Image.fromarray(rgba))
    frame = frame_of(rgba[..., ["rgba".index(letter) for letter in format]], format)
    assert_same(seen(engine, frame, format="rgb", background=[255, 77, 0]), np.asarray(expected)[..., :3])


def test_a_declared_shape_is_the_upright_one(engine):
    turned = Frame(bytes(36), height=4, width=6, format="nv12", orientation=6)
    assert pipeline([{"op": "convert_color", "to": "rgb"}], x={"format": "nv12", "shape": [9, 4]}).infer(turned)
    with pytest.raises(InputError, match=r"expected shape \[4, 6, 3\].*6 high and 4 wide"):
        seen(engine, turned, format="rgb", shape=[4, 6, 3])


@pytest.mark.parametrize("orientation", [0, 9, 90, 1.5, "6", None])
def test_a_wrong_orientation(engine, orientation):
    with pytest.raises(InputError, match="orientation must be"):
        seen(engine, frame_of(RGB, "rgb", orientation=orientation))


@pytest.mark.parametrize(
    ("format", "data"),
    [
        ("nv12", np.zeros((960, 480), "uint8")),
        ("i420", np.zeros((960, 480), "uint8")),
        ("p010", np.zeros((960, 480), "uint16")),
        ("nv12", (np.zeros((480, 640), "uint8"), np.zeros((320, 240, 2), "uint8"))),
        ("yuyv", np.zeros((640, 480, 2), "uint8")),
        ("rgb", np.zeros((640, 480, 3), "uint8")),
    ],
    ids=range(6),
)
def test_an_array_with_its_sides_swapped_is_refused(engine, format, data):
    with pytest.raises(InputError, match=r"rows of plane \d are shorter than its width"):
        seen(engine, Frame(data, height=480, width=640, format=format), format="rgb")


def test_a_column_of_bytes_or_a_list_of_pixels_is_just_flat(engine):
    for shape in [(-1, 1), (-1, 3)]:
        assert_same(seen(engine, Frame(RGB.reshape(shape), height=5, width=7), format="rgb"), RGB)


def test_background_as_a_field():
    spec = Input(format="rgb", background=np.uint8([1, 2, 3]))
    assert (spec.background, Input(background=255).background) == ((1, 2, 3), (255, 255, 255))
    assert pickle.loads(pickle.dumps(spec)) == spec
    for wrong in ([1, 2], [1, 2, 3, 4], [0.5, 0.5, 0.5], -1, "white", True):
        with pytest.raises(PipelineError, match="background"):
            pipeline([{"op": "transpose"}], x={"background": wrong})
