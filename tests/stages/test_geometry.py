import cv2
import numpy as np
import pytest

from clflow import InputError
from tests.support import pictures
from tests.support.common import noise, pipeline
from tests.support.pictures import cropping, resizing
from tests.support.warps import random_matrix, sampling

CHAINS = {
    "resize, crop": [
        {"op": "resize", "shorter_side": 33, "convention": "pillow"},
        {"op": "center_crop", "height": 20, "width": 60},
    ],
    "pad, flip, turn": [
        {"op": "pad", "axes": {"H": [3, 1], "W": [5, 0]}, "fill": "NaN"},
        {"op": "flip", "axes": "W"},
        {"op": "rotate", "degrees": 90},
        {"op": "slice", "axes": {"H": [7, -2], "W": [30, 2, -1]}},
    ],
    "turn, letterbox, turn": [
        {"op": "rotate", "degrees": 270},
        {"op": "letterbox", "height": 30, "width": 50, "fill": "NaN"},
        {"op": "to_layout", "layout": "NCHW"},
        {"op": "rotate", "degrees": 180},
        {"op": "flip", "axes": "H"},
        {"op": "transpose"},
    ],
    "turn, boxes, turn": [
        {"op": "rotate", "degrees": 90},
        {"op": "crop_resize", "boxes": "boxes", "height": 9, "width": 12},
        {"op": "rotate", "degrees": 90},
        {"op": "pad", "axes": {"W": [2, 1]}, "fill": "NaN"},
    ],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_each_pixel_maps_back_to_where_it_was_read(engine, chain):
    picture = pictures.centres(40, 56)
    first, *rest = CHAINS[chain]
    inputs = {"x": picture, "boxes": [[2.5, 3, 30, 41.25], [-4, 20, 20, 99]]} if "boxes" in chain else {"x": picture}
    specs = {name: {"layout": "HWC"} if name == "x" else {} for name in inputs}
    stages = [{**first, "input": "x"}, *rest, {"op": "to_layout", "layout": "NHWC"}]
    result = engine.run_sync(pipeline(stages, **specs), inputs)
    for item, read in enumerate(result["output"]):
        mapped = result.geometry["output"].points_to_source(pictures.centres(*read.shape[:2]), item)
        inside = ((mapped > 1) & (mapped < [55, 39])).all(axis=2) & ~np.isnan(read).any(axis=2)
        assert inside.mean() > 0.3
        # Sampled at whole pixels, Pillow's widened triangle is up to 0.086 of a pixel off centre.
        np.testing.assert_allclose(mapped[inside], read[inside], rtol=0, atol=0.09 if chain == "resize, crop" else 1e-4)


def test_letterboxed_boxes_map_back(engine):
    stages = [{"op": "letterbox", "height": 1280, "width": 1280}]
    result = engine.run_sync(pipeline(stages, x={"layout": "HWC"}), np.zeros((1571, 3775, 3), np.uint8))
    np.testing.assert_allclose(result.geometry["output"].to_source([0, 373, 1280, 906]), [0, 0, 3775, 1571], atol=1e-9)


def test_boxes_keep_their_shape_and_their_corners_order(engine):
    turning = pipeline([{"op": "rotate", "degrees": 90}], x={"layout": "NHWC"})
    geometry = engine.run_sync(turning, noise((2, 10, 20, 1), "uint8")).geometry["output"]
    assert geometry.to_source([[[1, 2, 4, 8]]] * 3).tolist() == [[[2, 6, 8, 9]]] * 3
    assert geometry.to_source([-1, 0, 11, 25], item=-1).tolist() == [0, -1, 25, 11]
    assert geometry.to_source([]).shape == (0, 4)
    assert geometry.points_to_source(np.empty((0, 2))).shape == (0, 2)


def test_each_output_has_its_own_way_back(engine):
    stages = [{"op": "resize", "input": "x", "height": side, "width": side, "name": f"at{side}"} for side in (4, 8)]
    geometry = engine.run_sync(pipeline(stages, ["at4", "at8"], x={"layout": "HWC"}), noise((16, 32, 3))).geometry
    assert {name: each.points_to_source([2, 2]).tolist() for name, each in geometry.items()} == {
        "at4": [16, 8],
        "at8": [8, 4],
    }


def test_a_crop_maps_to_its_box_as_cut_or_to_nan_if_it_has_none(engine):
    inputs = {"x": noise((20, 30, 3), "uint8"), "boxes": [[-5, 2, 10, np.inf], [9, 9, 3, 3]]}
    geometry = engine.run_sync(cropping(6, 9), inputs).geometry["output"]
    np.testing.assert_allclose(geometry.to_source([0, 0, 9, 6], item=0), [0, 2, 10, 20])
    assert np.isnan(geometry.to_source([0, 0, 9, 6], item=1)).all()


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ({"op": "concat", "inputs": ["x", "x"], "axis": "W"}, "concatenated"),
        ({"op": "reshape", "shape": [8, 2, 3], "layout": "HWC"}, "reshaped"),
        ({"op": "space_to_batch", "block": 2}, "blocks"),
    ],
)
def test_asking_raises_where_no_single_mapping_exists(engine, stage, cause):
    result = engine.run_sync(pipeline([stage], x={"layout": "HWC"}), noise((4, 4, 3), "uint8"))
    with pytest.raises(InputError, match=f"output 'output'.*{cause}"):
        result.geometry["output"].to_source([0, 0, 1, 1])


@pytest.mark.parametrize(
    ("boxes", "item", "cause"),
    [([1, 2, 3], None, "shape"), ("box", None, "numbers"), ([0] * 4, 1, "out of range"), ([0] * 4, 0.5, "whole")],
)
def test_refusals(engine, boxes, item, cause):
    geometry = engine.run_sync(resizing(2, 2), noise((4, 5, 3), "uint8")).geometry["output"]
    with pytest.raises(InputError, match=cause):
        geometry.to_source(boxes, item=item)


def test_further_columns_are_kept_and_each_row_may_name_its_item(engine):
    photos = [np.zeros((*size, 3), np.uint8) for size in [(20, 40), (30, 10)]]
    geometry = engine.run_sync(pictures.resizing(10, 10, format="rgb"), photos).geometry["output"]
    found = np.array([[1, 2, 3, 4, 0.9, 7], [1, 2, 3, 4, 0.5, 8], [0, 0, 10, 10, 0.1, 9]])
    expected = [[4, 4, 12, 8, 0.9, 7], [1, 6, 3, 12, 0.5, 8], [0, 0, 40, 20, 0.1, 9]]
    for items in ([0, 1, 0], np.array([0.0, -1.0, 0.0])):
        np.testing.assert_allclose(geometry.to_source(found, item=items), expected)
    np.testing.assert_allclose(geometry.to_source(found[:1], item=0), expected[:1])
    landmarks = np.ones((2, 5, 2))
    np.testing.assert_allclose(geometry.points_to_source(landmarks, item=[1, 0]), landmarks * [[[1, 3]], [[4, 2]]])
    np.testing.assert_allclose(geometry.matrix(item=1), np.diag([1, 3, 1]))
    assert geometry.to_source(np.empty((0, 6)), item=[]).shape == (0, 6)
    for items, cause in [([0, 1], "shape"), ([0, 2, 0], "item 2 is out of range"), ([0, 0.5, 1], "whole number")]:
        with pytest.raises(InputError, match=cause):
            geometry.to_source(found, item=items)


def test_boxes_and_points_go_from_the_source_and_back(engine):
    stages = [{"op": "slice", "axes": {"W": [10, 30]}}, {"op": "resize", "height": 10, "width": 10}]
    stages.append({"op": "flip", "axes": "W"})
    photos = [np.zeros((*size, 3), np.uint8) for size in [(20, 40), (50, 35)]]
    geometry = engine.run_sync(pipeline(stages, x={"format": "rgb"}), photos).geometry["output"]
    boxes, items = np.array([[12, 4, 16, 8, 7], [20, 5, 36, 60, 8], [0, 0, 8, 8, 9]]), [0, 1, 0]
    expected = [[7, 2, 9, 4, 7], [-3, 1, 5, 12, 8], [11, 0, 15, 4, 9]]
    np.testing.assert_allclose(geometry.from_source(boxes, items), expected)
    np.testing.assert_allclose(geometry.to_source(expected, items), boxes)
    keypoints = [[[12, 4, 1], [30, 20, 0]]]
    np.testing.assert_allclose(geometry.points_from_source(keypoints, 0), [[[9, 2, 1], [0, 10, 0]]])
    np.testing.assert_allclose(geometry.points_to_source([[[9, 2, 1], [0, 10, 0]]], 0), keypoints)
    assert geometry.from_source([], 0).shape == (0, 4)

    clipped = [[7, 2, 9, 4, 7], [0, 1, 5, 10, 8], [10, 0, 10, 4, 9]]
    np.testing.assert_allclose(geometry.from_source(boxes, items, clip=True), clipped)
    np.testing.assert_allclose(geometry.to_source(expected, items, clip=True)[1], [20, 5, 35, 50, 8])
    np.testing.assert_allclose(geometry.to_source([-99, -99, 99, 99], 0, clip=True), [0, 0, 40, 20])


def test_points_go_through_a_perspective_warp_as_in_opencv(engine):
    matrix = random_matrix(np.random.default_rng(5), 30, 40, perspective=True)
    inputs = {"x": noise((30, 40, 3), "uint8"), "places": np.array([matrix, np.zeros((3, 3))])}
    geometry, points = engine.run_sync(sampling("warp"), inputs).geometry["output"], pictures.centres(30, 40)
    expected = cv2.perspectiveTransform(points.astype(float) - 0.5, matrix) + 0.5
    np.testing.assert_allclose(geometry.points_from_source(points, 0), expected, atol=1e-9)
    assert np.isnan(geometry.from_source([0, 0, 5, 5], 1, clip=True)).all()


def mixing(expression):
    stages = [
        {"op": "flip", "input": "a", "axes": "W", "name": "flipped"},
        {"op": "flip", "axes": "W", "name": "restored"},
        {"op": "flip", "input": "b", "axes": "W", "name": "flipped_b"},
        {"op": "resize", "input": "small", "like": "flipped", "filter": "nearest", "name": "enlarged"},
        {"op": "map", "expression": expression},
    ]
    inputs = dict.fromkeys(("a", "b"), noise((4, 10), "uint8")) | {"small": noise((2, 5), "uint8"), "f": 1}
    return pipeline(stages, f={}, **{name: {"layout": "HW"} for name in ("a", "b", "small")}), inputs


@pytest.mark.parametrize("expression", ["where(f, flipped, a)", "a + flipped", "where(f, flipped, b)", "a + flipped_b"])
def test_a_mix_of_tensors_that_were_moved_apart_has_no_mapping(engine, expression):
    result = engine.run_sync(*mixing(expression))
    with pytest.raises(InputError, match="mappings differ"):
        result.geometry["output"].matrix()


@pytest.mark.parametrize(
    ("expression", "x"),
    [("where(f, restored, a)", 1), ("where(f, flipped, flipped_b)", 9), ("flipped * b", 9), ("flipped + enlarged", 9)],
)
def test_a_mix_of_tensors_that_agree_keeps_their_mapping(engine, expression, x):
    assert engine.run_sync(*mixing(expression)).geometry["output"].points_to_source([1, 2]).tolist() == [x, 2]
