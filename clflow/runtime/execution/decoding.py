"""Makes pictures ready for a run: JPEGs as their bytes, where the device is to decode them, and the rest as pixels.

A long list goes in chunks, so that only a few pictures' pixels exist at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from clflow import jpeg
from clflow.errors import InputError, TooLargeError
from clflow.inputs import Input
from clflow.ir.signature import Signature
from clflow.ir.tensor import Array, Shape
from clflow.pipeline.decoded_pictures import takes_jpeg
from clflow.runtime.execution.arguments import hardware_frame, named
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.job import Item, Job, clear_frames
from clflow.runtime.execution.reading import read_many
from clflow.runtime.execution.resources import Resources
from clflow.runtime.memory import binding
from clflow.runtime.memory.binding import Bound
from clflow.sources import intake
from clflow.sources.file_bytes import FileBytes
from clflow.util.workers import before_slow_work, cores, long_wait, share_out

# The most that one chunk holds on the host, in items and in bytes of files or of pixels.
_CHUNK_ITEMS, _CHUNK_BYTES = 2048, 128 << 20
_BYTE = np.dtype("uint8")
_READ = intake.ENCODED | {Bound}
_new = tuple.__new__

# An item, and its values as they become bound.
_Work = tuple[Item, list[Any]]


def chunks(items: Sequence[Item], executor: Executor) -> Iterator[tuple[list[Item], int]]:
    """The items that are still wanted, ready for a run, and with each chunk how many are yet to come."""
    resources, decode = executor.resources, executor.settings.decode
    budget, start = min(_CHUNK_BYTES, resources.pool.limit // 8, max(resources.host.limit // 8, 16 << 20)), 0
    while start < len(items):
        works, taken = _read(items[start : start + _CHUNK_ITEMS], budget)
        start += taken
        if decode == "device" or (decode == "auto" and resources.target.kind != "cpu"):
            _leave_to_device(works, resources, decode)
        costs = [_pixel_bytes(work, resources) if {*map(type, work[1])} != {Bound} else 0 for work in works]
        while True:
            count = max(int(np.searchsorted(np.cumsum(costs), budget, "right")), 1) if any(costs) else len(works)
            ready = _decoded(works[:count], executor, any(costs[:count]))
            del works[:count], costs[:count]
            yield ready, len(works) + len(items) - start
            if not works:
                break


def _read(items: Sequence[Item], budget: int) -> tuple[list[_Work], int]:
    """Read paths, until the files pass the budget. Gives the items that were read, and how many were looked at."""
    works = [(item, [*(item.values or ())]) for item in items]
    wanted = [
        (number, at)
        for number, (_, values) in enumerate(works)
        for at, value in enumerate(values)
        if type(value) not in _READ and (type(value) is intake.PATH or intake.is_file_or_buffer(value))
    ]
    files = read_many([works[number][1][at] for number, at in wanted], budget) if wanted else []
    for (number, at), file in zip(wanted, files):
        item, values = works[number]
        if not isinstance(file, InputError):
            values[at] = file
        elif item.values:
            _reject(item, at, file)
    taken = len(items) if len(files) == len(wanted) else max(wanted[len(files)][0], 1)
    return [work for work in works[:taken] if work[0].values], taken


def _reject(item: Item, at: int, error: InputError) -> None:
    item.job.reject(item, named(error, item.job.traits.names[at]))


def _leave_to_device(works: Sequence[_Work], resources: Resources, decode: str) -> None:
    for at, spec in enumerate(works[0][0].job.traits.specs if works else ()):
        found = [values for item, values in works if type(values[at]) in intake.ENCODED and not item.on_host]
        if not (found and takes_jpeg(spec)):
            continue
        files = [values[at].data if type(values[at]) is FileBytes else values[at] for values in found]
        facts, supported = jpeg.read_headers(files)
        if decode == "auto" and supported.any():
            supported[supported] = jpeg.is_faster_on_device(resources.target, facts[supported])
        for values, data, row, is_supported in zip(found, files, facts.tolist(), supported.tolist()):
            if is_supported:
                # Each file starts on a 16-byte boundary.
                fields = ((len(data) + 15 & -16,), _BYTE, None, "host", None, False, True, 1, tuple(row))
                values[at] = _new(Bound, (_new(Signature, fields), data))


def _pixel_bytes(work: _Work, resources: Resources) -> int:
    """What an item's pictures will take once decoded, by their headers. It is 0 only if none is left to decode."""
    before_slow_work()
    (item, values), total = work, 0
    for at, value in enumerate(values):
        if type(value) is not Bound and item.values:
            nbytes, limit = 0, resources.pool.limit
            try:
                nbytes = intake.decoded_bytes(value, item.job.traits.specs[at])
            except InputError as error:
                # Decoding gives the same error, and in the list's order.
                clear_frames(error)
            if nbytes > limit:
                _reject(
                    item, at, TooLargeError(f"its pixels would take {nbytes:,} bytes, but memory_limit is {limit:,}")
                )
            else:
                total += nbytes + 1
    return total


def decode(job: Job, value: Any, spec: Input, executor: Executor) -> Bound:
    """One picture, decoded on this thread into memory that the device reads and that is used again."""

    def new_pixels(shape: Shape) -> Array:
        return executor.resources.host.take(math.prod(shape), for_input=True).reshape(shape)

    pixels, orientation = intake.decoded(value, spec, new_pixels)
    signature, data = bound = binding.bind(pixels, spec)
    if signature.place == "cuda" and type(data) is list:
        return hardware_frame(job, bound, [executor])
    return Bound(signature if orientation == 1 else signature._replace(orientation=orientation), data)


def _decoded(works: Sequence[_Work], executor: Executor, on_host: bool) -> list[Item]:
    failures: dict[int, InputError] = {}

    def decode_item(number: int) -> None:
        item, values = works[number]
        job = item.job
        for at, value in enumerate(values):
            # Items begin in order, so the first that fails in a list is always among those that are tried.
            if type(value) is not Bound and item.values and not (failures and job.is_list and not job.skips):
                try:
                    values[at] = decode(job, value, job.traits.specs[at], executor)
                except InputError as error:
                    failures[number] = named(error, job.traits.names[at])
                    return

    if on_host:
        numbers = [number for number, (_, values) in enumerate(works) if {*map(type, values)} != {Bound}]
        with long_wait():
            share_out([partial(decode_item, number) for number in numbers], cores())
        for number in sorted(failures):
            works[number][0].job.reject(works[number][0], failures.pop(number))
    ready = []
    for item, values in works:
        if item.values:
            item.signatures, item.data = zip(*values)
            ready.append(item)
    return ready
