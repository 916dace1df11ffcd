"""Lists beside lists, bad items, and long lists of pictures."""

import asyncio
import io
import os
import pickle
import struct
import threading

import numpy as np
import pytest
from PIL import Image

import clflow
from clflow import InputError
from clflow.runtime.execution import decoding
from tests.support.common import assert_same, engine_with, noise, pipeline, to_device
from tests.support.engines import MODES, assert_balanced, engine_in, finish_script, start_script
from tests.support.picture_files import UPRIGHT, encoded
from tests.support.pictures import cropping, opencv_resize, resizing

PICTURES = [noise((9 + k, 20 - k, 3), "uint8", k) for k in range(8)]
FILES = [encoded(picture) for picture in PICTURES]
SHRINK = resizing(7, 11, "nearest", format="rgb")
SHRUNK = np.stack([opencv_resize(picture, 7, 11, "nearest") for picture in PICTURES])
GAIN = pipeline([{"op": "map", "expression": "x * gain"}], x={"layout": "HWC"}, gain={"dtype": "float32"})


@pytest.fixture(scope="module", params=MODES)
def each_engine(request):
    with engine_in(request.param) as engine:
        yield engine


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 1500)


@pytest.mark.parametrize("form", [list, tuple])
def test_a_list_of_numbers_beside_a_list_of_pictures_is_one_for_each(engine, form):
    pictures = noise((3, 4, 5, 3))
    gains = np.float32([1, 2, 3])
    each = engine.run_sync(GAIN, {"x": [*pictures], "gain": form(gains.tolist())})["output"]
    assert_same(each, pictures * gains[:, None, None, None])
    assert_same(engine.run_sync(GAIN, {"x": [*pictures], "gain": gains})["output"], pictures * gains)
    assert_same(engine.run_sync(GAIN, {"x": pictures[0], "gain": gains.tolist()})["output"], pictures[0] * gains)
    with pytest.raises(InputError, match=r"input 'gain': .* it has 3, but 'x' has 2 items.*numpy\.array"):
        engine.run_sync(GAIN, {"x": [*pictures[:2]], "gain": gains.tolist()})


def test_whole_numbers_among_floats_are_floats(engine):
    photos, untyped = noise((3, 4, 5, 3), "uint8"), pipeline([GAIN.stages[0]], x={"layout": "HWC"}, gain={})
    found = engine.run_sync(untyped, {"x": [*photos], "gain": [1, 0.5, 2]})["output"]
    assert_same(found, photos * np.float32([1, 0.5, 2])[:, None, None, None])


def test_a_picture_of_another_depth_is_named_by_its_place_in_the_data_set(engine):
    files = [encoded(np.zeros((9, 9), dtype)) for dtype in ["uint8"] * 5 + ["uint16"]]
    with pytest.raises(InputError, match=r"item 5 gives uint16.* item 4 gives uint8.* declare the input's dtype"):
        list(clflow.Loader(files, pipeline([{"op": "flip", "axes": []}], x={"format": "rgb"}), 2, engine=engine))


def test_a_list_of_boxes_beside_a_list_of_pictures_is_one_for_each(engine):
    boxes = [[k, 1, k + 4, 6] for k in range(4)]
    result = engine.run_sync(cropping(5, 4), {"x": PICTURES[:4], "boxes": boxes})
    assert_same(result["output"], np.stack([PICTURES[k][1:6, k : k + 4] for k in range(4)]))
    assert result.geometry["output"].to_source([0, 0, 4, 5], item=3).tolist() == boxes[3]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
def test_bad_items_are_skipped_and_reported_by_their_places(each_engine, chunked, on_device, request, tmp_path):
    if chunked:
        request.getfixturevalue("small_chunks")
    bad = {0: b"", 3: FILES[0][:-30], 4: tmp_path / "absent.png", 8: PICTURES[0][..., :2], 12: None}
    good = iter([*FILES[:4], *PICTURES[4:6], Image.fromarray(PICTURES[6]), io.BytesIO(FILES[7])])
    items, before = [bad[place] if place in bad else next(good) for place in range(13)], each_engine.stats()
    result = each_engine.run_sync(SHRINK, items, errors="skip", on_device=on_device)
    assert_same(result["output"].get() if on_device else result["output"], SHRUNK)
    assert [member.index for member in result.members] == [place for place in range(13) if place not in bad]
    assert [*result.errors] == [error.item for error in result.errors.values()] == [*bad]
    assert str(result.errors[4]).startswith("item 4 of the batch: input 'x': ")
    assert result.geometry["output"].to_source([0, 0, 11, 7], item=7).tolist() == pytest.approx([0, 0, 13, 16])
    after = each_engine.stats()
    assert (after.runs - before.runs, after.failed - before.failed) == (8, 5)
    with pytest.raises(InputError) as caught:
        each_engine.run_sync(SHRINK, [*FILES[:3], FILES[3][:-30], FILES[4][:-30]])
    assert caught.value.item == 3


def test_a_list_whose_items_are_all_bad_is_empty_and_a_lone_bad_item_raises(engine):
    for join in (True, False):
        result = engine.run_sync(SHRINK, [b"", b"text"], errors="skip", join=join)
        assert (len(result["output"]), len(result.members), [*result.errors]) == (0, 0, [0, 1])
    with pytest.raises(InputError, match="no picture"):
        engine.run_sync(SHRINK, b"text", errors="skip")
    with pytest.raises(InputError, match="errors is 'raise' or 'skip'"):
        engine.run_sync(SHRINK, FILES, errors="ignore")


def test_a_result_pickles_with_its_geometry_and_errors(engine):
    result = pickle.loads(pickle.dumps(engine.run_sync(SHRINK, [b"", *FILES], errors="skip")))
    assert_same(result["output"], SHRUNK)
    assert result.geometry["output"].to_source([0, 0, 11, 7], item=0).tolist() == pytest.approx([0, 0, 20, 9])
    assert (result.errors[0].item, result.members[0].index) == (0, 1)


def test_chunks_whose_items_give_ever_more_rows_or_a_larger_size_are_joined(each_engine, small_chunks):
    boxes = [np.tile([0, 1, 4, 6], (k, 1)) for k in range(1, 9)]
    crops = each_engine.run_sync(cropping(5, 4, format="rgb"), {"x": FILES, "boxes": boxes})["output"]
    assert_same(crops, np.stack([picture[1:6, :4] for k, picture in enumerate(PICTURES, 1) for _ in range(k)]))
    padded = each_engine.run_sync(pipeline([{"op": "pad_to", "match": "largest"}], x={"format": "rgb"}), FILES)
    expected = [np.pad(each, [(0, 16 - each.shape[0]), (0, 20 - each.shape[1]), (0, 0)]) for each in PICTURES]
    assert_same(padded["output"], np.stack(expected))


def test_chunks_go_into_a_target_that_fits_them_all(each_engine, small_chunks):
    target = to_device(each_engine, np.zeros_like(SHRUNK))
    each_engine.run_sync(SHRINK, FILES, out={"output": target})
    assert_same(target.get(), SHRUNK)
    for some in (FILES[:7], FILES * 2):
        with pytest.raises(InputError, match=rf"out 'output': the output is uint8\[{len(some)}, 7"):
            each_engine.run_sync(SHRINK, some, out={"output": target})


@pytest.mark.parametrize("mode", ["native", "device"])
def test_a_long_list_of_files_stays_within_the_limits(mode):
    photo = np.zeros((500, 600, 3), np.uint8)
    with engine_in(mode, memory_limit=16 << 20, decode="host") as engine:
        assert engine.run_sync(SHRINK, [encoded(photo, "JPEG")] * 100)["output"].shape == (100, 7, 11, 3)
        stats = engine.stats()
        assert stats.peak_device_bytes <= 16 << 20 and stats.pinned_bytes <= 32 << 20 and stats.decoded_on_host == 100


@pytest.mark.parametrize("decode", ["host", "device"])
def test_a_picture_that_could_never_fit_is_refused_from_its_header(decode):
    small = encoded(PICTURES[0], "JPEG")
    at = small.index(b"\xff\xc0") + 5
    claims = small[:at] + struct.pack(">HH", 9000, 9000) + small[at + 4 :]
    with clflow.Engine(memory_limit=64 << 20, decode=decode) as engine:
        with pytest.raises(
            InputError, match=r"item 0 .* pixels would take [\d,]+ bytes, but memory_limit is 67,108,864"
        ):
            engine.run_sync(SHRINK, [claims] * 8)
        assert engine.stats().pinned_bytes == 0


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_all_eight_orientations_take_one_plan_more_than_upright_pictures(kind):
    stored = [noise((39 + k, 50 - k, 3), "uint8", k) for k in range(8)]
    files = [encoded(picture, "PNG", code) for code, picture in enumerate(stored, 1)]
    upright = [UPRIGHT[code](picture).copy() for code, picture in enumerate(stored, 1)]
    frames = [clflow.Frame(x, height=len(x), width=x.shape[1], orientation=code) for code, x in enumerate(stored, 1)]
    with engine_with({"kind": kind}) as engine:
        for plans, items in ((2, files), (4, frames)):
            result = engine.run_sync(SHRINK, items)
            assert_same(result["output"], np.stack([opencv_resize(each, 7, 11, "nearest") for each in upright]))
            assert result.geometry["output"].to_source([0, 0, 11, 7], item=5).tolist() == pytest.approx([0, 0, 44, 45])
            assert engine.stats().plans == plans


@pytest.mark.parametrize(
    "spec",
    [
        {"format": "gray"},
        {"format": "bgr", "layout": "CHW"},
        {"format": "rgba", "background": [9, 9, 9], "layout": "NHWC"},
    ],
    ids=lambda spec: spec["format"],
)
def test_the_device_gives_each_format_and_layout_as_the_host_does(spec):
    copy = pipeline([{"op": "flip", "axes": []}], x=spec)
    files = [encoded(PICTURES[code - 1], "JPEG", code) for code in (1, 6, 3)]
    pictures = [UPRIGHT[code](np.asarray(Image.open(io.BytesIO(data)))) for code, data in zip((1, 6, 3), files)]
    forms = {
        "gray": lambda x: np.asarray(Image.fromarray(x).convert("L"))[..., None],
        "bgr": lambda x: x[..., ::-1].transpose(2, 0, 1),
        "rgba": lambda x: np.asarray(Image.fromarray(x).convert("RGBA"))[None],
    }
    for decode in ("device", "host"):
        with clflow.Engine(decode=decode) as engine:
            for found, picture in zip(engine.run_sync(copy, files, join=False)["output"], pictures, strict=True):
                assert_same(found, forms[spec["format"]](picture))
            assert getattr(engine.stats(), f"decoded_on_{decode}") == 3


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes")
async def test_pipes_that_stall_hold_up_no_other_request(tmp_path):
    async with clflow.Engine() as engine:
        pipes, paths = [os.pipe() for _ in range(20)], [tmp_path / f"pipe{k}" for k in range(6)]
        files = [open(ours, "rb") for ours, _ in pipes]  # noqa: SIM115
        for path in paths:
            os.mkfifo(path)
        stalled = [asyncio.create_task(engine.run(SHRINK, each)) for each in (*files, *paths)]
        await asyncio.sleep(0.05)
        for task in stalled[1:]:
            task.cancel()
        (tmp_path / "a.png").write_bytes(FILES[1])
        for each in (FILES[1], io.BytesIO(FILES[1]), tmp_path / "a.png"):
            assert_same((await asyncio.wait_for(engine.run(SHRINK, each), 30))["output"], SHRUNK[1])
        os.write(pipes[0][1], FILES[0])
        for _, theirs in pipes:
            os.close(theirs)
        for path in paths:
            threading.Thread(target=path.write_bytes, args=(b"",), daemon=True).start()
        assert_same((await stalled[0])["output"], SHRUNK[0])
        del stalled
        await asyncio.sleep(0)
        assert_balanced(engine)


@pytest.mark.parametrize("tries", [3, pytest.param(60, marks=[pytest.mark.heavy, pytest.mark.exhaustive])])
def test_exit_with_a_dropping_stream_of_jpegs_still_open(tries):
    for _ in range(tries):
        child = start_script("""
            import itertools, pathlib
            data = pathlib.Path("examples/cat.jpg").read_bytes()
            results = clflow.stream("letterbox", itertools.repeat(data), overflow="drop_oldest").__enter__()
            for _ in range(5):
                next(results)
        """)
        assert finish_script(child) == ("", "")


def test_draws_follow_from_the_seed_and_the_place_alone(engine, discrete):
    flip = pipeline([{"op": "flip", "axes": ["W"], "p": 0.5, "name": "flip"}], x={"format": "rgb"})
    items = PICTURES * 4
    whole = engine.run_sync(flip, items, join=False, seed=5)
    (flags,) = whole.draws["flip"].values()
    for found, picture, flipped in zip(whole["flip"], items, flags, strict=True):
        assert_same(found, picture[:, ::-1] if flipped else picture)
    with discrete.stream(flip, items, seed=5) as results:
        streamed = [flag for result in results for (flag,) in result.draws["flip"].values()]
    (fewer,), (other,) = (
        discrete.run_sync(flip, items[:20], join=False, seed=s).draws["flip"].values() for s in (5, 6)
    )
    assert streamed == flags.tolist() and fewer.tolist() == streamed[:20] != other.tolist() and 5 < sum(flags) < 27
    fresh = [next(iter(engine.run_sync(flip, items, join=False).draws["flip"].values())).tolist() for _ in range(2)]
    assert fresh[0] != fresh[1]


@pytest.mark.parametrize("odd", [None, ((7, 9, 2), "uint8"), ((7, 9, 3), "int16"), ((7, 9), "uint8")], ids=str)
def test_one_item_of_a_long_list_may_need_another_plan(engine, odd):
    items = [noise((9 + k, 40 - k, 3), "uint8", k) for k in range(24)]
    items[17:18] = [noise(*odd)] if odd else []
    result = engine.run_sync(pipeline([{"op": "flip", "axes": [1]}]), items, join=False)
    for got, item in zip(result["output"], items, strict=True):
        assert_same(got, item[:, ::-1])
