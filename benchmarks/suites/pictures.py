"""Encoded photos to a model's batch, decoding included, against Pillow with numpy and against torchvision."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image

import clflow
from benchmarks.harness import CORES, PHOTO, Table, check, peer, scaled, suite
from benchmarks.harness.photos import IMAGENET
from benchmarks.peers import MEAN, STD, torch_peers
from benchmarks.peers.torch_peers import torch, v2

COUNT = 64
_SCALE, _OFFSET = (1 / (255 * STD))[:, None, None], (-MEAN / STD)[:, None, None]
# Peers resize within three levels of 255 of Pillow 13. On CUDA, another decoder rounds and spreads chroma otherwise.
_TOLERANCE, _CUDA_TOLERANCE = 0.06, 0.5


def photo_jpegs(rng):
    """A photo at sides within a fifth of 500 and 375, one in four upright, with grain for a camera's file size."""
    photo, files = Image.open(PHOTO), []
    for at in range(COUNT):
        size = (rng.uniform(0.8, 1.2, 2) * (500, 375)).astype(int).tolist()
        pixels = np.asarray(photo.resize(size if at % 4 else size[::-1]))
        grainy = (pixels + rng.normal(0, 6, (*pixels.shape[:2], 1))).clip(0, 255).astype("uint8")
        Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def _pillow_one(data, target):
    image = Image.open(io.BytesIO(data))
    size = [int(256 * side / min(image.size)) for side in image.size]
    left, top = (round((side - 224) / 2) for side in size)
    crop = image.resize(size, Image.BILINEAR).crop((left, top, left + 224, top + 224))
    for band, plane, scale, offset in zip(crop.split(), target, _SCALE, _OFFSET):
        np.multiply(np.asarray(band), scale, out=plane)
        plane += offset


def _encoded(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _crop(picture):
    return v2.functional.center_crop(v2.functional.resize(picture, [256], antialias=True), [224, 224])


def _torchvision_one(data, target):
    crop = _crop(peer("torchvision.io").decode_jpeg(_encoded(data)))
    torch.addcmul(torch.from_numpy(_OFFSET), crop.contiguous(), torch.from_numpy(_SCALE), out=torch.from_numpy(target))


def _each(one, spread, batch, files):
    list(spread(one, files, batch))
    return batch


def _with_torch_threads(count, work, files):
    torch.set_num_threads(count)
    try:
        return work(files)
    finally:
        torch.set_num_threads(CORES)


def _torchvision_cuda(pinned, offset, scale, files):
    pictures = peer("torchvision.io").decode_jpeg([_encoded(data) for data in files], device="cuda")
    return pinned.copy_(torch.addcmul(offset, torch.stack([_crop(each) for each in pictures]), scale)).numpy()


def _peers(pool):
    """By name: the ways to write each, of which the quickest counts, and how far its values may be off."""
    batch = np.zeros((COUNT, 3, 224, 224), "float32")
    found = {"Pillow and numpy": ([partial(_each, _pillow_one, pool.map, batch)], _TOLERANCE)}
    if v2:
        pooled, plain = (partial(_each, _torchvision_one, spread, batch) for spread in (pool.map, map))
        found["torchvision"] = [partial(_with_torch_threads, 1, pooled), plain], _TOLERANCE
    if v2 and torch_peers.has_cuda():
        constants = (torch.from_numpy(each).cuda() for each in (_OFFSET, _SCALE))
        on_cuda = partial(_torchvision_cuda, torch.empty(batch.shape, pin_memory=True), *constants)
        found["torchvision, decoding on CUDA"] = [on_cuda], _CUDA_TOLERANCE
    return found


def _seconds(work, files):
    start = time.perf_counter()
    work(files)
    return time.perf_counter() - start


@suite("cpu", "gpu")
def jpegs(device):
    rng = np.random.default_rng(0)
    first = photo_jpegs(rng)
    table = Table(
        "JPEG bytes to a batch",
        f"A list of {COUNT} JPEGs of about 500x375 and {np.mean([len(data) for data in first]) / 1e3:.0f} kB through "
        "`imagenet`, host to host, decoding included; medians of 15 rounds, each with new sizes. Peers have all "
        f"{CORES} cores and write into a batch that already exists. torchvision's time is the better of a pool of "
        "threads and its own.",
        ["peer", "its ms", "ms", "times the peer"],
    )
    expected = np.concatenate([IMAGENET.expected(np.asarray(Image.open(io.BytesIO(data)))) for data in first])
    with clflow.Engine(device) as engine, ThreadPoolExecutor(CORES) as pool:
        ours, peers = partial(engine.run_sync, IMAGENET.pipeline), _peers(pool)
        check("clflow", ours(first)["tensor"], expected, 1e-5)
        for name, (ways, tolerance) in peers.items():
            for work in ways:
                check(name, work(first), expected, tolerance)
        # They take turns, so that a slow spell of the machine falls on all.
        times = {work: [] for work in [ours, *(work for ways, _ in peers.values() for work in ways)]}
        for _ in range(scaled(15)):
            files = photo_jpegs(rng)
            for work, taken in times.items():
                taken.append(_seconds(work, files))
    own = float(np.median(times[ours]))
    for name, (ways, _) in peers.items():
        theirs = min(float(np.median(times[work])) for work in ways)
        table.add(name, theirs * 1e3, own * 1e3, theirs / own)
        if device.kind == "cpu" and (bound := {"Pillow and numpy": 1.3, "torchvision": 1.25}.get(name)):
            table.at_least(f"{COUNT} JPEGs / {name}", theirs / own, bound)
    return table
