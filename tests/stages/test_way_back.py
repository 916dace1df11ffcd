"""`resize` with `like`, and `unletterbox`."""

import numpy as np
import pytest

import clflow
from clflow import Frame, PipelineError
from tests.support import pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.pictures import OPENCV_SLACK, assert_close, opencv_resize

SIZES = [(54, 96), (96, 54), (40, 40), (7, 131), (211, 13), (30, 33)]


def back(op, photo=None, layout="HWC", **fields):
    stage = {"op": op, "input": "x", "like": "photo", **fields}
    return pipeline([stage], x={"layout": layout}, photo={"format": "rgb"} if photo is None else photo)


def unletterboxed(x, height, width, align="center", filter="linear"):
    gain = min(x.shape[0] / height, x.shape[1] / width)
    down, across = round(height * gain), round(width * gain)
    top, left = (round((room - side) / 2 - 0.1) for room, side in zip(x.shape, (down, across)))
    top, left = (top, left) if align == "center" else (0, 0)
    return opencv_resize(x[top : top + down, left : left + across], height, width, filter)


@pytest.mark.parametrize(("op", "expected"), [("resize", opencv_resize), ("unletterbox", unletterboxed)])
def test_any_size_takes_one_plan_and_no_upload_of_the_photo(op, expected):
    x, photos = noise((32, 40, 2), "uint8"), [noise((*size, 3), "uint8") for size in SIZES]
    with engine_with({"memory": "device"}) as engine:
        for photo in photos:
            before = engine.stats().bytes_uploaded
            actual = engine.run_sync(back(op), {"x": x, "photo": photo})["output"]
            assert_close(actual, expected(x, *photo.shape[:2]), OPENCV_SLACK)
            assert engine.stats().bytes_uploaded - before <= x.nbytes
        together = engine.run_sync(back(op), {"x": [x] * len(photos), "photo": photos}, join=False)["output"]
        for actual, photo in zip(together, photos, strict=True):
            assert_close(actual, expected(x, *photo.shape[:2]), OPENCV_SLACK)
        assert engine.stats().plans <= 2


@pytest.mark.parametrize("align", ["center", "top_left"])
def test_unletterbox_undoes_letterbox(specialised, align):
    stages = [
        {"op": "letterbox", "height": 64, "width": 64, "align": align, "filter": "nearest"},
        {"op": "unletterbox", "like": "x", "align": align, "filter": "nearest"},
    ]
    for size in [(32, 11), (5, 16)]:
        labels = noise(size, "int64")
        result = specialised.run_sync(pipeline(stages, x={"layout": "HW"}), labels)
        assert_same(result["output"], labels)
        np.testing.assert_allclose(result.geometry["output"].matrix(), np.eye(3), atol=1e-12)


def test_unletterbox_undoes_a_letterbox_that_left_a_small_picture_alone(engine):
    fields = {"upscale": False, "filter": "nearest"}
    photos = [noise((*size, 3), "uint8") for size in [(16, 24), (40, 8), (32, 128)]]
    boxed = engine.run_sync(
        pipeline([{"op": "letterbox", "height": 64, "width": 64, **fields}], x={"format": "rgb"}), photos
    )
    for photo, x, step in zip(photos, boxed["output"], (1, 1, 2)):
        for scale, size in [(1, {}), (4, {"height": 64, "width": 64})]:
            inputs = {"x": x[::scale, ::scale].copy(), "photo": photo}
            actual = engine.run_sync(back("unletterbox", **fields, **size), inputs)["output"]
            apart = step * scale
            assert_same(actual, photo[::apart, ::apart].repeat(apart, 0).repeat(apart, 1))


def test_planar_logits_at_a_smaller_scale(specialised):
    logits, photo = noise((1, 5, 16, 16)), np.zeros((54, 96, 3), "uint8")
    actual = specialised.run_sync(back("unletterbox", layout="NCHW"), {"x": logits, "photo": photo})["output"]
    assert_close(actual[0], np.stack([unletterboxed(plane, 54, 96) for plane in logits[0]]), 1e-4)


@pytest.mark.parametrize("photo", [{"format": "nv12"}, {"format": "rgb"}, {}], ids=str)
def test_like_a_camera_frame_as_it_is_meant_to_be_seen(engine, photo):
    x, data = noise((6, 5, 2), "uint8"), pictures.nv12_photo(20, 32)
    for orientation, size in [(1, (20, 32)), (6, (32, 20))]:
        frame = Frame(data, format="nv12", height=20, width=32, orientation=orientation)
        actual = engine.run_sync(back("resize", photo), {"x": x, "photo": frame})["output"]
        assert_close(actual, opencv_resize(x, *size), OPENCV_SLACK)


@pytest.mark.parametrize(
    ("photo", "fields", "cause"),
    [
        (None, {"height": 4, "width": 4}, "height does not go with like"),
        (None, {"size_rule": "qwen"}, "size_rule does not go with like"),
        ({"layout": "NCL", "shape": [1, 2, 3]}, {}, "like: 'photo'.*no axes H and W"),
    ],
)
def test_refusals(photo, fields, cause):
    with pytest.raises(PipelineError, match=cause):
        back("resize", photo, **fields)


def test_like_an_empty_tensor(engine):
    with pytest.raises(clflow.InputError, match=r"unletterbox.*0x4"):
        engine.run_sync(back("unletterbox"), {"x": noise((4, 4, 1)), "photo": np.zeros((0, 4, 3), "uint8")})
