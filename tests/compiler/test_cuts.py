"""Fusion by cost: where it ends a kernel, and that this changes no bit."""

import re

import numpy as np
import pytest

from clflow.compiler import cost
from clflow.compiler.target import Target
from clflow.ir.signature import Signature
from clflow.pipeline.model import graph_for
from clflow.planner.build import build_plan
from clflow.planner.parts import Request
from tests.support.common import assert_same, engine_with, noise, pipeline

GAMMA = {"op": "map", "expression": "(x / 255) ** 0.8 * 255", "dtype": "uint8"}
ROTATE = {"op": "rotate", "degrees": 90}


def resize(height, width, filter, convention="opencv"):
    return {"op": "resize", "height": height, "width": width, "filter": filter, "convention": convention}


def stages_by_kernel(stages, shape, kind, **options):
    signatures = {"x": Signature(shape, np.dtype("uint8"))}
    graph = graph_for(pipeline(stages, x={"layout": "HWC"}), signatures)
    plan = build_plan(graph, Request(tuple(signatures.items())), Target(kind), **options)
    return ["".join(re.findall(r"stage (\d)", step.label)) for step in plan.steps if step.kernel]


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([resize(54, 96, "area"), resize(1080, 1920, "nearest")], ["0", "1"]),
        ([GAMMA, resize(2160, 3840, "nearest")], ["0", "1"]),
        # Few of the first stage's pixels are read.
        ([GAMMA, resize(108, 192, "linear")], ["01"]),
        ([resize(2160, 3840, "nearest"), resize(108, 192, "nearest")], ["01"]),
        (
            [resize(640, 640, "linear"), {"op": "normalize", "scale": 0.5}, {"op": "to_layout", "layout": "NCHW"}],
            ["012"],
        ),
    ],
)
def test_a_tensor_is_stored_where_reading_it_would_repeat_much_work(kind, stages, expected):
    assert stages_by_kernel(stages, (1080, 1920, 3), kind) == expected


def test_a_gpu_rotates_before_a_long_filter_reads_across_rows():
    assert stages_by_kernel([ROTATE, resize(480, 270, "cubic", "pillow")], (2160, 3840, 3), "gpu") == ["0", "1", "1"]


def test_a_gpu_rotates_before_a_warp():
    warp = {"op": "warp", "matrix": [[0.9, -0.2, 100], [0.2, 0.9, -100]]}
    assert stages_by_kernel([ROTATE, warp], (1080, 1920, 3), "gpu") == ["0", "1"]


def test_a_filter_before_an_enlargement_is_stored_and_not_the_enlargements_first_half():
    stages = [resize(720, 1280, "linear"), resize(1536, 2731, "linear")]
    assert stages_by_kernel(stages, (1080, 1920, 3), "gpu") == ["0", "1"]


def test_nothing_is_stored_to_save_less_than_a_launch_or_in_a_frugal_plan():
    assert stages_by_kernel([GAMMA, resize(20, 20, "nearest")], (5, 5, 3), "cpu") == ["01"]
    assert stages_by_kernel([GAMMA, resize(2160, 3840, "nearest")], (1080, 1920, 3), "cpu", frugal=True) == ["01"]


def test_vast_padding_is_never_stored():
    stages = [{"op": "pad_to", "match": "square"}, resize(336, 336, "cubic", "pillow")]
    assert stages_by_kernel(stages, (12000, 1, 3), "cpu") == ["01", "1"]


@pytest.mark.parametrize("specialise_after", [0, 1 << 30], ids=["specialised", "general"])
@pytest.mark.parametrize("filter", ["cubic", "linear"])
def test_cuts_change_no_bit(monkeypatch, specialise_after, filter):
    crop = {"op": "slice", "axes": {"H": [45, -61], "W": [83, -70]}}
    described = pipeline(
        [{"op": "convert_color", "to": "rgb"}, GAMMA, resize(600, 700, filter), crop], x={"format": "nv12"}
    )
    frame, results, launches = noise((60, 50), "uint8"), [], []
    for launch in (1 << 60, 0):
        monkeypatch.setitem(cost._TIMES, "cpu", cost._TIMES["cpu"]._replace(launches=launch))
        with engine_with({"kind": "cpu", "specialise_after": specialise_after}) as own:
            results.append(own.run_sync(described, frame)["output"].copy())
            launches.append(own.stats().kernel_launches)
    assert launches[0] < launches[1]
    assert_same(*results)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "constant"])
def test_the_inside_of_a_row_meets_its_borders(engine, mode):
    margins = {"H": [2, 3], "W": [37, 5]}
    stages = [{"op": "pad", "axes": margins, "mode": mode}, {"op": "slice", "axes": {"W": [None, None, -2]}}]
    items = [noise((6, width, 3), "uint8") for width in (2, 15, 16, 31, 32, 33, 64, 150)]
    results = engine.run_sync(pipeline(stages, x={"layout": "HWC"}), items, join=False)["output"]
    for x, got in zip(items, results, strict=True):
        assert_same(got, np.pad(x, [*margins.values(), (0, 0)], mode)[:, ::-2], x.shape)


@pytest.mark.parametrize("shape", [(1, 12000), (12000, 2)])
def test_a_thin_picture_padded_to_a_square_costs_what_its_pixels_and_the_result_do(shape):
    stages = [{"op": "pad_to", "match": "square", "fill": 0.5}, {"op": "gaussian_resize", "height": 96, "width": 96}]
    x = np.full(shape, 100, np.float32)
    with engine_with({}) as engine:
        got = engine.run_sync(pipeline(stages, x={"layout": "HW"}), x)["output"]
        assert engine.stats().peak_device_bytes < 12000 * 12000 * 4 / 4
    # Sigma is 62, and the first sample lies at 62. The mirror is at pixel 0, which it does not repeat.
    thickness, weights = min(shape), np.exp(-0.5 * (np.arange(-248, 249) / 62) ** 2)
    line = np.pad(np.where(np.arange(12000) < thickness, 100, 0.5), 248, "reflect")
    expected = np.convolve(line, weights / weights.sum(), "valid")[62::125]
    np.testing.assert_allclose(got if shape[1] < shape[0] else got.T, np.tile(expected, (96, 1)), rtol=1e-4)


@pytest.mark.parametrize(
    ("mode", "rest", "kind", "count"),
    [
        *((mode, [], "cpu", 2) for mode in ("edge", "reflect", "symmetric")),
        ("constant", [], "cpu", 1),
        ("edge", [{"op": "normalize", "scale": 0.5}], "cpu", 1),
        ("edge", [], "gpu", 1),
    ],
)
def test_a_cpu_converts_a_frame_before_a_border_breaks_up_its_pairs_of_pixels(mode, rest, kind, count):
    pad = {"op": "pad", "axes": {"H": [8, 8], "W": [8, 8]}, "mode": mode}
    signatures = {"x": Signature((1620, 1920), np.dtype("uint8"))}
    graph = graph_for(pipeline([{"op": "convert_color", "to": "rgb"}, pad, *rest], x={"format": "nv12"}), signatures)
    plan = build_plan(graph, Request(tuple(signatures.items())), Target(kind))
    assert sum(step.kernel is not None for step in plan.steps) == count
