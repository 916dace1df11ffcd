"""`reduce` against numpy."""

import numpy as np
import pytest

import clflow
from clflow.compiler.gpu import direct
from tests.support import reference
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.skeleton_cases import forced

KINDS = ["sum", "mean", "min", "max", "argmin", "argmax"]
SLOW = [pytest.mark.heavy, pytest.mark.exhaustive]


def each_kind(axes, kinds=KINDS):
    return pipeline([{"op": "reduce", "input": "x", "kind": kind, "axes": axes, "name": kind} for kind in kinds], kinds)


def check(result, x, axes):
    for kind, found in result.items():
        expected = reference.reduced(x, kind, axes)
        if kind in ("sum", "mean") and expected.dtype.kind == "f":
            # In float64, numpy's own sum of thousands of terms strays farther than clflow's may.
            exact = reference.reduced(x.astype(np.longdouble), kind, axes)
            room = 8 * np.finfo(expected.dtype).eps * reference.reduced(np.abs(x.astype(float)), kind, axes)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert (np.abs(found - exact) <= room).all(), kind
        else:
            assert_same(found, expected, kind)


@pytest.fixture(scope="module")
def engines(engine):
    with forced("gpu") as gpu, forced("cpu") as cpu:
        yield [engine, gpu, cpu]


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((21, 9, 35), [0], "float32"),
        pytest.param((5, 333), [1], "uint8", marks=pytest.mark.heavy),
        *(
            pytest.param(shape, axes, dtype, marks=SLOW)
            for shape, axes in [
                ((70, 80, 3), [0, 1]),
                ((7, 5, 20), [0, 2]),
                ((6, 2048), [1]),
                ((20, 3), [1]),
                ((), None),
            ]
            for dtype in ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]
        ),
    ],
)
def test_every_kind_in_every_plan_has_the_same_bits(engines, shape, axes, dtype):
    x = np.asarray(noise(shape, dtype))
    x = np.asarray(x / 64) if dtype == "float16" else x
    first, *others = (engine.run_sync(each_kind(axes), x) for engine in engines)
    check(first, x, axes)
    for result in others:
        for kind in KINDS:
            assert_same(result[kind], first[kind], kind)


@pytest.mark.parametrize(("shape", "axis"), [((40, 49), 1), ((70, 64), 0), ((9, 202), 1), ((9, 201), 1)])
def test_a_gpus_items_may_make_several_results_each(monkeypatch, shape, axis):
    monkeypatch.setattr(direct, "_MANY_FOLDS", 0)
    with forced("gpu") as gpu:
        check(gpu.run_sync(each_kind([axis], ["sum", "argmax"]), x := noise(shape)), x, [axis])


@pytest.mark.parametrize(
    ("dtype", "length"), [("float32", 20), ("float32", 700), pytest.param("float64", 700, marks=pytest.mark.heavy)]
)
def test_the_first_of_equal_values_wins_and_nan_beats_all(specialised, dtype, length):
    rng = np.random.default_rng(0)
    x = rng.choice([-np.inf, -1, -0.0, 0.0, 1, np.inf], (60, length)).astype(dtype)
    x[:10], x[10:20], x[20], x[21] = np.minimum(x[:10], -0.0), np.where(x[10:20] < 0, 0, x[10:20]), -np.inf, np.inf
    x[40:][rng.random((20, length)) < 3 / length] = np.nan
    for kind, found in specialised.run_sync(each_kind([1], KINDS[2:]), x).items():
        np.testing.assert_array_equal(found, getattr(np, kind)(x, 1), kind)


def test_new_sizes_and_lists_share_a_plan():
    stages = [{"op": "reduce", "kind": "max", "axes": ["H", "W"], "keep": True, "name": "top"}]
    described = pipeline([*stages, {"op": "map", "expression": "x - image"}], image={"format": "rgb"})
    pictures = [noise((*sides, 3), "uint8") // at for at, sides in enumerate([(70, 91), (101, 83), (64, 128)], 1)]
    with clflow.Engine() as engine:
        together = engine.run_sync(described, pictures, join=False)["output"]
        for picture, found in zip(pictures, together):
            assert_same(found, picture.max((0, 1)) - picture)
            assert_same(engine.run_sync(described, picture)["output"], found)
        assert engine.stats().plans <= 2


def test_a_short_sum_is_numpys_to_the_bit(engine):
    x = noise((21, 9, 35))
    result = engine.run_sync(each_kind([0]), x)
    assert_same(result["sum"], x.sum(0))
    assert_same(result["mean"], x.mean(0))


def test_it_fuses_with_the_stages_on_both_sides_and_keeps_geometry():
    stages = [{"op": "slice", "axes": {"W": [2, None]}}, {"op": "reduce", "kind": "argmax", "axes": "C"}]
    described, x = pipeline([*stages, {"op": "cast", "dtype": "uint8"}], x={"layout": "CHW"}), noise((5, 6, 7))
    with engine_with({"specialise_after": 0}) as engine:
        result = engine.run_sync(described, x)
        assert_same(result["output"], x[:, :, 2:].argmax(0).astype("uint8"))
        assert engine.stats().kernel_launches == 1
    assert result.geometry["output"].to_source([1, 1, 2, 2]).tolist() == [3, 1, 4, 2]


def test_no_elements_have_a_sum_but_no_extreme(specialised):
    assert specialised.run_sync(each_kind([0], ["sum"]), noise((0, 2)))["sum"].tolist() == [0, 0]
    with pytest.raises(clflow.InputError, match=r"stage 0 \(reduce 'max'\): float32\[0, 2\] has no elements"):
        specialised.run_sync(each_kind([0], ["max"]), noise((0, 2)))
