"""The only module that uses pyopencl's private names. Where one is missing, the public call stands in."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import pyopencl as cl
import pyopencl.array as cla

from clflow.runtime.opencl.caches import can_cache

_pyopencl: Any = cl
_extension: Any = getattr(cl, "_cl", None)
_QUICK_ARRAYS = {"_fast", "_size", "_context", "_queue"} <= inspect.signature(cla.Array).parameters.keys()


def _write(queue: Any, buffer: Any, array: Any, offset: int, waits: Any, blocking: bool) -> cl.Event:
    return cl.enqueue_copy(queue, buffer, array, dst_offset=offset, wait_for=waits, is_blocking=blocking)


def _read(queue: Any, buffer: Any, array: Any, offset: int, waits: Any, blocking: bool) -> cl.Event:
    return cl.enqueue_copy(queue, array, buffer, src_offset=offset, wait_for=waits, is_blocking=blocking)


# The checks with which `enqueue_copy` works out what is meant take a twentieth of the host's time for a frame.
write_buffer: Callable[..., cl.Event] = getattr(_extension, "_enqueue_write_buffer", _write)
read_buffer: Callable[..., cl.Event] = getattr(_extension, "_enqueue_read_buffer", _read)


def extension_path() -> str:
    """The library that is linked to the OpenCL loader."""
    return inspect.getfile(_extension)


def new_program(context: cl.Context, *origin: Any) -> Any:
    """From a source, or from devices and their binaries.

    The public class warns about every log that a driver writes, and its binary cache holds the GIL.
    """
    bare: Any = getattr(cl, "_Program", None)
    return (bare if hasattr(bare, "_build") else cl.Program)(context, *origin)


def build(program: Any, options: str, device: cl.Device) -> None:
    if isinstance(program, cl.Program):
        program.build(options, [device])
    else:
        program._build(options=options.encode(), devices=[device])


def new_kernel(program: Any, name: str) -> cl.Kernel:
    """Making a kernel opens a database in the user's cache, which may be read-only, locked or corrupt."""
    if not can_cache("pytools"):
        _pyopencl._PYOPENCL_NO_CACHE = True
    try:
        return cl.Kernel(program, name)
    except cl.Error:
        raise
    except Exception:
        _pyopencl._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, name)


def number_setter(kernel: cl.Kernel) -> Callable[[int, Any], None]:
    """The public `set_arg` takes 20 microseconds to recognise a number."""
    return getattr(kernel, "_set_arg_buf", kernel.set_arg)


def new_array(
    queue: cl.CommandQueue, data: Any, shape: Any, dtype: Any, strides: Any, size: int, offset: int
) -> cla.Array:
    """The public constructor checks the shape with numpy, which takes as long as the rest of a small run."""
    if not _QUICK_ARRAYS:
        return cla.Array(queue, shape, dtype, data=data, strides=strides, offset=offset)
    known: dict[str, Any] = {"_fast": True, "_size": size, "_context": queue.context, "_queue": queue}
    return cla.Array(None, shape, dtype, data=data, strides=strides, offset=offset, **known)
