"""`out=` targets that OpenCL does not own: arrays on the host, and CUDA arrays.

Each is filled by one copy after the run. So it may have any strides and overlap the inputs, and a run that fails leaves
it as it was.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from clflow.errors import InputError
from clflow.ir.signature import Signature
from clflow.ir.tensor import Array, dense_strides
from clflow.pipeline.model import Pipeline, wiring
from clflow.runtime.cuda.driver import Copy
from clflow.runtime.cuda.foreign import Borrowed
from clflow.runtime.cuda.layout import Packing, signature_of
from clflow.runtime.execution.resources import Resources
from clflow.runtime.memory import copies as host_copies
from clflow.runtime.memory.binding import repeats_elements
from clflow.runtime.memory.device_pool import Key, coarse_class
from clflow.runtime.memory.shared_blocks import loan_of
from clflow.runtime.opencl.memory import DeviceArray, Image, strided_over
from clflow.util import tensors
from clflow.util.spelling import suggestion
from clflow.util.workers import long_wait

# Held from the last look at whether a job is cancelled until its copies are made, or queued in CUDA. So a cancelled
# job never undoes the work of a later one.
_host_lock, _cuda_lock = threading.Lock(), threading.Lock()


def _on_host(value: Any) -> Array:
    try:
        array = tensors.as_array(value) if tensors.is_tensor(value) else value
    except (TypeError, RuntimeError) as error:
        raise InputError(f"cannot write to the tensor: {error}") from None
    if not isinstance(array, np.ndarray):
        kinds = "a numpy array, a torch tensor, a CUDA array, or a pyopencl array or image"
        raise InputError(f"expected {kinds}, not {type(value).__name__}")
    if not array.flags.writeable:
        raise InputError("it is read-only")
    # With elements counted in bytes, as a field of a record may have any strides.
    if array.size and repeats_elements(Signature((*array.shape, array.itemsize), array.dtype, (*array.strides, 1))):
        raise InputError("its strides make several elements share one place")
    return np.asarray(array)


def _native(array: Array) -> np.dtype[Any]:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")


def _in_cuda(array: Borrowed) -> Borrowed:
    array.check()
    if array.is_read_only():
        raise InputError("it is read-only")
    if repeats_elements(signature_of(array.view, array.view.strides)):
        raise InputError("its strides make several elements share one place")
    return array


class ForeignTargets:
    """`others` are the targets that kernels can write themselves."""

    def __init__(self, out: Mapping[str, Any], pipeline: Pipeline) -> None:
        if not isinstance(out, Mapping):
            raise InputError(f"out is a dict from output names to arrays, not {type(out).__name__}")
        self._out, self.others = out, dict[str, Any]()
        self._host: dict[str, Array] = {}
        self.cuda: dict[str, Borrowed] = {}
        for name, value in out.items():
            try:
                if isinstance(value, DeviceArray | Image):
                    self.others[name] = value
                elif type(value) is Borrowed:
                    self.cuda[name] = _in_cuda(value)
                else:
                    self._host[name] = _on_host(value)
            except InputError as error:
                raise InputError(f"out {name!r}: {error}") from None
        if self._host:
            names = wiring(pipeline).outputs
            for name in self._host.keys() - names:
                raise InputError(f"out: the pipeline has no output {name!r}{suggestion(str(name), names)}")
        if self:
            self._check_apart()

    def __bool__(self) -> bool:
        return bool(self._host or self.cuda)

    def _check_apart(self) -> None:
        names = [*self._host, *self.cuda]
        for at, name in enumerate(names):
            for other in names[:at]:
                if name in self._host:
                    shared = np.shares_memory(self._host[name], self._host[other])
                else:
                    view = self.cuda[name].view
                    shared = (
                        other in self.cuda and 0 not in view.shape and view.address == self.cuda[other].view.address
                    )
                if shared:
                    raise InputError(f"out {name!r}: it shares memory with out {other!r}")

    def stand_ins(self, resources: Resources, on_device: bool) -> tuple[dict[str, DeviceArray], list[Any]]:
        """Device arrays for the run to write first, and the shared blocks among their buffers.

        A result that comes to the host anyway needs none.
        """
        arrays, shared, largest = {}, [], resources.target.max_allocation
        for name, array in self._host.items() if on_device else ():
            buffer = resources.new_lent(Key(coarse_class(array.nbytes, largest))) if array.size else None
            arrays[name] = strided_over(
                resources.user_queue, buffer, array.shape, _native(array), dense_strides(array.shape)
            )
        for name, target in self.cuda.items():
            view = target.view
            nbytes = math.prod(view.shape) * view.dtype.itemsize
            buffer = (
                resources.new_lent(resources.shared_blocks().key(coarse_class(nbytes, largest))) if nbytes else None
            )
            arrays[name] = strided_over(resources.user_queue, buffer, view.shape, view.dtype, Packing(view).strides)
            shared += [buffer] * bool(nbytes)
        return arrays, shared

    def fill(self, outputs: dict[str, Any], cancelled: Callable[[], bool]) -> None:
        """Copy the run's outputs to their targets, which take their places among the outputs. It blocks."""
        for name, array in self._host.items():
            result = outputs[name]
            if (result.dtype, result.shape) != (_native(array), array.shape):
                raise InputError(
                    f"out {name!r}: the output is {result.dtype}{list(result.shape)}, "
                    f"but the target is {array.dtype}{list(array.shape)}"
                )
        if self.cuda:
            self._fill_cuda(outputs, cancelled)
        for name, array in self._host.items():
            result = outputs[name].get() if isinstance(outputs[name], DeviceArray) else outputs[name]
            with _host_lock:
                if not cancelled():
                    host_copies.make([host_copies.Copy(array, result)], array.nbytes)
        outputs |= {name: self._out[name] for name in self._host}
        outputs |= {name: target.owner for name, target in self.cuda.items()}

    def _fill_cuda(self, outputs: Mapping[str, Any], cancelled: Callable[[], bool]) -> None:
        copies = []
        for name, target in self.cuda.items():
            for there, start, nbytes, rows, pitch, packed in Packing(target.view).copies():
                here = loan_of(outputs[name].base_data).block.address + start
                copies.append(Copy(here, there, nbytes, rows, packed, pitch))
        gpu = next(iter(self.cuda.values())).gpu
        try:
            with _cuda_lock:
                if not cancelled():
                    gpu.start_copies(copies)
        finally:
            with long_wait():
                gpu.finish_copies()
