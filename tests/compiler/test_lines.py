"""A CPU resizes each row of the source across only once, where rows of the result share it."""

from unittest import mock

import numpy as np
import pytest

from clflow.compiler.cpu import lines
from tests.compiler.test_cuts import ROTATE, resize, stages_by_kernel
from tests.support import pictures, reference
from tests.support.common import engine_with, noise, pipeline
from tests.support.pictures import assert_close, opencv_slack
from tests.support.skeleton_cases import forced_facts

pytestmark = pytest.mark.pocl

BORDER = {"op": "pad", "axes": {"H": [50, 3], "W": [21, 7]}, "fill": 9}
FLIP = {"op": "flip", "axes": ["H", "W"]}
PLANES = {"op": "to_layout", "layout": "NCHW"}


@pytest.fixture(params=["one shape", "all sizes"])
def cpu(request):
    """An engine that must come to use the skeleton, in its own kind of plan."""
    real, general, wanted = lines.lines, set(), request.param == "all sizes"

    def noting(nest, target):
        kernel = real(nest, target)
        general.update([target.general] if kernel else [])
        return kernel

    facts = forced_facts("cpu") | ({"specialise_after": 1 << 30} if wanted else {})
    with mock.patch.object(lines, "lines", noting), engine_with(facts) as engine:
        yield engine
    assert wanted in general


@pytest.mark.parametrize(
    ("filter", "width", "after"),
    [
        ("linear", 1104, []),
        ("cubic", 531, [FLIP, BORDER, PLANES]),
        pytest.param("cubic", 1100, [], marks=pytest.mark.heavy),
        pytest.param("linear", 2050, [BORDER], marks=pytest.mark.heavy),
    ],
)
def test_several_strips_and_bands(cpu, filter, width, after):
    described = pipeline([resize(101, width, filter), *after], x={"layout": "NHWC"})
    for size in [(77, 400), (120, 1300), (4, 5)]:
        x = noise((2, *size, 3), "uint8")
        resized = np.stack([pictures.opencv_resize(each, 101, width, filter) for each in x])
        expected = reference.chain(after, resized, "NHWC")
        assert_close(cpu.run_sync(described, x)["output"], expected, opencv_slack(filter), size)


def test_the_first_half_of_a_resize_is_not_stored_unless_its_rows_turn_into_columns():
    stages = [resize(1500, 2700, "cubic")]
    assert stages_by_kernel(stages, (1080, 1920, 3), "cpu") == ["0"]
    assert len(stages_by_kernel([*stages, ROTATE], (1080, 1920, 3), "cpu")) > 1
