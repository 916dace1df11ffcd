"""Whole and damaged JPEGs, with their values checked, for a run under Oclgrind."""

from unittest import mock

import numpy as np

from clflow.compiler.target import Tuning
from tests.jpeg.test_decoding import HALVED, check_mutations, count_on_device
from tests.support import jpeg_files
from tests.support.common import engine_with


# Pooled buffers are rounded up, which would hide a short overrun.
@mock.patch("clflow.runtime.execution.loaded.size_class", lambda nbytes, largest: nbytes)
@mock.patch("clflow.runtime.execution.loaded.coarse_class", lambda nbytes, largest: nbytes)
def main():
    # With small work-groups, a small file spans several.
    facts, rng = {"kind": "gpu", "memory": "device", "tuning": Tuning(group=16)}, np.random.default_rng(0)
    whole = [
        jpeg_files.by_pillow(jpeg_files.noise(rng, 40, 56), quality=95),
        jpeg_files.by_pillow(jpeg_files.flat(rng, 120, 400)),
        jpeg_files.handmade(0, 33, 41, HALVED, interval=1),
        jpeg_files.handmade(0, 9, 30, [(3, 1), (1, 2), (1, 1)]),
    ]
    with (
        engine_with(facts, decode="device", compute_queues=1, depth=1) as on_device,
        engine_with(facts, decode="host", compute_queues=1, depth=1) as on_host,
    ):
        # One at a time, since in a list an overrun would only reach the next file's memory.
        assert all(count_on_device(on_device, [data]) for data in whole)
        for seed in range(1, 25):
            check_mutations(on_device, on_host, [seed])


if __name__ == "__main__":
    main()
