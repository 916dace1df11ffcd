"""Lists the pictures and arrays in a folder, a tar or a zip archive. Nothing is unpacked to disk."""

from __future__ import annotations

import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from clflow.cli.messages import counted, note
from clflow.cli.reading.arrays import NPY_MAGIC
from clflow.errors import InputError
from clflow.sources.file_bytes import FileBytes, check_size, named
from clflow.sources.picture_files import format_of

# A file with such a suffix is meant as a picture, so it is an error if it is none. Other files go by their contents.
_PICTURE_SUFFIXES = frozenset(
    "jpg jpeg jfif jpe mpo png bmp gif tif tiff webp avif heic heif ppm pgm pbm pnm jp2 ico qoi tga".split()  # noqa: SIM905
)
# These have no signature, or one that video and other files start with too.
_BY_SUFFIX_ONLY = (None, "TGA", "ICO")
# A BMP and a Netpbm file start with two letters, as a text may.
_TEXT = re.compile(rb"BM[^\0]{16}|P.\S|P.\s+[^\s\d#]", re.DOTALL)
_ANIMATIONS = ("gif", "apng", "avifs", "mjpg", "mjpeg")
_START_BYTES = 512
_ARCHIVE_ERRORS = (OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_NO_PICTURE = "it is no picture or .npy file"
_NAMES_SHOWN = 5

Kind = Literal["picture", "array", "broken", "other"]


class Entry(NamedTuple):
    """A file of a data set. A broken one is an error, and any other is left out; `reason` says why."""

    name: str
    kind: Kind
    file: os.PathLike[str] | FileBytes | None = None
    reason: str = ""


@dataclass
class DataSet:
    """`total` counts the pictures and arrays. An archive gives an estimate, which it improves as it is read."""

    name: str
    entries: Iterable[Entry] = ()
    total: int | None = None
    is_estimate: bool = False
    skipped: int = 0


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _kind(name: str, read_start: Callable[[], bytes]) -> Kind:
    """Only a file whose suffix says nothing is opened."""
    suffix = _suffix(name)
    if suffix in _PICTURE_SUFFIXES or suffix == "npy":
        return "array" if suffix == "npy" else "picture"
    start = read_start()
    if start.startswith(NPY_MAGIC):
        return "array"
    return "other" if format_of(start) in _BY_SUFFIX_ONLY or _TEXT.match(start) else "picture"


def _start_of(path: str | os.PathLike[str], count: int = _START_BYTES) -> bytes:
    with open(path, "rb") as file:
        return file.read(count)


def _natural(name: str) -> tuple[list[str | int], str]:
    """Numbers in names sort by their value: 2 before 10."""
    parts: list[Any] = re.split(r"([0-9]+)", name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def _is_hidden(member: str) -> bool:
    return any(part.startswith(".") and part not in (".", "..") for part in member.split("/"))


def _walk(folder: str, recursive: bool, outputs: Collection[str], above: Sequence[str] = ()) -> Iterator[Entry]:
    real = os.path.realpath(folder)
    if real in above:
        yield Entry(folder, "other", reason="it links to a folder above it")
        return
    with os.scandir(folder) as listing:
        found = sorted((file for file in listing if file.name[0] != "."), key=lambda file: _natural(file.name))
    written = {os.path.basename(path) for path in outputs if os.path.dirname(path) == real}
    for file in found:
        try:
            if file.name in written:
                yield Entry(file.path, "other", reason="it is an output of this command")
            elif file.is_file() or not os.path.exists(file):
                kind = _kind(file.name, partial(_start_of, file))
                yield Entry(file.path, kind, file, _NO_PICTURE if kind == "other" else "")
            elif not file.is_dir():
                yield Entry(file.path, "other", reason=_NO_PICTURE)
            elif recursive:
                yield from _walk(file.path, recursive, outputs, (*above, real))
            else:
                yield Entry(file.path, "other", reason="it is a folder, which --recursive would read")
        except OSError as error:
            yield Entry(file.path, "broken", reason=error.strerror or str(error))


def folder(path: str, recursive: bool = False, outputs: Collection[str] = ()) -> DataSet:
    """In natural order, without hidden files and the `outputs` that the command will write."""
    try:
        entries = list(_walk(path, recursive, [os.path.realpath(output) for output in outputs]))
    except OSError as error:
        raise named(error, path) from None
    report_left_out([entry for entry in entries if entry.kind == "other"])
    if not (total := sum(entry.kind != "other" for entry in entries)):
        raise InputError(f"{path}: the folder holds no pictures or .npy files")
    return DataSet(path, entries, total)


def report_left_out(entries: Sequence[Entry]) -> None:
    for reason in dict.fromkeys(entry.reason for entry in entries):
        names = [entry.name for entry in entries if entry.reason == reason]
        more = f", and {counted(len(names) - _NAMES_SHOWN, 'other')}" * (len(names) > _NAMES_SHOWN)
        note(f"warning: left out, as {reason}: {', '.join(names[:_NAMES_SHOWN])}{more}")


def _member(name: str, size: int, open_member: Callable[[], Any]) -> Entry:
    try:
        with open_member() as file:
            kind = _kind(name, partial(file.peek, _START_BYTES))
            if kind == "other":
                return Entry(name, kind, reason=_NO_PICTURE)
            check_size(size)
            return Entry(name, kind, FileBytes(file.read(), name))
    except (InputError, KeyError, *_ARCHIVE_ERRORS) as error:
        return Entry(name, "broken", reason=f"it cannot be read from the archive: {error}")


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged header for the archive's end, which would lose the members after it in silence."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


def _tar_members(path: str) -> Iterator[tuple[Entry, float]]:
    """In the order in which they lie, as a compressed tar can only be read forwards."""
    size = os.path.getsize(path)
    with open(path, "rb") as file, tarfile.open(fileobj=file, tarinfo=_CheckedHeader) as tar:
        for member in tar:
            name = f"{path}/{member.name.removeprefix('./')}"
            if member.isdir() or _is_hidden(member.name):
                continue
            if member.isfile() or member.islnk():
                yield _member(name, member.size, partial(tar.extractfile, member)), file.tell() / size
            else:
                yield Entry(name, "other", reason="it is a symbolic link or a device"), file.tell() / size


def _zip_members(path: str) -> Iterator[tuple[Entry, float]]:
    with zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if not each.is_dir() and not _is_hidden(each.filename)]
        for count, member in enumerate(sorted(members, key=lambda each: _natural(each.filename)), 1):
            entry = _member(f"{path}/{member.filename}", member.file_size, partial(archive.open, member))
            yield entry, count / len(members)


def _archive(path: str, members: Iterator[tuple[Entry, float]]) -> DataSet:
    """`members` come with the share of the archive that has been read."""

    def entries() -> Iterator[Entry]:
        count, others = 0, []
        try:
            for entry, share in members:
                if entry.kind == "other":
                    others.append(entry)
                else:
                    count += 1
                    found.total = round(count / share)
                yield entry
        except _ARCHIVE_ERRORS as error:
            count += 1
            yield Entry(path, "broken", reason=f"the archive is damaged or cut short, and the rest is lost: {error}")
        found.total, found.is_estimate = count, False
        report_left_out(others)

    found = DataSet(path, entries(), is_estimate=True)
    return found


def _is_tar(path: str) -> bool:
    """One that is damaged from its start is known by its name."""
    if re.search(r"\.(tar(\.\w+)?|t[gx]z|tbz2)$", path, re.IGNORECASE):
        return True
    try:
        with tarfile.open(path) as tar:
            return tar.next() is not None
    except _ARCHIVE_ERRORS:
        return False


def _is_animation(path: str, start: bytes) -> bool:
    """Motion JPEG is one JPEG after another. So is a photo with a second view, but that says so in an MPF segment."""
    if format_of(start) == "JPEG" and _suffix(path) not in (*_PICTURE_SUFFIXES, *_ANIMATIONS):
        data = _start_of(path, 16 << 20)
        return b"MPF\0" not in data and re.search(rb"\xff\xd9\0*\xff\xd8\xff", data) is not None
    return format_of(start) == "GIF" or _suffix(path) in _ANIMATIONS


def open_file(path: str) -> DataSet | None:
    """An archive, or a lone picture, as a data set. Anything else may be video."""
    try:
        start = _start_of(path)
        if start.startswith((b"PK\3\4", b"PK\5\6")):
            return _archive(path, _zip_members(path))
        if _is_tar(path):
            return _archive(path, _tar_members(path))
        if _kind(path, lambda: start) == "picture" and not _is_animation(path, start):
            return DataSet(path, [Entry(path, "picture", Path(path))], 1)
    except OSError as error:
        raise named(error, path) from None
    return None


def may_be_video(path: str) -> bool:
    return open_file(path) is None and _suffix(path) != "json" and not _start_of(path).startswith(NPY_MAGIC)
