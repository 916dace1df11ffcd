"""Reads a list's files: in turn while they come from the page cache, and on several threads once they are slow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

from clflow.errors import InputError
from clflow.sources.file_bytes import FileBytes, read_bytes
from clflow.util.workers import long_wait, share_out

# Threads pass the GIL around at every system call, which pays only where a file takes about this long.
_SLOW_SECONDS = 250e-6
_THREADS = 16


def read_many(sources: Sequence[Any], budget: int) -> list[Any]:
    """The contents of each source, or its InputError, as far as the first that passes the budget of bytes."""
    found: list[FileBytes | InputError | None] = [None] * len(sources)

    def read(at: int) -> None:
        nonlocal budget
        if budget >= 0:
            try:
                file = found[at] = read_bytes(sources[at])
                budget -= len(file.data)
            except InputError as error:
                found[at] = error

    def read_slowly(at: int) -> None:
        with long_wait(external=True):
            read(at)

    with long_wait(external=True):
        due = perf_counter() + _THREADS * _SLOW_SECONDS
        for at in range(len(sources)):
            read(at)
            if perf_counter() > (due := due + _SLOW_SECONDS):
                share_out([partial(read_slowly, later) for later in range(at + 1, len(sources))], _THREADS)
                break
    return [*itertools.takewhile(bool, found)]
