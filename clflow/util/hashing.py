"""Random bits that follow from numbers alone."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def mixed(key: ArrayLike, counter: ArrayLike) -> NDArray[Any]:
    """62 bits for each pair, as int64: what SplitMix64 gives from the seed `key`, after `counter` steps."""
    keys, counters = (np.atleast_1d(each).astype(np.uint64) for each in (key, counter))
    bits = keys + (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ bits >> np.uint64(31)) >> np.uint64(2)).astype(np.int64)
