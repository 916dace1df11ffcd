"""From JPEG files to training batches, against torch's DataLoader."""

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
from benchmarks.harness import CORES, PHOTO, Table, check, peer, scaled, suite
from benchmarks.peers import MEAN, STD, torch_peers, training
from benchmarks.peers.torch_peers import torch, v2

BATCH = 256
# What clflow may use beside a GPU.
FEW_CORES = 3


@contextlib.contextmanager
def _files(count=128):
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


def _with_pillow(path):
    picture = Image.open(path)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _with_torchvision(path):
    return peer("torchvision.io").decode_image(str(path), "RGB")


class _Dataset:
    def __init__(self, samples, *steps):
        self.samples, self.steps = samples, steps

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        value, label = self.samples[index]
        for step in self.steps:
            value = step(value)
        return value, label


def _samples(paths, count):
    return [(path, at % 1000) for at, path in zip(range(count), itertools.cycle(paths))]


def _recipes():
    """By name: the transform, the steps by which each peer makes its bytes, and the least ratios on CPU and GPU."""
    v1, found = peer("torchvision.transforms"), {}
    for name, jitter, bounds in (("crop and flip", (), (1.7, 8)), ("with jitter", (0.4, 0.4, 0.4, 0.1), (3, 12))):
        transform = training.torchvision_recipe(*[v1.ColorJitter(*jitter)] * bool(jitter))
        on_tensors = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *[v2.ColorJitter(*jitter)] * bool(jitter)]
        peers = {"Pillow": [_with_pillow, *transform.transforms[:-2], v1.PILToTensor()]}
        # Jitter is slower on tensors.
        found[name] = transform, peers | ({} if jitter else {"tensors": [_with_torchvision, *on_tensors]}), bounds
    if peer("timm"):
        options = {"auto_augment": training.RAND_AUGMENT, "interpolation": "random"}
        peers = {"Pillow": [_with_pillow, training.timm_recipe(**options, use_prefetcher=True)]}
        found["timm's RandAugment"] = training.timm_recipe(**options), peers, (1.7, 8)
    return found


def _loader_rate(paths, steps, where):
    """Workers hand over bytes, which are normalized a batch at a time. They are started before the clock is."""
    size, rounds = scaled(BATCH), 2
    batches, dataset = [[at] for at in range(CORES)], _Dataset(_samples(paths, rounds * CORES * size), *steps)
    options = {"num_workers": CORES, "persistent_workers": True, "pin_memory": where == "cuda"}
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=batches, multiprocessing_context="fork", **options)
    scale, offset = (torch.tensor(each, device=where)[:, None, None] for each in (1 / (255 * STD), -MEAN / STD))
    for _ in range(2):
        start = time.perf_counter()
        for x, _ in loader:
            torch.addcmul(offset, x.to(where, non_blocking=True), scale)[0, 0, 0, 0].item()
        batches[:] = np.arange(len(dataset)).reshape(-1, size).tolist()
    return len(dataset) / (time.perf_counter() - start)


@contextlib.contextmanager
def _on_cores(count):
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


def _where(device):
    return "cuda" if device.kind == "gpu" and torch_peers.has_cuda() else "cpu"


def _loader(engine, samples, transform, batch_size=BATCH, seed=0):
    place = {"on_device": "cuda"} if _where(engine.device) == "cuda" else {}
    pipeline = clflow.Pipeline.from_torchvision(transform)
    return clflow.Loader(samples, pipeline, batch_size=batch_size, shuffle=True, seed=seed, engine=engine, **place)


def _checked(loader, samples, transform):
    batch = next(iter(loader))
    for row, member in enumerate(batch.members[:16]):
        made = training.replayed(transform, Image.open(samples[member.index][0]), training.item_draws(batch.draws, row))
        check("clflow", batch.torch()["tensor"][row].cpu().numpy(), made.numpy())
    return loader


def _own_rate(engine, paths, transform):
    """Pictures a second over an epoch that is not the first, and the cores that were kept busy."""
    samples = _samples(paths, scaled(BATCH) * (48 if engine.device.kind == "gpu" else 8))
    loader = _checked(_loader(engine, samples, transform, scaled(BATCH)), samples, transform)
    for _ in range(2):
        start, busy = time.perf_counter(), time.process_time()
        for batch in loader:
            batch.torch()["tensor"][0, 0, 0, 0].item()
    seconds = time.perf_counter() - start
    return len(samples) / seconds, (time.process_time() - busy) / seconds


@suite("cpu", "gpu")
def training_batches(device):
    on_gpu = device.kind == "gpu"
    with _files() as paths:
        table = Table(
            "JPEG files to training batches",
            f"Files of about 500x375 and {np.mean([path.stat().st_size for path in paths]) / 1e3:.0f} kB, in the page "
            f"cache, to normalized batches of {BATCH}{' in CUDA' * (_where(device) == 'cuda')}; pictures a second over "
            f"a second epoch. The DataLoader has {CORES} persistent workers, which hand over bytes, made with Pillow "
            f"or torchvision's decoder and tensors. clflow has {min(FEW_CORES, CORES) if on_gpu else CORES} cores.",
            ["recipe", "DataLoader on", "its pictures/s", "pictures/s", "cores busy", "times the peer"],
        )
        for name, (transform, peers, bounds) in (_recipes() if v2 else {}).items():
            theirs = {kind: _loader_rate(paths, steps, _where(device)) for kind, steps in peers.items()}
            with _on_cores(FEW_CORES if on_gpu else CORES), clflow.Engine(device) as engine:
                rate, cores = _own_rate(engine, paths, transform)
            for kind, own in theirs.items():
                table.add(name, kind, own, rate, cores, rate / own)
            table.at_least(f"{name} / the best DataLoader", rate / max(theirs.values()), bounds[on_gpu])
    return table


def _trainer(model, rate):
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    where = next(model.parameters()).device.type

    def step(x, labels):
        with torch.autocast(where, torch.bfloat16, enabled=where == "cuda"):
            scores = model(x.to(where).contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, torch.as_tensor(labels).to(where, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _pairs(loader):
    return ((batch.torch()["tensor"], batch.extra[0]) for batch in loader)


def _step_seconds(step, batches, warm=4):
    for count, batch in enumerate(batches):
        if count == warm:
            torch.cuda.synchronize()
            start = time.perf_counter()
        step(*batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / (count + 1 - warm)


@suite("gpu")
def training_steps(device):
    count = 4 + scaled(24)
    table = Table(
        "Training a ResNet-50",
        f"bfloat16, channels last, SGD, batches of {BATCH}; the mean of {count - 4} steps. From JPEG files through a "
        f"Loader on {min(FEW_CORES, CORES)} cores, against one batch that stays in the GPU's memory.",
        ["recipe", "ms a step, alone", "ms a step", "share of the steps a second"],
    )
    if not (v2 and torch_peers.has_cuda()):
        return table
    step = _trainer(peer("torchvision.models").resnet50().cuda().to(memory_format=torch.channels_last), 0.01)
    with _files() as paths, _on_cores(FEW_CORES), clflow.Engine(device) as engine:
        samples = _samples(paths, count * BATCH)
        for name, (transform, *_) in _recipes().items():
            loader = _checked(_loader(engine, samples, transform), samples, transform)
            resident = [torch.as_tensor(each).cuda().clone() for each in next(_pairs(loader))]
            alone, fed = _step_seconds(step, [resident] * count), _step_seconds(step, _pairs(loader))
            table.add(name, alone * 1e3, fed * 1e3, alone / fed)
            table.at_least(f"ResNet-50 with {name} / alone", alone / fed, 0.9)
    return table


def _final_loss(batches, seed, where):
    """The mean over the last third of the steps of a small network."""
    torch.manual_seed(seed)
    nn, layers = torch.nn, []
    for before, after in itertools.pairwise([3, 16, 32, 64]):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    step = _trainer(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12)).to(where), 0.05)
    losses = torch.stack([step(*batch) for batch in batches])
    return losses[len(losses) * 2 // 3 :].mean().item()


@suite("cpu", "gpu")
def training_loss(device):
    seeds, size, steps = range(5), 64, scaled(90, 3)
    table = Table(
        "The loss that either loader reaches",
        f"A small network learns which of 12 parts of a photo it is shown, through timm's recipe with RandAugment and "
        f"erasing at 32x32: {steps} steps of {size}, from {len(seeds)} seeds. The loss is the mean of the last third.",
        ["loader", "mean loss", "least", "greatest"],
    )
    if not peer("timm"):
        return table
    transform = training.timm_recipe(32, auto_augment=training.RAND_AUGMENT, re_prob=0.25, re_mode="pixel")
    photo, losses = Image.open(PHOTO), {"DataLoader": [], "clflow": []}
    parts = [photo.crop((x, y, x + 100, y + 100)) for x in range(0, 400, 100) for y in range(0, 300, 100)]
    samples = [(parts[at % 12], at % 12) for at in range(size * steps)]
    with clflow.Engine(device) as engine:
        for seed in seeds:
            options = {"shuffle": True, "num_workers": min(CORES, 8), "multiprocessing_context": "fork"}
            theirs = torch.utils.data.DataLoader(_Dataset(samples, transform), size, **options)
            for name, batches in zip(losses, (theirs, _pairs(_loader(engine, samples, transform, size, seed)))):
                losses[name].append(_final_loss(batches, seed, _where(device)))
    for name, own in losses.items():
        table.add(name, float(np.mean(own)), min(own), max(own))
    apart = abs(np.mean(losses["clflow"]) - np.mean(losses["DataLoader"]))
    table.at_most("the difference of mean losses / the DataLoader's range", apart / np.ptp(losses["DataLoader"]), 1)
    return table
