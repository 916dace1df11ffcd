"""Host to host: camera frames streamed through the device, against its transfers alone and against torch."""

import asyncio
import statistics

import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import Table, cases, check, noise, pinned, scaled, suite, to_host
from benchmarks.harness.timing import median_seconds, stream_seconds
from benchmarks.peers import torch_peers
from benchmarks.peers.torch_peers import has_cuda, torch
from clflow.measure import transfer_seconds


def check_stream(engine, frames, **options):
    async def every_frame():
        async with engine.stream("camera_nv12", frames, **options) as results:
            async for result in results:
                given = np.reshape(frames[result.index], (-1, *np.shape(frames[result.index])[-2:]))
                expected = np.concatenate([peers.opencv_camera(frame) for frame in given])
                check("camera_nv12", to_host(engine, result["tensor"]), expected)

    asyncio.run(every_frame())


def _rate(device, case):
    with clflow.Engine(device, depth=case.depth) as engine:
        frames = case.frames(engine)
        check_stream(engine, frames, copy=case.copy)
        times = [case.seconds(engine, frames) for _ in range(scaled(5))]
    return 1 / statistics.median(times)


def _torch_rates(frames, count):
    """A plain loop on ordinary arrays, and pinned frames on four streams."""
    chain = torch.compile(torch_peers.camera)
    tensors = [torch.from_numpy(frame)[None] for frame in frames]
    check("torch", chain(tensors[0].cuda()).cpu().numpy(), peers.opencv_camera(frames[0]), tolerance=2 / 255)

    def plain():
        for frame in range(count // 10):
            chain(tensors[frame % len(tensors)].cuda()).cpu()

    locked = [tensor.pin_memory() for tensor in tensors]
    lanes = [(torch.cuda.Stream(), torch.empty((1, 3, 640, 640), dtype=torch.float16).pin_memory()) for _ in range(4)]

    def overlapped():
        for frame in range(count):
            stream, result = lanes[frame % 4]
            stream.synchronize()
            with torch.cuda.stream(stream):
                result.copy_(chain(locked[frame % len(locked)].cuda(non_blocking=True)), non_blocking=True)
        torch.cuda.synchronize()

    return count // 10 / median_seconds(plain, 3, 1), count / median_seconds(overlapped, 3, 1)


@suite("gpu")
def camera_streams(device):
    table = Table(
        "camera_nv12, host to host",
        "1080p NV12 frames in (3.1 MB), float16 tensors out (2.5 MB), through `stream` at the default depth. "
        "The median of 5 streams of 4,000 frames, a fifth as many from ordinary arrays. The letterbox reads 44% "
        "of a 1080p frame's rows, and only those are staged; of a 1280x1280 one (2.5 MB) it reads all.",
        ["source", "frames/s", "of transfers alone"],
    )
    frames = list(noise((16, 1620, 1920), "uint8"))
    with clflow.Engine(device) as engine:
        rates = {
            "transfers alone, pinned": 1 / transfer_seconds(engine, frames[0].nbytes, 3 * 640 * 640 * 2, scaled(1000))
        }
    rates |= {f"clflow, {case.name}": _rate(device, case) for case in cases.STREAMS}
    alone, plain, asynchronous, depth_one, in_place, default, *_ = rates.values()
    slower = min(plain, asynchronous)
    table.at_least("pinned stream / transfers alone", slower / alone, 0.8)
    table.at_least("pinned stream / the same at depth 1", plain / depth_one, 1.5)
    if has_cuda():
        loop, overlapped = _torch_rates(frames, scaled(4000))
        rates |= {"torch.compile, pinned, 4 streams": overlapped, "torch.compile, plain loop": loop}
        table.at_least("pinned stream / torch.compile on pinned streams", slower / overlapped, 1.5)
        table.at_least("ordinary arrays with copy=False / a plain torch.compile loop", in_place / loop, 3)
        table.at_least("ordinary arrays / a plain torch.compile loop", default / loop, 3)
    for name, rate in rates.items():
        table.add(name, rate, rate / alone)
    return table


def _frames_a_second(engine, items, each, **options):
    """`items` hold `each` frames apiece."""
    check_stream(engine, items[:2], **options)
    times = [stream_seconds(engine, "camera_nv12", items, 3200 // each, **options) for _ in range(1 + scaled(3))]
    return each / statistics.median(times[1:])


@suite("gpu")
def batched_streams(device):
    table = Table(
        "camera_nv12 in batches",
        "1080p NV12 frames through `stream`; the median of 3 streams of 3,200 frames. The bus's rate is that of "
        "uploading whole pinned frames, and doing nothing else.",
        ["source", "frames/s", "of the bus's rate"],
    )
    batches = list(noise((3, 16, 1620, 1920), "uint8"))
    with clflow.Engine(device) as engine:
        bus = 16 / transfer_seconds(engine, batches[0].nbytes, 0, scaled(100))
        left = _frames_a_second(engine, [pinned(engine, batch) for batch in batches], 16, on_device=True)
        single = _frames_a_second(engine, [frame for batch in batches for frame in batch], 1)
        listed = _frames_a_second(engine, [list(batch) for batch in batches], 16)
    for name, rate in (
        ("pinned batches of 16, left on the device", left),
        ("ordinary arrays one by one, to the host", single),
        ("ordinary arrays in lists of 16, to the host", listed),
    ):
        table.add(name, rate, rate / bus)
    table.at_least("pinned batches / the bus", left / bus, 1.6)
    table.at_least("lists of 16 / single frames", listed / single, 1)
    return table
