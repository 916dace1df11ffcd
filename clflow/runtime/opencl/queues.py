"""Queues, the copies that go on them, and events."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import pyopencl as cl

from clflow.errors import DeviceError
from clflow.ir.tensor import Array
from clflow.planner.parts import ImageShape
from clflow.runtime.opencl import private

# For an event's `get_info`: positive until the command is over, then 0, or negative if it failed.
STATUS = cl.event_info.COMMAND_EXECUTION_STATUS

Waits = list[cl.Event] | None


class Rectangle(NamedTuple):
    """Bytes that have the same place in an array and in a buffer. Each field counts bytes, then rows, then slices."""

    origin: tuple[int, int, int]
    region: tuple[int, int, int]
    # The bytes from one row to the next, and from one slice to the next.
    pitches: tuple[int, int]


class Write(NamedTuple):
    """`rows` rows of `width` bytes, `pitch` apart in `array`. They go from a buffer's `offset`, `gap` apart."""

    array: Array
    offset: int
    width: int
    rows: int = 1
    pitch: int = 0
    gap: int = 0


def new_queue(context: cl.Context, device: cl.Device, profile: bool = False) -> cl.CommandQueue:
    properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profile else 0
    return cl.CommandQueue(context, device, properties)


def mark(queue: cl.CommandQueue, waits: Waits = None) -> cl.Event:
    """An event that completes once `waits` have, or else everything now on the queue."""
    event = cl.enqueue_marker(queue, waits)
    queue.flush()
    return event


def write(queue: cl.CommandQueue, buffer: Any, part: Write, waits: Waits) -> cl.Event:
    array, offset, width, rows, pitch, gap = part
    if rows == 1 or pitch == width:
        return private.write_buffer(queue, buffer, array[: rows * width], offset, waits, False)
    row, column = divmod(offset, width + gap)
    places: dict[str, Any] = {"buffer_origin": (column, row), "host_origin": (0, 0), "region": (width, rows)}
    places |= {"buffer_pitches": (width + gap,), "host_pitches": (pitch,)}
    return cl.enqueue_copy(queue, buffer, array, is_blocking=False, wait_for=waits, **places)


def write_rectangle(queue: cl.CommandQueue, buffer: Any, array: Array, part: Rectangle, waits: Waits) -> cl.Event:
    places: dict[str, Any] = {"buffer_origin": part.origin, "host_origin": part.origin, "region": part.region}
    places |= {"buffer_pitches": part.pitches, "host_pitches": part.pitches}
    return cl.enqueue_copy(queue, buffer, array, is_blocking=False, wait_for=waits, **places)


def write_image(queue: cl.CommandQueue, image: Any, array: Array, shape: ImageShape, waits: Waits) -> cl.Event:
    region = (shape.width, shape.height)
    return cl.enqueue_copy(queue, image, array, origin=(0, 0), region=region, is_blocking=False, wait_for=waits)


def read_image(queue: cl.CommandQueue, image: Any, array: Array, shape: ImageShape, waits: Waits) -> cl.Event:
    region = (shape.width, shape.height)
    return cl.enqueue_copy(queue, array, image, origin=(0, 0), region=region, is_blocking=False, wait_for=waits)


def copy_image(queue: cl.CommandQueue, source: Any, to: Any, row: int, shape: ImageShape, waits: Waits) -> cl.Event:
    region = (shape.width, shape.height)
    return cl.enqueue_copy(queue, to, source, src_origin=(0, 0), dest_origin=(0, row), region=region, wait_for=waits)


def copy_buffer(
    queue: cl.CommandQueue, source: Any, to: Any, offset: int, nbytes: int, waits: Waits, start: int = 0
) -> cl.Event:
    return cl.enqueue_copy(queue, to, source, byte_count=nbytes, src_offset=start, dst_offset=offset, wait_for=waits)


def context_of(event: cl.Event) -> Any:
    return event.get_info(cl.event_info.CONTEXT)


def still_pending(events: Iterable[cl.Event]) -> list[cl.Event]:
    """Those not over yet, with their queues flushed. Runtimes may hang on a failed event, so one is refused."""
    pending = []
    for event in events:
        status = event.command_execution_status
        if status < 0:
            raise DeviceError(f"an event that the run waits for has failed, with status {status}")
        if status != cl.command_execution_status.COMPLETE:
            pending.append(event)
    for queue in {event.command_queue for event in pending if event.command_type != cl.command_type.USER}:
        queue.flush()
    return pending
