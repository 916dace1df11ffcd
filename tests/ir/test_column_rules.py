"""A rule gives each row of a batch what it gives that item alone."""

import numpy as np
import pytest

from clflow.compiler.codegen import source
from clflow.ir import axis_taps, box_taps, torch_taps

SIZES, COUNTS = np.random.default_rng(0).integers(1, [[40], [5000]], (2, 2, 200)).reshape(2, -1)
CASES = [
    *((torch_taps.precision, (SIZES, COUNTS // 7 + 1, name, True, False)) for name in ("linear", "cubic", "lanczos")),
    (torch_taps.precision, (SIZES, 224, "linear", False, False)),
    (source._reciprocal, (np.concatenate([SIZES, 2 ** np.arange(31), 2 ** np.arange(1, 32) - 1]),)),
    *((axis_taps._growth, (SIZES, COUNTS, corners, 3)) for corners in (False, True)),
    *((axis_taps._reach, (SIZES, COUNTS, corners, 1, -2.0, -1.5, COUNTS // 3, COUNTS)) for corners in (False, True)),
    *((axis_taps._stretched_taps, (SIZES, COUNTS, "cubic", flag, flag, not flag)) for flag in (False, True)),
    *((box_taps._most_taps, (SIZES, COUNTS, (7, 30), 1, *options)) for options in ((True, 2.0), (False, None))),
]


@pytest.mark.parametrize(("rule", "arguments"), CASES)
def test_columns_equal_single_numbers(rule, arguments):
    rows = zip(*(each.tolist() if isinstance(each, np.ndarray) else [each] * len(arguments[0]) for each in arguments))
    together = np.array(rule.__wrapped__(*arguments)).T
    assert together.dtype == np.int64
    np.testing.assert_array_equal(together, [rule(*row) for row in rows])
