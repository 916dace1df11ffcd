"""Where clflow is the slower choice."""

import itertools
from functools import partial

import cv2
import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import Table, cases, check, noise, suite
from benchmarks.harness.timing import first_call_seconds, median_seconds, run_seconds
from benchmarks.peers import OPENCV_SLACK
from clflow import stages as s

# One stage on a 1080p frame: its format, the stage, OpenCV's call, and by how much the two may differ.
_LONE_STAGES = {
    "NV12 to RGB": ("nv12", s.ConvertColor(to="rgb"), partial(cv2.cvtColor, code=cv2.COLOR_YUV2RGB_NV12), 0),
    "linear resize to 720p": (
        "rgb",
        s.Resize(height=720, width=1280),
        partial(cv2.resize, dsize=(1280, 720)),
        OPENCV_SLACK,
    ),
    "cubic resize to 720p": (
        "rgb",
        s.Resize(height=720, width=1280, filter="cubic"),
        partial(cv2.resize, dsize=(1280, 720), interpolation=cv2.INTER_CUBIC),
        1,
    ),
    "area resize to a half": (
        "rgb",
        s.Resize(height=540, width=960, filter="area"),
        partial(cv2.resize, dsize=(960, 540), interpolation=cv2.INTER_AREA),
        OPENCV_SLACK,
    ),
    "reflected border": (
        "rgb",
        s.Pad(axes={"H": (7, 7), "W": (7, 7)}, mode="reflect"),
        partial(cv2.copyMakeBorder, top=7, bottom=7, left=7, right=7, borderType=cv2.BORDER_REFLECT_101),
        0,
    ),
}


def _lone_stages(table, engine):
    for name, (format, stage, call, tolerance) in _LONE_STAGES.items():
        frame = noise((1620, 1920) if format == "nv12" else (1080, 1920, 3), "uint8")
        pipeline, out = clflow.Pipeline(inputs={"x": clflow.Input(format=format)}, stages=[stage]), call(frame)
        engine.prepare_sync(pipeline, frame)
        check(name, engine.run_sync(pipeline, frame)["output"], out, tolerance)
        ours = run_seconds(engine, pipeline, itertools.repeat(frame), 50)
        theirs = median_seconds(partial(call, frame, dst=out), 50)
        table.add(f"a lone {name}", ours * 1e3, theirs * 1e3, theirs / ours)


@suite("cpu", "gpu")
def losses(device):
    table = Table(
        "Where clflow loses",
        "Host to host, from ordinary arrays. The first call is in a new process with an empty driver cache, and "
        "counts the import, opening the device and the build. Transposes are float32, after `prepare`, against the "
        "better of numpy and `cv2.transpose`. The other lone stages take one 1080p frame over and over, against "
        "OpenCV's one call.",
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
        _lone_stages(table, engine)
        first, frame = first_call_seconds(engine), noise((1620, 1920), "uint8")
    theirs = median_seconds(lambda: peers.opencv_camera(frame))
    table.add("the first camera_nv12 frame, against OpenCV", first * 1e3, theirs * 1e3, theirs / first)
    return table
