"""Maps boxes and points between an output's coordinates and its source image's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from clflow.errors import InputError
from clflow.ir.origin import WayBack
from clflow.ir.tensor import Array, TensorType
from clflow.ir.warp_matrices import inverted_rows


class Geometry:
    """The mapping between one output and its source image.

    Coordinates are continuous: (0, 0) is the top left corner of the first pixel. Columns after the coordinates, such
    as a score and a class, are kept. `item` picks the image of a batch: one number, or one for each row.
    A crop whose box had no area, and a warp whose matrix had no inverse, map everything to NaN.
    """

    def __init__(self, matrices: Array, source_sizes: Array, sizes: Array) -> None:
        """For each image: the matrix from output to source, and the width and height of both."""
        self._matrices, self._source_sizes, self._sizes = matrices, source_sizes, sizes

    def to_source(self, boxes: ArrayLike, item: ArrayLike | None = None, clip: bool = False) -> Array:
        """Map (..., 4) boxes, as x1, y1, x2, y2, to the source, and with `clip` cut them to it.

        After a warp, the result is the upright box around the four corners.
        """
        return _mapped_boxes(boxes, self.matrix(item), _picked(self._source_sizes, item) if clip else None)

    def from_source(self, boxes: ArrayLike, item: ArrayLike | None = None, clip: bool = False) -> Array:
        """Map (..., 4) boxes in the source to the output. With `clip`, one that was cropped away has no area."""
        return _mapped_boxes(boxes, self._forwards(item), _picked(self._sizes, item) if clip else None)

    def points_to_source(self, points: ArrayLike, item: ArrayLike | None = None) -> Array:
        """Map (..., 2) points, as x, y, to the source."""
        return _mapped_points(points, self.matrix(item))

    def points_from_source(self, points: ArrayLike, item: ArrayLike | None = None) -> Array:
        """Map (..., 2) points in the source to the output."""
        return _mapped_points(points, self._forwards(item))

    def matrix(self, item: ArrayLike | None = None) -> Array:
        """The 3x3 matrix from (x, y, 1) in the output to the same in the source. Several items give one each.

        After a perspective warp, divide the product by its third number.
        """
        return _picked(self._matrices, item)

    def _forwards(self, item: ArrayLike | None) -> Array:
        backwards = self.matrix(item)
        return inverted_rows(backwards.reshape(-1, 9)).reshape(backwards.shape)


def geometry_of(items: Iterable[tuple[WayBack, TensorType, Mapping[str, Array]]]) -> Geometry:
    """From an output's way back, its type and the run's boxes, for each item of a list."""
    matrices, sizes = [np.empty((0, 3, 3))], []
    for way_back, type, boxes in items:
        count = 1 if type.find("N") is None else type.size("N")
        matrices.append(way_back.matrices(count, boxes))
        if type.find("H") is None or type.find("W") is None:
            raise InputError(f"{type} has no axes H and W to map back")
        own = type.size("H"), type.size("W")
        sizes += [((way_back.source_size or own)[::-1], own[::-1])] * count
    return Geometry(np.concatenate(matrices), *np.array(sizes).reshape(-1, 2, 2).swapaxes(0, 1))


def _picked(entries: Array, item: ArrayLike | None) -> Array:
    count = len(entries)
    if item is None:
        if count == 0 or (count > 1 and not (entries == entries[0]).all()):
            raise InputError(f"the {count} images of this batch do not share a mapping; pass item=")
        item = 0
    items = _items(item)
    for stray in items[(items < -count) | (items >= count)][:1]:
        raise InputError(f"item {stray:.0f} is out of range for a batch of {count}")
    return np.array(entries[items.astype(np.intp)])


def _mapped_boxes(boxes: ArrayLike, matrix: Array, size: Array | None) -> Array:
    values = _coordinates(boxes, 4, "boxes")
    corners = np.stack([_mapped(values[..., [x, y]], matrix) for x in (0, 2) for y in (1, 3)])
    if size is not None:
        corners = corners.clip(0, size.reshape(*size.shape[:-1], *[1] * (values.ndim - size.ndim), 2))
    return np.concatenate([corners.min(axis=0), corners.max(axis=0), values[..., 4:]], axis=-1)


def _mapped_points(points: ArrayLike, matrix: Array) -> Array:
    values = _coordinates(points, 2, "points")
    return np.concatenate([_mapped(values[..., :2], matrix), values[..., 2:]], axis=-1)


def _mapped(points: Array, matrix: Array) -> Array:
    rows = matrix.shape[:-2]
    if rows != points.shape[:-1][: len(rows)]:
        raise InputError(f"item has shape {rows}, but the rows to map have shape {points.shape[:-1]}")
    matrix = matrix.reshape(*rows, *[1] * (points.ndim - 1 - len(rows)), 3, 3)
    with np.errstate(all="ignore"):
        mapped: Array = (matrix[..., :2] * points[..., None, :]).sum(axis=-1) + matrix[..., 2]
        return mapped[..., :2] / np.where(matrix[..., 2, :2].any(axis=-1), mapped[..., 2], matrix[..., 2, 2])[..., None]


def _items(item: ArrayLike) -> Array:
    """A detector's batch column is often a float one, so an array may hold whole floats."""
    try:
        items = np.asarray(item)
    except (TypeError, ValueError):
        items = np.asarray(None)
    whole = items.dtype.kind == "f" and items.ndim and (items == np.floor(items)).all()
    if not (whole or items.dtype.kind in "biu" or isinstance(item, int)):
        raise InputError(f"item must be a whole number, or an array of them, not {item!r}")
    return items


def _coordinates(values: ArrayLike, length: int, name: str) -> Array:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    if array.shape == (0,):
        return array.reshape(0, length)
    if not array.ndim or array.shape[-1] < length:
        raise InputError(f"{name} must have shape (..., {length}) or more columns, not {array.shape}")
    return array
