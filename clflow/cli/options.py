"""The arguments and options that several commands take."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clflow import resources
from clflow.errors import InputError

if TYPE_CHECKING:
    from clflow.engine import Engine
    from clflow.ir.tensor import Shape
    from clflow.pipeline.model import Pipeline

PipelineArgument = Annotated[
    str, typer.Argument(metavar="PIPELINE", help="A pipeline's JSON file, or a preset's name.", show_default=False)
]
InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        help="FILE or NAME=FILE: .npy, .npz, .json, a picture or a folder; or NAME=NUMBER. "
        "Several for one input are a batch.",
        show_default=False,
    ),
]
DeviceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--device",
        "-d",
        metavar="DEVICE",
        help="gpu, cpu, an index or part of a name; by default the best. Repeat it to use several.",
        show_default=False,
    ),
]
AllowKernelsOption = Annotated[
    bool, typer.Option("--allow-kernels", help="Trust the OpenCL C in the pipeline's kernel stages.")
]
RecursiveOption = Annotated[bool, typer.Option("--recursive", "-r", help="Read the folders inside a folder too.")]
Decode = StrEnum("Decode", ["auto", "device", "host"])
DecodeOption = Annotated[Decode, typer.Option(help="Where JPEGs are decoded. It never changes a value.")]
SeedOption = Annotated[
    int | None, typer.Option(min=0, help="Makes what random stages draw repeatable.", show_default=False)
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="[NAME=]AxB...",
        help="An input's array shape, in place of a file: 1080x1920x3, or 1620x1920 for 1080p NV12.",
        show_default=False,
    ),
]


def load_pipeline(given: str, allow_kernels: bool = False) -> Pipeline:
    """As in Python, but a bare word that is no preset may be a file too, as the shell would complete it."""
    from clflow.pipeline.model import as_pipeline

    is_file = given not in resources.preset_names() and os.path.isfile(given)
    return as_pipeline(Path(given) if is_file else given, allow_kernels=allow_kernels)


def make_engine(devices: Sequence[str] | None, **options: Any) -> Engine:
    from clflow.engine import Engine

    return Engine(device=devices[0] if devices and len(devices) == 1 else devices or None, **options)


def split_name(given: str, names: Collection[str], kind: str) -> tuple[str | None, str]:
    """The two parts of NAME=FILE. A path may hold an equals sign too."""
    from clflow.util.spelling import suggestion

    name, equals, rest = given.partition("=")
    if equals and name in names:
        if not rest:
            raise InputError(f"{kind} {name!r}: nothing follows the equals sign")
        return name, rest
    if equals and re.fullmatch(r"\w+", name) and not os.path.exists(given):
        hint = suggestion(name, names) or f"; it has {', '.join(names)}"
        raise InputError(f"the pipeline has no {kind} {name!r}{hint}")
    return None, given


def parse_shape(text: str) -> Shape:
    sizes = re.split(r"\s*[x,*\N{MULTIPLICATION SIGN}]\s*", text.strip("()[], ").lower())
    if not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        raise InputError(f"{text!r} is not a shape; write whole numbers joined by x, such as 1080x1920x3")
    return tuple(map(int, sizes))


def read_shapes(pipeline: Pipeline, given: Sequence[str] | None, taken: Collection[str] = ()) -> dict[str, Shape]:
    """Shapes without a name go, in order, to the inputs that nothing else is given for."""
    pairs = [split_name(each, pipeline.inputs, "input") for each in given or ()]
    free = [name for name in pipeline.inputs if name not in taken and name not in dict(pairs)]
    shapes = {}
    for name, text in pairs:
        if name is None and not free:
            raise InputError(f"--shape {text}: every input is given already")
        name = name or free.pop(0)
        if name in shapes or name in taken:
            raise InputError(f"input {name!r} is given twice")
        shapes[name] = parse_shape(text)
    return shapes
