"""One general plan serves every size, gives a specialised plan's bytes, and gives way to one if a shape repeats."""

import gc
import itertools
import time

import numpy as np
import pytest

import clflow
from clflow.engine import executors_of
from clflow.runtime.execution import compiling
from tests.support import exactness, pictures, reference
from tests.support.common import assert_same, engine_with, noise, pipeline, to_device
from tests.support.engines import TRANSPOSE, assert_balanced, numbered
from tests.support.generate import random_graph
from tests.support.reference import Tensor

# Whole ratios, sides of 1, and both orders of Pillow's passes.
SIZES = [(33, 47), (36, 60), (12, 20), (24, 40), (1, 1), (1, 37), (45, 1), (5, 3), (300, 21), (13, 500), (6, 10)]
DETR = {
    "image_processor_type": "DetrImageProcessor",
    "size": {"shortest_edge": 80, "longest_edge": 133},
}


@pytest.fixture(scope="module")
def general():
    """For a GPU, for a CPU, and with the host's tables in place of the device's."""
    never = {"specialise_after": 1 << 60}
    with (
        engine_with({**never, "kind": "gpu", "memory": "device"}) as gpu,
        engine_with({**never, "kind": "cpu"}) as cpu,
        engine_with({**never, "doubles": False}) as plain,
    ):
        yield gpu, cpu, plain


def awkward(shape, dtype):
    x = noise(shape, dtype)
    if x.dtype.kind == "f":
        x.flat[::7], x.flat[3::31] = -0.0, np.inf
    return x


@pytest.mark.parametrize("convention", pictures.RESIZE)
@pytest.mark.parametrize("filter", pictures.FILTERS)
@pytest.mark.parametrize("dtype", [pytest.param("uint8", marks=pytest.mark.pocl), "float32"])
def test_resizes_give_the_same_bytes_in_every_plan(specialised, general, convention, filter, dtype):
    resizing = pictures.resizing(12, 20, filter, convention)
    items = [awkward((*size, 3), dtype) for size in SIZES]
    expected = np.stack([specialised.run_sync(resizing, x)["output"] for x in items])
    for engine in general:
        actual = engine.run_sync(resizing, items)["output"]
        # No standard fixes the sign of the NaN that two infinities make.
        assert_same(np.nan_to_num(actual, posinf=np.inf), np.nan_to_num(expected, posinf=np.inf))


def test_the_devices_taps_are_the_hosts_for_long_axes(general):
    rng, (_, cpu, plain) = np.random.default_rng(0), general
    for convention, filter, dtype in itertools.product(pictures.RESIZE, pictures.FILTERS, ("uint8", "uint16")):
        stage = {"op": "resize", "shorter_side": 3, "filter": filter, "convention": convention}
        resizing = pipeline([stage], x={"layout": "HW"})
        items = [noise((int(rng.integers(2, 9)), int(rng.integers(9, 9000))), dtype) for _ in range(8)]
        for actual, expected in zip(*(each.run_sync(resizing, items, join=False)["output"] for each in (cpu, plain))):
            assert_same(actual, expected, stage)


def _at_other_sizes(described, inputs, rng):
    """New inputs with other long sides, and numpy's results; None if the pipeline does not take them."""
    grown = {letter: int(rng.choice([0, 12, 24, 1])) for letter in "NHW"} | {"C": 0}
    tensors = {}
    for name, x in inputs.items():
        layout = described["inputs"][name]["layout"]
        tensors[name] = Tensor(
            noise([n + grown[a] % (3 if a == "N" else 99) for a, n in zip(layout, x.shape)], x.dtype), layout
        )
    others = {name: x.array for name, x in tensors.items()}
    try:
        clflow.Pipeline.load(described).infer(others)
    except clflow.InputError:
        return None
    with np.errstate(all="ignore"):
        for stage in described["stages"]:
            tensors[stage["name"]] = reference.apply(stage, None, tensors)
    return others, {name: tensors[name].stored() for name in described["outputs"]}


@pytest.mark.parametrize("seed", range(100, 116))
def test_a_random_pipeline_at_other_sizes(general, seed):
    rng = np.random.default_rng(seed)
    described, inputs, expected = random_graph(rng, int(rng.integers(1, 6)), 0.35 * (seed % 2))
    cases = [(inputs, expected), *filter(None, (_at_other_sizes(described, inputs, rng) for _ in range(5)))]
    lists = {name: [given[name] for given, _ in cases] for name in inputs}
    result = general[seed // 2 % 2].run_sync(described, lists, join=False)
    for item, (_, expected) in enumerate(cases):
        for name, array in expected.items():
            assert_same(result[name][item], array, (item, name, described))


def _example(name, rng):
    height, width = (2 * int(side) for side in rng.integers(10, 200, 2))
    if name in ("camera_nv12", "detector_crops"):
        frame = np.zeros((height * 3 // 2, width), np.uint8)
        return frame if name == "camera_nv12" else {"frame": frame, "boxes": np.zeros((rng.integers(1, 4), 4))}
    return np.zeros((height, width, 3), np.uint8)


@pytest.mark.parametrize("name", ["imagenet", "letterbox", "camera_nv12", "detector_crops", "detr"])
def test_new_sizes_add_no_plan_and_no_build(name):
    rng, described = np.random.default_rng(0), clflow.Pipeline.from_huggingface(DETR) if name == "detr" else name
    with clflow.Engine() as engine:
        engine.run_sync(described, _example(name, rng))
        first = engine.stats()
        for _ in range(60):
            given = _example(name, rng)
            result = engine.run_sync(described, given)
            if name in exactness.RECIPES:
                pictures.assert_close(result["tensor"], exactness.RECIPES[name](given), 1e-6)
        assert (engine.stats().plans, engine.stats().builds) == (1, first.builds)
        assert first.builds <= 4 and len(executors_of(engine)[0].plans) == 1


def test_views_frames_device_arrays_and_targets_of_new_sizes_add_no_plan(engine):
    flip, convert = pipeline([{"op": "flip", "axes": ["W"]}], x={"format": "rgb"}), pictures.converting("nv12")
    plans = []
    for height, width in [(20, 31), (9, 70), (64, 17), (33, 33)]:
        x = noise((height + 5, width + 9, 3), "uint8")
        for view in (x[2:-3, 4:-5], x[::-1, :, ::-1], x.transpose(1, 0, 2)):
            assert_same(engine.run_sync(flip, view)["output"], view[:, ::-1])
        samples = pictures.samples("nv12", height, width)
        actual = engine.run_sync(convert, pictures.padded_frame("nv12", *samples))["output"]
        pictures.assert_close(actual, pictures.opencv_rgb("nv12", *samples), pictures.OPENCV_SLACK)
        target = to_device(engine, np.zeros_like(x))
        engine.run_sync(flip, to_device(engine, x), out={"output": target})
        assert_same(target.get(), x[:, ::-1])
        plans.append(engine.stats().plans)
    assert len(set(plans)) == 1


def _settle(engine):
    deadline = time.monotonic() + 60
    while executors_of(engine)[0].plans.specialising and time.monotonic() < deadline:
        time.sleep(0.005)


def test_a_shape_that_repeats_is_specialised_aside_and_sizes_that_cycle_are_not():
    resizing, x = pictures.resizing(9, 20), noise((31, 45, 3), "uint8")
    with clflow.Engine() as engine:
        for side in itertools.islice(itertools.cycle(range(10, 40)), 600):
            engine.run_sync(resizing, np.zeros((side, 20, 3), np.uint8))
        assert engine.stats().plans == 1
        expected = engine.run_sync(resizing, x)["output"]
        for _ in range(20):
            assert_same(engine.run_sync(resizing, x)["output"], expected)
        _settle(engine)
        before = engine.stats()
        assert_same(engine.run_sync(resizing, x)["output"], expected)
        assert (before.plans, engine.stats().kernel_launches - before.kernel_launches) == (2, 1)


def test_the_first_two_large_shapes_get_plans_of_their_own_at_once():
    with clflow.Engine() as engine:
        counts = []
        for side in range(1100, 1105):
            assert_same(engine.run_sync(TRANSPOSE, x := noise((side, 1000), "int32"))["output"], x.T)
            counts.append(engine.stats().plans)
        assert counts == [1, 2, 3, 3, 3]


def test_a_shape_that_cannot_be_specialised_stays_on_its_general_plan(monkeypatch):
    tries = []

    def fail(*_):
        tries.append(None)
        raise clflow.DeviceError("no")

    monkeypatch.setattr(compiling.Compiler, "specialised", fail)
    with clflow.Engine() as engine:
        for number in range(60):
            assert_same(engine.run_sync(TRANSPOSE, numbered(number))["output"], numbered(number).T)
            _settle(engine)
    assert len(tries) == 1


def test_prepare_makes_a_resize_ready_for_other_sizes_too():
    with clflow.Engine() as engine:
        engine.prepare_sync("letterbox", (48, 64, 3))
        before = engine.stats()
        for size in [(48, 64), (100, 31)]:
            engine.run_sync("letterbox", np.zeros((*size, 3), np.uint8))
        assert (engine.stats().plans, engine.stats().builds) == (before.plans, before.builds)


def test_a_bad_size_gets_the_error_of_a_first_run(engine):
    folding = pipeline([{"op": "space_to_depth", "block": 2}], x={"layout": "HWC"})
    engine.run_sync(folding, noise((8, 12, 3)))
    with pytest.raises(clflow.InputError, match=r"stage 0 \(space_to_depth\): 9x12 does not divide"):
        engine.run_sync(folding, noise((9, 12, 3)))


def test_results_of_new_sizes_on_the_device_come_from_the_pool(discrete):
    def run(count):
        boxes = np.tile([0, 0, 9, 9], (count, 1))
        result = discrete.run_sync(
            pictures.cropping(8, 8), {"x": noise((9, 9, 3), "u1"), "boxes": boxes}, on_device=True
        )
        assert result["output"].get().shape == (count, 8, 8, 3)
        del result
        discrete.queue.finish()

    for count in range(100, 128, 2):
        run(count)
    before = discrete.stats().allocations
    for count in range(101, 127, 2):
        run(count)
    gc.collect()
    assert discrete.stats().allocations == before
    assert_balanced(discrete)
