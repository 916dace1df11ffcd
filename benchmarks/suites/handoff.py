"""From camera frames to a small torch model's answer: through the host, through shared memory, and all in torch."""

import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import Table, check, noise, pinned, suite
from benchmarks.harness.timing import median_seconds
from benchmarks.peers import torch_peers
from benchmarks.peers.torch_peers import has_cuda, torch

_FRAMES, _REPEATS = 16, 31
_HOST, _PINNED, _COMPILED = "clflow, through the host", "clflow, pinned", "torch.compile, pinned"


def _model():
    """Small, so that the way to it is most of the time."""
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, 10)).half().cuda().requires_grad_(False)


def _ways(engine, frames):
    """By name: what gets ready to make the model's input in CUDA, and how far that may be from OpenCV's values."""

    def with_clflow(inputs, on_device):
        engine.prepare_sync("camera_nv12", inputs, on_device=on_device)
        return lambda: engine.run_sync("camera_nv12", inputs, on_device=on_device).torch()["tensor"].cuda()

    def with_torch(inputs):
        return lambda: compiled(inputs.cuda(non_blocking=True))

    compiled, tensor = torch.compile(torch_peers.camera, dynamic=False), torch.from_numpy(frames)
    return {
        _HOST: (lambda: with_clflow(pinned(engine, frames), False), 0),
        _PINNED: (lambda: with_clflow(pinned(engine, frames), "cuda"), 0),
        "clflow, a list of pinned frames": (lambda: with_clflow([pinned(engine, each) for each in frames], "cuda"), 0),
        "clflow, from CUDA": (lambda: with_clflow(tensor.cuda(), "cuda"), 0),
        "clflow, a list of CUDA frames": (lambda: with_clflow([each.cuda() for each in tensor], "cuda"), 0),
        _COMPILED: (lambda: with_torch(tensor.pin_memory()), 2 / 255),
        "torch.compile, from CUDA": (lambda: with_torch(tensor.cuda()), 2 / 255),
    }


def _on_bus(engine):
    stats = engine.stats()
    return stats.bytes_uploaded + stats.bytes_downloaded


@suite("gpu")
def handoff(device):
    table = Table(
        "From frames to a model's answer",
        f"{_FRAMES} NV12 frames of 1080p, as one array unless it says a list, through `camera_nv12` or the same sums "
        f"in torch, then a torch model of two convolutions, until its answer is on the host. The median of {_REPEATS}. "
        "The bytes are those that `stats()` counts.",
        ["way", "ms", "MB over the bus by OpenCL"],
    )
    if not (has_cuda() and "NVIDIA" in device.platform):
        return table
    frames, model, times, moved = noise((_FRAMES, 1620, 1920), "uint8"), _model(), {}, {}
    expected = np.concatenate([*map(peers.opencv_camera, frames)])
    with clflow.Engine(device) as engine:
        for name, (ready, tolerance) in _ways(engine, frames).items():
            with table.attempt(name):
                make, before = ready(), _on_bus(engine)
                check(name, make().cpu().numpy(), expected, tolerance)
                moved[name] = _on_bus(engine) - before
                times[name] = median_seconds(lambda make=make: model(make()).cpu(), _REPEATS, 5)
                table.add(name, times[name] * 1e3, moved[name] / 1e6)
    for slower, bound in ((_HOST, 4), (_COMPILED, 1)):
        if {slower, _PINNED} <= times.keys():
            table.at_least(f"time of {slower} / time of {_PINNED}", times[slower] / times[_PINNED], bound)
    if from_cuda := [count for name, count in moved.items() if "CUDA" in name]:
        table.at_most("bytes over the bus, from CUDA frames", sum(from_cuda), 0)
    return table
