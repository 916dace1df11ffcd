"""Runs that read or write memory which CUDA shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from clflow.errors import DeviceError, InputError
from clflow.runtime.cuda.driver import Copy
from clflow.runtime.cuda.foreign import LEGACY_STREAM
from clflow.runtime.execution.loaded import Transfer
from clflow.runtime.execution.pieces import request_of
from clflow.runtime.execution.run import Run
from clflow.runtime.memory.device_pool import Allocation
from clflow.runtime.memory.rectangles import writes_of
from clflow.runtime.memory.shared_blocks import block_of
from clflow.runtime.memory.staging import Staged
from clflow.runtime.opencl import queues
from clflow.runtime.opencl.handles import Event, Queue
from clflow.util.workers import before_slow_work, long_wait

# What stands for a CUDA input among those that are staged.
_NOT_ON_HOST = Staged(np.empty(0, np.uint8))


class SharingRun(Run):
    """Its CUDA inputs, and the results that it leaves for CUDA, have shared blocks for their slots.

    CUDA copies an input there before the run is enqueued, so that input's upload has nothing left to do.
    """

    def share(self) -> None:
        """Choose the shared blocks, once the sinks are set."""
        sized, built, place_of = self.sized, self.sized.built, self.job.traits.place_of
        blocks = self._blocks = self.resources.shared_blocks()
        # By the position of a feed, the place of its block.
        self._from_cuda = {
            at: built.pooled.index(feed.slot)
            for at, feed in enumerate(sized.plan.feeds)
            if feed.made is None and self.piece.items[0].signatures[place_of[feed.name]].place == "cuda"
        }
        self.staged |= dict.fromkeys(self._from_cuda, _NOT_ON_HOST)
        self._shared = {*self._from_cuda.values()}
        if self.job.on_device == "cuda":
            for output in sized.plan.outputs:
                if output.type.packing:
                    raise InputError(f"output {output.name!r} is an OpenCL image, which CUDA cannot take")
            self._shared.update(() if self.sinks else built.lent)
        keys = [blocks.key(key.nbytes) if at in self._shared else key for at, key in enumerate(sized.allocation.keys)]
        self.allocation = Allocation(keys, sized.allocation.extra, built.lent)
        self.nbytes, self.rectangles = self.allocation.nbytes, sized.rectangles_with_cuda
        if self.nbytes > built.limit:
            raise DeviceError(
                f"a run needs {self.nbytes:,} bytes of device memory, as CUDA shares it in blocks of "
                f"{blocks.gpu.grain:,}, but memory_limit is {built.limit:,}"
            )

    def acquire(self) -> None:
        if self._from_cuda:
            before_slow_work()
        if self._shared:
            self._blocks.make_room(self.nbytes)
        super().acquire()
        if self._from_cuda:
            self._copy_in()

    def _stage(self, at: int) -> Staged:
        """Of a list's pinned frames, only the rows that their own plan reads go up. A flow has no time for that."""
        staged, job, (first, *others) = super()._stage(at), self.job, self.piece.items
        feed = self.sized.first.feeds[at]
        if not (staged.writes and others) or feed.packed > 0 or job.capacity or job.traits.pads:
            return staged
        own = job.executor.plans.own(job.traits.key, request_of(first))
        if own and all(item.signatures == first.signatures for item in others):
            for place, rectangles in own.rectangles_with_cuda.items():
                if own.plan.feeds[place].name == feed.name:
                    spans = [data[job.traits.place_of[feed.name]] for data in self.data]
                    staged.writes = [*writes_of(spans, rectangles)]
        return staged

    def _copy_in(self) -> None:
        assert self.pooled is not None
        copies, gpu, follows = [], self._blocks.gpu, False
        for at, place in self._from_cuda.items():
            start = block_of(self.pooled[place]).address
            for feed, data in zip(self.feeds(at), self.data):
                own = data[self.job.traits.place_of[feed.name]]
                copies += [Copy(source, start + target, *rest) for source, target, *rest in own.copies]
                follows |= own.is_decoded
                start += feed.nbytes
        with gpu.current():
            try:
                if follows:
                    gpu.follow(LEGACY_STREAM)
                gpu.start_copies(copies)
            finally:
                # Even after an error, the blocks must not go back to their pool while they are being written.
                with long_wait():
                    gpu.finish_copies()

    def enqueue(self, before: Sequence[Event] = ()) -> None:
        own: list[Any] = [memory for at, memory in enumerate(self.pooled or ()) if at in self._shared]
        if not own:
            super().enqueue(before)
            return
        # From here on, a failure drains the queues and frees the blocks, which may be left acquired.
        self.memories, importer, all_queues = own, self._blocks.importer, self.resources.queues
        acquired = importer.acquire(all_queues[self.queue_for(0)], own)
        super().enqueue(before if self.only_queue is not None else [*before, acquired])
        ends = [self.events[at] for at in self.tails]
        self.events.append(importer.release(all_queues[self.last_queue()], own, ends[:-1]))
        self.tails = [*self.tails, len(self.events) - 1]

    def _upload(self, queue: Queue, transfer: Transfer, waits: queues.Waits) -> Event:
        return queues.mark(queue) if transfer.subject in self._from_cuda else super()._upload(queue, transfer, waits)
