"""Each stage that is one call of OpenCV's, beside that call, on a CPU."""

import itertools
from functools import partial

import cv2
import numpy as np

import clflow
from benchmarks import harness
from benchmarks.harness import PHOTO, Table, check, suite
from benchmarks.harness.timing import median_seconds, run_seconds, settled
from clflow import stages as s

SIZES = {"720p": (720, 1280), "1080p": (1080, 1920), "12 MP": (3024, 4032)}
# A call this much slower than OpenCV's still counts as level with it.
_GRACE_SECONDS = 1e-4
_CONVERSIONS = {
    ("rgb", "bgr"): "RGB2BGR",
    ("rgb", "rgba"): "RGB2RGBA",
    ("bgra", "rgb"): "BGRA2RGB",
    ("bgra", "rgba"): "BGRA2RGBA",
    ("rgb", "gray"): "RGB2GRAY",
    ("gray", "rgb"): "GRAY2RGB",
    ("rgb", "hsv"): "RGB2HSV",
    ("hsv", "rgb"): "HSV2RGB",
    ("nv12", "rgb"): "YUV2RGB_NV12",
    ("nv12", "bgra"): "YUV2BGRA_NV12",
    ("i420", "rgb"): "YUV2RGB_I420",
    ("yuyv", "rgb"): "YUV2RGB_YUYV",
    ("rgb", "i420"): "RGB2YUV_I420",
    ("rgb", "yuyv"): "RGB2YUV_YUYV",
    ("bayer_rggb", "rgb"): "BayerRGGB2RGB",
}
_FILTERS = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC, "area": cv2.INTER_AREA}
_SCALES = {"a half": 1 / 2, "a quarter": 1 / 4, "0.7": 0.7, "0.3": 0.3, "1.5": 1.5}
_BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
}
_ROTATIONS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


def frame(format, height, width):
    rgb = cv2.resize(cv2.imread(str(PHOTO)), (width, height))
    if format in ("nv12", "i420"):
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    if format == "yuyv":
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_YUYV)
    if format == "hsv":
        return cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)
    return {"rgb": rgb, "bgra": np.dstack([rgb, rgb[..., 0]])}.get(format, rgb[..., 1].copy())


def cases(height, width):
    """Each one's name, its input's format, the stage, OpenCV's call, and by how much the two may differ."""
    for (format, to), code in _CONVERSIONS.items():
        call = partial(cv2.cvtColor, code=getattr(cv2, f"COLOR_{code}"))
        yield f"{format} to {to}", format, s.ConvertColor(to=to), call, int(format == "hsv")
    for format in ("rgb", "gray"):
        for (filter, flag), (name, scale) in itertools.product(_FILTERS.items(), _SCALES.items()):
            down, across = round(height * scale), round(width * scale)
            call = partial(cv2.resize, dsize=(across, down), interpolation=flag)
            yield (
                f"{format} {filter} resize by {name}",
                format,
                s.Resize(height=down, width=across, filter=filter),
                call,
                1,
            )
        for mode, flag in _BORDERS.items():
            call = partial(cv2.copyMakeBorder, top=7, bottom=20, left=7, right=20, borderType=flag)
            yield f"{format} {mode} border", format, s.Pad(axes={"H": (7, 20), "W": (7, 20)}, mode=mode), call, 0
        for axis, code in (("H", 0), ("W", 1)):
            yield f"{format} flip of {axis}", format, s.Flip(axes=[axis]), partial(cv2.flip, flipCode=code), 0
        for degrees, code in _ROTATIONS.items():
            call = partial(cv2.rotate, rotateCode=code)
            yield f"{format} rotation by {degrees}", format, s.Rotate(degrees=degrees), call, 0
        affine = cv2.getRotationMatrix2D((width / 2, height / 2), 10, 1.1)
        perspective = np.vstack([affine, [0.1 / width, 0.05 / height, 1]])
        convention = "opencv4" if cv2.__version__.startswith("4.") else "opencv"
        for kind, matrix, warp in (
            ("affine", affine, cv2.warpAffine),
            ("perspective", perspective, cv2.warpPerspective),
        ):
            for filter in ("nearest", "linear"):
                stage = s.Warp(matrix=matrix.tolist(), filter=filter, convention=convention)
                call = partial(warp, M=matrix, dsize=(width, height), flags=_FILTERS[filter])
                yield f"{format} {filter} {kind} warp", format, stage, call, 1


def prepared(engine, name, x, format, stage, call, tolerance):
    """The pipeline, once its result is found right, and an array for OpenCV's."""
    pipeline = clflow.Pipeline(inputs={"x": clflow.Input(format=format)}, stages=[stage])
    engine.prepare_sync(pipeline, x)
    cv2.ipp.setUseIPP(False)
    out = call(x)
    cv2.ipp.setUseIPP(True)
    check(name, engine.run_sync(pipeline, x)["output"].reshape(out.shape), out, tolerance)
    return pipeline, out


@suite("cpu")
def lone_stages(device):
    table = Table(
        "Lone stages against OpenCV",
        "Host to host, in uint8, on one frame over and over, after `prepare`. OpenCV writes to an array that it "
        "reuses, on all cores, with the better of IPP on and off. Medians, after each has had the cores for 20 ms.",
        ["stage", "size", "clflow, ms", "OpenCV, ms", "times OpenCV"],
    )
    late = []
    with clflow.Engine(device) as engine:
        for size, sides in [("small", (72, 128))] if harness.quick else SIZES.items():
            for name, format, stage, call, tolerance in itertools.islice(
                cases(*sides), 0, None, 9 if harness.quick else 1
            ):
                x = frame(format, *sides)
                pipeline, out = prepared(engine, name, x, format, stage, call, tolerance)
                ours, theirs = settled(partial(run_seconds, engine, pipeline, itertools.repeat(x))), []
                for ipp in (False, True):
                    cv2.ipp.setUseIPP(ipp)
                    theirs.append(settled(partial(median_seconds, partial(call, x, dst=out), 15)))
                table.add(name, size, ours * 1e3, min(theirs) * 1e3, min(theirs) / ours)
                late.append(ours > min(theirs) + _GRACE_SECONDS)
    table.at_most("stages that are over 0.1 ms slower than OpenCV", sum(late), 0)
    return table
