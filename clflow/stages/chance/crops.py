"""Random crops and sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from clflow import limits
from clflow.errors import MismatchError
from clflow.fields import Fill, Margins, Side, listed
from clflow.ir import index as ix
from clflow.ir.node import Node
from clflow.ir.sizes import most
from clflow.ir.tensor import Array
from clflow.stages.base import Draw
from clflow.stages.chance.base import AboveZero, NotNegative, RandomStage, Range
from clflow.stages.chance.choices import draw_one, one_of
from clflow.stages.draws import Columns, Generator, Probability, draw, subkey
from clflow.stages.region import PadMode, Stretch, extended, take
from clflow.stages.resampling import Convention, Filter, check_method, picture_size, resize

# torchvision and timm give up after this many boxes that do not fit.
_ATTEMPTS = 10
_HEIGHT, _WIDTH = "The result's height.", "The result's width."


def first_box(
    random: Generator,
    area: Array,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    fits: Callable[[Array, Array], Array],
) -> tuple[Array, Array, Array]:
    """Tries boxes whose share of `area` lies in `scale`, and whose first side over the second lies in `ratio`.

    Gives whether any `fits`, and the sides of the first that does.
    """
    areas, ratios = area * random.uniform(*scale, _ATTEMPTS), random.log_uniform(*ratio, _ATTEMPTS)
    sides = np.rint(np.minimum(np.sqrt([areas * ratios, areas / ratios]), limits.EXTENT)).astype(np.int64)
    good = fits(*sides)
    first, second = sides[:, good.argmax(axis=0), np.arange(len(area))]
    return good.max(axis=0), first, second


class _Resizing(RandomStage):
    height: Side = Field(description=_HEIGHT)
    width: Side = Field(description=_WIDTH)
    filter: Annotated[tuple[Filter, ...], BeforeValidator(listed, json_schema_input_type=Filter | list[Filter])] = (
        Field(
            ("linear",),
            min_length=1,
            max_length=4,
            description="As in `resize`. Of several, each item gets one, whose place is drawn as `interpolation`.",
        )
    )
    convention: Convention = Field("pillow", description="Whose arithmetic to match, as in `resize`.")
    antialias: bool = Field(True, description="For `torch`, as in `resize`.")

    @model_validator(mode="after")
    def _check_filters(self) -> Self:
        for filter in self.filter:
            check_method(filter, self.convention, self.antialias)
        return self

    def _resized(self, key: int, x: Node, height: int, width: int) -> tuple[Node, tuple[Draw, ...]]:
        first, *others = (resize(x, height, width, filter, self.convention, self.antialias) for filter in self.filter)
        if not others:
            return first, ()
        flags, draws = draw_one(subkey(key), "interpolation", [1] * len(self.filter))
        result = one_of(flags, [first, *others])
        result.origin = first.origin
        return result, draws


class RandomResizedCrop(_Resizing):
    """Cut out a box of random area and shape, and resize it. Draws `top`, `left`, `height` and `width`.

    If ten boxes in a row do not fit, it takes the largest box in the middle that has one of the allowed shapes.
    """

    op: Literal["random_resized_crop"] = "random_resized_crop"
    scale: Range[NotNegative] = Field((0.08, 1.0), description="The range of the box's share of the picture's area.")
    ratio: Range[AboveZero] = Field((3 / 4, 4 / 3), description="The range of its width over its height.")

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        def fits(across: Array, down: Array) -> Array:
            return (across > 0) & (across <= width) & (down > 0) & (down <= height)

        found, across, down = first_box(random, height * width, self.scale, self.ratio, fits)
        narrowest, widest = self.ratio
        down = np.where(found, down, np.rint(np.clip(width / narrowest, 1, height)).astype(np.int64))
        across = np.where(found, across, np.rint(np.clip(height * widest, 1, width)).astype(np.int64))
        top, left = (np.where(found, random.below(room + 1), room // 2) for room in (height - down, width - across))
        return {"top": top, "left": left, "height": down, "width": across}

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        x = tensors[0]
        box, draws = draw(key, self._rule, *picture_size(x.type, "nearest"), bounds=(0, limits.IMAGE_SIDE))
        rows, columns = Stretch(box["top"], most(box["height"], 1)), Stretch(box["left"], most(box["width"], 1))
        cut = take(x, {x.type.axis("H"): rows, x.type.axis("W"): columns})
        result, more = self._resized(key, cut, self.height, self.width)
        return result, draws + more


class RandomResize(_Resizing):
    """timm's `ResizeKeepRatio`: scale the picture to cover `height` and `width`, now and then with a random change of
    area or shape. Draws the `size` that it gets."""

    op: Literal["random_resize"] = "random_resize"
    longest: Probability = Field(0, description="With 1, it lies inside that size; between 0 and 1, in between.")
    scale_p: Probability = Field(0, description="The share of items whose size is changed.")
    scale: Range[AboveZero] = Field((0.85, 1.05), description="The range of the factor on both sides.")
    by_area: bool = Field(False, description="Take `scale` as the share of the area that a crop would then keep.")
    ratio_p: Probability = Field(0, description="The share of items whose shape is changed.")
    ratio: Range[AboveZero] = Field((0.9, 1.11), description="The range of the factor on width over height.")

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        shrinks = np.array([height / self.height, width / self.width])
        shrink = shrinks.max(axis=0) * self.longest + shrinks.min(axis=0) * (1 - self.longest)
        scale = np.where(random.happens(self.scale_p), random.uniform(*self.scale), 1)
        scale = 1 / np.sqrt(scale) if self.by_area else scale
        stretch = np.where(random.happens(self.ratio_p), np.sqrt(random.log_uniform(*self.ratio)), 1)
        size = np.array([height * (scale / stretch), width * (scale * stretch)]) / shrink
        return {"size": np.rint(np.clip(size, 1, limits.EXTENT)).astype(np.int64)}

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        numbers, draws = draw(key, self._rule, *picture_size(tensors[0].type, "nearest"), bounds=(1, limits.EXTENT))
        result, more = self._resized(key, tensors[0], *numbers["size"])
        return result, draws + more


def _always_reading(cut: Node) -> Node:
    """A box that lies wholly in the padding would need no pixel, and so another plan. This one needs the nearest."""
    value, shape = cut.value, cut.sources[0].type.shape
    assert value is not None
    return replace(cut, value=lambda index, read: value(index, lambda at: read(tuple(map(ix.clamp, at, shape)))))


class RandomCrop(RandomStage):
    """Pad the picture, and cut out a box of one size at a random place.

    Draws `top` and `left`, in the padded picture, and gives its `padding` as left, top, right and bottom.
    """

    op: Literal["random_crop"] = "random_crop"
    height: Side = Field(description=_HEIGHT)
    width: Side = Field(description=_WIDTH)
    padding: Margins = Field(((0, 0), (0, 0)), description="[[top, bottom], [left, right]].")
    pad_if_needed: bool = Field(False, description="Pad both sides of an axis that is too short by what it lacks.")
    mode: PadMode = Field("constant", description="What the padding holds, as in `pad`.")
    fill: Fill = Field(0, description="The constant: a number, or one per channel.")

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        (top, bottom), (left, right) = self.padding
        down, across = height + top + bottom - self.height, width + left + right - self.width
        more_down, more_across = np.maximum(-down, 0), np.maximum(-across, 0)
        padding = np.array([left + more_across, top + more_down, right + more_across, bottom + more_down])
        return {"top": random.below(abs(down) + 1), "left": random.below(abs(across) + 1), "padding": padding}

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        x = tensors[0]
        size, h, w = picture_size(x.type, "nearest"), x.type.axis("H"), x.type.axis("W")
        height, width = (side + sum(margins) for side, margins in zip(size, self.padding))
        if not self.pad_if_needed and (height < self.height or width < self.width):
            raise MismatchError(f"cannot cut {self.height}x{self.width} from {height}x{width}; set pad_if_needed")
        numbers, draws = draw(key, self._rule, *size, bounds=(0, limits.IMAGE_SIDE + max(map(sum, self.padding))))
        if not (self.pad_if_needed or np.any(self.padding)):
            return take(x, {h: Stretch(numbers["top"], self.height), w: Stretch(numbers["left"], self.width)}), draws
        left, top, *_ = numbers["padding"]
        spans = {h: (numbers["top"] - top, self.height), w: (numbers["left"] - left, self.width)}
        result = extended(x, spans, self.mode, self.fill)
        may_miss = max(self.padding[0]) >= self.height or max(self.padding[1]) >= self.width
        return _always_reading(result) if may_miss else result, draws
