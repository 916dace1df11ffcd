"""clflow's own rows of the benchmarks, through its public names alone, so that any version of it can run them."""

import contextlib
import itertools
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

import clflow
from benchmarks.harness import cases, noise, timing, to_device, to_host
from benchmarks.harness.photos import IMAGENET, Photos
from benchmarks.suites import latency, serving


class Row(NamedTuple):
    """`set_up` is a context that gives a checksum of the output, and a function that measures seconds.

    The `clock` is "device" for kernel time, "host" for other warm work, or "once" for what only a first time shows.
    """

    clock: str
    set_up: Callable


def _checksum(engine, result):
    arrays = [np.ascontiguousarray(to_host(engine, value)) for value in result.values()]
    parts = [part for array in arrays for part in np.array_split(array.reshape(-1).view(np.uint8), 8)]
    with ThreadPoolExecutor(8) as threads:
        return [(array.shape, array.dtype.name) for array in arrays], list(threads.map(zlib.crc32, parts))


@contextlib.contextmanager
def _kernels(engine, pipeline, inputs, out=None):
    result = engine.run_sync(pipeline, inputs, on_device=True, out=out)
    measure = partial(timing.kernel_seconds, engine, pipeline, inputs, dict(result))
    measure()
    yield _checksum(engine, result), measure


def _permute_kernels(engine, case):
    return _kernels(engine, case.pipeline(), to_device(engine, noise(case.shape, case.dtype)))


def _camera_kernels(engine, case):
    return _kernels(engine, clflow.Pipeline.preset(case.preset), to_device(engine, noise(case.shape, "uint8")))


def _move_kernels(engine, move):
    inputs = {
        name: to_device(engine, noise(cases.stored_shape(shape, form), move.dtype), cases.is_image(form))
        for name, (shape, form) in move.inputs.items()
    }
    return _kernels(engine, move.pipeline(), inputs, {"output": inputs["into"]} if move.in_place else None)


@contextlib.contextmanager
def _runs(engine, pipeline, items):
    engine.prepare_sync(pipeline, items[0])
    # About 50 ms of runs.
    repeats = min(max(round(0.05 / min(timing.each_run_seconds(engine, pipeline, items[:1] * 3))), 3), 500)
    checksum = _checksum(engine, engine.run_sync(pipeline, items[0]))
    yield checksum, partial(timing.run_seconds, engine, pipeline, itertools.cycle(items), repeats)


def _permute_runs(engine, case):
    return _runs(engine, case.pipeline(), [noise(case.shape, case.dtype)])


def _camera_runs(engine, case):
    pictures = noise(case.shape, "uint8")
    items = list(pictures) if engine.device.kind == "cpu" else [pictures]
    return _runs(engine, clflow.Pipeline.preset(case.preset), items)


@contextlib.contextmanager
def _stream(device, case):
    case = case._replace(count=case.count // (20 if device.kind == "cpu" else 3))
    with clflow.Engine(device, depth=case.depth) as engine:
        frames = case.frames(engine)
        engine.prepare_sync("camera_nv12", frames[0])
        case.seconds(engine, frames)
        yield _checksum(engine, engine.run_sync("camera_nv12", frames[0])), partial(case.seconds, engine, frames)


@contextlib.contextmanager
def _new_sizes(engine, seconds):
    photos = Photos()
    checksum = _checksum(engine, engine.run_sync(IMAGENET.pipeline, photos.rgb((333, 444))))
    seconds(engine, photos)
    yield checksum, partial(seconds, engine, photos)


@contextlib.contextmanager
def _ticker(engine, work):
    yield None, partial(latency.ticker_seconds, engine, work)


def rows(engine, profiled):
    """By name, in the order to run them in. `profiled` is an engine on the same device, for kernel times."""
    found, device = {}, engine.device
    permutes, cameras = cases.CPU_PERMUTES + cases.SCALED_TRANSPOSES, cases.CPU_CAMERAS
    if device.kind != "cpu":
        permutes, cameras = cases.GPU_PERMUTES[:1], cases.GPU_CAMERAS
        for case in [*cases.GPU_PERMUTES, *cases.random_permutes(12), cases.HUGE_PERMUTE]:
            found[f"kernel {case}"] = Row("device", partial(_permute_kernels, profiled, case))
        for move in cases.moves():
            found[f"kernel {move.name} {move.dtype}"] = Row("device", partial(_move_kernels, profiled, move))
        for case in cameras:
            found[f"kernel {case}"] = Row("device", partial(_camera_kernels, profiled, case))
    # These come before any other use of the presets on this engine, so that its builds are cold.
    for name, work in latency.TICKERS.items():
        found[name] = Row("once", partial(_ticker, engine, work))
    for case in [*cases.LONE_TRANSPOSES, *permutes]:
        found[f"run {case}"] = Row("host", partial(_permute_runs, engine, case))
    for case in cameras:
        found[f"run {case}"] = Row("host", partial(_camera_runs, engine, case))
    calls = {"64 clients": serving.clients_seconds, "a lone photo": serving.lone_seconds}
    calls |= {"1,000 tiny pictures": serving.tiny_list_seconds} if serving.torch else {}
    for name, seconds in calls.items():
        found[f"serve {name}"] = Row("host", partial(_new_sizes, engine, seconds))
    for case in cases.STREAMS:
        found[f"stream {case.name}"] = Row("host", partial(_stream, device, case))
    first_call = None, partial(timing.first_call_seconds, engine)
    return found | {"first call": Row("once", lambda: contextlib.nullcontext(first_call))}
