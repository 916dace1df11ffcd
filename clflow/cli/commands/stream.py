"""`clflow stream`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Annotated, Any, cast

import typer

from clflow.cli.options import (
    AllowKernelsOption,
    Decode,
    DecodeOption,
    DeviceOption,
    PipelineArgument,
    RecursiveOption,
    SeedOption,
    load_pipeline,
    make_engine,
)
from clflow.errors import InputError
from clflow.frame import MATRICES, RANGES, matrix_and_range

Overflow = StrEnum("Overflow", ["wait", "drop_oldest"])
Errors = StrEnum("Errors", ["raise", "skip"])


def _about_source(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, show_default=False, **settings)


def _pairs(options: list[str] | None) -> dict[str, str]:
    for option in options or ():
        if "=" not in option:
            raise InputError(f"--option is KEY=VALUE, not {option}")
    return dict(option.split("=", 1) for option in options or ())


def _check_files(sources: Collection[str], written: Sequence[str]) -> None:
    if len({os.path.realpath(path) for path in written}) < len(written):
        raise InputError("-o and --manifest name the same file")
    for given, path in itertools.product(sources, written):
        if os.path.isfile(given) and os.path.isfile(path) and os.path.samefile(given, path):
            raise InputError(f"{path} would overwrite the source while it is read")


def stream(
    pipeline: PipelineArgument,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A video, a camera's index or device, a URL, a folder or archive of pictures, or - for raw frames.",
            show_default=False,
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE|NAME=FILE]...",
            help="Further sources, each with an optional LABEL= before it; and other inputs, the same for every frame.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="[NAME=]FILE",
            help="x.npz or a folder/ for every output; x.npy, x%06d.png, x.mp4, x.raw or - for one. "
            "With several sources, put {source} in a file's name.",
            show_default=False,
        ),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option("--frames", "-n", min=1, help="Stop after reading this many of each source.", show_default=False),
    ] = None,
    overflow: Annotated[
        Overflow | None,
        typer.Option(help="When frames come too fast. By default only live sources drop.", show_default=False),
    ] = None,
    errors: Annotated[
        Errors | None,
        typer.Option(
            help="Stop at a bad file or frame, or skip it. By default only live sources skip.", show_default=False
        ),
    ] = None,
    recursive: RecursiveOption = False,
    batch: Annotated[
        int | None,
        _about_source(min=1, help="How many files of a data set, or frames of several videos, go at once."),
    ] = None,
    manifest: Annotated[
        str | None,
        _about_source(metavar="FILE.csv", help="Write a table of each row's file, and of the files that have no row."),
    ] = None,
    fps: Annotated[
        float | None,
        _about_source(min=0.001, help="Take this many frames a second of a video. For pictures, the rate of -o x.mp4."),
    ] = None,
    start: Annotated[float | None, _about_source(min=0, metavar="SECONDS", help="Begin a video at this time.")] = None,
    end: Annotated[float | None, _about_source(min=0, metavar="SECONDS", help="Stop just before this time.")] = None,
    hardware: Annotated[bool, _about_source("--hardware", help="Decode video on a GPU, where it can.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, help="Frames on their way at once, per device.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    seed: SeedOption = None,
    decode: DecodeOption = Decode.auto,
    device: DeviceOption = None,
    allow_kernels: AllowKernelsOption = False,
    size: Annotated[
        str | None, _about_source("--size", "-s", metavar="WxH", help="Of raw frames or a camera, as for FFmpeg.")
    ] = None,
    pixel_format: Annotated[
        str | None,
        _about_source("--pixel-format", "--pix-fmt", help="Of raw frames or a camera. By default the input's format."),
    ] = None,
    matrix: Annotated[
        str | None, _about_source(metavar="|".join(MATRICES), help="Overrides the source's colour matrix.")
    ] = None,
    range: Annotated[str | None, _about_source(metavar="|".join(RANGES), help="Overrides the source's range.")] = None,
    transfer: Annotated[
        str | None, _about_source(metavar="sdr|hlg|pq", help="Overrides the source's; sdr turns tone mapping off.")
    ] = None,
    convert: Annotated[
        bool, _about_source("--convert", help="Bring deep colour down to 8 bits, where the input declares no dtype.")
    ] = False,
    upright: Annotated[bool, typer.Option(help="Rotate and mirror a video as players do.")] = True,
    demuxer: Annotated[str | None, _about_source(help="FFmpeg's input format, where it cannot tell.")] = None,
    option: Annotated[
        list[str] | None, _about_source(metavar="KEY=VALUE", help="An FFmpeg input option. Repeatable.")
    ] = None,
    timeout: Annotated[
        float, _about_source(min=0.001, help="Seconds to wait for a camera or the network; by default 10.")
    ] = 10,
    reconnect: Annotated[
        bool, _about_source("--reconnect", help="Open a camera or a URL again whenever it fails, ends or falls silent.")
    ] = False,
) -> None:
    """Run a pipeline on videos, cameras, folders, archives or a pipe."""
    from clflow.cli.feeding import Feeder
    from clflow.cli.reading.data_sets import DataSet
    from clflow.cli.reading.frames import SourceOptions, open_source
    from clflow.cli.reading.inputs import read_inputs, require
    from clflow.cli.reading.naming import manifest_of, outputs_of, sort_arguments
    from clflow.cli.writing.outputs import read_targets
    from clflow.cli.writing.progress import Tally
    from clflow.cli.writing.recorder import Recorder
    from clflow.cli.writing.sinks import Sinks

    loaded = load_pipeline(pipeline, allow_kernels)
    # A demuxer may have its own use for an equals sign, as in video=NAME.
    name, sources, files = sort_arguments(loaded, source, inputs or (), may_label=not demuxer)
    if convert and (spec := loaded.inputs[name]).format in ("rgb", "bgr", "rgba", "bgra") and not spec.dtype:
        loaded = loaded.model_copy(
            update={"inputs": {**loaded.inputs, name: spec.model_copy(update={"dtype": "uint8"})}}
        )
    several = len(sources) > 1
    targets = {label: read_targets(loaded, outputs_of(label, output or (), several), True) for label in sources}
    manifests = {label: manifest_of(label, manifest, several) for label in sources} if manifest else {}
    written = [*(target.path for own in targets.values() for target in own), *manifests.values()]
    _check_files(sources.values(), written)
    fixed = read_inputs(loaded, files, taken=[name])
    require(loaded, [name, *fixed])
    matrix, range = matrix_and_range(matrix, range)
    options = SourceOptions(
        size=size,
        pixel_format=pixel_format,
        matrix=matrix,
        range=range,
        transfer=transfer,
        fps=fps,
        start=start,
        end=end,
        hardware=hardware,
        errors=cast(Any, errors and errors.value),
        upright=upright,
        demuxer=demuxer,
        options=_pairs(option),
        timeout=timeout,
        reconnect=reconnect,
        recursive=recursive,
    )
    opened = {label: open_source(given, loaded.inputs[name], options, written) for label, given in sources.items()}
    if manifest and not any(isinstance(own, DataSet) for own in opened.values()):
        raise InputError("--manifest lists the files of a folder or an archive, but the source gives frames")
    writes_video = any(target.kind == "video" for own in targets.values() for target in own)
    for label, own in opened.items():
        if (start or end is not None or (fps and not writes_video)) and (isinstance(own, DataSet) or not own.has_times):
            raise InputError(f"--fps, --start and --end choose frames by their times, which {sources[label]} lacks")
    sinks = {
        label: Sinks(targets[label], loaded, manifests.get(label) if isinstance(own, DataSet) else None, fps)
        for label, own in opened.items()
    }
    recorder = Recorder(sinks, Tally(opened.values(), frames))
    feeder = Feeder(
        loaded,
        name,
        fixed,
        recorder,
        limit=frames,
        overflow=cast(Any, overflow and overflow.value),
        skips=errors is Errors.skip,
        batch=batch,
        seed=seed,
    )

    def work() -> None:
        with make_engine(device, depth=depth, decode=decode.value) as engine:
            feeder.run(engine, opened)

    recorder.run(work, quiet)
