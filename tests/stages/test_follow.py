"""Masks that follow their picture."""

import cv2
import numpy as np
import pytest
from PIL import Image

import clflow
from tests.support import reference
from tests.support.common import assert_same, noise, pipeline
from tests.support.generate import random_move
from tests.support.warps import opencv_sampled, random_matrix

SWEEP = pytest.mark.heavy, pytest.mark.exhaustive
FOLLOW = {"op": "follow", "input": "mask", "like": "view", "fill": 255}


def following(stages, mask="HW", others=(), **fields):
    stages = [{"input": "image"} | stages[0], *stages[1:]]
    stages[-1] = stages[-1] | {"name": "view"}
    inputs = {"image": {"format": "rgb"}, "mask": {"layout": mask}} | {name: {} for name in others}
    return pipeline([*stages, FOLLOW | fields], ["view", "output"], **inputs)


def pairs(count, least=12, most=60, dtype="uint8"):
    sizes = np.random.default_rng(count).integers(least, most, (count, 2))
    masks = [noise(size, dtype, seed) for seed, size in enumerate(sizes)]
    return {"image": [noise((*size, 3), "uint8") for size in sizes], "mask": masks}


def test_a_list_of_any_sizes_through_crops_flips_pads_and_a_resize():
    moves = [
        {"op": "slice", "axes": {"H": [2, -1], "W": [None, None, -2]}},
        {"op": "pad", "axes": {"W": [3, 0]}, "mode": "symmetric"},
        {"op": "rotate", "degrees": 90},
        {"op": "pad", "axes": {"H": [0, 4]}, "fill": 255},
    ]
    colours = [{"op": "convert_color", "to": "bgr"}, {"op": "normalize", "scale": 0.5}]
    resize = {"op": "resize", "height": 23, "width": 31, "convention": "pillow", "filter": "cubic"}
    stages = [colours[0], *moves[:3], moves[3] | {"fill": [1, 2, 3]}, resize, colours[1]]
    inputs = pairs(40)
    with clflow.Engine() as engine:
        found = engine.run_sync(following([*stages, {"op": "to_layout", "layout": "NCHW"}]), inputs)["output"]
        assert engine.stats().plans == 1
    for mask, actual in zip(inputs["mask"], found, strict=True):
        moved = Image.fromarray(reference.chain(moves, mask, "HW"))
        assert_same(actual, moved.resize((31, 23), Image.NEAREST))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=SWEEP if seed > 1 else ()) for seed in range(40)])
def test_random_moves(engine, seed):
    rng, mask, moves = np.random.default_rng(seed), noise((13, 17, 1), "int16"), []
    moved = reference.Tensor(mask, "HWC")
    for _ in range(5):
        moves.append(random_move(rng, moved))
        moved = reference.apply(moves[-1], moved, {})
    inputs = {"image": noise((13, 17, 3), "uint8"), "mask": mask}
    assert_same(engine.run_sync(following(moves, "HWC", fill=7), inputs)["output"], moved.array, moves)


def test_masks_and_boxes_follow_each_items_own_draws(engine):
    stages = [{"op": "random_resized_crop", "height": 16, "width": 24, "name": "cut"}]
    stages.append({"op": "flip", "axes": "W", "p": 0.5})
    inputs = pairs(200)
    result = engine.run_sync(following(stages), inputs, seed=0)
    crops, flips = result.draws["cut"], result.draws["view"]["applied"]
    assert 70 < flips.sum() < 130
    corners = np.array([crops["left"], crops["top"]]).T
    boxes = np.hstack([corners, corners + np.array([crops["width"], crops["height"]]).T])
    for mask, actual, box, flipped in zip(inputs["mask"], result["output"], boxes.tolist(), flips, strict=True):
        expected = np.array(Image.fromarray(mask).crop(box).resize((24, 16), Image.NEAREST))
        assert_same(actual, expected[:, ::-1] if flipped else expected)
    left_halves = boxes - np.outer(crops["width"], [0, 0, 0.5, 0])
    found = result.geometry["view"].from_source(left_halves, item=np.arange(200))
    np.testing.assert_allclose(found, np.where(flips[:, None], [12, 0, 24, 16], [0, 0, 12, 16]), atol=1e-9)


def test_planes_of_instances_through_a_letterbox(engine):
    mask, stages = noise((5, 30, 50), "int64"), [{"op": "letterbox", "height": 20, "width": 20}]
    actual = engine.run_sync(following(stages, "NHW"), {"image": noise((30, 50, 3), "uint8"), "mask": mask})["output"]
    places = cv2.resize(np.arange(1500, dtype="float32").reshape(30, 50), (20, 12), interpolation=cv2.INTER_NEAREST)
    assert_same(
        actual, np.pad(mask.reshape(5, -1)[:, places.astype(int)], [(0, 0), (4, 4), (0, 0)], constant_values=255)
    )


def test_warps_and_padded_crops_give_a_batch_of_masks(engine):
    image, mask = noise((30, 40, 3), "uint8"), noise((30, 40), "uint8")
    matrices = np.array([random_matrix(np.random.default_rng(seed), 30, 40) for seed in range(3)])
    warping = following([{"op": "warp", "matrix": "places"}], others=["places"])
    actual = engine.run_sync(warping, {"image": image, "mask": mask, "places": matrices})["output"]
    assert_same(actual, [opencv_sampled(mask[..., None], m, filter="nearest", fill=255)[..., 0] for m in matrices])

    crop = {"op": "crop_resize", "boxes": "boxes", "height": 8, "width": 10, "edge": "pad"}
    inputs = {"image": image, "mask": mask, "boxes": np.array([[-3, 5, 7, 13], [10, 10, 30, 26]])}
    actual = engine.run_sync(following([crop], others=["boxes"]), inputs)["output"]
    assert_same(actual, [np.pad(mask[5:13, :7], [(0, 0), (3, 0)], constant_values=255), mask[10:26:2, 10:30:2]])


def test_windows_after_a_slice_at_an_offset_that_is_data(engine):
    moves = [{"op": "slice", "axes": {"W": [0, 9]}, "offset": "by"}, {"op": "windows", "size": [4, 6], "edge": "pad"}]
    mask = noise((7, 20), "uint8")
    inputs = {"image": noise((7, 20, 3), "uint8"), "mask": mask, "by": 5}
    actual = engine.run_sync(following(moves, others=["by"]), inputs)["output"]
    assert_same(actual, reference.chain([moves[1] | {"fill": 255}], mask[:, 5:14], "HW")[..., 0])


@pytest.mark.heavy
def test_it_equals_what_torchvision_gives_a_mask(engine):
    functional = pytest.importorskip("torchvision.transforms.v2.functional")
    from torchvision.tv_tensors import Mask

    stages = [
        {"op": "resize", "shorter_side": 33, "convention": "pillow"},
        {"op": "center_crop", "height": 30, "width": 30},
        {"op": "flip", "axes": "W"},
    ]
    inputs = pairs(120, most=200)
    for fields, wrap in [({}, Image.fromarray), ({"convention": "torch"}, Mask)]:
        found = engine.run_sync(following(stages, **fields), inputs)["output"]
        for mask, actual in zip(inputs["mask"], found, strict=True):
            resized = functional.resize(wrap(mask), [33], Image.NEAREST)
            assert_same(actual, functional.horizontal_flip(functional.center_crop(resized, [30, 30])))


@pytest.mark.parametrize(
    ("stages", "size", "cause"),
    [
        ([{"op": "flip", "axes": "W"}], (8, 9), "the mask is 8x9, but its picture is 8x10"),
        ([{"op": "cast", "dtype": "float32"}], (7, 10), "the mask is 7x10, but its picture is 8x10"),
        ([{"op": "space_to_depth", "block": 2}, {"op": "flip", "axes": "W"}], (8, 10), "cannot follow.*blocks"),
        ([{"op": "flip", "axes": "W"}, {"op": "map", "expression": "x + image"}], (8, 10), "cannot follow.*apart"),
    ],
)
def test_refusals(engine, stages, size, cause):
    with pytest.raises((clflow.InputError, clflow.PipelineError), match=rf"\(follow\).*{cause}"):
        engine.run_sync(following(stages), {"image": noise((8, 10, 3), "uint8"), "mask": noise(size, "uint8")})
