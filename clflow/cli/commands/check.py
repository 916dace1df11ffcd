"""`clflow check`."""

from __future__ import annotations

from clflow.cli.messages import counted
from clflow.cli.options import AllowKernelsOption, InputsArgument, PipelineArgument, ShapeOption, load_pipeline


def check(
    pipeline: PipelineArgument,
    inputs: InputsArgument = None,
    shape: ShapeOption = None,
    allow_kernels: AllowKernelsOption = False,
) -> None:
    """Check a pipeline, and any inputs, with no device."""
    from clflow.cli.reading.inputs import items_of, read_inputs, require_sizes, unsized
    from clflow.pipeline.model import wiring

    loaded = load_pipeline(pipeline, allow_kernels)
    data = read_inputs(loaded, inputs, shape)
    lines = []
    if data or not unsized(loaded, data):
        require_sizes(loaded, data)
        is_batch = any(isinstance(value, list) for value in data.values())
        for example in items_of(loaded, data):
            for name, type in loaded.infer(example).items():
                form = f"{type.image} image" if type.image else type.layout or ""
                lines.append(f"  {name}: {type.dtype}{list(type.shape)} {form}".rstrip() + " per item" * is_batch)
    print(
        f"{pipeline} is valid: {counted(len(loaded.stages), 'stage')}, "
        f"from {', '.join(loaded.inputs)} to {', '.join(wiring(loaded).outputs)}",
        *dict.fromkeys(lines),
        sep="\n",
    )
