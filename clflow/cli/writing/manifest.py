"""The table of `--manifest`: which file each row came from, and why any other file has none."""

from __future__ import annotations

import csv
import io
import os
import re

from clflow.cli.writing.growing import put

_HEADER = ("row", "index", "file", "error")


def _as_text(path: str) -> str:
    """A spreadsheet takes =A1 for a formula, and 007 or 1/2 for a number. After ./ it is text, and the same file."""
    return path if re.match(r"[^\W\d]|/|\.\.?/", path) else f"./{path}"


def _line(cells: tuple[object, ...]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    # A file's name need not be valid in any encoding.
    return os.fsencode(text.getvalue()).decode("utf-8", "backslashreplace").encode()


class Manifest:
    """Like the outputs, it is replaced at its first line, and ends with a whole line whatever happens."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file: io.FileIO | None = None
        self._rows = self._whole_bytes = 0

    def add(self, index: int | None, name: str, reason: str = "") -> None:
        """A file with a `reason` has no row, and one that is no item of the data set has no `index` either."""
        line = _line(("" if reason else self._rows, index, _as_text(name), reason.lstrip("=+-@\t\r ")))
        if self._file is None:
            self._file, line = io.FileIO(self.path, "w"), _line(_HEADER) + line
        put(self._file, None, line)
        self._rows, self._whole_bytes = self._rows + (not reason), self._whole_bytes + len(line)

    def close(self) -> None:
        if self._file:
            with self._file:
                if os.path.isfile(self.path):
                    self._file.truncate(self._whole_bytes)
