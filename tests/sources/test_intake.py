"""Paths, bytes, files, PIL images, PyAV frames and torchvision's boxes as the inputs of runs and streams."""

import asyncio
import io
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from clflow import Engine, InputError, Pipeline
from clflow.planner import decisions
from clflow.sources import picture_files
from clflow.util.workers import cores
from tests.support import commands, expected_images
from tests.support.common import PHOTO, assert_same, noise, pipeline
from tests.support.picture_files import UPRIGHT, encoded, png, tiff
from tests.support.pillow import EIGHT_BIT_MODES, FORMATS, in_mode, pillows

cli = commands.cli
RGB = noise((5, 7, 3), "uint8")
SHADES = [np.full((5, 7, 3), level, "uint8") for level in range(12)]
several_cores = pytest.mark.skipif(cores() < 2, reason="one core has one decoding thread")


def copy(**spec):
    return pipeline([{"op": "flip", "axes": []}], x={"format": "rgb"} | spec)


@pytest.mark.parametrize("format", FORMATS)
def test_every_mode_in_one_list(engine, format):
    found = engine.run_sync(copy(format=format), [in_mode(mode) for mode in EIGHT_BIT_MODES])["output"]
    for mode, picture in zip(EIGHT_BIT_MODES, found, strict=True):
        assert_same(picture, np.atleast_3d(pillows(in_mode(mode), format)), mode)


async def test_every_kind_alone_and_mixed_in_a_list(engine, tmp_path):
    data = encoded(RGB)
    (tmp_path / "a.png").write_bytes(data)
    lazy = Image.open(io.BytesIO(data))
    with (tmp_path / "a.png").open("rb") as file:
        kinds = [lazy, lazy, file, file, tmp_path / "a.png", data, bytearray(data), io.BytesIO(data), RGB]
        assert_same((await engine.run(copy(), kinds))["output"], np.stack([RGB] * len(kinds)))
        for each in kinds:
            assert_same((await engine.run(copy(), each))["output"], RGB)
            assert copy(format="rgb", layout="HWC").infer(each)["output"].shape == (5, 7, 3)


def test_a_pyav_frame_of_another_format_among_pictures(engine):
    av = pytest.importorskip("av")
    frame = av.VideoFrame.from_ndarray(RGB[..., ::-1].copy(), "bgr24")
    assert_same(engine.run_sync(copy(), [frame, encoded(RGB)])["output"], np.stack([RGB, RGB]))
    assert_same(engine.run_sync(copy(), frame)["output"], RGB)


def test_an_rgb_image_into_a_bgr_input(engine):
    assert_same(engine.run_sync(copy(format="bgr"), Image.fromarray(RGB))["output"], RGB[..., ::-1])


def test_without_a_colour_format_bytes_and_images_stay_plain_arrays(engine):
    indices = in_mode("P")
    assert_same(engine.run_sync(copy(format=None), indices)["output"], np.asarray(indices))
    assert engine.run_sync(copy(format=None), b"\1\2")["output"].tolist() == [1, 2]


def test_a_sideways_jpeg_needs_no_kernel_for_its_rotation_and_maps_back_upright(engine, tmp_path, monkeypatch):
    data = encoded(Image.open(PHOTO), "JPEG", 6)
    (tmp_path / "a.jpg").write_bytes(data)
    upright = UPRIGHT[6](np.asarray(Image.open(io.BytesIO(data)))).copy()
    for source in (data, tmp_path / "a.jpg"):
        result = engine.run_sync("letterbox", source)
        expected = expected_images.letterboxed(upright)[None]
        np.testing.assert_allclose(result["tensor"], expected, atol=expected_images.LEVEL + 1e-6)
        middle = result.geometry["tensor"].points_to_source([320, 640])
        assert np.allclose(middle, [upright.shape[1] / 2, upright.shape[0]], atol=1)
    # The planner may store the rotated picture, but only where that is faster.
    monkeypatch.setattr(decisions, "cuts_by_cost", lambda *_, **__: set())
    with Engine(decode="host") as fusing:
        assert sum(step.kind == "kernel" for step in fusing.prepare_sync("letterbox", data).steps) == 1


def test_black_under_alpha_becomes_the_background(engine):
    clear, keyed = encoded(np.zeros((1, 1, 4), "uint8")), png(np.zeros((1, 1, 3)), 8, transparent=[0, 0, 0])
    assert engine.run_sync(copy(), [clear, keyed])["output"].ravel().tolist() == [0] * 6
    assert engine.run_sync(copy(background=[255] * 3), [clear, keyed])["output"].ravel().tolist() == [255] * 6


def test_a_sixteen_bit_grey_picture_goes_into_a_preset(engine):
    grey = noise((30, 40), "uint16")
    expected = expected_images.letterboxed(np.dstack([grey >> 8] * 3).astype("uint8"))
    found = engine.run_sync("letterbox", [Image.fromarray(grey), encoded(grey)])["tensor"]
    np.testing.assert_allclose(found, [expected] * 2, atol=expected_images.LEVEL + 1e-6)


@pytest.mark.parametrize(
    "spec",
    [
        {"format": None},
        {"format": "bgr", "dtype": "uint8", "background": [1, 2, 3]},
        {"format": "gray", "layout": "NCHW", "dtype": "float32"},
    ],
    ids=range(3),
)
def test_a_file_gives_the_same_tensor_as_on_the_command_line(engine, cli, spec):
    copy(**spec).save("p.json")
    for data in (encoded(RGB, "JPEG", 6), encoded(in_mode("P")), tiff(noise((5, 7, 3), "uint16"), planar=True)):
        Path("picture").write_bytes(data)
        cli("run", "p.json", "picture", "-o", "a.npy")
        assert_same(engine.run_sync("p.json", Path("picture"))["output"], np.load("a.npy"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (str(PHOTO), r"^input 'x': a str is never opened.*pathlib\.Path"),
        ([PHOTO, str(PHOTO)], "^item 1 of the batch: input 'x': a str"),
        ([PHOTO, PHOTO, PHOTO.read_bytes()[:3000], b""], "^item 2 of the batch: input 'x': .*cut short"),
        ([RGB, Path("absent.png")], "^item 1 of the batch: input 'x': absent.png: No such file"),
    ],
    ids=range(4),
)
def test_an_error_names_the_item(engine, given, cause):
    with pytest.raises(InputError, match=cause):
        engine.run_sync(copy(), given)


def test_a_picture_into_a_yuv_input(engine):
    with pytest.raises(InputError, match="takes nv12 frames; for pictures, declare a format such as rgb"):
        engine.run_sync("camera_nv12", PHOTO)


def test_prepare_reads_a_picture_once(engine, decoding):
    calls = decoding(lambda: None)
    engine.prepare_sync(copy(layout="CHW"), [encoded(RGB)])
    assert len(calls) == 1


@pytest.fixture
def decoding(monkeypatch):
    """Has a function called before each decoding, and gives the list of the threads that decoded."""

    def watch(before):
        threads, decode = [], picture_files.decode

        def watched(*arguments, **options):
            threads.append(threading.current_thread())
            before()
            return decode(*arguments, **options)

        monkeypatch.setattr(picture_files, "decode", watched)
        return threads

    return watch


@several_cores
async def test_a_list_is_decoded_off_the_loop_two_or_more_at_once(engine, decoding):
    threads = decoding(threading.Barrier(2, timeout=30).wait)
    assert_same((await engine.run(copy(), [encoded(shade) for shade in SHADES]))["output"], np.stack(SHADES))
    assert threading.current_thread() not in threads


@several_cores
@pytest.mark.parametrize("keeps_a_copy", [True, False])
async def test_a_stream_decodes_two_or_more_at_once(engine, decoding, tmp_path, kind, keeps_a_copy):
    def source():
        for at, shade in enumerate(SHADES[:9]):
            (path := tmp_path / f"{at}.png").write_bytes(encoded(shade))
            yield [path, encoded(shade), io.BytesIO(encoded(shade))][at % 3]
            # A frame that others overtook could find the window full of them, with no partner left to read.
            assert begun.acquire(timeout=30)

    def meet():
        # The first is decoded alone, as it sizes the pools.
        paired = len(threads) > 1
        begun.release()
        if paired:
            pair.wait()

    pair, begun = threading.Barrier(2, timeout=30), threading.Semaphore(0)
    threads = decoding(meet)
    async with engine.stream(copy(), kind(source()), copy=keeps_a_copy) as results:
        assert_same(np.stack([result["output"] async for result in results]), np.stack(SHADES[:9]))


async def test_a_source_may_reuse_its_file_its_buffer_and_its_image(engine, tmp_path, kind):
    path, buffer, image = tmp_path / "latest.png", bytearray(), Image.new("RGB", (7, 5))

    def source():
        for at, shade in enumerate(SHADES):
            buffer[:] = encoded(shade)
            path.write_bytes(buffer)
            image.paste(Image.fromarray(shade))
            yield [path, buffer, image][at % 3]

    async with engine.stream(copy(), kind(source())) as results:
        assert_same(np.stack([result["output"] async for result in results]), np.stack(SHADES))


@several_cores
async def test_a_stream_of_pictures_with_boxes_that_are_reused(engine, decoding):
    stages = [{"op": "crop_resize", "input": "x", "boxes": "b", "height": 2, "width": 2}]
    boxes, pair = np.zeros((1, 4)), threading.Barrier(2, timeout=30)

    def source():
        for left in range(4):
            boxes[:] = left, 0, left + 2, 2
            yield {"x": encoded(RGB), "b": boxes}

    decoding(pair.wait)
    async with engine.stream(pipeline(stages, x={"format": "rgb"}, b={}), source()) as results:
        found = [result["output"][0] async for result in results]
    assert_same(np.stack(found), np.stack([RGB[:2, left : left + 2] for left in range(4)]))


async def test_a_stream_goes_on_after_a_broken_file(engine, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"nothing")
    async with engine.stream(copy(), [encoded(RGB), tmp_path / "broken.png", encoded(RGB)]) as results:
        await anext(results)
        with pytest.raises(InputError, match=r"broken\.png: it is no picture"):
            await anext(results)
        assert (await anext(results)).index == 2


async def test_cancelling_leaves_the_rest_of_a_long_list_undecoded(engine, decoding):
    class Last(io.BytesIO):
        def __del__(self):
            dropped.set()

    go, dropped, count = threading.Event(), threading.Event(), 100 * cores()
    threads = decoding(lambda: go.wait(30))
    task = asyncio.ensure_future(engine.run(copy(), [*[encoded(RGB)] * count, Last()]))
    while not threads:
        await asyncio.sleep(0.001)
    task.cancel()
    await asyncio.wait([task])
    go.set()
    del task
    assert await asyncio.to_thread(dropped.wait, 30)
    assert len(threads) < count / 10


@pytest.mark.heavy
def test_torchvisions_boxes_are_read_in_their_own_form(engine):
    from torchvision.tv_tensors import BoundingBoxes

    stages = [{"op": "crop_resize", "input": "x", "boxes": "b", "height": 3, "width": 2}]
    crops = Pipeline.load({"inputs": {"x": {"format": "rgb"}, "b": {"shape": ["k", 4]}}, "stages": stages})
    forms = {"XYXY": [4, 1, 6, 4], "XYWH": [4, 1, 2, 3], "CXCYWH": [5, 2.5, 2, 3]}
    boxes = [BoundingBoxes([box], format=form, canvas_size=(5, 7)) for form, box in forms.items()]
    for given in (*boxes, boxes):
        result = engine.run_sync(crops, {"x": encoded(RGB), "b": given})
        assert_same(result["output"], np.stack([RGB[1:4, 4:6]] * len(given)))
        assert result.geometry["output"].to_source([0, 0, 2, 3]).tolist() == [4, 1, 6, 4]
    with pytest.raises(InputError, match=r"input 'b': the boxes are rotated \(XYWHR\)"):
        engine.run_sync(crops, {"x": RGB, "b": BoundingBoxes([[4.0, 1, 2, 3, 9]], format="XYWHR", canvas_size=(5, 7))})


@pytest.mark.parametrize("value", [None, {"height": 4}, {4}, iter([4])], ids=["None", "dict", "set", "iterator"])
def test_what_is_no_input_at_all_is_told_what_is_taken(engine, value):
    taken = (
        f"input 'image': expected an array, a Frame, a picture, a clip or a list of those, not {type(value).__name__}"
    )
    with pytest.raises(InputError, match=taken):
        engine.run_sync("imagenet", {"image": value})


def test_a_picture_is_not_taken_for_hsv(engine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(RGB))
    for picture in (path, encoded(RGB), Image.fromarray(RGB)):
        with pytest.raises(InputError, match="declare rgb and start with convert_color"):
            engine.run_sync(pipeline([{"op": "convert_color", "to": "rgb"}], x={"format": "hsv"}), picture)
