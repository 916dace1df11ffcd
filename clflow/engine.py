"""The engine: devices, queues, pools and caches, behind a few calls."""

from __future__ import annotations

import dataclasses
import json
import math
import operator
import os
import threading
import weakref
from collections.abc import AsyncIterable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import anyio
import numpy as np
from numpy.typing import DTypeLike

from clflow import limits
from clflow.device import Device
from clflow.errors import DeviceError, InputError
from clflow.ir.tensor import Array
from clflow.pipeline.model import Pipeline, PipelineLike, as_pipeline, at_hand
from clflow.planner.plan import Plan
from clflow.result import Result, Stats
from clflow.runtime.closing import abandoned, close_all, close_later
from clflow.runtime.execution.trace import chrome_trace
from clflow.runtime.opencl import process
from clflow.runtime.settings import Errors, Settings, checked_seed, skips
from clflow.streaming.batcher import Batcher
from clflow.streaming.multiplex import Multiplex, Overflow
from clflow.streaming.stream import Stream
from clflow.util.atomic import replacing
from clflow.util.event_loop import Flag, in_worker, next_turn
from clflow.util.workers import long_wait

if TYPE_CHECKING:
    from clflow.runtime.execution.executor import Executor
    from clflow.runtime.execution.job import Job
    from clflow.runtime.opencl.handles import Context, DriverDevice, Event, Queue


class Engine:
    """Runs pipelines on one device or several. Any thread and any event loop may use it.

    `device` is "gpu", "cpu", an index, part of a name, a device, or a list of those. By default it is
    `CLFLOW_DEVICE`, else `PYOPENCL_CTX`, else the best GPU, else a CPU. `context` is a `pyopencl.Context` to
    share with your own code.

    Per device: `depth` bounds the runs on it at once, and the rest wait their turn. By default it is 4, and on a
    GPU across a bus up to 32 while the runs total under 128 MiB. `memory_limit` bounds the device memory that the
    engine holds (by default, three quarters of the device's), not counting what it has handed to you.
    `pinned_limit` bounds its pool of host blocks (by default, a quarter of the machine's memory up to 4 GiB); past
    that it uses ordinary memory, which is slower.

    `decode` says where JPEG files are decoded: on the "device", on the "host", or by default wherever is faster. The
    pixels are the same.

    The device is opened on first use, or by `with` or `async with`, which also close it.
    """

    def __init__(
        self,
        device: str | int | Device | DriverDevice | Sequence[str | int | Device | DriverDevice] | None = None,
        *,
        context: Context | None = None,
        compute_queues: int = 2,
        depth: int | None = None,
        memory_limit: int | None = None,
        pinned_limit: int | None = None,
        fuse: bool = True,
        profile: bool = False,
        decode: Literal["auto", "device", "host"] = "auto",
    ) -> None:
        bounds = depth, memory_limit, pinned_limit
        self._settings = Settings(device, context, compute_queues, *bounds, fuse, profile, decode)
        # The fields below are written once each, under the lock.
        self._lock = threading.Lock()
        self._executors: list[Executor] = []
        self._closed = False

    def _open(self) -> list[Executor]:
        process.claim()
        if not self._executors:
            with self._lock:
                if self._closed:
                    raise DeviceError("the engine is closed")
                if not self._executors:
                    from clflow.runtime import flow
                    from clflow.runtime.open_devices import open_executors

                    self._flow, self._executors = flow, open_executors(self._settings)
                    weakref.finalize(self, abandoned, self._executors).atexit = False
        return self._executors

    def _ready(self, pipeline: PipelineLike) -> Pipeline:
        """The slow preliminaries. The pipeline comes first, so that a wrong one needs no device."""
        ready = as_pipeline(pipeline)
        self._open()
        return ready

    async def run(
        self,
        pipeline: PipelineLike,
        inputs: Any,
        *,
        on_device: bool | Literal["cuda"] = False,
        out: Mapping[str, Any] | None = None,
        wait_for: Sequence[Event] = (),
        join: bool = True,
        errors: Errors = "raise",
        seed: int | None = None,
    ) -> Result:
        """Run a pipeline once. `inputs` is a dict by name, or the one input; a list is a batch.

        A batch's outputs are joined along N. With `join=False`, each is a list with one array per item.

        With `errors="skip"`, they hold its good items, and the result's `members` and `errors` say which those are.
        Random stages draw from `seed` and each item's place, and afresh if there is none.

        With `on_device`, outputs stay there as pyopencl arrays and images, and with `on_device="cuda"` as CUDA
        arrays. `out` names your own arrays, tensors or images to write outputs into. The run follows its arrays'
        events, and those in `wait_for`.

        Cancelling returns at once, and frees the inputs for reuse. What is already on the device finishes
        and is thrown away, which leaves the contents of `out` undefined.
        """
        try:
            ready = at_hand(pipeline) if self._executors and not process.forked else None
            ready = ready or await in_worker(partial(self._ready, pipeline))
            job = self._job(ready, inputs, on_device, out, wait_for, join, errors, seed)
        finally:
            # A traceback would hold this frame, and so the caller's buffers, long after a cancel or an error.
            del inputs
        done = Flag()
        job.notify = done.set
        try:
            self._flow.submit_soon(job, polls=True)
            if job.polled or job.done:
                await next_turn()
                await self._flow.poll(job)
            if not done.is_set:
                await done.wait()
        except BaseException:
            job.cancel()
            raise
        return job.outcome()

    def _job(
        self,
        pipeline: Pipeline,
        inputs: Any,
        on_device: bool | Literal["cuda"],
        out: Mapping[str, Any] | None,
        wait_for: Sequence[Event],
        join: bool,
        errors: Errors,
        seed: int | None,
    ) -> Job:
        options = join, errors != "raise" and skips(errors), seed if seed is None else checked_seed(seed)
        job = self._flow.Job(self._executors, pipeline, inputs, on_device)
        job.join, job.skips, job.seed = options
        if out is not None or wait_for != ():
            job.out, job.wait_for = None if out is None else self._flow.borrow(out), wait_for
        return job

    def run_sync(
        self,
        pipeline: PipelineLike,
        inputs: Any,
        *,
        on_device: bool | Literal["cuda"] = False,
        out: Mapping[str, Any] | None = None,
        wait_for: Sequence[Event] = (),
        join: bool = True,
        errors: Errors = "raise",
        seed: int | None = None,
    ) -> Result:
        """As `run`, but it blocks. It needs no event loop, and works inside one too."""
        try:
            ready = self._ready(pipeline)
            job = self._job(ready, inputs, on_device, out, wait_for, join, errors, seed)
        finally:
            del inputs
        return self._flow.run_blocking(job)

    async def prepare(
        self,
        pipeline: PipelineLike,
        inputs: Any = None,
        *,
        on_device: bool | Literal["cuda"] = False,
        tune: bool = False,
    ) -> Plan:
        """Build and warm a pipeline for inputs of these shapes, or like these examples, and give its plan.

        With `tune`, a few tile and group sizes are timed. The winner is remembered on disk for this device,
        driver, pipeline and shape, and used from then on by every engine. Cancelling lets the work finish.
        """
        return await in_worker(lambda: self.prepare_sync(pipeline, inputs, on_device=on_device, tune=tune))

    def prepare_sync(
        self,
        pipeline: PipelineLike,
        inputs: Any = None,
        *,
        on_device: bool | Literal["cuda"] = False,
        tune: bool = False,
    ) -> Plan:
        """As `prepare`, but it blocks."""
        ready = self._ready(pipeline)
        from clflow.runtime.prepare import prepare

        return prepare(self._executors, ready, inputs, on_device, tune)

    def stream(
        self,
        pipeline: PipelineLike,
        source: Iterable[Any] | AsyncIterable[Any],
        *,
        overflow: Literal["wait", "drop_oldest"] = "wait",
        copy: bool = True,
        on_device: bool | Literal["cuda"] = False,
        keep_source: bool = False,
        seed: int | None = None,
    ) -> Stream:
        """Run a pipeline on each item of `source`. Use it with `with` and `for`, or `async with` and `async for`.

        At most `depth` frames per device are between the source and you. When that many are, "wait" stops
        reading the source, and "drop_oldest" keeps reading and drops the stalest. With `copy=False`, leave
        each frame alone until its result arrives or it is dropped; it is then not copied before the next is read.
        With `keep_source`, each result's `source` is the item that it was made from.
        """
        ready = partial(self._ready_to_stream, pipeline)
        return Stream(ready, source, overflow, copy, on_device, keep_source, checked_seed(seed))

    def multiplex(
        self,
        pipeline: PipelineLike,
        sources: Mapping[str, Iterable[Any] | AsyncIterable[Any]],
        *,
        batch: int = 16,
        max_wait: float = 0.01,
        overflow: Overflow | Mapping[str, Overflow] = "wait",
        copy: bool = True,
        on_device: bool | Literal["cuda"] = False,
        join: bool = True,
        keep_source: bool = False,
        keep_open: bool = False,
        seed: int | None = None,
    ) -> Multiplex:
        """Run a pipeline on several sources, by name, in batches of whichever frames are there. Use it as `stream`.

        A batch leaves when it has `batch` frames, or its oldest has waited `max_wait` seconds. Its `members` say whose
        each row is. Sources take turns, and each keeps its order. One that raises, or gives a frame that does not
        fit, ends alone and is put in `errors`. With `keep_open`, the loop waits for `add` when no source is left.

        `overflow` applies to each source by itself, and may be a dict by name. `join` is as for a list in `run`.
        """
        return Multiplex(
            partial(self._ready_to_stream, pipeline),
            sources,
            batch=batch,
            max_wait=max_wait,
            overflow=overflow,
            copy=copy,
            on_device=on_device,
            join=join,
            keep_source=keep_source,
            keep_open=keep_open,
            seed=checked_seed(seed),
        )

    def batcher(
        self,
        pipeline: PipelineLike,
        model: Callable[[Result], Any],
        *,
        batch: int = 16,
        max_wait: float = 0.01,
        max_queue: int = 256,
        on_device: bool | Literal["cuda"] = False,
        join: bool = True,
    ) -> Batcher:
        """Serve a model in batches. Inside `async with`, `await batcher.submit(inputs)` gives that request's answer.

        `model` takes a batch's `Result`, and gives something indexed by row, or a dict of those. It is called for one
        batch at a time, and off the loop unless it is async. A batch leaves when it has `batch` requests, or its oldest
        has waited `max_wait` seconds. Past `max_queue` waiting requests, `submit` raises `Overloaded`.
        """
        return Batcher(partial(self._ready_to_stream, pipeline), model, batch, max_wait, max_queue, on_device, join)

    def _ready_to_stream(self, pipeline: PipelineLike) -> tuple[Pipeline, Sequence[Executor]]:
        return self._ready(pipeline), self._executors

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Array:
        """An array that the device reads with no staging copy. Streams read it in place too, so take a fresh
        one for each frame; they are pooled."""
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | Sequence) else [shape]))
            element = np.dtype(dtype)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot make an array of shape {shape!r} and dtype {dtype!r}: {error}") from None
        nbytes = math.prod(sizes) * element.itemsize
        if element.hasobject or min(sizes, default=0) < 0 or nbytes > limits.TENSOR_BYTES:
            raise InputError(
                f"cannot make {element}{list(sizes)}: it must be plain data of at most {limits.TENSOR_BYTES:,} bytes"
            )
        return min(self._open(), key=lambda each: each.lost).empty(sizes, element, nbytes)

    @property
    def device(self) -> Device:
        """The device, or the first of several."""
        executor = self._open()[0]
        from clflow.runtime.opencl.devices import describe

        return describe(executor.resources.device)

    @property
    def context(self) -> Context:
        """The context of the device, or of the first of several."""
        return self._open()[0].resources.context

    @property
    def queue(self) -> Queue:
        """A queue in `context` for your own commands. Arrays left on the device use it."""
        return self._open()[0].resources.user_queue

    def stats(self) -> Stats:
        each = [dataclasses.astuple(executor.stats()) for executor in self._executors]
        return Stats(*map(sum, zip(*each)))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest 100,000 commands per device as Chrome trace JSON, which Perfetto opens."""
        if not self._settings.profile:
            raise InputError("there is no trace, as the engine was not made with profile=True")
        devices = [
            (each.resources.device.name, self._settings.compute_queues, list(each.trace)) for each in self._executors
        ]
        with replacing(path) as file:
            file.write(json.dumps(chrome_trace(devices)).encode())

    def close(self) -> None:
        """Wait for the runs on the device, fail those that wait for it, and free the pools. Results stay valid."""
        if process.forked:
            return
        with self._lock:
            self._closed = True
        close_all(self._executors)

    async def aclose(self) -> None:
        """As `close`, off the loop. If cancelled, the closing carries on by itself."""

        def close() -> None:
            with long_wait():
                self.close()

        with anyio.CancelScope(shield=True):
            await in_worker(close)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await in_worker(self._open)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def executors_of(engine: Engine) -> Sequence[Executor]:
    """For clflow's own measurements: one for each device, which this opens if need be."""
    return engine._executors or engine._open()


def retire_if_spent(engine: Engine) -> bool:
    """Whether the engine is closed or has lost its device. In that case its closing is seen to."""
    lost = not engine._closed and any(executor.lost for executor in engine._executors[:1])
    if lost:
        close_later(engine._executors)
    return lost or engine._closed
