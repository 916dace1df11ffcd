"""Inputs of sizes that never repeat, the pipelines that take them, and what Pillow and OpenCV make of them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import check, noise, to_host


@functools.cache
def _pixels():
    return noise(512 << 20, "uint8")


class Photos:
    """Each picture is the next stretch of more noise than the caches hold, so a repeated size is no warmer."""

    def __init__(self):
        self.rng, self._seen, self._at = np.random.default_rng(0), set(), 0

    def sizes(self, count, least, most):
        """Heights and widths that were not given before, even once NV12 has rounded them down to even ones."""
        found = []
        while len(found) < count:
            height, width = self.rng.integers(least, most + 1, 2).tolist()
            if (halves := (height // 2, width // 2)) not in self._seen:
                self._seen.add(halves)
                found.append((height, width))
        return found

    def _take(self, *shape):
        length = math.prod(shape)
        start = self._at if self._at + length <= _pixels().size else 0
        self._at = start + length + -length % 64
        return _pixels()[start : start + length].reshape(shape)

    def rgb(self, size):
        return self._take(*size, 3)

    def nv12(self, size):
        return self._take(size[0] // 2 * 3, size[1] // 2 * 2)

    def with_boxes(self, size, count=None):
        """Boxes have sides of 48 to 400, in whole pixels. Unless given, a size has its own count, from 1 to 16."""
        count, frame = count or 1 + sum(size) % 16, np.array(size[::-1]) // 2 * 2
        sides = self.rng.integers(48, np.minimum(frame, 400) + 1, (count, 2))
        corners = self.rng.integers(0, frame - sides + 1)
        return {"frame": self.nv12(size), "boxes": np.hstack([corners, corners + sides]).astype("float32")}


def rgb_of(nv12):
    return cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)


def _crops(inputs):
    rgb = rgb_of(inputs["frame"])
    crops = [cv2.resize(rgb[y1:y2, x1:x2], (224, 224)) for x1, y1, x2, y2 in inputs["boxes"].astype(int)]
    return np.concatenate([peers.normalized(crop) for crop in crops])


class Job(NamedTuple):
    """`make` takes a `Photos` and a size, and `expected` what that gives."""

    name: str
    pipeline: clflow.Pipeline
    output: str
    make: Callable
    expected: Callable

    def inputs(self, photos, sizes):
        return [self.make(photos, size) for size in sizes]

    def check(self, engine, inputs, **options):
        """Gives the expected output."""
        result, expected = engine.run_sync(self.pipeline, inputs, **options), self.expected(inputs)
        check(self.name, to_host(engine, result[self.output]), expected, 1e-5)
        return expected


def _preset(name, *fields):
    return Job(name, clflow.Pipeline.preset(name), *fields)


# Pillow 13's values, whichever Pillow is installed.
_imagenet = functools.partial(peers.pillow_imagenet, resize=peers.pillow_in_two_passes)
_detr = functools.partial(peers.pillow_detr, resize=peers.pillow_in_two_passes)
IMAGENET = _preset("imagenet", "tensor", Photos.rgb, _imagenet)
LETTERBOX = _preset("letterbox", "tensor", Photos.rgb, peers.opencv_letterbox)
CAMERA = _preset("camera_nv12", "tensor", Photos.nv12, peers.opencv_camera)
CROPS = _preset("detector_crops", "crops", Photos.with_boxes, _crops)
_DETR_CONFIG = {"image_processor_type": "DetrImageProcessor"}
DETR = Job("DETR", clflow.Pipeline.from_huggingface(_DETR_CONFIG), "pixel_values", Photos.rgb, _detr)
JOBS = [IMAGENET, LETTERBOX, CAMERA, CROPS, DETR]
