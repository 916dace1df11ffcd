"""One run of one plan on one device: its memory, its commands and its outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from clflow.ir.tensor import Array
from clflow.planner.parts import Feed
from clflow.runtime.execution.loaded import Transfer
from clflow.runtime.execution.pieces import Piece
from clflow.runtime.execution.resources import Resources
from clflow.runtime.memory import copies, staging
from clflow.runtime.memory.binding import OnDevice
from clflow.runtime.memory.device_pool import Key
from clflow.runtime.memory.host_pool import ALIGNMENT, address_of
from clflow.runtime.opencl import private, queues
from clflow.runtime.opencl.handles import Event, Queue
from clflow.runtime.opencl.programs import Launcher
from clflow.util.workers import before_slow_work

_NONE: Any = ()
_NOTHING: Any = MappingProxyType({})
# What stands for a state input among those that are staged.
_STATE = staging.Staged(np.empty(0, np.uint8))
# Tables larger than this take too long to make on an event loop.
_QUICK_TABLE_BYTES = 16 << 10


class Sink(NamedTuple):
    """Where some bytes of an output go: to host bytes, a buffer and a byte offset, or an image and a row."""

    start: int
    nbytes: int
    memory: Any
    offset: int = 0


class Run:
    """It holds everything that the device may touch until the device is done, whatever becomes of its jobs.

    Dropping an array that a command uses would crash, and dropping a transfer's event would block. Its fields need
    no lock: they belong to the thread that launches it, and then to the one that sees it end.
    """

    def __init__(
        self, resources: Resources, piece: Piece, on_end: Callable[[Piece, Sequence[Any], BaseException | None], None]
    ) -> None:
        """`on_end` is given the memory of each output, or else an error."""
        self.resources, self.piece, self.on_end = resources, piece, on_end
        sized = self.sized = piece.sized
        self.job = piece.items[0].job
        self.data: Sequence[Any] = [item.data for item in piece.items]
        # What it takes from the device's pool, and the places in `events` of those that end it.
        self.allocation, self.nbytes, self.tails = sized.allocation, sized.nbytes, sized.built.tails
        self.rectangles = sized.rectangles
        # By the position of a feed, and of an output.
        self.staged: dict[int, staging.Staged] = {}
        self.blocks: dict[int, Array] = {}
        # One for each step, then those of later commands; and any others that a step took.
        self.events: list[Event] = []
        self._other_events: list[Event] = []
        # Whoever makes it may set these: the caller's targets and events, and by position where outputs are copied.
        self.targets: Mapping[str, OnDevice] = _NOTHING
        self.wait_for: Sequence[Event] = ()
        self.sinks: Mapping[int, Sequence[Sink]] = _NOTHING
        # The compute queue that stands for its plan's first, or else the one queue that takes every step.
        self.queue = self.uploaded = self.downloaded = 0
        self.only_queue: int | None = None
        # Whether it uses the caller's device memory, and whether a thread has been given it to see it end.
        self.touches_device = self.watched = False
        self.failure: BaseException | None = None
        self.pooled: list[Any] | None = None
        self.memories: Sequence[Any] = ()
        self._states: Mapping[int, list[Any]] = _NOTHING

    def is_wanted(self) -> bool:
        return not self.job.done or not all(item.job.done for item in self.piece.items)

    def feeds(self, at: int, start: int = 0, stop: int | None = None) -> Sequence[Feed]:
        """Each item's form of a feed."""
        sized = self.sized
        if len(self.data) == 1:
            return (sized.first.feeds[at],)
        return [*map(sized.built.binder.feed_readers[at], sized.listed_rows(start, stop))]

    def acquire(self) -> None:
        """Put the inputs where the device can fetch them, and take the memory that the run needs."""
        sized, host, built = self.sized, self.resources.host, self.sized.built
        self.pooled = self.resources.pool.take(self.allocation)
        if self.job.traits.state:
            self._keep_state_on_device()
        for at in built.downloads:
            if at not in self.sinks:
                self.blocks[at] = host.take(sized.output_bytes[at])
        for at, slot in built.in_host_memory.items():
            self.blocks[at] = self._block_in_list(at, slot) if at in self.sinks else host.take(sized.slot_bytes[slot])
        for at in built.host_feeds:
            if at not in self.staged:
                self.staged[at] = self._stage(at)

    def _block_in_list(self, at: int, slot: int) -> Array:
        """A kernel writes straight into its part of a joined list, if it can."""
        nbytes, (memory, *others) = self.sized.slot_bytes[slot], [sink.memory for sink in self.sinks[at]] or [0]
        fits = type(memory) is np.ndarray and not others and memory.size == nbytes
        return memory if fits and address_of(memory) % ALIGNMENT == 0 else self.resources.host.take(nbytes)

    def _keep_state_on_device(self) -> None:
        sized, traits = self.sized, self.job.traits
        for at, feed in enumerate(sized.plan.feeds):
            if feed.made is None and self.piece.items[0].signatures[traits.place_of[feed.name]].place == "state":
                self.staged[at] = _STATE
        for at in sized.built.downloads:
            if at >= len(traits.outputs) and sized.plan.outputs[at].name in traits.state:
                wanted = any(item.job.keeps_state for item in self.piece.items)
                sizes = sized.built.binder.output_bytes(sized.table)[:, at].tolist() if wanted else []
                buffers = [self.resources.new_lent(Key(max(size, 1))) for size in sizes]
                self._states = {**self._states, at: buffers}
                sinks = map(Sink, itertools.accumulate(sizes, initial=0), sizes, buffers)
                self.sinks = {**self.sinks, at: [sink for sink in sinks if sink.nbytes]}

    def _stage(self, at: int) -> staging.Staged:
        sized, host = self.sized, self.resources.host
        feed = sized.first.feeds[at]
        if feed.made:
            return staging.of_tables(feed, [sized.records] if feed.made == "records" else self._tables(at), host)
        place = self.job.traits.place_of[feed.name]
        if len(self.data) == 1:
            return staging.alone(feed, self.data[0][place], host, self.staged, crowded=self.job.capacity > 1)
        data = [own[place] for own in self.data]
        sizes = sized.built.binder.feed_sizes[at](sized.table)
        # A run that touches the caller's device memory is enqueued under a lock, which no copy should hold.
        later = not self.touches_device
        if self.piece.items[0].signatures[place].jpeg:
            if found := staging.as_read(data, sizes):
                return found
            if staging.are_small(sizes):
                return staging.of_files(data, sizes, feed, host, later)
        may_be_pinned = feed.way == "upload" and not staging.are_small(sizes) and staging.is_pinned(data[0], host)
        if may_be_pinned and (found := staging.pinned(zip(self.feeds(at), data), host)):
            return found
        return staging.gathered(data, sizes, partial(self.feeds, at), host, later)

    def _tables(self, at: int) -> list[Any]:
        """The host works them out, for a device that has no doubles even from boxes that are on the device."""
        feed: Any = self.sized.first.feeds[at]
        shared: Any = self.sized.plan.feeds[at].made
        given: list[Any] = [item.boxes.get(feed.name) for item in self.piece.items]
        if self.sized.feed_bytes[at] > _QUICK_TABLE_BYTES or self.touches_device:
            before_slow_work()
        for number, data in enumerate(self.data if feed.name else ()):
            if given[number] is None:
                there = data[self.job.traits.place_of[feed.name]]
                given[number] = there.owner.get() if type(there) is OnDevice else there.get()
        if feed.name and feed.made is shared:
            # It depends on no size, so one call serves all the items.
            return [np.ascontiguousarray(feed.made.entries(np.concatenate([each.reshape(-1) for each in given])))]
        made: list[Any] = [own.made for own in self.feeds(at)]
        return [np.ascontiguousarray(own.entries(values)) for own, values in zip(made, given)]

    def device_memory(self) -> list[OnDevice]:
        """The caller's device memory that the run reads or writes."""
        return [*(data for data in itertools.chain(*self.data) if type(data) is OnDevice), *self.targets.values()]

    def _bind_slots(self) -> dict[int, int]:
        """Find each slot's memory. Gives the element at which each of the caller's starts there."""
        plan, built = self.sized.plan, self.sized.built
        starts: dict[int, int] = {}
        if self.pooled and len(self.pooled) == len(plan.slots):
            self.memories = self.pooled
            return starts
        memories: list[Any] = [None] * len(plan.slots)
        for slot, memory in zip(built.pooled, self.pooled) if self.pooled else ():
            memories[slot] = memory
        for at, slot in built.borrowed_feeds:
            if at in self.staged:
                memories[slot], starts[slot] = self.staged[at].buffer, self.staged[at].start
            else:
                place = self.data[0][self.job.traits.place_of[plan.feeds[at].name]]
                memories[slot], starts[slot] = place.memory, place.start // plan.feeds[at].itemsize
        for at, slot in built.borrowed_outputs:
            if at in self.blocks:
                memories[slot] = self.resources.host.buffer_of(self.blocks[at])
            else:
                place = self.targets[plan.outputs[at].name]
                memories[slot], starts[slot] = place.memory, place.start // plan.outputs[at].type.dtype.itemsize
        self.memories = memories
        return starts

    def queue_for(self, planned: int) -> int:
        """The queue that stands for one of the plan's."""
        if self.only_queue is not None:
            return self.only_queue
        return planned if planned < 0 else (planned + self.queue) % self.resources.compute_queues

    def enqueue(self, before: Sequence[Event] = ()) -> None:
        """`before` are events that the first command on each queue waits for. One queue's order stands in for waits."""
        sized, events, all_queues, only = self.sized, self.events, self.resources.queues, self.only_queue
        starts, queue = self._bind_slots(), all_queues[only or 0]
        for at, step, command, is_head, flushes in sized.built.commands:
            waits = None
            if only is None:
                queue = all_queues[self.queue_for(step.queue)]
                waits = [events[earlier] for earlier in step.waits] if step.waits else None
            if before and is_head:
                waits = [*(waits or ()), *before]
            if type(command) is Launcher:
                events.append(command.launch(queue, step.arguments, sized.calls[at], self.memories, starts, waits))
            elif type(command) is Transfer:
                events.append((self._upload if command[0] else self._download)(queue, command, waits))
            if flushes and only is None:
                queue.flush()
        if only is not None:
            queue.flush()
        if self.sinks:
            self._copy_on_device(before)
        sized.built.launched = True

    def _upload(self, queue: Queue, transfer: Transfer, waits: queues.Waits) -> Event:
        _, at, slot, counts = transfer
        staged, memory, events = self.staged[at], self.memories[slot], self._other_events
        array, nbytes = staged.array, self.sized.feed_bytes[at]
        if staged is _STATE:
            start = nbytes = 0
            for feed, data in zip(self.feeds(at), self.data):
                kept = data[self.job.traits.place_of[feed.name]]
                events.append(queues.copy_buffer(queue, kept, memory, start, feed.nbytes, waits, 0))
                start += feed.nbytes
        elif image := self.sized.first.images[slot]:
            events.append(queues.write_image(queue, memory, array, image, waits))
        elif at in self.rectangles:
            events += (queues.write_rectangle(queue, memory, array, part, waits) for part in self.rectangles[at])
            nbytes = sum([math.prod(part.region) for part in self.rectangles[at]])
        elif staged.writes:
            events += (queues.write(queue, memory, part, waits) for part in staged.writes)
            nbytes = sum([part.width * part.rows for part in staged.writes])
        elif staged.copies:
            copies.make(staged.copies, nbytes, partial(self._send, queue, memory, array, waits))
        else:
            events.append(private.write_buffer(queue, memory, array, 0, waits, False))
        self.uploaded += nbytes * counts
        return events[-1]

    def _send(self, queue: Queue, memory: Any, array: Array, waits: queues.Waits, start: int, stop: int) -> None:
        self._other_events.append(private.write_buffer(queue, memory, array[start:stop], start, waits, False))
        queue.flush()

    def _download(self, queue: Queue, transfer: Transfer, waits: queues.Waits) -> Event:
        _, at, slot, counts = transfer
        nbytes = self.sized.output_bytes[at]
        if at in self.blocks and not self.sized.first.images[slot]:
            self.downloaded += nbytes * counts
            return private.read_buffer(queue, self.memories[slot], self.blocks[at][:nbytes], 0, waits, False)
        if at in self._states and not self.sinks[at]:
            return queues.mark(queue, waits)
        for sink in self.sinks[at] if at not in self.blocks else [Sink(0, nbytes, self.blocks[at][:nbytes])]:
            self._other_events.append(self._to_sink(queue, slot, sink, waits))
            self.downloaded += sink.nbytes * counts * (type(sink.memory) is np.ndarray)
        return self._other_events[-1]

    def _to_sink(self, queue: Queue, slot: int, sink: Sink, waits: queues.Waits) -> Event:
        memory, image = self.memories[slot], self.sized.first.images[slot]
        if type(sink.memory) is np.ndarray:
            if image:
                return queues.read_image(queue, memory, sink.memory, image, waits)
            return private.read_buffer(queue, memory, sink.memory, sink.start, waits, False)
        if image:
            return queues.copy_image(queue, memory, sink.memory, sink.offset, image, waits)
        return queues.copy_buffer(queue, memory, sink.memory, sink.offset, sink.nbytes, waits, sink.start)

    def last_queue(self) -> int:
        return self.queue_for(self.sized.built.last_queue or 0)

    def _copy_on_device(self, before: Sequence[Event]) -> None:
        """The sinks that no download fills, and that are not on the host, are filled after the plan's own steps."""
        queue, count = self.resources.queues[self.last_queue()], len(self.events)
        waits = [*(self.events[at] for at in self.tails), *before]
        for at, sinks in self.sinks.items():
            if (slot := self.sized.plan.outputs[at].slot) is not None and at not in self.sized.built.downloads:
                on_device = [sink for sink in sinks if type(sink.memory) is not np.ndarray]
                self.events += (self._to_sink(queue, slot, sink, waits) for sink in on_device)
        if len(self.events) > count:
            queue.flush()
            self.tails = [len(self.events) - 1]

    def outputs(self) -> list[Any]:
        """By position, the host block or the lent device memory of each output that has no other place to go."""
        found: list[Any] = []
        for at, output in enumerate(self.sized.plan.outputs):
            memory: Any = self.blocks.get(at)
            if at in self.sinks:
                for start, nbytes, target, _ in self.sinks[at] if memory is not None else ():
                    if type(target) is np.ndarray and target is not memory:
                        copies.copy(target, self.blocks[at][start : start + nbytes])
                memory = self._states.get(at)
            elif memory is None and output.slot is not None and output.name not in self.targets:
                assert self.pooled is not None
                place = self.sized.built.pooled.index(output.slot)
                memory, self.pooled[place] = self.resources.lend(self.allocation.keys[place], self.pooled[place]), None
            found.append(memory)
        return found

    def release(self, trusted: bool) -> None:
        """Return the run's memory. Device memory that a failure may have touched is not `trusted`, and is freed."""
        self.events = self._other_events = self.memories = self.data = _NONE
        self.staged = self.blocks = self._states = self.targets = self.sinks = _NOTHING
        if (pooled := self.pooled) is not None:
            self.resources.pool.give(self.allocation, pooled if trusted else [None])
            self.pooled = None
