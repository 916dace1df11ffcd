"""Turns whatever a caller passes as inputs and targets into signatures and memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from clflow.errors import InputError
from clflow.frame import Frame, unpack
from clflow.inputs import Input
from clflow.ir.frame_formats import YUV_FORMATS
from clflow.ir.signature import Signature, reach
from clflow.ir.tensor import Array, dense_strides
from clflow.planner.parts import Destination
from clflow.runtime.cuda import layout
from clflow.runtime.cuda.foreign import Borrowed
from clflow.runtime.opencl.memory import DeviceArray, Image, image_dtype, is_buffer, is_read_only, root_of
from clflow.sources import clips
from clflow.sources.file_bytes import is_cell
from clflow.util import tensors
from clflow.util.spelling import suggestion
from clflow.util.workers import before_slow_work

_BYTE = np.dtype("uint8")
# A longer Python list takes too long to convert on an event loop.
_QUICK_NUMBERS = 64
# A NamedTuple's own constructor is a Python function, which shows in a list of a thousand small arrays.
_new, _DENSE = tuple.__new__, Signature((), _BYTE)[2:]


class OnDevice(NamedTuple):
    """`start` and `stop` are the bytes in use of a buffer; `owner` is what the caller passed."""

    memory: Any
    start: int
    stop: int
    owner: Any


class Bound(NamedTuple):
    """By the signature's place, `data` is the bytes that the array spans, a list of arrays, OnDevice or FromCuda."""

    signature: Signature
    data: Any


def named(inputs: Any, specs: Mapping[str, Input]) -> Mapping[str, Any]:
    if type(inputs) is np.ndarray or not (type(inputs) is dict or isinstance(inputs, Mapping)) or is_cell(inputs):
        if len(specs) != 1:
            raise InputError(f"the pipeline has several inputs, so pass a dict with {', '.join(specs)}")
        return dict.fromkeys(specs, inputs)
    if inputs.keys() != specs.keys():
        for name in inputs:
            if name not in specs:
                hint = suggestion(str(name), specs) or f"; it takes {', '.join(specs)}"
                raise InputError(f"the pipeline has no input {name!r}{hint}")
        raise InputError(f"input {next(name for name in specs if name not in inputs)!r} is missing")
    return inputs


def _is_set_of_boxes(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return not item or isinstance(item[0], list | tuple) or len(getattr(item[0], "shape", ())) == 1
    shape = tuple(getattr(item, "shape", ()))
    return len(shape) >= 2 or shape == (0,)


def is_batch(value: Any, spec: Input, holds_boxes: bool) -> bool:
    """A list of arrays or frames is a batch. Nested lists of numbers, and lists of single boxes, are arrays."""
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], int | float | np.generic):
        return False
    if holds_boxes:
        return any(map(_is_set_of_boxes, value))
    return clips.are_clips(value, spec) or not (isinstance(value[0], list | tuple) or clips.is_clip(value, spec))


def bind(value: Any, spec: Input) -> Bound:
    if type(value) is not np.ndarray:
        if isinstance(value, Frame):
            if layout.is_in_cuda(value):
                return Bound(*layout.frame_input(value, spec))
            signature, arrays = unpack(value, spec.format)
            return Bound(signature, arrays[0].view(_BYTE) if signature.place == "host" else arrays)
        if isinstance(value, DeviceArray | Image):
            return _bind_device(value)
        if type(value) is Borrowed:
            return Bound(*layout.array_input(value, spec))
        value = _as_array(value, spec)
    dtype = value.dtype
    if dtype.hasobject or not dtype.itemsize:
        raise InputError(f"dtype {dtype} is not supported: elements must be plain data of 1, 2, 4 or 8 bytes")
    if value.flags.c_contiguous and dtype.isnative:
        flat = value.ravel()
        signature = _new(Signature, (value.shape, dtype, *_DENSE))
        return _new(Bound, (signature, flat if dtype is _BYTE else flat.view(_BYTE)))
    if not dtype.isnative or spec.image or spec.format in YUV_FORMATS or any(s % dtype.itemsize for s in value.strides):
        return Bound(Signature(value.shape, dtype.newbyteorder("="), None, "parts"), [value])
    # The kernel follows the strides, so a transposed or reversed view moves at the speed of a plain copy.
    strides = _element_strides(value)
    lowest = value[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in strides)].reshape(1).view(_BYTE)
    span = np.lib.stride_tricks.as_strided(lowest, (reach(value.shape, strides)[1] * dtype.itemsize,), (1,))
    return Bound(Signature(value.shape, dtype, strides), span)


def _element_strides(array: Any) -> tuple[int, ...]:
    """The stride of an axis of one element is arbitrary, so it is given the one that C order would have."""
    own = zip(array.shape, array.strides, dense_strides(array.shape))
    return tuple(stride // array.dtype.itemsize if size > 1 else dense for size, stride, dense in own)


def _as_array(value: Any, spec: Input) -> Array:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:
        if isinstance(value, list | tuple | int | float):
            if isinstance(value, list | tuple) and not value:
                raise ValueError("the list is empty")
            if isinstance(value, list | tuple) and (len(value) > _QUICK_NUMBERS or np.ndim(value[0]) > 1):
                before_slow_work()
            return np.asarray(value, spec.dtype)
        if tensors.is_tensor(value):
            return tensors.as_array(value)
        # Such an object may compute or load its values.
        before_slow_work()
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return np.asarray(value)
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(memoryview(value))
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError, OSError) as error:
        raise InputError(f"cannot read {type(value).__name__} as an array: {error}") from None


def boxes_array(value: Any, spec: Input) -> Array:
    """A private copy on the host, where the way back is worked out from it."""
    if isinstance(value, list | tuple) and not value:
        value = np.empty(0, spec.dtype)
    boxes = np.array(_as_array(value, spec), order="C")
    return boxes.reshape(0, 4) if boxes.shape == (0,) else boxes


def _bind_device(value: Any) -> Bound:
    if isinstance(value, Image):
        signature = Signature((value.height, value.width, 4), image_dtype(value), None, "image")
        return Bound(signature, OnDevice(value, 0, 1, value))
    itemsize, memory = value.dtype.itemsize, value.base_data
    if value.size and not is_buffer(memory):
        raise InputError("a device array must be backed by an OpenCL buffer, not by shared virtual memory")
    if not value.dtype.isnative or any(number % itemsize for number in (value.offset, *value.strides)):
        raise InputError("a device array must be in native byte order, with aligned elements")
    shape, strides = tuple(map(int, value.shape)), tuple(map(int, _element_strides(value)))
    above, length = reach(shape, strides)
    start = int(value.offset) - above * itemsize
    if length and not 0 <= start <= memory.size - length * itemsize:
        raise InputError("the device array reaches outside its buffer")
    strided = None if strides == dense_strides(shape) else strides
    signature = Signature(shape, value.dtype, strided, "buffer", None, start != 0, start % 16 == 0)
    return Bound(signature, OnDevice(memory, start, start + length * itemsize, value))


def _overlap(a: OnDevice, b: OnDevice) -> bool:
    if a.memory is None or b.memory is None:
        return False
    (root_a, shift_a), (root_b, shift_b) = root_of(a.memory), root_of(b.memory)
    return root_a == root_b and a.start + shift_a < b.stop + shift_b and b.start + shift_b < a.stop + shift_a


def repeats_elements(signature: Signature) -> bool:
    extent = 1
    for stride, size in sorted((abs(s), n) for s, n in zip(signature.strides or (), signature.shape) if n > 1):
        if stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def bind_targets(
    out: Mapping[str, Any], inputs: Mapping[str, Bound]
) -> tuple[tuple[Destination, ...], dict[str, OnDevice]]:
    """`out` holds pyopencl arrays and images."""
    destinations = []
    targets: dict[str, OnDevice] = {}
    for name, value in out.items():
        try:
            target = _bind_device(value)
            signature, place = target.signature, target.data
            if repeats_elements(signature):
                raise InputError("its strides make several elements share one place")
            if place.memory is not None and is_read_only(place.memory):
                raise InputError("it was made read-only")
            for other, taken in targets.items():
                if _overlap(taken, place) and (signature.strides is None or taken[:2] == place[:2]):
                    raise InputError(f"it shares memory with out {other!r}")
        except InputError as error:
            raise InputError(f"out {name!r}: {error}") from None
        shared = [
            key for key, bound in inputs.items() if isinstance(bound.data, OnDevice) and _overlap(bound.data, place)
        ]
        same = [key for key in shared if inputs[key].signature == signature and inputs[key].data[:2] == place[:2]]
        destinations.append(Destination(name, signature, tuple(shared), same[0] if same else None))
        targets[name] = place
    return tuple(destinations), targets
