"""Many pictures for a model: from a folder, from a service's requests, from concurrent clients, and tiny ones."""

import asyncio
import itertools
import os
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

import clflow
from benchmarks.harness import CORES, Table, check, loaders, peer, scaled, suite, timing
from benchmarks.harness.loaders import BATCH
from benchmarks.harness.photos import IMAGENET, Photos
from benchmarks.peers import torch_peers
from benchmarks.peers.torch_peers import torch, v2
from benchmarks.suites.jpeg_decoding import NORMALIZED, check_roughly, imagenet_of, torchvision_on_cuda
from benchmarks.suites.sizes import PEER_TOLERANCE

CLIENTS, SIDES = 64, (300, 600)


def _image_folder(paths, count):
    """Of `count` names for those files."""
    (folder := paths[0].parent / "links" / "class").mkdir(parents=True)
    for at, path in zip(range(count), itertools.cycle(paths)):
        os.link(path, folder / f"{at}.jpg")
    return peer("torchvision.datasets").ImageFolder(folder.parent, loader=Path)


def _checked_loader(dataset, engine):
    loader = loaders.loader(engine, dataset, IMAGENET.pipeline, scaled(BATCH))
    batch = next(iter(loader))
    files = [dataset[member.index][0].read_bytes() for member in batch.members[:16]]
    check("clflow", batch.torch()["tensor"][:16].cpu().numpy(), imagenet_of(files), 1e-5)
    return loader


@suite("cpu", "gpu")
def loader_files(device):
    with loaders.files() as paths:
        table = Table("A folder of JPEGs to batches", loaders.method(paths, device), ["pipeline", *loaders.COLUMNS])
        if v2:
            crop = [v2.Resize(256), v2.CenterCrop(224)]
            peers = {
                "Pillow": [loaders.with_pillow, *crop, v2.PILToTensor()],
                "tensors": [loaders.with_torchvision, *crop],
            }
            ours = partial(_checked_loader, _image_folder(paths, loaders.epoch_length(device)))
            loaders.compare(table, "imagenet", device, paths, peers, ours, (1.5, 6))
    return table


async def _as_clients(request, inputs, clients):
    """The seconds in which they get through the inputs, each with one request at a time."""
    left = iter(inputs)

    async def client():
        for item in left:
            await request(item)

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - start


def _means(x):
    """The trivial model. Its answers come to the host, so the work is finished."""
    return x.mean((2, 3)).cpu().numpy()


async def _batcher_rate(engine, files, size):
    options = {"batch": size, "max_queue": 256, **loaders.delivery(engine.device)}
    async with engine.batcher(IMAGENET.pipeline, lambda result: _means(result.torch()["tensor"]), **options) as batcher:
        answers = await asyncio.gather(*map(batcher.submit, files[:32]))
        check("clflow", np.stack(answers), imagenet_of(files[:32]).mean((2, 3), "float64").astype("float32"), 1e-4)
        requests = files * scaled(32)
        return len(requests) / statistics.median(
            [await _as_clients(batcher.submit, requests, 256) for _ in range(4)][1:]
        )


@suite("gpu")
def batcher_requests(device):
    table = Table(
        "A service's requests through the batcher",
        "256 clients each submit the bytes of one JPEG of about 500x375 at a time, through `imagenet` into CUDA, to a "
        "model that takes each channel's mean. torchvision decodes on CUDA, and is given ready-made batches.",
        ["batch", "torchvision's pictures/s", "requests/s", "times torchvision"],
    )
    if not (v2 and torch_peers.has_cuda()):
        return table
    with loaders.files() as paths, clflow.Engine(device) as engine:
        files = [path.read_bytes() for path in paths]
        buffers = [*map(bytearray, files)]
        check_roughly(
            "torchvision", torchvision_on_cuda(buffers[:16]).cpu().numpy(), imagenet_of(files[:16]), NORMALIZED
        )
        for size in (16, 64, 128):
            theirs = size / timing.median_seconds(lambda size=size: _means(torchvision_on_cuda(buffers[:size])), 15)
            own = asyncio.run(_batcher_rate(engine, files, size))
            table.add(size, theirs, own, own / theirs)
    best = np.max(table.rows, axis=0)
    table.at_least("the batcher / torchvision on CUDA, each with its best batch", best[2] / best[1], 2)
    return table


def _new_photos(photos, count):
    return IMAGENET.inputs(photos, photos.sizes(count, *SIDES))


def clients_seconds(engine, photos):
    """For each photo."""
    inputs = _new_photos(photos, CLIENTS * scaled(8))
    return asyncio.run(_as_clients(partial(engine.run, IMAGENET.pipeline), inputs, CLIENTS)) / len(inputs)


def _lists_seconds(engine, photos):
    lists = [_new_photos(photos, CLIENTS) for _ in range(scaled(8))]
    return statistics.mean(timing.each_run_seconds(engine, IMAGENET.pipeline, lists)) / CLIENTS


def lone_seconds(engine, photos):
    return statistics.median(timing.each_run_seconds(engine, IMAGENET.pipeline, _new_photos(photos, scaled(100))))


def _torchvision_seconds(photos, packed):
    works = (partial(torch_peers.imagenet_list, [photo], "cuda", packed) for photo in _new_photos(photos, scaled(100)))
    return statistics.median(timing.median_seconds(work, 1, 0) for work in works)


def _medians(*measures):
    """They take turns, and the first round is not counted."""
    return np.median([[measure() for measure in measures] for _ in range(6)][1:], axis=0).tolist()


@suite("cpu", "gpu")
def concurrent_clients(device):
    table = Table(
        "Concurrent requests against lists",
        f"`imagenet` on arrays with sides of {SIDES[0]} to {SIDES[1]} that never repeat, host to host, on {CORES} "
        f"cores; medians of 5 rounds. Each of {CLIENTS} clients awaits one `run` after another.",
        ["calls", "ms a photo", "photos/s"],
    )
    with clflow.Engine(device) as engine:
        inputs = _new_photos(photos := Photos(), CLIENTS)

        async def together():
            return await asyncio.gather(*(engine.run(IMAGENET.pipeline, photo) for photo in inputs))

        expected = np.concatenate([IMAGENET.expected(photo) for photo in inputs])
        check("clients", np.concatenate([result["tensor"] for result in asyncio.run(together())]), expected, 1e-5)
        check("a list", engine.run_sync(IMAGENET.pipeline, inputs)["tensor"], expected, 1e-5)
        measures = [partial(measure, engine, photos) for measure in (clients_seconds, _lists_seconds, lone_seconds)]
        if v2 and loaders.place(device) == "cuda":
            check("torchvision", torch_peers.imagenet_list(inputs[:1], "cuda"), expected[:1], PEER_TOLERANCE)
            measures += [partial(_torchvision_seconds, photos, packed) for packed in (False, True)]
        clients, lists, lone, *theirs = _medians(*measures)
    rows = {f"{CLIENTS} clients": clients, f"lists of {CLIENTS}": lists, "a lone photo": lone}
    for name, seconds in (rows | ({"a lone photo, torchvision on CUDA": min(theirs)} if theirs else {})).items():
        table.add(name, seconds * 1e3, 1 / seconds)
    table.at_least(f"the rate of {CLIENTS} clients / of lists", lists / clients, 0.6 if device.kind == "gpu" else 0.75)
    if theirs:
        table.at_most("a lone photo / torchvision on CUDA", lone / min(theirs), 1)
    return table


def _tiny(photos):
    return IMAGENET.inputs(photos, photos.rng.integers(24, 65, (scaled(1000), 2)).tolist())


def _finished_list(engine, inputs):
    result = engine.run_sync(IMAGENET.pipeline, inputs, **loaders.delivery(engine.device)).torch()["tensor"]
    result[-1, 0, 0, 0].item()
    return result


def tiny_list_seconds(engine, photos):
    return timing.median_seconds(partial(_finished_list, engine, _tiny(photos)), 1, 0)


@suite("cpu", "gpu")
def tiny_lists(device):
    table = Table(
        "A list of tiny pictures",
        f"{scaled(1000):,} arrays with sides of 24 to 64 through `imagenet`, to a finished tensor in "
        f"{'CUDA' if loaders.place(device) == 'cuda' else 'host'} memory; the median of 5 lists. "
        "`benchmarks.compare` gives the ratio to another checkout.",
        ["ms", "microseconds a picture"],
    )
    if torch:
        with clflow.Engine(device) as engine:
            inputs = _tiny(photos := Photos())
            expected = np.concatenate([IMAGENET.expected(photo) for photo in inputs[::20]])
            check("clflow", _finished_list(engine, inputs)[::20].cpu().numpy(), expected, 1e-5)
            (seconds,) = _medians(partial(tiny_list_seconds, engine, photos))
        table.add(seconds * 1e3, seconds * 1e6 / len(inputs))
    return table
