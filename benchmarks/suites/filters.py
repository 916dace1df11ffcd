"""Blurs, morphology, convolutions and equalizing: against OpenCV on a CPU, and against a copy on a GPU."""

import functools

import cv2
import numpy as np

import clflow
from benchmarks import harness
from benchmarks.harness import PHOTO, Table, check, scaled, suite, timing, to_device
from benchmarks.harness.kernel_times import checked_seconds, copy_rate

HEIGHT, WIDTH = 1080, 1920
_SIZES = (3, 5, 7, 9, 11, 15)


def _picture(channels):
    """A photo with a sensor's noise."""
    photo = cv2.resize(cv2.imread(str(PHOTO), cv2.IMREAD_COLOR if channels == 3 else 0), (WIDTH, HEIGHT))
    return cv2.add(photo, np.random.default_rng(0).integers(0, 8, photo.shape, np.uint8))


def _pipeline(stage, layout):
    return clflow.Pipeline.load({"inputs": {"x": {"layout": layout}}, "stages": [stage]})


def _filters(size):
    """By name: the stage, and OpenCV's call, which takes the picture and `dst`."""
    sides, bind = (size, size), functools.partial
    weights = np.random.default_rng(size).random(sides, np.float32) * 2 / size**2
    square, ellipse = (cv2.getStructuringElement(shape, sides) for shape in (cv2.MORPH_RECT, cv2.MORPH_ELLIPSE))
    blur, dilate = {"op": "blur", "size": size}, {"op": "morphology", "kind": "dilate", "size": size}
    return {
        "gaussian": (blur, bind(cv2.GaussianBlur, ksize=sides, sigmaX=0)),
        "gaussian, sigma 1.7": (blur | {"sigma": 1.7}, bind(cv2.GaussianBlur, ksize=sides, sigmaX=1.7)),
        "box": (blur | {"kind": "box"}, bind(cv2.blur, ksize=sides)),
        "median": (blur | {"kind": "median"}, bind(cv2.medianBlur, ksize=size)),
        "dilate": (dilate, bind(cv2.dilate, kernel=square)),
        "dilate, ellipse": (dilate | {"shape": "ellipse"}, bind(cv2.dilate, kernel=ellipse)),
        "convolve": ({"op": "convolve", "weights": weights}, bind(cv2.filter2D, ddepth=-1, kernel=weights)),
    }


def without_ipp(work):
    cv2.ipp.setUseIPP(False)
    try:
        return work()
    finally:
        cv2.ipp.setUseIPP(True)


def _seconds(work):
    """The median of as many runs as fit in about 20 ms, and of at least 3."""
    return timing.median_seconds(work, min(max(int(0.02 / timing.median_seconds(work, 1, 0)), 3), 41), warm=0)


def opencv_seconds(work):
    """The better of IPP on and off."""
    return min(_seconds(work), without_ipp(lambda: _seconds(work)))


def _against_opencv(engine, name, stage, call, picture):
    """OpenCV's time, and clflow's."""
    pipeline, target = _pipeline(stage, "HWC"[: picture.ndim]), np.empty_like(picture)
    engine.prepare_sync(pipeline, picture)
    expected = without_ipp(lambda: call(picture))
    check(name, engine.run_sync(pipeline, picture)["output"], expected, int(stage["op"] == "convolve"))
    return opencv_seconds(lambda: call(picture, dst=target)), _seconds(lambda: engine.run_sync(pipeline, picture))


@suite("cpu")
def filters(device):
    sizes = _SIZES[:1] if harness.quick else _SIZES
    table = Table(
        "Filters at 1080p",
        "A uint8 photo with noise, from an array to an array. OpenCV writes into an array that it reuses, with IPP on "
        "or off, whichever is faster. Each cell is OpenCV's median time over clflow's, and then clflow's in ms.",
        ["filter", "channels", *(f"size {size}" for size in sizes)],
    )
    with clflow.Engine(device) as engine:
        for name in _filters(3):
            for channels in (1, 3):
                with table.attempt(name):
                    picture = _picture(channels)
                    times = [_against_opencv(engine, name, *_filters(size)[name], picture) for size in sizes]
                    table.add(name, channels, *(f"{peer / own:.2f} ({own * 1e3:.2f})" for peer, own in times))
                    worst = min(peer / own for peer, own in times)
                    table.at_least(f"{name} of {channels} channels / OpenCV, worst size", worst, 1)
    return table


@suite("cpu")
def equalizing(device):
    table = Table("Equalizing at 1080p", "As for the filters, on a grey photo. In ms.", ["stage", "clflow", "OpenCV"])
    stages = {
        "equalize": ({"op": "equalize"}, cv2.equalizeHist),
        "CLAHE": ({"op": "equalize", "clip_limit": 2}, cv2.createCLAHE(2).apply),
    }
    with clflow.Engine(device) as engine:
        for name, (stage, call) in stages.items():
            peer, own = _against_opencv(engine, name, stage, call, _picture(1))
            table.add(name, own * 1e3, peer * 1e3)
            table.at_least(f"{name} / OpenCV", peer / own, 1)
    return table


@suite("gpu")
def filters_of_a_batch(device):
    table = Table(
        "Filters of a batch",
        "32 uint8 pictures of 1080p on the device. Each cell is the share of a device copy's speed, by kernel time.",
        ["filter", "channels", "size 3", "size 5", "size 9", "size 15"],
    )
    with clflow.Engine(device, profile=True) as engine:
        rate, count = copy_rate(engine), scaled(32)
        for channels in (1, 3):
            picture = _picture(channels)
            batch = to_device(engine, np.stack([picture] * count))
            for name in _filters(3):
                with table.attempt(name):
                    shares = []
                    for size in (3, 5, 9, 15):
                        stage, call = _filters(size)[name]
                        pipeline = _pipeline(stage, "NHWC"[: batch.ndim])
                        expected = np.broadcast_to(without_ipp(functools.partial(call, picture)), batch.shape)
                        seconds = checked_seconds(engine, name, pipeline, batch, expected, int(name == "convolve"))
                        shares.append(2 * batch.nbytes / seconds / rate)
                    table.add(name, channels, *shares)
                    if name != "convolve":
                        table.at_least(f"{name} of {channels} channels / copy, sizes 3 and 5", min(shares[:2]), 0.5)
    return table
