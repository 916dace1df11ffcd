"""The further filters, conventions and options of a resize, as far as they can be checked without torch."""

import itertools
import json
import pickle

import numpy as np
import pytest
from PIL import Image

from clflow import ClflowError, PipelineError, stages
from clflow.ir import torch_taps
from tests.support import pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.pictures import OPENCV_SLACK, assert_close, resizing_with

SIZES = [(12, 20), (12, 33), (5, 7), (24, 40), (150, 23), *np.random.default_rng(0).integers(2, 200, (25, 2)).tolist()]


def resized(engine, items, **fields):
    return engine.run_sync(resizing_with(12, 20, **fields), items)["output"]


@pytest.mark.parametrize("filter", ["lanczos", "hamming"])
def test_pillows_sinc_filters(engine, filter):
    items = [noise((*size, 3), "uint8") for size in SIZES]
    expected = np.stack([pictures.pillow_resize(x, 12, 20, filter) for x in items])
    assert_same(resized(engine, items, filter=filter, convention="pillow"), expected)


def test_pillow_12_goes_down_first_only_in_very_tall_pictures(engine):
    items = [noise((*size, 3), "uint8") for size in [*SIZES, (299, 3), (300, 3), (301, 3), (2501, 25), (2500, 25)]]
    expected = np.stack([pictures.pillow12_resize(x, 12, 20, "cubic") for x in items])
    assert_same(resized(engine, items, filter="cubic", convention="pillow12"), expected)
    newer = [(pictures.pillow_resize(x, 12, 20, "cubic") == old).all() for x, old in zip(items, expected)]
    assert newer[-5:] == [False, False, True, True, False]


@pytest.mark.parametrize("channels", [2, 4])
def test_premultiplied_alpha(engine, channels):
    items = [noise((*size, channels), "uint8") for size in SIZES]
    for x in items:
        x[:3, :, -1], x[-2:, :, -1] = 0, 255
    # No side of these changes enough for Pillow's versions to differ in their order of passes.
    items = [x for x in items if x.shape[0] - 12 <= max(2 * (x.shape[1] - 20), 0)]
    expected = np.stack([Image.fromarray(x).resize((20, 12), Image.BICUBIC) for x in items])
    assert_same(resized(engine, items, filter="cubic", convention="pillow", premultiply=True), expected)
    assert_same(expected[0], items[0])


def test_premultiplied_alpha_for_every_colour_and_alpha(engine):
    every = np.indices((256, 256), np.uint8).transpose(1, 2, 0).copy()
    doubling = resizing_with(256, 512, filter="area", convention="pillow", premultiply=True)
    assert_same(engine.run_sync(doubling, every)["output"], Image.fromarray(every).resize((512, 256), Image.BOX))


def test_pillows_grey_of_every_colour(engine):
    every = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)
    actual = engine.run_sync(pictures.converting("rgba", "gray", convention="pillow"), every)["output"]
    assert np.array_equal(actual[..., 0], Image.fromarray(every).convert("L"))


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("uint8", 2), ("uint16", 1)])
def test_opencvs_area_at_whole_ratios(engine, dtype, channels):
    ratios = itertools.product((1, 2, 3, 6, 49), (1, 2, 4, 5, 14))
    items = [noise((12 * down, 20 * across, channels), dtype) for down, across in ratios]
    expected = np.stack([pictures.opencv_resize(x, 12, 20, "area") for x in items])
    assert_close(resized(engine, items, filter="area"), expected, OPENCV_SLACK)


# What torch 2.14 gives.
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"filter": "nearest"}, [0, 52, 109, 208, 180, 101, 64]),
        ({"filter": "nearest_exact"}, [77, 116, 0, 117, 20, 80, 61]),
        ({"filter": "lanczos"}, [75, 112, 136, 149, 81, 118, 188]),
        ({"filter": "linear"}, [80, 114, 130, 141, 94, 122, 175]),
        ({"filter": "linear", "antialias": False}, [87, 144, 56, 117, 55, 140, 82]),
        ({"filter": "linear", "antialias": False, "align_corners": True}, [0, 50, 89, 117, 159, 191, 212]),
        ({"filter": "linear", "align_corners": True}, [82, 118, 142, 119, 95, 173, 184]),
        ({"filter": "cubic"}, [77, 114, 133, 146, 88, 118, 183]),
        ({"filter": "cubic", "antialias": False}, [87, 152, 37, 117, 32, 149, 65]),
        ({"filter": "cubic", "antialias": False, "align_corners": True}, [0, 36, 86, 117, 182, 194, 212]),
        ({"filter": "cubic", "align_corners": True}, [79, 117, 147, 116, 91, 177, 192]),
    ],
)
def test_a_row_as_torch_resizes_it(engine, fields, expected):
    row = (np.arange(47) ** 2 * 37 % 256).astype(np.uint8).reshape(1, -1, 1)
    actual = engine.run_sync(resizing_with(1, 7, convention="torch", **fields), row)["output"]
    assert actual.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("filter", "antialias"), [("linear", True), ("cubic", True), ("lanczos", True), ("linear", False), ("cubic", False)]
)
def test_the_shortcut_to_torchs_precision_agrees_with_a_search_of_every_weight(filter, antialias):
    rng = np.random.default_rng(1)
    pairs = [(int(count * 2 ** rng.uniform(-0.2, 3.2)) + 1, count) for count in rng.integers(1, 200, 250).tolist()]
    pairs += [(count * ratio + spare, count) for count in (9, 500) for ratio in (1, 2, 4) for spare in (-1, 0, 1, 2)]
    for pair in pairs:
        method = *pair, filter, antialias, False
        assert torch_taps.precision(*method) == torch_taps.searched_precision(*method), pair


def test_aligned_corners_map_back_to_the_corners(engine):
    aligned = resizing_with(9, 4, convention="torch", antialias=False, align_corners=True)
    result = engine.run_sync(aligned, pictures.centres(5, 11))
    places = pictures.centres(9, 4).reshape(-1, 2)
    matrix = result.geometry["output"].matrix()
    np.testing.assert_allclose(places @ matrix[:2, :2].T + matrix[:2, 2], result["output"].reshape(-1, 2), atol=1e-5)
    assert result["output"][[0, -1], [0, -1]].tolist() == [[0.5, 0.5], [10.5, 4.5]]


@pytest.mark.parametrize(
    "fields",
    [
        {"convention": "torch", "filter": "cubic"},
        pytest.param({"convention": "torch", "antialias": False, "align_corners": True}, marks=pytest.mark.heavy),
        pytest.param({"convention": "pillow12", "premultiply": True}, marks=pytest.mark.heavy),
        pytest.param({"filter": "area"}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_new_sizes_add_no_plan(fields):
    items = [noise((*size, 4), "uint8") for size in SIZES if fields.get("convention") or min(size) >= 20]
    with engine_with({}) as engine:
        alone = np.stack([resized(engine, x, **fields) for x in items])
        assert engine.stats().plans == 1
        assert_same(resized(engine, items, **fields), alone)
        assert engine.stats().plans <= 2


@pytest.mark.parametrize("op", ["resize", "letterbox"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"filter": "lanczos"}, "opencv has no filter lanczos"),
        ({"filter": "nearest_exact", "convention": "pillow"}, "pillow has no filter nearest_exact"),
        ({"filter": "hamming", "convention": "torch"}, "torch has no filter hamming"),
        ({"filter": "area", "convention": "torch"}, "torch has no filter area"),
        ({"antialias": False, "convention": "pillow12"}, "antialias goes with convention torch"),
        ({"align_corners": True}, "align_corners goes with convention torch"),
        ({"filter": "nearest", "convention": "torch", "align_corners": True}, "align_corners goes with filter"),
        ({"filter": "lanczos", "convention": "torch", "antialias": False}, "lanczos needs antialias"),
        ({"convention": "torch", "premultiply": True}, "premultiply"),
    ],
)
def test_what_a_library_lacks_is_refused_when_the_pipeline_is_made(op, fields, cause):
    with pytest.raises(PipelineError, match=cause):
        pipeline([{"op": op, "height": 4, "width": 4, **fields}], x={"layout": "HWC"})


@pytest.mark.parametrize(
    ("stage", "format", "dtype", "cause"),
    [
        ({"op": "resize", "shorter_side": 4, "convention": "torch"}, "rgb", "uint16", "resize.*not uint16"),
        ({"op": "resize", "shorter_side": 4, "convention": "pillow", "premultiply": True}, "rgb", "uint8", "2 or 4"),
        ({"op": "resize", "shorter_side": 4, "convention": "pillow", "premultiply": True}, "rgba", "float32", "uint8"),
        ({"op": "convert_color", "to": "gray", "convention": "pillow"}, "rgb", "float32", "grey works on uint8"),
        ({"op": "convert_color", "to": "bgr", "convention": "pillow"}, "rgb", "uint8", "goes with gray"),
    ],
)
def test_pictures_that_an_option_does_not_suit(engine, stage, format, dtype, cause):
    with pytest.raises(ClflowError, match=cause):
        engine.run_sync(pipeline([stage], x={"format": format}), np.zeros((8, 8, len(format)), dtype))


@pytest.mark.parametrize(
    "stage", [stages.Resize(shorter_side=4), stages.Letterbox(height=4, width=4), stages.ConvertColor(to="gray")]
)
def test_files_and_pickles_from_before_the_options(stage, tmp_path):
    pipeline([stage], x={"format": "rgb"}).save(tmp_path / "saved.json")
    assert json.loads((tmp_path / "saved.json").read_text())["stages"][0].keys() == {"op", *stage.model_fields_set}
    old = stage.model_copy()
    for name in ("antialias", "align_corners", "premultiply", "convention"):
        vars(old).pop(name, None)
    assert vars(pickle.loads(pickle.dumps(old))) == vars(stage)


@pytest.mark.parametrize("side", ["height", "width"])
def test_a_height_or_a_width_alone_keeps_the_aspect_ratio(engine, side):
    sizes = np.random.default_rng(0).integers(2, 150, (120, 2)).tolist()
    given, plans = [noise((*size, 3), "uint8") for size in sizes], engine.stats().plans
    found = engine.run_sync(pipeline([{"op": "resize", side: 32}], x={"format": "rgb"}), given, join=False)["output"]
    assert engine.stats().plans - plans == 1
    for picture, size, actual in zip(given, sizes, found, strict=True):
        height, width = (max(each * 32 // size[side == "width"], 1) for each in size)
        assert_close(actual, pictures.opencv_resize(picture, height, width), pictures.OPENCV_SLACK)
