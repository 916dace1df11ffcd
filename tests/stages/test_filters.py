"""`blur`, `morphology`, `convolve` and `equalize` against OpenCV, on the skeletons of both kinds of device."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import clflow
from tests.support.common import assert_same, noise, pick, pipeline, to_device
from tests.support.filters import BORDERS, FILTERS, by_opencv, picture
from tests.support.generate import random_graph
from tests.support.oclgrind import run_under_oclgrind
from tests.support.warps import without_ipp

_CHANNELS = [(), (), (1,), (2,), (3,), (3,), (4,), (5,)]
_DILATE = {"op": "morphology", "kind": "dilate"}


def _run(engine, stages, array, layout="HWC"):
    return engine.run_sync(pipeline(stages, x={"layout": layout}), array)["output"]


def _assert_close(actual, expected, tolerance, note=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    assert np.abs(actual.astype(float) - expected).max() <= tolerance, note


def check_case(engine, kind, seed, count=6, **options):
    """One random stage, on pictures of many sizes, among them some that are smaller than the filter."""
    rng = np.random.default_rng([seed, len(kind)])
    stage, channels = FILTERS[kind](rng), pick(rng, _CHANNELS)
    described = pipeline([stage], x={"layout": "HWC"[: 2 + len(channels)]})
    for _ in range(count):
        x = picture(rng, channels, **options)
        _assert_close(
            engine.run_sync(described, x)["output"], by_opencv(stage, x), kind == "convolve", (stage, x.shape)
        )


def check_random_pipeline(engine, seed):
    described, inputs, expected = random_graph(np.random.default_rng(seed), 4, 0.2, arithmetic=0.2, filters=0.45)
    result = engine.run_sync(described, inputs)
    for name, array in expected.items():
        assert_same(result[name], array, described)


@pytest.mark.parametrize("kind", FILTERS)
def test_a_filter_equals_opencvs(either, kind):
    check_case(either, kind, 0)


@pytest.mark.heavy
@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 121))
@pytest.mark.parametrize("kind", FILTERS)
def test_many_filters_equal_opencvs(either, kind, seed):
    check_case(either, kind, seed, 3)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=[pytest.mark.heavy, pytest.mark.exhaustive]) for n in range(2, 120))]
)
def test_filters_in_a_random_pipeline(either, seed):
    check_random_pipeline(either, seed)


@pytest.mark.heavy
@pytest.mark.parametrize("border", BORDERS)
def test_every_border_of_a_picture_smaller_than_the_filter(either, border):
    for stage in ({"op": "blur", "size": 9}, _DILATE | {"size": [6, 9], "shape": "ellipse"}):
        for shape in ((1, 1, 3), (2, 3, 3), (3, 40, 3), (40, 2, 3)):
            x, bordered = noise(shape, "uint8"), stage | {"border": border}
            assert_same(_run(either, [bordered], x), by_opencv(bordered, x))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "stage",
    [
        {"op": "blur", "size": [255, 101]},
        {"op": "blur", "size": 47, "sigma": 30},
        {"op": "blur", "kind": "box", "size": [255, 1]},
        {"op": "blur", "kind": "median", "size": 63},
        _DILATE | {"size": [128, 64], "iterations": 2},
        _DILATE | {"size": 63, "shape": "ellipse", "kind": "erode"},
    ],
    ids=str,
)
def test_the_largest_sizes(either, stage):
    x = picture(np.random.default_rng(1), (4,), [70, 150])
    assert_same(_run(either, [stage], x), by_opencv(stage, x))


@pytest.mark.heavy
def test_a_large_box_rounds_as_opencv_does_at_the_end_of_a_row(engine):
    x = noise((3000, 13, 3), "uint8")
    with without_ipp():
        assert_same(_run(engine, [{"op": "blur", "kind": "box", "size": 28}], x), cv2.blur(x, (28, 28)))


@pytest.mark.heavy
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("int16", 1), ("uint16", 1)])
def test_other_dtypes(either, dtype, tolerance):
    x = noise((37, 70, 3), dtype)
    for stage in ({"op": "blur", "kind": "median", "size": 5}, _DILATE | {"kind": "open"}):
        assert_same(_run(either, [stage], x), by_opencv(stage, x))
    for stage in ({"op": "blur", "size": 5}, {"op": "blur", "kind": "box", "size": [3, 4]}):
        _assert_close(_run(either, [stage], x), by_opencv(stage, x), tolerance)


def test_a_list_of_many_sizes_takes_one_launch_with_its_neighbours(either):
    stages = [
        {"op": "map", "expression": "where(x > 128, 255, 0)", "dtype": "uint8"},
        _DILATE | {"size": 5},
        {"op": "cast", "dtype": "float32"},
    ]
    rng, described = np.random.default_rng(0), pipeline(stages, x={"layout": "HWC"})
    pictures = [picture(rng, (3,), [20, 47, 90, 300]) for _ in range(6)]
    before = either.stats()
    results = either.run_sync(described, pictures, join=False)["output"]
    assert either.stats().kernel_launches - before.kernel_launches == 1
    for x, result in zip(pictures, results):
        assert_same(result, by_opencv(stages[1], np.uint8(x > 128) * 255).astype("float32"))


@pytest.mark.parametrize("after", [[], [{"op": "cast", "dtype": "float32"}]])
def test_a_filter_writes_straight_into_a_target(either, after):
    blur, dtype = {"op": "blur", "size": 5}, "float32" if after else "uint8"
    x, described = noise((37, 101, 3), "uint8"), pipeline([blur, *after], x={"layout": "HWC"})
    whole, expected = to_device(either, np.full((3, *x.shape), 7, dtype)), np.full((3, *x.shape), 7, dtype)
    before = either.stats().kernel_launches
    either.run_sync(described, x, out={"output": whole[1]})
    expected[1] = by_opencv(blur, x)
    assert_same(whole.get(), expected)
    assert either.stats().kernel_launches == before + 1


def test_a_filter_may_write_over_its_input_or_into_a_strided_target(either):
    x, blur = noise((64, 64), "uint8"), {"op": "blur", "size": 7}
    there, other, described = to_device(either, x), to_device(either, x), pipeline([blur], x={"layout": "HW"})
    either.run_sync(described, there, out={"output": other.T})
    either.run_sync(described, there, out={"output": there})
    assert_same(there.get(), by_opencv(blur, x))
    assert_same(other.get(), by_opencv(blur, x).T.copy())


def test_only_the_part_that_is_cropped_is_needed(either):
    x, blur = noise((2, 3, 90, 200), "uint8"), {"op": "blur", "size": [7, 5]}
    stages = [{"op": "flip", "axes": ["W"]}, blur, {"op": "slice", "axes": {"C": [1, 3], "H": [1, 40], "W": [33, 150]}}]
    assert_same(_run(either, stages, x, "NCHW"), by_opencv(blur, x[..., ::-1], "NCHW")[:, 1:, 1:40, 33:150])


def test_floats_are_summed_in_the_order_of_their_taps(either):
    x, weights = noise((60, 9)), noise((57, 1), seed=1)
    padded, expected = np.pad(x, ((28, 28), (0, 0)), "reflect"), np.zeros_like(x)
    for row, weight in enumerate(weights):
        expected += padded[row : row + 60] * weight
    assert_same(_run(either, [{"op": "convolve", "weights": weights}], x, "HW"), expected)


def test_a_mask_of_booleans(engine):
    mask = noise((30, 41), "uint8") > 240
    assert_same(_run(engine, [_DILATE], mask, "HW"), by_opencv(_DILATE, mask.view("uint8")) > 0)


def test_weights_may_be_a_tensor(engine):
    stage = {"op": "convolve", "input": "x", "weights": "w", "dtype": "float32"}
    described, x = pipeline([stage], x={"layout": "HW"}, w={}), noise((20, 33), "uint8")
    for shape in ((5, 6), (7, 6)):
        weights = noise(shape) / 100
        found = engine.run_sync(described, {"x": x, "w": weights})["output"]
        _assert_close(found, by_opencv(stage | {"weights": weights}, x), 1e-3)


@pytest.mark.heavy
def test_a_gaussian_is_within_one_of_torchvisions(engine):
    torch, functional = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2.functional")
    x = noise((3, 40, 61), "uint8")
    for size, sigma in (([5, 9], None), ([23, 23], [0.7, 2.0])):
        expected = functional.gaussian_blur(torch.from_numpy(x), size[::-1], sigma and sigma[::-1]).numpy()
        found = _run(engine, [{"op": "blur", "size": size, "sigma": sigma, "convention": "torch"}], x, "CHW")
        _assert_close(found, expected, 1)
        assert (found != expected).mean() < 0.001


def test_equalizing_as_pillow_does(either):
    rng = np.random.default_rng(0)
    for x in [np.full((30, 30, 3), 7, np.uint8), *(picture(rng, (3,), [5, 21, 64, 259]) for _ in range(120))]:
        found = _run(either, [{"op": "equalize", "convention": "pillow"}], x)
        assert_same(found, np.asarray(ImageOps.equalize(Image.fromarray(x))))


def test_equalizing_leaves_a_flat_picture_alone(engine):
    x = np.full((30, 30, 3), 7, np.uint8)
    assert_same(_run(engine, [{"op": "equalize"}], x), cv2.merge([cv2.equalizeHist(x[..., 0].copy())] * 3))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"op": "blur"}, "give a `size`"),
        ({"op": "blur", "size": 4}, "must be odd"),
        ({"op": "blur", "size": 257}, "255"),
        ({"op": "blur", "sigma": 50}, "limit of 255"),
        ({"op": "blur", "kind": "box", "size": 3, "sigma": 1}, "go with a Gaussian"),
        ({"op": "blur", "kind": "median", "size": 65}, "at most 63"),
        (_DILATE | {"size": 101, "iterations": 3}, "size of 301"),
        (_DILATE | {"size": 65, "shape": "cross"}, "at most 63"),
        (_DILATE | {"iterations": 33}, "32"),
        ({"op": "convolve", "weights": [1, 2, 1]}, "rows of numbers"),
        ({"op": "convolve", "weights": [[1] * 64] * 2}, "limit is 63"),
        ({"op": "equalize", "grid": 65}, "64"),
        ({"op": "equalize", "grid": 4, "convention": "pillow"}, "no CLAHE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(stage, message):
    with pytest.raises(clflow.PipelineError, match=message):
        pipeline([stage], x={"layout": "HW", "dtype": "uint8"})


@pytest.mark.heavy
def test_under_oclgrind():
    run_under_oclgrind("tests.support.oclgrind_filters")


@pytest.mark.parametrize("sigma", [[0, 3], [3, 0]])
def test_one_sigma_of_zero_means_what_it_does_in_opencv(engine, sigma):
    x = noise((30, 40, 3), "uint8")
    expected = cv2.GaussianBlur(x, (11, 13), sigma[1], sigmaY=sigma[0])
    assert_same(_run(engine, [{"op": "blur", "size": [13, 11], "sigma": sigma}], x), expected)
