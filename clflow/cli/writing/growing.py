""".npy and .npz files that grow by one frame at a time. When a write fails, the frames before it stay readable."""

from __future__ import annotations

import io
import os
import tempfile
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from clflow.cli.writing.outputs import Target, npy_dtype, open_npz_entry, raw_bytes
from clflow.errors import InputError
from clflow.ir.tensor import Array
from clflow.result import Result

# Room for the longest shape, so that the header can be rewritten where it is. A multiple of 64, as .npy asks.
_HEADER_BYTES = 256
# More than a zip file's records take for an entry, apart from its name, or for the end of the file.
_RECORD_BYTES = 160
_CHUNK = 1 << 20


def put(file: IO[bytes], at: int | None, data: bytes | memoryview) -> None:
    """The files are unbuffered, so that a write that fails leaves nothing waiting to fail again."""
    if at is not None:
        file.seek(at)
    left = memoryview(data)
    while left:
        left = left[file.write(left) :]


def _reserve(file: IO[bytes], size: int) -> None:
    """Make the file at least that long, with blocks behind it, so that no write up to there can run out of room."""
    length = file.seek(0, os.SEEK_END)
    if size > length and hasattr(os, "posix_fallocate"):
        # Where that fails, the disk is full or cannot allocate, and writing zeros tells which.
        with suppress(OSError):
            os.posix_fallocate(file.fileno(), length, size - length)
            return
    put(file, length, bytes(max(size - length, 0)))


class _Stack:
    """An array in .npy form, at `start` in a file, that grows along its first axis.

    An item is written first and counted afterwards, so the header only ever counts items that are all there.
    """

    def __init__(self, name: str, file: IO[bytes], start: int, like: Array) -> None:
        self.name, self.file, self.start, self.dtype, self.shape = name, file, start, like.dtype, like.shape
        self.count, self.end, self._item_bytes = 0, start + _HEADER_BYTES, like.nbytes
        self._write_header()

    def _write_header(self) -> None:
        fields = {"descr": npy_dtype(self.dtype).str, "fortran_order": False, "shape": (self.count, *self.shape)}
        text = repr(fields).ljust(_HEADER_BYTES - 11) + "\n"
        put(self.file, self.start, np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode())

    def takes(self, array: Array) -> bool:
        return (array.dtype, array.shape) == (self.dtype, self.shape)

    def write_next(self, array: Array) -> None:
        put(self.file, self.end, raw_bytes(array))

    def count_next(self) -> None:
        self.count, self.end = self.count + 1, self.end + self._item_bytes
        self._write_header()


class GrowingNpy:
    def __init__(self, target: Target) -> None:
        self._path, self._name = target.path, target.names[0]
        self._files = ExitStack()
        self._stack: _Stack | None = None

    def add(self, result: Result, source: object) -> None:
        array = result[self._name]
        if self._stack is None:
            self._stack = _Stack(self._name, self._files.enter_context(io.FileIO(self._path, "w")), 0, array)
        stack = self._stack
        if not stack.takes(array):
            raise InputError(
                f"frame {result.index:,} gives {array.dtype}{list(array.shape)}, but {self._path} holds "
                f"{stack.dtype}{list(stack.shape)}; results that change size need a .npz file or a folder"
            )
        stack.write_next(array)
        stack.count_next()

    def close(self) -> None:
        with self._files:
            if self._stack:
                self._stack.file.truncate(self._stack.end)


class _ArchiveFile(io.FileIO):
    """A file for `zipfile` to write, but for the stretch `in_place`, which already holds what would be written."""

    in_place = range(0)

    def write(self, data: Any, /) -> int:
        if self.tell() in self.in_place:
            self.seek(len(data), os.SEEK_CUR)
            return len(data)
        done = super().write(data)
        return done + self.write(data[done:]) if done < len(data) else done


def _first_entry_start(name: str) -> int:
    """Where `zipfile` will put the data of an archive's first entry."""
    trial = io.BytesIO()
    with zipfile.ZipFile(trial, "w") as archive, open_npz_entry(archive, name):
        return trial.tell()


class GrowingNpz:
    """A zip file's entries cannot grow side by side, so it is put together on closing.

        x.npz        | room for a record | the largest output | room for the others, and for the records |
        spool files  | another output |                       | a third |

    A frame counts only once that room is reserved for it, so closing needs no more of the disk than it has.
    An output whose shape changes carries on in a new array, called NAME@FRAME.
    """

    def __init__(self, target: Target, indexed: bool) -> None:
        self._target, self._indexed = target, indexed
        self._files = ExitStack()
        self._archive: _ArchiveFile | None = None
        self._archive_bytes = _RECORD_BYTES
        self._stacks: list[_Stack] = []
        self._current: dict[str, _Stack] = {}

    def add(self, result: Result, source: object) -> None:
        arrays = {name: result[name] for name in self._target.names}
        if self._indexed:
            arrays["@index"] = np.array(result.index, np.int64)
        if self._archive is None:
            self._archive = self._files.enter_context(_ArchiveFile(self._target.path, "w+"))
            largest = max(arrays, key=lambda name: arrays[name].nbytes)
            self._begin(largest, _Stack(largest, self._archive, _first_entry_start(largest), arrays[largest]))
        for name, array in arrays.items():
            self._stack_for(name, array, result.index).write_next(array)
            self._archive_bytes += array.nbytes
        _reserve(self._archive, self._archive_bytes)
        for stack in self._current.values():
            stack.count_next()

    def _stack_for(self, name: str, array: Array, index: int) -> _Stack:
        last = self._current.get(name)
        if last is None or not last.takes(array):
            file, start = (last.file, last.end) if last and last.file is not self._archive else (self._spool(), 0)
            self._begin(name, _Stack(f"{name}@{index}" if last else name, file, start, array))
        return self._current[name]

    def _spool(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile(buffering=0, dir=Path(self._target.path).parent))

    def _begin(self, output: str, stack: _Stack) -> None:
        self._current[output] = stack
        self._stacks.append(stack)
        self._archive_bytes += _HEADER_BYTES + _RECORD_BYTES + 2 * len(stack.name.encode())

    def close(self) -> None:
        if self._archive is None:
            return
        with self._files:
            self._archive.seek(0)
            with zipfile.ZipFile(self._archive, "w") as archive:
                for stack in self._stacks:
                    if stack.count:
                        self._enter(self._archive, archive, stack)
            self._archive.truncate()

    @staticmethod
    def _enter(file: _ArchiveFile, archive: zipfile.ZipFile, stack: _Stack) -> None:
        """The array that grew in the archive is only read, for its checksum."""
        if stack.file is file:
            file.in_place = range(stack.start, stack.end)
        with open_npz_entry(archive, stack.name) as entry:
            for at in range(stack.start, stack.end, _CHUNK):
                place = file.tell()
                stack.file.seek(at)
                chunk = stack.file.read(min(_CHUNK, stack.end - at))
                file.seek(place)
                entry.write(chunk)
