"""The node for hand-written kernels, through a stage that exists only here."""

import numpy as np
import pytest

import clflow
from clflow import resources, stages
from clflow.ir import values
from clflow.ir.handwritten import Launch, Program, Scratch
from clflow.ir.tensor import TensorType, ceil_div
from clflow.ir.types import Type
from clflow.stages.base import handwritten
from tests.support.common import engine_with

SOURCE = """
__kernel void clear(KERNEL_PARAMETERS) {
    READ_RECORD;
    PARTIAL[WORK_ITEM] = 0;
}

__kernel void count(KERNEL_PARAMETERS) {
    READ_RECORD;
    const idx y = TOP + WORK_ITEM / WIDTH, x = WORK_ITEM % WIDTH;
    if (y < BOTTOM) {
#if defined(SCALED_AT) && WHOLE_ROWS
        *SCALED_AT(y, x) = PICTURE(y, x) * GAIN + OFFSETS[x % 16];
#else
        SCALED(y, x, PICTURE(y, x) * GAIN + OFFSETS[x % 16]);
#endif
    }
    if (WORK_ITEM < AREA)
        atomic_inc(PARTIAL + RAW[WORK_ITEM] % 4);
}

__kernel void gather(KERNEL_PARAMETERS) {
    READ_RECORD;
    COUNTS[WORK_ITEM] = PARTIAL[WORK_ITEM];
}
"""
DOUBLING = """
__kernel void twice(KERNEL_PARAMETERS) {
    READ_RECORD;
    for (idx i = 0; i < LENGTH; i += 16)
        Y_16(WORK_ITEM, MIN(i, LENGTH - 16), X_16(WORK_ITEM, MIN(i, LENGTH - 16)) * 2);
}
"""
OFFSETS = np.arange(-3, 13, dtype=np.int16)


def scaled_and_counts(picture, raw):
    height, width = picture.type.shape

    def program(device, needed):
        top, bottom = needed["SCALED"][0] if "SCALED" in needed else (0, 0)
        # A power of two that differs among the items of a list.
        gain = values.from_bits((127 + height % 3) << 23, Type.F32)
        return Program(
            ["example"],
            [
                Launch("clear", 1, 4),
                Launch("count", ceil_div(height * width, device.group), device.group),
                Launch("gather", 1, 4),
            ],
            numbers={"TOP": top, "BOTTOM": bottom, "WIDTH": width, "AREA": height * width, "GAIN": gain},
            defines={"WHOLE_ROWS": "SCALED" in needed and needed["SCALED"][1] == (0, width)},
            scratch={"PARTIAL": Scratch("uint32", 4)},
            tables={"OFFSETS": OFFSETS},
        )

    def needs(needed):
        return {"PICTURE": (needed["SCALED"][0] if "SCALED" in needed else (0, 0), (0, width))}

    outputs = {
        "SCALED": TensorType(np.dtype("float32"), (height, width)),
        "COUNTS": TensorType(np.dtype("uint32"), (4,)),
    }
    return handwritten({"PICTURE": picture, "RAW": raw}, outputs, program, fused=["PICTURE", "SCALED"], needs=needs)


def doubled(x):
    height, width, channels = x.type.shape
    program = Program(["doubling"], [Launch("twice", height, 1)], numbers={"LENGTH": width * channels}, vectors=True)
    return handwritten({"X": x}, {"Y": x.type}, lambda *_: program, fused="XY", merged="XY")[0]


@pytest.fixture(autouse=True)
def example_stages(monkeypatch):
    """`flip` gives the first output, and a `cast` to uint32 gives the second of the same kernels."""
    real, cast, counts = resources.kernel_source, stages.Cast.build, []

    files = {"example": SOURCE, "doubling": DOUBLING}

    def first(self, x):
        scaled, counts[:] = (outputs := scaled_and_counts(x, x.sources[0]))[0], outputs[1:]
        return scaled

    monkeypatch.setattr(resources, "kernel_source", lambda name: files.get(name) or real(name))
    monkeypatch.setattr(stages.Rotate, "build", lambda self, x: doubled(x))
    monkeypatch.setattr(stages.Flip, "build", first)
    monkeypatch.setattr("clflow.pipeline.model.check_graph", lambda *_: None)
    monkeypatch.setattr(stages.Cast, "build", lambda self, x: counts[0] if self.dtype == "uint32" else cast(self, x))


def example(outputs, *after):
    steps = [{"op": "cast", "dtype": "int32", "name": "wide"}, {"op": "flip", "axes": [0], "name": "scaled"}, *after]
    steps.append({"op": "cast", "dtype": "uint32", "input": "x", "name": "counts"})
    return clflow.Pipeline.load({"inputs": {"x": {}}, "stages": steps, "outputs": outputs})


def scaled(x):
    return (x * 2.0 ** (len(x) % 3) + OFFSETS[np.arange(x.shape[1]) % 16]).astype(np.float32)


@pytest.fixture(scope="module", params=[{}, {"kind": "gpu", "memory": "device"}], ids=["cpu", "gpu"])
def own_engine(request):
    engine = engine_with(request.param)
    yield engine
    engine.__exit__(None, None, None)


def pictures():
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, shape, np.uint8) for shape in [(40, 31), (21, 50), (32, 17)]]


def test_a_list_takes_the_launches_of_one_item(own_engine):
    items, before = pictures(), own_engine.stats().kernel_launches
    result = own_engine.run_sync(example(["scaled", "counts"]), items, join=False)
    assert own_engine.stats().kernel_launches - before == 3
    for x, got, counts in zip(items, result["scaled"], result["counts"], strict=True):
        np.testing.assert_array_equal(got, scaled(x))
        np.testing.assert_array_equal(counts, np.bincount(x.ravel() % 4))


def test_elementwise_stages_are_fused_into_the_writer(own_engine):
    after = [{"op": "cast", "dtype": "int16"}, {"op": "permute", "axes": [1, 0], "name": "y"}]
    pipeline, x = example(["y"], *after), pictures()[0]
    assert own_engine.prepare_sync(pipeline, x).explain().startswith("3 kernels")
    for given in (x, x[::2, ::-1]):
        np.testing.assert_array_equal(own_engine.run_sync(pipeline, given)["y"], scaled(given).astype(np.int16).T)


def test_a_fused_stage_may_read_another_tensor(own_engine):
    total = {"op": "map", "expression": "scaled - wide", "name": "y"}
    pipeline, x = example(["y"], total), pictures()[0]
    assert own_engine.prepare_sync(pipeline, x).explain().startswith("3 kernels")
    np.testing.assert_array_equal(own_engine.run_sync(pipeline, x)["y"], scaled(x) - x)


def test_a_crop_after_it_narrows_what_is_read_and_written(own_engine):
    pipeline = example(["y"], {"op": "slice", "axes": {"0": [5, 9], "1": [2, 11]}, "name": "y"})
    items = pictures()
    expected = np.stack([scaled(x)[5:9, 2:11] for x in items])
    np.testing.assert_array_equal(own_engine.run_sync(pipeline, items)["y"], expected)


@pytest.mark.parametrize(
    ("before", "after", "kernels"),
    [
        ({"op": "cast", "dtype": "int32"}, {"op": "cast", "dtype": "int16"}, 1),
        ({"op": "permute", "axes": [1, 0, 2]},) * 2 + (3,),
    ],
)
def test_along_merged_axes_only_stages_that_keep_to_the_row_are_fused(own_engine, before, after, kernels):
    pipeline = clflow.Pipeline.load({"inputs": {"x": {}}, "stages": [before, {"op": "rotate", "degrees": 90}, after]})
    x = np.arange(9 * 11 * 3, dtype=np.uint32).reshape(9, 11, 3)
    assert own_engine.prepare_sync(pipeline, x).explain().startswith(f"{kernels} kernel")
    np.testing.assert_array_equal(own_engine.run_sync(pipeline, [x, x + 1])["output"], np.stack([x, x + 1]) * 2)


def test_an_output_that_nothing_needs(own_engine):
    x = pictures()[1]
    np.testing.assert_array_equal(own_engine.run_sync(example(["counts"]), x)["counts"], np.bincount(x.ravel() % 4))
