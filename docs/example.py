"""What a stage's example in stages.md is made of."""

from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    # By name: the input's fields, and its data.
    inputs: dict
    stage: dict
    result: np.ndarray
    # For a stage that draws.
    seed: int | None = None
    # Stages that it refers to.
    before: tuple = ()


def u8(values):
    return np.array(values, np.uint8)


def one(layout, values, op, fields, result, seed=None):
    """A stage with one input, whose layout or fields are given. Lists are taken as uint8."""
    spec = layout if isinstance(layout, dict) else {"layout": layout} if layout else {}
    data, result = (each if isinstance(each, np.ndarray) else u8(each) for each in (values, result))
    return Example({"x": (spec, data)}, {"op": op, **fields}, result, seed)
