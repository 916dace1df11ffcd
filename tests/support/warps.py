"""Seeded warps and maps, and what OpenCV makes of them."""

import contextlib

import cv2
import numpy as np

from tests.support.common import pipeline

OPENCV_5 = int(cv2.__version__.split(".")[0]) >= 5
BORDERS = {"constant": cv2.BORDER_CONSTANT, "edge": cv2.BORDER_REPLICATE, "reflect": cv2.BORDER_REFLECT_101}
_FILTERS = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}


@contextlib.contextmanager
def without_ipp():
    used = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)
    try:
        yield
    finally:
        cv2.ipp.setUseIPP(used)


def random_matrix(rng, height, width, perspective=False):
    """Turns, scales and shears about the middle, and shifts, so that the picture's edges come into view."""
    middle, matrix = np.array([width, height]) / 2, np.eye(3)
    matrix[:2] = cv2.getRotationMatrix2D(middle.tolist(), rng.uniform(-180, 180), 2 ** rng.uniform(-1.5, 1.5))
    matrix[:2, :2] += rng.uniform(-0.1, 0.1, (2, 2))
    matrix[:2, 2] += rng.uniform(-0.5, 0.5, 2) * middle
    if rng.random() < 0.2:
        # Tenths put many points halfway between two pixels or two levels, where a last bit shows.
        matrix = matrix.round(1)
    if perspective:
        matrix[2, :2] = rng.uniform(-0.1, 0.1, 2) / max(height, width)
    return matrix if perspective else matrix[:2]


def random_map(rng, height, width, size):
    """Points in and around a picture of `height` and `width`; a quarter of them at 64ths of a pixel."""
    points = rng.uniform(-0.3, 1.3, (*size, 2)) * (width + 2, height + 2) - 1
    return np.where(rng.random(points.shape) < 0.25, (points * 64).round() / 64, points).astype("float32")


def opencv_sampled(
    picture,
    places,
    height=None,
    width=None,
    inverse=False,
    filter="linear",
    border="constant",
    fill=0,
    convention="opencv",
):
    """An (H, W, C) picture under a matrix or a map, with the fields of the stage."""
    if picture.dtype == np.float16:
        fields = height, width, inverse, filter, border, fill, convention
        return opencv_sampled(picture.astype("float32"), places, *fields).astype("float16")
    channels, size = picture.shape[2], (width or picture.shape[1], height or picture.shape[0])
    if convention == "opencv4" and OPENCV_5 and channels in (1, 3, 4):
        # OpenCV 5 keeps the arithmetic of OpenCV 4 for other numbers of channels.
        picture = np.dstack([picture] * 5)[..., :5]
    border = {"borderMode": BORDERS[border], "borderValue": np.resize(np.array(fill, float), 4).tolist()}
    flags = _FILTERS[filter] | cv2.WARP_INVERSE_MAP * inverse
    with without_ipp():
        if np.ndim(places) == 3:
            result = cv2.remap(picture, places, None, flags, **border)
        else:
            warp = cv2.warpAffine if len(places) == 2 else cv2.warpPerspective
            result = warp(picture, np.asarray(places, float), size, flags=flags, **border)
    return np.atleast_3d(result)[..., :channels]


def sampling(op, x=None, **fields):
    """Takes the picture as `x`, and the matrices or the maps as `places`."""
    stage = {"op": op, "input": "x", "matrix" if op == "warp" else "map": "places", **fields}
    return pipeline([stage], x=x or {"layout": "HWC"}, places={})


def sampled(engine, op, picture, places, **fields):
    return engine.run_sync(sampling(op, **fields), {"x": picture, "places": places})["output"]
