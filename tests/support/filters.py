"""Seeded cases of the filters, with what OpenCV gives for them."""

import cv2
import numpy as np

from tests.support.common import pick
from tests.support.warps import without_ipp

BORDERS = {
    "reflect": cv2.BORDER_REFLECT_101,
    "edge": cv2.BORDER_REPLICATE,
    "symmetric": cv2.BORDER_REFLECT,
    "constant": cv2.BORDER_CONSTANT,
}
_SHAPES = {"rect": cv2.MORPH_RECT, "ellipse": cv2.MORPH_ELLIPSE, "cross": cv2.MORPH_CROSS}
_KINDS = {"dilate": cv2.MORPH_DILATE, "erode": cv2.MORPH_ERODE, "open": cv2.MORPH_OPEN, "close": cv2.MORPH_CLOSE}
_SIDES = [1, 2, 3, 5, 16, 21, 31, 64, 67, 97, 130, 259]


def _pair(value):
    """As OpenCV has it, with the width first."""
    return tuple(np.broadcast_to(value, 2).tolist()[::-1])


def _of_plane(stage, plane):
    op, kind = stage["op"], stage.get("kind", "gaussian")
    border = BORDERS[stage.get("border", "constant" if op == "morphology" else "reflect")]
    if op == "morphology":
        shape = cv2.getStructuringElement(_SHAPES[stage.get("shape", "rect")], _pair(stage.get("size", 3)))
        return cv2.morphologyEx(plane, _KINDS[kind], shape, iterations=stage.get("iterations", 1), borderType=border)
    if op == "convolve":
        depth = {None: -1, "int16": cv2.CV_16S, "float32": cv2.CV_32F}[stage.get("dtype")]
        return cv2.filter2D(plane, depth, np.float32(stage["weights"]), borderType=border)
    if op == "equalize":
        if "clip_limit" in stage or "grid" in stage:
            return cv2.createCLAHE(stage.get("clip_limit", 40), _pair(stage.get("grid", 8))).apply(plane)
        return cv2.equalizeHist(plane)
    if kind == "median":
        return cv2.medianBlur(plane, stage["size"])
    if kind == "box":
        return cv2.blur(plane, _pair(stage["size"]), borderType=border)
    across, down = _pair(stage.get("sigma", 0))
    return cv2.GaussianBlur(plane, _pair(stage.get("size", 0)), across, sigmaY=down, borderType=border)


def by_opencv(stage, array, layout=None):
    """The stage's result, one plane at a time, with IPP off. By default the layout is HW or HWC."""
    layout = layout or "HWC"[: array.ndim]
    axes = layout.index("H"), layout.index("W")
    if stage.get("kind") == "box" and layout.endswith("WC"):
        # How OpenCV rounds a mean can depend on its place in a row of interleaved channels.
        axes += (len(layout) - 1,)
    last = range(-len(axes), 0)
    planes = np.moveaxis(array, axes, last)
    with without_ipp():
        found = [_of_plane(stage, plane.copy()) for plane in planes.reshape(-1, *planes.shape[-len(axes) :])]
    return np.moveaxis(np.reshape(found, planes.shape), last, axes)


def picture(rng, channels=(), sides=_SIDES):
    """Noise over a ramp, so that neither sums nor extremes are the same everywhere."""
    height, width = pick(rng, sides), pick(rng, sides)
    ramp = np.add.outer(np.arange(height) * rng.uniform(0, 4), np.arange(width) * rng.uniform(0, 4)) % 300 - 40
    noise = rng.uniform(0, pick(rng, [8, 60, 256]), (*channels, height, width))
    return np.clip(np.moveaxis(ramp + noise, (-2, -1), (0, 1)), 0, 255).astype(np.uint8, order="C")


def _size(rng, sides):
    return pick(rng, sides) if rng.random() < 0.6 else [pick(rng, sides), pick(rng, sides)]


def _gaussian(rng):
    sigma = {"sigma": rng.uniform(0.3, 4, 2).tolist()} if rng.random() < 0.6 else {}
    size = {} if sigma and rng.random() < 0.3 else {"size": _size(rng, [1, 3, 3, 5, 5, 7, 9, 11, 15, 21, 47, 75])}
    return {"op": "blur", **size, **sigma, "border": pick(rng, list(BORDERS))}


def _box(rng):
    size = _size(rng, [1, 2, 3, 3, 4, 5, 6, 7, 9, 15, 16, 17, 18, 28, 31, 50])
    return {"op": "blur", "kind": "box", "size": size, "border": pick(rng, list(BORDERS))}


def _median(rng):
    return {"op": "blur", "kind": "median", "size": pick(rng, [1, 3, 3, 5, 5, 7, 9, 15, 17])}


def _morphology(rng):
    return {
        "op": "morphology",
        "kind": pick(rng, list(_KINDS)),
        "size": _size(rng, [1, 2, 3, 3, 4, 5, 7, 10, 15, 25]),
        "shape": pick(rng, ["rect", *_SHAPES]),
        "iterations": pick(rng, [1, 1, 2, 3]),
        "border": pick(rng, ["constant", *BORDERS]),
    }


def _convolve(rng):
    weights = rng.normal(0.5, 1, np.broadcast_to(_size(rng, [1, 2, 3, 3, 5, 7, 9, 15]), 2))
    weights /= np.abs(weights).sum() * pick(rng, [0.3, 1])
    dtype = pick(rng, [{}, {}, {"dtype": "int16"}])
    return {"op": "convolve", "weights": weights.tolist(), "border": pick(rng, list(BORDERS)), **dtype}


def _equalize(rng):
    clahe = {"clip_limit": pick(rng, [0, 0.5, 2, 3.7, 40]), "grid": _size(rng, [1, 2, 3, 8, 8, 16])}
    return {"op": "equalize", **pick(rng, [{}, clahe, clahe])}


# Each gives a random stage of its kind.
FILTERS = {make.__name__[1:]: make for make in (_gaussian, _box, _median, _morphology, _convolve, _equalize)}


def top_k(array, k, axis, give):
    """Sorting the reversed array upwards, and reversing that, is a stable sort downwards with NaN first."""
    backwards = np.flip(np.argsort(np.flip(array, axis), axis, kind="stable"), axis)
    places = np.take(array.shape[axis] - 1 - backwards, range(k), axis).astype(np.int64)
    return places if give == "indices" else np.take_along_axis(array, places, axis)
