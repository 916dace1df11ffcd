"""A CPU goes through a tile where the source lies across the target."""

from unittest import mock

import numpy as np
import pyopencl.array as cl_array
import pytest

from clflow.compiler.cpu import transposing
from clflow.compiler.target import Tuning
from tests.support import pictures, reference
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.pictures import OPENCV_SLACK, assert_close
from tests.support.skeleton_cases import forced_facts

pytestmark = pytest.mark.pocl

TURN = {"op": "rotate", "degrees": 90}
PLANES = {"op": "to_layout", "layout": "CHW"}
SCALE = {"op": "normalize", "scale": 0.25, "mean": [1, 2, 3], "std": [4, 2, 8]}
BORDER = {"op": "pad", "axes": {"H": [3, 18], "W": [21, 2]}, "fill": 9}
FACTS = {
    "one shape": forced_facts("cpu"),
    "all sizes": forced_facts("cpu") | {"specialise_after": 1 << 30},
    "no vectors": forced_facts("cpu") | {"vectors": False},
}


@pytest.fixture(params=FACTS)
def cpu(request):
    """An engine that must come to use the skeleton, in its own kind of plan."""
    real, general = transposing.transposing, set()

    def noting(nest, target):
        kernel = real(nest, target)
        general.update([target.general] if kernel else [])
        return kernel

    with mock.patch.object(transposing, "transposing", noting), engine_with(FACTS[request.param]) as engine:
        yield engine
    assert (request.param == "all sizes") in general


def on_pictures(*stages):
    return pipeline(list(stages), x={"layout": "HWC"})


@pytest.mark.parametrize(
    ("dtype", "channels", "stages"),
    [
        ("uint8", 3, [TURN]),
        ("uint8", 3, [TURN, BORDER, SCALE, PLANES]),
        # Padded last, the tile holds floats.
        ("uint8", 3, [{"op": "rotate", "degrees": 270}, SCALE, BORDER]),
        ("uint16", 2, [TURN, {"op": "pad", "axes": {"C": [0, 1]}, "fill": 7}]),
        ("int64", 1, [TURN, {"op": "slice", "axes": {"H": [None, None, -2]}}]),
    ],
)
def test_pictures_of_one_tile_and_of_many(cpu, dtype, channels, stages):
    described = on_pictures(*stages)
    for size in [(67, 83), (70, 16), (96, 1500), (1100, 81), (1, 1), (15, 40), (33, 7)]:
        x = noise((*size, channels), dtype)
        assert_same(cpu.run_sync(described, x)["output"], reference.chain(stages, x, "HWC"), size)


@pytest.mark.parametrize(("filter", "convention"), [("linear", "opencv"), ("area", "opencv"), ("cubic", "pillow")])
def test_resizes(cpu, filter, convention):
    resize = {"op": "resize", "height": 53, "width": 70, "filter": filter, "convention": convention}
    described, items = on_pictures(TURN, resize), [noise((*size, 3), "uint8") for size in [(203, 331), (71, 54)]]
    expected = [pictures.RESIZE[convention](np.rot90(x, -1).copy(), 53, 70, filter) for x in items]
    assert_close(cpu.run_sync(described, items[0])["output"], expected[0], OPENCV_SLACK)
    assert_close(cpu.run_sync(described, items)["output"], np.stack(expected), OPENCV_SLACK)


def test_a_target_with_gaps_keeps_what_is_in_them(cpu):
    x, canvas = noise((67, 83, 3), "uint8"), noise((90, 140, 4), "uint8", 1)
    expected, region = canvas.copy(), np.s_[84:1:-1, 3:137:2, :3]
    expected[region] = np.rot90(x, -1)
    target = cl_array.to_device(cpu.queue, canvas)
    cpu.run_sync(on_pictures(TURN), x, out={"output": target[region]})
    assert_same(target.get(), expected)


@pytest.mark.parametrize("block_bytes", [1, Tuning.block_bytes], ids=["one square", "full size"])
def test_the_smallest_tile_and_the_largest(block_bytes):
    x = noise((531, 1517, 3), "uint8")
    with engine_with({"specialise_after": 0, "tuning": Tuning(block_bytes=block_bytes)}) as engine:
        assert_same(engine.run_sync(on_pictures(TURN), x)["output"], np.rot90(x, -1))
