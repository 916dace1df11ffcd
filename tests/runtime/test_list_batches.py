import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import clflow
from clflow import InputError
from clflow.engine import executors_of
from clflow.runtime.memory import copies as host_copies
from clflow.runtime.opencl import private
from tests.support import exactness, pictures
from tests.support.common import assert_same, engine_with, noise, pipeline, to_device
from tests.support.pictures import OPENCV_SLACK, assert_close, cropping, opencv_resize, resizing

PICTURES = [noise((*size, 3), "uint8", seed) for seed, size in enumerate([(20, 31), (9, 5), (40, 40), (20, 31)])]
RESIZED = np.stack([opencv_resize(picture, 7, 11, "nearest") for picture in PICTURES])
RESIZING = resizing(7, 11, "nearest", format="rgb")
_TO_IMAGE = [{"op": "cast", "dtype": "float32"}, {"op": "to_layout", "layout": "NHWC"}, {"op": "to_image"}]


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
    actual = engine.run_sync(cropping(6, 9), {"x": PICTURES, "boxes": np.array([[1, 2, 4, 8]])})["output"]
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


def test_a_list_of_photos_is_one_upload_and_one_launch_for_each_kernel(discrete, monkeypatch):
    # The tall one has its rows resized first, and one is huge among tiny ones.
    sizes = [(300, 451), (700, 300), (1, 1), (2, 9), (2100, 3000), (256, 256), (9, 2)]
    photos, uploads, write = [noise((*size, 3), "uint8") for size in sizes], [], private.write_buffer
    discrete.run_sync("imagenet", photos[:2])
    # With threads to share the copies, a list this long may go up in stretches, as test_staging.py shows.
    monkeypatch.setattr(host_copies, "cores", lambda: 1)
    monkeypatch.setattr(private, "write_buffer", lambda *given: uploads.append(given[2].size) or write(*given))
    before = discrete.stats()
    actual = discrete.run_sync("imagenet", photos)["tensor"]
    assert_close(actual, np.concatenate([exactness.RECIPES["imagenet"](photo) for photo in photos]), 1e-6)
    after = discrete.stats()
    assert (after.kernel_launches - before.kernel_launches, after.plans, after.runs - before.runs) == (
        3,
        before.plans,
        7,
    )
    records, pixels = sorted(uploads)
    assert records < 8192 and pixels == after.bytes_uploaded - before.bytes_uploaded < sum(p.nbytes for p in photos)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("limit", [None, 1 << 15])
@pytest.mark.parametrize("memory", ["host", "shared", "device"])
def test_items_kept_apart_or_joined_whatever_their_plans_and_pieces(memory, limit, on_device):
    turning = pipeline([{"op": "rotate", "degrees": 90}], x={"format": "rgb"})
    items = [PICTURES[0], PICTURES[1][::-1], PICTURES[2], PICTURES[2][:0], PICTURES[3][::-1], PICTURES[1]] * 4

    def on_host(array):
        return array.get() if on_device else array

    with engine_with({"memory": memory}, memory_limit=limit) as engine:
        result = engine.run_sync(turning, items, join=False, on_device=on_device)
        assert type(result["output"]) is list and len(result["output"]) == len(items) and "24 items" in repr(result)
        for actual, item in zip(result["output"], items):
            assert_same(on_host(actual), np.rot90(item, -1))
        np.testing.assert_allclose(result.geometry["output"].points_to_source([0, 0], item=2), [0, 40])
        full = [item for item in items if item.size]
        joined = engine.run_sync(RESIZING, full, on_device=on_device)["output"]
        assert_same(on_host(joined), np.stack([opencv_resize(item.copy(), 7, 11, "nearest") for item in full]))
        assert engine.stats().kernel_launches < len(items) * 2
        assert engine.stats().peak_device_bytes <= (limit or 1 << 20)


async def test_join_is_for_lists_alone_and_does_not_go_with_out(engine):
    assert_same((await clflow.run(RESIZING, PICTURES[0], join=False))["output"], RESIZED[0])
    assert_same(clflow.run_sync(RESIZING, PICTURES[:1], join=False)["output"][0], RESIZED[0])
    with pytest.raises(InputError, match="join=False"):
        await engine.run(RESIZING, PICTURES, join=False, out={"output": to_device(engine, RESIZED)})


@pytest.mark.parametrize(
    ("side", "pinned", "after", "launches"),
    [(600, False, [], 2), (600, True, [], 2), (1200, False, [], 3), (600, False, _TO_IMAGE, 3)],
    ids=["ordinary", "pinned", "large", "images"],
)
def test_across_a_bus_frames_of_a_prepared_size_share_their_launches(side, pinned, after, launches):
    described = pipeline([{"op": "resize", "height": 7, "width": 11, "filter": "nearest"}, *after], x={"format": "rgb"})
    frames = [noise((side, side, 3), "uint8", seed) for seed in range(3)]
    expected = np.stack([opencv_resize(frame, 7, 11, "nearest") for frame in frames])
    with engine_with({"memory": "device"}) as engine:
        for at, frame in enumerate(frames if pinned else ()):
            frames[at] = engine.empty(frame.shape, "uint8")
            frames[at][...] = frame
        engine.prepare_sync(described, frames)
        builds = engine.stats().builds
        actual = engine.run_sync(described, frames)["output"]
        assert_same(actual.reshape(3, 7, 11, -1)[..., :3], expected.astype(actual.dtype))
        assert (engine.stats().kernel_launches, engine.stats().builds) == (launches, builds)


def test_large_frames_of_a_prepared_size_go_one_by_one_with_no_copy(copies):
    frames = [noise((600, 600, 3), "uint8", seed) for seed in range(3)]
    with engine_with({"memory": "host"}) as engine:
        engine.prepare_sync(RESIZING, frames)
        copies.clear()
        actual = engine.run_sync(RESIZING, frames)["output"]
        assert_same(actual, np.stack([opencv_resize(frame, 7, 11, "nearest") for frame in frames]))
        assert engine.stats().kernel_launches == 3
        assert max(copies, default=0) <= RESIZED[0].nbytes or executors_of(engine)[0].resources.target.memory != "host"
