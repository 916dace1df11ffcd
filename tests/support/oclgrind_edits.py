"""Every kind of edit, with its values checked, for a run under Oclgrind."""

from unittest import mock

from tests.stages import test_chance
from tests.support.chance import varied_photos
from tests.support.common import engine_with


# Pooled buffers are rounded up, which would hide a short overrun.
@mock.patch("clflow.runtime.execution.loaded.size_class", lambda nbytes, largest: nbytes)
@mock.patch("clflow.runtime.execution.loaded.coarse_class", lambda nbytes, largest: nbytes)
def main():
    for kind in ("cpu", "gpu"):
        with engine_with({"kind": kind, "memory": "device", "max_group": 64}, compute_queues=1, depth=1) as engine:
            test_chance.test_edits_at_any_size_are_pillows(engine, varied_photos(32, 1, 14))
            test_chance.test_a_blur_is_nearly_always_the_rounded_gaussian(engine, 2)


if __name__ == "__main__":
    main()
