"""The values of `warp` and `remap`."""

import itertools

import numpy as np
import pytest

from tests.support.common import assert_same, engine_with, noise
from tests.support.oclgrind import run_under_oclgrind
from tests.support.pictures import OPENCV_SLACK, assert_close
from tests.support.warps import BORDERS, OPENCV_5, opencv_sampled, random_map, random_matrix, sampled

pytestmark = pytest.mark.skipif(bool(OPENCV_SLACK), reason="OpenCV rounds coordinates otherwise on Arm")
KINDS = ["affine", "perspective", "map"]
FILTERS = ["linear", "nearest", "cubic"]
NEWER = pytest.mark.skipif(not OPENCV_5, reason="needs OpenCV 5")
CONVENTIONS = [pytest.param("opencv", marks=NEWER), "opencv4"]
SWEEP = pytest.mark.heavy, pytest.mark.exhaustive
NAN, INF = float("nan"), float("inf")


@pytest.fixture(scope="module")
def general():
    with engine_with({"specialise_after": 1 << 30}) as engine:
        yield engine


def check_seeded(engine, kind, count, dtype="uint8", channels=3, slack=0, least=2, most=130, **fields):
    rng = np.random.default_rng(KINDS.index(kind))
    for seed in range(count):
        size, other = rng.integers(least, most, (2, 2)).tolist()
        picture = noise((*size, channels), dtype, seed)
        if kind == "map":
            places = random_map(rng, *size, np.maximum(other, 5))
        else:
            places = random_matrix(rng, *size, kind == "perspective")
        actual = sampled(engine, "remap" if kind == "map" else "warp", picture, places, **fields)
        assert_close(actual, opencv_sampled(picture, places, **fields), slack, (seed, size, fields))


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("filter", "border"),
    [
        ("linear", "constant"),
        pytest.param("nearest", "constant", marks=pytest.mark.heavy),
        pytest.param("linear", "reflect", marks=pytest.mark.heavy),
        *(
            pytest.param(*pair, marks=SWEEP)
            for pair in [("linear", "edge"), ("nearest", "edge"), ("nearest", "reflect")]
        ),
    ],
)
def test_120_cases_equal_opencv_on_one_plan(general, kind, convention, filter, border):
    plans = general.stats().plans
    check_seeded(general, kind, 120, convention=convention, filter=filter, border=border, fill=[9, 200, 77])
    assert general.stats().plans - plans == 1


@NEWER
@pytest.mark.parametrize(
    ("kind", "border"),
    [
        pytest.param(*case, marks=() if at == 0 else pytest.mark.heavy if at % 4 == 0 else SWEEP)
        for at, case in enumerate(itertools.product(KINDS, BORDERS))
    ],
)
def test_120_cubic_cases_are_within_1_of_opencv(general, kind, border):
    plans = general.stats().plans
    check_seeded(general, kind, 120, slack=1, least=4, filter="cubic", border=border, fill=[9, 200, 77])
    assert general.stats().plans - plans == 1


@NEWER
@pytest.mark.heavy
@pytest.mark.parametrize("border", [pytest.param(each, marks=() if each == "reflect" else SWEEP) for each in BORDERS])
def test_cubic_on_floats_smaller_than_the_filter(general, border):
    check_seeded(general, "map", 30, "float32", 1, 1e-3, least=1, most=5, filter="cubic", border=border, fill=50)
    picture, far = noise((3, 4, 1)), random_map(np.random.default_rng(0), 99, 99, (30, 30))
    fields = {"filter": "cubic", "border": border, "fill": 50}
    assert_close(sampled(general, "remap", picture, far, **fields), opencv_sampled(picture, far, **fields), 1e-3)


@pytest.mark.heavy
def test_opencv_4_samples_a_cubic_filter_at_32nds_of_a_pixel(general):
    picture, points = noise((20, 30, 1), "uint8"), random_map(np.random.default_rng(0), 20, 30, (40, 40))
    actual = sampled(general, "remap", picture, points, filter="cubic", convention="opencv4")
    assert_close(actual, opencv_sampled(picture, np.rint(points * 32) / 32, filter="cubic"), 1)


@pytest.mark.heavy
@pytest.mark.exhaustive
@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "channels", "filter"),
    [
        *(("uint8", channels, "linear") for channels in (1, 2, 4, 7)),
        *((dtype, 3, "linear") for dtype in ("uint16", "float16", "float32")),
        *((dtype, 1, "nearest") for dtype in ("int16", "int32", "float32", "float64")),
    ],
)
def test_other_pixels(general, kind, convention, dtype, channels, filter):
    check_seeded(general, kind, 30, dtype, channels, convention=convention, filter=filter, fill=3)


@pytest.mark.parametrize("border", [pytest.param(each, marks=() if each == "edge" else SWEEP) for each in BORDERS])
def test_pictures_of_one_row_or_column(general, border):
    check_seeded(general, "map", 20, least=1, most=3, convention="opencv4", border=border, fill=50)


@NEWER
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_matrix_in_the_pipeline_on_a_specialised_plan(kind):
    picture, matrix = noise((60, 70, 3), "uint8"), random_matrix(np.random.default_rng(3), 60, 70, True)
    fields = {"height": 45, "width": 53, "inverse": True, "border": "edge"}
    described = {"inputs": {"x": {"layout": "CHW"}}, "stages": [{"op": "warp", "matrix": matrix, **fields}]}
    with engine_with({"kind": kind, "specialise_after": 0}) as engine:
        actual = engine.run_sync(described, picture.transpose(2, 0, 1))["output"]
    assert_same(actual, opencv_sampled(picture, matrix, **fields).transpose(2, 0, 1))


def check_wild_places(engine, picture, **fields):
    """What has no place gives the fill, or else pixels of the picture, whose levels the caller keeps from 100 up."""
    singular = [np.zeros((3, 3)), np.ones((3, 3)), [[1, 2, 0], [2, 4, 0], [0, 0, 1]]]
    wild = [[[1, 0, far], [0, 1, 0], [0, 0, 1]] for far in (NAN, INF, -INF, 1e300, -3e9)]
    far = [NAN, INF, -INF, 3e38, -3e9, 2.0**31, 2.0**24]
    points = np.array([[(each, 1) for each in far] * 3, [(1, each) for each in far] * 3], "float32")
    matrices = np.array(singular + wild)
    for op, places in (("warp", matrices), ("warp", matrices[:, :2]), ("remap", points)):
        actual = sampled(engine, op, picture, places, fill=7, **fields)
        assert (actual == 7).all() if fields.get("border", "constant") == "constant" else (actual >= 100).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "fields",
    [
        {},
        *(
            pytest.param({"convention": convention, "filter": filter, "border": border}, marks=SWEEP)
            for convention, filter, border in itertools.product(["opencv", "opencv4"], FILTERS, BORDERS)
        ),
    ],
    ids=str,
)
def test_singular_matrices_and_points_that_are_not_finite_give_the_border(general, fields):
    check_wild_places(general, noise((9, 35, 3), "uint8") | 128, **fields)


def test_far_from_the_picture_floats_are_the_fill_itself(general):
    points = np.tile(np.float32([-4.3, 2.1]), (5, 20, 1))
    assert (sampled(general, "remap", noise((6, 6, 1)), points, fill=INF) == INF).all()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("filter", "border", "corners"),
    [
        pytest.param(*case, marks=() if at % 5 == 0 else pytest.mark.exhaustive)
        for at, case in enumerate(itertools.product(FILTERS, BORDERS, [False, True]))
    ],
)
def test_grid_sample(general, filter, border, corners):
    torch = pytest.importorskip("torch")
    rng, fields = np.random.default_rng(0), {"filter": filter, "border": border, "align_corners": corners}
    mode = {"constant": "zeros", "edge": "border", "reflect": "reflection"}[border]
    for size in [(1, 2), *rng.integers(2, 90, (20, 2))]:
        batch, grids = rng.random((2, 3, *size), "float32"), rng.uniform(-3, 3, (2, 9, 37, 2)).astype("float32")
        tensors = torch.from_numpy(batch), torch.from_numpy(grids)
        expected = torch.nn.functional.grid_sample(
            *tensors, filter if filter == "nearest" else f"bi{filter}", mode, corners
        ).numpy()
        actual = sampled(general, "remap", batch, grids, x={"layout": "NCHW"}, convention="torch", **fields)
        assert_close(actual, expected.transpose(0, 2, 3, 1), 1e-5 if filter == "cubic" else 2e-7, size)


@pytest.mark.heavy
def test_these_and_crops_and_windows_are_clean_under_oclgrind():
    run_under_oclgrind("tests.support.oclgrind_warps")
