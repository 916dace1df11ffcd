"""Helpers that several test files share."""

import dataclasses
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

import clflow
from clflow.compiler.target import Tuning
from clflow.runtime.opencl import devices
from clflow.runtime.opencl.memory import image_format

ROOT = Path(__file__).resolve().parents[2]
# For child processes: this checkout, then wherever else packages are being found.
IMPORT_PATH = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
PHOTO = ROOT / "examples" / "cat.jpg"


def engine_with(facts, **options):
    """An open engine that takes some of its device's facts to be otherwise.

    `kind="gpu"` forces the GPU skeletons on a CPU, `memory="device"` forces real uploads and downloads, and
    `specialise_after=0` gives every shape a plan of its own, in which `specialise_from=0` gives small tensors the
    kernels of large ones.
    """
    real = devices.target_of

    def target_of(device):
        target = real(device)
        # A GPU would set a CPU's whole tile aside for each of its many threads.
        small = {"tuning": Tuning(block_bytes=4096)} if (target.kind, facts.get("kind")) == ("gpu", "cpu") else {}
        return dataclasses.replace(target, **small | facts)

    with mock.patch.object(devices, "target_of", target_of):
        return clflow.Engine(**options).__enter__()


def pipeline(stages, outputs=None, **inputs):
    """A pipeline from stage dicts. With no inputs described, it takes any tensor as `x`."""
    return clflow.Pipeline.load({"inputs": inputs or {"x": {}}, "stages": stages, "outputs": outputs})


def pick(rng, options):
    return options[rng.integers(len(options))]


def noise(shape, dtype="float32", seed=0):
    """Any bits for integers; for floats, finite values with fractions."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return (rng.standard_normal(shape) * 100).astype(dtype)
    if dtype.kind == "b":
        return rng.integers(0, 2, shape).astype(dtype)
    return rng.integers(0, 256, int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def assert_same(actual, expected, note=""):
    """Equal in dtype, shape and every bit."""
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.copy().view(bits), err_msg=str(note))


def to_device(engine, array, image=False):
    if not image:
        return cla.to_device(engine.queue, array)
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.create_image(engine.context, flags, image_format(array.dtype), array.shape[1::-1], hostbuf=array)


def to_host(engine, value, dtype):
    if isinstance(value, cla.Array):
        return value.get()
    array = np.empty((value.height, value.width, 4), dtype)
    cl.enqueue_copy(engine.queue, array, value, origin=(0, 0), region=(value.width, value.height))
    return array
