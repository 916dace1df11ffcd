"""The default padding of `letterbox` is a grey that has been through the stages before it."""

import cv2
import numpy as np
import pytest

import clflow
from tests.support import reference
from tests.support.common import assert_same, noise, pipeline

LETTERBOX = {"op": "letterbox", "height": 12, "width": 12, "filter": "nearest"}
NORMALIZE = {"op": "normalize", "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
PICTURE = noise((6, 12, 3), "uint8")
PADDED = np.pad(PICTURE, [(3, 3), (0, 0), (0, 0)], constant_values=114)


def run(engine, stages, x=PICTURE):
    return engine.run_sync(pipeline(stages, x={"layout": "HWC"}), x)["output"]


@pytest.mark.parametrize(
    "before",
    [
        [NORMALIZE],
        [NORMALIZE, {"op": "to_layout", "layout": "NCHW"}, {"op": "flip", "axes": ["W", "C"]}],
        [{"op": "map", "expression": "x / 127.5 - 1"}, {"op": "cast", "dtype": "float16", "materialize": True}],
        [NORMALIZE, {"op": "quantize", "scale": 0.02, "dtype": "int8"}],
        [{"op": "cast", "dtype": "uint16"}],
    ],
    ids=lambda stages: " ".join(stage["op"] for stage in stages),
)
def test_the_order_of_letterbox_and_arithmetic_makes_no_difference(engine, before):
    assert_same(run(engine, [*before, LETTERBOX]), reference.chain(before, PADDED, "HWC"))


def test_the_grey_passes_filters_and_other_padding_unchanged(engine):
    between = [
        {"op": "pad", "axes": {"H": [9, 0], "W": [9, 9]}, "fill": 5},
        {"op": "resize", "height": 6, "width": 12, "convention": "pillow"},
        {"op": "blur", "size": 3},
    ]
    assert_same(run(engine, [NORMALIZE, *between, LETTERBOX])[:3], reference.chain([NORMALIZE], PADDED, "HWC")[:3])


def test_a_gain_and_the_pictures_own_mean_keep_their_values(engine):
    stages = [
        {"op": "reduce", "input": "image", "kind": "mean", "axes": ["H", "W"], "keep": True, "name": "mean"},
        {"op": "map", "expression": "gain * (image - mean)"},
        LETTERBOX,
    ]
    result = engine.run_sync(pipeline(stages, image={"layout": "HWC"}, gain={}), {"image": PICTURE, "gain": 0.5})
    np.testing.assert_allclose(result["output"], 0.5 * (PADDED - PICTURE.mean(axis=(0, 1))), atol=1e-4)


def test_a_fill_that_is_given_is_used_as_it_is(engine):
    assert (run(engine, [NORMALIZE, LETTERBOX | {"fill": 114}])[:3] == 114).all()


@pytest.mark.parametrize("before", [[], [{"op": "normalize", "scale": 0.001}]])
def test_16_bits_need_a_fill(engine, before):
    depths = noise((6, 12, 1), "uint16")
    with pytest.raises(clflow.InputError, match=r"letterbox.*uint16.*give fill"):
        run(engine, [*before, LETTERBOX], depths)
    assert not run(engine, [*before, LETTERBOX | {"fill": 0}], depths)[:3].any()


@pytest.mark.parametrize("spec", [{"format": "rgb"}, {"layout": "HWC"}])
def test_a_field_of_gains_is_not_taken_for_a_picture(engine, spec):
    stages = [{"op": "map", "input": "x", "expression": "x * gain"}, LETTERBOX]
    described = pipeline(stages, x=spec, gain={"layout": "HW"})
    found = engine.run_sync(described, {"x": PICTURE, "gain": np.full((6, 12), 0.5, "float32")})["output"]
    assert_same(found, PADDED * np.float32(0.5))


def test_the_grey_is_grey_in_hsv(engine):
    stages = [{"op": "convert_color", "to": "hsv"}, LETTERBOX]
    found = engine.run_sync(pipeline(stages, x={"format": "rgb"}), PICTURE)["output"]
    assert_same(found, cv2.cvtColor(PADDED, cv2.COLOR_RGB2HSV))


def test_weights_that_change_the_brightness_ask_for_a_fill(engine):
    mean = {"op": "convolve", "weights": [[0.5, 0.5]], "dtype": "float32"}
    assert run(engine, [mean, LETTERBOX])[0, 0, 0] == 114
    with pytest.raises(clflow.ClflowError, match=r"convolve.*give fill"):
        run(engine, [mean | {"weights": [[1 / 255]]}, LETTERBOX])
