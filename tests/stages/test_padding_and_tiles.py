"""The stages that processors of pictures are made of, against numpy."""

import pickle

import numpy as np
import pytest

import clflow
from clflow import InputError, Pipeline, PipelineError
from tests.support.common import assert_same, engine_with
from tests.support.pictures import assert_close, pillow_resize

RNG = np.random.default_rng(0)


def noise(height, width):
    return RNG.integers(0, 256, (height, width, 3), np.uint8)


def of_picture(*stages, outputs=None, **spec):
    return Pipeline.load({"inputs": {"x": {"format": "rgb", **spec}}, "stages": list(stages), "outputs": outputs})


def padded(array, height, width):
    return np.pad(array, [(0, height - array.shape[0]), (0, width - array.shape[1])] + [(0, 0)] * (array.ndim - 2))


LARGEST = {"op": "pad_to", "match": "largest"}
MASKED = of_picture(
    {**LARGEST, "name": "pixels"},
    {"op": "full", "input": "x", "layout": "NHW", "dtype": "bool"},
    {**LARGEST, "name": "mask"},
    {"op": "sizes", "input": "x", "units": [1, 4], "name": "sizes"},
    outputs=["pixels", "mask", "sizes"],
)


def test_lists_are_padded_to_their_largest_by_one_plan_and_one_launch_for_each_kernel():
    with clflow.Engine() as engine:
        for count in (2, 3, 5, 9, 4):
            given = [noise(*RNG.integers(1, 60, 2)) for _ in range(count)]
            before, result = engine.stats().kernel_launches, engine.run_sync(MASKED, given)
            size = np.max([each.shape[:2] for each in given], axis=0)
            assert_same(result["pixels"], np.stack([padded(each, *size) for each in given]))
            assert_same(result["mask"], np.stack([padded(np.ones(each.shape[:2], bool), *size) for each in given]))
            assert result["sizes"].tolist() == [[len(each), -(-each.shape[1] // 4)] for each in given]
            assert (engine.stats().plans, engine.stats().kernel_launches - before) == (1, 3)
        np.testing.assert_array_equal(result.geometry["pixels"].to_source([1, 2, 3, 4], item=3), [1, 2, 3, 4])


def test_items_that_are_kept_apart_are_not_padded(engine):
    given = [noise(5, 9), noise(8, 6)]
    for actual, expected in zip(engine.run_sync(of_picture(LARGEST), given, join=False)["output"], given, strict=True):
        assert_same(actual, expected)


def test_a_later_stage_pads_what_an_earlier_one_has_padded(engine):
    # Alone, the first would be the wider after its resize.
    pipeline = of_picture({**LARGEST, "axes": "H"}, {"op": "resize", "shorter_side": 8, "filter": "nearest"}, LARGEST)
    assert engine.run_sync(pipeline, [noise(2, 16), noise(8, 24)])["output"].shape == (2, 8, 24, 3)


def test_an_item_that_does_not_fit_is_named(engine):
    pipeline = of_picture({"op": "pad_to", "size": [8, 8]}, LARGEST)
    with pytest.raises(InputError, match=r"item 1 of the batch: stage 0 \(pad_to\).*larger than the size \[8, 8\]"):
        engine.run_sync(pipeline, [noise(5, 5), noise(9, 5)])


def test_a_list_is_joined_along_n_behind_axes_of_one_element(engine):
    pipeline = of_picture({"op": "rearrange", "pattern": "h w c -> 1 h w c", "layout": "BNWC"})
    given = [noise(2, 5), noise(3, 5)]
    assert_same(engine.run_sync(pipeline, given)["output"], np.concatenate(given)[None])


@pytest.mark.parametrize(
    ("fields", "margins", "mode"),
    [
        ({"match": "square", "align": "center", "fill": 7}, [(2, 3), (0, 0)], {"constant_values": 7}),
        ({"size": [9, 4], "longer": "keep", "mode": "edge"}, [(0, 6), (0, 0)], {"mode": "edge"}),
        ({"multiple": 8, "margin": 1, "mode": "symmetric", "align": "center"}, [(2, 3), (4, 4)], {"mode": "symmetric"}),
    ],
)
def test_pad_to(engine, fields, margins, mode):
    picture = noise(3, 8)
    actual = engine.run_sync(of_picture({"op": "pad_to", **fields}), picture)["output"]
    assert_same(actual, np.pad(picture, [*margins, (0, 0)], **mode))


TILED = of_picture(
    {"op": "resize", "height": 8, "width": 8, "convention": "pillow", "name": "whole"},
    {"op": "fit_canvas", "input": "x", "tile": [8, 8], "canvases": [[8, 8], [8, 16], [24, 8]], "rule": "internvl"}
    | {"convention": "pillow", "name": "canvas"},
    {"op": "tiles", "tile": [8, 8], "overview": "whole", "place": "first", "name": "tiles"},
    {"op": "sizes", "input": "canvas", "units": [8, 8], "lone": 0, "name": "grid"},
    {"op": "sizes", "input": "canvas", "among": [[24, 8], [8, 8]], "name": "place"},
    {"op": "positions", "input": "canvas", "patch": 8, "name": "positions"},
    outputs=["tiles", "grid", "place", "positions"],
)
GRIDS = {(30, 33): (1, 1), (11, 23): (1, 2), (70, 20): (3, 1), (9, 9): (1, 1), (20, 400): (1, 2)}


def check_tiles(result, picture):
    rows, columns = GRIDS[picture.shape[:2]]
    tiles = pillow_resize(picture, 8 * rows, 8 * columns).reshape(rows, 8, columns, 8, 3).swapaxes(1, 2)
    overview = [pillow_resize(picture, 8, 8)] * (rows * columns > 1)
    assert_same(result["tiles"], np.stack([*overview, *tiles.reshape(-1, 8, 8, 3)])[None])
    assert result["grid"].tolist() == [[rows, columns] if overview else [0, 0]]
    assert result["place"].tolist() == [[{(3, 1): 1, (1, 1): 2, (1, 2): 0}[rows, columns]]]
    assert result["positions"].tolist() == [[[[x, y] for x in range(columns)] for y in range(rows)]]


def test_tiles_of_many_sizes_alone_and_in_a_list_take_one_plan():
    given = [noise(*size) for size in GRIDS]
    with clflow.Engine() as engine:
        together = engine.run_sync(TILED, given, join=False)
        for at, picture in enumerate(given):
            check_tiles({name: items[at] for name, items in together.items()}, picture)
            check_tiles(engine.run_sync(TILED, picture), picture)
        assert engine.stats().plans == 1


def blurred_and_zoomed(picture, size):
    """scikit-image's recipe, in doubles."""
    for new in size:
        old = len(picture)
        sigma = (old / new - 1) / 2
        if (radius := int(4 * sigma + 0.5)) > 0:
            weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
            wide = np.pad(picture, [(radius, radius), (0, 0), (0, 0)], "reflect")
            picture = sum(weight * wide[at : at + old] for at, weight in enumerate(weights / weights.sum()))
        first, share = np.divmod(np.abs((np.arange(new) + 0.5) * old / new - 0.5), 1)
        wide, first = np.pad(picture, [(0, 1), (0, 0), (0, 0)], "reflect"), first.astype(int)
        picture = (wide[first] + (wide[first + 1] - wide[first]) * share[:, None, None]).swapaxes(0, 1)
    return picture


GAUSSIAN = of_picture({"op": "gaussian_resize", "height": 6, "width": 20}, dtype="float32")


@pytest.mark.heavy
def test_gaussian_resize_of_many_sizes_takes_one_plan():
    given = [noise(*size) / np.float32(255) for size in [(50, 70), (2, 3), (6, 20), (7, 300), (200, 9)]]
    with clflow.Engine() as engine:
        for actual, picture in zip(engine.run_sync(GAUSSIAN, given)["output"], given, strict=True):
            assert_close(actual, blurred_and_zoomed(picture, (6, 20)).astype(np.float32), 1e-6)
        assert engine.stats().plans == 1


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{"specialise_after": 0}, {"kind": "gpu", "memory": "device"}], ids=str)
def test_other_kinds_of_plan_give_the_same_bytes(engine, options):
    cases = [
        (MASKED, [noise(5, 9), noise(8, 6)]),
        (TILED, noise(70, 20)),
        (GAUSSIAN, noise(50, 7) / np.float32(255)),
    ]
    with engine_with(options) as other:
        for pipeline, given in cases:
            expected = engine.run_sync(pipeline, given)
            for name, actual in other.run_sync(pipeline, given).items():
                assert_same(actual, expected[name])


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ({"op": "pad_to", "size": [4]}, "size has 1 entries"),
        ({"op": "pad_to", "size": [4, 4], "match": "square"}, "either size or match"),
        ({"op": "pad_to", "axes": ["H", "H"]}, "named twice"),
        ({"op": "sizes", "units": [2]}, "one number for each axis"),
        ({"op": "full", "layout": "NT"}, "needs axis T"),
        ({"op": "fit_canvas", "tile": [8, 8], "canvases": [[8, 12]], "rule": "internvl"}, "whole tiles"),
        ({"op": "gaussian_resize", "height": 4, "width": 4}, "works on float32"),
        ({"op": "resize", "size_rule": "qwen", "multiple": 28}, "needs min_pixels and max_pixels"),
        ({"op": "resize", "size_rule": "sam", "longer_side": 9, "multiple": 2}, "multiple does not go with"),
        ({"op": "resize", "height": 4, "width": 4, "patch": 2}, "patch does not go with"),
    ],
)
def test_a_wrong_stage_is_refused(stage, cause):
    with pytest.raises(PipelineError, match=cause):
        of_picture(stage, dtype="uint8")


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        ({"op": "tiles", "tile": [2, 7]}, "not made of whole tiles"),
        ({"op": "resize", "size_rule": "glpn", "multiple": 8}, "4x900 is too thin or too small for size_rule glpn"),
        ({"op": "resize", "size_rule": "qwen", "multiple": 2, "min_pixels": 4, "max_pixels": 99}, "too thin"),
    ],
)
def test_a_picture_that_does_not_suit_is_refused(stage, cause):
    with pytest.raises(InputError, match=cause):
        of_picture(stage).infer((4, 900, 3))


def test_pipelines_survive_a_pickle():
    assert [pickle.loads(pickle.dumps(each)) for each in (MASKED, TILED)] == [MASKED, TILED]


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_pad_pad_to_and_center_crop_have_the_same_modes(engine, mode):
    stages = [
        {"op": "pad", "axes": {"H": [7, 2], "W": [0, 9]}, "name": "a"},
        {"op": "pad_to", "size": [14, 14], "align": "center", "name": "b"},
        {"op": "center_crop", "height": 14, "width": 14, "name": "c"},
    ]
    padding = of_picture(*(stage | {"input": "x", "mode": mode} for stage in stages), outputs=["a", "b", "c"])
    given = [noise(*size) for size in np.random.default_rng(1).integers(2, 14, (20, 2))]
    result = engine.run_sync(padding, given, join=False)
    for x, a, b, c in zip(given, *result.values(), strict=True):
        assert_same(a, np.pad(x, [(7, 2), (0, 9), (0, 0)], mode))
        assert_same(b, np.pad(x, [*(((14 - side) // 2, (15 - side) // 2) for side in x.shape[:2]), (0, 0)], mode))
        assert_same(c, b)
