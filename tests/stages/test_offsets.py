"""Offsets of `slice` and `blit` that are data."""

import numpy as np
import pytest

import clflow
from benchmarks.peers import layouts
from tests.support import reference
from tests.support.common import assert_same, engine_with, noise, pipeline, to_device
from tests.support.generate import random_graph

SWEEP = pytest.mark.heavy, pytest.mark.exhaustive
APPEND = {"op": "blit", "input": "new", "into": "cache", "target_offset": [0, "at", 0]}


def test_slices_move_and_stay_inside_with_one_plan_and_one_launch():
    stage = {"op": "slice", "input": "x", "axes": {"H": [2, 7], "W": [8, 1, -3]}, "offset": "by"}
    moving, rng = pipeline([stage], x={"layout": "HWC"}, by={}), np.random.default_rng(0)
    pictures = [noise((*rng.integers(9, 40, 2), 3), "uint8", seed) for seed in range(60)]
    offsets = [*rng.integers(-9, 40, (58, 2)), np.array([-(1 << 62), 1 << 40]), np.array([1 << 31, -(1 << 31)])]
    with clflow.Engine() as engine:
        found = engine.run_sync(moving, {"x": pictures, "by": offsets})["output"]
        assert (engine.stats().plans, engine.stats().kernel_launches) == (1, 1)
    for picture, (down, across), actual in zip(pictures, offsets, found, strict=True):
        top, left = np.clip(2 + down, 0, len(picture) - 5), np.clip(2 + across, 0, picture.shape[1] - 7)
        assert_same(actual, picture[top : top + 5, left : left + 7][:, ::-3])


def test_a_number_moves_a_slice_too_and_an_empty_one_stays_empty(engine):
    x = noise((6, 9), "int16")
    stage = {"op": "slice", "input": "x", "axes": {0: [0, 2], 1: [7, None]}, "offset": [99, "by"]}
    moving = pipeline([stage], x={}, by={})
    assert_same(engine.run_sync(moving, {"x": x, "by": -4})["output"], x[4:, 3:5])
    assert engine.run_sync(moving, {"x": x[:, :7], "by": -4})["output"].shape == (2, 0)


def test_blits_between_layouts_with_steps(engine):
    fields = {"size": [3, 4, 2], "source_step": [2, 1, 1], "target_step": [1, 1, 3]}
    stage = {"op": "blit", "input": "x", "into": "canvas", "source_offset": "a", "target_offset": [1, "b", "c"]}
    blitting = pipeline([stage | fields], x={"layout": "HWC"}, canvas={"layout": "CHW"}, a={}, b={}, c={})
    rng = np.random.default_rng(1)
    for seed in range(40):
        x, canvas = noise((*rng.integers(5, 30, 2), 3), "f4", seed), noise((3, *rng.integers(10, 30, 2)), "f4", 99)
        a, (b, c) = rng.integers(-5, 35, 3), rng.integers(-5, 35, 2).tolist()
        inside = {
            "source_offset": np.clip(a, 0, np.subtract(x.shape, [5, 4, 2])),
            "target_offset": np.clip([1, b, c], 0, np.subtract(canvas.shape, [2, 3, 10])),
        }
        tensors = {"x": reference.Tensor(x, "HWC"), "canvas": reference.Tensor(canvas, "CHW")}
        expected = reference.apply(stage | fields | inside, None, tensors).array
        assert_same(engine.run_sync(blitting, {"x": x, "canvas": canvas, "a": a, "b": b, "c": c})["output"], expected)


@pytest.mark.parametrize(
    "facts",
    [
        {"specialise_after": 1 << 30},
        {"specialise_after": 0, "specialise_from": 0},
        {"specialise_after": 0, "specialise_from": 0, "kind": "gpu", "memory": "device"},
    ],
    ids=["general", "specialised", "gpu"],
)
@pytest.mark.parametrize(("dtype", "width"), [("float16", 64), ("uint8", 37)])
def test_appends_in_place_take_one_plan_and_write_only_their_rows(facts, dtype, width):
    appending, expected = pipeline([APPEND], new={}, cache={}, at={}), noise((8, 40, width), dtype)
    with engine_with(facts) as engine:
        cache = to_device(engine, expected)
        for step in range(15):
            new, at = noise((8, 3, width), dtype, step), 3 * step - 2
            engine.run_sync(appending, {"new": new, "cache": cache, "at": at}, out={"output": cache})
            start = min(max(at, 0), 37)
            expected[:, start : start + 3] = new
            assert_same(cache.get(), expected)
        assert (engine.stats().plans, engine.stats().kernel_launches) == (1, 15)


def test_in_place_where_the_target_is_also_read_or_is_in_blocks(engine):
    x = noise((1, 6, 9, 5))
    rolled = {"op": "blit", "input": "x", "into": "x", "size": [1, 6, 4, 5], "target_offset": [0, 0, "at", 0]}
    expected = x.copy()
    expected[:, :, 2:6] = x[:, :, :4]
    cache = to_device(engine, x)
    engine.run_sync(pipeline([rolled], x={}, at={}), {"x": cache, "at": 2}, out={"output": cache})
    assert_same(cache.get(), expected)

    cache, stage = to_device(engine, layouts.blocked(x, 4)), APPEND | {"target_offset": [0, "at", 0, 0]}
    blocked = pipeline([stage], new={"layout": "NCHW"}, cache={"layout": "NC4HW4", "channels": 6}, at={})
    engine.run_sync(blocked, {"new": expected[:, :2], "cache": cache, "at": 3}, out={"output": cache})
    x[:, 3:5] = expected[:, :2]
    assert_same(cache.get(), layouts.blocked(x, 4))


def with_offsets_as_data(seed):
    """A random pipeline that has a slice or a blit, with an input for each of their offsets."""
    rng = np.random.default_rng(seed)
    while True:
        described, inputs, expected = random_graph(rng, 5, 0.6)
        count = len(inputs)
        for stage in described["stages"]:
            own = {"offset": [0] * len(stage["axes"])} if stage["op"] == "slice" else {}
            for field in ("source_offset", "target_offset") if stage["op"] == "blit" else own:
                name = f"{stage['name']}_{field}"
                inputs[name], described["inputs"][name], stage[field] = np.int32((stage | own)[field]), {}, name
        if len(inputs) > count:
            return described, inputs, expected


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=SWEEP if seed else ()) for seed in range(40)])
def test_random_pipelines(engine, seed):
    described, inputs, expected = with_offsets_as_data(seed)
    with engine_with({"kind": ("gpu", "cpu")[seed % 2], "specialise_after": 0, "specialise_from": 0}) as specialised:
        for result in (engine.run_sync(described, inputs), specialised.run_sync(described, inputs)):
            for name, array in expected.items():
                assert_same(result[name], array, (name, described))


@pytest.mark.parametrize(
    ("fields", "at", "cause"),
    [
        ({}, 1.5, "target_offset: 'at' must hold whole numbers"),
        ({}, np.array([1, 2]), r"'at' must hold 1 number, but is int64\[2\]"),
        ({"target_offset": "at"}, 1, "'at' must hold 3 numbers"),
        ({"target_offset": [0, "at"]}, 1, "target_offset has 2 entries, but there are 3 axes"),
        ({"target_step": [1, 9, 1]}, 1, "the region reaches index 18"),
        ({"source_offset": "at"}, 1, "needs size"),
    ],
)
def test_refusals(engine, fields, at, cause):
    with pytest.raises((clflow.InputError, clflow.PipelineError), match=rf"(?s)blit.*{cause}"):
        appending = pipeline([APPEND | fields], new={}, cache={}, at={})
        engine.run_sync(appending, {"new": noise((2, 3, 4)), "cache": noise((2, 9, 4)), "at": at})
