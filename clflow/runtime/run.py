"""One run of one plan on one device: its memory, its commands and its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from clflow.errors import InputError
from clflow.patience import NONE, Patience, TooSlow
from clflow.planner.plan import Output, Step
from clflow.runtime import transfers
from clflow.runtime.binding import Bound, OnDevice
from clflow.runtime.hostpool import Block
from clflow.runtime.plans import Loaded
from clflow.runtime.programs import Launcher
from clflow.runtime.staging import Staged, stage
from clflow.tensor import Array

if TYPE_CHECKING:
    from clflow.runtime.executor import Executor
    from clflow.runtime.job import Job

_NOTHING: Mapping[str, Any] = {}


class Sink(NamedTuple):
    """Where one item of a batch goes: host bytes, or a buffer and a byte offset, or an image and a row."""

    memory: Any
    offset: int = 0


def empty_output(output: Output, queue: cl.CommandQueue | None) -> Any:
    type = output.type
    if queue and type.packing:
        raise InputError(f"output {output.name!r} is empty, and OpenCL has no empty images")
    return cla.Array(queue, type.stored_shape, type.dtype) if queue else np.empty(type.stored_shape, type.dtype)


class Run:
    """It holds everything that the device may touch until the device is done, whatever becomes of the caller.

    Dropping an array that a command still uses would crash, and dropping a transfer's event would block.
    """

    def __init__(
        self, job: Job, executor: Executor, loaded: Loaded, inputs: Mapping[str, Bound], boxes: Mapping[str, Array]
    ) -> None:
        self.job, self.executor, self.loaded = job, executor, loaded
        self.inputs, self.boxes = inputs, boxes
        self.staged: dict[int, Staged] = {}
        self.blocks: dict[int, Block] = {}
        self.targets: Mapping[str, OnDevice] = _NOTHING
        self.sinks: Mapping[str, Sink] = _NOTHING
        self.pooled: list[Any] | None = None
        self.memories: Sequence[Any] = ()
        self.events: Sequence[cl.Event] = ()
        self.failure: BaseException | None = None
        # The compute queue that the plan's first one stands for.
        self.lane = 0
        # The queue that takes every step, if the run went whole on one.
        self.only_queue: int | None = None
        self.admitted = self.watched = self.retried = False
        self.uploaded = self.downloaded = 0

    def stage(self, patience: Patience, snapshot: bool = False) -> None:
        executor = self.executor
        for at, feed in self.loaded.host_feeds:
            if at not in self.staged:
                data = [self.boxes[feed.name]] if feed.derive else self.inputs[feed.name].data
                self.staged[at] = stage(feed, data, executor.host, executor.context, patience, snapshot)

    def acquire(self, patience: Patience) -> None:
        """Take the memory that the run needs. If that would be too slow, it can be taken up again later."""
        loaded, executor, hurried = self.loaded, self.executor, patience is NONE
        if hurried and not loaded.launched:
            raise TooSlow(Patience.COPY)
        if len(self.staged) < len(loaded.host_feeds):
            self.stage(patience)
        for at, size in () if self.sinks else loaded.block_sizes:
            if at not in self.blocks:
                self.blocks[at] = executor.host.take_sized(size, patience)
        # A copy to or from ordinary memory may not return until it is over.
        for staged in self.staged.values() if hurried else ():
            if staged.block and not staged.block.pooled:
                raise TooSlow(Patience.COPY)
        self.pooled = executor.pool.take(loaded.kit, patience)

    def on_device(self) -> list[OnDevice]:
        return [*(b.data for b in self.inputs.values() if type(b.data) is OnDevice), *self.targets.values()]

    def _bind_slots(self) -> dict[int, int]:
        """Fill `memories`, and give the element at which each slot starts."""
        loaded = self.loaded
        starts: dict[int, int] = {}
        if not loaded.borrows:
            self.memories = self.pooled or ()
            return starts
        memories: list[Any] = [None] * len(loaded.plan.slots)
        self.memories = memories
        for slot, memory in zip(loaded.pooled, self.pooled or ()):
            memories[slot] = memory
        for at, feed in enumerate(loaded.plan.feeds):
            if feed.way == "on_device":
                place = self.inputs[feed.name].data
                memories[feed.slot], starts[feed.slot] = place.memory, place.start // feed.itemsize
            elif feed.way != "upload":
                _, memories[feed.slot], starts[feed.slot], _ = self.staged[at]
        for at, output in enumerate(loaded.plan.outputs):
            if output.slot is not None and memories[output.slot] is None:
                if place := self.targets.get(output.name):
                    memories[output.slot], starts[output.slot] = (
                        place.memory,
                        place.start // output.type.dtype.itemsize,
                    )
                else:
                    memories[output.slot] = self.blocks[at].buffer
        return starts

    def queue_of(self, step: Step) -> int:
        if self.only_queue is not None:
            return self.only_queue
        return step.queue if step.queue < 0 else (step.queue + self.lane) % self.executor.compute_queues

    def enqueue(self, before: Sequence[cl.Event]) -> None:
        """`before` are the caller's events, which the first command on each queue waits for."""
        loaded, queues = self.loaded, self.executor.queues
        events: list[cl.Event] = []
        self.only_queue, self.events, starts, started = None, events, self._bind_slots(), set()
        for step, launcher, flush in loaded.commands:
            queue, waits = queues[self.queue_of(step)], [events[at] for at in step.waits]
            if before and step.queue not in started and step.kind != "upload":
                waits += before
                started.add(step.queue)
            events.append(self._command(queue, step, launcher, starts, waits or None))
            if flush:
                queue.flush()
        loaded.launched = True

    def enqueue_whole(self, number: int) -> None:
        """All on one queue, whose order stands in for every wait."""
        queue = self.executor.queues[number]
        events: list[cl.Event] = []
        self.only_queue, self.events, starts = number, events, self._bind_slots()
        for step, launcher, _ in self.loaded.commands:
            events.append(self._command(queue, step, launcher, starts, None))
        queue.flush()
        self.loaded.launched = True

    def _command(
        self,
        queue: cl.CommandQueue,
        step: Step,
        launcher: Launcher | None,
        starts: dict[int, int],
        waits: list[cl.Event] | None,
    ) -> cl.Event:
        if launcher:
            return launcher.launch(queue, step.arguments, self.memories, starts, waits)
        return self._upload(queue, step, waits) if step.kind == "upload" else self._download(queue, step, waits)

    def _upload(self, queue: cl.CommandQueue, step: Step, waits: list[cl.Event] | None) -> cl.Event:
        """Where the buffer lies over the array itself, this only tells the driver that the bytes have changed."""
        slot, staged = step.writes[0], self.staged[step.subject]
        memory, image = self.memories[slot], self.loaded.plan.slots[slot].image
        self.uploaded += 0 if memory is staged.buffer else staged.array.size
        if image:
            region = (image.width, image.height)
            return cl.enqueue_copy(
                queue, memory, staged.array, origin=(0, 0), region=region, is_blocking=False, wait_for=waits
            )
        return transfers.write_buffer(queue, memory, staged.array, 0, waits, False)

    def _download(self, queue: cl.CommandQueue, step: Step, waits: list[cl.Event] | None) -> cl.Event:
        plan, nbytes = self.loaded.plan, self.loaded.layouts[step.subject][1]
        memory, slot = self.memories[step.reads[0]], plan.slots[step.reads[0]]
        region = slot.image and (slot.image.width, slot.image.height)
        to: Any
        to, offset = self.sinks[step.label] if self.sinks else (self.blocks[step.subject].array[:nbytes], 0)
        if type(to) is not np.ndarray:
            if region:
                return cl.enqueue_copy(
                    queue,
                    to,
                    memory,
                    src_origin=(0, 0),
                    dest_origin=(0, offset),
                    region=region,
                    wait_for=waits,
                )
            return cl.enqueue_copy(queue, to, memory, byte_count=nbytes, dst_offset=offset, wait_for=waits)
        self.downloaded += 0 if slot.kind == "host" else nbytes
        if region:
            return cl.enqueue_copy(queue, to, memory, origin=(0, 0), region=region, is_blocking=False, wait_for=waits)
        return transfers.read_buffer(queue, memory, to, 0, waits, False)

    def outputs(self, on_device: bool) -> dict[str, Any]:
        """Hand the results over. What they lie in stops being the run's."""
        loaded, executor = self.loaded, self.executor
        values: dict[str, Any] = {}
        for at, output in enumerate(() if self.sinks else loaded.plan.outputs):
            shape = loaded.layouts[at][0]
            if at in self.blocks:
                values[output.name] = executor.host.lend(self.blocks.pop(at), shape, output.type.dtype)
            elif output.name in self.targets:
                values[output.name] = self.targets[output.name].owner
            elif output.slot is None:
                values[output.name] = empty_output(output, executor.user_queue if on_device else None)
            else:
                assert self.pooled is not None
                memory, self.pooled[loaded.pooled.index(output.slot)] = self.memories[output.slot], None
                values[output.name] = (
                    memory
                    if output.type.packing
                    else cla.Array(executor.user_queue, shape, output.type.dtype, data=memory)
                )
        return values

    def release(self, *, keep_inputs: bool = False, trusted: bool = True) -> None:
        """Return the run's memory. Device memory that a failure may have touched is not `trusted`, and is freed."""
        executor = self.executor
        self.events = self.memories = ()
        if self.pooled is not None:
            kept = self.pooled if trusted else [None] * len(self.pooled)
            executor.pool.give(self.loaded.kit, kept, whole=trusted and not self.loaded.gives_away)
            self.pooled = None
        while self.blocks:
            executor.host.give(self.blocks.popitem()[1])
        while self.staged and not keep_inputs:
            if block := self.staged.popitem()[1].block:
                executor.host.give(block)
        if not keep_inputs:
            self.inputs = self.targets = self.sinks = _NOTHING
