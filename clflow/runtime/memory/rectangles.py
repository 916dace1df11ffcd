"""Finds a few strided copies that upload just the rows of an input that its plan reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from clflow.ir.tensor import Array
from clflow.planner.parts import Feed
from clflow.runtime.opencl.queues import Rectangle, Write

_LONGEST_PERIOD = 16
# A bus moves about this much in the time that it takes to start one more slice, and the host one more command.
_BYTES_A_SLICE, _BYTES_A_COMMAND = 512 << 10, 1 << 20


def _stretches(wanted: Array, period: int) -> Array:
    """With the rows laid out `period` abreast: the column, start and stop of each stretch of wanted ones."""
    table = np.pad(wanted, (period, period + -len(wanted) % period)).reshape(-1, period).T
    columns, edges = np.nonzero(table[:, 1:] != table[:, :-1])
    return np.stack([columns[::2], edges[::2], edges[1::2]], axis=1)


def rectangles_of(feed: Feed, counts_commands: bool = True) -> list[Rectangle]:
    """None at all unless they beat one plain upload, as when a frame shrinks by a whole factor.

    The host's time for each command counts where that may be what limits a stream.
    """
    if feed.rows is None or feed.way != "upload":
        return []
    size, wanted = feed.rows
    found = {period: _stretches(wanted, period) for period in range(1, _LONGEST_PERIOD + 1)}
    period = min(found, key=lambda period: len(found[period]))
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for column, start, stop in found[period].tolist():
        alike[column, stop - start].append(start)
    pitch, rectangles = period * size, []
    for (column, count), starts in alike.items():
        # The frames of a batch are the slices of one copy.
        step = starts[-1] - starts[-2] if len(starts) > 1 else 0
        if step and starts == [*range(starts[0], starts[-1] + 1, step)] and starts[0] % step + count <= step:
            first, row = divmod(starts[0], step)
            rectangles.append(Rectangle((column * size, row, first), (size, count, len(starts)), (pitch, step * pitch)))
        else:
            rectangles += [Rectangle((column * size, start, 0), (size, count, 1), (pitch, 0)) for start in starts]
    if left_over := feed.nbytes - size * len(wanted):
        rectangles.append(Rectangle((0, len(wanted), 0), (left_over, 1, 1), (size, 0)))
    saved = size * int(np.count_nonzero(~wanted))
    cost = max(len(found[period]) * _BYTES_A_SLICE, counts_commands * len(rectangles) * _BYTES_A_COMMAND)
    return rectangles if saved >= cost else []


def writes_of(spans: Sequence[Array], rectangles: Sequence[Rectangle]) -> Iterator[Write]:
    """Those that upload the same rectangles of several items of one size, which lie end to end in the buffer."""
    for number, span in enumerate(spans):
        for (column, row, first), (width, rows, slices), (pitch, slice_pitch) in rectangles:
            for at in range(first, first + slices):
                start = at * slice_pitch + row * pitch + column
                yield Write(span[start:], number * span.size + start, width, rows, pitch, pitch - width)
