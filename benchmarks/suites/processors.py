"""transformers' image processors, at their defaults, on photos of sizes that never repeat."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

import clflow
from benchmarks.harness import Table, check, peer, scaled, suite, to_host
from benchmarks.harness.photos import Photos
from benchmarks.peers.torch_peers import has_cuda, torch

MODELS = {"Qwen2-VL": "Qwen2VL", "CLIP": "CLIP", "DETR": "Detr", "LLaVA-NeXT": "LlavaNext"}
HOST, DEVICE, IN_CUDA = "to the host", "left on the device", "as CUDA tensors"
# On CUDA, torch resizes bytes as floats, so it is held to a mean difference of about one level.
CUDA_TOLERANCE = 0.02


class Way(NamedTuple):
    """`prepare` turns a picture into the form that `work` takes a list of, and is not timed."""

    work: Callable
    prepare: Callable = np.asarray

    def seconds(self, pictures):
        given, start = list(map(self.prepare, pictures)), time.perf_counter()
        self.work(given)
        return time.perf_counter() - start


def _batch(photos):
    sizes = photos.sizes(scaled(8, 2), 0, 160)
    return [photos.rgb((1000 + height, 1840 + width)) for height, width in sizes]


def _planar(picture):
    return torch.from_numpy(picture).permute(2, 0, 1).contiguous()


def _to_cuda(processor, pictures, upload_first=False):
    if upload_first:
        pictures = [torch.from_numpy(each).cuda() for each in pictures]
    result = processor(pictures, return_tensors="pt", device="cuda")
    torch.cuda.synchronize()
    return result


def _left_on_device(engine, pipeline, pictures):
    return engine.run_sync(pipeline, pictures, on_device=True)


def _array(engine, value):
    return value.cpu().numpy() if torch.is_tensor(value) else to_host(engine, value)


def _check(engine, name, way, pictures, expected, roughly=False):
    actual = way.work(list(map(way.prepare, pictures)))
    if set(actual) != set(expected):
        raise AssertionError(f"{name}: got {list(actual)}, expected {list(expected)}")
    for key, value in expected.items():
        own, right = _array(engine, actual[key]), value.numpy()
        if not (roughly and right.dtype.kind == "f"):
            check(f"{name}, {key}", own, right, 1e-5 * (right.dtype.kind == "f"))
        elif own.shape != right.shape or not np.abs(own - right).mean() <= CUDA_TOLERANCE:
            raise AssertionError(f"{name}, {key}: the output is wrong")


def _race(engine, photos, reference, ours, theirs, on_cuda=False):
    """The seconds of each of our ways and of theirs, by name."""
    pictures, ways = _batch(photos), ours | theirs
    expected = reference(pictures, return_tensors="pt")
    for name, way in ways.items():
        # That way has just given the expected values.
        if name != "from arrays":
            _check(engine, name, way, pictures, expected, roughly=on_cuda and name in theirs)
    del expected
    rounds = [[way.seconds(_batch(photos)) for way in ways.values()] for _ in range(scaled(9 if on_cuda else 3))]
    seconds = dict(zip(ways, np.median(rounds, axis=0).tolist()))
    return {name: seconds[name] for name in ours}, {name: seconds[name] for name in theirs}


def _on_cpu(engine, photos, processor):
    from clflow.integrations.transformers import accelerate

    call = partial(processor, return_tensors="pt")
    own_form = {"PIL images": Image.fromarray} if processor.backend == "pil" else {"CHW tensors": _planar}
    theirs = {f"from {name}": Way(call, form) for name, form in ({"arrays": np.asarray} | own_form).items()}
    ours = {HOST: Way(partial(accelerate(processor, engine), return_tensors="pt"))}
    return _race(engine, photos, processor, ours, theirs)


def _on_cuda(engine, photos, processor):
    from clflow.integrations.transformers import accelerate

    theirs = {
        "from CHW tensors": Way(partial(_to_cuda, processor), _planar),
        "from arrays, uploaded first": Way(partial(_to_cuda, processor, upload_first=True)),
    }
    ours = {
        DEVICE: Way(partial(_left_on_device, engine, clflow.Pipeline.from_huggingface(processor))),
        IN_CUDA: Way(partial(_to_cuda, accelerate(processor, engine))),
    }
    return _race(engine, photos, processor, ours, theirs, on_cuda=True)


@suite("cpu", "gpu")
def processors(device):
    table = Table(
        "Image processors",
        "8 photos with new sizes within 80 pixels of 1080x1920, from ordinary memory; medians of 3 rounds, or of 9 "
        "against CUDA. Each processor has its defaults, and clflow gives the values of its back end on the CPU. "
        "Results left on the device come from `from_huggingface`, and the others from `accelerate`.",
        ["model", "result", "ms", "transformers", "its best way", "its ms", "times transformers"],
    )
    if not (transformers := peer("transformers")):
        return table
    cpu, photos = device.kind == "cpu", Photos()
    rivals = [("Pillow", "Pil", _on_cpu), ("torchvision", "", _on_cpu)]
    rivals += [("CUDA", "", _on_cuda)] if not cpu and has_cuda() else []
    with clflow.Engine(device) as engine:
        for model, family in MODELS.items():
            for rival, suffix, race in rivals:
                with table.attempt(f"{model} / {rival}"):
                    ours, theirs = race(engine, photos, getattr(transformers, f"{family}ImageProcessor{suffix}")())
                    best = min(theirs, key=theirs.get)
                    for place, seconds in ours.items():
                        ratio = theirs[best] / seconds
                        table.add(model, place, seconds * 1e3, rival, best, theirs[best] * 1e3, ratio)
                        bound = 1.5 if cpu else {(HOST, "torchvision"): 10, (DEVICE, "CUDA"): 2}.get((place, rival))
                        if bound and model == "Qwen2-VL":
                            table.at_least(f"{model} {place} / transformers with {rival}", ratio, bound)
    return table
