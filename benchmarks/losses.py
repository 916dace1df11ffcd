"""Where clflow is the slower choice."""

import subprocess
import sys

import cv2
import numpy as np

import clflow
from benchmarks import peers
from benchmarks.cpu import permute_pipeline, run_seconds
from benchmarks.harness import Table, check, noise
from clflow.runtime.measure import median_seconds

_FIRST_CALL = """
import os, sys, tempfile, time, numpy as np
with tempfile.TemporaryDirectory() as cache:
    os.environ.update(POCL_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)
    frame, start = np.ones((1620, 1920), "uint8"), time.perf_counter()
    import clflow
    with clflow.Engine(int(sys.argv[1])) as engine:
        engine.run_sync("camera_nv12", frame)
        print(time.perf_counter() - start)
"""


def losses(device):
    table = Table(
        "Where clflow loses",
        "Host to host, from ordinary arrays. The first call is in a new process with an empty driver cache, and "
        "counts the import, opening the device and the build. Transposes are float32, against the better of numpy "
        "and `cv2.transpose`.",
        ["job", "clflow, ms", "on the host, ms", "times the host"],
    )
    transpose = permute_pipeline((1, 0))
    with clflow.Engine(device) as engine:
        for side in (8, 128, 512, 2048):
            x, out = noise((side, side), "float32"), np.empty((side, side), "float32")
            check("transpose", engine.run_sync(transpose, x)["output"], x.T.copy())
            ways = [lambda: np.copyto(out, x.T), lambda: cv2.transpose(x, out)]  # noqa: B023
            ours, theirs = run_seconds(engine, transpose, x, 50), min(median_seconds(way, 20) for way in ways)
            table.add(f"a lone {side}x{side} transpose", ours * 1e3, theirs * 1e3, theirs / ours)
        command = [sys.executable, "-c", _FIRST_CALL, str(engine.device.index)]
    first, frame = float(subprocess.check_output(command)), noise((1620, 1920), "uint8")
    theirs = median_seconds(lambda: peers.opencv_camera(frame))
    table.add("the first camera_nv12 frame, against OpenCV", first * 1e3, theirs * 1e3, theirs / first)
    return table
