"""A CPU's large outputs bypass the cache, in whole lines wherever several rows are written alternately."""

import numpy as np
import pytest

from clflow.compiler.codegen.source import SourceWriter
from clflow.engine import executors_of
from tests.support import pictures, reference, skeleton_cases
from tests.support.common import assert_same, noise, pipeline

pytestmark = pytest.mark.pocl

PLANES = {"op": "to_layout", "layout": "CHW"}
TURN = {"op": "rotate", "degrees": 90}
FLIP = {"op": "flip", "axes": ["W"]}
BORDER = {"op": "pad", "axes": {"W": [29, 35]}, "fill": 9}
FLOATS = {"op": "normalize", "scale": 0.25, "mean": [1, 2, 3], "std": [4, 2, 8]}
HALVES = {"op": "cast", "dtype": "float16"}


@pytest.fixture
def cpu():
    with skeleton_cases.forced("cpu") as engine:
        yield engine


@pytest.fixture
def streamed(monkeypatch):
    """For each kernel with vectors, how many stores of one iteration go past the cache."""
    counts, function = [], SourceWriter.function

    def noting(self, type, name, parameters, lines, *options):
        if name == "put_many" or (name == "many" and "tile" not in parameters):
            counts.append(sum("STREAM(" in line for line in lines))
        return function(self, type, name, parameters, lines, *options)

    monkeypatch.setattr(SourceWriter, "function", noting)
    return counts


@pytest.mark.parametrize(
    ("shape", "dtype", "stages", "stores"),
    [
        # Three planes, with a line of each.
        ((44, 192, 3), "uint8", [PLANES], 12),
        ((5, 320, 3), "uint8", [FLIP, PLANES], 12),
        ((7, 160, 3), "uint16", [PLANES], 6),
        ((7, 160, 3), "uint8", [FLOATS, HALVES, PLANES], 6),
        ((7, 80, 3), "uint8", [FLOATS, PLANES], 3),
        ((80, 37, 3), "uint8", [TURN, FLOATS, PLANES], 3),
        ((80, 37, 3), "uint8", [TURN, FLOATS], 3),
        # One run needs no whole lines.
        ((7, 304, 3), "uint8", [FLIP], 3),
        # Planes or rows that start inside a line, a border inside one, and a tile's rows of less than one.
        ((7, 304, 3), "uint8", [PLANES], 0),
        ((8, 304, 3), "uint8", [FLIP, PLANES], 0),
        ((5, 320, 3), "uint8", [BORDER, PLANES], 0),
        ((81, 37, 3), "uint8", [TURN, FLOATS, PLANES], 0),
        ((84, 37, 4), "float32", [TURN, {"op": "normalize", "mean": [1, 2, 3, 4]}], 0),
        ((128, 37, 3), "uint8", [TURN, FLOATS, HALVES, PLANES], 0),
    ],
)
def test_only_whole_lines_are_sent_alternately(cpu, streamed, shape, dtype, stages, stores):
    x = noise(shape, dtype)
    actual = cpu.run_sync(pipeline(stages, x={"layout": "HWC"}), x)["output"]
    assert_same(actual, reference.chain(stages, x, "HWC"))
    assert streamed == ([stores] if executors_of(cpu)[0].resources.target.vectors else [])


@pytest.mark.parametrize("format", ["nv12", "yuyv"])
@pytest.mark.parametrize(
    "after", [[], [PLANES], [FLOATS], [FLOATS, HALVES]], ids=["bytes", "planes", "floats", "halves"]
)
def test_pairs_of_pixels_are_interleaved(cpu, format, after):
    described = pipeline([{"op": "convert_color", "to": "rgb"}, *after], x={"format": format})
    for width in (320, 288, 150):
        samples = pictures.samples(format, 6, width)
        actual = cpu.run_sync(described, pictures.plain_array(format, *samples))["output"]
        assert_same(actual, reference.chain(after, pictures.opencv_rgb(format, *samples), "HWC"), width)


@pytest.mark.parametrize("seed", range(8))
def test_random_planes_and_pixels(cpu, seed):
    rng = np.random.default_rng(seed)
    count, height, channels = rng.integers([1, 1, 2], [4, 40, 5]).tolist()
    x = noise((count, height, 16 * int(rng.integers(16, 40)), channels), f"u{2 ** (seed % 4)}")
    for axes in ([0, 3, 1, 2], [0, 2, 3, 1]):
        expected = x.transpose(axes).copy()
        assert_same(cpu.run_sync(pipeline([{"op": "permute", "axes": axes}]), x)["output"], expected)
        x = expected
