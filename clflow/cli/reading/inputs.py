"""Turns FILE and NAME=FILE arguments into a pipeline's inputs."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from clflow.cli.messages import counted
from clflow.cli.options import read_shapes, split_name
from clflow.cli.reading import arrays, boxes, camera, data_sets
from clflow.cli.reading.data_sets import Entry
from clflow.errors import InputError, PipelineError
from clflow.inputs import takes_clips
from clflow.ir.frame_formats import YUV_FORMATS, array_shape
from clflow.ir.tensor import COLORS, Array
from clflow.pipeline.model import Pipeline, box_inputs
from clflow.sources.clips import clip, is_clip
from clflow.sources.file_bytes import FileBytes, named, read_bytes
from clflow.sources.picture_files import format_of

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf|nan", re.ASCII | re.IGNORECASE)
# Enough for any picture's signature, and for a TGA's header and palette.
_START_BYTES = 2048
# The shape of a 1080p frame.
_EXAMPLES = {format: f"1080x1920x{len(letters)}" for format, letters in COLORS.items()} | {
    format: "x".join(map(str, array_shape(format, 1080, 1920))) for format in YUV_FORMATS
}


@contextmanager
def _reading(path: str) -> Iterator[IO[bytes]]:
    """A file that can seek. Errors from the block get its name."""
    with _naming(path), open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        yield file if file.seekable() else io.BytesIO(file.read())


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        raise named(error, path) from None
    except PipelineError as error:
        # From the JSON reader, which names the file and the line itself.
        raise InputError(str(error)) from None


def _split_member(path: str) -> tuple[str, str | None]:
    found = None if os.path.exists(path) else re.fullmatch(r"(.+?\.npz):(.+)", path, re.IGNORECASE)
    return (found[1], found[2]) if found else (path, None)


def _array(
    file: IO[bytes], start: bytes, path: str, member: str | None, name: str, dtype: np.dtype[Any]
) -> Array | None:
    """What a .npy, .npz or .json file holds, or None if the file is none of those."""
    if start.startswith(arrays.ZIP_MAGIC) and path.lower().endswith((".xlsx", ".ods", ".numbers")):
        raise InputError("it is a workbook; save the sheet as .csv")
    if start and arrays.NPY_MAGIC.startswith(start[: len(arrays.NPY_MAGIC)]):
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return arrays.as_declared(arrays.read_npy(file, size), dtype)
    if start.startswith(arrays.ZIP_MAGIC):
        with arrays.open_npz(file) as archive:
            member = member or (archive.names[0] if len(archive.names) == 1 else name)
            if member not in archive.names:
                held = ", ".join(archive.names[:20])
                advice = f"it has {held}; pick one as {path}:NAME" if held else "it holds no .npy arrays"
                raise InputError(f"it has no array {member!r}: {advice}")
            return arrays.as_declared(archive.read(member), dtype)
    if path.lower().endswith(".json") or start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        return arrays.read_json(path, file, dtype)
    if re.match(rb"\x80[\x02-\x05]", start):
        raise InputError("it is a pickle, which is never loaded; save the array with numpy.save")
    return None


def _contents(file: IO[bytes], path: str, pipeline: Pipeline, name: str, member: str | None = None) -> Any:
    """A file as the input `name` takes it. Its first bytes tell its kind, as suffixes are often wrong."""
    spec, holds = pipeline.inputs[name], box_inputs(pipeline).get(name)
    dtype, takes_boxes = np.dtype(spec.dtype or spec.default_dtype()), holds not in (None, "matrices")
    start = file.read(_START_BYTES)
    file.seek(0)
    if not start and (not takes_boxes or path.lower().endswith((".npy", ".npz"))):
        raise InputError("the file is empty")
    array = _array(file, start[:8], path, member, name, dtype) if start else None
    if takes_boxes and array is None:
        return boxes.from_table(file, pipeline, name, dtype)
    if array is not None:
        # One box, or none, is often written without the outer list.
        is_flat = takes_boxes and array.shape in ((0,), (4,))
        return boxes.in_pixels_surely(array.reshape(-1, 4) if is_flat else array) if takes_boxes else array
    if format_of(start) is None:
        raise InputError(
            "it is no .npy, .npz, .json or picture that can be read; "
            "raw frames, archives, and video for an input with no axis T go through `clflow stream`"
        )
    data = read_bytes(file).data
    if spec.format in YUV_FORMATS:
        return camera.photographed(data, pipeline, name)
    # It stays encoded, so that the engine can decode pictures side by side, or on the device.
    return FileBytes(data, path)


def read_file(path: str, pipeline: Pipeline, name: str) -> Any:
    path, member = _split_member(path)
    with _reading(path) as file:
        return _contents(file, path, pipeline, name, member)


def read_entry(entry: Entry, pipeline: Pipeline, name: str) -> Any:
    if entry.kind == "broken":
        raise InputError(f"{entry.name}: {entry.reason}")
    if entry.kind == "picture":
        is_yuv = pipeline.inputs[name].format in YUV_FORMATS
        return camera.photographed(read_bytes(entry.file), pipeline, name) if is_yuv else entry.file
    if not isinstance(entry.file, FileBytes):
        return read_file(entry.name, pipeline, name)
    with _naming(entry.name):
        return _contents(io.BytesIO(entry.file.data), entry.name, pipeline, name)


def _read_value(text: str, pipeline: Pipeline, name: str, sampling: Mapping[str, Any]) -> Any:
    """An argument is a file, or else a value written out: a number, true or false, or a list as in JSON."""
    if not os.path.exists(text):
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if _NUMBER.fullmatch(text):
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
        if text.startswith("[") and text.endswith("]"):
            with _naming(name):
                return _contents(io.BytesIO(os.fsencode(text)), name, pipeline, name)
        if re.fullmatch(r"[\d\s.,+-]+,[\d\s.,+-]+", text):
            raise InputError(f"{name}={text}: write a number with a decimal point, and several as '{name}=[1, 2.5]'")
    elif takes_clips(pipeline.inputs[name]) and os.path.isfile(text) and data_sets.may_be_video(text):
        return clip(text, **sampling)
    return read_file(text, pipeline, name)


def _inputs_held(path: str, names: Collection[str]) -> list[str]:
    """The inputs that a .npz file has arrays for, by name."""
    if not path.lower().endswith(".npz") or not os.path.isfile(path):
        return []
    with _reading(path) as file, arrays.open_npz(file) as archive:
        return [name for name in names if name in archive.names]


def _assign(pipeline: Pipeline, given: Sequence[str], taken: Collection[str]) -> dict[str, list[str]]:
    """Each input's files. Those without a name go to the inputs that are left: all to one, or one to each."""
    pairs = [split_name(each, pipeline.inputs, "input") for each in given]
    free = [name for name in required(pipeline) if name not in taken and name not in dict(pairs)]
    files: dict[str, list[str]] = {}
    unnamed = []
    for name, path in pairs:
        names = [name] if name else _inputs_held(path, free) if len(free) > 1 else []
        for each in names:
            files.setdefault(each, []).append(path)
        if not names:
            unnamed.append(path)
    free = [name for name in free if name not in files]
    if unnamed and len(free) == 1:
        files[free[0]] = unnamed
    elif len(unnamed) <= len(free):
        files |= {name: [path] for name, path in zip(free, unnamed)}
    else:
        raise InputError(
            f"cannot tell which input {unnamed[-1]} is for; write NAME=FILE, with {' or '.join(pipeline.inputs)}"
        )
    return files


def read_inputs(
    pipeline: Pipeline,
    files: Sequence[str] | None,
    shapes: Sequence[str] | None = None,
    taken: Collection[str] = (),
    recursive: bool = False,
    sampling: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """By input: a number, an array, a picture, a Frame, a list of those, or a bare shape.

    `taken` are inputs that come from elsewhere, so that nothing without a name goes to them. Beside those, boxes in
    shares of a picture stay so, as its size is not known yet. `sampling` chooses the frames of a video's clip.
    """
    shaped = [name for each in shapes or () if (name := split_name(each, pipeline.inputs, "input")[0])]
    values: dict[str, Any] = {}
    for name, given in _assign(pipeline, files or (), [*taken, *shaped]).items():
        items = []
        for each in given:
            if os.path.isdir(each):
                entries = data_sets.folder(each, recursive).entries
                items += [read_entry(entry, pipeline, name) for entry in entries if entry.kind != "other"]
            else:
                items.append(_read_value(each, pipeline, name, sampling or {}))
        values[name] = items if len(given) > 1 or os.path.isdir(given[0]) else items[0]
    values |= read_shapes(pipeline, shapes, [*taken, *values])
    if taken or not any(
        isinstance(value, boxes.Shares) for item in items_of(pipeline, values) for value in item.values()
    ):
        return values
    require_sizes(pipeline, values)
    items = [boxes.in_pixels(item) for item in items_of(pipeline, values)]
    is_batch = any(isinstance(value, list) for value in values.values())
    return values | {
        name: [item[name] for item in items] if is_batch else items[0][name]
        for name in values.keys() & box_inputs(pipeline)
    }


def items_of(pipeline: Pipeline, values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inputs of each item of a batch, or of the one run."""
    counts = {
        name: len(value)
        for name, value in values.items()
        if isinstance(value, list) and not is_clip(value, pipeline.inputs[name])
    }
    if len(set(counts.values())) > 1:
        given = " and ".join(f"{counted(count, 'item')} for {name!r}" for name, count in counts.items())
        raise InputError(f"there are {given}; give each input as many as the others, or one for all")
    return [
        {name: value[at] if name in counts else value for name, value in values.items()}
        for at in range(max(counts.values(), default=1))
    ]


def required(pipeline: Pipeline) -> list[str]:
    """An input that a stream carries over from the frame before has its own first value."""
    return [name for name, spec in pipeline.inputs.items() if spec.initial is None]


def require(pipeline: Pipeline, given: Collection[str]) -> None:
    for name in required(pipeline):
        if name not in given:
            or_number = "" if pipeline.inputs[name].format else f" or {name}=NUMBER"
            raise InputError(f"input {name!r} is missing; give it as {name}=FILE{or_number}")


def unsized(pipeline: Pipeline, given: Collection[str]) -> list[str]:
    """The inputs whose shape is neither given nor declared in full."""
    return [
        name
        for name, spec in pipeline.inputs.items()
        if name not in given
        and spec.initial is None
        and (spec.shape is None or not all(isinstance(size, int) for size in spec.shape))
    ]


def require_sizes(pipeline: Pipeline, given: Collection[str]) -> None:
    for name in unsized(pipeline, given):
        format = pipeline.inputs[name].format
        example = _EXAMPLES.get(format or "", "AxBxC")
        raise InputError(f"the size of input {name!r} is open; give a file, or --shape {name}={example}")
