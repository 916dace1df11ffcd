"""The rules that take a whole list's sizes at once, against plain arithmetic on each."""

import math
from fractions import Fraction

import numpy as np
import pytest

from clflow.stages import size_formulas

SIDES = np.vstack([np.random.default_rng(0).integers(1, top, (500, 2)) for top in (6, 2000, 65_537)])


def fitted(height, width, most_height, most_width):
    ratio = min(Fraction(most_height, height), Fraction(most_width, width))
    return tuple(max(math.floor(side * ratio), 1) for side in (height, width))


def as_torchvision(height, width, side, cap):
    short, long = side, int(side * max(height, width) / min(height, width))
    if cap and long > cap:
        short, long = max(int(cap * short / long), 1), cap
    return (long, short) if width < height else (short, long)


@pytest.mark.parametrize(
    ("rule", "fields", "reference"),
    [
        (size_formulas.fitted, (224, 224), fitted),
        (size_formulas.fitted, (49, 1333), fitted),
        (size_formulas.by_shorter_side, (256, None), as_torchvision),
        (size_formulas.by_shorter_side, (800, 1333), as_torchvision),
    ],
)
def test_columns_and_plain_numbers_give_the_exact_size(rule, fields, reference):
    expected = [reference(height, width, *fields) for height, width in SIDES.tolist()]
    assert [rule(height, width, *fields) for height, width in SIDES.tolist()] == expected
    assert list(zip(*rule.__wrapped__(*SIDES.T, *fields))) == expected
