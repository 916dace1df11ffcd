"""`clflow run`."""

from __future__ import annotations

from typing import Annotated

import typer

from clflow.cli.messages import note
from clflow.cli.options import (
    AllowKernelsOption,
    Decode,
    DecodeOption,
    DeviceOption,
    InputsArgument,
    PipelineArgument,
    RecursiveOption,
    SeedOption,
    load_pipeline,
    make_engine,
)
from clflow.errors import InputError


def run(
    pipeline: PipelineArgument,
    inputs: InputsArgument = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="[NAME=]FILE",
            help="x.npz or a folder/ for every output; x.npy, x.png, x.raw or - for one. Without it, a summary.",
            show_default=False,
        ),
    ] = None,
    recursive: RecursiveOption = False,
    frames: Annotated[
        int | None,
        typer.Option("--frames", "-n", min=1, help="Spread this many frames over a video's clip.", show_default=False),
    ] = None,
    fps: Annotated[
        float | None, typer.Option(min=0.001, help="Or take this many frames a second of it.", show_default=False)
    ] = None,
    seed: SeedOption = None,
    decode: DecodeOption = Decode.auto,
    device: DeviceOption = None,
    allow_kernels: AllowKernelsOption = False,
) -> None:
    """Run a pipeline once, on files."""
    from clflow.cli.reading.inputs import read_inputs, require
    from clflow.cli.writing import outputs
    from clflow.inputs import takes_clips

    loaded = load_pipeline(pipeline, allow_kernels)
    targets = outputs.read_targets(loaded, output)
    if (frames or fps) and not any(map(takes_clips, loaded.inputs.values())):
        raise InputError("--frames and --fps choose a clip's frames, but no input has an axis T; see `clflow stream`")
    data = read_inputs(loaded, inputs, recursive=recursive, sampling={"frames": frames, "fps": fps})
    require(loaded, data)
    with make_engine(device, decode=decode.value) as engine:
        result = engine.run_sync(loaded, data, seed=seed)
    outputs.save(targets, result, loaded)
    forms = {
        name: f"{name}: {outputs.form_of(result[name], type)}" for name, type in outputs.output_types(result).items()
    }
    for target in targets:
        if target.kind != "stdout":
            note(f"wrote {target.path} ({'; '.join(forms[name] for name in target.names)})")
    if not targets:
        for name, form in forms.items():
            print(form + outputs.summary(result[name]))
