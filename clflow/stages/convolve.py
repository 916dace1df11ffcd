"""The `convolve` stage."""

from __future__ import annotations

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow import limits
from clflow.fields import Word
from clflow.ir.node import Node
from clflow.ir.symbols import example
from clflow.ir.tensor import SIZES, Array, Misfit, Shape
from clflow.stages.base import Stage
from clflow.stages.listed import ListOrName, as_array
from clflow.stages.numeric import RealDType
from clflow.stages.plain_nodes import cast
from clflow.stages.region import PadMode
from clflow.stages.stencil import Stencil, check_dtype, filtered, in_floats

_FLOAT32 = np.dtype("float32")


def _pinned(size: int) -> int:
    """The number that a size has now. Comparing a symbol with it ties the plan to that number."""
    number: int = example(size)
    return number if size == number else size


def _fault(shape: Shape) -> str | None:
    if len(shape) != 2 or not all(shape):
        return f"weights are rows of numbers, such as [[1, 2, 1]], but these have shape {list(shape)}"
    limit = limits.SEPARABLE_FILTER_SIDE if 1 in shape else limits.FILTER_SIDE
    return f"weights have shape {list(shape)}; the limit is {limit} a side" if max(shape) > limit else None


class Convolve(Stage):
    """Sum each element's neighbours by weights, in float32, as `cv2.filter2D` does: the weights are not flipped."""

    op: Literal["convolve"] = "convolve"
    weights: ListOrName = Field(description="Rows of numbers, or the name of such a tensor. All channels share them.")
    dtype: RealDType | None = Field(None, description="The result's; by default, the picture's. Integers saturate.")
    border: PadMode = Field("reflect", description="What lies outside the picture.")
    convention: Annotated[Literal["opencv"], Word] = Field("opencv", description="Whose result to match.")

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not isinstance(self.weights, str) and (fault := _fault(as_array(self.weights, "float32", "weights").shape)):
            raise ValueError(fault)
        return self

    def operands(self) -> tuple[str | None, ...]:
        return (self.input, self.weights) if isinstance(self.weights, str) else (self.input,)

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        check_dtype(x.type.dtype)
        weights: Array | Node
        if isinstance(self.weights, str):
            if fault := _fault(shape := tuple(map(_pinned, tensors[1].type.shape))):
                raise Misfit(fault, SIZES * (len(shape) == 2))
            weights = cast(tensors[1], _FLOAT32)
        else:
            weights = as_array(self.weights, "float32", "weights")
            shape = weights.shape
        stencil = Stencil({"WEIGHTED": 1}, (shape[0], shape[1]), self.border, weights={"WEIGHTS": weights})
        sums = filtered(in_floats(x), stencil)
        sums.scales = isinstance(weights, Node) or abs(weights.sum() - 1) > 0.01
        return cast(sums, np.dtype(self.dtype or x.type.dtype))
