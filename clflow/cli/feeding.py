"""Carries the sources of `clflow stream` through an engine, to the recorder."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from clflow.cli.messages import for_a_shell, note
from clflow.cli.reading.boxes import Shares, in_pixels
from clflow.cli.reading.data_sets import DataSet, Entry
from clflow.cli.reading.frames import FrameSource
from clflow.cli.reading.inputs import read_entry
from clflow.cli.writing.outputs import item_of
from clflow.cli.writing.recorder import Recorder
from clflow.errors import ClflowError, InputError
from clflow.inputs import takes_clips
from clflow.loading.loader import Loader
from clflow.pipeline.model import Pipeline, list_pads
from clflow.result import Result

if TYPE_CHECKING:
    from clflow.engine import Engine

_FRAMES_AT_ONCE, _FILES_AT_ONCE, _FILES_ON_A_CPU = 16, 256, 32
Overflow = Literal["wait", "drop_oldest"]
# What became of an item: its error, or a result with its place in that if the result is a batch's.
Outcome = InputError | tuple[Result, int | None]


def _reason(error: InputError, name: str) -> str:
    """The message without the file's name or its place, which the caller words itself."""
    _, found, after = str(error).partition(f"{name}: ")
    return for_a_shell(after if found else re.sub(r"^item \d+[^:]*: ", "", str(error)))


@dataclass
class Feeder:
    """The sources feed the input `name`. The `fixed` inputs are the same for every frame."""

    pipeline: Pipeline
    name: str
    fixed: Mapping[str, Any]
    recorder: Recorder
    limit: int | None
    overflow: Overflow | None
    skips: bool
    batch: int | None
    seed: int | None

    def __post_init__(self) -> None:
        self._has_shares = any(isinstance(value, Shares) for value in self.fixed.values())

    def run(self, engine: Engine, sources: Mapping[str, DataSet | FrameSource]) -> None:
        """Of several sources, one that fails does not stop the others."""
        data_sets = {label: own for label, own in sources.items() if isinstance(own, DataSet)}
        videos = {label: own for label, own in sources.items() if isinstance(own, FrameSource)}
        if len(sources) == 1:
            for label, data_set in data_sets.items():
                self._data_set(engine, label, data_set)
            for label, video in videos.items():
                self._video(engine, label, video)
            return
        # Cameras cannot wait for a data set to end.
        with ThreadPoolExecutor(1) as beside:
            multiplexed = beside.submit(self._videos, engine, videos)
            failed = self._data_sets(engine, data_sets) + multiplexed.result()
        if failed:
            raise ClflowError(f"{len(failed)} of {len(sources)} sources failed: {', '.join(failed)}")

    def _inputs(self, item: Any) -> dict[str, Any]:
        inputs = {self.name: item, **self.fixed}
        return in_pixels(inputs) if self._has_shares else inputs

    def _overflow(self, label: str, source: FrameSource) -> Overflow:
        chosen = self.overflow or ("drop_oldest" if source.is_live() else "wait")
        self.recorder.sinks[label].has_gaps = chosen == "drop_oldest"
        return chosen

    def _frames(self, label: str, source: FrameSource) -> Iterator[dict[str, Any]]:
        frame = None
        for frame in itertools.islice(source, self.limit):
            self.recorder.sinks[label].rate = source.rate
            yield self._inputs(frame)
        if frame is None:
            raise InputError("the source has no frames")

    def _video(self, engine: Engine, label: str, source: FrameSource) -> None:
        frames, overflow = self._frames(label, source), self._overflow(label, source)
        # Every source here gives each frame memory of its own, so none needs copying.
        with engine.stream(
            self.pipeline, frames, overflow=overflow, copy=False, keep_source=True, seed=self.seed
        ) as results:
            for result in results:
                self.recorder.tally.dropped = results.dropped
                self.recorder.add(label, result, result.source[self.name])

    def _videos(self, engine: Engine, sources: Mapping[str, FrameSource]) -> list[str]:
        """Gives the names of those that failed."""
        if not sources:
            return []
        with ThreadPoolExecutor(len(sources)) as threads:
            overflow = dict(zip(sources, threads.map(self._overflow, sources, sources.values())))
        frames = {label: self._frames(label, source) for label, source in sources.items()}
        with engine.multiplex(
            self.pipeline,
            frames,
            overflow=overflow,
            copy=False,
            join=False,
            keep_source=True,
            seed=self.seed,
            batch=self.batch or _FRAMES_AT_ONCE,
        ) as results:
            for result in results:
                self.recorder.tally.dropped = sum(results.dropped.values())
                for item, member in enumerate(result.members):
                    self.recorder.add(member.name, item_of(result, item, member.index), member.source[self.name])
        return list(results.errors)

    def _data_sets(self, engine: Engine, data_sets: Mapping[str, DataSet]) -> list[str]:
        """Gives the names of those that failed."""
        failed = []
        for label, data_set in data_sets.items():
            try:
                self._data_set(engine, label, data_set)
            except ClflowError as error:
                note(f"warning: source {label!r} has failed: {error}")
                failed.append(label)
        return failed

    def _items(self, data_set: DataSet, pending: deque[Entry]) -> Iterator[dict[str, Any]]:
        """The inputs of each entry that is not left out. Every entry goes into `pending`, for the results' taker."""
        for entry in data_set.entries:
            pending.append(entry)
            if entry.kind == "other":
                continue
            try:
                inputs = self._inputs(read_entry(entry, self.pipeline, self.name))
            except InputError as error:
                # The engine reports it in the item's place.
                inputs = dict.fromkeys([self.name, *self.fixed], error)
            yield inputs

    def _outcomes(self, engine: Engine, items: Iterator[dict[str, Any]]) -> Generator[Outcome]:
        """One for each item, in order."""
        # Only a stream carries state from one frame to the next, and a list of pictures would be one clip.
        if self.pipeline.state or takes_clips(self.pipeline.inputs[self.name]):
            yield from self._streamed(engine, items)
            return
        # Padding to the largest of a batch would make a result depend on its neighbours, so that must be asked for.
        usual = _FILES_ON_A_CPU if engine.device.kind == "cpu" else _FILES_AT_ONCE
        size = self.batch or (1 if list_pads(self.pipeline) else usual)
        rows = (tuple(map(item.get, self.pipeline.inputs)) for item in items)
        for batch in Loader(rows, self.pipeline, size, errors="skip", join=False, engine=engine, seed=self.seed):
            start, good = batch.index * size, itertools.count()
            for index in range(start, start + len(batch.members) + len(batch.errors)):
                yield batch.errors.get(index) or (batch, next(good))

    def _streamed(self, engine: Engine, items: Iterator[dict[str, Any]]) -> Iterator[Outcome]:
        with engine.stream(self.pipeline, items, copy=False, seed=self.seed) as results:
            while True:
                try:
                    yield next(results), None
                except InputError as error:
                    yield error
                except StopIteration:
                    return

    def _data_set(self, engine: Engine, label: str, data_set: DataSet) -> None:
        recorder, pending, count = self.recorder, deque[Entry](), 0
        sinks = recorder.sinks[label]
        sinks.has_gaps = self.skips or self.overflow == "drop_oldest"
        items = itertools.islice(self._items(data_set, pending), self.limit)
        with closing(self._outcomes(engine, items)) as outcomes:
            for count, outcome in enumerate(outcomes, 1):
                while (entry := pending.popleft()).kind == "other":
                    recorder.pass_over(label, None, entry.name, entry.reason)
                if isinstance(outcome, InputError):
                    self._skip(label, count - 1, entry.name, _reason(outcome, entry.name))
                    data_set.skipped += 1
                elif sinks.writes:
                    result, item = outcome
                    recorder.add(label, result if item is None else item_of(result, item, count - 1), name=entry.name)
                else:
                    recorder.tally.count()
        for entry in pending:
            recorder.pass_over(label, None, entry.name, entry.reason)
        if count == data_set.skipped:
            raise InputError(f"{data_set.name} holds no pictures or .npy files" + " that can be used" * bool(count))

    def _skip(self, label: str, index: int, name: str, reason: str) -> None:
        if not self.skips:
            raise InputError(f"{name}: {reason}; --errors skip would go on without it")
        note(f"warning: skipped {name}: {reason}")
        self.recorder.pass_over(label, index, name, reason)
