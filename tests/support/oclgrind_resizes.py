"""Small cases of the resizes that oclgrind_camera.py leaves out, for a run under Oclgrind."""

from unittest import mock

import numpy as np
from PIL import Image

from tests.support import pictures
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.pictures import OPENCV_SLACK, assert_close, resizing_with

# To 2x17: a lone pixel, an enlargement, whole ratios, and a ragged shrink.
SIZES = [(1, 1), (1, 5), (4, 34), (3, 21)]


def resized(engine, items, **fields):
    return engine.run_sync(resizing_with(2, 17, **fields), items)["output"]


def check_torch(engine, items, **method):
    expected = np.stack([pictures.torch_resize(x, 2, 17, **method) for x in items])
    assert_close(resized(engine, items, convention="torch", **method), expected, 2e-6, method)


def check_cpu(engine, items):
    check_torch(engine, items, filter="cubic", antialias=False, align_corners=True)
    check_torch(engine, items, filter="nearest_exact")
    expected = np.stack([pictures.opencv_resize(x, 2, 17, "area") for x in items[2:]])
    assert_close(resized(engine, items[2:], filter="area"), expected, OPENCV_SLACK)
    turning = pipeline(
        [{"op": "rotate", "degrees": 90}, {"op": "resize", "height": 17, "width": 18}], x={"layout": "HWC"}
    )
    expected = np.stack([pictures.opencv_resize(np.rot90(x, -1).copy(), 17, 18) for x in items])
    assert_close(engine.run_sync(turning, items)["output"], expected, OPENCV_SLACK)


def check_lines():
    """Rows that share rows of the source, inside a border."""
    x, resize = noise((4, 50, 3), "uint8"), {"op": "resize", "height": 5, "width": 67, "filter": "cubic"}
    padded = pipeline([resize, {"op": "pad", "axes": {"H": [1, 1], "W": [1, 1]}}], x={"layout": "HWC"})
    expected = np.pad(pictures.opencv_resize(x, 5, 67, "cubic"), [(1, 1), (1, 1), (0, 0)])
    with engine_with({"kind": "cpu", "memory": "device", "specialise_from": 0}, compute_queues=1, depth=1) as engine:
        assert_close(engine.run_sync(padded, x)["output"], expected, 1)


def check_gpu(engine, items):
    check_torch(engine, items, filter="lanczos" if pictures.torch_has_lanczos() else "cubic")
    check_torch(engine, [(x / 255).astype(np.float32) for x in items], antialias=False)
    picture = noise((3, 21, 4), "uint8")
    expected = Image.fromarray(picture).resize((17, 2), Image.HAMMING)
    assert_same(resized(engine, picture, filter="hamming", convention="pillow12", premultiply=True), expected)


# Pooled buffers are rounded up, which would hide a short overrun.
@mock.patch("clflow.runtime.execution.loaded.size_class", lambda nbytes, largest: nbytes)
@mock.patch("clflow.runtime.execution.loaded.coarse_class", lambda nbytes, largest: nbytes)
def main():
    for kind, check in (("cpu", check_cpu), ("gpu", check_gpu)):
        with engine_with({"kind": kind, "memory": "device"}, compute_queues=1, depth=1) as engine:
            check(engine, [noise((*size, 3), "uint8") for size in SIZES])
    check_lines()


if __name__ == "__main__":
    main()
