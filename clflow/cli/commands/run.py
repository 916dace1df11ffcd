"""`clflow run`."""

from __future__ import annotations

from typing import Annotated

import typer

from clflow.cli.messages import note
from clflow.cli.options import (
    AllowKernelsOption,
    DeviceOption,
    InputsArgument,
    PipelineArgument,
    RecursiveOption,
    load_pipeline,
    make_engine,
)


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
    device: DeviceOption = None,
    allow_kernels: AllowKernelsOption = False,
) -> None:
    """Run a pipeline once, on files."""
    from clflow.cli.reading.inputs import read_inputs, require
    from clflow.cli.writing import outputs

    loaded = load_pipeline(pipeline, allow_kernels)
    targets = outputs.read_targets(loaded, output)
    data = read_inputs(loaded, inputs, recursive=recursive)
    require(loaded, data)
    with make_engine(device) as engine:
        result = engine.run_sync(loaded, data)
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
