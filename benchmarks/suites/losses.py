"""Where clflow is the slower choice."""

import itertools

import cv2
import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import Table, cases, check, noise, suite
from benchmarks.harness.timing import first_call_seconds, median_seconds, run_seconds


@suite("cpu", "gpu")
def losses(device):
    table = Table(
        "Where clflow loses",
        "Host to host, from ordinary arrays. The first call is in a new process with an empty driver cache, and "
        "counts the import, opening the device and the build. Transposes are float32, after `prepare`, against the "
        "better of numpy and `cv2.transpose`.",
        ["job", "clflow, ms", "on the host, ms", "times the host"],
    )
    with clflow.Engine(device) as engine:
        for case in cases.LONE_TRANSPOSES:
            x, out, transpose = noise(case.shape, case.dtype), np.empty(case.shape, case.dtype), case.pipeline()
            # Or the timed runs would share the cores with the build of this shape's own plan.
            engine.prepare_sync(transpose, x)
            check("transpose", engine.run_sync(transpose, x)["output"], x.T.copy())
            ways = [lambda: np.copyto(out, x.T), lambda: cv2.transpose(x, out)]  # noqa: B023
            ours = run_seconds(engine, transpose, itertools.repeat(x), 50)
            theirs = min(median_seconds(way, 20) for way in ways)
            table.add(f"a lone {len(x)}x{len(x)} transpose", ours * 1e3, theirs * 1e3, theirs / ours)
        first, frame = first_call_seconds(engine), noise((1620, 1920), "uint8")
    theirs = median_seconds(lambda: peers.opencv_camera(frame))
    table.add("the first camera_nv12 frame, against OpenCV", first * 1e3, theirs * 1e3, theirs / first)
    return table
