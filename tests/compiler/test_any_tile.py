"""A GPU's permutations at sizes that are data."""

import pytest

from clflow.compiler import lower
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.oclgrind import run_under_oclgrind


@pytest.fixture(scope="module")
def general():
    with engine_with({"kind": "gpu", "specialise_after": 1 << 30, "local_bytes": 48 << 10}) as engine:
        yield engine


@pytest.fixture
def tiled(monkeypatch):
    """Whether the skeleton took each permutation that it was offered."""
    real, taken = lower.any_tile, []
    monkeypatch.setattr(lower, "any_tile", lambda *given: taken.append(real(*given)) or taken[-1])
    return taken


@pytest.mark.parametrize(
    ("dtype", "axes", "shapes"),
    [
        ("uint8", (1, 0), [(5, 5), (64, 64), (65, 129), (7, 700), (700, 9), (31, 300), (300, 33)]),
        ("uint64", (2, 0, 3, 1), [(5, 6, 7, 9), (70, 5, 6, 66), (6, 90, 8, 5)]),
        ("uint16", (1, 0, 2), [(5, 6, 7), (40, 9, 300), (300, 20, 5)]),
        ("float32", (4, 2, 0, 3, 1), [(5, 6, 7, 8, 9), (9, 5, 11, 6, 7)]),
    ],
)
def test_a_list_of_any_sizes(general, tiled, dtype, axes, shapes):
    items = [noise(shape, dtype) for shape in shapes]
    results = general.run_sync(pipeline([{"op": "permute", "axes": axes}]), items, join=False)["output"]
    assert [kernel.function for kernel in tiled] == ["any_tile"]
    for x, got in zip(items, results, strict=True):
        assert_same(got, x.transpose(axes), x.shape)


def test_a_reversed_part_that_changes_type(general, tiled):
    stages = [{"op": "slice", "axes": {0: [None, 1, -1], 1: [3, None]}}, {"op": "transpose"}]
    x = noise((90, 70), "uint8")
    got = general.run_sync(pipeline([*stages, {"op": "cast", "dtype": "float32"}]), [x, x])["output"]
    assert all(tiled) and tiled
    assert_same(got[1], x[:1:-1, 3:].T.astype("float32"))


@pytest.mark.heavy
def test_lists_are_clean_under_oclgrind():
    run_under_oclgrind("tests.support.oclgrind_lists")
