"""Finds the part of a resize that neighbouring rows of its result have in common.

A line is a value that depends on the result's row only through one row of the source, which a table names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from clflow.compiler.nest import Nest, grouped
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, walk
from clflow.ir.index import Index, Variable
from clflow.ir.ops import Op
from clflow.ir.rewrite import replace, substitute
from clflow.ir.sizes import most
from clflow.ir.symbols import example
from clflow.ir.tables import Position, TableEntry
from clflow.ir.types import NUMBERS
from clflow.ir.values import Fold

MOST_TAPS = 4


class SharedLines(NamedTuple):
    # The values of the line at any `row` of the source, such as one for each channel.
    row: Variable
    planes: list[Expr]
    # The source's rows that one row of the result mixes, and for each of the nest's lines, its tap and its plane.
    taps: list[Index]
    places: dict[Expr, tuple[int, int]]
    # The conditions under which they are read: those on the column alone, and the rest.
    across: Expr
    down: Expr


def _entries(nest: Nest) -> dict[Expr, frozenset[Expr]]:
    """For each expression, the table entries through which it depends on the row, and that loop if it does directly."""
    lane, down = nest.loops[:2]
    found: dict[Expr, frozenset[Expr]] = {}
    for expr in nest.expressions:
        names_row = isinstance(expr, TableEntry) and example(expr.low) >= 0 and expr.variables & {lane, down} == {down}
        below = (found[arg] for arg in expr.args)
        found[expr] = frozenset([expr]) if names_row or expr is down else frozenset().union(*below)
    return found


def _lines(nest: Nest, entries: Mapping[Expr, frozenset[Expr]]) -> tuple[list[Expr], Expr] | None:
    """The largest lines, and the one condition under which they are all evaluated."""
    lane, down = nest.loops[:2]

    def is_line(expr: Expr) -> bool:
        return expr.type in NUMBERS and lane in expr.variables and len(entries[expr]) == 1 and down not in entries[expr]

    def above(expr: Expr) -> tuple[Expr, ...]:
        return () if is_line(expr) else expr.args

    found: dict[Expr, frozenset[Expr]] = {}
    for expr in (expressions := [*walk(nest.stores, above)]):
        # The conditions, each with all of those within it, that lead from here to a line.
        own = frozenset([values.TRUE] * is_line(expr)).union(*(found[arg] for arg in above(expr)))
        if own and not is_line(expr) and (isinstance(expr, Fold) or expr.op is Op.SELECT):
            if isinstance(expr, Fold) or found[expr.args[0]] or found[expr.args[2]]:
                return None
            own = frozenset(values.every(expr.args[0], inner) for inner in own)
        found[expr] = own
    conditions = frozenset().union(*(found[store] for store in nest.stores))
    return ([*filter(is_line, expressions)], next(iter(conditions))) if len(conditions) == 1 else None


def shared_lines(nest: Nest) -> SharedLines | None:
    """None unless each row mixes two to four lines that differ only in their row of the source."""
    lane, entries = nest.loops[0], _entries(nest)
    if not (found := _lines(nest, entries)):
        return None
    lines, condition = found
    by_entry = grouped(lines, lambda line: next(iter(entries[line])))
    row = ix.variable(most(*(entry.high for entry in by_entry)) + MOST_TAPS)
    general = {
        line: (entry, own)
        for entry, group in by_entry.items()
        for line, own in zip(group, replace(group, {entry: ix.of(row)}))
    }
    # Some are the same as others a few rows further down.
    distinct = [*dict.fromkeys(own for _, own in general.values())]
    firsts = {own: (own, 0) for own in distinct}
    for step in range(1, MOST_TAPS):
        firsts |= {later: (own, step) for own, later in zip(distinct, substitute(distinct, {row: ix.of(row) + step}))}
    rows = {line: (ix.of(entry) + firsts[own][1], firsts[own][0]) for line, (entry, own) in general.items()}
    taps, planes = ([*dict.fromkeys(each)] for each in zip(*rows.values()))

    parts = condition.args if condition.op is Op.EVERY else (condition,)
    by_column = [part for part in parts if part.variables == {lane}]
    by_row = [part for part in parts if part not in by_column]
    gathers = any(isinstance(expr, Position) and lane in expr.variables for expr in walk(planes))
    alike = len(lines) == len(taps) * len(planes) and len({plane.type for plane in planes}) == 1
    if not (gathers and alike and 1 < len(taps) <= MOST_TAPS) or any(lane in part.variables for part in by_row):
        return None
    places = {line: (taps.index(tap), planes.index(plane)) for line, (tap, plane) in rows.items()}
    return SharedLines(row, planes, taps, places, values.every(*by_column), values.every(*by_row))
