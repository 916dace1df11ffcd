"""Turns FILE and NAME=FILE arguments into a pipeline's inputs."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import UnidentifiedImageError

from clflow.cli.options import read_shapes, split_name
from clflow.cli.reading import arrays, box_tables, camera
from clflow.errors import InputError, PipelineError
from clflow.ir.frame_formats import YUV_FORMATS, array_shape
from clflow.ir.tensor import COLORS
from clflow.pipeline.model import Pipeline, box_inputs
from clflow.sources import pictures
from clflow.sources.boxes import in_dtype

PICTURE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "jpg jpeg jfif jpe png bmp gif tif tiff webp avif ppm pgm pbm pnm jp2 ico qoi tga".split()  # noqa: SIM905
)
# The shape of a 1080p frame.
_EXAMPLES = {format: f"1080x1920x{len(letters)}" for format, letters in COLORS.items()} | {
    format: "x".join(map(str, array_shape(format, 1080, 1920))) for format in YUV_FORMATS
}


def files_in(folder: Path) -> list[Path]:
    """The pictures and .npy files of a folder, with numbers in their names in numeric order: 2 before 10."""

    def natural(path: Path) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", path.name.casefold())
        return [int(part) if at % 2 else part for at, part in enumerate(parts)], path.name

    try:
        found = [
            path
            for path in folder.iterdir()
            if path.suffix.lower() in {*PICTURE_SUFFIXES, ".npy"} and path.name[0] != "." and not path.is_dir()
        ]
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    if not found:
        raise InputError(f"{folder}: the folder holds no pictures or .npy files")
    return sorted(found, key=natural)


@contextmanager
def _reading(path: str) -> Iterator[tuple[IO[bytes], bytes]]:
    """A file that can seek, and its first bytes. Errors from the block get its name."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            start = file.read(8)
            if not start:
                raise InputError("the file is empty")
            file.seek(0)
            yield file, start
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except PipelineError as error:
        # From the JSON reader, which names the file and the line itself.
        raise InputError(str(error)) from None


def _split_member(path: str) -> tuple[str, str | None]:
    found = None if os.path.exists(path) else re.fullmatch(r"(.+?\.npz):(.+)", path, re.IGNORECASE)
    return (found[1], found[2]) if found else (path, None)


def read_file(path: str, pipeline: Pipeline, name: str) -> Any:
    """One file, as the input `name` takes it. Its contents tell its kind, as suffixes are often wrong."""
    path, member = _split_member(path)
    spec, boxes = pipeline.inputs[name], name in box_inputs(pipeline)
    dtype = np.dtype(spec.dtype or spec.default_dtype())
    with _reading(path) as (file, start):
        if start.startswith(arrays.ZIP_MAGIC) and path.lower().endswith((".xlsx", ".ods", ".numbers")):
            raise InputError("it is a workbook; save the sheet as .csv")
        if start.startswith(arrays.NPY_MAGIC) or arrays.NPY_MAGIC.startswith(start):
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
            array = arrays.read_json(path, file, dtype)
            # One box, or none, is often written without the outer list.
            return array.reshape(-1, 4) if boxes and array.shape in ((0,), (4,)) else array
        if re.match(rb"\x80[\x02-\x05]", start):
            raise InputError("it is a pickle, which is never loaded; save the array with numpy.save")
        return in_dtype(box_tables.read_boxes(file), dtype) if boxes else _read_picture(file, pipeline, name)


def _read_picture(file: IO[bytes], pipeline: Pipeline, name: str) -> Any:
    spec = pipeline.inputs[name]
    try:
        is_yuv = spec.format in YUV_FORMATS
        return camera.photographed(file, pipeline, name) if is_yuv else pictures.for_input(file, spec)
    except InputError as error:
        if not isinstance(error.__cause__, UnidentifiedImageError):
            raise
        raise InputError(
            "it is no .npy, .npz, .json or picture that can be read; video and raw frames go through `clflow stream`"
        ) from None


def _inputs_held(path: str, names: Collection[str]) -> list[str]:
    """The inputs that a .npz file has arrays for, by name."""
    if not path.lower().endswith(".npz") or not os.path.isfile(path):
        return []
    with _reading(path) as (file, _), arrays.open_npz(file) as archive:
        return [name for name in names if name in archive.names]


def _assign(pipeline: Pipeline, given: Sequence[str], taken: Collection[str]) -> dict[str, list[str]]:
    """Each input's files. Those without a name go to the inputs that are left: all to one, or one to each."""
    pairs = [split_name(each, pipeline.inputs, "input") for each in given]
    free = [name for name in pipeline.inputs if name not in taken and name not in dict(pairs)]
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
    pipeline: Pipeline, files: Sequence[str] | None, shapes: Sequence[str] | None = None, taken: Collection[str] = ()
) -> dict[str, Any]:
    """By input: an array, a Frame, a list of those, or a bare shape. What is not given is left out.

    `taken` are inputs that come from elsewhere, so that nothing without a name goes to them.
    """
    shaped = [name for each in shapes or () if (name := split_name(each, pipeline.inputs, "input")[0])]
    values: dict[str, Any] = {}
    for name, given in _assign(pipeline, files or (), [*taken, *shaped]).items():
        paths = [str(path) for each in given for path in (files_in(Path(each)) if os.path.isdir(each) else [each])]
        items = [read_file(path, pipeline, name) for path in paths]
        values[name] = items[0] if paths == given and len(items) == 1 else items
    return values | read_shapes(pipeline, shapes, [*taken, *values])


def require(pipeline: Pipeline, given: Collection[str]) -> None:
    for name in pipeline.inputs:
        if name not in given:
            raise InputError(f"input {name!r} is missing; give it as {name}=FILE")


def unsized(pipeline: Pipeline, given: Collection[str]) -> list[str]:
    """The inputs whose shape is neither given nor declared in full."""
    return [
        name
        for name, spec in pipeline.inputs.items()
        if name not in given and (spec.shape is None or not all(isinstance(size, int) for size in spec.shape))
    ]


def require_sizes(pipeline: Pipeline, given: Collection[str]) -> None:
    for name in unsized(pipeline, given):
        format = pipeline.inputs[name].format
        example = _EXAMPLES.get(format or "", "AxBxC")
        raise InputError(f"the size of input {name!r} is open; give a file, or --shape {name}={example}")
