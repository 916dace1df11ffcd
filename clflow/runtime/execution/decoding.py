"""Makes pictures ready for a run: JPEGs as their bytes, where the device is to decode them, and the rest as pixels.

A long list goes in chunks, so that only a few pictures' pixels exist at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from clflow import jpeg
from clflow.errors import InputError, TooLargeError
from clflow.inputs import Input
from clflow.ir.signature import Signature
from clflow.ir.tensor import Array, Shape
from clflow.pipeline.decoded_pictures import takes_jpeg
from clflow.planner.grouping import ANY_JPEG
from clflow.runtime.execution.arguments import hardware_frame, named
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.resources import Resources
from clflow.runtime.memory import binding
from clflow.runtime.memory.binding import Bound
from clflow.runtime.tracebacks import without_traceback
from clflow.sources import intake
from clflow.sources.file_bytes import FileBytes
from clflow.sources.file_lists import read_many
from clflow.util.workers import before_slow_work, cores, long_wait, share_out

# The most that one chunk holds on the host, in items and in bytes of files or of pixels.
_CHUNK_ITEMS, _CHUNK_BYTES = 2048, 128 << 20
_FILES = frozenset({bytes, np.ndarray})


class _Chunk:
    """Some items, and all their values in one list, so that a long list of files takes no object for each.

    A value is ready for a run once it has a signature, and is then replaced by its data.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        # A cancel may take an item's values away at any moment.
        rows = [item.values for item in items]
        self.items = [*itertools.compress(items, rows)]
        self.values: list[Any] = [value for row in rows if row for value in row]
        self.width = len(items[0].job.traits.names)
        self.signatures: list[Signature | None] = [None] * len(self.values)
        for item in self.items:
            item.headers = b""
        for place, value in enumerate(self.values):
            if type(value) is Bound:
                self.signatures[place], self.values[place] = value

    def unready(self) -> list[int]:
        return [place for place, signature in enumerate(self.signatures) if signature is None]

    def reject(self, place: int, error: InputError) -> None:
        if (item := self.items[place // self.width]).values:
            item.job.reject(item, named(error, item.job.traits.names[place % self.width]))

    def drop(self, start: int, stop: int) -> None:
        cut = slice(start * self.width, stop * self.width)
        del self.items[start:stop], self.values[cut], self.signatures[cut]

    def take(self, count: int) -> list[Item]:
        """Takes out the first items, whose values must be ready. Gives those that are still wanted."""
        ready, shared = [], cast(Any, ())
        rows = (zip(*[iter(each)] * self.width) for each in (self.signatures, self.values))
        for item, signatures, data in zip(self.items[:count], *rows):
            if item.values:
                item.signatures = shared = shared if signatures == shared else signatures
                item.data = data
                ready.append(item)
        self.drop(0, count)
        return ready


def chunks(items: Sequence[Item], executor: Executor) -> Iterator[tuple[list[Item], int]]:
    """The items that are still wanted, ready for a run, and with each chunk how many are yet to come."""
    resources, decode = executor.resources, executor.settings.decode
    budget, left = min(_CHUNK_BYTES, resources.pool.limit // 8, max(resources.host.limit // 8, 16 << 20)), items
    on_device = decode == "device" or (decode == "auto" and resources.target.kind != "cpu")
    new_block = resources.host.take if on_device and resources.across_bus else None
    while left:
        chunk = _Chunk(left[:_CHUNK_ITEMS])
        left = [*_read(chunk, budget, new_block), *left[_CHUNK_ITEMS:]]
        if chunk.items and on_device:
            _leave_to_device(chunk, resources, decode)
        costs = [0] * len(chunk.items)
        for place in chunk.unready():
            costs[place // chunk.width] += _pixel_bytes(chunk, place, resources)
        while True:
            count = max(int(np.searchsorted(np.cumsum(costs), budget, "right")), 1) if any(costs) else len(costs)
            if any(costs[:count]):
                _decode_first(chunk, count, executor)
            del costs[:count]
            yield chunk.take(count), len(costs) + len(left)
            if not costs:
                break


def _read(chunk: _Chunk, budget: int, new_block: Callable[[int], Array] | None) -> list[Item]:
    """Read paths, until the files pass the budget. Takes out the items that were not reached, and gives them."""
    values = chunk.values
    wanted = [
        place
        for place in (chunk.unready() if {*map(type, values)} - intake.ENCODED else ())
        if (kind := type(values[place])) is intake.PATH
        or (kind not in intake.ENCODED and intake.is_file_or_buffer(values[place]))
    ]
    files = read_many([values[place] for place in wanted], budget, new_block) if wanted else []
    for place, file in zip(wanted, files):
        values[place] = file
        if isinstance(file, InputError):
            chunk.reject(place, file)
    taken = len(chunk.items) if len(files) == len(wanted) else max(wanted[len(files)] // chunk.width, 1)
    later = chunk.items[taken:]
    chunk.drop(taken, len(chunk.items))
    return later


def _bytes_of(value: Any) -> bytes:
    return value.data if type(value) is FileBytes else b""


def _leave_to_device(chunk: _Chunk, resources: Resources, decode: str) -> None:
    values, signatures = chunk.values, chunk.signatures
    for at, spec in enumerate(chunk.items[0].job.traits.specs):
        if not takes_jpeg(spec):
            continue
        places = range(at, len(values), chunk.width)
        files = [
            b"" if item.on_host or signature else value if type(value) in _FILES else _bytes_of(value)
            for item, signature, value in zip(chunk.items, signatures[at :: chunk.width], values[at :: chunk.width])
        ]
        rows = jpeg.read_headers(files)
        if decode == "device" or jpeg.is_faster_on_device(resources.target, [*filter(None, rows)]):
            for item, place, data, row in zip(chunk.items, places, files, rows):
                if row:
                    item.headers += row
                    signatures[place], values[place] = ANY_JPEG, data


def _pixel_bytes(chunk: _Chunk, place: int, resources: Resources) -> int:
    """What a picture will take once decoded, by its header. It is 0 only if the picture is not wanted."""
    before_slow_work()
    item, nbytes, limit = chunk.items[place // chunk.width], 0, resources.pool.limit
    if values := item.values:
        if type(file := chunk.values[place]) is np.ndarray:
            # It was read for the device, which does not take it after all.
            chunk.values[place] = FileBytes(file.tobytes(), str(values[place % chunk.width]))
        try:
            spec = item.job.traits.specs[place % chunk.width]
            chunk.values[place], nbytes = intake.measured(chunk.values[place], spec)
        except InputError as error:
            # Decoding gives the same error, and in the list's order.
            without_traceback(error)
    if nbytes > limit:
        chunk.reject(place, TooLargeError(f"its pixels would take {nbytes:,} bytes, but memory_limit is {limit:,}"))
    return nbytes + 1 if item.values else 0


def decode(job: Job, value: Any, spec: Input, executor: Executor) -> Bound:
    """One picture, decoded on this thread into memory that the device reads and that is used again."""

    def new_pixels(shape: Shape) -> Array:
        return executor.resources.host.take(math.prod(shape), for_input=True).reshape(shape)

    pixels, orientation = intake.decoded(value, spec, new_pixels)
    signature, data = bound = binding.bind(pixels, spec)
    if signature.place == "cuda" and type(data) is list:
        return hardware_frame(job, bound, [executor])
    return Bound(signature if orientation == 1 else signature._replace(orientation=orientation), data)


def _decode_first(chunk: _Chunk, count: int, executor: Executor) -> None:
    """Decode what is left of the first `count` items."""
    failures: dict[int, InputError] = {}

    def decode_one(place: int) -> None:
        number, at = divmod(place, chunk.width)
        item = chunk.items[number]
        job = item.job
        # Pictures begin in order, so the first that fails in a list is always among those that are tried.
        if item.values and not (failures and job.is_list and not job.skips):
            try:
                bound = decode(job, chunk.values[place], job.traits.specs[at], executor)
                chunk.signatures[place], chunk.values[place] = bound
            except InputError as error:
                failures[place] = without_traceback(error)

    with long_wait():
        share_out([partial(decode_one, place) for place in chunk.unready() if place < count * chunk.width], cores())
    for place in sorted(failures):
        chunk.reject(place, failures.pop(place))
