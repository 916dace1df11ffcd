"""A detector's rows, and non-maximum suppression in plain numpy."""

import numpy as np


def rows_of(rng, count, classes, objects=12):
    """Centres and sizes that crowd round a few objects, with coarse scores, so that many of those tie."""
    boxes = rng.uniform((0, 0, 20, 20), (640, 640, 200, 200), (objects, 4))[rng.integers(objects, size=count)]
    scores = np.round(rng.random((count, classes)) ** (2 * classes) * 500) / 500
    return np.concatenate([boxes + rng.normal(0, 6, (count, 4)), scores], axis=1, dtype="float32")


def candidates(rows, score, box_format):
    """The corners, the best score and its class, for each row where that is high enough."""
    first, second = rows[:, :2], rows[:, 2:4]
    corners = {
        "xyxy": (first, second),
        "xywh": (first, first + second),
        "cxcywh": (first - second / 2, first + second / 2),
    }
    scores = np.where(np.isnan(rows[:, 4:]), -np.inf, rows[:, 4:])
    found = np.column_stack([*corners[box_format], scores.max(1), scores.argmax(1)]).astype("float32")
    return found[found[:, 4] > np.float32(score)]


def padded(kept, max_boxes):
    return np.concatenate([kept, np.zeros((max_boxes, 6), "float32")])[:max_boxes]


def suppressed(rows, iou=0.45, score=0.25, max_boxes=300, box_format="xyxy", by_class=True):
    left = candidates(rows, score, box_format)
    left, kept = left[np.argsort(-left[:, 4], kind="stable")], []
    while len(left):
        best, left = left[0], left[1:]
        kept.append(best)
        shared = (np.minimum(best[2:4], left[:, 2:4]) - np.maximum(best[:2], left[:, :2])).clip(0).prod(1)
        with np.errstate(invalid="ignore", divide="ignore"):
            share = shared / ((best[2:4] - best[:2]).prod() + (left[:, 2:4] - left[:, :2]).prod(1) - shared)
        left = left[~((share.astype(float) > iou) & ((left[:, 5] == best[5]) | (not by_class)))]
    return padded(np.float32(kept).reshape(-1, 6), max_boxes)
