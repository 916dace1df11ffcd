"""Warps, padded crops, offsets, windows and the way back, with their values checked, for a run under Oclgrind."""

from unittest import mock

import numpy as np

from tests.stages.test_crop_options import PADDED, check_options
from tests.stages.test_warps import KINDS, check_seeded, check_wild_places
from tests.stages.test_way_back import back, unletterboxed
from tests.support import reference
from tests.support.common import assert_same, engine_with, noise, pipeline, to_device
from tests.support.pictures import OPENCV_SLACK, assert_close
from tests.support.warps import BORDERS, OPENCV_5


def check_wild_offsets(engine):
    stages = [
        {"op": "slice", "input": "x", "axes": {0: [0, 2], 1: [0, 17]}, "offset": "by"},
        {"op": "blit", "into": "canvas", "target_offset": "by"},
    ]
    x, expected, pasting = noise((3, 20), "uint8"), noise((5, 37), "uint8"), pipeline(stages, x={}, canvas={}, by={})
    canvas = to_device(engine, expected)
    for by in (-(1 << 40), 1 << 40):
        engine.run_sync(pasting, {"x": x, "canvas": canvas, "by": np.array([by, by])}, out={"output": canvas})
    expected[:2, :17], expected[-2:, -17:] = x[:2, :17], x[-2:, -17:]
    assert_same(canvas.get(), expected)


def check(engine):
    check_wild_offsets(engine)
    newest = "opencv" if OPENCV_5 else "opencv4"
    for kind, border, convention in zip(KINDS, BORDERS, (newest, "opencv4", newest)):
        check_seeded(engine, kind, 2, least=17, most=24, convention=convention, border=border)
    for border, filter in [("constant", "linear"), ("reflect", "linear"), ("constant", "cubic"), ("reflect", "cubic")]:
        check_wild_places(engine, noise((2, 17, 3), "uint8") | 128, border=border, filter=filter)
    check_wild_places(engine, noise((2, 3, 3), "uint8") | 128, border="edge", filter="cubic")
    for convention in ("opencv", "pillow"):
        check_options(engine, (9, 20), 1, convention=convention, **PADDED)
    photo, x = noise((9, 37, 3), "uint8"), noise((8, 8, 2), "uint8")
    for edge in ("shift", "pad"):
        stage = {"op": "windows", "size": [8, 17], "step": [6, 6], "edge": edge}
        actual = engine.run_sync(pipeline([stage], x={"format": "rgb"}), photo)["output"]
        assert_same(actual, reference.chain([stage], photo, "HWC"))
    actual = engine.run_sync(back("unletterbox"), {"x": x, "photo": np.zeros_like(photo)})["output"]
    assert_close(actual, unletterboxed(x, 9, 37), OPENCV_SLACK)


# Pooled buffers are rounded up, which would hide a short overrun.
@mock.patch("clflow.runtime.execution.loaded.size_class", lambda nbytes, largest: nbytes)
@mock.patch("clflow.runtime.execution.loaded.coarse_class", lambda nbytes, largest: nbytes)
def main():
    for kind in ("cpu", "gpu"):
        with engine_with({"kind": kind, "memory": "device"}, compute_queues=1, depth=1) as engine:
            check(engine)


if __name__ == "__main__":
    main()
