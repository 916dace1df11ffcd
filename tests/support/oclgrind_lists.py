"""Run under Oclgrind: lists through the general permute, a rewritten user's kernel, borders and wide gathers."""

import numpy as np

import clflow
from tests.support.common import assert_same, engine_with, noise, pipeline

NEGATED = clflow.stages.Kernel(
    source="kernel void f(global const int *x, global int *y) { y[get_global_id(0)] = -x[get_global_id(0)]; }",
    function="f",
)


def check(engine, described, items, expected):
    for x, got in zip(items, engine.run_sync(described, items, join=False)["output"], strict=True):
        assert_same(got, expected(x))


if __name__ == "__main__":
    options = {"depth": 1, "compute_queues": 1}
    with engine_with({"kind": "gpu", "memory": "device"}, **options) as engine:
        numbers = [noise(shape, "int32") for shape in ((5, 70, 6), (67, 5, 9))]
        for axes in ((2, 0, 1), (1, 0, 2)):
            check(engine, pipeline([{"op": "permute", "axes": axes}]), numbers, lambda x, axes=axes: x.transpose(axes))
        check(engine, clflow.Pipeline(inputs={"x": clflow.Input()}, stages=[NEGATED]), numbers, np.negative)
    with engine_with({"kind": "cpu", "memory": "device"}, **options) as engine:
        # The last fills its buffer, so that a read past its end is seen.
        pictures = [noise(shape, "uint8") for shape in ((4, 64, 3), (4, 192, 3))]
        padded = pipeline([{"op": "pad", "axes": {"W": [3, 20]}, "mode": "reflect"}], x={"layout": "HWC"})
        check(engine, padded, pictures, lambda x: np.pad(x, [(0, 0), (3, 20), (0, 0)], "reflect"))
        for filter in ("linear", "cubic"):
            resized = pipeline([{"op": "resize", "height": 4, "width": 32, "filter": filter}], x={"layout": "HWC"})
            flat = [np.full_like(x, 77) for x in pictures]
            check(engine, resized, flat, lambda x: np.full((4, 32, 3), 77, np.uint8))
