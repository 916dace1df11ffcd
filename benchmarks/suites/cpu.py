"""A CPU device, through `run`, against a threaded copy and against numpy, OpenCV, Pillow and torch."""

import itertools
from functools import partial

import cv2
import numpy as np
import psutil
from PIL import Image

import clflow
from benchmarks import peers
from benchmarks.harness import Table, cases, check, geometric_mean, noise, scaled, suite
from benchmarks.harness.timing import median_seconds, run_seconds, settled
from benchmarks.peers import torch_peers
from benchmarks.peers.torch_peers import torch
from clflow.measure import threaded_copy_seconds


def _peer_ways(x, axes, expected):
    """Each peer's quickest way. All write into an array that already exists, so that none pays for fresh pages."""
    out = np.empty_like(expected)
    ways = {"numpy": [lambda: np.copyto(out, x.transpose(axes))]}
    bits, out_bits = (array.view(f"i{x.itemsize}") for array in (x, out))
    ways["OpenCV"] = [lambda: cv2.transposeND(bits, axes, out_bits)] if x.shape[-1] > 4 else []
    if axes in ((1, 0), (0, 2, 3, 1), (0, 3, 1, 2)):
        # These are batches of matrices, which `transpose` and `split` are far quicker at.
        rows = x.shape[0] if x.ndim == 2 else x.shape[1] * (x.shape[2] if axes[1] == 3 else 1)
        count = 1 if x.ndim == 2 else len(x)
        pairs = list(zip(bits.reshape(count, rows, -1), out_bits.reshape(count, -1, rows)))
        ways["OpenCV"].append(lambda: [cv2.transpose(source, target) for source, target in pairs])
        if x.shape[-1] <= 4:
            ways["OpenCV"].append(lambda: [cv2.split(source, list(target)) for source, target in zip(bits, out_bits)])
    if torch:
        source, target = torch.from_numpy(x).permute(axes), torch.from_numpy(out)
        ways["torch"] = [lambda: target.copy_(source)]
    for name, each in ways.items():
        for work in each:
            out.fill(0)
            work()
            check(name, out, expected)
    return {name: min(each, key=lambda work: median_seconds(work, 3, 0)) for name, each in ways.items() if each}


@suite("cpu")
def permutes(device):
    table = Table(
        "Permutes",
        "About 64 MB each, host to host through `await engine.run`; medians of 5 rounds. The limit is a copy split "
        "among the cores. Peers write into memory that already exists. The last column is a run that only copies the "
        "tensor, past the cache, which is about the most that the memory gives.",
        ["shape, axes, dtype", "ms", "of a threaded copy", "best peer", "its ms", "times the best peer", "copy, ms"],
    )
    with clflow.Engine(device) as engine:
        for case in cases.CPU_PERMUTES:
            x, pipeline = noise(case.shape, case.dtype), case.pipeline()
            expected = x.transpose(case.axes).copy()
            check(str(case), engine.run_sync(pipeline, x)["output"], expected)
            ways, copy = _peer_ways(x, case.axes, expected), case._replace(axes=tuple(range(x.ndim))).pipeline()
            # They take turns, so that a slow spell of the machine falls on all.
            rounds = [
                (
                    *(run_seconds(engine, each, itertools.repeat(x), 5) for each in (pipeline, copy)),
                    threaded_copy_seconds(x.nbytes, 5),
                    *(median_seconds(work, 3, 1) for work in ways.values()),
                )
                for _ in range(scaled(5))
            ]
            ours, floor, limit, *theirs = np.median(rounds, axis=0).tolist()
            others = dict(zip(ways, theirs))
            name = min(others, key=others.get)
            table.add(str(case), ours * 1e3, limit / ours, name, others[name] * 1e3, others[name] / ours, floor * 1e3)
            if case is cases.CPU_PERMUTES[0]:
                table.at_least("4096x4096 float32 transpose / numpy", others["numpy"] / ours, 10)
    table.at_least("permutes / threaded copy, geometric mean", geometric_mean([row[2] for row in table.rows]), 0.55)
    table.at_least("permutes / best peer, worst case", min(row[5] for row in table.rows), 1.5)
    return table


def _against(table, engine, case, rivals, tolerance=0):
    """`rivals` are (name, functions, bound); the first function gives the expected values."""
    label, frames, pipeline = str(case), noise(case.shape, "uint8"), clflow.Pipeline.preset(case.preset)
    check(label, engine.run_sync(pipeline, frames[0])["tensor"], rivals[0][1][0](frames[0]), tolerance)
    engine.prepare_sync(pipeline, frames[0])
    source = itertools.cycle(frames)
    for name, functions, bound in rivals:
        # The two take turns, so that a slow spell of the machine falls on both.
        rounds = [
            (
                settled(partial(run_seconds, engine, pipeline, source, 40)),
                *(settled(partial(median_seconds, lambda f=f: f(next(source)), 15)) for f in functions),
            )
            for _ in range(scaled(11))
        ]
        ours, *others = np.median(rounds, axis=0).tolist()
        theirs = min(others)
        table.add(label, ours * 1e3, name, theirs * 1e3, theirs / ours)
        table.at_least(f"{label} / {name}", theirs / ours, bound)


@suite("cpu")
def cameras(device):
    table = Table(
        "Camera to model",
        "One frame at a time through `await engine.run`, rotating among more frames than the caches hold; medians of "
        "11 rounds, in which each first has the cores for 20 ms. OpenCV's time is the better of a `blobFromImage` "
        "chain and a `split` and `LUT` one.",
        ["job", "ms", "peer", "its ms", "times the peer"],
    )
    opencv = [peers.opencv_camera, peers.opencv_camera_blob]
    with clflow.Engine(device) as engine:
        *frames, pictures = cases.CPU_CAMERAS
        for case in frames:
            _against(table, engine, case, [("OpenCV", opencv, 3)])
        rivals = [("Pillow and numpy", [peers.pillow_imagenet], 2)]
        if torch_peers.v2:
            rivals.append(("torchvision v2", [torch_peers.imagenet], 1))
        _against(table, engine, pictures, rivals, 1e-6)
    return table


def _resized(rgb, height, width, filter, convention):
    if convention == "pillow":
        return np.asarray(peers.pillow_in_two_passes(Image.fromarray(rgb), height, width, filter))
    return cv2.resize(rgb, (width, height), interpolation=getattr(cv2, f"INTER_{filter.upper()}"))


@suite("cpu")
def turns(device):
    table = Table(
        "A quarter turn before a resize",
        "Photos of 3024x4032, more than the caches hold, through `await engine.run`; medians of 9 rounds.",
        ["job", "the resize alone, ms", "with the turn, ms", "times as long"],
    )
    photos, turn = noise((3, 3024, 4032, 3), "uint8"), clflow.stages.Rotate(degrees=90)
    filters = [(name, "opencv") for name in ("nearest", "linear", "area")] + [("linear", "pillow"), ("cubic", "pillow")]
    to_planes = [clflow.stages.Cast(dtype="float32"), clflow.stages.ToLayout(layout="CHW")]
    # Rows of 1,000 floats do not end with a cache line.
    forms = [(768, [], "bytes"), (1024, to_planes, "float32 planes"), (1000, to_planes, "ragged float32 planes")]
    source = itertools.cycle(photos)
    with clflow.Engine(device) as engine:
        for side, after, form in forms:
            ratios = []
            for filter, convention in filters:
                resize = clflow.stages.Resize(shorter_side=side, filter=filter, convention=convention)
                ways = [
                    clflow.Pipeline(inputs={"x": clflow.Input(layout="HWC")}, stages=[*stages, *after])
                    for stages in ([resize], [turn, resize])
                ]
                for way, seen in zip(ways, (photos[0], cv2.rotate(photos[0], cv2.ROTATE_90_CLOCKWISE))):
                    engine.prepare_sync(way, photos[0])
                    actual = engine.run_sync(way, photos[0])["output"]
                    actual = actual.transpose(1, 2, 0) if after else actual
                    check(filter, actual, _resized(seen, *actual.shape[:2], filter, convention).astype(actual.dtype))
                rounds = [[run_seconds(engine, way, source, 5) for way in ways] for _ in range(scaled(9))]
                alone, turned = np.median(rounds, axis=0).tolist()
                ratios.append(turned / alone)
                table.add(f"{filter}, {convention}, to {side} in {form}", alone * 1e3, turned * 1e3, ratios[-1])
            table.at_most(f"a turn and a resize / the resize alone, {form}, worst case", max(ratios), 1.5)
    return table


@suite("cpu")
def scaling(device):
    table = Table(
        "Ten times the data",
        "A float32 transpose through `await engine.run`. Extra memory is the growth of the resident set, less the "
        "pool that holds the output.",
        ["MB", "ms", "extra memory, MB"],
    )
    process = psutil.Process()
    for case in cases.SCALED_TRANSPOSES:
        pipeline = case.pipeline()
        with clflow.Engine(device) as engine:
            engine.run_sync(pipeline, noise((2048, 2048), "float32"))
            x = noise(case.shape, case.dtype)
            before = process.memory_info().rss - engine.stats().pinned_bytes
            seconds = run_seconds(engine, pipeline, itertools.repeat(x), 7)
            extra = process.memory_info().rss - engine.stats().pinned_bytes - before
            check("transpose", engine.run_sync(pipeline, x)["output"], cv2.transpose(x))
            table.add(x.nbytes / 1e6, seconds * 1e3, max(extra, 0) / 1e6)
    table.at_most("time for ten times the data", table.rows[1][1] / table.rows[0][1], 12)
    table.at_most("extra memory at the larger size, MB", table.rows[1][2], 32)
    return table
