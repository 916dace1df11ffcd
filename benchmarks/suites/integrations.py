"""JPEGs through the Ray step, against the loader, and through an accelerated processor, against the original."""

import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import clflow
from benchmarks.harness import Table, check, jpeg_files, peer, scaled, suite
from benchmarks.harness.photos import IMAGENET
from benchmarks.harness.timing import median_seconds
from benchmarks.peers.torch_peers import has_cuda, torch
from clflow.integrations.ray import PipelineStep


def _jpegs(count, height, width):
    rng = np.random.default_rng(0)
    sizes = (rng.uniform(0.8, 1.2, (count, 2)) * (height, width)).astype(int).tolist()
    return [jpeg_files.encoded(jpeg_files.photo(rng, *size)) for size in sizes]


def _in_turns(ways, rounds):
    """The median seconds of each. They take turns, so that a slow spell of the machine falls on all."""
    return np.median([[median_seconds(way, 1, 0) for way in ways] for _ in range(1 + scaled(rounds))][1:], axis=0)


def _loaded(engine, files, size):
    for _ in clflow.Loader(files, "imagenet", batch_size=size, engine=engine):
        pass


def _stepped(step, column, size):
    for start in range(0, len(column), size):
        step({"image": column[start : start + size]})


@suite("cpu", "gpu")
def ray_step(device):
    table = Table(
        "The Ray step",
        "JPEGs of about 500x375, in memory, through `imagenet` to the host; medians of 5 rounds. The step is called "
        "as an actor calls it, on one batch after another, so Ray's own moving of blocks is not counted.",
        ["rows in a batch", "the loader, rows/s", "the step, rows/s", "share"],
    )
    files = _jpegs(scaled(256, 8), 375, 500) * (1 if device.kind == "cpu" else 16)
    column, step = np.array(files, object), PipelineStep("imagenet", engine_options={"device": device})
    expected = np.concatenate([IMAGENET.expected(np.asarray(Image.open(io.BytesIO(file)))) for file in files[:8]])
    for _ in range(2):
        check("the step", step({"image": column[:8]})["tensor"], expected, 1e-5)
    for size in (32, 256):
        loader, own = _in_turns([partial(_loaded, step.engine, files, size), partial(_stepped, step, column, size)], 5)
        table.add(size, len(files) / loader, len(files) / own, loader / own)
        table.at_least(f"the Ray step / the loader, batches of {size}", loader / own, 0.7)
    return table


def _call(processor, paths, device):
    pixels = processor(paths, return_tensors="pt", device=device)["pixel_values"]
    if device == "cuda":
        torch.cuda.synchronize()
    return pixels


@suite("cpu", "gpu")
def accelerated_files(device):
    table = Table(
        "Processors given paths",
        "JPEG files in the page cache, to a torch tensor, with each processor's defaults and its torchvision back end; "
        'medians of 5 rounds. On a GPU, both are called with `device="cuda"`.',
        ["model", "files", "ms", "transformers, ms", "times transformers", "share decoded on the device"],
    )
    if not (transformers := peer("transformers")):
        return table
    from clflow.integrations.transformers import accelerate

    place = "cuda" if device.kind != "cpu" and has_cuda() else "cpu"
    with clflow.Engine(device) as engine, tempfile.TemporaryDirectory() as folder:
        for model, count, size in [("CLIP", 1, (375, 500)), ("CLIP", 64, (375, 500)), ("Qwen2VL", 8, (1080, 1920))]:
            paths = [f"{folder}/{at}.jpg" for at in range(scaled(count))]
            for path, file in zip(paths, _jpegs(len(paths), *size)):
                Path(path).write_bytes(file)
            original = getattr(transformers, f"{model}ImageProcessor")()
            ways = [partial(_call, each, paths, place) for each in (accelerate(original, engine), original)]
            before = engine.stats().decoded_on_device
            check(model, ways[0]().cpu().numpy(), _call(original, paths, "cpu").numpy(), 1e-5)
            share = (engine.stats().decoded_on_device - before) / len(paths)
            own, theirs = _in_turns(ways, 5)
            table.add(model, f"{len(paths)} of about {size[1]}x{size[0]}", own * 1e3, theirs * 1e3, theirs / own, share)
    return table
