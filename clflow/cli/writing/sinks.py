"""Writes a stream's results as they come, keeping none of them in memory."""

from __future__ import annotations

import io
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from clflow.cli.messages import counted
from clflow.cli.writing.growing import GrowingNpy, GrowingNpz, put
from clflow.cli.writing.manifest import Manifest
from clflow.cli.writing.outputs import Target, files_of, raw_bytes, save, writing
from clflow.errors import ClflowError, InputError
from clflow.frame import Frame
from clflow.pipeline.model import Pipeline
from clflow.result import Result

_NUMBER = re.compile(r"%(0?[0-9]{0,2})d")


class Sink(Protocol):
    def add(self, result: Result, source: Frame | None) -> None: ...

    def close(self) -> None: ...


class _Files:
    """A file per frame and output. A frame's files appear only once all of them are whole."""

    def __init__(self, target: Target, pipeline: Pipeline) -> None:
        self._target, self._pipeline = target, pipeline

    def add(self, result: Result, source: object) -> None:
        target, path = self._target, Path(self._target.path)
        if target.kind != "folder":
            name = _NUMBER.sub(lambda found: found[0] % result.index, path.name)
            target = target._replace(path=str(path.with_name(name)))
        save(files_of(target, f"_{result.index:06d}"), result, self._pipeline, sync=False)

    def close(self) -> None:
        pass


class _Raw:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._file: io.FileIO | None = None
        self._whole_bytes = 0

    def add(self, result: Result, source: object) -> None:
        if self._file is None:
            own = self._target.kind != "stdout"
            self._file = io.FileIO(self._target.path if own else sys.stdout.fileno(), "w", closefd=own)
        data = raw_bytes(result[self._target.names[0]])
        put(self._file, None, data)
        self._whole_bytes += len(data)

    def close(self) -> None:
        if self._file:
            with self._file:
                self._file.truncate(self._whole_bytes)


class Sinks:
    """One source's files. None is touched before the first result, so a stream that fails to start leaves them whole.

    Until then, `has_gaps` may be set to say that some frames will have no result, and `rate` to the frames a second.
    """

    def __init__(self, targets: list[Target], pipeline: Pipeline, manifest: str | None, rate: float | None) -> None:
        for target in targets:
            if target.kind == "picture" and not _NUMBER.search((path := Path(target.path)).name):
                numbered = path.with_stem(path.stem + "%06d")
                raise InputError(f"-o {path}: each frame is a picture, so number them: {numbered}")
        self.has_gaps, self.rate, self.writes = False, rate, bool(targets or manifest)
        self._pipeline, self._manifest = pipeline, Manifest(manifest) if manifest else None
        self._targets = {pipes: [each for each in targets if _is_pipe(each) == pipes] for pipes in (False, True)}
        self._sinks: dict[Target, Sink] = {}
        self._saved = dict.fromkeys(targets, 0)

    def _new_sink(self, target: Target) -> Sink:
        if target.kind in ("stdout", "raw"):
            return _Raw(target)
        if target.kind == "video":
            from clflow.cli.writing.video import VideoFile

            return VideoFile(target, self._pipeline, self.rate)
        if target.kind == "folder" or _NUMBER.search(Path(target.path).name):
            return _Files(target, self._pipeline)
        return GrowingNpy(target) if target.kind == "npy" else GrowingNpz(target, self.has_gaps)

    def add(self, result: Result, source: Frame | None, *, pipes: bool) -> None:
        """Write either to the files, or to what may be pipes, whose readers can hold a write up for good."""
        for target in self._targets[pipes]:
            if target not in self._sinks:
                self._sinks[target] = self._new_sink(target)
            try:
                with writing(target.path):
                    self._sinks[target].add(result, source)
            except InputError:
                raise
            except ClflowError as error:
                # An encoder holds frames back, so fewer are in a video than were given to it.
                saved = f"; {counted(self._saved[target], 'whole frame')} saved" * (target.kind != "video")
                raise ClflowError(f"{error}{saved}") from None
            self._saved[target] += 1

    def list_file(self, index: int | None, name: str, reason: str = "") -> None:
        if self._manifest:
            with writing(self._manifest.path):
                self._manifest.add(index, name, reason)

    def close(self) -> None:
        """Finish every file, even if one fails. Pipes are left alone, as a write to one may still be waiting."""
        files: list[tuple[str, Sink | Manifest]] = [
            (target.path, self._sinks[target]) for target in self._targets[False] if target in self._sinks
        ]
        with ExitStack() as stack:
            for path, file in [*files, *([(self._manifest.path, self._manifest)] if self._manifest else [])]:
                stack.enter_context(writing(path))
                stack.callback(file.close)


def _is_pipe(target: Target) -> bool:
    return target.kind == "stdout" or (
        target.kind == "raw" and os.path.exists(target.path) and not os.path.isfile(target.path)
    )
