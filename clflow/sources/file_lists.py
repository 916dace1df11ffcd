"""Reads a list's files: in turn while they come from the page cache, and on many threads once they are slow."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from clflow.errors import InputError
from clflow.ir.tensor import Array
from clflow.sources.file_bytes import PATH, FileBytes, read_bytes, read_path
from clflow.util.workers import cores, long_wait, share_out

# Threads pass the GIL around at every system call, which pays only where a file takes about this long.
_SLOW_SECONDS = 250e-6
_THREADS = 16
# For the same reason, lists take turns. One whose file stalls holds the others up for no longer than this.
_turn, _TURN_SECONDS = threading.Lock(), 0.05
# A list from this length gets a block, whose size is guessed from a few of its files.
_LONG_LIST, _SAMPLES = 16, 4
# The files that are open at once, well within the 256 that some systems allow.
_MOST_OPEN = 128
# Each of a few threads fills a share of the block, of at least this size.
_SHARE_BYTES, _FILLING_THREADS = 1 << 20, 4

Found = Array | FileBytes | InputError


@contextlib.contextmanager
def _in_turn(is_long: bool) -> Iterator[None]:
    has_turn = False
    try:
        has_turn = is_long and _turn.acquire(timeout=_TURN_SECONDS)
        yield
    finally:
        if has_turn:
            _turn.release()


def _room_for(paths: Sequence[Any]) -> int:
    """Twice what they seem to need, or up to four times: a few sizes of block then serve all lists."""
    total = 0
    for path in paths[:_SAMPLES]:
        with contextlib.suppress(OSError, ValueError):
            total += os.stat(path).st_size
    return 2 << (total * len(paths) // _SAMPLES).bit_length()


class _Reading:
    """One list. `found` is filled from the start, for as long as the budget lasts."""

    def __init__(self, sources: Sequence[Any], budget: int) -> None:
        self.sources, self.budget, self.at, self._slow = sources, budget, 0, 0
        self.found: list[Found | None] = [None] * len(sources)

    def is_quick(self) -> bool:
        """Whether to go on in turn. A read also seems slow when it has to wait for the GIL, so a few prove nothing."""
        return self.at < len(self.sources) and self.budget >= 0 and self._slow < 3 + self.at // 16

    def read(self, at: int, descriptor: int | None = None) -> None:
        source = self.sources[at]
        try:
            file = self.found[at] = read_path(source, descriptor) if type(source) is PATH else read_bytes(source)
        except InputError as error:
            # Its traceback would keep this list and the block in a cycle.
            self.found[at] = own = InputError(str(error))
            own.__cause__ = error.__cause__
        else:
            self.budget -= len(file.data)

    def read_next(self) -> None:
        start = perf_counter()
        self.read(self.at)
        self.at, self._slow = self.at + 1, self._slow + (perf_counter() - start > _SLOW_SECONDS)

    def read_slowly(self, at: int) -> None:
        if self.budget >= 0:
            with long_wait(external=True):
                self.read(at)

    def fill(self, room: Array) -> Array:
        """Read the next few paths end to end into `room`, and give what is left of it.

        Opening is quick, and so stays on this thread. Those that then do nothing but read hardly wait for the GIL.
        """
        opened: dict[int, int] = {}
        try:
            places, used = self._open(opened, len(room))
            start, threads = perf_counter(), max(min(used // _SHARE_BYTES, cores(), _FILLING_THREADS), 1)
            left, short = iter(places), list[int]()
            share_out([partial(_read_into, room.data, left, short)] * threads, threads)
            self._slow += len(places) * (perf_counter() - start > _SLOW_SECONDS * max(len(places), _LONG_LIST))
            for at, _, first, stop in places:
                self.found[at] = room[first:stop]
            for at in short:
                self.read(at, opened[at])
        finally:
            for descriptor in opened.values():
                os.close(descriptor)
        return room[used:]

    def _open(self, opened: dict[int, int], room: int) -> tuple[list[tuple[int, int, int, int]], int]:
        """Gives each file that fits, with its descriptor, its start and its stop, and the bytes that those take."""
        places, used, sources, before = [], 0, self.sources, perf_counter()
        for at in range(self.at, min(self.at + _MOST_OPEN, len(sources))):
            try:
                descriptor = opened[at] = os.open(sources[at], os.O_RDONLY)
                size = os.fstat(descriptor).st_size
            except (OSError, ValueError):
                # The process may be short of descriptors, so the file is tried again once the others are closed.
                if opened.keys() - {at}:
                    break
                size = 0
            if 2 < size <= room - used - 15:
                places.append((at, descriptor, used, used + size))
                used += size + 15 & -16
                self.budget -= size
            else:
                self.read(at, opened.get(at))
            self.at, now = at + 1, perf_counter()
            if now - before > _SLOW_SECONDS or self.budget < 0:
                self._slow += 1
                if not self.is_quick():
                    break
            before = now
        return places, used


def _read_into(room: memoryview, places: Iterator[tuple[int, int, int, int]], short: list[int]) -> None:
    """A file that fails, or that does not end as a JPEG does, is noted as `short`. Its position is as it was."""
    for at, descriptor, start, stop in places:
        try:
            count = os.preadv(descriptor, [room[start:stop]], 0)
            if count < stop - start or room[stop - 2] != 0xFF or room[stop - 1] != 0xD9:
                short.append(at)
        except OSError:
            short.append(at)


def read_many(sources: Sequence[Any], budget: int, new_block: Callable[[int], Array] | None = None) -> list[Any]:
    """The `FileBytes` of each source, or its InputError, as far as the first that passes the budget of bytes.

    With `new_block`, a JPEG may instead come as a part of one such block. Those lie in order there, each on a 16-byte
    boundary, and so can be uploaded with no copy.
    """
    reading, is_long, room = _Reading(sources, budget), len(sources) >= _LONG_LIST, None
    if new_block and is_long and hasattr(os, "preadv") and {*map(type, sources)} == {PATH}:
        with long_wait(external=True):
            nbytes = min(_room_for(sources), budget)
        room = new_block(nbytes)
    with long_wait(external=True):
        with _in_turn(is_long):
            while reading.is_quick():
                if room is None:
                    reading.read_next()
                else:
                    room = reading.fill(room)
        if reading.budget >= 0:
            share_out([partial(reading.read_slowly, at) for at in range(reading.at, len(sources))], _THREADS)
    return [*itertools.takewhile(lambda file: file is not None, reading.found)]
