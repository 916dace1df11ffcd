"""HSV against OpenCV."""

import cv2
import numpy as np
import pytest

from tests.support.common import assert_same, noise, pipeline
from tests.support.warps import without_ipp


def _converted(engine, x, source, to):
    return engine.run_sync(pipeline([{"op": "convert_color", "to": to}], x={"format": source}), x)["output"]


def _takes_64_at_once():
    """Whether this OpenCV rounds all of a row of 63, as it does that of one pixel."""
    row = np.full((1, 63, 3), (43, 1, 1), np.uint8)
    return (_opencv(row, cv2.COLOR_HSV2RGB) == _opencv(row[:, :1], cv2.COLOR_HSV2RGB)).all()


def _opencv(x, code):
    with without_ipp():
        return cv2.cvtColor(x, code)


@pytest.mark.parametrize("step", [61, pytest.param(1, marks=pytest.mark.heavy)])
def test_every_colour(engine, step):
    colours = np.arange(0, 1 << 24, step, dtype="<u4").view("uint8").reshape(-1, 4)[:, :3]
    # OpenCV makes the last few pixels of a row in another way, and how many depends on its processor.
    for width in (1024, 15, 109):
        x = colours[: len(colours) // width * width].reshape(-1, width, 3).copy()
        assert_same(_converted(engine, x, "bgr", "hsv"), _opencv(x, cv2.COLOR_BGR2HSV))
        found, expected = _converted(engine, x, "hsv", "rgb"), _opencv(x, cv2.COLOR_HSV2RGB)
        assert cv2.absdiff(found, expected).max() <= (width == 109 and not _takes_64_at_once())


def test_floats(engine):
    x = noise((20, 37, 3), "uint8") / np.float32(255)
    hsv = _opencv(x, cv2.COLOR_RGB2HSV)
    np.testing.assert_allclose(_converted(engine, x, "rgb", "hsv"), hsv, atol=1e-4)
    np.testing.assert_allclose(_converted(engine, hsv, "hsv", "rgb"), _opencv(hsv, cv2.COLOR_HSV2RGB), atol=1e-6)
