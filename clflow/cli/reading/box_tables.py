"""Reads boxes from a table of text, as a spreadsheet, pandas or `numpy.savetxt` writes one."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from typing import IO, NamedTuple

import numpy as np

from clflow import limits
from clflow.errors import InputError
from clflow.ir.tensor import Array

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d+)?") for mark in ".,"}
_THOUSANDS_GAP = re.compile(r"(?<=\d)[\xa0\u202f'\u2019](?=\d{3}\b)")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
_LEFT, _TOP, _SIZE = "x1|xmin|minx|left|x", "y1|ymin|miny|top|y", ("w|width", "h|height")
# The names that the four columns of each form go by. The first form whose names are all there is taken.
_FORMS = [
    ("xyxy", (_LEFT, _TOP, "x2|xmax|maxx|right", "y2|ymax|maxy|bottom")),
    ("xyxy", ("x0", "y0", "x1", "y1")),
    ("cxcywh", ("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y", *_SIZE)),
    ("xywh", (f"{_LEFT}|x0", f"{_TOP}|y0", *_SIZE)),
]
# What a column's name may say of its unit: x1 (px), x_center_norm, left %, or xn as Ultralytics has it.
_UNITS = {
    "pixels": re.compile(r"pixels?|px"),
    "percent": re.compile(r"%|percent(age)?|pct"),
    "shares": re.compile(
        r"norm(ali[sz]ed)?|rel(ative)?|frac(tion)?|shares?|ratio|0 ?(-|to|\.\.) ?1|(?<=^[xywh])n$|(?<=\d)n$"
    ),
}
_NAME_THEM = "give the table a header such as x1,y1,x2,y2 or x,y,width,height"


class Table(NamedTuple):
    """(K, 4) numbers, and their form and unit if the header tells them."""

    numbers: Array
    form: str | None
    unit: str | None


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def numbers(self) -> int:
        return sum(bool(_NUMBER.fullmatch(cell)) for cell in self.cells)

    @property
    def is_comment(self) -> bool:
        """A row of data may start with a # too: a spreadsheet's #DIV/0!, or the label #1."""
        return self.cells[0][:1] == "#" and (not self.cells[0][1:2].strip() or self.numbers < 2)

    @property
    def holds_data(self) -> bool:
        """A title may have a number in it, and a row of data a slip of the finger."""
        filled = sum(map(bool, self.cells))
        return not self.is_comment and (self.numbers == filled or 1 < self.numbers >= min(filled / 2, 4))


def _split(text: str, separator: str) -> list[_Row]:
    """The rows that are not empty, without the empty cells at their ends."""
    spaced = text.replace("\t", " ") if separator == " " else text
    reader = csv.reader(io.StringIO(spaced, newline=None), delimiter=separator, skipinitialspace=True)
    rows = []
    for cells in reader:
        cells = [_THOUSANDS_GAP.sub("", cell.strip().replace("\N{MINUS SIGN}", "-")) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        rows += [_Row(reader.line_num, cells)] if cells else []
    return rows


def _name_and_unit(cell: str) -> tuple[str, str | None]:
    unit = next((unit for unit, words in _UNITS.items() if words.search(cell)), None)
    cell = _UNITS[unit].sub("", cell) if unit else cell
    return re.sub(r"\(.*\)|\[.*\]|^b?box|^bb(?=[\W_])|[\W_]", "", cell), unit


def _names(row: _Row) -> list[tuple[str, str | None]]:
    """`numpy.savetxt` puts a # before its header, and leaves the separators in that to the user."""
    cells = [row.cells[0].lstrip("# "), *row.cells[1:]]
    cells = cells[1:] if row.cells[0] == "#" and row.cells[1:] else cells
    cells = re.split(r"[\s,;|]+", cells[0]) if len(cells) == 1 else cells
    return [_name_and_unit(cell.lower()) for cell in cells]


def _named_columns(row: _Row) -> tuple[str, str | None, list[int]] | None:
    """The form, the unit and the places of a box's columns. Of a table that has both, pixels are taken."""
    names = _names(row)
    for unit, (form, patterns) in itertools.product(_UNITS, _FORMS):
        usable = {at: name for at, (name, own) in enumerate(names) if own in (None, unit)}
        found = [[at for at, name in usable.items() if re.fullmatch(pattern, name)] for pattern in patterns]
        if all(found):
            if len(places := max(found, key=len)) > 1:
                raise InputError(f"line {row.line}: columns {places[0] + 1} and {places[1] + 1} mean the same side")
            columns = [places[0] for places in found]
            return form, unit if any(names[at][1] for at in columns) else None, columns
    return None


def _unnamed_columns(above: list[_Row], rows: list[_Row]) -> list[int]:
    columns = sorted({at for row in rows for at, cell in enumerate(row.cells) if cell})
    if len(columns) != 4:
        row = max(rows, key=lambda row: len(row.cells))
        raise InputError(f"line {row.line} has {len(columns)} columns, but a box has 4 numbers; {_NAME_THEM}")
    if above and len(names := [name for name, _ in _names(above[-1]) if name]) == 4 and len(above[-1].cells) > 1:
        corner = re.compile("|".join(pattern for _, patterns in _FORMS for pattern in patterns))
        if any(map(corner.fullmatch, names)):
            raise InputError(f"line {above[-1].line}: {', '.join(names)} is no known form of box; {_NAME_THEM}")
    return columns


def _decimal_mark(cells: list[tuple[int, str]], separator: str) -> str:
    """1,234 may be a thousand or one, and where semicolons separate, so may 1.234. Other cells can settle that."""
    for mark, other in (".,", ",."):
        if any(cell.rfind(mark) > cell.rfind(other) and not _GROUPED[mark].fullmatch(cell) for _, cell in cells):
            return mark
    for line, cell in cells:
        if "," in cell or ("." in cell and separator == ";"):
            raise InputError(
                f"line {line}: {cell} may have a decimal mark or a thousands separator; "
                "write the numbers with no such separator, and with more or fewer than three decimals"
            )
    return "."


def _number(line: int, cell: str, mark: str) -> float:
    other = "," if mark == "." else "."
    plain = cell.replace(other, "") if _GROUPED[other].fullmatch(cell) else cell
    if other in plain or plain.count(mark) > 1:
        raise InputError(f"line {line}: {cell[:40]} is no number where the decimal mark is {mark!r}, as in other cells")
    return float(plain.replace(mark, "."))


def read_boxes(file: IO[bytes]) -> Table:
    """A header may name the columns, and so their order and the boxes' form and unit."""
    raw = file.read(limits.FILE_BYTES + 1)
    if len(raw) > limits.FILE_BYTES:
        raise InputError(f"the file is larger than the limit of {limits.FILE_BYTES:,} bytes; save it with numpy.save")
    # Numbers are ASCII, so a title in another encoding does no harm.
    text = raw.decode(json.detect_encoding(raw), "replace").rstrip("\x1a")
    if "\0" in text:
        raise InputError("it is not text; boxes come as .npy, .json, .csv or .txt")
    try:
        splits = {separator: _split(text, separator) for separator in "\t;|, "}
    except csv.Error as error:
        raise InputError(f"it is no table: {error}") from None
    separator = max(splits, key=lambda each: sum(row.numbers for row in splits[each] if row.holds_data))
    rows = splits[separator]
    first = next((at for at, row in enumerate(rows) if row.holds_data), len(rows))
    header = next((row for row in reversed(rows[:first]) if _named_columns(row)), None)
    # Below a header that is understood, every line but a comment must be a box.
    below = rows[rows.index(header) + 1 :] if header else rows[first:]
    data = [row for row in below if not row.is_comment and not (header and row.cells == header.cells)]
    if not (data or header):
        if all(row.is_comment for row in rows):
            return Table(np.empty((0, 4)), None, None)
        raise InputError("it holds no rows of numbers; boxes come as .npy, .json, .csv or .txt")
    if not header and [len(row.cells) for row in data] == [1] * 4:
        # `numpy.savetxt` writes one box as a column.
        data = [_Row(data[0].line, [row.cells[0] for row in data])]
    form, unit, columns = (header and _named_columns(header)) or (None, None, _unnamed_columns(rows[:first], data))
    if data and (word := next(filter(_SUMMARY.fullmatch, data[-1].cells), None)):
        raise InputError(f"line {data[-1].line} says {word!r}, so it may be no box; delete or rename that row")
    cells = []
    for line, found in data:
        if header and len(found) > len(_names(header)):
            raise InputError(f"line {line} has {len(found)} cells, but the header names {len(_names(header))}")
        for at in columns:
            cell = found[at] if at < len(found) else ""
            if not _NUMBER.fullmatch(cell):
                raise InputError(f"line {line}, column {at + 1}: expected a number, not {cell[:40]!r}")
            cells.append((line, cell))
    mark = _decimal_mark(cells, separator)
    return Table(np.array([_number(*cell, mark) for cell in cells]).reshape(-1, 4), form, unit)
