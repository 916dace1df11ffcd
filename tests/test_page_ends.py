"""A CPU reads inputs where they lie, in wide vectors. None may reach past an input's end."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from tests import pictures
from tests.pictures import OPENCV_SLACK, assert_close
from tests.runtime_support import TRANSPOSE
from tests.support import assert_same, noise, pipeline

pytestmark = [pytest.mark.pocl, pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")]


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
