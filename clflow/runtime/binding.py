"""Turns whatever a caller passes as inputs and targets into signatures and memory."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from clflow.errors import InputError
from clflow.frame import Frame, unpack
from clflow.graph import suggestion
from clflow.inputs import Input
from clflow.patience import Patience, TooSlow
from clflow.planner.plan import Destination
from clflow.signature import YUV_FORMATS, Signature, reach
from clflow.tensor import Array, dense_strides

_IMAGE_DTYPES: dict[int, str] = {
    cl.channel_type.FLOAT: "float32",
    cl.channel_type.HALF_FLOAT: "float16",
    cl.channel_type.UNORM_INT8: "uint8",
}
_BYTE = np.dtype("uint8")


class OnDevice(NamedTuple):
    """`start` and `stop` are the bytes in use of a buffer; `owner` is what the caller passed."""

    memory: Any
    start: int
    stop: int
    owner: Any


class Bound(NamedTuple):
    """By the signature's place, `data` is the bytes that the array spans, a list of arrays, or OnDevice."""

    signature: Signature
    data: Any


def named(inputs: Any, specs: Mapping[str, Input]) -> Mapping[str, Any]:
    if type(inputs) is np.ndarray or not (type(inputs) is dict or isinstance(inputs, Mapping)):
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
    return len(shape) == 2 or shape == (0,)


def is_batch(value: Any, holds_boxes: bool) -> bool:
    """A list of arrays or frames is a batch. Nested lists of numbers, and lists of single boxes, are arrays."""
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], int | float | np.generic):
        return False
    if holds_boxes:
        return any(map(_is_set_of_boxes, value))
    return not isinstance(value[0], list | tuple)


def bytes_of(contiguous: Array) -> Array:
    flat = contiguous.ravel()
    return flat if flat.dtype is _BYTE else flat.view(_BYTE)


def bind(value: Any, spec: Input, patience: Patience) -> Bound:
    if type(value) is not np.ndarray:
        if "av" in sys.modules and isinstance(value, sys.modules["av"].VideoFrame):
            from clflow.sources import as_frame

            value = as_frame(value)
        if isinstance(value, Frame):
            signature, arrays = unpack(value, spec.format)
            if signature is not None:
                return Bound(signature, arrays if signature.place == "parts" else arrays[0].view(_BYTE))
            value = arrays[0]
        elif isinstance(value, cla.Array | cl.Image):
            return _bind_device(value)
        else:
            value = _as_array(value, spec, patience)
    dtype = value.dtype
    if dtype.hasobject or not dtype.itemsize:
        raise InputError(f"dtype {dtype} is not supported: elements must be plain data of 1, 2, 4 or 8 bytes")
    if value.flags.c_contiguous and dtype.isnative:
        return Bound(Signature(value.shape, dtype), bytes_of(value))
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


def _as_array(value: Any, spec: Input, patience: Patience) -> Array:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if patience is Patience.NONE:
        # A picture may have to be decoded, or a list walked.
        raise TooSlow(Patience.COPY)
    try:
        if isinstance(value, list | tuple | int | float):
            if isinstance(value, list | tuple) and not value:
                raise ValueError("the list is empty")
            return np.asarray(value, spec.dtype)
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            return np.asarray(value)
        return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(memoryview(value))
    except (TypeError, ValueError, RuntimeError, BufferError, OverflowError, OSError) as error:
        raise InputError(f"cannot read {type(value).__name__} as an array: {error}") from None


def boxes_array(value: Any, spec: Input, patience: Patience) -> Array:
    """A private copy on the host, where the taps and the way back are worked out from it."""
    if isinstance(value, cla.Array):
        if patience is Patience.NONE:
            raise TooSlow(Patience.COPY)
        value = value.get()
    if isinstance(value, list | tuple) and not value:
        value = np.empty(0, spec.dtype)
    boxes = np.array(_as_array(value, spec, patience), order="C")
    return boxes.reshape(0, 4) if boxes.shape == (0,) else boxes


def _bind_device(value: Any) -> Bound:
    if isinstance(value, cl.Image):
        format = value.format
        dtype = _IMAGE_DTYPES.get(format.channel_data_type)
        if value.type != cl.mem_object_type.IMAGE2D or format.channel_order != cl.channel_order.RGBA or dtype is None:
            raise InputError("an image must be two-dimensional RGBA, of FLOAT, HALF_FLOAT or UNORM_INT8")
        return Bound(
            Signature((value.height, value.width, 4), np.dtype(dtype), None, "image"),
            OnDevice(value, 0, 1, value),
        )
    itemsize, memory = value.dtype.itemsize, value.base_data
    if value.size and not isinstance(memory, cl.MemoryObjectHolder):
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


def root_of(memory: Any) -> tuple[int, int]:
    """The handle of the allocation that `memory` lies in, and the byte at which it starts there."""
    parent = None if isinstance(memory, cl.Image) else memory.associated_memobject
    return (memory.int_ptr, 0) if parent is None else (parent.int_ptr, memory.offset)


def _repeats_elements(signature: Signature) -> bool:
    extent = 1
    for stride, size in sorted((abs(s), n) for s, n in zip(signature.strides or (), signature.shape) if n > 1):
        if stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def bind_targets(
    out: Mapping[str, Any], inputs: Mapping[str, Bound]
) -> tuple[tuple[Destination, ...], dict[str, OnDevice]]:
    if not isinstance(out, Mapping):
        raise InputError(f"out is a dict from output names to device arrays or images, not {type(out).__name__}")
    destinations = []
    targets: dict[str, OnDevice] = {}
    for name, value in out.items():
        try:
            if not isinstance(value, cla.Array | cl.Image):
                raise InputError(f"expected a pyopencl array or image, not {type(value).__name__}")
            signature, place = _bind_device(value)
            if _repeats_elements(signature):
                raise InputError("its strides make several elements share one place")
            if place.memory is not None and place.memory.flags & cl.mem_flags.READ_ONLY:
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
