"""A copy on the host, and a large upload, leave out the rows that no output depends on, and only those."""

import numpy as np
import pytest

from benchmarks.peers import opencv_camera
from clflow.planner.parts import Feed, Rows
from clflow.runtime.memory.rectangles import rectangles_of, writes_of
from tests.support import pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.pictures import OPENCV_SLACK, assert_close


@pytest.fixture(scope="module")
def discrete():
    """Only a specialised plan knows the single rows."""
    with engine_with({"memory": "device", "specialise_after": 0}) as engine:
        yield engine


def shrinking(format, height, width, filter="linear", *more):
    resize = {"op": "resize", "height": height, "width": width, "filter": filter}
    return pipeline([{"op": "convert_color", "to": "rgb"}, *more, resize], x={"format": format})


@pytest.mark.parametrize(
    ("format", "height", "filter", "most"),
    [
        # One luma row in three, and two chroma rows in three.
        ("nv12", 240, "linear", 4 / 9),
        ("nv12", 71, "linear", 0.25),
        ("nv21", 50, "cubic", 0.35),
        ("i420", 100, "nearest", 0.2),
        ("yuyv", 97, "linear", 0.27),
    ],
)
def test_a_shrunken_frame_is_right_though_most_of_it_is_never_copied(discrete, copies, format, height, filter, most):
    # The second frame finds the first one's rows in its block.
    for seed in range(2):
        samples = pictures.samples(format, 720, 1080, seed)
        frame = pictures.plain_array(format, *samples)
        copies.clear()
        actual = discrete.run_sync(shrinking(format, height, 360, filter), frame)["output"]
        expected = pictures.opencv_resize(pictures.opencv_rgb(format, *samples), height, 360, filter)
        assert_close(actual, expected, pictures.opencv_slack(filter) + OPENCV_SLACK)
        assert 0 < sum(copies) <= most * frame.nbytes


def test_rows_are_found_in_a_padded_frame_that_is_turned_over(discrete, copies):
    samples = pictures.samples("nv12", 601, 803)
    frame, flip = pictures.padded_frame("nv12", *samples), {"op": "flip", "axes": ["H"]}
    actual = discrete.run_sync(shrinking("nv12", 45, 60, "linear", flip), frame)["output"]
    expected = pictures.opencv_resize(pictures.opencv_rgb("nv12", *samples)[::-1], 45, 60)
    assert_close(actual, expected, 2 * OPENCV_SLACK)
    assert 0 < sum(copies) < 601 * 803 / 2


def test_every_output_gets_its_rows(discrete, copies):
    def every(step, name):
        return {"op": "slice", "input": "x", "axes": {"1": [None, None, step]}, "name": name}

    whole = noise((3, 200, 170), "int32")
    for x in (whole, whole[::-1, ::-1], whole.transpose(2, 1, 0), whole[..., :150]):
        copies.clear()
        result = discrete.run_sync(pipeline([every(5, "a"), every(-7, "b")], ["a", "b"]), x)
        assert_same(result["a"], x[:, ::5])
        assert_same(result["b"], x[:, ::-7])
        assert 0 < sum(copies) < whole.nbytes * 0.4


@pytest.mark.parametrize(("filter", "convention"), [("area", "opencv"), ("linear", "pillow")])
def test_a_filter_that_reads_every_row_gets_them_all(discrete, copies, filter, convention):
    picture = noise((400, 300, 3), "uint8")
    actual = discrete.run_sync(pictures.resizing(40, 30, filter, convention), picture)["output"]
    assert_close(actual, pictures.RESIZE[convention](picture, 40, 30, filter), convention == "opencv")
    assert sum(copies) == picture.nbytes


async def test_a_stream_on_any_device_copies_only_those_rows(engine, copies):
    frames = [noise((600, 200, 3), "uint8", seed) for seed in range(6)]
    async with engine.stream(pictures.resizing(60, 20, "nearest"), frames) as results:
        actual = [result["output"] async for result in results]
    assert_same(np.stack(actual), np.stack(frames)[:, ::10, ::10])
    assert sum(copies) == 6 * 60 * 600


# From 4K, two luma rows in six, and their one chroma row. A lone 1080p frame saves too little for three commands.
@pytest.mark.parametrize(("shape", "ninths"), [((3, 1620, 1920), 4), ((3240, 3840), 3), ((1620, 1920), 9)])
@pytest.mark.parametrize("pinned", [True, False])
def test_only_those_rows_are_uploaded_where_that_pays(discrete, shape, ninths, pinned):
    frames = discrete.empty(shape, "uint8") if pinned else np.empty(shape, "uint8")
    for seed in (0, 1):
        frames[:], before = noise(shape, "uint8", seed), discrete.stats().bytes_uploaded
        expected = np.concatenate([*map(opencv_camera, frames.reshape(-1, *shape[-2:]))])
        assert_close(discrete.run_sync("camera_nv12", frames)["tensor"], expected, OPENCV_SLACK / 250)
        assert discrete.stats().bytes_uploaded - before == frames.nbytes * ninths // 9


@pytest.mark.parametrize("seed", range(4))
def test_rectangles_cover_exactly_the_wanted_rows_and_never_wrap(seed):
    rng, size, found = np.random.default_rng(seed), 1 << 20, 0
    for _ in range(50):
        frame = np.concatenate([np.resize(rng.random(rng.integers(2, 7)) < 0.4, rng.integers(9, 40)) for _ in range(2)])
        wanted, left_over = np.tile(frame, rng.integers(1, 5))[rng.integers(3) :], int(rng.integers(2)) * 5
        parts = rectangles_of(Feed("x", 0, size * len(wanted) + left_over, 1, "upload", rows=Rows(size, wanted)))
        copied = []
        for (x, y, z), (width, height, depth), (pitch, slice_pitch) in parts:
            assert x + width <= pitch and (not slice_pitch or (y + height) * pitch <= slice_pitch)
            copied += [
                (x + (y + row) * pitch + (z + at) * slice_pitch, width) for at in range(depth) for row in range(height)
            ]
        expected = [(row * size, size) for row in np.flatnonzero(wanted)] + [(size * len(wanted), 5)] * bool(left_over)
        assert not parts or sorted(copied) == expected
        nbytes = size * len(wanted) + left_over
        written = [
            (part.offset + row * (part.width + part.gap), nbytes - part.array.size + row * part.pitch, part.width)
            for part in writes_of([np.empty(nbytes, np.uint8)] * 2, parts)
            for row in range(part.rows)
        ]
        assert not parts or sorted(written) == [(at + x, x, width) for at in (0, nbytes) for x, width in expected]
        found += bool(parts)
    assert found > 25
