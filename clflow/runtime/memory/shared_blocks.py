"""Memory that OpenCL and CUDA both reach: how it is made, lent out, and taken back once CUDA is done with it."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from clflow.errors import DeviceError
from clflow.ir.tensor import Shape
from clflow.runtime.cuda import driver
from clflow.runtime.cuda.array import CudaArray
from clflow.runtime.memory.device_pool import DevicePool, Key
from clflow.runtime.opencl import external, process
from clflow.runtime.opencl.handles import Context, DriverDevice
from clflow.runtime.opencl.memory import second_handle
from clflow.util.workers import long_wait

# Once dropped results that CUDA may still be reading pass both of these, runs wait for CUDA rather than allocate.
_BUSY_BYTES, _BUSY_BLOCKS = 128 << 20, 4
_JOINED_BYTES = 512 << 20


class Block:
    """CUDA's side of a shared buffer. It is freed with the last handle to that buffer."""

    def __init__(self, gpu: driver.Gpu, address: int, nbytes: int) -> None:
        self.gpu, self.address, self._nbytes = gpu, address, nbytes
        self._event: Any = None
        # Whether CUDA may still be using it, and whether the event stands for that work.
        self._busy = self._recorded = False

    def fence(self) -> None:
        """It is busy until all the work that CUDA has when the block is next wanted is over.

        The stream that a consumer names is not enough: it may move the tensor to another, or destroy that one. No
        call is made now, as the thread that drops a tensor may be capturing a graph, which any would spoil.
        """
        self._busy, self._recorded = True, False

    def _record(self) -> None:
        if not self._recorded:
            if self._event is None:
                self._event = self.gpu.new_event()
            self.gpu.record_all_streams(self._event)
            self._recorded = True

    def is_busy(self) -> bool:
        if self._busy:
            self._record()
            self._busy = not self.gpu.has_passed(self._event)
        return self._busy

    def wait(self) -> None:
        if self.is_busy():
            self.gpu.wait(self._event)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not (is_finalizing() or process.forked):
            # If CUDA has failed, nothing tells when the memory is free, so it stays.
            with contextlib.suppress(DeviceError, MemoryError):
                self.wait()
                self.gpu.free(self.address, self._nbytes)
                if self._event is not None:
                    self.gpu.destroy_event(self._event)


def block_of(memory: Any) -> Block:
    """`memory` is a shared buffer from the pool."""
    block: Block = memory.clflow_keeps
    return block


class Loan:
    """A block that has left the pool. It ends with the last array, tensor or run that uses the block."""

    def __init__(self, blocks: SharedBlocks, key: Key, memory: Any) -> None:
        self._blocks, self._key, self._memory, self.block = blocks, key, memory, block_of(memory)
        self.exported = False
        # Whether OpenCL has acquired it and not released it, as after a cancel. It is then freed, not reused.
        self.acquired = False
        # The collector finalizes all that only a dead cycle reaches, so it would free a block that is reused.
        blocks.on_loan.add(self.block)

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not (is_finalizing() or process.forked):
            if self.exported:
                self.block.fence()
            if not self.acquired:
                self._blocks.end_loan(self._key, self._memory)
            self._blocks.on_loan.discard(self.block)

    def copy(self, address: int, nbytes: int) -> tuple[int, Loan]:
        gpu, loan = self.block.gpu, loan_of(self._blocks.new_lent(max(nbytes, 1)))
        # Whoever has the array already may have queued work that writes it.
        if self.exported:
            gpu.record_all_streams(event := gpu.new_event())
            gpu.wait(event)
            gpu.destroy_event(event)
        gpu.start_copies([driver.Copy(address, loan.block.address, nbytes)] * bool(nbytes))
        gpu.finish_copies()
        return loan.block.address, loan


def loan_of(handle: Any) -> Loan:
    """`handle` is one that `SharedBlocks.lend` gave."""
    loan: Loan = handle.clflow_keeps
    return loan


class SharedBlocks:
    """One device's link to CUDA. Idle blocks lie in the device's pool, under its limit, with keys that are `shared`."""

    def __init__(self, context: Context, device: DriverDevice, pool: DevicePool) -> None:
        refusal = f"{device.name.strip()} ({device.platform.name.strip()}) cannot share memory with CUDA"
        if reason := external.problem(device):
            raise DeviceError(f"{refusal}: {reason}")
        if (index := driver.index_of_uuid(external.uuid_of(device))) is None:
            raise DeviceError(f"{refusal}: CUDA does not list it; see CUDA_VISIBLE_DEVICES")
        self.gpu, self.importer, self._pool = driver.open_gpu(index), external.Importer(context, device), pool
        pool.new_shared = self._new_buffer
        # The oldest comes first. The collector can end a loan at any point, so any thread may append.
        self._dropped: deque[tuple[Key, Any]] = deque()
        self._joined: weakref.WeakKeyDictionary[Loan, int] = weakref.WeakKeyDictionary()
        self.on_loan: set[Block] = set()
        self._closed = False
        self._lock = threading.Lock()
        # Under the lock: those that were dropped and have been counted.
        self._busy: deque[tuple[Key, Any]] = deque()
        self._busy_bytes = 0

    def key(self, nbytes: int) -> Key:
        return Key(nbytes + -nbytes % self.gpu.grain, shared=True)

    def _new_buffer(self, nbytes: int) -> Any:
        address, descriptor = self.gpu.allocate(nbytes)
        block = Block(self.gpu, address, nbytes)
        buffer: Any = self.importer.buffer(descriptor, nbytes)
        buffer.clflow_keeps = block
        return buffer

    def lend(self, key: Key, memory: Any) -> Any:
        return second_handle(memory, Loan(self, key, memory))

    def new_lent(self, nbytes: int) -> Any:
        """A lent block that is no part of a run's allocation. It may block."""
        key = self.key(nbytes)
        self.make_room(key.nbytes)
        return self.lend(key, self._pool.take_to_lend(key))

    def end_loan(self, key: Key, memory: Any) -> None:
        if not self._closed:
            self._dropped.append((key, memory))

    def as_cuda(self, handle: Any, offset: int, shape: Shape, dtype: np.dtype[Any]) -> CudaArray:
        """An array in a lent block, or with no `handle` an empty one."""
        loan = handle and loan_of(handle)
        return CudaArray(self.gpu, loan.block.address + offset if loan else 0, shape, dtype, loan)

    def note_joined(self, handle: Any) -> None:
        """The results of several jobs lie in this lent block, so any one of them keeps it all."""
        self._joined[loan_of(handle)] = handle.size

    def may_join(self) -> bool:
        """Whether one more block may be shared so. Past the bound, each result gets a block of its own."""
        return sum(self._joined.copy().values()) < _JOINED_BYTES

    def collect(self) -> Block | None:
        """Shelve the blocks that CUDA is done with. Gives the oldest of the rest."""
        with self._lock:
            while self._dropped:
                self._busy.append(self._dropped.popleft())
                self._busy_bytes += self._busy[-1][0].nbytes
                # The sooner it is asked, the less of CUDA's later work it waits for.
                block_of(self._busy[-1][1]).is_busy()
            while self._busy:
                key, memory = self._busy[0]
                if block_of(memory).is_busy():
                    return block_of(memory)
                self._busy.popleft()
                self._busy_bytes -= key.nbytes
                self._pool.adopt(key, memory)
        return None

    def make_room(self, nbytes: int) -> None:
        """Before `nbytes` are taken from the pool. It may wait for CUDA."""
        while oldest := self.collect():
            few = self._busy_bytes <= _BUSY_BYTES or len(self._busy) <= _BUSY_BLOCKS
            if few and self._pool.settled().nbytes + self._busy_bytes + nbytes <= self._pool.limit:
                break
            with long_wait():
                oldest.wait()

    def close(self) -> None:
        """Each block waits for CUDA as it is freed."""
        self._closed = True
        with self._lock:
            gone = self._dropped, self._busy
            self._dropped, self._busy, self._busy_bytes = deque(), deque(), 0
        del gone
