"""Shares the copies of a large array or a list among threads, as one core cannot fill a memory bus."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from clflow.ir.tensor import Shape
from clflow.util.workers import ask_for_help, cores

# Waking a thread for a smaller share of a list costs more than it saves.
LIST_PART_BYTES = 2 << 20
_LIST_THREADS = 6
# The least that is worth an upload of its own.
_SENT_BYTES = 4 << 20


class Part(NamedTuple):
    """One copy of a list's. It writes nothing before byte `start` of their block."""

    start: int
    copy: Callable[[], None]


def cuts(shape: Shape, parts: int) -> list[tuple[slice, ...]]:
    """Indices for that many parts of an array, along its first axis that is long enough; or else one for it all."""
    axis = next((axis for axis, size in enumerate(shape) if size >= parts), None)
    if axis is None:
        return [()]
    edges = [shape[axis] * part // parts for part in range(parts + 1)]
    return [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(edges)]


def share_out(tasks: Iterable[Callable[[], object]], threads: int) -> None:
    """Do some copies on up to that many threads, this one among them. It never waits for one that has not begun."""
    left, errors, helpers = deque(tasks), list[BaseException](), []

    def work() -> None:
        while True:
            try:
                task = left.popleft()
            except IndexError:
                return
            try:
                task()
            except BaseException as error:
                left.clear()
                errors.append(error)

    try:
        for _ in range(min(threads, len(left)) - 1):
            # If Ctrl-C leaves it held, this thread can take it again.
            helpers.append(working := threading.RLock())
            ask_for_help(work, working)
        work()
    finally:
        # Even after an error or Ctrl-C, a block must not go back to its pool while a part is being written.
        while helpers:
            try:
                left.clear()
                with helpers[-1]:
                    del helpers[-1]
            except BaseException as error:
                errors.insert(0, error)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()


def list_threads(nbytes: int) -> int:
    return min(nbytes // LIST_PART_BYTES, cores(), _LIST_THREADS)


def send_as_copied(parts: Sequence[Part], nbytes: int, send: Callable[[int, int], None]) -> None:
    """Make the copies, and meanwhile `send` the start and stop of each stretch that is ready, from this thread."""
    # Each thread takes out the parts that it has finished.
    left, sender, sent = dict.fromkeys(range(len(parts))), threading.get_ident(), 0

    def copy(at: int) -> None:
        nonlocal sent
        parts[at].copy()
        del left[at]
        if threading.get_ident() == sender and (unfinished := [*left]):
            ready = parts[unfinished[0]].start
            if sent + _SENT_BYTES <= ready < nbytes:
                send(sent, ready)
                sent = ready

    share_out([partial(copy, at) for at in range(len(parts))], list_threads(nbytes))
    send(sent, nbytes)
