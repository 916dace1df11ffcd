"""Maps boxes and points from an output's coordinates back to its source image's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from clflow.errors import InputError
from clflow.tensor import Array


@dataclass(frozen=True, eq=False)
class Origin:
    """One step back towards the source: a 3x3 matrix on (x, y, 1), then the steps of `parent`.

    A step that depends on run-time boxes has `per_box`, which gives one matrix per item. `lost` says why
    no mapping exists.
    """

    parent: Origin | None = None
    matrix: Array | None = None
    per_box: Callable[[Mapping[str, Array]], Array] | None = None
    lost: str | None = None

    def then(self, matrix: Sequence[Sequence[float]]) -> Origin:
        if self.lost:
            return self
        step = np.array([*matrix, (0, 0, 1)], np.float64)
        if self.matrix is not None:
            return Origin(self.parent, self.matrix @ step)
        return Origin(self, step)

    def steps(self) -> list[Origin]:
        steps = [self]
        while steps[-1].parent is not None:
            steps.append(steps[-1].parent)
        return steps

    def matrices(self, items: int, boxes: Mapping[str, Array]) -> Array:
        total = np.eye(3)
        for step in self.steps():
            if step.lost:
                raise InputError(f"no single mapping leads back to the source: {step.lost}")
            if step.per_box is not None:
                total = step.per_box(boxes) @ total
            elif step.matrix is not None:
                total = step.matrix @ total
        return np.broadcast_to(total, (items, 3, 3))


class Geometry:
    """The way back from one output to its source image.

    Coordinates are continuous: (0, 0) is the top left corner of the first pixel. Results are not clipped.
    A crop whose box had no area maps everything to NaN.
    """

    def __init__(self, matrices: Array) -> None:
        self._matrices = matrices

    def to_source(self, boxes: ArrayLike, item: int | None = None) -> Array:
        """Map (..., 4) boxes, as x1, y1, x2, y2. `item` picks the image of a batch."""
        values = _coordinates(boxes, 4, "boxes")
        corners = self.points_to_source(values.reshape(*values.shape[:-1], 2, 2), item)
        return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)

    def points_to_source(self, points: ArrayLike, item: int | None = None) -> Array:
        """Map (..., 2) points, as x, y. `item` picks the image of a batch."""
        matrix = self._pick(item)
        mapped: Array = _coordinates(points, 2, "points") @ matrix[:2, :2].T + matrix[:2, 2]
        return mapped

    def _pick(self, item: int | None) -> Array:
        count = len(self._matrices)
        if item is None:
            if count == 0 or (count > 1 and not (self._matrices == self._matrices[0]).all()):
                raise InputError(f"the {count} images of this batch do not share a mapping; pass item=")
            item = 0
        try:
            item = operator.index(item)
        except TypeError:
            raise InputError(f"item must be a whole number, not {item!r}") from None
        if not -count <= item < count:
            raise InputError(f"item {item} is out of range for a batch of {count}")
        matrix: Array = self._matrices[item]
        return matrix


def _coordinates(values: ArrayLike, length: int, name: str) -> Array:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    if array.shape == (0,):
        return array.reshape(0, length)
    if array.shape[-1:] != (length,):
        raise InputError(f"{name} must have shape (..., {length}), not {array.shape}")
    return array
