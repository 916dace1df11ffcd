"""What the runs on one device share: its queues and its pools."""

from __future__ import annotations

import contextlib
import os
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from clflow.errors import DeviceError, InputError
from clflow.ir.tensor import TensorType
from clflow.planner.parts import DOWNLOAD, UPLOAD
from clflow.runtime.memory.device_pool import DevicePool, Key
from clflow.runtime.memory.host_pool import ALIGNMENT, PAGE, HostPool, page_aligned
from clflow.runtime.memory.shared_blocks import SharedBlocks
from clflow.runtime.opencl import devices
from clflow.runtime.opencl.handles import Context, DriverDevice, DriverError
from clflow.runtime.opencl.memory import DeviceArray, array_over, works_in_place
from clflow.runtime.opencl.queues import mark, new_queue
from clflow.runtime.settings import Settings
from clflow.util.workers import before_slow_work

_EXPRESS_QUEUES = 4


def _default_pinned_limit() -> int:
    try:
        return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4, 4 << 30)
    except (AttributeError, ValueError, OSError):
        return 1 << 30


class Resources:
    """Each pool has a lock of its own. The fields never change, but for the link to CUDA, made on first use."""

    def __init__(self, context: Context, device: DriverDevice, settings: Settings) -> None:
        self.context, self.device, self.compute_queues = context, device, settings.compute_queues
        self.user_queue, self.service_queue = new_queue(context, device), new_queue(context, device)
        target = devices.target_of(device)
        # The trial's memory starts off a page and has an odd length, as a caller's array may.
        if target.memory == "host" and not works_in_place(self.service_queue, page_aligned(999)[ALIGNMENT:]):
            target = replace(target, memory="shared")
        self.target = target
        self.across_bus = across_bus = target.memory == "device"
        # Across a bus, a small run goes whole on one of these. Runs overlap as well as on queues by role, and
        # need no events between queues, which take a fifth of the host's time for a frame.
        self.express = range(self.compute_queues, self.compute_queues + _EXPRESS_QUEUES * across_bus)
        numbers = (UPLOAD, DOWNLOAD, *range(self.compute_queues), *self.express)
        self.queues = {number: new_queue(context, device, settings.profile) for number in numbers}
        limit = settings.memory_limit or device.global_mem_size * 3 // 4
        pinned_limit = _default_pinned_limit() if settings.pinned_limit is None else settings.pinned_limit
        self.pool = DevicePool(self.user_queue, limit, self.trim)
        alignment = PAGE if target.memory == "shared" else ALIGNMENT
        self.host = HostPool(self.service_queue, across_bus, alignment, pinned_limit, target.max_allocation, self.trim)
        self._lock = threading.Lock()
        # Written once, under the lock: the link, or why there can be none.
        self.cuda: SharedBlocks | str | None = None

    def shared_blocks(self) -> SharedBlocks:
        """The first call starts CUDA, which is slow."""
        if self.cuda is None:
            before_slow_work()
            with self._lock:
                try:
                    self.cuda = self.cuda or SharedBlocks(self.context, self.device, self.pool)
                except DeviceError as error:
                    self.cuda = str(error)
        if isinstance(self.cuda, str):
            raise DeviceError(self.cuda)
        return self.cuda

    def _collect_shared(self) -> None:
        if isinstance(self.cuda, SharedBlocks):
            # If CUDA has failed, the next run that uses it says so.
            with contextlib.suppress(DeviceError, MemoryError):
                self.cuda.collect()

    def sweep(self, busy: bool) -> None:
        # Blocks that CUDA shares are left for a run to collect, as a call now might spoil the capture of a graph.
        self.pool.sweep()
        self.host.sweep(busy)

    def trim(self) -> None:
        self._collect_shared()
        self.pool.trim()
        self.host.trim()

    def close(self) -> None:
        if isinstance(self.cuda, SharedBlocks):
            self.cuda.close()
        self.pool.close()
        with contextlib.suppress(DriverError):
            self.host.close()

    def answers(self) -> bool:
        try:
            mark(self.service_queue).wait()
        except Exception:
            return False
        return True

    def lend(self, key: Key, memory: Any) -> Any:
        """A handle to pooled memory, which returns to the pool once the caller is done with it."""
        return (self.shared_blocks() if key.shared else self.pool).lend(key, memory)

    def new_lent(self, key: Key) -> Any:
        """As `lend`, of memory that is no part of a run's allocation. It may block."""
        return self.shared_blocks().new_lent(key.nbytes) if key.shared else self.lend(key, self.pool.take_to_lend(key))

    def view(self, memory: Any, offset: int, type: TensorType, cuda: bool) -> Any:
        """A result that lies in a host block or in lent device memory, from the byte `offset`."""
        if isinstance(memory, np.ndarray):
            return np.ndarray(type.stored_shape, type.dtype, memory, offset)
        if cuda:
            return self.shared_blocks().as_cuda(memory, offset, type.stored_shape, type.dtype)
        return memory if type.packing else array_over(self.user_queue, memory, type.stored_shape, type.dtype, offset)

    def empty_result(self, name: str, type: TensorType, on_device: bool | str) -> Any:
        if not on_device:
            return np.empty(type.stored_shape, type.dtype)
        if type.packing:
            raise InputError(f"output {name!r} is empty, and OpenCL has no empty images")
        if on_device == "cuda":
            return self.view(None, 0, type, cuda=True)
        return DeviceArray(self.user_queue, type.stored_shape, type.dtype)
