"""Random rotations and affine warps, as torchvision makes them to a PIL image.

A matrix is six rows of numbers, with a column for each item. Its last bits can show in a pixel, so each is worked out
in its library's own order, and with `math`, since numpy's sines may differ from those.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from clflow import limits
from clflow.fields import Fill, Real, Word
from clflow.ir.node import Node
from clflow.ir.sizes import least, most
from clflow.ir.tensor import Array
from clflow.stages.base import Draw
from clflow.stages.chance.base import AboveZero, Range
from clflow.stages.chance.edits import WARPS, EditStage, Step, Steps, edited
from clflow.stages.draws import Columns, Drawn, Generator, Probability, draw
from clflow.stages.resampling import picture_size

WarpFilter = Annotated[Literal["nearest", "linear", "cubic"], Word]
Version = Annotated[Literal["v1", "v2"], Word]
FILL = "What lies outside the picture: a number, or one per channel."
FILTER = "How a warp mixes source pixels."
VERSION = "Which of torchvision's versions to match. They round a few numbers differently."
Center = tuple[float, float]


def each(function: Callable[[float], float], numbers: Array) -> Array:
    return np.fromiter(map(function, numbers.tolist()), np.float64, len(numbers))


def rotation(degrees: Array, height: Array, width: Array, center: Center | None = None) -> Array:
    """The matrix of `Image.rotate`, which turns anticlockwise."""
    angle = -np.radians(degrees % 360.0)
    cos, sin = each(lambda own: round(math.cos(own), 15), angle), each(lambda own: round(math.sin(own), 15), angle)
    x, y = center or (width / 2, height / 2)
    return np.array([cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y])


def _expanded(matrix: Array, height: Array, width: Array, quarter_turn: Array) -> Columns:
    """The size that holds the whole of a rotated picture, and the matrix that centres it there."""
    rows, across, down = matrix.reshape(2, 3, -1), np.outer([0, 1, 1, 0], width), np.outer([0, 0, 1, 1], height)
    corners = [a * across + b * down + c for a, b, c in rows]
    wide, high = (np.ceil(own.max(axis=0)) - np.floor(own.min(axis=0)) for own in corners)
    wide, high = np.where(quarter_turn, height, wide), np.where(quarter_turn, width, high)
    rows[:, 2] = rows[:, 0] * (-(wide - width) / 2) + rows[:, 1] * (-(high - height) / 2) + rows[:, 2]
    return {"_matrix": rows.reshape(6, -1), "_size": np.array([high, wide], np.int64)}


def affine(angle: Array, translate: Array, scale: Array, shear: Array, center: Any, version: str) -> Array:
    """The matrix of torchvision's `affine`, which turns clockwise."""
    turn, (shear_x, shear_y), (x, y) = np.radians(angle), np.radians(shear), center
    cos, sin, tan = each(math.cos, turn), each(math.sin, turn), each(math.tan, shear_x)
    along, aside, lean = each(math.cos, turn - shear_y), each(math.sin, turn - shear_y), each(math.cos, shear_y)
    a, c = along / lean, aside / lean
    b, d = (along * tan / lean + sin, cos - aside * tan / lean) if version == "v1" else (a * tan + sin, cos - c * tan)
    left, top, matrix = x + translate[0], y + translate[1], []
    for first, second, own in ((d / scale, b / scale, x), (-c / scale, a / scale, y)):
        offset = own - (first * left + second * top) if version == "v1" else own - first * left - second * top
        matrix += [first, second, offset]
    return np.array(matrix)


class _Warp(EditStage):
    degrees: Range[Real] = Field((0, 0), description="The range of the angle.")
    center: tuple[Real, Real] | None = Field(None, description="The fixed point, as x and y; by default the middle.")
    filter: WarpFilter = Field("nearest", description=FILTER)
    fill: Fill = Field(0, description=FILL)

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        raise NotImplementedError

    def _steps(self, drawn: Drawn) -> list[Step]:
        kind = WARPS[self.filter]
        return [Step(kind.value, [kind], matrix=drawn.numbers["_matrix"], fill=self.fill)]

    def steps(self, key: int, height: int, width: int) -> Steps:
        drawn = draw(key, self._rule, height, width)
        return self._steps(drawn), drawn.draws


class RandomRotation(_Warp):
    """Turn the picture anticlockwise by a random angle. Draws `angle`."""

    op: Literal["random_rotation"] = "random_rotation"
    expand: bool = Field(False, description="Enlarge the result to hold all of the picture.")

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        angle = random.uniform(*self.degrees)
        matrix = rotation(angle, height, width, self.center)
        # Pillow transposes for these, and so never rounds their size up.
        quarter_turn = (angle % 180 == 90) & (self.center is None)
        return {
            "angle": angle,
            **(_expanded(matrix, height, width, quarter_turn) if self.expand else {"_matrix": matrix}),
        }

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        if not self.expand:
            return super().build_random(key, *tensors)
        drawn = draw(key, self._rule, *picture_size(tensors[0].type, "nearest"))
        height, width = (least(most(side, 1), 2 * limits.IMAGE_SIDE) for side in drawn.numbers["_size"])
        return edited(tensors[0], self._steps(drawn), (height, width)), drawn.draws


class RandomAffine(_Warp):
    """Turn clockwise, move, scale and shear the picture. Draws `angle`, `translate`, `scale` and `shear`."""

    op: Literal["random_affine"] = "random_affine"
    translate: tuple[Probability, Probability] = Field(
        (0, 0), description="The furthest move either way, as shares of the width and of the height."
    )
    scale: Range[AboveZero] = Field((1, 1), description="The range of the enlargement.")
    shear_x: Range[Real] = Field((0, 0), description="The range of the shear along x, in degrees.")
    shear_y: Range[Real] = Field((0, 0), description="The range of the shear along y, in degrees.")
    version: Version = Field("v2", description=VERSION)

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        reach = np.array([self.translate[0] * width, self.translate[1] * height])
        angle, scale = random.uniform(*self.degrees), random.uniform(*self.scale)
        translate = np.rint(random.uniform(-reach, reach, 2)).astype(np.int64)
        shear = np.array([random.uniform(*self.shear_x), random.uniform(*self.shear_y)])
        matrix = affine(angle, translate, scale, shear, self.center or (width / 2, height / 2), self.version)
        return {"angle": angle, "translate": translate, "scale": scale, "shear": shear, "_matrix": matrix}
