"""The resize of scikit-image: a Gaussian blur that grows with the reduction, and then linear sampling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from clflow import limits
from clflow.fields import Side, Word
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.sizes import least, most, size_rule
from clflow.ir.tensor import DTYPE, Misfit, TensorType
from clflow.ir.types import Type
from clflow.stages.base import Stage, buffer_type, moved
from clflow.stages.region import Spans, extended, reflect
from clflow.stages.resampling import picture_size, resize, resized_origin
from clflow.stages.stencil import weighted

_FLOAT32 = np.dtype("float32")


@size_rule(0, 2 * limits.IMAGE_SIDE)
def _radius(old: int, new: int, convention: str) -> int:
    if convention == "skimage":
        return max(int(4 * ((old / new - 1) / 2) + 0.5), 0)
    return max(math.ceil(3 * ((np.float32(old) / np.float32(new) - 1) / 2)), 0)


def _ratio(dividend: Index, divisor: int) -> Expr:
    return values.apply(Op.DIVIDE, values.of_index(dividend, Type.F32), values.of_index(ix.fixed(divisor), Type.F32))


def _weights(old: int, new: int, radius: int) -> Node:
    """Sigma is (old / new - 1) / 2. Where that is not above 0, there is one weight, which is 1."""
    count = 2 * radius + 1
    tap = ix.variable(count)

    def bell(at: Index) -> Expr:
        sigmas = _ratio((at - radius) * (2 * new), most(old - new, 1))
        return values.apply(Op.EXP, values.multiply(values.multiply(sigmas, sigmas), -0.5))

    def value(index: Indices) -> Expr:
        whole = values.total(tap, ix.fixed(count), bell(ix.of(tap)))
        return numbers.encode(values.apply(Op.DIVIDE, bell(index[0]), whole), _FLOAT32)

    return Node(TensorType(_FLOAT32, (count,)), (), value, stored=True)


def _blurred_far(x: Node, axis: int, weights: Node) -> Node:
    """For a window that is too long for a stencil's tile, and so is summed straight from memory."""
    (count,), size = weights.type.shape, x.type.shape[axis]
    tap, mirrored = ix.variable(count), extended(x, {axis: (-(count // 2), size + count - 1)}, "reflect")
    mirrored.stored = True

    def value(index: Indices, read: Reader, read_weight: Reader) -> Expr:
        bits = read(ix.replaced(index, {axis: index[axis] + ix.of(tap)})), read_weight((ix.of(tap),))
        term = values.multiply(*(numbers.to_float(each, _FLOAT32) for each in bits))
        return numbers.encode(values.total(tap, ix.fixed(count), term), _FLOAT32)

    return Node(buffer_type(x), (mirrored, weights), value, x.origin, filters=True)


def _zoomed(x: Node, axis: int, new: int) -> Node:
    """Positions are exact fractions, and one that lies outside is mirrored in the centre of the last pixel."""
    old = x.type.shape[axis]

    def value(index: Indices, read: Reader) -> Expr:
        first, rest = ix.divide(ix.magnitude(index[axis] * (2 * old) + (old - new)), 2 * new)
        places = ix.clamp(first, old), reflect(first + 1, old)
        near, far = (numbers.to_float(read(ix.replaced(index, {axis: at})), _FLOAT32) for at in places)
        step = values.multiply(values.apply(Op.SUBTRACT, far, near), _ratio(rest, 2 * new))
        return numbers.encode(values.add(near, step), _FLOAT32)

    return Node(x.type.resized({axis: new}), (x,), value, reads=2)


def _without_padding(x: Node, radii: Mapping[int, int]) -> tuple[Node, Spans]:
    """The part of a padded picture that a blur can change, and the spans that give it its size again.

    A thin picture that was padded to a square is nearly all padding, where every blurred pixel is the same.
    """
    if x.varies is None:
        return x, {}
    starts = {axis: most(x.varies[axis][0] - radius, 0) for axis, radius in radii.items()}
    stops = {axis: least(x.varies[axis][1] + radius, x.type.shape[axis]) for axis, radius in radii.items()}
    kept = x.type.resized({axis: most(stops[axis] - starts[axis], 1) for axis in radii})
    part = moved(x, kept, lambda index: ix.replaced(index, {a: index[a] + starts[a] for a in radii}), x.origin)
    return part, {axis: (-starts[axis], x.type.shape[axis]) for axis in radii}


class GaussianResize(Stage):
    """Blur a float32 picture by a Gaussian of sigma (reduction - 1) / 2, and then scale it linearly."""

    op: Literal["gaussian_resize"] = "gaussian_resize"
    height: Side = Field(description="The result's height.")
    width: Side = Field(description="The result's width.")
    convention: Annotated[Literal["skimage", "torch"], Word] = Field(
        "skimage",
        description="As `skimage.transform.resize`, or with torch's edges and a blur that ends at 3 sigma, not 4.",
    )

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        if x.type.dtype != _FLOAT32:
            raise Misfit(f"works on float32, not {x.type.dtype}; cast first", DTYPE)
        axes = x.type.axis("H"), x.type.axis("W")
        sizes = zip(picture_size(x.type, "linear"), (self.height, self.width))
        down, across = (_weights(old, new, _radius(old, new, self.convention)) for old, new in sizes)
        x, back = _without_padding(x, {axis: own.type.shape[0] // 2 for axis, own in zip(axes, (down, across))})
        if most(*down.type.shape, *across.type.shape) <= limits.SEPARABLE_FILTER_SIDE:
            x = weighted(x, down, across, "reflect")
        else:
            x = _blurred_far(_blurred_far(x, axes[0], down), axes[1], across)
        x = replace(extended(x, back, "edge"), origin=tensors[0].origin) if back else x
        if self.convention == "torch":
            return resize(x, self.height, self.width, "linear", "torch", antialias=False)
        y = _zoomed(_zoomed(x, axes[0], self.height), axes[1], self.width)
        return replace(y, origin=resized_origin(x, self.height, self.width, "nearest", "torch"), filters=True)
