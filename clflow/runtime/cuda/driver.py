"""Every call into the CUDA driver. Work goes in each GPU's primary context, which torch, CuPy and JAX use too."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from clflow.errors import DeviceError

# As CUDA counts versions. This one brought events that stand for a whole context.
_LEAST_VERSION = 12050
# And this one takes many copies in one call.
_BATCH_VERSION = 12080
_LARGEST_PITCH = (1 << 31) - 1
_OUT_OF_MEMORY, _NOT_READY = 2, 600

_lock = threading.Lock()
# Under the lock. A GPU stays open for as long as the process, as its results may.
_gpus: dict[int, Gpu] = {}


class Copy(NamedTuple):
    """`rows` rows of `nbytes` each, from one address on a GPU to another."""

    source: int
    target: int
    nbytes: int
    rows: int = 1
    source_pitch: int = 0
    target_pitch: int = 0


def _within_pitch(copy: Copy) -> list[Copy]:
    """The copy, or each of its rows if they lie too far apart for the driver."""
    source, target, nbytes, rows, source_pitch, target_pitch = copy
    if max(source_pitch, target_pitch) <= _LARGEST_PITCH:
        return [copy]
    return [Copy(source + row * source_pitch, target + row * target_pitch, nbytes) for row in range(rows)]


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import driver  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        raise DeviceError('sharing memory with CUDA needs cuda-bindings: pip install "clflow[cuda]"') from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"the CUDA driver could not be loaded: {error}") from None
    if status:
        raise DeviceError(f"the CUDA driver could not be started: {status.name}")
    if (version := driver.cuDriverGetVersion()[1]) < _LEAST_VERSION:
        raise DeviceError(
            f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}, but sharing memory needs 12.5 or later"
        )
    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(_bindings(), name)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise MemoryError("CUDA is out of memory")
    if status:
        raise DeviceError(f"CUDA's {name} failed: {status.name}")
    return values[0] if values else None


def index_of_uuid(uuid: bytes) -> int | None:
    """CUDA's number for a GPU, or None if it is hidden from CUDA."""
    for index in range(_call("cuDeviceGetCount")):
        if bytes(_call("cuDeviceGetUuid", _call("cuDeviceGet", index)).bytes) == uuid:
            return index
    return None


def index_of_address(address: int) -> int:
    ordinal = _bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_call("cuPointerGetAttribute", ordinal, address))


def open_gpu(index: int) -> Gpu:
    with _lock:
        if index not in _gpus:
            _gpus[index] = Gpu(index)
        return _gpus[index]


class Gpu:
    """Any thread may use it. All its copies go on one stream, whose handle is `stream`, and so keep their order."""

    def __init__(self, index: int) -> None:
        cuda = self._cuda = _bindings()
        self.index, self._entered = index, threading.local()
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))
        self._exportable = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._properties, self._access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        self._properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = self._exportable
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (self._properties, self._access):
            each.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = index
        with self.current():
            least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            # Memory is allocated in multiples of this.
            self.grain = int(_call("cuMemGetAllocationGranularity", self._properties, least))
            self._stream = _call("cuStreamCreate", int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(self._stream)
        self._takes_batches = _call("cuDriverGetVersion") >= _BATCH_VERSION

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """The thread's own context comes back after it. An inner block makes no call, as each lets go of the GIL."""
        if getattr(self._entered, "now", False):
            yield
            return
        _call("cuCtxPushCurrent", self._context)
        # In any other mode, a look at an event would spoil a graph that another thread is capturing.
        relaxed = self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = _call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            self._entered.now = True
            yield
        finally:
            self._entered.now = False
            self._cuda.cuThreadExchangeStreamCaptureMode(mode)
            self._cuda.cuCtxPopCurrent()

    def allocate(self, nbytes: int) -> tuple[int, int]:
        """The address of new memory, and a file descriptor for it, which is the caller's."""
        with self.current(), contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            handle = _call("cuMemCreate", nbytes, self._properties, 0)
            # The mapping and the descriptor each keep the memory alive.
            always.callback(self._cuda.cuMemRelease, handle)
            address = int(_call("cuMemAddressReserve", nbytes, self.grain, 0, 0))
            on_failure.callback(self._cuda.cuMemAddressFree, address, nbytes)
            _call("cuMemMap", address, nbytes, 0, handle, 0)
            on_failure.callback(self._cuda.cuMemUnmap, address, nbytes)
            _call("cuMemSetAccess", address, nbytes, [self._access], 1)
            descriptor = int(_call("cuMemExportToShareableHandle", handle, self._exportable, 0))
            on_failure.pop_all()
        return address, descriptor

    def free(self, address: int, nbytes: int) -> None:
        """It does not wait for work that uses the memory."""
        with self.current():
            _call("cuMemUnmap", address, nbytes)
            _call("cuMemAddressFree", address, nbytes)

    def new_event(self) -> Any:
        with self.current():
            return _call("cuEventCreate", int(self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def destroy_event(self, event: Any) -> None:
        with self.current():
            _call("cuEventDestroy", event)

    def record_all_streams(self, event: Any) -> None:
        """From now on, the event stands for all the work that is queued in the context at this moment."""
        with self.current():
            _call("cuCtxRecordEvent", self._context, event)

    def has_passed(self, event: Any) -> bool:
        with self.current():
            (status,) = self._cuda.cuEventQuery(event)
        if status and status != _NOT_READY:
            raise DeviceError(f"CUDA's cuEventQuery failed: {status.name}")
        return not status

    def wait(self, event: Any) -> None:
        with self.current():
            _call("cuEventSynchronize", event)

    def follow(self, stream: int) -> None:
        """Later copies wait for what is now on that stream. 1 is the legacy default stream, and 2 this thread's."""
        with self.current():
            event = self.new_event()
            try:
                _call("cuEventRecord", event, self._cuda.CUstream(stream))
                _call("cuStreamWaitEvent", self._stream, event, 0)
            finally:
                self.destroy_event(event)

    def start_copies(self, copies: Sequence[Copy]) -> None:
        """They may run in any order. Each call lets go of the GIL, so they go in one where the driver allows."""
        copies = [part for copy in copies for part in _within_pitch(copy)]
        with self.current():
            if len(copies) > 1 and self._takes_batches:
                _call("cuMemcpy3DBatchAsync", len(copies), [*map(self._batched, copies)], 0, self._stream)
                return
            for copy in copies:
                if copy.rows > 1:
                    _call("cuMemcpy2DAsync", self._rectangle(copy), self._stream)
                else:
                    _call("cuMemcpyAsync", copy.target, copy.source, copy.nbytes, self._stream)

    def _batched(self, copy: Copy) -> Any:
        cuda, each = self._cuda, self._cuda.CUDA_MEMCPY3D_BATCH_OP()
        each.srcAccessOrder = cuda.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        each.src.type = each.dst.type = cuda.CUmemcpy3DOperandType.CU_MEMCPY_OPERAND_TYPE_POINTER
        source, target, extent = each.src.op.ptr, each.dst.op.ptr, each.extent
        source.ptr, target.ptr = copy.source, copy.target
        extent.width, extent.height, extent.depth = copy.nbytes, copy.rows, 1
        if copy.rows > 1:
            source.rowLength, target.rowLength = copy.source_pitch, copy.target_pitch
        return each

    def _rectangle(self, copy: Copy) -> Any:
        rectangle = self._cuda.CUDA_MEMCPY2D()
        rectangle.srcMemoryType = rectangle.dstMemoryType = self._cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        rectangle.srcDevice, rectangle.srcPitch = copy.source, copy.source_pitch
        rectangle.dstDevice, rectangle.dstPitch = copy.target, copy.target_pitch
        rectangle.WidthInBytes, rectangle.Height = copy.nbytes, copy.rows
        return rectangle

    def finish_copies(self) -> None:
        with self.current():
            _call("cuStreamSynchronize", self._stream)

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        """It follows the work on the legacy default stream."""
        with self.current():
            _call("cuMemcpyDtoH", host_address, address, nbytes)
