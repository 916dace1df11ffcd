"""What the random stages share."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from clflow.fields import Real, listed
from clflow.stages.base import Stage

T = TypeVar("T")
MOST_OPTIONS = 256


class RandomStage(Stage):
    def is_random(self) -> bool:
        return True


def _both_ends(value: Any) -> Any:
    value = listed(value)
    return tuple(value) * 2 if isinstance(value, tuple | list) and len(value) == 1 else value


def _ascending(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError("a range is [low, high], with the smaller number first")
    return ends


def _some_weight(weights: tuple[float, ...]) -> tuple[float, ...]:
    if not any(weights):
        raise ValueError("the weights cannot all be 0")
    return weights


def check_weights(weights: tuple[float, ...] | None, options: int, taken: int = 1) -> None:
    """For a model's validator, where `taken` different options are to be drawn."""
    if weights is not None and len(weights) != options:
        raise ValueError(f"there are {len(weights)} weights for {options} options")
    if taken > (possible := options if weights is None else sum(weight > 0 for weight in weights)):
        raise ValueError(f"cannot take {taken} different options of {possible}")


NotNegative = Annotated[Real, Field(ge=0)]
AboveZero = Annotated[Real, Field(gt=0)]
# What a number is drawn from. A lone number stands for both ends.
Range = Annotated[
    tuple[T, T],
    AfterValidator(_ascending),
    BeforeValidator(_both_ends, json_schema_input_type=float | tuple[float, float]),
]
Weights = Annotated[
    tuple[NotNegative, ...], Field(min_length=1, max_length=MOST_OPTIONS, fail_fast=True), AfterValidator(_some_weight)
]
