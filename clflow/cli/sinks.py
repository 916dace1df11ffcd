"""Writes a stream's results as they come, keeping none of them in memory."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from clflow.cli.outputs import Target, files_of, raw_bytes, write, writing
from clflow.errors import InputError
from clflow.pipeline import Pipeline
from clflow.result import Result
from clflow.tensor import Array

# Room for the longest shape, so that the header can be rewritten where it is. A multiple of 64, as .npy asks.
_HEADER_BYTES = 256
_NUMBER = re.compile(r"%(0?[0-9]{0,2})d")


class Sink(Protocol):
    def add(self, result: Result) -> None: ...

    def close(self) -> None: ...


def _joined_crc(first: int, second: int, second_length: int) -> int:
    """The CRC-32 of two stretches of bytes from that of each: `first` times x to the bits of the second, plus it."""

    def times(a: int, b: int) -> int:
        product = 0
        for bit in reversed(range(32)):
            product ^= b * (a >> bit & 1)
            b = b >> 1 ^ 0xEDB88320 * (b & 1)
        return product

    power = 1 << 23  # x**8, in the reversed bit order of this CRC
    while second_length:
        first = times(first, power) if second_length & 1 else first
        power, second_length = times(power, power), second_length >> 1
    return first ^ second


def _put(file: IO[bytes], at: int | None, data: bytes | memoryview) -> None:
    """The files are unbuffered, so that a write that fails leaves nothing waiting to fail again."""
    if at is not None:
        file.seek(at)
    left = memoryview(data)
    while left:
        left = left[file.write(left) :]


class _Stack:
    """An array in .npy form, at `start` in a file, that grows along its first axis.

    Its header only ever counts items that are all there.
    """

    def __init__(self, file: IO[bytes], start: int, like: Array) -> None:
        self.file, self.start, self.dtype, self.shape = file, start, like.dtype, like.shape
        self.count = self.data_bytes = 0
        _put(file, start, self.header())

    def header(self) -> bytes:
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.count, *self.shape)}
        text = repr(fields).ljust(_HEADER_BYTES - 11) + "\n"
        return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()

    @property
    def end(self) -> int:
        return self.start + _HEADER_BYTES + self.data_bytes

    def takes(self, array: Array) -> bool:
        return (array.dtype, array.shape) == (self.dtype, self.shape)

    def append(self, array: Array) -> None:
        _put(self.file, self.end, raw_bytes(array))
        self.count, self.data_bytes = self.count + 1, self.data_bytes + array.nbytes
        _put(self.file, self.start, self.header())


class _Npy:
    def __init__(self, target: Target) -> None:
        self._path, self._name = target.path, target.names[0]
        self._stack: _Stack | None = None

    def add(self, result: Result) -> None:
        array = result[self._name]
        stack = self._stack = self._stack or _Stack(open(self._path, "wb", 0), 0, array)  # noqa: SIM115
        if not stack.takes(array):
            raise InputError(
                f"frame {result.index:,} gives {array.dtype}{list(array.shape)}, but {self._path} holds "
                f"{stack.dtype}{list(stack.shape)}; results that change size need a .npz file or a folder"
            )
        stack.append(array)

    def close(self) -> None:
        if self._stack:
            with self._stack.file as file:
                file.truncate(self._stack.end)


class _Member:
    """A growing array in a zip file. Its entry's header goes in front of it once its size is known."""

    def __init__(self, file: IO[bytes], start: int, name: str, like: Array) -> None:
        self.entry, self._crc = zipfile.ZipInfo(f"{name}.npy"), 0
        self.entry.header_offset, self.entry.CRC = start, 0
        self.stack = _Stack(file, start + len(self.entry.FileHeader(zip64=True)), like)

    def append(self, array: Array) -> None:
        self.stack.append(array)
        self._crc = zlib.crc32(raw_bytes(array), self._crc)

    def finish(self) -> None:
        entry, stack = self.entry, self.stack
        entry.file_size = entry.compress_size = stack.end - stack.start
        entry.CRC = _joined_crc(zlib.crc32(stack.header()), self._crc, stack.data_bytes)
        _put(stack.file, entry.header_offset, entry.FileHeader(zip64=True))


class _Npz:
    """The largest output grows in the archive itself, so closing only has the others to copy in behind it.

    An output whose shape changes carries on in a new array, called NAME@FRAME.
    """

    def __init__(self, target: Target, indexed: bool) -> None:
        self._target, self._indexed = target, indexed
        self._files: dict[str, IO[bytes]] = {}
        self._members: dict[str, list[_Member]] = {}

    def add(self, result: Result) -> None:
        arrays = {name: result[name] for name in self._target.names}
        if self._indexed:
            arrays["@index"] = np.array(result.index, np.int64)
        if not self._files:
            path = Path(self._target.path)
            for name in sorted(arrays, key=lambda name: -arrays[name].nbytes):
                file = tempfile.TemporaryFile(buffering=0, dir=path.parent) if self._files else open(path, "w+b", 0)  # noqa: SIM115
                self._files[name], self._members[name] = file, [_Member(file, 0, name, arrays[name])]
        for name, array in arrays.items():
            members = self._members[name]
            if not members[-1].stack.takes(array):
                members.append(_Member(self._files[name], members[-1].stack.end, f"{name}@{result.index}", array))
            members[-1].append(array)

    def close(self) -> None:
        if not self._files:
            return
        with ExitStack() as stack:
            main, *_ = (stack.enter_context(file) for file in self._files.values())
            entries, end = [], 0
            for name, members in self._members.items():
                file = self._files[name]
                for member in members:
                    member.finish()
                    member.entry.header_offset += end
                    entries.append(member.entry)
                file.truncate(members[-1].stack.end)
                if file is not main:
                    file.seek(0)
                    main.seek(end)
                    shutil.copyfileobj(file, main, 1 << 22)
                end += members[-1].stack.end
            main.seek(end)
            with zipfile.ZipFile(main, "w") as archive:
                archive.filelist += entries


class _Files:
    """A file per frame, which appears only once it is whole."""

    def __init__(self, target: Target, pipeline: Pipeline) -> None:
        self._target, self._pipeline = target, pipeline

    def add(self, result: Result) -> None:
        for target in files_of(self._target, f"_{result.index:06d}"):
            path = Path(target.path)
            if self._target.kind != "folder":
                path = path.with_name(_NUMBER.sub(lambda found: found[0] % result.index, path.name))
            draft = path.with_name(f".{path.name}.part")
            try:
                with open(draft, "wb") as file:
                    write(file, target, result, self._pipeline)
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)

    def close(self) -> None:
        pass


class _Raw:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._file: IO[bytes] | None = None

    def add(self, result: Result) -> None:
        if self._file is None:
            own = self._target.kind != "stdout"
            self._file = open(self._target.path if own else sys.stdout.fileno(), "wb", 0, closefd=own)  # noqa: SIM115
        _put(self._file, None, raw_bytes(result[self._target.names[0]]))

    def close(self) -> None:
        if self._file:
            self._file.close()


class Sinks:
    """No file is touched before the first result, so a stream that fails to start leaves an old one whole."""

    def __init__(self, targets: list[Target], pipeline: Pipeline, drops: bool) -> None:
        self._sinks = [(target, self._sink(target, pipeline, drops)) for target in targets]

    @staticmethod
    def _sink(target: Target, pipeline: Pipeline, drops: bool) -> Sink:
        if target.kind in ("stdout", "raw"):
            return _Raw(target)
        if target.kind == "folder" or _NUMBER.search(Path(target.path).name):
            return _Files(target, pipeline)
        if target.kind == "picture":
            path = Path(target.path)
            raise InputError(
                f"-o {path}: each frame is a picture, so number them: {path.with_stem(path.stem + '%06d')}"
            )
        return _Npy(target) if target.kind == "npy" else _Npz(target, drops)

    def add(self, result: Result, *, pipes: bool) -> None:
        """Write either to the files, or to what may be pipes, whose readers can hold a write up for good."""
        for target, sink in self._sinks:
            if _is_pipe(target) == pipes:
                with writing(target.path):
                    sink.add(result)

    def close(self) -> None:
        """Finish every file, even if one fails. Pipes are left alone, as a write to one may still be waiting."""
        with ExitStack() as stack:
            for target, sink in self._sinks:
                if not _is_pipe(target):
                    stack.enter_context(writing(target.path))
                    stack.callback(sink.close)


def _is_pipe(target: Target) -> bool:
    return target.kind == "stdout" or (
        target.kind == "raw" and os.path.exists(target.path) and not os.path.isfile(target.path)
    )
