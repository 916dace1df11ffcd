"""Stages that choose, for each item, among other stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from clflow.fields import Names, Positive
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.origin import Following, Move, Origin
from clflow.ir.sizes import either, most
from clflow.ir.tensor import DTYPE, Misfit
from clflow.stages.base import Draw, guarded, retyped
from clflow.stages.chance import affine, colors
from clflow.stages.chance.base import MOST_OPTIONS, RandomStage, Weights, check_weights
from clflow.stages.chance.edits import EditStage, Step, Steps, edited, history
from clflow.stages.draws import Columns, Generator, draw
from clflow.stages.follow import replayed
from clflow.stages.layout import to_layout

_WEIGHTS = "How likely each is; by default, equally."


def _either_origin(flag: int, yes: Origin, no: Origin) -> Origin:
    if yes is no:
        return yes
    ancestors = [[origin, *(link.parent for link in origin.links())] for origin in (yes, no)]
    if (fork := next((origin for origin in ancestors[0] if origin in ancestors[1]), None)) is None:
        return yes.unmapped("it is one of two different pictures")

    def replay(mask: Node, how: Following) -> Node:
        return _one_of_two(flag, replayed(mask, yes, how, fork), replayed(mask, no, how, fork))

    first = (yes.links(fork) or no.links(fork))[-1].move
    return replace(fork.either(flag, yes, no), move=first and Move(first.size, replay))


def _one_of_two(flag: int, yes: Node, no: Node) -> Node:
    if yes.type.layout and yes.type.layout != no.type.layout and set(yes.type.layout) == set(no.type.layout or ""):
        no = to_layout(no, yes.type.layout)
    kinds = [(x.type.dtype, x.type.layout, x.type.rank) for x in (yes, no)]
    if kinds[0] != kinds[1]:
        raise Misfit(f"{yes.type.describe()} and {no.type.describe()} differ in dtype or in their axes", DTYPE)
    if (channels := yes.type.find("C")) is not None and yes.type.shape[channels] != no.type.shape[channels]:
        raise Misfit(f"{yes.type} and {no.type} differ in their channels", "C")
    shape, rows = tuple(either(flag, *sizes) for sizes in zip(yes.type.shape, no.type.shape)), yes.type.find("H")

    def place(x: Node, taken: int, index: Indices) -> Indices:
        # One row is all that the other side seems to need, so the kernels that make it have next to nothing to do.
        own = {} if rows is None else {rows: ix.clamp(index[rows], most(either(taken, x.type.shape[rows], 1), 1))}
        return guarded(x, ix.replaced(index, own))

    def value(index: Indices, read_yes: Reader, read_no: Reader) -> Expr:
        sides = read_yes(place(yes, flag, index)), read_no(place(no, 1 - flag, index))
        return values.select(values.within(ix.fixed(flag - 1), 1), *sides)

    color = yes.type.color if yes.type.color == no.type.color else None
    type = replace(yes.type, shape=shape, packing=None, color=color)
    return Node(type, (yes, no), value, _either_origin(flag, yes.origin, no.origin))


def one_of(flags: Sequence[int], options: Sequence[Node]) -> Node:
    """The option whose flag is 1, where all the others are 0. Options may differ in size."""
    result = retyped(options[-1], options[-1].type.resized({}))
    for flag, option in zip(flags[:-1], options):
        result = _one_of_two(flag, option, result)
    return result


def draw_one(key: int, name: str, weights: Sequence[float]) -> tuple[tuple[int, ...], tuple[Draw, ...]]:
    """A flag for each option. The place of the one that is 1 is drawn as `name`."""

    def rule(random: Generator) -> Columns:
        place = random.choice(weights)
        return {name: place, "_flags": place == np.arange(len(weights))[:, None]}

    numbers, draws = draw(key, rule, bounds=(0, MOST_OPTIONS))
    return tuple(either(flag, 1, 0) for flag in numbers["_flags"]), draws


class RandomChoice(RandomStage):
    """For each item, take one of several earlier tensors. They may differ in height and width. Draws `index`.

    To apply some stages only now and then, choose between the tensors before and after them. Little or no work is done
    for those that are not taken.
    """

    op: Literal["random_choice"] = "random_choice"
    inputs: Names = Field(description=f"The inputs or stages to choose from; at most {MOST_OPTIONS}.")
    weights: Weights | None = Field(None, description=_WEIGHTS)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.input is not None:
            raise ValueError("random_choice takes `inputs`, not `input`")
        if len(self.inputs) > MOST_OPTIONS:
            raise ValueError(f"it chooses from at most {MOST_OPTIONS} inputs")
        check_weights(self.weights, len(self.inputs))
        return self

    def operands(self) -> tuple[str | None, ...]:
        return self.inputs

    def build_random(self, key: int, *tensors: Node) -> tuple[Node, tuple[Draw, ...]]:
        flags, draws = draw_one(key, "index", self.weights or [1] * len(tensors))
        pictures, branches = zip(*map(history, tensors))
        if len(set(pictures)) > 1 or not any(branches):
            return one_of(flags, tensors), draws
        # All are edits of one picture, so they are one launch, which skips the steps of the others.
        shared = [step for step in branches[0] if all(step in branch for branch in branches)]
        own = [step.only_where(flag) for flag, branch in zip(flags, branches) for step in branch[len(shared) :]]
        return edited(pictures[0], shared + own), draws


_Edit = (
    colors.ColorJitter
    | colors.RandomGrayscale
    | colors.RandomInvert
    | colors.RandomSolarize
    | colors.RandomPosterize
    | colors.RandomAutocontrast
    | colors.RandomEqualize
    | colors.RandomAdjustSharpness
    | colors.GaussianBlur
    | affine.RandomAffine
)


class RandomSubset(EditStage):
    """Apply a few of some stages, in the order in which they are listed, as LeRobot does.

    Draws `applied`, with a column for each stage, and what they draw, as `0.brightness_factor` and so on.
    """

    op: Literal["random_subset"] = "random_subset"
    stages: tuple[Annotated[_Edit, Field(discriminator="op")], ...] = Field(
        min_length=1,
        max_length=16,
        fail_fast=True,
        description="Random changes of colour or sharpness, `gaussian_blur` or `random_affine`.",
    )
    count: Positive = Field(description="How many each item gets.")
    weights: Weights | None = Field(None, description=_WEIGHTS)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if any(stage.name or stage.input or stage.materialize for stage in self.stages):
            raise ValueError("the stages of a subset have no `name`, `input` or `materialize`")
        check_weights(self.weights, len(self.stages), self.count)
        return self

    def _rule(self, random: Generator) -> Columns:
        places = np.arange(len(self.stages))[:, None, None]
        taken = random.distinct(self.weights or [1] * len(places), self.count)
        return {"applied": (taken == places).any(axis=1), "_keys": random.bits(len(places))}

    def steps(self, key: int, height: int, width: int) -> Steps:
        (numbers, draws), steps = draw(key, self._rule), list[Step]()
        for at, stage in enumerate(self.stages):
            own, drawn = stage.steps(numbers["_keys"][at], height, width)
            steps += [step.only_where(numbers["applied"][at]) for step in own]
            draws += tuple(each._replace(name=f"{at}.{each.name}") for each in drawn)
        return steps, draws
