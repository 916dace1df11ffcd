"""Reads a list's files: in turn while they come from the page cache, and on several threads once they are slow."""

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
from clflow.util.workers import long_wait, share_out

# Threads pass the GIL around at every system call, which pays only where a file takes about this long.
_SLOW_SECONDS = 250e-6
_THREADS = 16
# For the same reason, lists take turns. One whose file stalls holds the others up for no longer than this.
_turn, _TURN_SECONDS = threading.Lock(), 0.05
# A list from this length gets a block, whose size is guessed from a few of its files.
_LONG_LIST, _SAMPLES = 16, 4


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


def read_many(sources: Sequence[Any], budget: int, new_block: Callable[[int], Array] | None = None) -> list[Any]:
    """The `FileBytes` of each source, or its InputError, as far as the first that passes the budget of bytes.

    With `new_block`, a JPEG may instead come as a part of one such block. Those lie end to end there, each on a 16-byte
    boundary, and so can be uploaded with no copy.
    """
    found: list[Array | FileBytes | InputError | None] = [None] * len(sources)

    def read(at: int, room: Array | None = None) -> int:
        """Gives how much of the room it has taken."""
        nonlocal budget
        try:
            file = found[at] = read_path(source, room) if type(source := sources[at]) is PATH else read_bytes(source)
        except InputError as error:
            # Its traceback would keep this list and the block in a cycle.
            found[at] = own = InputError(str(error))
            own.__cause__ = error.__cause__
            return 0
        budget -= (size := len(file.data if isinstance(file, FileBytes) else file))
        return 0 if type(file) is FileBytes else size + 15 & -16

    def read_slowly(at: int) -> None:
        if budget >= 0:
            with long_wait(external=True):
                read(at)

    is_long, room, slow, at = len(sources) >= _LONG_LIST, None, 0, 0
    if new_block and is_long and hasattr(os, "preadv") and {*map(type, sources)} == {PATH}:
        with long_wait(external=True):
            nbytes = min(_room_for(sources), budget)
        room = new_block(nbytes)
    with long_wait(external=True):
        with _in_turn(is_long):
            # A read also seems slow when it has to wait for the GIL, so a few such prove nothing.
            while at < len(sources) and budget >= 0 and slow < 3 + at // 16:
                start = perf_counter()
                if (used := read(at, room)) and room is not None:
                    room = room[used:]
                at, slow = at + 1, slow + (perf_counter() - start > _SLOW_SECONDS)
        if at < len(sources) and budget >= 0:
            share_out([partial(read_slowly, later) for later in range(at, len(sources))], _THREADS)
    return [*itertools.takewhile(lambda file: file is not None, found)]
