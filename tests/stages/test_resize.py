import numpy as np
import pytest
from PIL import Image

from clflow import ClflowError
from tests.support import exactness, pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.pictures import FILTERS, OPENCV_SLACK, RESIZE, assert_close, opencv_slack, resizing


def run(engine, stage, picture):
    return engine.run_sync(pipeline([stage], x={"layout": "HWC"}), picture)["output"]


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("convention", RESIZE)
def test_uint8_at_200_size_pairs(engine, specialised, convention, filter):
    ways = [(specialised, 200), (engine, 20)]
    largest, sizes = max(exactness.resize_difference(each, convention, filter, count=count) for each, count in ways)
    assert largest <= (0 if convention == "pillow" else 1 if filter == "cubic" else OPENCV_SLACK), sizes


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("convention", RESIZE)
@pytest.mark.parametrize(("dtype", "slack"), [("uint16", 1), ("float16", 1e-3), ("float32", 2e-6)])
def test_wider_types(engine, dtype, slack, convention, filter):
    # Pillow's cubic rounds between its passes, and its second pass can turn a difference of 1 into 2.
    slack = 0 if filter == "nearest" else 2 if (dtype, convention, filter) == ("uint16", "pillow", "cubic") else slack
    for height, width, *size in [(166, 80, 32, 84), (40, 60, 20, 30), (45, 50, 31, 23), (13, 17, 41, 29)]:
        for source in exactness.sources(height, width, dtype):
            actual = engine.run_sync(resizing(*size, filter, convention), source)["output"]
            assert_close(actual, RESIZE[convention](source, *size, filter), slack, (height, width))


@pytest.mark.parametrize(
    ("convention", "filter", "row", "expected"),
    [
        ("opencv", "linear", [0, 0, 0, 255, 0, 0, 0, 0], [0, 0]),
        ("opencv", "area", [0, 0, 0, 255, 0, 0, 0, 0], [64, 0]),
        ("pillow", "linear", [0, 0, 0, 255, 0, 0, 0, 0], [46, 27]),
        ("pillow", "cubic", [0, 0, 0, 255, 0, 0, 0, 0], [50, 27]),
        ("opencv", "nearest", [10, 20, 30, 40, 50], [10, 20, 40]),
        ("pillow", "nearest", [10, 20, 30, 40, 50], [10, 30, 50]),
    ],
)
def test_whose_resize(engine, convention, filter, row, expected):
    picture = np.array(row, np.uint8).reshape(1, -1, 1)
    actual = engine.run_sync(resizing(1, len(expected), filter, convention), picture)["output"]
    assert actual.ravel().tolist() == expected


def test_pillows_order_of_passes_on_each_side_of_its_threshold(engine):
    rng, telling = np.random.default_rng(0), 0
    for at in range(40):
        width, new_height = rng.integers(25, 60, 2).tolist()
        new_width = width - int(rng.integers(1, 20)) * (-1 if at % 4 == 0 else 1)
        height = new_height + max(2 * (width - new_width), 0) + at % 3 - 1
        picture = noise((height, width, 3), "uint8", at)
        expected = pictures.pillow_resize(picture, new_height, new_width, "cubic")
        assert_same(engine.run_sync(resizing(new_height, new_width, "cubic", "pillow"), picture)["output"], expected)
        across_first = pictures.pillow_resize(picture, height, new_width, "cubic")
        telling += (pictures.pillow_resize(across_first, new_height, new_width, "cubic") != expected).any()
    assert telling >= 10


@pytest.mark.skipif(not pictures.PILLOW_13, reason="only Pillow 13 can vouch for its stand-in")
def test_the_stand_in_for_older_pillows_equals_pillow_13():
    for height, width, new_height, new_width in np.random.default_rng(0).integers(1, 40, (1000, 4)).tolist():
        image = Image.fromarray(noise((height, width), "uint8"))
        expected = image.resize((new_width, new_height), Image.BICUBIC)
        assert pictures.pillow_in_two_passes(image, new_height, new_width, "cubic").tobytes() == expected.tobytes()


@pytest.mark.parametrize(("convention", "filter"), [("opencv", "linear"), ("opencv", "area"), ("pillow", "linear")])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_and_infinity_reach_only_the_pixels_that_give_them_weight(engine, convention, filter, special):
    for size in [(7, 9), (40, 50), (12, 15), (12, 45), (4, 5)]:
        marks = np.zeros((12, 15, 3), np.float32)
        marks[0, 0, 0] = marks[4, 7, 1] = marks[11, 14, 2] = 1
        picture = np.where(marks == 1, np.float32(special), np.float32(1))
        actual = engine.run_sync(resizing(*size, filter, convention), picture)["output"]
        weights = RESIZE[convention](marks, *size, filter)
        np.testing.assert_array_equal(actual[weights > 1e-6], special)
        np.testing.assert_allclose(actual[weights == 0], 1, atol=1e-5)


@pytest.mark.parametrize("convention", RESIZE)
def test_nearest_keeps_the_bits_of_any_dtype(engine, convention):
    labels = noise((9, 11, 1), "int64")
    places = RESIZE[convention](np.arange(99, dtype=np.uint8).reshape(9, 11), 5, 17, "nearest")
    assert_same(
        engine.run_sync(resizing(5, 17, "nearest", convention), labels)["output"], labels.reshape(99, 1)[places]
    )


def _blocked(batch):
    padded = np.pad(batch, [(0, 0)] * 3 + [(0, 3)])
    return padded.reshape(*batch.shape[:3], 2, 4).transpose(0, 3, 1, 2, 4)


def _texture(batch):
    return _blocked(batch).transpose(0, 2, 1, 3, 4).reshape(2 * batch.shape[1], -1, 4)


@pytest.mark.parametrize("convention", RESIZE)
@pytest.mark.parametrize(
    ("spec", "store", "last"),
    [
        ({"layout": "NHWC"}, lambda batch: batch, []),
        ({"layout": "NCHW"}, lambda batch: batch.transpose(0, 3, 1, 2), []),
        ({"layout": "WH"}, lambda batch: batch[0, :, :, 0].T, []),
        ({"layout": "NC4HW4", "channels": 5}, _blocked, []),
        ({"image": "activation", "shape": [2, 5, 21, 17]}, _texture, [{"op": "to_image"}]),
    ],
    ids=["NHWC", "NCHW", "WH", "NC4HW4", "image"],
)
def test_other_layouts(engine, convention, spec, store, last):
    batch = noise((2, 21, 17, 5), "uint8")
    stages = [{"op": "resize", "height": 12, "width": 26, "convention": convention}, *last]
    expected = np.stack([RESIZE[convention](picture, 12, 26) for picture in batch])
    actual = engine.run_sync(pipeline(stages, x=spec), store(batch).copy())["output"]
    assert_close(actual, store(expected), OPENCV_SLACK if convention == "opencv" else 0)


@pytest.mark.parametrize(("convention", "filter"), [("pillow", "cubic"), ("pillow", "linear"), ("opencv", "linear")])
def test_a_gpus_second_pass_into_rows_of_an_odd_length(convention, filter):
    picture = pictures.photo(60, 90)
    chain = pipeline(
        [{"op": "resize", "height": 701, "width": 1001, "filter": filter, "convention": convention}],
        x={"layout": "HWC"},
    )
    with engine_with({"kind": "gpu"}) as gpu:
        gpu.prepare_sync(chain, picture)
        assert_same(gpu.run_sync(chain, picture)["output"], RESIZE[convention](picture, 701, 1001, filter))


def test_gpu_kernels_with_real_uploads_and_unfused_stages():
    picture = pictures.photo(131, 157)
    with engine_with({"kind": "gpu", "memory": "device"}) as gpu, engine_with({}, fuse=False) as unfused:
        for convention, filter in [("opencv", "linear"), ("opencv", "area"), ("pillow", "cubic")]:
            for height, width in [(40, 100), (100, 60)]:
                resize = {"op": "resize", "height": height, "width": width, "filter": filter, "convention": convention}
                chain = pipeline([resize, {"op": "slice", "axes": {"H": [7, 35], "W": [5, 37]}}], x={"layout": "HWC"})
                actual = gpu.run_sync(chain, picture)["output"]
                expected = RESIZE[convention](picture, height, width, filter)[7:35, 5:37]
                assert_close(actual, expected, opencv_slack(filter) if convention == "opencv" else 0)
                assert_same(unfused.run_sync(chain, picture)["output"], actual)


@pytest.mark.parametrize(
    ("fields", "size", "expected"),
    [
        ({"shorter_side": 256}, (1080, 1920), (256, 455)),
        ({"shorter_side": 256}, (451, 300), (384, 256)),
        ({"shorter_side": 800, "max_side": 1333}, (1080, 1920), (749, 1333)),
        ({"shorter_side": 800, "max_side": 1333, "size_rule": "detr"}, (1080, 1920), (750, 1333)),
        ({"shorter_side": 8, "max_side": 10}, (1, 2000), (1, 10)),
        ({"height": 100, "width": 100, "fit": True}, (300, 451), (66, 100)),
        ({"height": 100, "width": 100, "fit": True}, (2000, 1), (100, 1)),
    ],
)
def test_sizes_that_keep_the_aspect_ratio(engine, fields, size, expected):
    picture = pictures.photo(*size)
    actual = run(engine, {"op": "resize", "filter": "nearest", **fields}, picture)
    assert_same(actual, pictures.opencv_resize(picture, *expected, "nearest"))


@pytest.mark.parametrize(("rounding", "left"), [("even", 116), ("floor", 115)])
def test_crop_rounding(engine, rounding, left):
    picture = noise((1080, 1920, 3), "uint8")
    crop = {"op": "center_crop", "height": 224, "width": 224, "rounding": rounding}
    stages = [{"op": "resize", "shorter_side": 256, "convention": "pillow"}, crop]
    actual = engine.run_sync(pipeline(stages, x={"format": "rgb"}), picture)["output"]
    assert_same(actual, pictures.pillow_resize(picture, 256, 455)[16:240, left : left + 224])


@pytest.mark.parametrize(("rounding", "above"), [("even", 1), ("floor", 2)])
def test_a_crop_pads_a_picture_that_is_too_small(engine, rounding, above):
    picture = noise((3, 10, 3), "uint8")
    actual = run(engine, {"op": "center_crop", "height": 6, "width": 4, "rounding": rounding}, picture)
    assert_same(actual, np.pad(picture[:, 3:7], [(above, 3 - above), (0, 0), (0, 0)]))


@pytest.mark.parametrize(
    ("fields", "size", "inner", "margins"),
    [
        ({"height": 1280, "width": 1280}, (1571, 3775), (533, 1280), [(373, 374), (0, 0)]),
        ({}, (1, 2000), (1, 640), [(319, 320), (0, 0)]),
        ({}, (1280, 5), (640, 2), [(0, 0), (319, 319)]),
        ({}, (1280, 7), (640, 4), [(0, 0), (318, 318)]),
        ({"align": "top_left"}, (300, 451), (426, 640), [(0, 214), (0, 0)]),
        ({"stride": 32}, (1080, 1920), (360, 640), [(12, 12), (0, 0)]),
        ({"upscale": False}, (300, 451), (300, 451), [(170, 170), (94, 95)]),
        ({"fill": [1, 2, 3], "width": 320}, (300, 451), (213, 320), [(213, 214), (0, 0)]),
        ({"convention": "pillow", "filter": "cubic"}, (451, 300), (640, 426), [(0, 0), (107, 107)]),
    ],
)
def test_letterbox(engine, fields, size, inner, margins):
    picture = pictures.photo(*size)
    resized = RESIZE[fields.get("convention", "opencv")](picture, *inner, fields.get("filter", "linear"))
    fills = np.broadcast_to(fields.get("fill", 114), 3)
    expected = np.stack([np.pad(resized[..., c], margins, constant_values=fills[c]) for c in range(3)], 2)
    assert_close(
        run(engine, {"op": "letterbox", "height": 640, "width": 640, **fields}, picture), expected, OPENCV_SLACK
    )


def test_an_empty_batch(engine):
    actual = engine.run_sync(resizing(4, 5, layout="NHWC"), np.zeros((0, 8, 8, 3), np.uint8))["output"]
    assert_same(actual, np.zeros((0, 4, 5, 3), np.uint8))


@pytest.mark.parametrize(
    ("fields", "shape", "dtype", "cause"),
    [
        ({"height": 4, "shorter_side": 4}, (8, 8, 3), "uint8", "either height and width"),
        ({"height": 4, "width": 4, "max_side": 9}, (8, 8, 3), "uint8", "max_side goes with"),
        ({"shorter_side": 4, "fit": True}, (8, 8, 3), "uint8", "fit goes with"),
        ({"shorter_side": 4}, (0, 8, 3), "uint8", "resize.*0x8"),
        ({"shorter_side": 4}, (8, 8, 3), "int32", "resize.*int32"),
        ({"shorter_side": 60000}, (1, 60000, 1), "uint8", "resize.*limit"),
    ],
)
def test_refusals(engine, fields, shape, dtype, cause):
    with pytest.raises(ClflowError, match=cause):
        run(engine, {"op": "resize", **fields}, np.zeros(shape, dtype))
