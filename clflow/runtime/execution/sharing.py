"""Runs that read or write memory which CUDA shares."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from clflow.errors import DeviceError, InputError
from clflow.runtime.cuda.driver import Gpu
from clflow.runtime.cuda.foreign import Borrowed
from clflow.runtime.cuda.layout import FromCuda
from clflow.runtime.execution.arguments import Given
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.loaded import SizedPlan, Transfer
from clflow.runtime.execution.resources import Resources
from clflow.runtime.execution.run import Caller, Run
from clflow.runtime.memory.device_pool import Key, Kit
from clflow.runtime.memory.shared_blocks import SharedBlocks, block_of, loan_of
from clflow.runtime.memory.staging import Staged
from clflow.runtime.opencl import queues
from clflow.runtime.opencl.handles import Event, Queue
from clflow.util.workers import standing_aside

# What stands for a CUDA input among those that are staged.
_NOT_ON_HOST = Staged(np.empty(0, np.uint8))


def gpus_of(items: Sequence[Given], targets: Iterable[Borrowed]) -> set[Gpu]:
    """Those that the caller's CUDA arrays are on."""
    given = (bound.data for inputs, _ in items for bound in inputs.values())
    return {data.gpu for data in given if type(data) is FromCuda} | {target.gpu for target in targets}


def sharing_with(executors: Sequence[Executor], gpus: set[Gpu]) -> list[Executor]:
    """Those that share memory with CUDA, on the one GPU that has the caller's arrays if there are any."""
    able, refusals = {}, []
    for executor in executors:
        try:
            able[executor] = executor.resources.shared_blocks().gpu
        except DeviceError as error:
            refusals.append(str(error))
    if not able:
        raise DeviceError("; ".join(dict.fromkeys(refusals)))
    if chosen := [executor for executor, gpu in able.items() if gpus <= {gpu}]:
        return chosen
    theirs, ours = (" and ".join(sorted(f"cuda:{gpu.index}" for gpu in each)) for each in (gpus, set(able.values())))
    raise InputError(
        f"a run's CUDA arrays must all be on the GPU that runs it: they are on {theirs}, the engine on {ours}"
    )


class Tenancy:
    """The lent blocks that several runs write. The first to be enqueued acquires them, and the last releases them."""

    def __init__(self, blocks: SharedBlocks, handles: Sequence[Any]) -> None:
        self._blocks = blocks
        # The thread that plans sets these two. From then on, everything is under the lock.
        self.handles, self.runs = [*handles], 0
        self._lock = threading.Lock()
        self._acquired: Event | None = None
        self._writes: list[Event] = []

    def enter(self, queue: Queue) -> Event:
        with self._lock:
            if self._acquired is None:
                self._mark(True)
                self._acquired = self._blocks.importer.acquire(queue, self.handles)
            return self._acquired

    def leave(self, queue: Queue, writes: Sequence[Event]) -> Event | None:
        with self._lock:
            self._writes += writes
            self.runs -= 1
            if self.runs > 0:
                return None
            released = self._blocks.importer.release(queue, self.handles, self._writes)
            self._acquired = None
            self._mark(False)
            return released

    def _mark(self, acquired: bool) -> None:
        for handle in self.handles:
            loan_of(handle).acquired = acquired


def _kit_for(sized: SizedPlan, places: frozenset[int], blocks: SharedBlocks, limit: int) -> Kit:
    """The plan's own, with shared blocks at these places."""
    if (kit := sized.shared_kits.get(places)) is None:
        keys = [blocks.key(key.nbytes) if at in places else key for at, key in enumerate(sized.kit.keys)]
        kit = sized.shared_kits[places] = Kit(keys, sized.kit.extra, sized.kit.lent)
    if kit.nbytes > limit:
        raise DeviceError(
            f"a run needs {kit.nbytes:,} bytes of device memory, as CUDA shares it in blocks of {blocks.gpu.grain:,}, "
            f"but memory_limit is {limit:,}"
        )
    return kit


class SharingRun(Run):
    """Its CUDA inputs, and the results that it leaves for CUDA, have shared blocks for their slots.

    CUDA copies an input there before the run is enqueued, so that input's upload has nothing left to do.
    """

    def __init__(
        self, caller: Caller, resources: Resources, sized: SizedPlan, items: Sequence[Given], tenancy: Tenancy
    ) -> None:
        super().__init__(caller, resources, sized, items)
        built, self._blocks, self._tenancy = sized.built, resources.shared_blocks(), tenancy
        # By the position of a feed, the place of its block.
        self._from_cuda = {
            at: built.pooled.index(feed.slot)
            for at, feed, _ in sized.host_feeds
            if feed.made is None and items[0][0][feed.name].signature.place == "cuda"
        }
        self.staged |= dict.fromkeys(self._from_cuda, _NOT_ON_HOST)
        for output in sized.items[0].outputs if caller.on_device == "cuda" else ():
            if output.type.packing:
                raise InputError(f"output {output.name!r} is an OpenCL image, which CUDA cannot take")
        self._shared = frozenset([*self._from_cuda.values(), *(built.lent if caller.on_device == "cuda" else ())])
        self.kit = _kit_for(sized, self._shared, self._blocks, resources.pool.limit)
        self.nbytes, self.rectangles = self.kit.nbytes, sized.rectangles_with_cuda
        tenancy.runs += 1

    def new_joined(self, key: Key) -> Any:
        if self.caller.on_device != "cuda":
            return super().new_joined(key)
        self._tenancy.handles.append(handle := super().new_joined(self._blocks.key(key.nbytes)))
        return handle

    def acquire(self, may_block: bool) -> bool:
        if self._from_cuda and not may_block:
            return False
        if (self._shared and not self._blocks.make_room(self.nbytes, may_block)) or not super().acquire(may_block):
            return False
        if self._from_cuda:
            self._copy_in()
        return True

    def _copy_in(self) -> None:
        assert self.pooled is not None
        copies, gpu = [], self._blocks.gpu
        for at, place in self._from_cuda.items():
            start = block_of(self.pooled[place]).address
            for own, (inputs, _) in zip(self.sized.items, self.items):
                feed = own.feeds[at]
                copies += [copy._replace(target=start + copy.target) for copy in inputs[feed.name].data.copies]
                start += feed.nbytes
        try:
            gpu.start_copies(copies)
        finally:
            # Even after an error, the blocks must not go back to their pool while they are being written.
            with standing_aside():
                gpu.finish_copies()

    def enqueue(self, before: Sequence[Event] = (), only_queue: int | None = None) -> None:
        importer, tenancy, built = self._blocks.importer, self._tenancy, self.sized.built
        own = [memory for at, memory in enumerate(self.pooled or ()) if at in self._shared]
        # A run on one queue waits for no events.
        self.only_queue = only_queue = None if tenancy.handles else only_queue
        # From here on, a failure drains the queues and frees the blocks, which may be left acquired.
        self.memories = own
        first = self.resources.queues[self.queue_for(0)]
        waits = [*before, importer.acquire(first, own)] if own else [*before]
        if tenancy.handles:
            waits.append(tenancy.enter(first))
        super().enqueue(waits, only_queue)
        last = first if built.last_queue is None else self.resources.queues[self.queue_for(built.last_queue)]
        ends = [self.events[at] for at in built.tails]
        releases = [importer.release(last, own, ends[:-1])] if own else []
        if tenancy.handles and (released := tenancy.leave(last, ends or waits)):
            releases.append(released)
        self.tails = [*built.tails, *range(len(self.events), len(self.events) + len(releases))]
        self.events = [*self.events, *releases]

    def _transfer(self, queue: Queue, transfer: Transfer, waits: queues.Waits) -> Event:
        if transfer.upward and transfer.subject in self._from_cuda:
            return queues.mark(queue)
        return super()._transfer(queue, transfer, waits)

    def release(self, *, keep_inputs: bool = False, trusted: bool = True) -> None:
        super().release(keep_inputs=keep_inputs, trusted=trusted)
        if not keep_inputs:
            # A job holds its runs for longer than they hold its results.
            del self._tenancy
