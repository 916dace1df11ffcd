"""One run of one plan on one device: its memory, its commands and its outputs. `states` has its life."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from clflow.ir.tensor import Array, TensorType
from clflow.planner.parts import Feed, Step
from clflow.runtime.execution.arguments import Given
from clflow.runtime.execution.loaded import SizedPlan, Transfer
from clflow.runtime.execution.resources import Resources
from clflow.runtime.execution.states import Scheduled
from clflow.runtime.memory import staging
from clflow.runtime.memory.binding import OnDevice
from clflow.runtime.memory.device_pool import Key
from clflow.runtime.memory.host_pool import Block
from clflow.runtime.memory.shared_copies import send_as_copied
from clflow.runtime.opencl import private, queues
from clflow.runtime.opencl.handles import Event, Queue
from clflow.runtime.opencl.programs import Launcher

# Where results stay: on the host, in pyopencl arrays, or in CUDA arrays.
OnDeviceOption = bool | Literal["cuda"]
_NOTHING: Mapping[Any, Any] = {}


class Caller(Protocol):
    """What a run knows of the job that it belongs to."""

    number: int
    done: bool
    counted: bool
    on_device: OnDeviceOption
    snapshot: bool
    touches_device: bool
    wait_for: Sequence[Event]

    def run_ended(self, places: Sequence[int], outputs: dict[str, Any], error: BaseException | None) -> None: ...


class Sink(NamedTuple):
    """Where some bytes of an output go: to host bytes, a buffer and a byte offset, or an image and a row."""

    start: int
    nbytes: int
    memory: Any
    offset: int = 0


def _data(feed: Feed, item: Given) -> Any:
    """A device with no doubles has its taps made on the host, even from boxes that are on the device."""
    inputs, boxes = item
    if feed.made is None:
        return inputs[feed.name].data
    if feed.name in boxes or not feed.name:
        return boxes.get(feed.name)
    data = inputs[feed.name].data
    return data.owner.get() if type(data) is OnDevice else data.get()


class Run(Scheduled):
    """It holds everything that the device may touch until the device is done, whatever becomes of the caller.

    Dropping an array that a command still uses would crash, and dropping a transfer's event would block.
    Its fields need no lock: they belong to the one thread that its state names.
    """

    def __init__(self, caller: Caller, resources: Resources, sized: SizedPlan, items: Sequence[Given]) -> None:
        Scheduled.__init__(self, sized.nbytes)
        self.caller, self.resources, self.sized, self.items = caller, resources, sized, items
        # What it takes from the device's pool, and the places in `events` of those that end it.
        self.kit, self.tails = sized.kit, sized.built.tails
        # By the position of a feed, and of an output.
        self.staged: dict[int, staging.Staged] = {}
        self.rectangles = sized.rectangles
        self.blocks: dict[int, Block] = {}
        self.targets: Mapping[str, OnDevice] = _NOTHING
        # For a run of a list: its items' places there. By an output's position, where it is to be copied, or else the
        # type to hand it over as.
        self.places: Sequence[int] = ()
        self.sinks: Mapping[int, Sequence[Sink]] = _NOTHING
        self.types: Mapping[int, TensorType] = _NOTHING
        self.pooled: list[Any] | None = None
        self.memories: Sequence[Any] = ()
        # One for each step, and any others that a step took.
        self.events: Sequence[Event] = ()
        self._other_events: Sequence[Event] = ()
        self.failure: BaseException | None = None
        # The queue that takes every step, if the run went whole on one.
        self.only_queue: int | None = None
        self.retried = self._unpinned = False
        # Whether its waiter sleeps between looks at it, as a driver's own wait may spin a core.
        self.naps = False

    def stage(self, may_block: bool, may_wait: bool = False) -> bool:
        """Put the host's inputs where the device can fetch them. The one place where that is done.

        Unless it `may_block`, it stops before a large copy or an allocation, gives False, and can be resumed.
        With `may_wait`, a list's copies may be left to `enqueue`, which overlaps them with their upload.
        """
        host, staged, sized = self.resources.host, self.staged, self.sized
        for at, feed, size in sized.host_feeds:
            if at in staged:
                continue
            if feed.made is None and len(self.items) == 1:
                data = self.items[0][0][feed.name].data
                placed = type(data) is not list and staging.in_place(feed, data, host, self.caller.snapshot, staged)
                placed = placed or staging.copied(((feed, data),), host, size, may_block)
            elif sized.records is not None and feed.made == "records":
                placed = staging.copied_records(sized.records, host, size, may_block)
            elif may_block or not (feed.made and self.caller.touches_device):
                parts = [(own.feeds[at], _data(feed, given)) for own, given in zip(sized.items, self.items)]
                placed = staging.pinned_items(parts, host, self.caller.snapshot)
                placed = placed or staging.copied(parts, host, size, may_block, may_wait)
            else:
                return False
            if not placed:
                return False
            staged[at] = placed
            if placed.block and not placed.block.pooled:
                self._unpinned = True
        return True

    def acquire(self, may_block: bool) -> bool:
        """Stage, and take the memory that the run needs. It stops and resumes as `stage` does."""
        sized, resources = self.sized, self.resources
        if not (may_block or sized.built.launched):
            return False
        # A run that touches the caller's device memory is enqueued under a lock, which no copy should hold.
        if len(self.staged) < len(sized.host_feeds) and not self.stage(may_block, not self.caller.touches_device):
            return False
        for at, size in sized.block_sizes:
            if at not in self.blocks and at not in self.sinks:
                if not (block := resources.host.take(size, may_block)):
                    return False
                self.blocks[at] = block
        # A copy from ordinary memory may not return until it is over.
        if self._unpinned and not may_block:
            return False
        self.pooled = resources.pool.take(self.kit, may_block)
        return self.pooled is not None

    def new_joined(self, key: Key) -> Any:
        """Device memory for an output that this run and the others of its list are copied into."""
        return self.resources.new_lent(key)

    def device_memory(self) -> list[OnDevice]:
        """The caller's device memory that the run reads or writes."""
        given = (bound.data for inputs, _ in self.items for bound in inputs.values())
        return [*(data for data in given if type(data) is OnDevice), *self.targets.values()]

    def _bind_slots(self) -> tuple[Sequence[Any], dict[int, int]]:
        """Each slot's memory, and the element at which it starts there."""
        plan, built = self.sized.plan, self.sized.built
        starts: dict[int, int] = {}
        memories: list[Any] = [None] * len(plan.slots)
        for slot, memory in zip(built.pooled, self.pooled) if self.pooled else ():
            memories[slot] = memory
        for at, slot in built.borrowed_feeds:
            if at in self.staged:
                memories[slot], starts[slot] = self.staged[at].buffer, self.staged[at].start
            else:
                place = self.items[0][0][plan.feeds[at].name].data
                memories[slot], starts[slot] = place.memory, place.start // plan.feeds[at].itemsize
        for at, slot in built.borrowed_outputs:
            if at in self.blocks:
                memories[slot] = self.blocks[at].buffer
            else:
                place = self.targets[plan.outputs[at].name]
                memories[slot], starts[slot] = place.memory, place.start // plan.outputs[at].type.dtype.itemsize
        return memories, starts

    def queue_for(self, planned: int) -> int:
        """The queue that stands for one of the plan's."""
        if self.only_queue is not None:
            return self.only_queue
        return planned if planned < 0 else (planned + self.lane) % self.resources.compute_queues

    def enqueue(self, before: Sequence[Event] = (), only_queue: int | None = None) -> None:
        """`before` are the caller's events, which the first command on each queue waits for.

        With `only_queue`, every command goes on that one, whose order stands in for every wait.
        """
        sized, all_queues = self.sized, self.resources.queues
        events: list[Event] = []
        self.only_queue, self.events = only_queue, events
        memories, starts = self._bind_slots() if sized.built.borrows else (self.pooled or (), {})
        self.memories = memories
        if only_queue is not None:
            queue = all_queues[only_queue]
            for (step, command), call in zip(sized.built.commands, sized.calls):
                if isinstance(command, Launcher):
                    events.append(command.launch(queue, step.arguments, call, memories, starts, None))
                else:
                    events.append(self._transfer(queue, command, None))
            queue.flush()
        else:
            for (step, command), call, flush in zip(sized.built.commands, sized.calls, sized.built.flushes):
                queue = all_queues[self.queue_for(step.queue)]
                waits = self._waits(step, before) if step.waits or before else None
                if isinstance(command, Launcher):
                    events.append(command.launch(queue, step.arguments, call, memories, starts, waits))
                else:
                    events.append(self._transfer(queue, command, waits))
                if flush:
                    queue.flush()
        sized.built.launched = True

    def _waits(self, step: Step, before: Sequence[Event]) -> list[Event]:
        waits = list(map(self.events.__getitem__, step.waits))
        if before and len(self.events) in self.sized.built.heads:
            waits += before
        return waits

    def _transfer(self, queue: Queue, transfer: Transfer, waits: queues.Waits) -> Event:
        upward, at, slot, counts = transfer
        if upward:
            array = self.staged[at].array
            if at in self.rectangles:
                return self._upload_parts(queue, self.memories[slot], array, self.rectangles[at], waits)
            self.uploaded += array.size * counts
            if image := self.sized.images[slot]:
                return queues.write_image(queue, self.memories[slot], array, image, waits)
            if self.staged[at].uncopied:
                return self._upload_as_copied(queue, self.memories[slot], self.staged[at], waits)
            event, offset = private.write_buffer(queue, self.memories[slot], array, 0, waits, False), array.size
            for part in self.staged[at].later:
                self._other_events = [*self._other_events, event]
                event = private.write_buffer(queue, self.memories[slot], part, offset, None, False)
                offset += part.size
                self.uploaded += part.size * counts
            return event
        if at in self.sinks:
            events = [self._to_sink(queue, transfer, sink, waits) for sink in self.sinks[at]]
            self._other_events = [*self._other_events, *events]
            return events[-1]
        array = self.blocks[at].array[: self.sized.output_bytes[at]]
        self.downloaded += array.size * counts
        if image := self.sized.images[slot]:
            return queues.read_image(queue, self.memories[slot], array, image, waits)
        return private.read_buffer(queue, self.memories[slot], array, 0, waits, False)

    def _upload_as_copied(self, queue: Queue, memory: Any, staged: staging.Staged, waits: queues.Waits) -> Event:
        events = self._other_events = [*self._other_events]

        def send(start: int, stop: int) -> None:
            events.append(private.write_buffer(queue, memory, staged.array[start:stop], start, waits, False))
            queue.flush()

        send_as_copied(staged.uncopied, staged.array.size, send)
        staged.uncopied = ()
        return events[-1]

    def _upload_parts(
        self, queue: Queue, memory: Any, array: Array, parts: Sequence[queues.Rectangle], waits: queues.Waits
    ) -> Event:
        events = [queues.write_rectangle(queue, memory, array, part, waits) for part in parts]
        self._other_events = [*self._other_events, *events]
        self.uploaded += sum([math.prod(part.region) for part in parts])
        return events[-1]

    def _to_sink(self, queue: Queue, transfer: Transfer, sink: Sink, waits: queues.Waits) -> Event:
        memory, image = self.memories[transfer.slot], self.sized.images[transfer.slot]
        if type(sink.memory) is not np.ndarray:
            if image:
                return queues.copy_image(queue, memory, sink.memory, sink.offset, image, waits)
            return queues.copy_buffer(queue, memory, sink.memory, sink.offset, sink.nbytes, waits, sink.start)
        self.downloaded += sink.nbytes
        if image:
            return queues.read_image(queue, memory, sink.memory, image, waits)
        return private.read_buffer(queue, memory, sink.memory, sink.start, waits, False)

    def outputs(self) -> dict[str, Any]:
        """Hand the results over. What they lie in stops being the run's."""
        sized, resources = self.sized, self.resources
        values: dict[str, Any] = {}
        for at, (name, type, slot, _, is_boxes), shape in sized.outputs:
            if at in self.types:
                type, shape = self.types[at], self.types[at].stored_shape
            if is_boxes:
                self._keep_boxes(at)
            elif at in self.blocks:
                values[name] = resources.host.lend(self.blocks.pop(at), shape, type.dtype)
            elif at in self.sinks:
                continue
            elif name in self.targets:
                values[name] = self.targets[name].owner
            elif slot is None:
                values[name] = resources.empty_result(name, type, bool(self.caller.on_device))
            else:
                assert self.pooled is not None
                place = sized.built.pooled.index(slot)
                memory, self.pooled[place] = self.pooled[place], None
                values[name] = resources.device_result(resources.lend(self.kit.keys[place], memory), type)
        return values

    def _keep_boxes(self, at: int) -> None:
        data, start = self.blocks[at].array if at in self.blocks else b"", 0
        for own, (_, boxes) in zip(self.sized.items, self.items):
            name, type, *_ = own.outputs[at]
            boxes[name] = np.ndarray(type.stored_shape, type.dtype, data, start).copy()
            start += own.output_bytes[at]

    def release(self, *, keep_inputs: bool = False, trusted: bool = True) -> None:
        """Return the run's memory. Device memory that a failure may have touched is not `trusted`, and is freed."""
        resources = self.resources
        self.events = self._other_events = self.memories = ()
        if self.pooled is not None:
            kept = self.pooled if trusted else [None] * len(self.pooled)
            resources.pool.give(self.kit, kept, trusted)
            self.pooled = None
        while self.blocks:
            resources.host.give(self.blocks.popitem()[1])
        if not keep_inputs:
            while self.staged:
                if block := self.staged.popitem()[1].block:
                    resources.host.give(block)
            self.items, self.targets, self.sinks = (), _NOTHING, _NOTHING
