"""torchvision's RandAugment and TrivialAugmentWide, and the ops that they share with timm's policies.

In a layer of a policy each item draws its own op. That is one step, whose kind and numbers differ among the items.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow.fields import Fill, Number
from clflow.ir.tensor import Array
from clflow.stages.chance.affine import FILL, FILTER, VERSION, Version, WarpFilter, affine, each, rotation
from clflow.stages.chance.edits import BLENDS, IDENTITY, WARPS, BlendingStage, Edit, Step, Steps, single_bits
from clflow.stages.draws import Columns, Drawn, Generator, draw

Layers = Annotated[int, Field(ge=1, le=16), Number]


class Move(IntEnum):
    """The ops that warp, numbered after the edits. The first four set one entry of the matrix to their amount."""

    SHEAR_X = 100 + 1
    TRANSLATE_X = 100 + 2
    SHEAR_Y = 100 + 3
    TRANSLATE_Y = 100 + 5
    ROTATE = 100 + 6


def _box_blurs(radius: Array) -> Array:
    """Pillow's three boxes for a Gaussian, in its float32. See Gwosdek and others, "Theoretical foundations of Gaussian
    convolution by extended box filtering", 2011."""
    variance = radius.astype(np.float32) ** 2 / 3
    whole = np.floor((np.sqrt(12 * variance.astype(np.float64) + 1).astype(np.float32) - 1) / 2)
    box = whole + (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) ** 2))
    packed: Array = box.astype(np.int64) << 32 | ((1 << 24) / (box * 2 + 1)).astype(np.int64)
    return packed


def layer_columns(actions: Array, amounts: Array, warps: Array | int, height: Array, width: Array) -> Columns:
    """The numbers of the steps, from a row for each layer: an Edit or a Move, its amount, and the Edit for a Move."""
    values = np.where(np.isin(actions, BLENDS), single_bits(amounts), np.clip(amounts, 0, 256).astype(np.int64))
    if (blurs := actions == Edit.BOX_BLURS).any():
        values[blurs] = _box_blurs(amounts[blurs])
    entries = np.arange(6)[:, None, None]
    matrices = np.where(actions - 100 == entries, amounts, IDENTITY[entries])
    layers, items = np.nonzero(actions == Move.ROTATE)
    matrices[:, layers, items] = rotation(amounts[layers, items], height[items], width[items])
    matrices = matrices.swapaxes(0, 1).reshape(-1, len(height))
    return {"_kinds": np.where(actions >= min(Move), warps, actions), "_values": values, "_matrices": matrices}


def layer_steps(
    drawn: Drawn, actions: Iterable[Edit | Move], filters: Iterable[str], fill: Fill, truncates: bool
) -> list[Step]:
    """From the numbers of `layer_columns`, and all the actions and filters that may be drawn."""
    actions, numbers = set(actions), drawn.numbers
    edits = {action for action in actions if isinstance(action, Edit)}
    warps = {WARPS[filter] for filter in filters if actions != edits}
    matrices = numbers["_matrices"] if warps else ()
    return [
        Step(kind, edits | warps, value, matrices[6 * at : 6 * at + 6], fill, truncates=truncates)
        for at, (kind, value) in enumerate(zip(numbers["_kinds"], numbers["_values"]))
    ]


# In torchvision's order.
_OPS: Mapping[str, Edit | Move] = {
    "Identity": Edit.NONE,
    "ShearX": Move.SHEAR_X,
    "ShearY": Move.SHEAR_Y,
    "TranslateX": Move.TRANSLATE_X,
    "TranslateY": Move.TRANSLATE_Y,
    "Rotate": Move.ROTATE,
    "Brightness": Edit.BRIGHTNESS,
    "Color": Edit.SATURATION,
    "Contrast": Edit.CONTRAST,
    "Sharpness": Edit.SHARPNESS,
    "Posterize": Edit.POSTERIZE,
    "Solarize": Edit.SOLARIZE,
    "AutoContrast": Edit.AUTOCONTRAST,
    "Equalize": Edit.EQUALIZE,
}
_ACTIONS = np.array(list(_OPS.values()))


def _linspace(first: Array, last: Array, bins: int, at: Array) -> Array:
    """Entry `at` of `torch.linspace`, which steps from the nearer end in float32, with one rounding."""
    first, last = first.astype(np.float32), last.astype(np.float32)
    step = (last - first) / np.float32(bins - 1)
    entries: Array = np.where(at < bins // 2, first + step * at, last - step * (bins - 1 - at))
    return entries.astype(np.float32).astype(np.float64)


@functools.cache
def _shear_entries(largest: float, bins: int) -> Array:
    """By axis and bin. torchvision turns a shear into an angle and back, which changes its last bits."""
    shears = _linspace(np.zeros(1), np.array([largest]), bins, np.arange(bins))
    angles, none = np.degrees(each(math.atan, shears)), np.zeros(bins)
    across, down = (
        affine(none, none[:2], none + 1, np.array(own), (0, 0), "v2") for own in ([angles, none], [none, angles])
    )
    return np.array([across[1], down[3]])


class _Policy(BlendingStage):
    # The largest shear, angle and change of a blend's factor, and the most bits that are cleared.
    extremes: ClassVar[tuple[float, float, float, int]]
    num_magnitude_bins: Annotated[int, Field(ge=2, le=1024), Number] = Field(
        31, description="How many magnitudes each op has."
    )
    filter: WarpFilter = Field("nearest", description=FILTER)
    fill: Fill = Field(0, description=FILL)
    version: Version = Field("v2", description=VERSION)

    def _bins(self, random: Generator) -> Array:
        """Which magnitude each item gets in each layer."""
        raise NotImplementedError

    def _furthest(self, side: Array) -> Array:
        """The largest translation."""
        raise NotImplementedError

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        at, bins, (shear, angle, blend, bits) = self._bins(random), self.num_magnitude_bins, self.extremes
        ops, sign = random.below(len(_OPS), len(at)), 1 - 2 * random.below(2, len(at))
        actions, white = _ACTIONS[ops], 255 if self.version == "v1" else 1
        shears, blends = np.isin(actions, (Move.SHEAR_X, Move.SHEAR_Y)), np.isin(actions, BLENDS)
        across, down, solarize = actions == Move.TRANSLATE_X, actions == Move.TRANSLATE_Y, actions == Edit.SOLARIZE
        last = shears * shear + blends * blend + (actions == Move.ROTATE) * angle
        last += across * self._furthest(width) + down * self._furthest(height)
        magnitude = _linspace(solarize * white, last, bins, at) * np.where(solarize, 1, sign)
        cleared = at.astype(np.float32) / np.float32((bins - 1) / bits)
        kept = 8 - np.rint(cleared) if self.version == "v1" else np.rint(8 - cleared)
        magnitude = np.where(actions == Edit.POSTERIZE, kept, magnitude)
        shear_entry = _shear_entries(shear, bins)[(actions == Move.SHEAR_Y).astype(int), at] * sign
        amounts = np.select(
            [shears, blends, across | down, solarize],
            [shear_entry, 1 + magnitude, -np.trunc(magnitude), np.ceil(magnitude * (255 / white))],
            magnitude,
        )
        return {"op": ops, "magnitude": magnitude, **layer_columns(actions, amounts, WARPS[self.filter], height, width)}

    def steps(self, key: int, height: int, width: int) -> Steps:
        drawn = draw(key, self._rule, height, width)
        return layer_steps(drawn, _OPS.values(), [self.filter], self.fill, self.truncates), drawn.draws


class RandAugment(_Policy):
    """torchvision's: a few random ops, each with one magnitude and a random sign.

    Draws `op` and `magnitude`, with a column for each layer. The ops are numbered from 0: Identity, ShearX, ShearY,
    TranslateX, TranslateY, Rotate, Brightness, Color, Contrast, Sharpness, Posterize, Solarize, AutoContrast, Equalize.
    """

    extremes = 0.3, 30.0, 0.9, 4
    op: Literal["rand_augment"] = "rand_augment"
    num_ops: Layers = Field(2, description="How many ops each item gets.")
    magnitude: Annotated[int, Field(ge=0), Number] = Field(9, description="Which of the magnitudes, from 0.")

    @model_validator(mode="after")
    def _check_magnitude(self) -> Self:
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(f"magnitude must be below num_magnitude_bins, which is {self.num_magnitude_bins}")
        return self

    def _bins(self, random: Generator) -> Array:
        return np.full_like(random.bits(self.num_ops), self.magnitude)

    def _furthest(self, side: Array) -> Array:
        return 150 / 331 * side


class TrivialAugmentWide(_Policy):
    """torchvision's: one random op, with a random magnitude from a wide range. Draws as `rand_augment` does."""

    extremes = 0.99, 135.0, 0.99, 6
    op: Literal["trivial_augment_wide"] = "trivial_augment_wide"

    def _bins(self, random: Generator) -> Array:
        return random.below(self.num_magnitude_bins, 1)

    def _furthest(self, side: Array) -> Array:
        return np.full(len(side), 32.0)
