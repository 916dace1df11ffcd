"""The filters, histograms, `top_k` and `nms`, with their values checked, for a run under Oclgrind."""

import sys
from unittest import mock

import numpy as np

from tests.stages.test_filters import check_case, check_random_pipeline
from tests.stages.test_histogram import check_histogram
from tests.stages.test_ranking import check_nms, check_top_k
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.detections import rows_of
from tests.support.filters import FILTERS, by_opencv


def _check(engine, seeds):
    for seed in seeds:
        for kind in FILTERS:
            check_case(engine, kind, seed, 1, sides=[3, 9, 24])
        check_random_pipeline(engine, seed)
    # Repeated rows lie at no one pitch, so some are aligned and others not.
    x, blur = noise((5, 17, 3), "uint8"), {"op": "blur", "size": [3, 1]}
    repeat = {"op": "repeat", "pattern": "h w c -> (h 2) w c", "layout": "HWC"}
    result = engine.run_sync(pipeline([repeat, blur], x={"layout": "HWC"}), x)
    assert_same(result["output"], by_opencv(blur, x.repeat(2, axis=0)))
    check_histogram(engine, noise((5, 140, 3), "uint8"), "HWC")
    check_top_k(engine, noise((1, 700)), 5)
    check_nms(engine, rows_of(np.random.default_rng(0), 90, 2), box_format="cxcywh", max_boxes=40)


# Pooled buffers are rounded up, which would hide a short overrun.
@mock.patch("clflow.runtime.execution.loaded.size_class", lambda nbytes, largest: nbytes)
@mock.patch("clflow.runtime.execution.loaded.coarse_class", lambda nbytes, largest: nbytes)
def main(*seeds):
    for kind in ("cpu", "gpu"):
        with engine_with({"kind": kind, "memory": "device"}, compute_queues=1, depth=1) as engine:
            _check(engine, [*map(int, seeds)] or [0])


if __name__ == "__main__":
    main(*sys.argv[1:])
