"""Pictures of sizes, and boxes in counts, that never repeat."""

import contextlib
import gc
import itertools
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

import clflow
from benchmarks import peers
from benchmarks.harness import CORES, Table, cases, check, scaled, suite
from benchmarks.harness.photos import CROPS, DETR, IMAGENET, JOBS, LETTERBOX, Photos, rgb_of
from benchmarks.harness.timing import each_run_seconds, in_turn, median_seconds, tick_gaps
from benchmarks.peers import torch_peers
from benchmarks.peers.torch_peers import has_cuda
from benchmarks.suites.streams import check_stream

SIDES = 200, 2000
# Peers round otherwise than Pillow 13 and OpenCV, by up to three levels of 255.
PEER_TOLERANCE = 0.06


def _check_some(engine, job, photos, sides=SIDES):
    """This also leaves the pipeline built."""
    for inputs in job.inputs(photos, photos.sizes(scaled(8, 2), *sides)):
        job.check(engine, inputs)


def _spread(sizes, count):
    """That many of them, evenly spaced by area."""
    ordered = sorted(sizes, key=math.prod)
    return [ordered[(2 * at + 1) * len(sizes) // (2 * count)] for at in range(count)]


def _once(work):
    return median_seconds(work, 1, 0)


def _repeat_seconds(engine, job, photos, size):
    first, *others = job.inputs(photos, [size] * 12)
    engine.prepare_sync(job.pipeline, first)
    job.check(engine, first)
    return statistics.median(each_run_seconds(engine, job.pipeline, others)[4:])


@suite("cpu", "gpu")
def new_sizes(device):
    table = Table(
        "A new size against a known one",
        "200 sizes with sides from 200 to 2,000 are each run once, host to host. 25 of them, evenly spaced by "
        "area, are then given to `prepare` and run again and again, on other pixels each time. Every figure is a "
        "median, all but the first over those 25. `detector_crops` has 1 to 16 boxes.",
        ["pipeline", "new, all sizes, ms", "new, ms", "repeated, ms", "times the repeat", "ms more"],
    )
    for job in JOBS:
        with table.attempt(job.name), clflow.Engine(device) as engine:
            _check_some(engine, job, photos := Photos())
            sizes = photos.sizes(scaled(200), *SIDES)
            chosen, first, pairs, start = _spread(sizes, scaled(25)), {}, [], 0
            # The two take turns, so that a slow spell of the machine falls on both.
            for stop in [*sorted(sizes.index(size) + 1 for size in chosen), len(sizes)]:
                part, start = sizes[start:stop], stop
                inputs = job.inputs(photos, photos.sizes(3, 100, SIDES[0] - 1) + part)
                first |= zip(part, each_run_seconds(engine, job.pipeline, inputs)[3:])
                pairs += [(first[size], _repeat_seconds(engine, job, photos, size)) for size in part if size in chosen]
            new, warm = 1e3 * np.transpose(pairs)
            medians = [float(np.median(each)) for each in (new, warm, new / warm, new - warm)]
            table.add(job.name, statistics.median(first.values()) * 1e3, *medians)
            allowed = np.maximum(1.5 * warm, warm + 0.3)
            table.at_most(f"{job.name}, new / the more of 1.5 repeats and 0.3 ms over", np.median(new / allowed), 1)
    return table


def _held_megabytes(engine):
    gc.collect()
    on_a_gpu = engine.stats().device_bytes if engine.device.kind != "cpu" else 0
    return (psutil.Process().memory_info().rss + on_a_gpu) / 1e6


@suite("cpu", "gpu")
def many_sizes(device):
    table = Table(
        "2,000 sizes",
        "Each pipeline on a new engine, with sides from 200 to 2,000. Memory is the resident set and a GPU's buffers, "
        "and its growth is that over the second thousand.",
        ["pipeline", "plans", "builds", "mean ms", "growth, MB"],
    )
    for job in JOBS:
        with table.attempt(job.name), clflow.Engine(device) as engine:
            _check_some(engine, job, photos := Photos())
            times, held = [], []
            for _ in range(2):
                times += each_run_seconds(engine, job.pipeline, job.inputs(photos, photos.sizes(scaled(1000), *SIDES)))
                held.append(_held_megabytes(engine))
            stats, growth = engine.stats(), max(held[1] - held[0], 0)
            table.add(job.name, stats.plans, stats.builds, statistics.mean(times) * 1e3, growth)
            table.at_most(f"{job.name}, plans for 2,000 sizes", stats.plans, 8)
            table.at_most(f"{job.name}, builds for 2,000 sizes", stats.builds, 8)
            table.at_most(f"{job.name}, growth in MB", growth, 32)
    return table


@suite("cpu", "gpu")
def cycles(device):
    table = Table(
        "Going round a set of sizes",
        "Sides are from 280 to 420, where the pixels hide least, and the three sets have the same mean area. Each set "
        "has its own engine, and is gone through once first. The mean time of 500 runs, as the median of 3 turns.",
        ["pipeline", "30 sizes, ms", "300 sizes, ms", "3,000 sizes, ms"],
    )
    for job in JOBS:
        with table.attempt(job.name), contextlib.ExitStack() as engines:
            photos, sets = Photos(), []
            every = photos.sizes(scaled(3000), 280, 420)
            for count in (30, 300, 3000):
                engine, sizes = engines.enter_context(clflow.Engine(device)), _spread(every, scaled(count))
                _check_some(engine, job, photos, (280, 420))
                photos.rng.shuffle(sizes)
                each_run_seconds(engine, job.pipeline, job.inputs(photos, sizes))
                sets.append((engine, itertools.cycle(sizes)))
            turns = [[_mean_seconds(job, photos, *each) for each in sets] for _ in range(scaled(3))]
            few, *more = (np.median(turns, axis=0) * 1e3).tolist()
            table.add(job.name, few, *more)
            table.at_most(f"{job.name}, the slower of 300 and 3,000 sizes / 30", max(more) / few, 1)
    return table


def _mean_seconds(job, photos, engine, sizes):
    inputs = job.inputs(photos, itertools.islice(sizes, scaled(500)))
    return statistics.mean(each_run_seconds(engine, job.pipeline, inputs))


def _each(function, pictures, spread=map):
    """Peers may leave their results unjoined."""
    return list(spread(function, pictures))


def _list_rivals(device, threads):
    """(job, whether it takes a list, peer, the peer's ways by name, bound)."""

    def ways(as_list, **functions):
        spreads = {"in a loop": map, "on a thread per core": threads.map} if as_list else {"in a loop": map}
        return {
            f"{name} {how}": partial(_each, function, spread=spread)
            for name, function in functions.items()
            for how, spread in spreads.items()
        }

    cpu = device.kind == "cpu"
    for as_list in (True, False):
        yield IMAGENET, as_list, "Pillow and numpy", ways(as_list, resize=peers.pillow_imagenet), 2 if cpu else None
        if torch_peers.v2 and cpu:
            batched = {"normalized together": partial(torch_peers.imagenet_list, device="cpu")} if as_list else {}
            yield IMAGENET, as_list, "torchvision", ways(as_list, Compose=torch_peers.imagenet) | batched, 1
        elif torch_peers.v2 and has_cuda() and as_list:
            on_cuda = {name: partial(torch_peers.imagenet_list, **each) for name, each in _uploads("cuda").items()}
            yield IMAGENET, as_list, "torchvision on CUDA", on_cuda, 2.5
        opencv = ways(as_list, LUT=peers.opencv_letterbox, blobFromImage=peers.opencv_letterbox_blob)
        yield LETTERBOX, as_list, "OpenCV", opencv, 1.5 if cpu else None
    yield DETR, True, "Pillow and numpy", ways(True, resize=peers.pillow_detr), None


def _uploads(device):
    pinned = {"through a pinned block": {"device": device, "packed": True}} if device == "cuda" else {}
    return {"from ordinary memory": {"device": device}} | pinned


def _check_list(name, actual, expected, tolerance):
    for own, right in zip(actual, expected, strict=True):
        check(name, own.reshape(own.shape[-3:]), right[0], tolerance)


def _race(engine, job, photos, as_list, ways):
    """clflow's seconds and launches for a set of photos, and each way's seconds."""
    count, options = (scaled(8, 2), {"join": False}) if job is DETR else (scaled(64, 3), {})

    def ours(pictures):
        return sum(each_run_seconds(engine, job.pipeline, [pictures] if as_list else pictures, **options))

    pictures = job.inputs(photos, photos.sizes(count, 300, 700))
    expected, runs = [job.expected(each) for each in pictures], [pictures] if as_list else pictures
    results = [item for each in runs for item in engine.run_sync(job.pipeline, each, **options)[job.output]]
    _check_list(job.name, results, expected, 1e-5)
    del results
    for name, way in ways.items():
        _check_list(name, way(pictures), expected, PEER_TOLERANCE)
    rounds, launches = [], 0
    for _ in range(scaled(7)):
        # A few other photos come first, so that each starts with its own threads awake.
        waking, sizes = photos.sizes(count // 4 + 1, 300, 700), photos.sizes(count, 300, 700)
        ours(job.inputs(photos, waking))
        before = engine.stats().kernel_launches
        rounds.append([ours(job.inputs(photos, sizes))])
        launches = max(launches, engine.stats().kernel_launches - before)
        for way in ways.values():
            way(job.inputs(photos, waking))
            rounds[-1].append(_once(partial(way, job.inputs(photos, sizes))))
    seconds, *theirs = np.median(rounds, axis=0).tolist()
    return seconds, launches, dict(zip(ways, theirs))


def _against(ours, theirs):
    """The peer's best ms, and our ratio to that and to its first way."""
    best, plain = min(theirs.values()), next(iter(theirs.values()))
    return best * 1e3, best / ours, plain / ours


@suite("cpu", "gpu")
def photo_lists(device):
    table = Table(
        "Photos of mixed sizes",
        "64 photos with new sides from 300 to 700, host to host from ordinary arrays; medians of 7 rounds. DETR takes "
        "8, with `join=False`. Each peer is timed in several ways, and given a list it may use every core. Its "
        "plain way is a loop, from ordinary memory.",
        ["job", "ms", "launches", "peer", "its best way", "its ms", "times the peer", "times its plain way"],
    )
    photos = Photos()
    with clflow.Engine(device) as engine, ThreadPoolExecutor(CORES) as threads:
        for job, as_list, rival, ways, bound in _list_rivals(device, threads):
            label = f"{job.name}, {'a list of photos' if as_list else 'photos one by one'}"
            with table.attempt(f"{label} / {rival}"):
                ours, launches, theirs = _race(engine, job, photos, as_list, ways)
                best = min(theirs, key=theirs.get)
                table.add(label, ours * 1e3, launches, rival, best, *_against(ours, theirs))
                if bound:
                    table.at_least(f"{label} / {rival}", theirs[best] / ours, bound)
                if bound and device.kind != "cpu":
                    table.at_most(f"{label}, launches", launches, 4)
    return table


def _crop_race(engine, photos, about, ways):
    """clflow's seconds, and each way's."""
    checked, waking, *frames = (
        photos.with_boxes((1080, 1920), about + step) for step in [7, 6, *photos.rng.permutation(11) - 5]
    )
    # roi_align reads a little past a box's edge, where OpenCV repeats the edge.
    inner = np.s_[:, :, 8:-8, 8:-8]
    expected = CROPS.check(engine, checked, on_device=True)[inner]
    for name, way in ways.items():
        check(name, way(rgb_of(checked["frame"]), checked["boxes"]).cpu().numpy()[inner], expected, PEER_TOLERANCE)
    frames = [waking, *frames[: scaled(11)]]
    ours = statistics.median(each_run_seconds(engine, CROPS.pipeline, frames, on_device=True)[1:])
    converted = [(rgb_of(each["frame"]), each["boxes"]) for each in frames]
    theirs = {name: [_once(partial(way, *each)) for each in converted] for name, way in ways.items()}
    return ours, {name: statistics.median(times[1:]) for name, times in theirs.items()}


@suite("cpu", "gpu")
def box_counts(device):
    table = Table(
        "Crops from a frame",
        "`detector_crops` from an ordinary 1080p NV12 frame, left on the device: the median over 11 counts of boxes, "
        "each run once. The peer uploads a frame that is RGB already, normalizes it, and calls `roi_align` with one "
        "sample a pixel. Its plain way uploads from ordinary memory.",
        ["boxes, about", "ms", "torch's best way", "its ms", "times torch", "times its plain way"],
    )
    cpu = device.kind == "cpu"
    uploads = _uploads("cpu" if cpu else "cuda") if torch_peers.ops and (cpu or has_cuda()) else {}
    ways, photos = {name: partial(torch_peers.roi_crops, **each) for name, each in uploads.items()}, Photos()
    with clflow.Engine(device) as engine:
        for about, bound in [(10, 1.2), (100, 1.5), (1000, 3)][: 2 if cpu else 3]:
            with table.attempt(f"{about} boxes"):
                ours, theirs = _crop_race(engine, photos, about, ways)
                best = min(theirs, key=theirs.get, default=None)
                table.add(about, ours * 1e3, *([best, *_against(ours, theirs)] if best else [None] * 4))
                if best and not cpu:
                    table.at_least(f"crops of about {about:,} boxes / roi_align", theirs[best] / ours, bound)
    return table


@suite("cpu", "gpu")
def device_streams(device):
    table = Table(
        "Streams that stay on the device",
        "1080p frames through `camera_nv12`, with `on_device=True` and without; medians of 5 turns.",
        ["source", "on the device, frames/s", "downloaded, frames/s", "times as fast"],
    )
    count = 200 if device.kind == "cpu" else 1000
    for case in (cases.Stream("pinned frames", count, pinned=True), cases.Stream("ordinary arrays", count)):
        with table.attempt(case.name), clflow.Engine(device) as engine:
            frames, places = case.frames(engine), (True, False)
            for on_device in places:
                engine.prepare_sync("camera_nv12", frames[0], on_device=on_device)
                check_stream(engine, frames, on_device=on_device)
            turns = [[case.seconds(engine, frames, on_device=each) for each in places] for _ in range(scaled(5))]
            there, back = np.median(turns, axis=0).tolist()
            table.add(case.name, 1 / there, 1 / back, back / there)
            table.at_least(f"{case.name}, a stream left on the device / one that downloads", back / there, 1)
    return table


@suite("cpu", "gpu")
def sizes_ticker(device):
    table = Table(
        "The event loop through new sizes",
        "A ticker sleeps 1 ms at a time while a new engine runs 2,000 sizes with sides from 200 to 2,000, taking the "
        "five pipelines in turn. The figures are of the whole interval, sleep and first builds included. Earlier "
        "suites' garbage is collected first.",
        ["torch is imported", "99th percentile, ms", "worst, ms"],
    )
    photos = Photos()
    with clflow.Engine(device) as engine:
        for job in JOBS:
            _check_some(engine, job, photos)
    sizes = photos.sizes(scaled(2000), *SIDES)
    jobs = [(job.pipeline, job.make(photos, size)) for job, size in zip(itertools.cycle(JOBS), sizes)]
    gc.collect()
    with clflow.Engine(device) as engine:
        late, worst = (np.percentile(tick_gaps(in_turn(engine, jobs)), [99, 100]) * 1e3).tolist()
    table.add("yes" if torch_peers.torch else "no", late, worst)
    table.at_most("ticker through 2,000 new sizes, ms", late, 5)
    table.at_most("ticker through 2,000 new sizes, worst, ms", worst, 25)
    return table
