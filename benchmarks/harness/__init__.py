"""What the suites share: rows of results, data, and the check that comes before any timing."""

import contextlib
import functools
import importlib
import math
import os
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# Set by `--quick`, which only shows that everything runs.
quick = False
ROOT = Path(__file__).resolve().parents[2]
PHOTO = ROOT / "examples" / "cat.jpg"
# By kind of device, "cpu" or "gpu", and then by name.
SUITES = {"cpu": {}, "gpu": {}}


def suite(*kinds):
    """Marks a function that takes a device of one of these kinds, and gives a `Table`."""

    def register(function):
        for kind in kinds:
            if SUITES[kind].setdefault(function.__name__, function) is not function:
                raise ValueError(f"two suites for a {kind} are named {function.__name__}")
        return function

    return register


def scaled(count, least=1):
    return max(count // 50, least) if quick else count


@dataclass
class Table:
    """`rows` hold the cells of `columns`; `verdicts` are (claim, measured, bound, whether it is kept)."""

    title: str
    method: str
    columns: list
    rows: list = field(default_factory=list)
    verdicts: list = field(default_factory=list)
    # For a picture of a trace: (track, run, start, length), in microseconds.
    spans: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    def add(self, *cells):
        if not self.rows:
            print("   ", " | ".join(self.columns))
        self.rows.append(list(cells))
        print("   ", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), flush=True)

    @contextlib.contextmanager
    def attempt(self, name):
        """A row that fails is noted, and the others go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc(-2)
            self.failures.append(f"{name}: {type(error).__name__}: {error}")

    def at_least(self, claim, measured, bound):
        self.verdicts.append([claim, float(measured), f"at least {bound}", bool(measured >= bound)])

    def at_most(self, claim, measured, bound):
        self.verdicts.append([claim, float(measured), f"at most {bound}", bool(measured <= bound)])


@functools.cache
def peer(name):
    """An optional library, or None."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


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


def pinned(engine, array):
    copy = engine.empty(array.shape, array.dtype)
    copy[:] = array
    return copy


def to_device(engine, array, image=False):
    if not image:
        return cla.to_device(engine.queue, array)
    channels = cl.channel_type.FLOAT if array.dtype == np.float32 else cl.channel_type.HALF_FLOAT
    flags, format = (
        cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR,
        cl.ImageFormat(cl.channel_order.RGBA, channels),
    )
    return cl.create_image(engine.context, flags, format, array.shape[1::-1], hostbuf=array)


def to_host(engine, value):
    """A result as a numpy array, wherever it was left."""
    if not isinstance(value, cl.Image):
        return value.get() if isinstance(value, cla.Array) else value
    array = np.empty((value.height, value.width, 4), f"f{value.element_size // 4}")
    cl.enqueue_copy(engine.queue, array, value, origin=(0, 0), region=(value.width, value.height))
    return array


def check(name, actual, expected, tolerance=0):
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise AssertionError(f"{name}: got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}")
    if tolerance:
        right = np.abs(actual.astype("float32") - expected).max() <= tolerance
    else:
        right = np.array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))
    if not right:
        raise AssertionError(f"{name}: the output is wrong")
