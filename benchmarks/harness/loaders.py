"""Times a Loader against torch's DataLoader, on JPEG files."""

import contextlib
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import clflow
from benchmarks.harness import CORES, PHOTO, peer, scaled
from benchmarks.peers import torch_peers
from benchmarks.peers.torch_peers import torch

COLUMNS = ["DataLoader on", "its pictures/s", "pictures/s", "cores busy", "times the peer"]
BATCH = 256
# What clflow may use beside a GPU.
FEW_CORES = 3
# The batches of an epoch on a CPU. The DataLoader's is as long, so that starting and ending weigh the same for both.
_CPU_BATCHES = 8


@contextlib.contextmanager
def files(count=128):
    """Parts of a photo, at sides within a fifth of 500 and 375, with grain for a camera's file size."""
    rng, photo = np.random.default_rng(0), Image.open(PHOTO)
    grain = rng.normal(0, 8, (600, 600, 1)).astype("int16")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{at}.jpg") for at in range(count)]
        for at, path in enumerate(paths):
            width, height = (rng.uniform(0.8, 1.2, 2) * (500, 375)).astype(int)[:: 1 if at % 4 else -1]
            pixels = np.asarray(photo.resize((width, height))) + grain[:height, :width]
            Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(path, quality=92)
        yield paths


def with_pillow(path):
    picture = Image.open(path)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def with_torchvision(path):
    return peer("torchvision.io").decode_image(str(path), "RGB")


class Dataset:
    def __init__(self, samples, *steps):
        self.samples, self.steps = samples, steps

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        value, label = self.samples[index]
        for step in self.steps:
            value = step(value)
        return value, label


def samples(paths, count):
    return [(path, at % 1000) for at, path in zip(range(count), itertools.cycle(paths))]


def _their_rate(paths, steps, where):
    """Workers hand over bytes, which are normalized a batch at a time. They are started before the clock is."""
    size, rounds = scaled(BATCH), max(2, _CPU_BATCHES // CORES)
    batches, dataset = [[at] for at in range(CORES)], Dataset(samples(paths, rounds * CORES * size), *steps)
    options = {"num_workers": CORES, "persistent_workers": True, "pin_memory": where == "cuda"}
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, multiprocessing_context="fork", **options)
    offset, scale = torch_peers.normalizing(where)
    seconds = []
    # With few workers an epoch is short, and the first ones are slowed by memory that is new to them.
    for _ in range(2 if CORES > 4 else 1 + scaled(5)):
        start = time.perf_counter()
        for x, _ in loader:
            torch.addcmul(offset, x.to(where, non_blocking=True), scale)[0, 0, 0, 0].item()
        seconds.append(time.perf_counter() - start)
        batches[:] = np.arange(len(dataset)).reshape(-1, size).tolist()
    return len(dataset) / min(seconds[1:])


@contextlib.contextmanager
def on_cores(count):
    def confine(cores):
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    cores = os.sched_getaffinity(0)
    confine(sorted(cores)[:count])
    try:
        yield
    finally:
        confine(cores)


def place(device):
    return "cuda" if device.kind == "gpu" and torch_peers.has_cuda() else "cpu"


def delivery(device):
    """The options that leave a result where a model would take it."""
    return {"on_device": "cuda"} if place(device) == "cuda" else {}


def loader(engine, dataset, pipeline, batch_size, seed=0):
    return clflow.Loader(
        dataset, pipeline, batch_size, shuffle=True, seed=seed, engine=engine, **delivery(engine.device)
    )


def epoch_length(device):
    return scaled(BATCH) * (48 if device.kind == "gpu" else _CPU_BATCHES)


def _own_cores(device):
    return min(FEW_CORES, CORES) if device.kind == "gpu" else CORES


def _own_rate(loader):
    """Pictures a second over an epoch that is not the first, and the cores that were kept busy."""
    for _ in range(2):
        start, busy = time.perf_counter(), time.process_time()
        for batch in loader:
            batch.torch()["tensor"][0, 0, 0, 0].item()
    seconds = time.perf_counter() - start
    return len(loader.dataset) / seconds, (time.process_time() - busy) / seconds


def method(paths, device):
    return (
        f"Files of about 500x375 and {np.mean([path.stat().st_size for path in paths]) / 1e3:.0f} kB, in the page "
        f"cache, to normalized batches of {BATCH}{' in CUDA' * (place(device) == 'cuda')}; pictures a second over a "
        f"later epoch. The DataLoader has {CORES} persistent workers, which hand over bytes, made with Pillow or with "
        f"torchvision's decoder and tensors. clflow has {_own_cores(device)} cores."
    )


def compare(table, name, device, paths, peers, checked_loader, bounds):
    """`peers` has, by name, the steps from a path to bytes. `bounds` are the least ratios on a CPU and on a GPU."""
    theirs = {kind: _their_rate(paths, steps, place(device)) for kind, steps in peers.items()}
    with on_cores(_own_cores(device)), clflow.Engine(device) as engine:
        rate, cores = _own_rate(checked_loader(engine))
    for kind, own in theirs.items():
        table.add(name, kind, own, rate, cores, rate / own)
    table.at_least(f"{name} / the best DataLoader", rate / max(theirs.values()), bounds[device.kind == "gpu"])
