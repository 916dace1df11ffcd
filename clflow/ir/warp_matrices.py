"""The matrices of `warp`, as its kernel takes them and as a way back. They are inverted as OpenCV does it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from clflow.ir.real import Real
from clflow.ir.tensor import Array

T = TypeVar("T", Real, Array)


def inverted(entries: Sequence[T], reciprocal: Callable[[T], T]) -> list[T]:
    """The 6 or 9 entries of the inverse, row by row. One definition serves the host and the device."""
    a, b, c, d, e, f = entries[:6]
    if len(entries) == 6:
        gain = reciprocal(a * e - b * d)
        rows = (e * gain, -b * gain), (-d * gain, a * gain)
        return [entry for x, y in rows for entry in (x, y, -x * c - y * f)]
    g, h, i = entries[6:]
    adjugate = [e * i - f * h, c * h - b * i, b * f - c * e]
    adjugate += [f * g - d * i, a * i - c * g, c * d - a * f]
    adjugate += [d * h - e * g, b * g - a * h, a * e - b * d]
    gain = reciprocal(a * adjugate[0] + b * adjugate[3] + c * adjugate[6])
    return [entry * gain for entry in adjugate]


@np.errstate(all="ignore")
def inverted_rows(rows: Array) -> Array:
    """Each row holds the 6 or 9 entries of a matrix. One that has no inverse gives NaN."""
    return np.array(inverted(list(rows.T), lambda x: 1 / np.where(x == 0, np.nan, x))).T


class WarpMatrices(NamedTuple):
    """Matrices of `length` entries, which lead from output to source already if `inverse`. Kernels read `dtype`."""

    length: int
    inverse: bool
    dtype: str

    def _backwards(self, given: Array) -> Array:
        rows = np.asarray(given, np.float64).reshape(-1, self.length)
        return rows if self.inverse else inverted_rows(rows)

    @np.errstate(all="ignore")
    def entries(self, given: Array) -> Array:
        return self._backwards(given).astype(self.dtype)

    @np.errstate(all="ignore")
    def matrices(self, given: Array) -> Array:
        """OpenCV puts the centres of pixels at whole numbers, where a way back has their corners."""
        rows = self._backwards(given)
        matrices = np.tile(np.eye(3), (len(rows), 1, 1))
        matrices.reshape(-1, 9)[:, : self.length] = rows
        shift = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
        moved: Array = (np.eye(3) + shift) @ matrices @ (np.eye(3) - shift)
        return moved
