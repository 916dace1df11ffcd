"""`clflow bench`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from clflow.cli.options import (
    AllowKernelsOption,
    Decode,
    DecodeOption,
    DeviceOption,
    InputsArgument,
    ShapeOption,
    load_pipeline,
    make_engine,
)
from clflow.errors import InputError

if TYPE_CHECKING:
    from clflow.engine import Engine
    from clflow.pipeline.model import Pipeline

_TINY = {"inputs": {"x": {}}, "stages": [{"op": "transpose"}]}


def _line(label: str, text: str) -> None:
    print(f"  {label:<22}{text}", flush=True)


def _limits(engine: Engine, nbytes: int) -> float:
    """Print what the device can do at best. Returns its copy's bytes per second, read plus written."""
    import numpy as np

    from clflow import measure
    from clflow.pipeline.model import Pipeline

    if engine.device.kind == "cpu":
        rate = 2 * nbytes / measure.threaded_copy_seconds(nbytes)
        _line("threaded copy", f"{rate / 1e9:,.1f} GB/s, read plus written")
    else:
        rate = 2 * nbytes / measure.device_copy_seconds(engine, nbytes)
        _line("device copy", f"{rate / 1e9:,.1f} GB/s, read plus written")
        size = min(nbytes, 16 << 20)
        for label, up, down in (("upload", size, 0), ("download", 0, size)):
            _line(f"pinned {label}", f"{size / measure.transfer_seconds(engine, up, down, 20) / 1e9:,.1f} GB/s")
    tiny, x = Pipeline.load(_TINY), np.ones((8, 8), "float32")
    _line("smallest run", f"{measure.median_seconds(lambda: engine.run_sync(tiny, x), 200) * 1e6:,.0f} microseconds")
    return rate


async def _stream_seconds(engine: Engine, pipeline: Pipeline, data: Any, frames: int) -> float:
    import time

    start = time.perf_counter()
    async with engine.stream(pipeline, [data] * frames, copy=False) as results:
        async for _ in results:
            pass
    return (time.perf_counter() - start) / frames


def _pipeline(engine: Engine, pipeline: Pipeline, given: dict[str, Any], copy_rate: float, tune: bool) -> None:
    import time

    import anyio

    from clflow import measure

    data = measure.random_inputs(pipeline, given)
    start = time.perf_counter()
    plan = engine.prepare_sync(pipeline, data, tune=tune)
    _line("plan, build and tune" if tune else "plan and build", f"{(time.perf_counter() - start) * 1e3:,.0f} ms")
    kernels = measure.kernel_seconds(engine, pipeline, data)
    nbytes = measure.bytes_moved(plan)
    share = f"; {nbytes / kernels / copy_rate:.0%} of the speed of copying as many bytes" if kernels else ""
    _line("kernels", f"{kernels * 1e3:,.3f} ms for {nbytes / 1e6:,.1f} MB in and out{share}")
    run = measure.median_seconds(lambda: engine.run_sync(pipeline, data))
    _line("run, host to host", f"{run * 1e3:,.3f} ms")
    frames = min(max(round(1 / run), 8), 2000)
    streamed = min(anyio.run(_stream_seconds, engine, pipeline, data, frames) for _ in range(2))
    _line("stream, copy=False", f"{1 / streamed:,.0f} frames/s")


def bench(
    pipeline: Annotated[
        str | None, typer.Argument(metavar="[PIPELINE]", help="A JSON file or a preset.", show_default=False)
    ] = None,
    inputs: InputsArgument = None,
    shape: ShapeOption = None,
    megabytes: Annotated[int, typer.Option(min=1, max=2048, help="The size of the copy that sets the limit.")] = 256,
    tune: Annotated[
        bool, typer.Option("--tune", help="Try a few tile and group sizes, and remember the best.")
    ] = False,
    decode: DecodeOption = Decode.auto,
    device: DeviceOption = None,
    allow_kernels: AllowKernelsOption = False,
) -> None:
    """Measure the device's own limits, and a pipeline against them."""
    from clflow.cli.reading.inputs import read_inputs, require_sizes

    if pipeline is None and (shape or tune):
        raise InputError("--shape and --tune need a pipeline")
    loaded = None if pipeline is None else load_pipeline(pipeline, allow_kernels)
    given = read_inputs(loaded, inputs, shape) if loaded else {}
    if loaded:
        require_sizes(loaded, given)
    with make_engine(device, profile=True, decode=decode.value) as engine:
        print(f"{engine.device.name} ({engine.device.platform})")
        copy_rate = _limits(engine, min(megabytes << 20, engine.device.memory_bytes // 8))
        if loaded:
            print(pipeline)
            _pipeline(engine, loaded, given, copy_rate, tune)
