"""Reads `-o` arguments, and writes one result to them."""

from __future__ import annotations

import io
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple
from urllib.parse import quote

import numpy as np

from clflow.cli.options import split_name
from clflow.cli.writing.preview import as_numbers, picture
from clflow.errors import ClflowError, InputError
from clflow.ir.small_floats import SMALL_FLOATS
from clflow.ir.tensor import Array, TensorType
from clflow.pipeline.model import Pipeline, wiring
from clflow.result import Result
from clflow.util.atomic import replacing

_PICTURES = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".bmp": "BMP",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
}
_VIDEOS = (".mp4", ".mov", ".mkv")
Kind = Literal["npy", "npz", "picture", "video", "raw", "folder", "stdout"]


class Target(NamedTuple):
    """A place to write to, and the outputs that go there."""

    path: str
    kind: Kind
    names: tuple[str, ...]


def _kind(path: str) -> Kind:
    suffix = Path(path).suffix.lower()
    if path == "-":
        return "stdout"
    if path.endswith(("/", os.sep)) or os.path.isdir(path):
        return "folder"
    if suffix in (".npy", ".npz"):
        return "npy" if suffix == ".npy" else "npz"
    if suffix in _PICTURES or suffix in _VIDEOS:
        return "picture" if suffix in _PICTURES else "video"
    if suffix in (".raw", ".bin") or (os.path.exists(path) and not os.path.isfile(path)):
        return "raw"
    if suffix or not path or os.path.exists(path):
        raise InputError(
            f"-o {path}: the name must end in .npz, .npy, .raw, {', '.join([*_PICTURES, *_VIDEOS])}; "
            "in / for a folder; or be -"
        )
    return "folder"


def read_targets(pipeline: Pipeline, given: Sequence[str] | None, is_stream: bool = False) -> list[Target]:
    """Whatever can be seen to be wrong is refused here, before any work is done."""
    outputs = tuple(wiring(pipeline).outputs)
    targets: dict[str, Target] = {}
    for each in given or ():
        name, path = split_name(each, outputs, "output")
        kind, key = _kind(path), os.path.realpath(path)
        names = (*(targets[key].names if key in targets else ()), *((name,) if name else outputs))
        if len(set(names)) < len(names):
            raise InputError(f"-o {path} is given twice")
        if len(names) > 1 and kind not in ("npz", "folder"):
            raise InputError(
                f"-o {path} holds one output, not {', '.join(names)}; "
                f"pick one with -o {names[0]}={path}, or use a .npz file or a folder"
            )
        if kind == "video" and not is_stream:
            raise InputError(f"-o {path}: video is written by `clflow stream`")
        if kind == "stdout" and sys.stdout.isatty():
            raise InputError("-o - writes raw bytes, so send standard output to a pipe or a file")
        if kind != "folder" and not Path(path).parent.is_dir():
            raise InputError(f"-o {path}: there is no folder {Path(path).parent}")
        targets[key] = Target(path, kind, names)
    return list(targets.values())


def output_types(result: Result) -> dict[str, TensorType]:
    """Of a batch that came as a list, these are the types of its first item. A plan may have outputs of its own."""
    return {output.name: output.type for output in result._trail[0][0] if output.name in result}


def pixel_aspect(result: Result, name: str) -> float:
    """A pixel's width over its height."""
    return float(next(output.way_back.aspect for output in result._trail[0][0] if output.name == name))


def item_of(result: Result, item: int, index: int) -> Result:
    """One item of a list that was not joined, as a stream would have given it."""
    own = Result({name: items[item] for name, items in result.items()}, result._trail[item : item + 1])
    own.index = index
    return own


def form_of(array: Array, type: TensorType) -> str:
    words = type.describe().removeprefix(str(type))
    if type.packing:
        words = f" {type.packing} image"
    elif type.layout and array.ndim > len(type.stored_shape):
        words = f" N{words.lstrip()}"
    return f"{array.dtype}{list(array.shape)}{words}"


def summary(array: Array) -> str:
    array = as_numbers(array)
    if array.dtype.kind not in "biuf" or not array.size:
        return ""
    finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
    others = f", {array.size - finite.size:,} not finite" if finite.size < array.size else ""
    if not finite.size:
        return others
    return f", from {finite.min():.6g} to {finite.max():.6g}, mean {finite.mean(dtype=np.float64):.6g}{others}"


def _file_stem(name: str) -> str:
    """An output's name comes from the pipeline file, and must not lead out of the folder."""
    # Outside UTF-8 locales, a file's name cannot hold every letter.
    letters = r"\w" if os.fsdecode(name.encode(sys.getfilesystemencoding(), "ignore")) == name else "A-Za-z0-9_"
    return re.sub(rf"^\.|[^{letters}.-]", lambda found: "%2E" if found[0] == "." else quote(found[0], safe=""), name)


def npy_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """.npy has no name for bfloat16 and float8. They go as raw elements, which nobody can take for integers."""
    return np.dtype(f"V{dtype.itemsize}") if dtype.name in SMALL_FLOATS else dtype


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ClflowError(f"cannot write {path}: {error.strerror or error}") from None


def open_npz_entry(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(f"{name}.npy", "w", force_zip64=True)


def _encoded_picture(target: Target, result: Result, pipeline: Pipeline) -> memoryview:
    name, format = target.names[0], _PICTURES[Path(target.path).suffix.lower()]
    image = picture(result[name], output_types(result)[name], pipeline, name)
    # Given a real file, Pillow does not notice when a full disk takes only part of its last write.
    encoded = io.BytesIO()
    try:
        (image.convert("RGB") if (format, image.mode) == ("JPEG", "RGBA") else image).save(encoded, format, quality=95)
    except ValueError as error:
        raise InputError(f"-o {target.path}: {error}") from None
    return encoded.getbuffer()


def _write(file: IO[bytes], target: Target, result: Result, pipeline: Pipeline) -> None:
    arrays = {name: result[name].view(npy_dtype(result[name].dtype)) for name in target.names}
    if target.kind == "npz":
        # numpy.savez would take an output called "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with open_npz_entry(archive, name) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
    elif target.kind == "picture":
        file.write(_encoded_picture(target, result, pipeline))
    else:
        array = arrays[target.names[0]]
        if target.kind == "npy":
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(raw_bytes(array))
    file.flush()


def files_of(target: Target, ending: str = "") -> list[Target]:
    """A folder stands for one .npy file per output."""
    if target.kind != "folder":
        return [target]
    with writing(target.path):
        os.makedirs(target.path, exist_ok=True)
    return [
        Target(os.path.join(target.path, f"{_file_stem(name)}{ending}.npy"), "npy", (name,)) for name in target.names
    ]


def save(targets: Sequence[Target], result: Result, pipeline: Pipeline, *, sync: bool = True) -> None:
    """No file is replaced until every one is written. `sync` is as for `replacing`."""
    with ExitStack() as stack:
        for target in [file for each in targets for file in files_of(each)]:
            stack.enter_context(writing(target.path))
            to_file = target.kind != "stdout"
            file = stack.enter_context(replacing(target.path, sync=sync)) if to_file else sys.stdout.buffer
            _write(file, target, result, pipeline)
