"""What the tests of the engine, its streams and its failures share."""

import asyncio
import contextlib
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pyopencl as cl

import clflow
from clflow import stages
from clflow.engine import executors_of
from tests.support.common import ROOT, assert_same, engine_with, pipeline

# The device as it is, as a GPU across a bus, and as one that shares the host's memory.
MODES = {"native": {}, "device": {"memory": "device"}, "shared": {"memory": "shared"}}
TRANSPOSE = pipeline([{"op": "transpose"}])

# A copy that takes some milliseconds. No compiler can shorten the loop, and xorshift never reaches zero.
SLOW_COPY = clflow.Pipeline(
    inputs={"x": clflow.Input(dtype="int32")},
    stages=[
        stages.Kernel(
            function="slow",
            source="""kernel void slow(global const int *x, global int *y) {
                uint s = x[0] | 1;
                for (int k = 0; k < 1000000 && get_global_id(0) == 0; k++) { s ^= s << 13; s ^= s >> 17; s ^= s << 5; }
                y[get_global_id(0)] = s ? x[get_global_id(0)] : -1;
            }""",
        )
    ],
)


def engine_in(mode, **options):
    return engine_with(MODES[mode], **options)


def numbered(number, shape=(6, 10)):
    """A frame that no other number gives."""
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape) + np.int32(number * 1000)


def check(result, shape=(6, 10)):
    """The index of a stream's result, once it is found to be that numbered frame, transposed."""
    assert_same(result["output"], numbered(result.index, shape).T)
    return result.index


async def as_async(items):
    for item in items:
        yield item


def leftovers(engine):
    """What the engine still counts as in use. It is empty once no run is left and no result is held."""
    return {name: count for executor in executors_of(engine) for name, count in executor.in_use().items() if count}


def load(engine):
    """The runs that are on the engine's first device, or wait for it."""
    return executors_of(engine)[0].scheduler.load


@contextlib.contextmanager
def new_waiters():
    """A list that, after the block, has the waiter threads that were started in it."""
    before, started = threading.enumerate(), []
    yield started
    started += [each for each in threading.enumerate() if each.name == "clflow-waiter" and each not in before]
    assert started


def assert_balanced(engine, note=""):
    deadline = time.monotonic() + 10
    while leftovers(engine) and time.monotonic() < deadline:
        time.sleep(0.001)
    assert (left := leftovers(engine)) == {}, f"{left} {note}"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@contextlib.contextmanager
def gate(engine):
    """An event that completes as the block ends. A run that waits for it stays on the device until then."""
    event = cl.UserEvent(engine.context)
    try:
        yield event
    finally:
        event.set_status(cl.command_execution_status.COMPLETE)


def start_script(source, environment=None):
    prelude = "import os, signal, sys, time, numpy as np, clflow\n"
    # A shell's background job ignores Ctrl-C, and so would its children.
    prelude += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    prelude += "T = clflow.Pipeline.load({'inputs': {'x': {}}, 'stages': [{'op': 'transpose'}]})\n"
    prelude += "x = np.arange(60, dtype='int32').reshape(6, 10)\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=pipe, stderr=pipe, text=True)


def finish_script(child, status=0):
    """The child's output and errors. It must end by itself, with `status`."""
    try:
        output, errors = child.communicate(timeout=120)
    finally:
        child.kill()
    assert child.returncode == status, errors
    return output.strip(), errors


def run_script(source, environment=None):
    return finish_script(start_script(source, environment))[0]
