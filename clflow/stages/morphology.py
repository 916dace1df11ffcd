"""The `morphology` stage."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow import limits
from clflow.fields import Number, Word
from clflow.ir.node import Node
from clflow.stages.base import Stage
from clflow.stages.plain_nodes import cast
from clflow.stages.region import PadMode
from clflow.stages.stencil import ONE_PASS_SIDE, Sides, Stencil, check_dtype, comparable, filtered

_STEPS = {"dilate": ["MAX"], "erode": ["MIN"], "open": ["MIN", "MAX"], "close": ["MAX", "MIN"]}


def _runs(shape: str, rows: int, columns: int) -> list[tuple[int, int]]:
    """Where each row of the shape starts and stops, as in `cv2.getStructuringElement`."""
    down, across = rows // 2, columns // 2

    def reach(row: int) -> int:
        if shape == "cross":
            return across * (row == down)
        if shape == "ellipse":
            return round(across * math.sqrt((down**2 - (row - down) ** 2) * (1 / down**2))) if down else 0
        return across

    return [(across - reach(row), min(across + reach(row) + 1, columns)) for row in range(rows)]


def _defined(runs: list[tuple[int, int]]) -> dict[str, str]:
    return {"RUNS": ", ".join(f"{start}, {stop}" for start, stop in runs)}


class Morphology(Stage):
    """Take the greatest value (`dilate`) or the least (`erode`) under a shape, or one and then the other.

    `open` erodes and then dilates, which removes specks; `close` does the reverse, which fills holes.
    """

    op: Literal["morphology"] = "morphology"
    kind: Annotated[Literal["dilate", "erode", "open", "close"], Word] = Field(description="The operation.")
    size: Sides = Field((3, 3), description="The shape's side, or a pair.")
    shape: Annotated[Literal["rect", "ellipse", "cross"], Word] = Field("rect", description="The structuring element.")
    iterations: Annotated[int, Field(ge=1, le=limits.MORPHOLOGY_ITERATIONS), Number] = Field(
        1, description="How many times each dilation and each erosion is done."
    )
    border: PadMode = Field("constant", description="What lies outside the picture. With `constant`, it is ignored.")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        reach = (max(self.size) - 1) * self.iterations + 1
        if self.shape == "rect" and reach > limits.SEPARABLE_FILTER_SIDE:
            raise ValueError(f"the iterations make a size of {reach}; the limit is {limits.SEPARABLE_FILTER_SIDE}")
        if self.shape != "rect" and max(self.size) > limits.FILTER_SIDE:
            raise ValueError(f"the size of shape {self.shape} is at most {limits.FILTER_SIDE}, not {max(self.size)}")
        return self

    def build(self, *tensors: Node) -> Node:
        check_dtype(tensors[0].type.dtype)
        x = comparable(tensors[0])
        dtype = x.type.dtype
        ends = ("-INFINITY", "INFINITY") if dtype.kind == "f" else (f"{np.iinfo(dtype).min}", f"{np.iinfo(dtype).max}")
        for extreme in _STEPS[self.kind]:
            for stencil in self._stencils():
                defines = {**stencil.defines, "EXTREME": extreme}
                x = filtered(x, replace(stencil, defines=defines, outside=ends[extreme == "MIN"]))
        return cast(x, tensors[0].type.dtype)

    def _stencils(self) -> list[Stencil]:
        runs = _runs(self.shape, *self.size)
        if set(runs) != {(0, self.size[1])}:
            return [Stencil(_defined(runs), self.size, self.border, most_unrolled=(81, 225))] * self.iterations
        # As in OpenCV, a repeated rectangle is one larger rectangle.
        rows, columns = ((side - 1) * self.iterations + 1 for side in self.size)
        above, before = (side // 2 * self.iterations for side in self.size)
        if max(rows, columns) <= ONE_PASS_SIDE:
            return [Stencil({}, (rows, columns), self.border, separable=True, anchor=(above, before))]
        return [
            Stencil(_defined(_runs("rect", *size)), size, self.border, anchor=anchor)
            for size, anchor in (((rows, 1), (above, 0)), ((1, columns), (0, before)))
            if size != (1, 1)
        ]
