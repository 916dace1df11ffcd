"""Reads an encoded picture's bytes from wherever they are. Reading may stall, as a pipe does; decoding never does."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import sys
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from clflow.errors import InputError
from clflow.util.workers import KeyedLocks

MOST_BYTES = 2 << 30
PATH = type(Path())
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
# A file known to be this short is read in one go. Others are read in chunks, and only if they start as a picture does.
_SHORT_BYTES, _CHUNK_BYTES = 16 << 20, 1 << 20
# By id. Reading moves a file's position and loads a lazy image, and one of those may be in a list twice.
being_read = KeyedLocks()


@dataclass(frozen=True, slots=True)
class FileBytes:
    """What a picture's file holds, and the name that errors about it carry, if it has one."""

    data: bytes = field(repr=False)
    name: str | None = None


def named(error: Exception, name: str | None) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(f"{name}: {cause}" if name else str(cause))


def is_cell(value: object) -> bool:
    """Whether it is a picture as Hugging Face's data sets store one."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _is_arrow_scalar(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyarrow"), "Scalar", ()))


def _is_buffer(value: object) -> bool:
    return isinstance(value, bytes | bytearray) or (isinstance(value, memoryview) and value.ndim == 1)


def is_in_memory(value: object) -> bool:
    """Whether it is an encoded picture that `read_bytes` takes with no I/O, and so without stalling."""
    return isinstance(value, FileBytes) or _is_buffer(value) or is_cell(value) or _is_arrow_scalar(value)


def is_open_file(value: object) -> bool:
    return hasattr(value, "read") and not hasattr(value, "__array__")


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"the file is past the limit of {MOST_BYTES >> 30} GiB for a picture")


def _to_the_end(read: Callable[[int], bytes | None], size: int = 0) -> bytes:
    """`size` is the file's if it is known, which saves the last, empty read."""
    chunks, total = [], 0
    while chunk := read(size + 1 if 0 < size <= _SHORT_BYTES else _CHUNK_BYTES):
        chunks.append(chunk)
        before, total = total, total + len(chunk)
        if total == size:
            break
        if before < _CHUNK_BYTES <= total:
            from clflow.sources.picture_files import check_signature

            check_signature(b"".join(chunks))
        check_size(max(total, size))
    return b"".join(chunks)


def read_path(path: os.PathLike[Any], descriptor: int | None = None) -> FileBytes:
    """A `descriptor` is one that the caller has opened the file with, and will close."""
    name = None
    try:
        name = os.fsdecode(path)
        # Each system call gives up the GIL and waits to get it back. `open` and `read` would make twice as many.
        own = os.open(name, _READ_ONLY) if descriptor is None else descriptor
        try:
            return FileBytes(_to_the_end(partial(os.read, own), os.fstat(own).st_size), name)
        finally:
            if descriptor is None:
                os.close(own)
    except (OSError, ValueError, InputError) as error:
        raise named(error, name) from error.__cause__


def _read_file(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase):
        raise InputError("the file is open as text; open it with mode 'rb'")
    if inspect.iscoroutinefunction(file.read):
        raise InputError("the file is asynchronous; pass `await file.read()`")
    # The members of a tar all move the position of the archive's one file.
    shared = file.raw.fileobj if isinstance(file, tarfile.ExFileObject) else file  # type: ignore[attr-defined]
    with being_read.holding(id(shared)):
        # A pipe, or a member of a tar that is read as a stream, is taken from where it stands.
        with contextlib.suppress(AttributeError, OSError):
            file.seek(0)
        try:
            read = file.read
            return _to_the_end(read) if isinstance(file, io.IOBase) else bytes(memoryview(read()))
        except tarfile.StreamError:
            raise InputError("its tar is read as a stream, and has gone past it; pass each member's `read()`") from None


def _held(source: Any) -> FileBytes:
    value, name = source.as_py() if _is_arrow_scalar(source) else source, None
    if is_cell(value):
        value, name = value["bytes"], value["path"] if isinstance(value["path"], str) else None
        if value is None and name:
            raise InputError(f"{name}: the cell has no bytes, and its path is never opened; pass pathlib.Path(path)")
    if isinstance(value, str):
        raise InputError("a str is never opened as a file, as it may be a stranger's text; pass pathlib.Path(name)")
    if not _is_buffer(value):
        raise InputError(f"expected a path, bytes, a binary file or a PIL image, not {type(value).__name__}")
    return FileBytes(bytes(value), name)


def read_bytes(source: Any) -> FileBytes:
    """The contents of a path, a buffer, an open file, a Hugging Face cell or an Arrow scalar.

    They are safe from whatever the caller does next with the source.
    """
    if type(source) is bytes:
        return FileBytes(source)
    if isinstance(source, FileBytes):
        return source
    if isinstance(source, os.PathLike):
        return read_path(source)
    if not is_open_file(source):
        return _held(source)
    name = own if isinstance(own := getattr(source, "name", None), str) else None
    try:
        return FileBytes(_read_file(source), name)
    except MemoryError:
        raise
    except Exception as error:
        # Archives and network libraries each have errors of their own for a file that breaks off.
        raise named(error, name) from (error.__cause__ if isinstance(error, InputError | OSError) else error)
