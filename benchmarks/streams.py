"""Host to host: camera frames streamed through the device, against its transfers alone and against torch."""

import asyncio
import itertools
import statistics
import time

import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import Table, check, cuda_torch
from clflow.runtime import measure

SHAPE = (1620, 1920)


async def _cycle(frames, count):
    for frame in itertools.islice(itertools.cycle(frames), count):
        yield frame


async def stream_rate(engine, frames, count, asynchronous=False, **options):
    """Frames a second, after a first pass in which every output is checked."""
    expected = [peers.opencv_camera(frame) for frame in frames]
    async with engine.stream("camera_nv12", frames, **options) as results:
        async for result in results:
            check("camera_nv12", result["tensor"], expected[result.index])
    rates = []
    for _ in range(5):
        source = _cycle(frames, count) if asynchronous else itertools.islice(itertools.cycle(frames), count)
        start = time.perf_counter()
        async with engine.stream("camera_nv12", source, **options) as results:
            async for result in results:
                assert result["tensor"].shape == (1, 3, 640, 640)
        rates.append(count / (time.perf_counter() - start))
    return statistics.median(rates)


def ordinary_frames(count=16, shape=SHAPE):
    return list(np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8))


def pinned_frames(engine, frames):
    pinned = [engine.empty(SHAPE, "uint8") for _ in frames]
    for target, frame in zip(pinned, frames):
        target[:] = frame
    return pinned


def _torch_rates(torch, frames, count):
    """A plain loop on ordinary arrays, and pinned frames on four streams."""
    chain = torch.compile(peers.torch_camera)
    tensors = [torch.from_numpy(frame)[None] for frame in frames]
    check("torch", chain(tensors[0].cuda()).cpu().numpy(), peers.opencv_camera(frames[0]), tolerance=2 / 255)

    def plain():
        for frame in range(count // 10):
            chain(tensors[frame % len(tensors)].cuda()).cpu()

    pinned = [tensor.pin_memory() for tensor in tensors]
    lanes = [(torch.cuda.Stream(), torch.empty((1, 3, 640, 640), dtype=torch.float16).pin_memory()) for _ in range(4)]

    def overlapped():
        for frame in range(count):
            stream, result = lanes[frame % 4]
            stream.synchronize()
            with torch.cuda.stream(stream):
                result.copy_(chain(pinned[frame % len(pinned)].cuda(non_blocking=True)), non_blocking=True)
        torch.cuda.synchronize()

    return count // 10 / measure.median_seconds(plain, 3, 1), count / measure.median_seconds(overlapped, 3, 1)


async def _camera_streams(device, count):
    table = Table(
        "camera_nv12, host to host",
        "1080p NV12 frames in (3.1 MB), float16 tensors out (2.5 MB), through `stream` at the default depth. "
        f"The median of 5 streams of {count:,} frames, a fifth as many from ordinary arrays. The letterbox reads 44% "
        "of a 1080p frame's rows, and only those are staged; of a 1280x1280 one (2.5 MB) it reads all.",
        ["source", "frames/s", "of transfers alone"],
    )
    frames, square = ordinary_frames(), ordinary_frames(shape=(1920, 1280))
    async with clflow.Engine(device) as engine, clflow.Engine(device, depth=1) as serial:
        pinned = pinned_frames(engine, frames)
        rates = {
            "transfers alone, pinned": 1
            / measure.transfer_seconds(engine, frames[0].nbytes, 3 * 640 * 640 * 2, count // 4),
            "clflow, pinned frames, plain iterator": await stream_rate(engine, pinned, count),
            "clflow, pinned frames, async iterator": await stream_rate(engine, pinned, count, asynchronous=True),
            "clflow, pinned frames, depth=1": await stream_rate(serial, pinned_frames(serial, frames), count // 2),
            "clflow, ordinary arrays, copy=False": await stream_rate(engine, frames, count // 5, copy=False),
            "clflow, ordinary arrays, default": await stream_rate(engine, frames, count // 5),
            "clflow, ordinary 1280x1280 arrays, copy=False": await stream_rate(engine, square, count // 5, copy=False),
            "clflow, ordinary 1280x1280 arrays, default": await stream_rate(engine, square, count // 5),
        }
    alone, plain, asynchronous, depth_one, in_place, *_ = rates.values()
    slower = min(plain, asynchronous)
    table.at_least("pinned stream / transfers alone", slower / alone, 0.8)
    table.at_least("pinned stream / the same at depth 1", plain / depth_one, 1.5)
    if torch := cuda_torch():
        loop, overlapped = _torch_rates(torch, frames, count)
        rates |= {"torch.compile, pinned, 4 streams": overlapped, "torch.compile, plain loop": loop}
        table.at_least("pinned stream / torch.compile on pinned streams", slower / overlapped, 1.5)
        table.at_least("ordinary arrays with copy=False / a plain torch.compile loop", in_place / loop, 3)
    for name, rate in rates.items():
        table.add(name, rate, rate / alone)
    return table


def camera_streams(device, count=4000):
    return asyncio.run(_camera_streams(device, count))
