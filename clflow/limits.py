"""Limits on what a pipeline may ask for. docs/limits.md states them for users."""

import math
import sys

FILE_BYTES = 4 << 20
NESTING = 32
# The numbers, words, lists and objects in a pipeline, and the entries in any one object.
VALUES = 1 << 18
OBJECT_ENTRIES = 1024
STAGES = 4096
INPUTS = 256
# How often, in all, a pipeline's stages may read an input or another stage.
OPERANDS = 16384
# The numbers in one per-channel list.
CHANNEL_VALUES = 1 << 16
PATTERN_LENGTH = 500
# The characters of a `map` expression, how deeply its operations may nest, and the tensors that it may name.
EXPRESSION_LENGTH = 2000
EXPRESSION_DEPTH = 64
EXPRESSION_NAMES = 32
NAME_LENGTH = 200
TEXT_LENGTH = 1 << 16
RANK = 8
TENSOR_BYTES = 1 << 36
# The largest size, offset or step that a pipeline may name.
EXTENT = 1 << 36
# The longest side that a camera frame or a resize's source may have, or that a resize may name.
IMAGE_SIDE = 1 << 16
# The entries in a pipeline's resize tables, which are built on the host.
TABLE_ENTRIES = 1 << 25
# The longest side of a filter that goes down and then across, and of one that takes its whole window at once.
SEPARABLE_FILTER_SIDE = 255
FILTER_SIDE = 63
MORPHOLOGY_ITERATIONS = 32
HISTOGRAM_BINS = 1 << 16
# The tiles along each side of CLAHE's grid.
GRID_SIDE = 64
# The `k` of `top_k`, and the `max_boxes` of `nms`. A work-group keeps that many in its local memory.
BEST = 1024
# The elements along the axis of `top_k`, and the boxes of one picture in `nms`.
RANKED = 1 << 30


def picture_pixels() -> float:
    """Pillow's limit against decompression bombs. Only a program that has imported it can have changed that."""
    limit = getattr(sys.modules.get("PIL.Image"), "MAX_IMAGE_PIXELS", (1 << 30) // 4 // 3)
    return math.inf if limit is None else float(limit)
