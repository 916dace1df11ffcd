"""Shows how far a stream has got, on standard error."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from clflow.cli.messages import counted, note
from clflow.cli.reading.data_sets import DataSet
from clflow.cli.reading.frames import FrameSource

# Where standard error is a log rather than a terminal.
_SECONDS_BETWEEN_LINES = 5


@dataclass
class Tally:
    """At most `limit` frames are read of each source.

    The rate of frames counts from the first result, which leaves out opening the source and building kernels. Files
    come a batch at a time, so theirs counts from the start.
    """

    sources: Collection[DataSet | FrameSource]
    limit: int | None = None
    frames: int = 0
    dropped: int = 0
    start: float = field(default_factory=time.monotonic)
    first: float = 0
    last: float = 0

    def count(self) -> None:
        self.last = time.monotonic()
        self.first = self.first if self.frames else self.last
        self.frames += 1

    @property
    def total(self) -> int | None:
        totals = [min(filter(None, (source.total, self.limit)), default=0) for source in self.sources]
        return sum(totals) if all(totals) else None

    @property
    def skipped(self) -> int:
        return sum(source.skipped for source in self.sources)

    @property
    def done(self) -> int:
        return self.frames + self.dropped + self.skipped

    def describe(self, until: float) -> str:
        data_sets = [source for source in self.sources if isinstance(source, DataSet)]
        are_files = len(data_sets) == len(self.sources)
        noun, unit = ("file", "files/s") if are_files else ("frame", "fps")
        parts = [counted(self.frames, noun)]
        if (total := self.total) and total > self.done:
            about = "about " * any(source.is_estimate for source in data_sets)
            parts = [f"{self.frames:,} of {about}{counted(total, noun)}"]
        timed, since = (self.frames, self.start) if are_files else (self.frames - 1, self.first)
        if timed > 0 and until > since:
            parts.append(f"{timed / (until - since):,.1f} {unit}")
        parts += [f"{self.dropped:,} dropped"] * (not are_files)
        parts += [f"{self.skipped:,} skipped"] * (are_files or self.skipped > 0)
        return ", ".join(parts)


class Progress:
    def __init__(self, tally: Tally, quiet: bool) -> None:
        self._tally, self._quiet, self._shown = tally, quiet, time.monotonic()
        console = Console(stderr=True)
        self._live = None
        if console.is_interactive and not quiet:
            self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()

    def update(self) -> None:
        tally, now = self._tally, time.monotonic()
        if self._live:
            row = Table.grid(padding=(0, 1))
            row.add_row(ProgressBar(tally.total, tally.done, width=24), Text(tally.describe(now)))
            self._live.update(row, refresh=True)
        elif not self._quiet and now - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = now
            note(tally.describe(now))

    def finish(self) -> None:
        if self._live:
            self._live.stop()
        if self._tally.frames and not self._quiet:
            note(self._tally.describe(self._tally.last))
