"""Random changes of colour and sharpness, as torchvision makes them to a PIL image."""

from __future__ import annotations

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from clflow.errors import MismatchError
from clflow.fields import Number, Pair, Real
from clflow.stages.chance.base import AboveZero, NotNegative, Range
from clflow.stages.chance.edits import LONGEST_RADIUS, BlendingStage, Edit, EditStage, Step, Steps, single_bits
from clflow.stages.draws import Columns, Generator, Probability, applied, draw

_P = "The share of items that it changes."
_JITTERS = {"brightness": Edit.BRIGHTNESS, "contrast": Edit.CONTRAST, "saturation": Edit.SATURATION, "hue": Edit.HUE}
_Hue = Annotated[Real, Field(ge=-0.5, le=0.5)]


class ColorJitter(BlendingStage):
    """Change brightness, contrast, saturation and hue, in a random order. What has no range is left alone.

    Draws `fn_idx`, the order, and `brightness_factor` and so on.
    """

    op: Literal["color_jitter"] = "color_jitter"
    brightness: Range[NotNegative] | None = Field(None, description="The range of its factor; 0 gives black.")
    contrast: Range[NotNegative] | None = Field(None, description="The range of its factor; 0 gives the mean grey.")
    saturation: Range[NotNegative] | None = Field(None, description="The range of its factor; 0 gives greys.")
    hue: Range[_Hue] | None = Field(None, description="The range of its shift, as a share of the circle.")

    def _rule(self, random: Generator) -> Columns:
        order = random.distinct([1] * 4, 4)
        columns, kinds, amounts = {"fn_idx": order}, np.zeros(4, np.int64), np.zeros_like(order)
        for at, (name, kind) in enumerate(_JITTERS.items()):
            if ends := getattr(self, name):
                factor = columns[f"{name}_factor"] = random.uniform(*ends)
                kinds[at], amounts[at] = kind, (factor * 255).astype(int) if kind is Edit.HUE else single_bits(factor)
        # Those that have a range move to the front, so that there are no more steps than ranges.
        used = np.take_along_axis(order, np.argsort(kinds[order] == Edit.NONE, axis=0, kind="stable"), axis=0)
        return columns | {"_kinds": kinds[used], "_values": np.take_along_axis(amounts, used, axis=0)}

    def steps(self, key: int, height: int, width: int) -> Steps:
        (numbers, draws), kinds = draw(key, self._rule), [own for name, own in _JITTERS.items() if getattr(self, name)]
        drawn = zip(numbers["_kinds"][: len(kinds)], numbers["_values"])
        return [Step(kind, kinds, value, truncates=self.truncates) for kind, value in drawn], draws


class _Sometimes(EditStage):
    """One edit, which is the same for each item that gets it."""

    edit: ClassVar[Edit]
    p: Probability = Field(0.5, description=_P)

    def _value(self) -> int:
        return 0

    def steps(self, key: int, height: int, width: int) -> Steps:
        flag, draws = applied(key, self.p)
        return [Step(self.edit.value, [self.edit], self._value()).only_where(flag)], draws


class RandomGrayscale(_Sometimes):
    """Turn some pictures grey. They keep their channels. Draws `applied`."""

    edit = Edit.SATURATION
    op: Literal["random_grayscale"] = "random_grayscale"
    p: Probability = Field(0.1, description=_P)


class RandomInvert(_Sometimes):
    """Invert some pictures. Draws `applied`."""

    edit = Edit.SOLARIZE
    op: Literal["random_invert"] = "random_invert"


class RandomSolarize(_Sometimes):
    """Invert the bright levels of some pictures. Draws `applied`."""

    edit = Edit.SOLARIZE
    op: Literal["random_solarize"] = "random_solarize"
    threshold: Annotated[Real, Field(ge=0, le=256)] = Field(description="Levels from this up are inverted.")

    def _value(self) -> int:
        return math.ceil(self.threshold)


class RandomPosterize(_Sometimes):
    """Clear the low bits of some pictures. Draws `applied`."""

    edit = Edit.POSTERIZE
    op: Literal["random_posterize"] = "random_posterize"
    bits: Annotated[int, Field(ge=0, le=8), Number] = Field(description="The bits to keep.")

    def _value(self) -> int:
        return self.bits


class RandomAutocontrast(BlendingStage):
    """Stretch each channel of some pictures from its least and greatest level to 0 and 255. Draws `applied`."""

    op: Literal["random_autocontrast"] = "random_autocontrast"
    p: Probability = Field(0.5, description=_P)

    def steps(self, key: int, height: int, width: int) -> Steps:
        flag, draws = applied(key, self.p)
        return [Step(Edit.AUTOCONTRAST.value, [Edit.AUTOCONTRAST], truncates=self.truncates).only_where(flag)], draws


class RandomEqualize(_Sometimes):
    """Equalize the histogram of each channel of some pictures. Draws `applied`."""

    edit = Edit.EQUALIZE
    op: Literal["random_equalize"] = "random_equalize"


class RandomAdjustSharpness(BlendingStage):
    """Sharpen or soften some pictures. Draws `applied` and `sharpness_factor`."""

    op: Literal["random_adjust_sharpness"] = "random_adjust_sharpness"
    sharpness_factor: Range[NotNegative] = Field(description="A factor, or its range: 0 blurs, and 1 changes nothing.")
    p: Probability = Field(0.5, description=_P)

    def _rule(self, random: Generator) -> Columns:
        factor = random.uniform(*self.sharpness_factor)
        return {"applied": random.happens(self.p), "sharpness_factor": factor, "_value": single_bits(factor)}

    def steps(self, key: int, height: int, width: int) -> Steps:
        numbers, draws = draw(key, self._rule)
        step = Step(Edit.SHARPNESS.value, [Edit.SHARPNESS], numbers["_value"], truncates=self.truncates)
        return [step.only_where(numbers["applied"])], draws


class GaussianBlur(EditStage):
    """Blur by a random amount, with reflected borders. It is within 1 level of torchvision's. Draws `sigma`."""

    op: Literal["gaussian_blur"] = "gaussian_blur"
    size: Pair = Field(description="The kernel's height and width, or one number for both. They are odd.")
    sigma: Range[AboveZero] = Field((0.1, 2.0), description="The range of the standard deviation, in pixels.")

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: tuple[int, int]) -> tuple[int, int]:
        if any(side % 2 == 0 or side // 2 > LONGEST_RADIUS for side in size):
            raise ValueError(f"each side is odd, and at most {2 * LONGEST_RADIUS + 1}")
        return size

    def _rule(self, random: Generator) -> Columns:
        sigma = random.uniform(*self.sigma)
        return {"sigma": sigma, "_value": single_bits(np.exp(-0.5 / np.maximum(sigma, 0.01) ** 2))}

    def steps(self, key: int, height: int, width: int) -> Steps:
        radii = self.size[0] // 2, self.size[1] // 2
        if height <= radii[0] or width <= radii[1]:
            raise MismatchError(f"{height}x{width} is too small to reflect for a size of {self.size[0]}x{self.size[1]}")
        numbers, draws = draw(key, self._rule)
        return [Step(Edit.GAUSSIAN.value, [Edit.GAUSSIAN], numbers["_value"], radii=radii)], draws
