"""Resizes that mix rows and columns in one go, and the tables of taps that every resize reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from clflow.ir import index as ix
from clflow.ir.axis_taps import AxisTaps, MadeTable
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.sizes import is_known
from clflow.ir.tables import Constants, Table
from clflow.ir.tensor import Array, distinct
from clflow.stages import sampling
from clflow.stages.sampling import Taps

_NEAR_PIXELS = 8


def _taps_in(table: Table, pixels: Sequence[Table], count: int, positions: int) -> Callable[[Index], Taps]:
    """The taps of each output position, from a table with `count` rows after the first."""
    loop = ix.variable(count)
    return lambda at: Taps(
        pixel=lambda row, bounds=None: pixels[row].index(at, bounds),
        bits=lambda row: table.bits(row * positions + at),
        count=ix.fixed(count),
        loop=loop,
    )


def _constant_taps(rows: Array) -> Callable[[Index], Taps]:
    return _taps_in(Constants(rows), [Constants(row) for row in rows[:2]], len(rows) - 1, rows.shape[1])


def axis_taps(axis: AxisTaps) -> Callable[[Index], Taps]:
    if is_known(*axis):
        return _constant_taps(axis.entries(trimmed=True))
    table = MadeTable.placed(axis)
    return _taps_in(table, [table, table.row(1)], axis.taps, axis.count)


def _even_step(pixels: Array) -> int:
    """How far apart a whole ratio puts these pixels, if they are near enough to be loaded as vectors; or else 0."""
    steps = distinct(np.diff(pixels)).tolist()
    return steps[0] if len(pixels) >= 16 and len(steps) == 1 and 1 <= steps[0] <= _NEAR_PIXELS else 0


def _evenly_spaced(taps_at: Callable[[Index], Taps], pixels: Array) -> Callable[[Index], Taps]:
    if not (step := _even_step(pixels)):
        return taps_at
    return lambda at: replace(taps_at(at), pixel=lambda row: at * step + int(pixels[0]))


def _halfway(table: Array) -> bool:
    """Whether each output of a linear table lies in the middle of two pixels, as at a whole, even ratio."""
    return bool((table[1] == table[0] + 1).all() and (table[2:] == table[2, 0]).all())


def _only_pixel(table: Array) -> Array | None:
    """The one pixel that each output of a linear table copies, if none of them mixes two."""
    first, second, first_weight, second_weight = table
    if ((first_weight != 0) & (second_weight != 0)).any():
        return None
    only: Array = np.where(first_weight != 0, first, second)[None]
    return only


def one_pass(x: Node, down: AxisTaps, across: AxisTaps, mix: Callable[..., Expr], reads: int = 1) -> Node:
    h, w, dtype, filters = x.type.axis("H"), x.type.axis("W"), x.type.dtype, mix is not sampling.nearest
    if not is_known(*down, *across):
        row_taps, column_taps = axis_taps(down), axis_taps(across)
    else:
        rows, columns = down.entries(), across.entries()
        if reads > 1 and (only := _only_pixel(rows)) is not None and (other := _only_pixel(columns)) is not None:
            rows, columns, reads, filters = only, other, 1, False
            mix = partial(sampling.lone_tap, dtype=dtype) if dtype.kind == "f" else sampling.nearest
        row_taps, column_taps = _constant_taps(rows), _constant_taps(columns)
        if reads > 1 and dtype == np.uint8 and _halfway(rows) and _halfway(columns):
            mix = sampling.mean_of_four
        if not filters or mix is sampling.mean_of_four:
            column_taps = _evenly_spaced(column_taps, columns[0])

    def value(index: Indices, read: Reader) -> Expr:
        def pixels(row: Index, column: Index) -> Expr:
            return read(ix.replaced(index, {h: row, w: column}))

        return mix(pixels, row_taps(index[h]), column_taps(index[w]))

    type = x.type.resized({h: down.count, w: across.count})
    return Node(type, (x,), value, reads=reads, resamples=True, filters=filters)
