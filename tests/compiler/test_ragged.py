"""Tensors that take many boxes or blocks, with rows that start anywhere in a memory sector or a cache line."""

import math

import numpy as np
import pytest

from clflow.compiler.gpu import sector_nest
from tests.support import reference
from tests.support.common import assert_same, engine_with, noise, pipeline, to_device, to_host
from tests.support.generate import pick
from tests.support.reference import Tensor
from tests.support.skeleton_cases import forced, forced_facts

FORMS = ["NCHW", "NHWC", "NC4HW4", "activation"]


@pytest.fixture(scope="module", params=["gpu", "cpu"])
def skeletons(request):
    with forced(request.param) as engine:
        yield engine


def check_permute(engine, seed):
    """A permutation of a region, perhaps mirrored or cast."""
    rng = np.random.default_rng(seed)
    rank, dtype = int(rng.integers(2, 6)), ["uint8", "int16", "float32", "int64"][seed % 4]
    shape = [math.ceil(60_000**share) + int(rng.integers(2)) for share in rng.dirichlet([2] * rank)]
    if rng.random() < 0.3:
        shape = [side + -side % 16 if at == np.argmin(shape) else side for at, side in enumerate(shape)]
    axis = str(rng.integers(rank))
    stages = [
        *pick(rng, [[], [], [{"op": "slice", "axes": {axis: [1, None]}}], [{"op": "flip", "axes": [int(axis)]}]]),
        {"op": "permute", "axes": rng.permutation(rank).tolist()},
        *pick(rng, [[], [], [], [{"op": "cast", "dtype": pick(rng, ["float16", "float32", "float64"])}]]),
    ]
    x = noise(shape, dtype, seed)
    assert_same(engine.run_sync(pipeline(stages), x)["output"], reference.chain(stages, x), (shape, stages))


def check_paste(engine, seed):
    """Written in place, so a store outside the region would show."""
    rng = np.random.default_rng(seed)
    dtype, size = ["uint8", "int16", "float32", "int64"][seed % 4], rng.integers([2, 3, 20], [5, 40, 600]).tolist()
    corner = rng.integers(0, 9, 3).tolist()
    canvas = noise([side + at + int(rng.integers(3)) for side, at in zip(size, corner)], dtype, seed)
    patch = noise(size[::-1], dtype, seed + 1)
    stages = [
        {"op": "permute", "input": "x", "axes": [2, 1, 0]},
        {"op": "blit", "into": "canvas", "target_offset": corner},
    ]
    target = to_device(engine, canvas)
    engine.run_sync(pipeline(stages, x={}, canvas={}), {"x": patch, "canvas": target}, out={"output": target})
    canvas[tuple(slice(at, at + side) for at, side in zip(corner, size))] = patch.T
    assert_same(target.get(), canvas, (size, corner))


def _in_form(nchw, form):
    """The reference tensor, and the description of an input that takes it."""
    x = Tensor(nchw, "NCHW")
    if form == "activation":
        return reference.apply({"op": "to_image"}, x, {}), {"image": form, "shape": nchw.shape}
    channels = {"channels": nchw.shape[1]} if form == "NC4HW4" else {}
    return reference.apply({"op": "to_layout", "layout": form}, x, {}), {"layout": form, **channels}


def check_move(engine, seed, how):
    """From each form to each other: as a change of layout, as a blit, or as a blit in place."""
    rng = np.random.default_rng(seed)
    source, target = FORMS[seed % 4], FORMS[seed // 4 % 4]
    dtype = pick(rng, ["uint8", "float16", "float32"])
    shape = [2, pick(rng, [6, 10, 13, 16, 30, 62]), pick(rng, [7, 8, 17]), pick(rng, [23, 32, 64, 131, 257])]
    given = {"x": _in_form(noise(shape, dtype, seed), source)}
    stage = {"op": "to_image"} if target == "activation" else {"op": "to_layout", "layout": target}
    if how != "layout":
        given["into"] = _in_form(noise(shape, dtype, seed + 1), target)
        # Whole blocks of channels, and regions that leave most of a row out, take paths of their own.
        channel, column = pick(rng, [[0, 0], [4, 4], [1, 2]]), pick(rng, [3, shape[3] // 2])
        offsets = [[0, first, int(rng.integers(4)), int(rng.integers(column))] for first in channel]
        size = [side - max(pair) for side, *pair in zip(shape, *offsets)]
        forms = {"source_offset": source, "target_offset": target, "size": source}
        stage = {"op": "blit", "input": "x", "into": "into"}
        for (field, form), numbers in zip(forms.items(), [*offsets, size]):
            stage[field] = [numbers[axis] for axis in ([0, 2, 3, 1] if form == "NHWC" else range(4))]
    tensors = {name: x for name, (x, _) in given.items()}
    described = pipeline([stage], **{name: spec for name, (_, spec) in given.items()})
    inputs = {name: x.stored().copy() for name, x in tensors.items()}
    if how == "in place":
        inputs["into"] = to_device(engine, inputs["into"], image=target == "activation")
        engine.run_sync(described, inputs, out={"output": inputs["into"]})
        actual = to_host(engine, inputs["into"], dtype)
    else:
        actual = engine.run_sync(described, inputs)["output"]
    assert_same(actual, reference.apply(stage, tensors["x"], tensors).stored(), (source, shape, stage))


@pytest.mark.parametrize("seed", range(12))
def test_permute(skeletons, seed):
    check_permute(skeletons, seed)


def test_permute_of_small_elements_in_the_boxes_of_a_gpu_with_a_large_cache():
    with engine_with(forced_facts("gpu") | {"large_cache": True}) as engine:
        for seed in (12, 13, 16, 17):
            check_permute(engine, seed)


@pytest.mark.parametrize("seed", range(8))
def test_paste(skeletons, seed):
    check_paste(skeletons, seed)


@pytest.mark.parametrize("how", ["layout", "blit", "in place"])
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("skeletons", ["gpu"], indirect=True)
def test_move(skeletons, seed, how):
    check_move(skeletons, seed, how)


@pytest.mark.parametrize(("layout", "first"), [("NHWC", []), ("NCHW", [{"op": "to_image", "materialize": True}])])
def test_a_large_space_to_batch_whose_offsets_take_turns(skeletons, layout, first):
    stages = [*first, {"op": "space_to_batch", "block": [3, 3], "padding": [[0, 2], [1, 0]]}]
    x = noise((9, 250, 251, 10) if layout == "NHWC" else (40, 12, 250, 251), "uint8")
    actual = skeletons.run_sync(pipeline(stages, x={"layout": layout}), x)["output"]
    assert_same(actual, reference.chain(stages[-1:], x, layout))


@pytest.mark.parametrize("shape", [(1, 62, 5, 257), (1, 52, 5, 149)])
def test_a_box_shrinks_until_no_item_takes_a_second_turn(shape, monkeypatch):
    fillings, fill = [], sector_nest._filling
    monkeypatch.setattr(sector_nest, "_filling", lambda *given: fillings.append(fill(*given)) or fillings[-1])
    stages = [{"op": "to_image", "materialize": True}, {"op": "from_image", "layout": "NHWC"}]
    x = noise(shape, "float16")
    with forced("gpu") as engine:
        actual = engine.run_sync(pipeline(stages, x={"layout": "NCHW"}), x)["output"]
    assert_same(actual, x.transpose(0, 2, 3, 1))
    first, second = (filling.nest.iterations for filling in fillings)
    assert second <= 256 < first
