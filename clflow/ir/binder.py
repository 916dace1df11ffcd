"""Turns a trace into flat Python functions that work out every size of a run: for one item, or for a batch in numpy.

A function's text holds generated names and whole numbers alone. Everything else reaches it as an object.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from clflow.ir.sizes import TAKES_COLUMNS, ColumnRule
from clflow.ir.symbols import Atom, Kind, Relation, Symbol, Trace
from clflow.ir.tensor import Array
from clflow.util.gil import yield_gil
from clflow.util.graphs import children_first

T = TypeVar("T")

_ATOMS = {
    Kind.ALIAS: "{0}",
    Kind.PRODUCT: "{0} * {1}",
    Kind.QUOTIENT: "{0} // {1}",
    Kind.REMAINDER: "{0} % {1}",
    Kind.LEAST: "{0} if {0} < {1} else {1}",
    Kind.MOST: "{0} if {0} > {1} else {1}",
    Kind.EITHER: "{1} if {0} > 0 else {2}",
    Kind.PART: "{0}[{1}]",
}
_COLUMN_ATOMS = _ATOMS | {
    Kind.LEAST: "minimum({0}, {1})",
    Kind.MOST: "maximum({0}, {1})",
    Kind.EITHER: "where({0} > zero, {1}, {2})",
}
# When a guard fails: as it stands, and with both sides negated.
_FAILS = {Relation.NOT_NEGATIVE: ("<", ">"), Relation.ZERO: ("!=", "!="), Relation.NOT_ZERO: ("==", "==")}
_VALUE = re.compile(r"\bv\d+")
_LONGEST_INLINED = 200
# Each numpy call has a fixed cost, so fewer items than this are quicker one at a time.
_LEAST_FOR_COLUMNS = 20
# Cameras bring the same few sizes in every batch.
_ROWS_KEPT = 16


def _on_columns(rule: Callable[..., Any], rows: int, *arguments: Any) -> Any:
    """A rule that takes only plain numbers is called once for each distinct row."""
    if isinstance(rule, ColumnRule):
        return rule.on_columns(rows, *arguments)
    if rule in TAKES_COLUMNS:
        return rule(*arguments)
    calls = [*zip(*[each.tolist() if isinstance(each, np.ndarray) else [each] * rows for each in arguments])]
    answers = {call: rule(*call) for call in set(calls)}
    return np.array([answers[call] for call in calls], np.int64).T


def _distinct_rows(rows: Array) -> int:
    return len({*np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel().tolist()})


def _members(value: Any) -> tuple[Any, ...]:
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return value if isinstance(value, tuple) else ()


def _symbols_in(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    for member in _members(value):
        yield from _symbols_in(member)


class _Writer:
    def __init__(self, trace: Trace, columns: bool = False) -> None:
        self.lines: list[str] = []
        self._columns, self._atoms = columns, _COLUMN_ATOMS if columns else _ATOMS
        self.objects: dict[str, Any] = {"new": tuple.__new__, "__name__": __name__, "on_columns": _on_columns}
        self.objects |= {name: getattr(np, name) for name in ("minimum", "maximum", "where", "count_nonzero")}
        self.objects["zero"] = np.array(0)
        self.names: dict[Atom | Symbol, str] = {atom: f"a{at}" for at, atom in enumerate(trace.inputs)}

    def _parts(self, whole: Atom | Symbol) -> Iterable[Atom | Symbol]:
        parts = whole.operands if isinstance(whole, Atom) else [atom for atoms, _ in whole.terms for atom in atoms]
        return [part for part in parts if isinstance(part, Atom | Symbol) and part not in self.names]

    def _text(self, whole: Atom | Symbol) -> str:
        if isinstance(whole, Atom):
            first, *others = map(self.name if whole.kind in (Kind.CALL, Kind.PART) else self.operand, whole.operands)
            if whole.kind is not Kind.CALL:
                return self._atoms[whole.kind].format(first, *others)
            return (f"on_columns({first}, rows, " if self._columns else f"{first}(") + f"{', '.join(others)})"
        text = self.operand(whole.constant) if whole.constant else ""
        for atoms, factor in sorted(whole.terms, key=lambda term: term[1] < 0):
            factors = [*map(self.name, atoms), *[self.operand(abs(factor))] * (abs(factor) != 1)]
            text += f" {'-' if factor < 0 else '+'} {' * '.join(factors)}"
        return text.removeprefix(" + ")

    def operand(self, value: Any) -> str:
        """As `name`. numpy takes as long to convert a Python int as to do the arithmetic on a short column."""
        return self.name(np.array(value) if self._columns and type(value) is int and abs(value) < 1 << 62 else value)

    def name(self, value: Any) -> str:
        """Writes whatever lines it takes to work the value out."""
        if type(value) is int:
            return str(value)
        if not isinstance(value, Atom | Symbol):
            self.objects[name := f"o{len(self.objects)}"] = value
            return name
        for each in () if value in self.names else children_first([value], self._parts):
            yield_gil()
            text = self._text(each)
            self.names[each] = text if text.isidentifier() else f"v{len(self.lines)}"
            self.lines += [] if text.isidentifier() else [f"{self.names[each]} = {text}"]
        return self.names[value]

    def rebuilt(self, value: Any) -> str | None:
        """An expression for tuples and dataclasses with numbers in place of their symbols; None if they hold none."""
        if isinstance(value, Symbol):
            return self.name(value)
        members = _members(value)
        texts = [self.rebuilt(member) for member in members]
        if not any(texts):
            return None
        listed = "(" + "".join(f"{text or self.name(member)}, " for text, member in zip(texts, members)) + ")"
        if type(value) is tuple:
            return listed
        return f"new({self.name(type(value))}, {listed})" if members is value else self.name(type(value)) + listed


def _inlined(lines: list[str]) -> list[str]:
    """A value that is used once goes where it is used. So the side that an EITHER does not take costs nothing."""
    uses, waiting, kept = Counter(_VALUE.findall("\n".join(lines))), dict[str, str](), []
    for line in lines:
        line = _VALUE.sub(lambda name: waiting.pop(name[0], name[0]), line)
        name, _, text = line.partition(" = ")
        if uses[name] == 2 and len(text) < _LONGEST_INLINED:
            waiting[name] = f"({text})"
        else:
            kept.append(line)
    return kept


def _function(writer: _Writer, parameters: Iterable[str], template: Any) -> Callable[..., Any]:
    result = writer.rebuilt(template) or writer.name(template)
    lines = [f"def bind({', '.join(parameters)}):", *_inlined([*writer.lines, f"return {result}"])]
    exec("\n    ".join(lines), writer.objects)
    function: Callable[..., Any] = writer.objects.pop("bind")
    return function


def _guarded(trace: Trace, template: Any, columns: bool) -> Callable[..., Any]:
    writer = _Writer(trace, columns)
    for symbol, relation in list(trace.guards):
        negated = all(factor < 0 for _, factor in symbol.terms)
        sign = -1 if negated else 1
        left, right = writer.name((symbol - symbol.constant) * sign), writer.operand(-symbol.constant * sign)
        fails = f"{left} {_FAILS[relation][negated]} {right}"
        writer.lines.append(f"if count_nonzero(bad := {fails}): return bad" if columns else f"if {fails}: return None")
    return _function(writer, [*["rows"] * columns, *(writer.names[atom] for atom in trace.inputs)], template)


def binder(trace: Trace, template: T) -> Callable[..., T | None]:
    """A function of the trace's inputs that gives `template` with numbers in it, or None if a guard fails."""
    return _guarded(trace, template, columns=False)


class Binder:
    """Binds a template for many items. An item's `row` holds the value of each of the template's symbols.

    A table has those rows, each followed by the `groups` of the template's numbers, which lie at `spans`. So a group is
    a slice of it. Picking columns would let go of the GIL each time, and a busy process is slow to give that back.
    """

    def __init__(self, trace: Trace, template: Any, groups: Sequence[Sequence[Any]]) -> None:
        self._trace = trace
        self._places = {symbol: at for at, symbol in enumerate(dict.fromkeys(_symbols_in(template)))}
        self.row_length, numbers = len(self._places), [*self._places, *itertools.chain(*groups)]
        self.spans = [
            *itertools.starmap(
                slice, itertools.pairwise(itertools.accumulate(map(len, groups), initial=self.row_length))
            )
        ]
        # A table is picked from the symbols' values and, after those, the constants.
        self._constants = [*{int(each) for each in numbers if not isinstance(each, Symbol)}]
        constant_at = {each: at for at, each in enumerate(self._constants, self.row_length)}
        self._picks = np.array([self._places[x] if isinstance(x, Symbol) else constant_at[x] for x in numbers], np.intp)
        self.row: Callable[..., tuple[int, ...] | None] = lru_cache(_ROWS_KEPT)(
            binder(trace, cast(Any, tuple(self._places)))
        )
        # Gives a column for each symbol, or else marks the rows that fail the first guard that any does.
        self._columns = _guarded(trace, tuple(self._places), columns=True)

    def table(self, inputs: Array) -> tuple[list[int], Array]:
        """Which items pass the guards, by their places among the rows of `inputs`, and those items' table."""
        # The first few mostly settle it.
        samples = (inputs[: 2 * _LEAST_FOR_COLUMNS], inputs) if len(inputs) >= _LEAST_FOR_COLUMNS else ()
        if any(_distinct_rows(sample) >= _LEAST_FOR_COLUMNS for sample in samples):
            try:
                return self._in_numpy(inputs.T.copy())
            except OverflowError:
                pass
        sizes = [*map(tuple, inputs.tolist())]
        rows = {each: self.row(*each) for each in set(sizes)}
        passed = [at for at, each in enumerate(sizes) if rows[each] is not None]
        return passed, self.table_of([cast(Any, rows[sizes[at]]) for at in passed])

    def table_of(self, rows: Sequence[tuple[int, ...]]) -> Array:
        packed = {row: array("q", (*row, *self._constants)) for row in set(rows)}
        values = np.frombuffer(b"".join([packed[row] for row in rows]), np.int64)
        return values.reshape(len(rows), self.row_length + len(self._constants)).take(self._picks, axis=1)

    def _in_numpy(self, inputs: Array) -> tuple[list[int], Array]:
        passed = np.arange(inputs.shape[1])
        found: Any = ()
        with np.errstate(all="ignore"):
            # Later lines rely on the earlier guards, so the rows that fail one are taken out before it goes on.
            while len(passed) and type(found := self._columns(len(passed), *inputs)) is not tuple:
                good = ~np.broadcast_to(found, len(passed))
                passed, inputs, found = passed[good], inputs[:, good], ()
        values = np.empty((self.row_length + len(self._constants), len(passed)), np.int64)
        values[self.row_length :] = np.array(self._constants, np.int64)[:, None]
        for at, column in enumerate(found):
            values[at] = column
        return passed.tolist(), values.take(self._picks, axis=0).T

    def reader(self, part: T) -> Callable[[Sequence[int]], T]:
        """A function from a row to a part of the template, with that item's numbers in it."""
        writer = _Writer(self._trace)
        writer.names |= {symbol: f"row[{at}]" for symbol, at in self._places.items()}
        return _function(writer, ["row"], part)
