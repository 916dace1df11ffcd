"""`histogram` against numpy."""

import numpy as np
import pytest

import clflow
from tests.support.common import assert_same, noise, pipeline


def check_histogram(engine, x, layout, **fields):
    found = engine.run_sync(pipeline([{"op": "histogram", **fields}], x={"layout": layout}), x)["output"]
    planes = np.moveaxis(x, (layout.index("H"), layout.index("W")), (-2, -1))
    bins, span = fields.get("bins", 256), fields.get("range", (0, 1 << 8 * x.itemsize))
    expected = [np.histogram(planes[at], bins, span)[0] for at in np.ndindex(planes.shape[:-2])]
    assert_same(found, np.reshape(expected, (*planes.shape[:-2], bins)).astype("int64"))


def test_each_picture_and_channel_is_counted(either):
    for shape in ((2, 300, 517, 3), (2, 9, 5, 3), (2, 0, 5, 3)):
        check_histogram(either, noise(shape, "uint8"), "NHWC")


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        ("uint8", {"bins": 7, "range": (10, 200)}),
        ("uint16", {"bins": 65536}),
        ("int64", {"bins": 90, "range": (-3, 40)}),
    ],
)
def test_bins_of_whole_numbers(engine, dtype, fields):
    x = noise((2, 40, 70), dtype)
    check_histogram(engine, x % 50 - 5 if dtype == "int64" else x, "CHW", **fields)


def test_floats_on_and_beside_every_edge(engine):
    edges = np.linspace(-0.3, 1.7, 101, dtype="float32")
    strays = np.resize(np.float32([np.nan, np.inf, -np.inf, 3e38, -0.0]), 101)
    x = np.stack([edges, np.nextafter(edges, np.float32(9)), np.nextafter(edges, np.float32(-9)), strays])
    check_histogram(engine, x, "HW", bins=100, range=(-0.3, 1.7))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "give the `range`"),
        ({"range": [1, 1]}, "must rise"),
        ({"range": [1e6, 1e6 + 1]}, "cannot tell"),
        ({"bins": 65537}, "65,536"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(clflow.PipelineError, match=message):
        pipeline([{"op": "histogram", **fields}], x={"layout": "HW", "dtype": "float32"})
