"""Motion detection on one camera: shrink, blur, a running average, a threshold and a dilation."""

import collections
import itertools
from functools import partial

import cv2
import numpy as np

import clflow
from benchmarks.harness import PHOTO, Table, check, scaled, suite
from benchmarks.harness.timing import median_seconds
from benchmarks.suites.filters import HEIGHT, WIDTH, without_ipp

# With this share, the first few averages are exact, so that the masks can be compared bit for bit.
_SHARE, _CHECKED, _FRAMES = 0.125, 5, 200
_FILTERS = {"area": cv2.INTER_AREA, "linear": cv2.INTER_LINEAR}


def _pipeline(height, width, filter):
    stages = [
        {"op": "convert_color", "input": "frame", "to": "gray"},
        {"op": "resize", "height": height, "width": width, "filter": filter},
        {"op": "blur", "size": 5, "name": "smooth"},
        {"op": "cast", "dtype": "float32", "name": "first"},
        {"op": "map", "input": "smooth", "expression": f"average + (x - average) * {_SHARE}", "name": "next"},
        {"op": "map", "input": "smooth", "expression": "where(abs(x - round(average)) > 25, 255, 0)", "dtype": "uint8"},
        {"op": "morphology", "kind": "dilate", "iterations": 2, "name": "mask"},
    ]
    inputs = {"frame": {"format": "nv12"}, "average": {"layout": "HWC", "initial": "first"}}
    return clflow.Pipeline.load({"inputs": inputs, "stages": stages, "outputs": ["mask"], "state": {"average": "next"}})


def _frames():
    """A photo that pans. Its chroma is never read."""
    grey = cv2.resize(cv2.imread(str(PHOTO), cv2.IMREAD_GRAYSCALE), (WIDTH, HEIGHT))
    return [
        np.vstack([np.roll(grey, 40 * at, 1), np.full((HEIGHT // 2, WIDTH), 128, np.uint8)]) for at in range(_CHECKED)
    ]


def _by_opencv(frames, height, width, filter):
    """It reads the Y plane in place, and reuses its arrays."""
    small, smooth, mask = np.empty((3, height, width), np.uint8)
    average = None
    for frame in frames:
        cv2.resize(frame[:HEIGHT], (width, height), small, interpolation=_FILTERS[filter])
        cv2.GaussianBlur(small, (5, 5), 0, smooth)
        average = smooth.astype(np.float32) if average is None else average
        cv2.absdiff(smooth, cv2.convertScaleAbs(average, small), small)
        cv2.accumulateWeighted(smooth, average, _SHARE)
        cv2.threshold(small, 25, 255, cv2.THRESH_BINARY, small)
        yield cv2.dilate(small, None, mask, iterations=2)


def _by_clflow(engine, pipeline, frames, copy=False):
    with engine.stream(pipeline, frames, copy=copy) as results:
        for result in results:
            yield result["mask"][..., 0]


def _seconds(masks_of, frames):
    count = scaled(_FRAMES)
    work = lambda: collections.deque(masks_of(itertools.islice(itertools.cycle(frames), count)), 0)  # noqa: E731
    return median_seconds(work, 5, 1) / count


def _times(engine, frames, *shrink):
    """For a frame: clflow's in place and with a copy, and OpenCV's."""
    pipeline = _pipeline(*shrink)
    expected = without_ipp(lambda: np.stack([mask.copy() for mask in _by_opencv(frames, *shrink)]))
    check("masks", np.stack(list(_by_clflow(engine, pipeline, iter(frames)))), expected)

    def opencv_seconds():
        return _seconds(lambda source: _by_opencv(source, *shrink), frames)

    own = [_seconds(partial(_by_clflow, engine, pipeline, copy=copy), frames) for copy in (False, True)]
    return *own, min(opencv_seconds(), without_ipp(opencv_seconds))


@suite("cpu")
def motion(device):
    table = Table(
        "Motion detection",
        "From 1080p NV12 frames to masks, as a stream whose `state` is the running average: a shrink of the Y plane, a "
        "5x5 Gaussian, the average, a threshold and two dilations. OpenCV reuses its arrays, with IPP on or off, "
        "whichever is faster. Both read the frames in place; a stream's default is to copy them. In ms a frame.",
        ["shrunk to", "filter", "clflow", "with `copy`", "OpenCV"],
    )
    shrinks = [(540, 960, "area"), (360, 640, "area"), (270, 480, "area"), (281, 500, "area"), (360, 640, "linear")]
    with clflow.Engine(device) as engine:
        for height, width, filter in shrinks:
            with table.attempt(name := f"{width}x{height}"):
                own, copying, peer = _times(engine, _frames(), height, width, filter)
                table.add(name, filter, own * 1e3, copying * 1e3, peer * 1e3)
                table.at_least(f"motion at {name}, {filter} / OpenCV", peer / own, 2)
    return table
