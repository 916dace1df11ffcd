"""Carries a stream from its sources to its sinks, in such a way that a signal ends it at once."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from clflow.cli.messages import note
from clflow.cli.writing.progress import Progress, Tally
from clflow.cli.writing.sinks import Sinks
from clflow.errors import ClflowError
from clflow.frame import Frame
from clflow.result import Result

_TICK_SECONDS = 0.1


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Signals are only noted, so that a second Ctrl-C cannot cut the closing of a file short."""
    caught: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup, a hangup is meant to be ignored.
    wanted = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in wanted}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Recorder:
    """The work runs on a thread, where it may block for good in a source, a build or a pipe.

    The main thread only shows progress, so it is always free to finish the files and leave.
    """

    def __init__(self, sinks: Mapping[str, Sinks], tally: Tally) -> None:
        """`sinks` are by source."""
        self.sinks, self.tally = sinks, tally
        # Held while files are written, so that they are closed between frames.
        self._writing = threading.Lock()
        self._signals: list[int] = []

    def add(self, source: str, result: Result, frame: Frame | None = None, name: str = "") -> None:
        """The result was made from a video's `frame`, or from the file `name` of a data set."""
        with self._writing:
            if self._signals:
                return
            self.sinks[source].add(result, frame, pipes=False)
            self.sinks[source].list_file(result.index, name)
            self.tally.count()
        self.sinks[source].add(result, frame, pipes=True)

    def pass_over(self, source: str, index: int | None, name: str, reason: str) -> None:
        """Note a file that has no result."""
        with self._writing:
            if not self._signals:
                self.sinks[source].list_file(index, name, reason)

    def _close(self) -> None:
        with ExitStack() as stack:
            for sinks in self.sinks.values():
                stack.callback(sinks.close)

    def run(self, work: Callable[[], None], quiet: bool) -> None:
        errors: list[BaseException] = []

        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                errors.append(error)

        progress = Progress(self.tally, quiet)
        worker = threading.Thread(target=guarded, name="clflow-stream", daemon=True)
        with _noting_signals() as self._signals:
            worker.start()
            try:
                while worker.is_alive() and not self._signals:
                    progress.update()
                    worker.join(_TICK_SECONDS)
            finally:
                if self._signals:
                    self._leave(progress)
                try:
                    with self._writing:
                        self._close()
                finally:
                    progress.finish()
        if errors:
            raise errors[0]

    def _leave(self, progress: Progress) -> NoReturn:
        """Python's own way out would wait for the device, and tear the decoder down under a running thread."""
        status = 128 + self._signals[0]
        try:
            self._writing.acquire()
            try:
                self._close()
            except ClflowError as error:
                status = 1
                note(str(error))
            progress.finish()
        finally:
            os._exit(status)
