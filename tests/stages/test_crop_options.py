"""The conventions of `crop_resize`, the forms of its boxes, and its two kinds of padding."""

import numpy as np
import pytest

from clflow import PipelineError
from tests.stages.test_crops import CROSSING, EMPTY, random_boxes
from tests.support import pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.pictures import assert_close, opencv_slack

RESIZE = {**pictures.RESIZE, "pillow12": pictures.pillow12_resize, "torch": pictures.torch_resize}
FILL, HEIGHT, WIDTH = [9, 200, 77], 11, 18
HEAVY, SWEEP = pytest.mark.heavy, [pytest.mark.heavy, pytest.mark.exhaustive]
METHODS = {
    "opencv": pictures.FILTERS,
    "pillow": pictures.PILLOW,
    "pillow12": ["linear"],
    "torch": ["nearest", "nearest_exact", "linear", "cubic", "lanczos"],
}
PADDED = {"edge": "pad", "fit": "pad"}


@pytest.fixture(scope="module")
def no_doubles():
    with engine_with({"doubles": False}) as engine:
        yield engine


def cropped(engine, picture, boxes, **fields):
    stage = {"op": "crop_resize", "input": "x", "boxes": "boxes", "height": HEIGHT, "width": WIDTH, **fields}
    return engine.run_sync(pipeline([stage], x={"layout": "HWC"}, boxes={}), {"x": picture, "boxes": boxes})


def expected_crop(
    picture, box, convention="opencv", filter="linear", edge="cut", fit="stretch", fill=0, align="center"
):
    left, top, right, bottom = box
    rows, columns = np.arange(top, bottom), np.arange(left, right)
    inside = [(at >= 0) & (at < side) for at, side in zip((rows, columns), picture.shape)]
    part = picture[rows[inside[0]]][:, columns[inside[1]]]
    if edge == "pad":
        whole = np.full((len(rows), len(columns), picture.shape[2]), fill, picture.dtype)
        whole[np.ix_(*inside)], part = part, whole
    ratio, crop = min(HEIGHT / len(part), WIDTH / part.shape[1]), np.full((HEIGHT, WIDTH, 3), fill, picture.dtype)
    height, width = (max(round(side * ratio), 1) for side in part.shape[:2]) if fit == "pad" else (HEIGHT, WIDTH)
    top, left = ((HEIGHT - height) // 2, (WIDTH - width) // 2) if align == "center" else (0, 0)
    crop[top : top + height, left : left + width] = RESIZE[convention](part, height, width, filter)
    return crop


def check_options(engine, size, count, dtype="uint8", slack=0, **fields):
    """Gives the picture, the boxes and the crops."""
    height, width = size
    picture, fields = noise((*size, 3), dtype), {"fill": FILL, **fields}
    crossing = [[-7, -3, 2, 9], [width - 1, 0, width + 30, height + 2], [-width, -height, 2 * width, 2 * height]]
    thin = [[0, 0, width, height], [0, 0, 1, height], [0, 0, width, 1], [0, 0, 1, 1]]
    boxes = np.concatenate([crossing, thin, random_boxes(count, *size)])
    actual = cropped(engine, picture, boxes, **fields)["output"]
    for crop, box in zip(actual, boxes, strict=True):
        assert_close(crop, expected_crop(picture, box, **fields), slack, (box, fields))
    return picture, boxes, actual


def _marks(convention, filter, fields):
    if filter == "linear" and fields and convention in ("opencv", "pillow"):
        return ()
    return (
        HEAVY if (convention, filter, bool(fields)) in [("torch", "cubic", False), ("opencv", "area", True)] else SWEEP
    )


@pytest.mark.parametrize(
    ("convention", "filter", "fields"),
    [
        pytest.param(convention, filter, fields, marks=_marks(convention, filter, fields))
        for convention, filters in METHODS.items()
        for filter in filters
        for fields in ({}, PADDED)
    ],
    ids=str,
)
def test_each_convention_with_and_without_padding(engine, no_doubles, convention, filter, fields):
    fields, plans = {"convention": convention, "filter": filter, "fill": FILL, **fields}, engine.stats().plans
    for size, count in [((130, 90), 60), ((7, 200), 9), ((3, 2), 4)]:
        slack = opencv_slack(filter) if convention == "opencv" else 0
        picture, boxes, actual = check_options(engine, size, count, slack=slack, **fields)
        assert_same(cropped(no_doubles, picture, boxes, **fields)["output"], actual)
    assert engine.stats().plans - plans == 1
    assert (cropped(engine, picture, np.array(EMPTY[:7]), **fields)["output"] == FILL).all()


@pytest.mark.heavy
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("convention", "dtype", "slack"),
    [("pillow", "uint16", 2), ("pillow", "float32", 1e-3), ("pillow", "float16", 0.25), ("torch", "float32", 1e-3)],
)
def test_wider_types(engine, convention, dtype, slack):
    check_options(engine, (50, 70), 20, dtype, slack, convention=convention, fit="pad")


@pytest.mark.parametrize(("filter", "offset"), [("nearest", 0), ("nearest_exact", 0.5)])
def test_torchs_nearest_places_its_samples_in_float32(engine, filter, offset):
    widths, picture = np.arange(1, 700), noise((1, 700, 3), "uint8")
    boxes = [[0, 0, width, 1] for width in widths]
    places = (np.arange(WIDTH) + offset) * np.float32(widths / WIDTH)[:, None]
    actual = cropped(engine, picture, boxes, convention="torch", filter=filter)["output"]
    assert_same(actual[:, 0], picture[0, np.float32(places).astype(int)])


def test_crops_at_the_top_left(engine, no_doubles):
    fields = {"align": "top_left", "fill": FILL, **PADDED}
    picture, boxes, actual = check_options(engine, (60, 130), 120, slack=opencv_slack("linear"), **fields)
    assert_same(cropped(no_doubles, picture, boxes, **fields)["output"], actual)
    geometry = cropped(engine, picture, [[5, 7, 41, 17]], **fields).geometry["output"]
    np.testing.assert_allclose(geometry.to_source([0, 0, WIDTH, 5]), [5, 7, 41, 17])


def test_padded_crops_map_back(engine):
    picture = np.dstack([pictures.centres(60, 80), np.ones((60, 80), "float32")])
    result = cropped(engine, picture, [[-20, 10, 50, 40.5], [30.2, 20, 50, 90], CROSSING[2][0]], **PADDED)
    for item, crop in enumerate(result["output"][:2]):
        points, seen = (
            result.geometry["output"].points_to_source(pictures.centres(HEIGHT, WIDTH), item),
            crop[..., 2] == 1,
        )
        assert 10 < seen.sum() < HEIGHT * WIDTH
        np.testing.assert_allclose(points[seen], crop[seen][:, :2], atol=1e-4)
    np.testing.assert_allclose(result.geometry["output"].to_source([3, 0, 14, 11], 2), [-1024, -1024, 1104, 1084])


@pytest.mark.parametrize(
    ("fields", "given"),
    [
        ({"box_format": "xywh"}, [4, 6, 24, 12]),
        ({"box_format": "cxcywh", "margin": 0.25}, [16, 12, 16, 8]),
        pytest.param({"margin": -0.125}, [0, 4, 32, 20], marks=HEAVY),
        pytest.param({"convention": "pillow"}, [4.5, 5.5, 28.4, 17.6], marks=HEAVY),
    ],
    ids=str,
)
def test_other_ways_to_give_one_box(engine, fields, given):
    picture = noise((20, 30, 3), "uint8")
    result, convention = cropped(engine, picture, [given], **fields), fields.get("convention", "opencv")
    assert_close(result["output"][0], expected_crop(picture, [4, 6, 28, 18], convention), opencv_slack("linear"))
    np.testing.assert_allclose(result.geometry["output"].to_source([0, 0, WIDTH, HEIGHT]), [4, 6, 28, 18])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"filter": "lanczos"}, "opencv has no filter lanczos"),
        ({"margin": -0.5}, "margin"),
        ({"fit": "crop"}, "fit"),
        ({"align": "top_left"}, "align goes with fit pad"),
    ],
)
def test_refusals(engine, fields, cause):
    with pytest.raises(PipelineError, match=cause):
        cropped(engine, None, None, **fields)
