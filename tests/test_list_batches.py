import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

from clflow import InputError
from tests import pictures
from tests.pictures import OPENCV_SLACK, assert_close, cropping, opencv_resize, resizing
from tests.support import assert_same, engine_with, noise, pipeline

PICTURES = [noise((*size, 3), "uint8", seed) for seed, size in enumerate([(20, 31), (9, 5), (40, 40), (20, 31)])]
RESIZED = np.stack([opencv_resize(picture, 7, 11, "nearest") for picture in PICTURES])
RESIZING = resizing(7, 11, "nearest", format="rgb")


@pytest.fixture(scope="module", params=["host", "device"])
def either(request, engine):
    if request.param == "host":
        yield engine
    else:
        with engine_with({"memory": "device"}) as copying:
            yield copying


def test_pictures_of_different_sizes_become_one_result(either):
    assert_same(either.run_sync(RESIZING, PICTURES)["output"], RESIZED)
    assert_same(either.run_sync(RESIZING, {"x": tuple(PICTURES[:1])})["output"], RESIZED[:1])


def test_items_with_a_batch_axis_are_joined_along_it(either):
    items = [np.stack([PICTURES[0], PICTURES[3]]), PICTURES[1][None][:0], PICTURES[2]]
    assert_same(either.run_sync(RESIZING, items)["output"], RESIZED[[0, 3, 2]])


async def test_a_list_through_a_preset_maps_each_item_back(engine):
    photos = [pictures.photo(*size) for size in [(300, 451), (400, 100), (31, 17)]]
    result = await engine.run("letterbox", photos)
    expected = np.concatenate([pictures.as_tensor(pictures.letterboxed(photo)) for photo in photos])
    assert_close(result["tensor"], expected, 1e-6 + OPENCV_SLACK / 255)
    geometry = result.geometry["tensor"]
    np.testing.assert_allclose(geometry.to_source([0, 107, 640, 533], item=0), [0, 0, 451, 300], atol=1e-9)
    np.testing.assert_allclose(geometry.to_source([240, 0, 400, 640], item=1), [0, 0, 100, 400], atol=1e-9)
    with pytest.raises(InputError, match="item="):
        geometry.to_source([0, 0, 1, 1])


def test_frames_of_different_formats(either):
    stages = [{"op": "convert_color", "to": "rgb"}, {"op": "resize", "height": 7, "width": 11, "filter": "nearest"}]
    items = [(format, *pictures.samples(format, *size)) for format, size in [("nv12", (9, 13)), ("i420", (20, 6))]]
    frames = [pictures.padded_frame(*item) for item in items]
    expected = np.stack([opencv_resize(pictures.opencv_rgb(*item), 7, 11, "nearest") for item in items])
    assert_close(either.run_sync(pipeline(stages, x={"format": "nv12"}), frames)["output"], expected, OPENCV_SLACK)


def test_on_the_device_and_into_the_callers_array(either):
    left = either.run_sync(RESIZING, PICTURES, on_device=True)["output"]
    assert_same(left.get(), RESIZED)
    target = cla.to_device(left.queue, np.full((6, 7, 11, 3), 9, np.uint8))
    on_device = [cla.to_device(left.queue, picture) for picture in PICTURES[:2]]
    middle = target[1:5]
    assert either.run_sync(RESIZING, on_device + PICTURES[2:], out={"output": middle})["output"] is middle
    assert_same(target.get(), np.pad(RESIZED, [(1, 1), (0, 0), (0, 0), (0, 0)], constant_values=9))
    with pytest.raises(InputError, match="out 'output'"):
        either.run_sync(RESIZING, PICTURES, out={"output": target})
    with pytest.raises(InputError, match="contiguous"):
        either.run_sync(RESIZING, PICTURES[:3], out={"output": target[::2]})
    with pytest.raises(InputError, match="no output 'outptu'"):
        either.run_sync(RESIZING, PICTURES, out={"outptu": middle})


def test_into_one_image(either):
    stages = [{"op": "resize", "height": 7, "width": 11, "filter": "nearest"}, {"op": "to_image"}]
    packing = pipeline(stages, x={"format": "rgb"})
    expected = np.pad(RESIZED, [(0, 0)] * 3 + [(0, 1)]).reshape(28, 11, 4)
    assert_same(either.run_sync(packing, PICTURES)["output"], expected)
    image = either.run_sync(packing, PICTURES, on_device=True)["output"]
    queue, read = cl.CommandQueue(image.context), np.empty_like(expected)
    cl.enqueue_copy(queue, read, image, origin=(0, 0), region=(11, 28))
    assert_same(read, expected)
    either.run_sync(packing, PICTURES[::-1], out={"output": image})
    cl.enqueue_copy(queue, read, image, origin=(0, 0), region=(11, 28))
    assert_same(read.reshape(4, 7, 11, 4)[::-1], expected.reshape(4, 7, 11, 4))


@pytest.mark.parametrize("form", [np.array, list])
def test_each_picture_may_have_its_own_boxes_or_none(either, form):
    boxes = [form(each) for each in ([], [[0, 0, 5, 9], [1, 2, 3, 4]], [[8, 8, 30, 20]])]
    result = either.run_sync(cropping(6, 9), {"x": PICTURES[:3], "boxes": boxes})
    cuts = [PICTURES[1], PICTURES[1][2:4, 1:3], PICTURES[2][8:20, 8:30]]
    assert_close(result["output"], np.stack([opencv_resize(cut, 6, 9) for cut in cuts]), OPENCV_SLACK)
    np.testing.assert_allclose(result.geometry["output"].to_source([0, 0, 9, 6], item=2), [8, 8, 30, 20])
    assert either.run_sync(cropping(6, 9), {"x": PICTURES[:2], "boxes": boxes[:1] * 2})["output"].shape == (0, 6, 9, 3)


def test_an_input_that_is_no_list_is_shared(engine):
    actual = engine.run_sync(cropping(6, 9), {"x": PICTURES, "boxes": [[1, 2, 4, 8]]})["output"]
    assert_close(actual, np.stack([opencv_resize(picture[2:8, 1:4], 6, 9) for picture in PICTURES]), OPENCV_SLACK)


def test_a_list_longer_than_the_memory_limit_holds_at_once():
    with engine_with({"memory": "device"}, memory_limit=1 << 16, depth=2) as engine:
        assert_same(engine.run_sync(RESIZING, PICTURES * 50)["output"], np.tile(RESIZED, (50, 1, 1, 1)))
        assert engine.stats().peak_device_bytes <= 1 << 16


@pytest.mark.parametrize(
    ("stages", "inputs", "cause"),
    [
        (pictures.converting("rgb", "bgr"), PICTURES, "item 1 gives.*one size"),
        (RESIZING, [PICTURES[0], PICTURES[1].astype("float32")], "item 1 gives float32"),
        (RESIZING, [PICTURES[0], PICTURES[1][..., :2]], "item 1 of the batch.*3 channels"),
        (RESIZING, [], "empty"),
        (resizing(7, 11, layout="HWN"), PICTURES, "N is not the first axis"),
        (cropping(6, 9), {"x": PICTURES, "boxes": [np.zeros((1, 4))] * 3}, "differ in length"),
    ],
)
def test_refusals(engine, stages, inputs, cause):
    launches = engine.stats().kernel_launches
    with pytest.raises(InputError, match=cause):
        engine.run_sync(stages, inputs)
    assert engine.stats().kernel_launches == launches
