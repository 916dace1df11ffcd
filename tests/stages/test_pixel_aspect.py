"""Stages that keep the aspect ratio, on frames whose pixels are not square."""

import numpy as np
import pytest

import clflow
from tests.support.common import noise, pipeline
from tests.support.pictures import OPENCV_SLACK, assert_close, opencv_resize, opencv_slack

STORED = noise((36, 32, 3), "uint8")
# It is shown as 36x64.
FRAME = clflow.Frame(STORED, format="rgb", height=36, width=32, aspect=2)


def run(engine, *stages, frame=FRAME):
    return engine.run_sync(pipeline(stages, x={"format": "rgb"}), frame)


def test_a_letterbox_has_the_shape_that_is_shown_and_maps_to_the_stored_pixels(engine):
    result = run(engine, {"op": "letterbox", "height": 48, "width": 48})
    expected = np.pad(opencv_resize(STORED, 27, 48), [(10, 11), (0, 0), (0, 0)], constant_values=114)
    assert_close(result["output"], expected, OPENCV_SLACK)
    np.testing.assert_allclose(result.geometry["output"].to_source([0, 10, 48, 37]), [0, 0, 32, 36], atol=1e-12)


def test_unletterbox_gives_the_stored_pixels(engine):
    stages = [{"op": op, "filter": "nearest"} for op in ("letterbox", "unletterbox")]
    result = run(engine, stages[0] | {"height": 64, "width": 64}, stages[1] | {"like": "x"})
    assert_close(result["output"], STORED)


@pytest.mark.parametrize(
    ("stages", "size"),
    [
        ([{"op": "resize", "shorter_side": 18}], (18, 32)),
        ([{"op": "resize", "height": 32, "width": 32, "fit": True}], (18, 32)),
        ([{"op": "slice", "axes": {"W": [0, 9]}}, {"op": "resize", "height": 18}], (18, 9)),
        ([{"op": "rotate", "degrees": 90, "only": "landscape"}, {"op": "resize", "width": 18}], (32, 18)),
        ([{"op": "resize", "height": 20, "width": 20}, {"op": "resize", "shorter_side": 10}], (10, 10)),
        ([{"op": "pad_to", "match": "square"}], (64, 32)),
        ([{"op": "fit_canvas", "tile": [8, 8], "canvases": [[8, 8], [8, 16]], "rule": "internvl"}], (8, 16)),
    ],
    ids=str,
)
def test_sizes(engine, stages, size):
    assert run(engine, *stages)["output"].shape[-3:-1] == size


@pytest.mark.parametrize("filter", ["linear", pytest.param("area", marks=pytest.mark.heavy)])
def test_crops_that_keep_their_shape(engine, filter):
    stage = {"op": "crop_resize", "input": "x", "boxes": "boxes", "height": 12, "width": 12, "fit": "pad"}
    cropping = pipeline([stage | {"filter": filter}], x={"format": "rgb"}, boxes={})
    result = engine.run_sync(cropping, {"x": FRAME, "boxes": np.array([[2, 4, 22, 24]])})
    expected = np.pad(opencv_resize(STORED[4:24, 2:22], 6, 12, filter), [(3, 3), (0, 0), (0, 0)])
    assert_close(result["output"][0], expected, opencv_slack(filter))
    np.testing.assert_allclose(result.geometry["output"].to_source([0, 3, 12, 9]), [2, 4, 22, 24])


@pytest.mark.parametrize("fields", [{"height": 360}, {"shorter_side": 360}, {"height": 360, "width": 640, "fit": True}])
def test_a_width_that_is_shown_between_two_pixels_costs_the_result_none(engine, fields):
    dvd = clflow.Frame(np.zeros((480, 720, 3), "uint8"), format="rgb", height=480, width=720, aspect=32 / 27)
    assert run(engine, {"op": "resize", **fields}, frame=dvd)["output"].shape == (360, 640, 3)
