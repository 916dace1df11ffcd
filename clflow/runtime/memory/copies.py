"""Copies on the host. Large ones are shared among threads, as one core cannot fill a memory bus."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from clflow.ir.tensor import Array
from clflow.util.workers import before_slow_work, cores, current, share_out

# A copy of less than this takes no longer than handing it to another thread would, so an event loop makes it itself.
QUICK_BYTES = 1 << 20
# Waking a thread for a smaller share costs more than it saves.
_SHARE_BYTES, _MOST_THREADS = 2 << 20, 6
# A frame that is copied while the other cores are idle gets a few threads, for shares half that size.
_FRAME_THREADS = 3
# The least that is worth an upload of its own.
_SENT_BYTES = 4 << 20
# numpy lets go of the GIL for a copy. Up to this size, getting it back from a busy thread takes longer than copying.
GIL_BYTES = 256 << 10
_BYTE = np.dtype("uint8")


class Copy(NamedTuple):
    """`source` is an array, a list of buffers to lay end to end, or two lists: starts in `target`, and small buffers.

    `wanted` picks an array's elements. Nothing is written before byte `start` of the block that `target` lies in.
    """

    target: Array
    source: Any
    wanted: Array | None = None
    start: int = 0


def copy(target: Array, source: Any, wanted: Array | None = None) -> None:
    if type(source) is tuple:
        view = target.data
        for start, part in zip(*source):
            view[start : start + len(part)] = part
    elif type(source) is list:
        target[...] = np.frombuffer(b"".join(source), _BYTE)
    elif wanted is not None:
        np.copyto(target, source, where=wanted)
    elif (
        source.dtype is target.dtype is _BYTE and source.strides == (1,) == target.strides and len(source) <= GIL_BYTES
    ):
        target.data[:] = source.data
    else:
        target[...] = source


def _cut_up(whole: Copy, share: int) -> Iterator[Copy]:
    """In shares, along the first axis that is long enough."""
    target, source, wanted, start = whole
    parts = source.nbytes // share
    axis = next((axis for axis, size in enumerate(target.shape) if size >= parts), None)
    if axis is None:
        yield whole
        return
    for edges in itertools.pairwise(source.shape[axis] * part // parts for part in range(parts + 1)):
        cut = (*[slice(None)] * axis, slice(*edges))
        yield Copy(target[cut], source[cut], None if wanted is None else wanted[cut], start)


def _threads(nbytes: int, crowded: bool) -> int:
    if nbytes < _SHARE_BYTES * (1 + crowded):
        return 1
    usable = cores()
    for_frame = 0 if crowded else min(2 * nbytes // _SHARE_BYTES, usable // 2, _FRAME_THREADS)
    return max(min(nbytes // _SHARE_BYTES, usable, _MOST_THREADS), for_frame, 1)


def make(
    copies: Sequence[Copy], nbytes: int, send: Callable[[int, int], None] | None = None, crowded: bool = False
) -> None:
    """Make copies that total about `nbytes`. Their views come ready, so the threads hardly ever wait for the GIL.

    If they fill one block in order, `send` is called on this thread with the start and stop of each stretch that is
    ready, so that its upload overlaps the rest. They are `crowded` if other frames are being copied meanwhile.
    """
    sent, are_large = 0, False
    if nbytes >= QUICK_BYTES:
        before_slow_work()
    # A copy that picks rows leaves out about half.
    threads = _threads(nbytes // 2 if copies and copies[0][2] is not None else nbytes, crowded)
    on_wait = current.on_wait if nbytes >= QUICK_BYTES and current.waits_on_copies else None
    if threads > 1 or on_wait:
        # Only the copies that let go of the GIL can go side by side.
        shared = [each.target.nbytes for each in copies if type(each.source) is not tuple]
        are_large = sum(shared) > max(len(shared) * GIL_BYTES, nbytes // 2)
    if are_large and on_wait:
        # Another batch may be prepared meanwhile.
        on_wait()
    if are_large and threads > 1:
        parts, share = list[Copy](), min(_SHARE_BYTES, nbytes // threads)
        for whole in copies:
            parts += (
                (whole,) if type(whole[1]) is not np.ndarray or whole[1].nbytes < 2 * share else _cut_up(whole, share)
            )
        # Each thread takes out the parts that it has finished.
        left, sender = dict.fromkeys(range(len(parts))), threading.get_ident()

        def one(at: int) -> None:
            nonlocal sent
            copy(*parts[at][:3])
            del left[at]
            if send and threading.get_ident() == sender and (unfinished := [*left]):
                ready = parts[unfinished[0]].start
                if sent + _SENT_BYTES <= ready < nbytes:
                    send(sent, ready)
                    sent = ready

        share_out([partial(one, at) for at in range(len(parts))], threads)
    else:
        for target, source, wanted, _ in copies:
            copy(target, source, wanted)
    if send:
        send(sent, nbytes)
