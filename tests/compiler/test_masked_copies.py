"""Blits, padding and `space_to_batch` at odd sizes and offsets, in the skeletons that a GPU has for them."""

import numpy as np
import pytest

from tests.support import masked_copies, skeleton_cases
from tests.support.oclgrind import run_under_oclgrind


@pytest.fixture(scope="module")
def gpu():
    with skeleton_cases.forced("gpu") as engine:
        yield engine


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "int64"])
@pytest.mark.parametrize(("make", "skeleton"), masked_copies.KINDS, ids=lambda each: getattr(each, "__name__", each))
def test_they_equal_numpy(gpu, make, skeleton, dtype):
    rng = np.random.default_rng(np.dtype(dtype).itemsize)
    taken = [masked_copies.check(gpu, *make(rng, dtype)) for _ in range(10)]
    assert {skeleton} in taken


@pytest.mark.parametrize(("dtype", "long"), [("uint8", 65), ("int16", 33), ("float32", 9), ("int64", 5)])
@pytest.mark.parametrize("skeleton", ["patch", "tile"])
def test_a_blit_in_place_leaves_one_channel_between_its_rows_alone(gpu, dtype, long, skeleton):
    count = long if skeleton == "patch" else 4
    assert masked_copies.check(gpu, *masked_copies.all_channels_but_one(dtype, count)) == {skeleton}


@pytest.mark.heavy
def test_they_are_clean_under_oclgrind():
    run_under_oclgrind("tests.support.masked_copies")
