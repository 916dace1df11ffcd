"""Makes buffers, images and pinned memory, and tells what a pyopencl array or image holds."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

from clflow.errors import InputError
from clflow.ir.signature import reach
from clflow.ir.tensor import Array, Shape, dense_strides
from clflow.planner.parts import ImageShape
from clflow.runtime.opencl import private

DeviceArray: TypeAlias = cla.Array
Image: TypeAlias = cl.Image

_FLAGS = cl.mem_flags
_CHANNEL_TYPES = {
    "float32": cl.channel_type.FLOAT,
    "float16": cl.channel_type.HALF_FLOAT,
    "uint8": cl.channel_type.UNORM_INT8,
}


def image_format(dtype: Any) -> cl.ImageFormat:
    return cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[dtype.name])


def new_image(context: cl.Context, shape: ImageShape) -> Any:
    return cl.create_image(context, _FLAGS.READ_WRITE, image_format(shape.dtype), (shape.width, shape.height))


def new_buffer(context: cl.Context, nbytes: int) -> cl.Buffer:
    return cl.Buffer(context, _FLAGS.READ_WRITE, nbytes)


def new_table(context: cl.Context, contents: Any) -> cl.Buffer:
    return cl.Buffer(context, _FLAGS.READ_ONLY | _FLAGS.COPY_HOST_PTR, hostbuf=contents)


def new_pinned(queue: cl.CommandQueue, nbytes: int) -> tuple[Array, cl.Buffer]:
    buffer = cl.Buffer(queue.context, _FLAGS.READ_WRITE | _FLAGS.ALLOC_HOST_PTR, nbytes)
    access: Any = cl.map_flags.READ | cl.map_flags.WRITE
    return cl.enqueue_map_buffer(queue, buffer, access, 0, (nbytes,), np.dtype(np.uint8))[0], buffer


def buffer_over(context: cl.Context, array: Array) -> cl.Buffer:
    return cl.Buffer(context, _FLAGS.READ_WRITE | _FLAGS.USE_HOST_PTR, hostbuf=array)


def read_only_buffer_at(context: cl.Context, address: int, nbytes: int) -> cl.Buffer:
    """It does not keep the memory alive."""
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    return cl.Buffer(context, _FLAGS.READ_ONLY | _FLAGS.USE_HOST_PTR, hostbuf=memory)


def works_in_place(queue: cl.CommandQueue, array: Array) -> bool:
    """Whether a buffer over this scrap of bytes is that very memory, both ways and with no map in between.

    OpenCL lets a driver work on a copy instead.
    """
    buffer, half = buffer_over(queue.context, array), array.size // 2
    for value in (1, 2):
        array[:half], array[half:] = value, 0
        cl.enqueue_copy(queue, buffer, buffer, byte_count=half, dst_offset=half).wait()
        if (array[: 2 * half] != value).any():
            return False
    return True


class _LentBuffer(cl.Buffer):
    """Its sub-buffers keep it alive, as not every driver counts them among its references."""

    __slots__ = ()

    def get_sub_region(self, *arguments: Any, **options: Any) -> Any:
        return self._holding_me(super().get_sub_region(*arguments, **options))

    def __getitem__(self, part: Any) -> Any:
        return self._holding_me(super().__getitem__(part))

    def _holding_me(self, part: Any) -> Any:
        part.clflow_keeps = self
        return part


def second_handle(memory: Any, keeps: object) -> Any:
    """Another Python object for the same buffer or image. `keeps` lives as long as it, or a part of it, does."""
    handle = type(memory).from_int_ptr(memory.int_ptr)
    if not isinstance(handle, cl.Image):
        handle.__class__ = _LentBuffer
    handle.clflow_keeps = keeps
    return handle


@functools.lru_cache(64)
def _dense_layout(shape: Shape, dtype: np.dtype[Any]) -> tuple[Shape, int]:
    return tuple(stride * dtype.itemsize for stride in dense_strides(shape)), math.prod(shape)


def array_over(
    queue: cl.CommandQueue, buffer: cl.Buffer, shape: Shape, dtype: np.dtype[Any], offset: int = 0
) -> cla.Array:
    return private.new_array(queue, buffer, shape, dtype, *_dense_layout(shape, dtype), offset)


def strided_over(
    queue: cl.CommandQueue, buffer: cl.Buffer | None, shape: Shape, dtype: np.dtype[Any], strides: Shape
) -> cla.Array:
    """`strides` are in elements, and the lowest element is the buffer's first. An empty array has no buffer."""
    steps = tuple(stride * dtype.itemsize for stride in strides)
    return cla.Array(queue, shape, dtype, data=buffer, offset=reach(shape, steps)[0], strides=steps)


def is_buffer(memory: Any) -> bool:
    return isinstance(memory, cl.MemoryObjectHolder)


def is_read_only(memory: Any) -> bool:
    return bool(memory.flags & _FLAGS.READ_ONLY)


def root_of(memory: Any) -> tuple[int, int]:
    """The handle of the allocation that `memory` lies in, and the byte at which it starts there."""
    parent = None if isinstance(memory, cl.Image) else memory.associated_memobject
    return (memory.int_ptr, 0) if parent is None else (parent.int_ptr, memory.offset)


def image_dtype(image: cl.Image) -> np.dtype[Any]:
    format = image.format
    if image.type == cl.mem_object_type.IMAGE2D and format.channel_order == cl.channel_order.RGBA:
        for name, channel_type in _CHANNEL_TYPES.items():
            if format.channel_data_type == channel_type:
                return np.dtype(name)
    raise InputError("an image must be two-dimensional RGBA, of FLOAT, HALF_FLOAT or UNORM_INT8")
