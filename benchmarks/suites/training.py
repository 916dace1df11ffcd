"""From JPEG files to training batches, against torch's DataLoader."""

import itertools
import time

import numpy as np
from PIL import Image

import clflow
from benchmarks.harness import CORES, PHOTO, Table, check, loaders, peer, scaled, suite
from benchmarks.harness.loaders import BATCH, FEW_CORES
from benchmarks.peers import torch_peers, training
from benchmarks.peers.torch_peers import torch, v2


def _recipes():
    """By name: the transform, the steps by which each peer makes its bytes, and the least ratios on CPU and GPU."""
    v1, found = peer("torchvision.transforms"), {}
    for name, jitter, bounds in (("crop and flip", (), (1.7, 8)), ("with jitter", (0.4, 0.4, 0.4, 0.1), (3, 12))):
        transform = training.torchvision_recipe(*[v1.ColorJitter(*jitter)] * bool(jitter))
        on_tensors = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *[v2.ColorJitter(*jitter)] * bool(jitter)]
        peers = {"Pillow": [loaders.with_pillow, *transform.transforms[:-2], v1.PILToTensor()]}
        # Jitter is slower on tensors.
        found[name] = (
            transform,
            peers | ({} if jitter else {"tensors": [loaders.with_torchvision, *on_tensors]}),
            bounds,
        )
    if peer("timm"):
        options = {"auto_augment": training.RAND_AUGMENT, "interpolation": "random"}
        peers = {"Pillow": [loaders.with_pillow, training.timm_recipe(**options, use_prefetcher=True)]}
        found["timm's RandAugment"] = training.timm_recipe(**options), peers, (1.7, 8)
    return found


def _loader(engine, samples, transform, batch_size=BATCH, seed=0):
    return loaders.loader(engine, samples, clflow.Pipeline.from_torchvision(transform), batch_size, seed)


def _checked(loader, transform):
    batch = next(iter(loader))
    for row, member in enumerate(batch.members[:16]):
        picture = Image.open(loader.dataset[member.index][0])
        made = training.replayed(transform, picture, training.item_draws(batch.draws, row))
        check("clflow", batch.torch()["tensor"][row].cpu().numpy(), made.numpy())
    return loader


@suite("cpu", "gpu")
def training_batches(device):
    with loaders.files() as paths:
        table = Table("JPEG files to training batches", loaders.method(paths, device), ["recipe", *loaders.COLUMNS])
        for name, (transform, peers, bounds) in (_recipes() if v2 else {}).items():
            samples = loaders.samples(paths, loaders.epoch_length(device))

            def checked_loader(engine, samples=samples, transform=transform):
                return _checked(_loader(engine, samples, transform, scaled(BATCH)), transform)

            loaders.compare(table, name, device, paths, peers, checked_loader, bounds)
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
    with loaders.files() as paths, loaders.on_cores(FEW_CORES), clflow.Engine(device) as engine:
        samples = loaders.samples(paths, count * BATCH)
        for name, (transform, *_) in _recipes().items():
            loader = _checked(_loader(engine, samples, transform), transform)
            resident = [torch.as_tensor(each).cuda().clone() for each in next(_pairs(loader))]
            alone, fed = _step_seconds(step, [resident] * count), _step_seconds(step, _pairs(loader))
            table.add(name, alone * 1e3, fed * 1e3, alone / fed)
            table.at_least(f"ResNet-50, {name} / alone", alone / fed, 0.9)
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
            theirs = torch.utils.data.DataLoader(loaders.Dataset(samples, transform), size, **options)
            for name, batches in zip(losses, (theirs, _pairs(_loader(engine, samples, transform, size, seed)))):
                losses[name].append(_final_loss(batches, seed, loaders.place(device)))
    for name, own in losses.items():
        table.add(name, float(np.mean(own)), min(own), max(own))
    apart = abs(np.mean(losses["clflow"]) - np.mean(losses["DataLoader"]))
    table.at_most("the difference of mean losses / the DataLoader's range", apart / np.ptp(losses["DataLoader"]), 1)
    return table
