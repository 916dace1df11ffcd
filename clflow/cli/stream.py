"""`clflow stream`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from clflow.cli.options import AllowKernelsOption, DeviceOption, PipelineArgument, load_pipeline, make_engine
from clflow.errors import InputError

if TYPE_CHECKING:
    from clflow.cli.recorder import Recorder
    from clflow.engine import Engine
    from clflow.pipeline import Pipeline

Overflow = StrEnum("Overflow", ["wait", "drop_oldest"])
Matrix = StrEnum("Matrix", ["bt601", "bt709", "bt2020"])
Range = StrEnum("Range", ["limited", "full"])


def _about_source(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, show_default=False, case_sensitive=False, **settings)


def _streamed_input(pipeline: Pipeline, source: str, fixed: list[str]) -> tuple[str, str]:
    """The input that the source feeds, and the source without any NAME= before it."""
    name, _, rest = source.partition("=")
    free = [each for each in pipeline.inputs if each not in fixed]
    if rest and name in free:
        return name, rest
    if not free:
        raise InputError("every input is given as a file, which leaves none for the source")
    return next((each for each in free if pipeline.inputs[each].format), free[0]), source


def _pairs(options: list[str] | None) -> dict[str, str]:
    for option in options or ():
        if "=" not in option:
            raise InputError(f"--option is KEY=VALUE, not {option}")
    return dict(option.split("=", 1) for option in options or ())


async def _pump(engine: Engine, pipeline: Pipeline, items: Iterator[Any], drops: bool, recorder: Recorder) -> None:
    # Every source here gives each frame memory of its own, so none needs copying.
    async with engine.stream(pipeline, items, overflow="drop_oldest" if drops else "wait", copy=False) as results:
        async for result in results:
            recorder.tally.dropped = results.dropped
            recorder.add(result)


def stream(
    pipeline: PipelineArgument,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A video file, a camera's index or device, a URL, a folder of pictures, or - for raw frames.",
            show_default=False,
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME=FILE", help="Other inputs, the same for every frame.", show_default=False),
    ] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="[NAME=]FILE",
            help="x.npz or a folder/ for every output; x.npy, x%06d.png, x.raw or - for one.",
            show_default=False,
        ),
    ] = None,
    frames: Annotated[
        int | None, typer.Option("--frames", "-n", min=1, help="Stop after reading this many.", show_default=False)
    ] = None,
    overflow: Annotated[
        Overflow | None,
        typer.Option(help="When frames come too fast. By default only live sources drop.", show_default=False),
    ] = None,
    depth: Annotated[int | None, typer.Option(min=1, help="Frames on their way at once, per device.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    device: DeviceOption = None,
    allow_kernels: AllowKernelsOption = False,
    size: Annotated[
        str | None, _about_source("--size", "-s", metavar="WxH", help="Of raw frames or a camera, as for FFmpeg.")
    ] = None,
    pixel_format: Annotated[
        str | None,
        _about_source("--pixel-format", "--pix-fmt", help="Of raw frames or a camera. By default the input's format."),
    ] = None,
    matrix: Annotated[Matrix | None, _about_source(help="Overrides the source's colour matrix.")] = None,
    range: Annotated[Range | None, _about_source(help="Overrides the source's range.")] = None,
    convert: Annotated[
        bool, _about_source("--convert", help="Convert video on the CPU, for pixel formats that no kernel reads.")
    ] = False,
    demuxer: Annotated[str | None, _about_source(help="FFmpeg's input format, where it cannot tell.")] = None,
    option: Annotated[
        list[str] | None, _about_source(metavar="KEY=VALUE", help="An FFmpeg input option. Repeatable.")
    ] = None,
    timeout: Annotated[
        float, _about_source(min=0.001, help="Seconds to wait for a camera or the network; by default 10.")
    ] = 10,
) -> None:
    """Run a pipeline on a video, a camera, a folder or a pipe."""
    import anyio

    from clflow.cli.frames import SourceOptions, adapt, open_source
    from clflow.cli.inputs import read_inputs, require
    from clflow.cli.outputs import read_targets
    from clflow.cli.recorder import Recorder
    from clflow.cli.sinks import Sinks

    loaded = load_pipeline(pipeline, allow_kernels)
    targets = read_targets(loaded, output)
    for target in targets:
        if os.path.isfile(source) and os.path.isfile(target.path) and os.path.samefile(source, target.path):
            raise InputError(f"-o {target.path} would overwrite the source while it is read")
    named = [name for name in loaded.inputs if any(each.startswith(f"{name}=") for each in inputs or ())]
    name, source = _streamed_input(loaded, source, named)
    fixed = read_inputs(loaded, inputs, taken=[name])
    require(loaded, [name, *fixed])
    options = SourceOptions(
        size, pixel_format, matrix and matrix.value, range and range.value, convert, demuxer, _pairs(option), timeout
    )
    opened = open_source(source, loaded, name, options)
    drops = opened.live if overflow is None else overflow is Overflow.drop_oldest
    recorder = Recorder(Sinks(targets, loaded, drops))

    def work() -> None:
        with make_engine(device, depth=depth) as engine:
            adapted, items = adapt(itertools.islice(opened.items, frames), loaded, name)
            recorder.tally.total = min(filter(None, (opened.total, frames)), default=None)
            anyio.run(_pump, engine, adapted, (item | fixed for item in items), drops, recorder)

    recorder.run(work, quiet)
