"""The `random_erasing` stage."""

from __future__ import annotations

import functools
import math
from statistics import NormalDist
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow.fields import Fill, Number, Word
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.tables import Constants, position
from clflow.ir.tensor import DTYPE, Array, Misfit
from clflow.ir.types import Type
from clflow.stages.base import Draw
from clflow.stages.chance.base import AboveZero, RandomStage, Range
from clflow.stages.chance.crops import first_box
from clflow.stages.draws import Columns, Generator, Probability, draw
from clflow.stages.region import filler
from clflow.stages.resampling import picture_size

_QUANTILES, _SEEDS = 1 << 12, 1 << 30


@functools.cache
def _quantiles() -> Array:
    """Equally likely values of a normal distribution, such that the sum of two has a variance of 1."""
    quantiles = np.array([NormalDist().inv_cdf((at + 0.5) / _QUANTILES) for at in range(_QUANTILES)])
    scaled: Array = (quantiles / (quantiles.std() * math.sqrt(2))).astype(np.float32)
    return scaled


def _scrambled(word: Expr) -> Expr:
    """MurmurHash3's last step."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        word = values.multiply(values.apply(Op.BIT_XOR, word, values.shift_right(word, shift)), factor)
    return word


def _normal(table: Constants, seed: int, place: ix.Index) -> Expr:
    """A float32 for each place. Lookups give the same bits on every device, as a logarithm would not."""
    word = _scrambled(values.add(_scrambled(values.of_index(place, Type.U32)), values.from_bits(seed, Type.U32)))
    entries = (values.apply(Op.BIT_AND, part, _QUANTILES - 1) for part in (word, values.shift_right(word, 16)))
    first, second = (table.bits(position(entry, 0, _QUANTILES - 1)) for entry in entries)
    return values.add(values.reinterpret(first, Type.F32), values.reinterpret(second, Type.F32))


class RandomErasing(RandomStage):
    """Cover random boxes of some pictures with a constant or with noise.

    Draws `i`, `j`, `h` and `w`: top, left, height and width, with a column for each box. One that is not used is empty.
    """

    op: Literal["random_erasing"] = "random_erasing"
    p: Probability = Field(0.5, description="The share of items that it changes.")
    scale: Range[Probability] = Field((0.02, 0.33), description="The range of the area of all boxes, as a share.")
    ratio: Range[AboveZero] = Field((0.3, 3.3), description="The range of a box's height over its width.")
    count: Range[Annotated[int, Field(ge=1, le=16), Number]] = Field((1, 1), description="The range of their number.")
    fill: Fill = Field(0, description="The constant: a number, or one per channel.")
    noise: Annotated[Literal["pixel", "color"], Word] | None = Field(
        None, description="For floats: standard normal noise, anew for each element, or for each channel of a box."
    )

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.noise and self.fill != 0:
            raise ValueError("give either `fill` or `noise`")
        return self

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        fewest, most = self.count
        erased, count, boxes = random.happens(self.p), fewest + random.below(most - fewest + 1), []
        for at in range(most):
            area = height * width / count
            found, down, across = first_box(
                random, area, self.scale, self.ratio, lambda h, w: (h < height) & (w < width)
            )
            top, left = (random.below(np.maximum(room, 0) + 1) for room in (height - down, width - across))
            boxes.append(np.array([top, left, down, across]) * (erased & found & (at < count)))
        return dict(zip("ijhw", np.stack(boxes, axis=1)), _seeds=random.below(_SEEDS, most))

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        x = tensors[0]
        if self.noise and not numbers.is_float(x.type.dtype):
            raise Misfit(f"noise needs floats, not {x.type.dtype}; put it after normalize", DTYPE)
        boxes, draws = draw(key, self._rule, *picture_size(x.type, "nearest"), bounds=(0, _SEEDS))
        h, w, channels = x.type.axis("H"), x.type.axis("W"), x.type.find("C")
        constant, table = filler(x.type, self.fill), Constants(_quantiles()) if self.noise else None

        def cover(index: Indices, seed: int) -> Expr:
            if table is None:
                return constant(index)
            # The place is the same in any layout.
            axes = [axis for axis in ((channels, h, w) if self.noise == "pixel" else (channels,)) if axis is not None]
            place = ix.ravel([index[axis] for axis in axes], [x.type.shape[axis] for axis in axes])
            return numbers.encode(_normal(table, seed, place), x.type.dtype)

        def value(index: Indices, read: Reader) -> Expr:
            result = read(index)
            for top, left, height, width, seed in zip(*boxes.values()):
                inside = values.every(values.within(index[h] - top, height), values.within(index[w] - left, width))
                result = values.select(inside, cover(index, seed), result)
            return result

        return Node(x.type.resized({}), (x,), value, x.origin, cost=self.count[1] * (3 if self.noise else 1)), draws
