"""What the suites share: rows of results, data, and the check that comes before any timing."""

import functools
import importlib
import math
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Table:
    """`rows` hold the cells of `columns`; `verdicts` are (claim, measured, target, whether it is met)."""

    title: str
    method: str
    columns: list
    rows: list = field(default_factory=list)
    verdicts: list = field(default_factory=list)
    # For a picture of a trace: (track, run, start, length), in microseconds.
    spans: list = field(default_factory=list)

    def add(self, *cells):
        self.rows.append(list(cells))
        print("   ", *(f"{cell:.4g}" if isinstance(cell, float) else cell for cell in cells), sep="  ", flush=True)

    def at_least(self, claim, measured, target):
        self.verdicts.append([claim, float(measured), f"at least {target}", bool(measured >= target)])

    def at_most(self, claim, measured, target):
        self.verdicts.append([claim, float(measured), f"at most {target}", bool(measured <= target)])


def peer(name):
    """An optional library, or None."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def cuda_torch():
    torch = peer("torch")
    return torch if torch and torch.cuda.is_available() else None


def cuda_seconds(work, repeats=9):
    """The time that torch's kernels take on the device, without the gaps between their launches."""
    torch = cuda_torch()
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) * 1e-6 / repeats


def geometric_mean(values):
    return math.exp(np.mean(np.log(values)))


@functools.cache
def _noise(dtype):
    # A prime length, so that the repeats line up with no axis.
    rng, count = np.random.default_rng(0), 4_000_037
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(count, np.float32).astype(dtype)
    return rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)


def noise(shape, dtype):
    return np.resize(_noise(dtype), shape)


def check(name, actual, expected, tolerance=0):
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise AssertionError(f"{name}: got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}")
    if tolerance:
        right = np.abs(actual.astype("float32") - expected).max() <= tolerance
    else:
        right = np.array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))
    if not right:
        raise AssertionError(f"{name}: the output is wrong")
