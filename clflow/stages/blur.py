"""The `blur` stage."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from clflow import limits
from clflow.fields import Real, Word, pair
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.tables import Constants, position
from clflow.ir.tensor import DTYPE, Array, Misfit
from clflow.ir.types import Type
from clflow.stages.base import Stage
from clflow.stages.plain_nodes import cast
from clflow.stages.region import PadMode
from clflow.stages.stencil import (
    ONE_PASS_SIDE,
    Sides,
    Stencil,
    check_dtype,
    comparable,
    filtered,
    weighted,
)

_Sigma = Annotated[Real, Field(ge=0)]
_Sigmas = Annotated[tuple[_Sigma, _Sigma], BeforeValidator(pair, json_schema_input_type=float | tuple[float, float])]
# The usual spellings take `box` for the resize filter `area`, so this field has its own.
_Kind = Annotated[
    Literal["gaussian", "box", "median"],
    BeforeValidator(lambda name: name.strip().lower() if isinstance(name, str) else name),
]
# OpenCV's weights where no sigma is given, up to the middle one, in 256ths.
_SMALL_GAUSSIANS = {3: (64, 128), 5: (16, 64, 96), 7: (8, 28, 56, 72), 9: (4, 13, 30, 51, 60)}
# The most taps of a median that is found by sorting.
_SORTED_TAPS = 25


def _gaussian(size: int, sigma: float, convention: str) -> Array:
    if not sigma and convention == "opencv" and size in _SMALL_GAUSSIANS:
        half = _SMALL_GAUSSIANS[size]
        return np.array([part / 256 for part in (*half, *half[-2::-1])])
    # Any narrower, and all the weight is on the middle tap just the same.
    sigma = max(sigma or 0.15 * size + 0.35, 0.01)
    bell: Array = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
    return np.asarray(bell / bell.sum())


def _in_256ths(weights: Array) -> Array:
    """As OpenCV rounds them: from the ends inwards, each error carried on, and the middle one taking what is left."""
    half, error = [], 0.0
    for weight in weights[: len(weights) // 2]:
        exact = float(weight) * 256 + error
        half.append(round(exact))
        error = exact - half[-1]
    return np.array([*half, 256 - 2 * sum(half), *reversed(half)], np.uint16)


def _gaussian_of_bytes(down: Array, across: Array, border: str) -> Stencil:
    """Weights such as 1, 4, 6, 4, 1 need so few bits that their sums fit 16. Those few sets go in the source."""
    weights = {"WEIGHTS_DOWN": down, "WEIGHTS_ACROSS": across}
    stencil = Stencil({"GAUSSIAN_BYTES": 1, "SHIFT": 16}, (len(down), len(across)), border, separable=True, widens=True)
    small = {name: (own // np.gcd.reduce(own)).tolist() for name, own in weights.items()}
    if (total := math.prod(map(sum, small.values()))) > 256 or not stencil.unrolled("gpu"):
        return replace(stencil, weights=weights)
    listed = {name: f"((const ushort[]){{{', '.join(map(str, own))}}})" for name, own in small.items()}
    return replace(stencil, defines={**stencil.defines, **listed, "SHIFT": total.bit_length() - 1})


@cache
def _box_of_bytes(area: int) -> dict[str, int]:
    """OpenCV's multiplication that stands for dividing by `area`, or a shorter one that always gives the same."""
    reciprocal = round((1 << 23) / area)
    # It adds one more wherever its reciprocal is not too large, even where that is exact.
    rounding = area // 2 + (area > 1 and reciprocal * area <= 1 << 23)
    sums = np.arange(255 * area + 1)
    shorter = itertools.product(range(16, 24), (0, 1), (rounding, rounding - 1))
    for shift, more, added in shorter:
        factor = (1 << shift) // area + more
        if factor < 1 << 16 and np.array_equal((sums + added) * factor >> shift, (sums + rounding) * reciprocal >> 23):
            return {"BOX_BYTES": 1, "RECIPROCAL": factor, "ROUNDING": added, "SHIFT": shift}
    return {"BOX_BYTES": 1, "RECIPROCAL": reciprocal, "ROUNDING": rounding, "SHIFT": 23}


def _changed(x: Node, change: Callable[[Expr], Expr]) -> Node:
    dtype = x.type.dtype
    return Node(x.type, (x,), lambda at, read: numbers.encode(change(numbers.decode(read(at), dtype)), dtype), x.origin)


def _means(sums: Node, area: int, of_bytes: bool) -> Node:
    """OpenCV scales sums in float32, but the bytes after a row's last whole eight in float64.

    For some areas, that rounds a few means the other way. It goes by the sums at which the float64 means step up.
    """
    levels, type = np.arange(257), sums.type
    halfway = np.ceil((levels - 0.5) * area)
    steps = (halfway + (np.rint(halfway * (1 / area)) < levels)).astype(np.float32)
    means = _changed(sums, lambda total: values.multiply(total, values.real(1 / area)))
    if not of_bytes or all(np.array_equal(np.rint((steps - n) * np.float32(1 / area)), levels - n) for n in (0, 1)):
        return means
    table, w = Constants(steps), type.axis("W")
    row = type.shape[w:] if type.layout and type.layout.endswith("WC") else type.shape[w : w + 1]

    def value(index: Indices, read_mean: Reader, read_sum: Reader) -> Expr:
        mean, total = (numbers.decode(read(index), type.dtype) for read in (read_mean, read_sum))
        below = values.apply(Op.FLOOR, mean)
        step = values.reinterpret(table.bits(position(values.convert(below, Type.I32), 0, 255) + 1), Type.F32)
        exact = values.apply(Op.IF_LESS, total, step, below, values.add(below, 1))
        in_eights = values.within(ix.ravel(index[w:], row), math.prod(row) // 8 * 8)
        return numbers.encode(values.select(in_eights, mean, exact), type.dtype)

    return Node(type, (means, sums), value, sums.origin)


def _sorting_network(count: int) -> Iterator[tuple[int, int]]:
    """The exchanges of Batcher's odd-even merge sort."""
    for merged in (1 << level for level in range((count - 1).bit_length())):
        for apart in (merged >> level for level in range(merged.bit_length())):
            for start in range(apart % merged, count - apart, 2 * apart):
                for low in range(start, min(start + apart, count - apart)):
                    if low // (2 * merged) == (low + apart) // (2 * merged):
                        yield low, low + apart


def _median_network(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    """Exchanges that bring the median to the middle tap. Those within a row are the same for several windows.

    Once rows and columns are sorted, a tap with over half of all on one side of it cannot be the median. As many are
    ruled out below as above, so the median is that of the rest.
    """
    taps, half = np.arange(rows * columns).reshape(rows, columns), (rows * columns + 1) // 2
    not_above = np.outer(np.arange(rows) + 1, np.arange(columns) + 1)
    for line in (*taps, *taps.T, taps[(not_above <= half) & (not_above[::-1, ::-1] <= half)]):
        yield from ((line[a], line[b]) for a, b in _sorting_network(len(line)))


class Blur(Stage):
    """Smooth a picture by a Gaussian, by the mean of a box, or by the median. Each channel is on its own."""

    op: Literal["blur"] = "blur"
    kind: _Kind = Field("gaussian", description="The filter.")
    size: Sides | None = Field(
        None,
        description="The window's side, or a pair. Only a box's may be even. A Gaussian's can follow from `sigma`.",
    )
    sigma: _Sigmas | None = Field(
        None,
        description="A Gaussian's standard deviation, or a pair. If it is left out or 0, it follows from `size`. "
        "As in OpenCV, a first 0 takes the second.",
    )
    border: PadMode | None = Field(
        None, description="What lies outside the picture: by default `reflect`, and for a median `edge`."
    )
    convention: Annotated[Literal["opencv", "torch"], Word] = Field(
        "opencv", description="Whose Gaussian: `cv2.GaussianBlur`, or torchvision's `gaussian_blur`."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.kind != "gaussian" and (self.sigma is not None or self.convention != "opencv"):
            raise ValueError(f"`sigma` and `convention` go with a Gaussian, not with a {self.kind}")
        if self.size is None:
            if not (self.sigma and all(self.sigma)):
                raise ValueError("give a `size`" + ", or a `sigma` above 0" * (self.kind == "gaussian"))
        elif self.kind != "box" and not all(side % 2 for side in self.size):
            raise ValueError(f"the size of a {self.kind} must be odd, not {list(self.size)}")
        elif self.kind == "median" and max(self.size) > limits.FILTER_SIDE:
            raise ValueError(f"a median's size is at most {limits.FILTER_SIDE}, not {max(self.size)}")
        return self

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        check_dtype(x.type.dtype)
        if self.kind == "median":
            return self._median(x)
        return cast(self._box(x) if self.kind == "box" else self._gaussian(x), x.type.dtype)

    def _gaussian(self, x: Node) -> Node:
        sigmas, border, in_bytes = self.sigma or (0, 0), self.border or "reflect", x.type.dtype == np.uint8
        if self.convention == "opencv":
            sigmas = sigmas[0] or sigmas[1], sigmas[1]
        rows, columns = self.size or (round(sigma * (6 if in_bytes else 8) + 1) | 1 for sigma in sigmas)
        if max(rows, columns) > limits.SEPARABLE_FILTER_SIDE:
            limit = limits.SEPARABLE_FILTER_SIDE
            raise Misfit(f"sigma {max(sigmas):g} needs a size over the limit of {limit}; give a `size`", DTYPE)
        down, across = (_gaussian(*each, self.convention) for each in zip((rows, columns), sigmas))
        if not in_bytes or self.convention == "torch":
            return weighted(x, down.astype(np.float32), across.astype(np.float32), border)
        down, across = _in_256ths(down), _in_256ths(across)
        if max(rows, columns) <= ONE_PASS_SIDE:
            return filtered(x, _gaussian_of_bytes(down, across, border))
        # The sums have 24 bits, so float32 holds them exactly.
        exact = weighted(x, down / np.float32(256), across / np.float32(256), border)
        return _changed(exact, lambda level: values.apply(Op.FLOOR, values.add(level, 0.5)))

    def _box(self, x: Node) -> Node:
        assert self.size is not None
        area, border = math.prod(self.size), self.border or "reflect"
        if x.type.dtype != np.uint8 or area > 256:
            down, across = (np.ones(side, np.float32) for side in self.size)
            return _means(weighted(x, down, across, border), area, of_bytes=x.type.dtype == np.uint8)
        return filtered(x, Stencil(_box_of_bytes(area), self.size, border, separable=True, widens=True))

    def _median(self, x: Node) -> Node:
        assert self.size is not None
        if math.prod(self.size) <= _SORTED_TAPS:
            exchanges = " ".join(f"EXCHANGE({a}, {b})" for a, b in _median_network(*self.size))
            defines: dict[str, int | str] = {"EXCHANGES": exchanges}
        elif x.type.dtype == np.uint8:
            defines = {"MEDIAN_BYTES": 1}
        else:
            raise Misfit(f"a median of over {_SORTED_TAPS} values works on uint8, not {x.type.dtype}", DTYPE)
        stencil = Stencil(defines, self.size, self.border or "edge", most_unrolled=(_SORTED_TAPS, _SORTED_TAPS))
        return cast(filtered(comparable(x), stencil), x.type.dtype)
