"""timm's RandAugment, AutoAugment and AugMix. They share a set of ops, whose levels run from 0 to 10."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from clflow.fields import Fill, Number, listed
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.real import Real
from clflow.ir.tensor import Array
from clflow.ir.types import Type
from clflow.stages.base import Draw
from clflow.stages.chance.affine import FILL, WarpFilter
from clflow.stages.chance.base import MOST_OPTIONS, AboveZero, NotNegative, Weights, check_weights
from clflow.stages.chance.edits import WARPS, BlendingStage, Edit, Steps, edited, single_bits
from clflow.stages.chance.policies import Layers, Move, layer_columns, layer_steps
from clflow.stages.draws import Columns, Drawn, Generator, Probability, draw
from clflow.stages.resampling import picture_size
from clflow.util.spelling import suggestion


class _Level(NamedTuple):
    """What an op's magnitude follows from."""

    # A tenth of timm's level.
    share: Array
    sign: Array
    # Another number from 0 to 1.
    chance: Array
    stage: _Policy


def _posterize(level: _Level) -> Array:
    bits: Array = np.trunc(level.share * 4)
    return bits


def _solarize(level: _Level) -> Array:
    threshold: Array = np.minimum(np.trunc(level.share * 256), 256)
    return threshold


def _between(level: _Level, low: float, high: float) -> Array:
    return np.clip(low + (high - low) * level.share, low, high)


_BLENDS = {
    "Color": Edit.SATURATION,
    "Contrast": Edit.CONTRAST,
    "Brightness": Edit.BRIGHTNESS,
    "Sharpness": Edit.SHARPNESS,
}
_TRANSLATIONS = {"TranslateX": Move.TRANSLATE_X, "TranslateY": Move.TRANSLATE_Y}
# By timm's name: what an op does, and the magnitude that timm's function for it is given.
_OPS: Mapping[str, tuple[Edit | Move, Callable[[_Level], Array | float]]] = {
    "AutoContrast": (Edit.AUTOCONTRAST, lambda at: 0),
    "Equalize": (Edit.EQUALIZE, lambda at: 0),
    "Invert": (Edit.SOLARIZE, lambda at: 0),
    "Rotate": (Move.ROTATE, lambda at: at.share * 30 * at.sign),
    "Posterize": (Edit.POSTERIZE, _posterize),
    "PosterizeIncreasing": (Edit.POSTERIZE, lambda at: 4 - _posterize(at)),
    "PosterizeOriginal": (Edit.POSTERIZE, lambda at: 4 + _posterize(at)),
    "Solarize": (Edit.SOLARIZE, _solarize),
    "SolarizeIncreasing": (Edit.SOLARIZE, lambda at: 256 - _solarize(at)),
    "SolarizeAdd": (Edit.SOLARIZE_ADD, lambda at: np.minimum(np.trunc(at.share * 110), 128)),
    **{name: (edit, lambda at: at.share * 1.8 + 0.1) for name, edit in _BLENDS.items()},
    **{
        f"{name}Increasing": (edit, lambda at: np.maximum(1 + at.share * 0.9 * at.sign, 0.1))
        for name, edit in _BLENDS.items()
    },
    "ShearX": (Move.SHEAR_X, lambda at: at.share * 0.3 * at.sign),
    "ShearY": (Move.SHEAR_Y, lambda at: at.share * 0.3 * at.sign),
    **{name: (move, lambda at: at.share * at.stage.translate_const * at.sign) for name, move in _TRANSLATIONS.items()},
    **{
        f"{name}Rel": (move, lambda at: at.share * at.stage.translate_pct * at.sign)
        for name, move in _TRANSLATIONS.items()
    },
    "Desaturate": (Edit.SATURATION, lambda at: _between(at, 0.5, 1)),
    "GaussianBlur": (Edit.BOX_BLURS, lambda at: _between(at, 0.1, 2)),
    "GaussianBlurRand": (Edit.BOX_BLURS, lambda at: 0.1 + (2 * _between(at, 0, 1) - 0.1) * at.chance),
}


def _known(name: str) -> str:
    if name not in _OPS:
        raise ValueError(f"timm has no op {name[:40]!r}{suggestion(name, _OPS)}")
    return name


_Magnitude = Annotated[NotNegative, Field(le=1000)]
# An op's name, how likely it is to be applied once it has been chosen, and its level.
_Op = tuple[Annotated[str, AfterValidator(_known)], Probability, _Magnitude]
_Ops = Annotated[tuple[_Op, ...], Field(min_length=1, max_length=MOST_OPTIONS, fail_fast=True)]
_OPS_FIELD = 'Each op as [name, probability, level], such as ["Rotate", 0.5, 9].'


class _Policy(BlendingStage):
    magnitude_std: _Magnitude | Literal["uniform"] = Field(
        0, description="The deviation of a normal noise on each level; or `uniform`, for any from 0 up to the level."
    )
    magnitude_max: _Magnitude = Field(10, description="The highest level.")
    translate_const: NotNegative = Field(250, description="How many pixels TranslateX and TranslateY move at level 10.")
    translate_pct: NotNegative = Field(0.45, description="The share of a side that their `Rel` forms move.")
    filter: Annotated[
        tuple[WarpFilter, ...], BeforeValidator(listed, json_schema_input_type=WarpFilter | list[WarpFilter])
    ] = Field(("linear", "cubic"), min_length=1, max_length=3, description="For warps; each gets one of these.")
    fill: Fill = Field(128, description=FILL)

    def _ops(self) -> Sequence[tuple[str, float, float]]:
        raise NotImplementedError

    def _choose(self, random: Generator) -> Columns:
        """At least `op`: for each layer, a place in `_ops`, or -1 for none."""
        raise NotImplementedError

    def _rule(self, random: Generator, height: Array, width: Array) -> Columns:
        chosen, (names, chances, levels) = self._choose(random), zip(*self._ops())
        ops, layers, level = chosen["op"], len(chosen["op"]), np.array(levels, float)[chosen["op"]]
        applied = random.happens(np.array(chances)[ops], layers) & (ops >= 0)
        if self.magnitude_std == "uniform":
            level = random.uniform(0, level, layers)
        else:
            level = level + self.magnitude_std * random.normal(layers)
        share, sign = np.clip(level, 0, self.magnitude_max) / 10, 1 - 2 * random.below(2, layers)
        at, different = _Level(share, sign, random.uniform(rows=layers), self), list(dict.fromkeys(names))
        which = np.array([different.index(name) for name in names])[ops]
        where = {name: which == place for place, name in enumerate(different)}
        magnitude = np.select(list(where.values()), [_OPS[name][1](at) for name in where]).astype(float)
        amounts = np.select(
            [where.get(name, False) for name in ("TranslateXRel", "TranslateYRel", "Desaturate")],
            [magnitude * width, magnitude * height, 1 - magnitude],
            magnitude,
        )
        actions = np.where(applied, np.array([_OPS[name][0] for name in names])[ops], Edit.NONE)
        filters = random.below(len(self.filter), layers)
        warps = np.array([WARPS[filter] for filter in self.filter])[filters]
        drawn = {**chosen, "applied": applied, "magnitude": magnitude, "interpolation": filters}
        return {**drawn, **layer_columns(actions, amounts, warps, height, width)}

    def _steps(self, drawn: Drawn) -> Steps:
        actions = [_OPS[name][0] for name, *_ in self._ops()]
        return layer_steps(drawn, actions, self.filter, self.fill, self.truncates), drawn.draws

    def steps(self, key: int, height: int, width: int) -> Steps:
        return self._steps(draw(key, self._rule, height, width))


class TimmRandAugment(_Policy):
    """timm's RandAugment: a few random ops, of which each may be skipped.

    Draws, with a column for each layer: `op`, its place in `ops`; `applied`; `magnitude`, which timm's function for the
    op takes (for a blur, the radius); and `interpolation`, a place in `filter`.
    """

    op: Literal["timm_rand_augment"] = "timm_rand_augment"
    ops: _Ops = Field(description=_OPS_FIELD)
    num_layers: Layers = Field(2, description="How many ops are chosen for each item.")
    weights: Weights | None = Field(None, description="How likely each op is. With these, none is chosen twice.")

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        check_weights(self.weights, len(self.ops), self.num_layers if self.weights else 1)
        return self

    def _ops(self) -> Sequence[tuple[str, float, float]]:
        return self.ops

    def _choose(self, random: Generator) -> Columns:
        layers = self.num_layers
        return {"op": random.distinct(self.weights, layers) if self.weights else random.below(len(self.ops), layers)}


class TimmAutoAugment(_Policy):
    """timm's AutoAugment and 3-Augment: one of several lists of ops.

    Draws `sub_policy`, and the rest as `timm_rand_augment` does. `op` counts through all the lists, and is -1 past the
    end of a short one.
    """

    op: Literal["timm_auto_augment"] = "timm_auto_augment"
    policy: tuple[Annotated[_Ops, Field(max_length=16)], ...] = Field(
        min_length=1, max_length=MOST_OPTIONS, fail_fast=True, description=f"The lists. {_OPS_FIELD}"
    )

    def _ops(self) -> Sequence[tuple[str, float, float]]:
        return [op for ops in self.policy for op in ops]

    def _choose(self, random: Generator) -> Columns:
        lengths, chosen = np.array([len(ops) for ops in self.policy]), random.below(len(self.policy))
        layers, first = np.arange(lengths.max())[:, None], (np.cumsum(lengths) - lengths)[chosen]
        return {"sub_policy": chosen, "op": np.where(layers < lengths[chosen], first + layers, -1)}


def _cut_to_byte(level: Real) -> Real:
    return level.at_least(0).at_most(255).floor()


class TimmAugMix(_Policy):
    """timm's AugMix: a random mix of the picture and of several chains of random ops on it. It has no geometry.

    Draws `mixing_weights` and `m`, and the rest as `timm_rand_augment` does, one chain after another. `op` is -1 past
    the end of a short chain.
    """

    op: Literal["timm_aug_mix"] = "timm_aug_mix"
    ops: _Ops = Field(description=_OPS_FIELD)
    width: Annotated[int, Field(ge=1, le=7), Number] = Field(3, description="The number of chains.")
    depth: Layers | None = Field(None, description="The ops in each; by default 1, 2 or 3.")
    alpha: AboveZero = Field(1, description="The concentration of the weights.")

    def _ops(self) -> Sequence[tuple[str, float, float]]:
        return self.ops

    def _choose(self, random: Generator) -> Columns:
        longest = self.depth or 3
        depths = self.depth or 1 + random.below(longest, self.width).repeat(longest, axis=0)
        layers = np.tile(np.arange(longest), self.width)[:, None]
        ops = np.where(layers < depths, random.below(len(self.ops), len(layers)), -1)
        weights, m = random.dirichlet(self.alpha, self.width), random.dirichlet(self.alpha, 2)[0]
        return {"op": ops, "mixing_weights": weights, "m": m, "_factors": single_bits(np.vstack([weights, m]))}

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        x, longest = tensors[0], self.depth or 3
        drawn = draw(key, self._rule, *picture_size(x.type, "nearest"))
        steps = self._steps(drawn)[0]
        chains = [edited(x, steps[at : at + longest]) for at in range(0, len(steps), longest)]
        *weights, m = (Real(values.from_bits(bits, Type.F32)) for bits in drawn.numbers["_factors"])

        def value(index: Indices, *readers: Reader) -> Expr:
            own, *others = (Real(numbers.to_float(read(index), x.type.dtype)) for read in readers)
            mixed = Real(values.add(*((level * weight).expr for level, weight in zip(others, weights))))
            blend = own + m * (_cut_to_byte(mixed) - own)
            return numbers.encode(_cut_to_byte(blend if self.truncates else blend + 0.5).expr, x.type.dtype)

        origin = x.origin.unmapped("it mixes several warps of the picture")
        return Node(x.type.resized({}), (x, *chains), value, origin), drawn.draws
