"""A CPU reads inputs where they lie, in wide vectors. None may reach past an input's end."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from tests.support import pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.engines import TRANSPOSE
from tests.support.pictures import OPENCV_SLACK, assert_close

pytestmark = [pytest.mark.pocl, pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")]


@pytest.fixture(scope="module")
def eager():
    """Small pictures get the kernels of large ones."""
    with engine_with({"specialise_after": 0, "specialise_from": 0}) as engine:
        yield engine


def before_a_locked_page(array):
    """A copy whose last byte is the last that the process may read."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    placed = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


@pytest.mark.parametrize("format", ["nv12", "i420", "yuyv"])
def test_resizes_on_each_side_of_the_ratio_at_which_pixels_share_a_load(engine, format):
    samples = pictures.samples(format, 300, 480)
    frame, rgb = before_a_locked_page(pictures.plain_array(format, *samples)), pictures.opencv_rgb(format, *samples)
    for width in (700, 317, 237, 131, 118, 104, 97, 64):
        stages = [{"op": "convert_color", "to": "rgb"}, {"op": "resize", "height": 290, "width": width}]
        actual = engine.run_sync(pipeline(stages, x={"format": format}), frame)["output"]
        assert_close(actual, pictures.opencv_resize(rgb, 290, width), 2 * OPENCV_SLACK, width)


def test_a_mirrored_resize(engine):
    picture = noise((400, 401, 1), "uint8")
    stages = [{"op": "flip", "axes": ["W"]}, {"op": "resize", "height": 390, "width": 257}]
    actual = engine.run_sync(pipeline(stages, x={"layout": "HWC"}), before_a_locked_page(picture))["output"]
    assert_close(actual, pictures.opencv_resize(picture[:, ::-1].copy(), 390, 257), OPENCV_SLACK)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
def test_transposes(engine, dtype):
    x = noise((397, 451), dtype)
    assert_same(engine.run_sync(TRANSPOSE, before_a_locked_page(x))["output"], x.T)


@pytest.mark.parametrize(("format", "ratio"), [("nv12", 2), ("nv12", 6), ("i420", 4), ("yuyv", 2), ("yuyv", 8)])
def test_whole_even_ratios_whose_pixels_are_loaded_as_words(eager, format, ratio):
    samples = pictures.samples(format, 18 * ratio, 50 * ratio)
    frame, rgb = before_a_locked_page(pictures.plain_array(format, *samples)), pictures.opencv_rgb(format, *samples)
    stages = [{"op": "convert_color", "to": "rgb"}, {"op": "resize", "height": 18, "width": 50}]
    actual = eager.run_sync(pipeline(stages, x={"format": format}), frame)["output"]
    assert_close(actual, pictures.opencv_resize(rgb, 18, 50), OPENCV_SLACK)


@pytest.mark.parametrize(("filter", "convention"), [("linear", "opencv"), ("cubic", "pillow")])
def test_a_resize_of_a_turned_picture(eager, filter, convention):
    picture = noise((203, 331, 3), "uint8")
    resize = {"op": "resize", "height": 90, "width": 70, "filter": filter, "convention": convention}
    turning = pipeline([{"op": "rotate", "degrees": 90}, resize], x={"layout": "HWC"})
    expected = pictures.RESIZE[convention](np.rot90(picture, -1).copy(), 90, 70, filter)
    assert_close(eager.run_sync(turning, before_a_locked_page(picture))["output"], expected, OPENCV_SLACK)


@pytest.mark.parametrize(
    ("dtype", "channels", "layout", "height", "width"),
    [
        ("uint8", 3, "NHWC", 291, 137),
        ("uint8", 3, "NCHW", 23, 18),
        ("uint16", 3, "NHWC", 70, 19),
        ("float32", 2, "NCHW", 17, 30),
        ("int64", 1, "NHWC", 40, 21),
    ],
)
def test_a_turned_batch_is_written_up_to_its_ends(eager, dtype, channels, layout, height, width):
    batch = noise((2, 203, 331, channels), dtype)
    resize = {"op": "resize", "height": height, "width": width, "filter": "nearest"}
    stages = [{"op": "rotate", "degrees": 90}, resize, {"op": "to_layout", "layout": layout}]
    rows, columns = np.arange(height) * 331 // height, np.arange(width) * 203 // width
    expected = np.rot90(batch, -1, (1, 2))[:, rows][:, :, columns].transpose(["NHWC".index(axis) for axis in layout])
    actual = eager.run_sync(pipeline(stages, x={"layout": "NHWC"}), before_a_locked_page(batch))["output"]
    assert_same(actual, expected)


@pytest.mark.parametrize("width", [5, 16, 31, 45, 59, 63])
def test_a_resize_between_borders_that_fall_inside_a_vector(eager, width):
    picture = noise((64, width * 2 + 1, 3), "uint8")
    resize = {"op": "resize", "height": 32, "width": width}
    for left in (0, 3, 16, 21):
        border = {"op": "pad", "axes": {"W": [left, 90 - width - left]}, "fill": 114}
        actual = eager.run_sync(pipeline([resize, border], x={"layout": "HWC"}), before_a_locked_page(picture))
        margins = [(0, 0), border["axes"]["W"], (0, 0)]
        expected = np.pad(pictures.opencv_resize(picture, 32, width), margins, constant_values=114)
        assert_close(actual["output"], expected, OPENCV_SLACK, left)
