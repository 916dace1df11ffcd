"""Many cameras at 30 frames a second: their latency and the host's cores, multiplexed and as separate streams."""

import asyncio
import collections
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

import clflow
from benchmarks import harness, peers
from benchmarks.harness import Table, check, noise, suite, to_host
from benchmarks.harness.timing import median_seconds

RATE = 30
SHAPES = [(1620, 1920), (1080, 1280)]
PIPELINE = clflow.Pipeline.preset("camera_nv12")
# The cameras run this long on either side of what is measured, so that listing the threads is no part of that.
_MARGIN = 0.15


def _thread_seconds():
    """CPU time by kind of thread. Those that Python did not start are the driver's."""
    names = {each.native_id: re.sub(r"^clflow-|[-_]\d+.*$", "", each.name) for each in threading.enumerate()}
    seconds = collections.Counter()
    for thread in psutil.Process().threads():
        seconds[names.get(thread.id, "driver").replace("MainThread", "loop")] += thread.user_time + thread.system_time
    return seconds


def _sleep_until(moment):
    time.sleep(max(moment - time.monotonic(), 0))


class Site:
    """Cameras that are not in step. A frame's latency counts from when it was due, however late it was read."""

    def __init__(self, pictures, warm_up, seconds):
        self.pictures = pictures
        start = time.monotonic() + 0.05
        self.starts = (start + np.random.default_rng(0).random(len(pictures)) / RATE).tolist()
        self.first, self.last = start + warm_up, start + warm_up + seconds
        self.frames = round((warm_up + seconds + 2 * _MARGIN) * RATE)
        self.latencies, self.batches, self.latest = [], 0, None

    def picture(self, camera, index):
        return self.pictures[camera][index % len(self.pictures[camera])]

    def due(self, camera, index):
        return self.starts[camera] + index / RATE

    def camera(self, camera):
        for index in range(self.frames):
            _sleep_until(self.due(camera, index))
            yield self.picture(camera, index)

    async def async_camera(self, camera):
        for index in range(self.frames):
            await asyncio.sleep(self.due(camera, index) - time.monotonic())
            yield self.picture(camera, index)

    def note(self, result, frames):
        now = time.monotonic()
        self.latencies += [now - due for frame in frames if self.first <= (due := self.due(*frame)) < self.last]
        self.batches += self.first <= now < self.last
        self.latest = result, frames

    def watch_cpu(self):
        _sleep_until(self.first - _MARGIN)
        threads, listed = _thread_seconds(), time.monotonic()
        _sleep_until(self.first)
        used, began = time.process_time(), time.monotonic()
        _sleep_until(self.last)
        self.cores = (time.process_time() - used) / (time.monotonic() - began)
        time.sleep(_MARGIN / 3)
        threads, length = _thread_seconds() - threads, time.monotonic() - listed
        self.by_thread = ", ".join(f"{name} {seconds / length:.2f}" for name, seconds in threads.most_common(6))

    def dropped(self):
        due = (self.due(camera, index) for camera in range(len(self.pictures)) for index in range(self.frames))
        return sum(self.first <= each < self.last for each in due) - len(self.latencies)


async def _multiplexed(engine, site, asynchronous=False, **options):
    make = site.async_camera if asynchronous else site.camera
    sources = {str(camera): make(camera) for camera in range(len(site.pictures))}
    async with engine.multiplex(PIPELINE, sources, overflow="drop_oldest", **options) as results:
        async for result in results:
            site.note(result, [(int(member.name), member.index) for member in result.members])
    for error in results.errors.values():
        raise error


async def _separate(engine, site):
    async def stream(camera):
        async with engine.stream(PIPELINE, site.camera(camera), overflow="drop_oldest", copy=False) as results:
            async for result in results:
                site.note(result, [(camera, result.index)])

    await asyncio.gather(*map(stream, range(len(site.pictures))))


def _check(engine, result, frames):
    for row, frame in zip(to_host(engine, result["tensor"]), frames, strict=True):
        check("camera_nv12", row[None], peers.opencv_camera(frame))


def _check_first(engine, pictures):
    """This also builds every kernel, so that no camera starts with a backlog."""
    sources = {str(camera): pictures[camera] for camera in range(len(SHAPES))}
    for on_device in (False, True):
        with engine.multiplex(PIPELINE, sources, on_device=on_device) as results:
            for result in results:
                _check(engine, result, [sources[member.name][member.index] for member in result.members])
    for own in sources.values():
        engine.prepare_sync(PIPELINE, own[0])


def _measure(table, engine, name, serve, site):
    watcher = threading.Thread(target=site.watch_cpu, name="watcher")
    watcher.start()
    try:
        asyncio.run(serve(engine, site))
    finally:
        watcher.join()
    result, frames = site.latest
    _check(engine, result, [site.picture(*frame) for frame in frames])
    median, late = (np.percentile(site.latencies, [50, 99]) * 1e3).tolist()
    table.add(name, len(site.latencies) / site.batches, site.dropped(), median, late, site.cores, site.by_thread)
    return site.dropped(), late, site.cores


def _copy_rows(block, frame):
    """Those that the letterbox reads: all of 720p, and 4 in 9 of 1080p."""
    for rows in [np.s_[1:1080:3], np.s_[1080::3], np.s_[1082::3]] if frame.shape == SHAPES[0] else [np.s_[:]]:
        block[rows] = frame[rows]


def _copying_cores(engine, pictures):
    """What one thread takes to copy the rows; and the cameras' own threads, if they only wake and copy."""
    blocks = [harness.pinned(engine, own[0]) for own in pictures[:32]]

    def copy_all():
        for block, frames in zip(itertools.cycle(blocks), pictures):
            for frame in frames:
                _copy_rows(block, frame)

    def copy_camera(camera):
        for frame in site.camera(camera):
            _copy_rows(blocks[camera % len(blocks)], frame)

    alone, site = median_seconds(copy_all, 3, 1) / 2 * RATE, Site(pictures, 0.3, 0.3 if harness.quick else 2)
    with ThreadPoolExecutor(len(pictures)) as threads:
        copies = threads.map(copy_camera, range(len(pictures)))
        site.watch_cpu()
        list(copies)
    return alone, site.cores


@suite("cpu", "gpu")
def many_cameras(device):
    count, crowd = (4, 20) if device.kind == "cpu" else (64, 4)
    # Two frames for each of 64 cameras are more than the caches hold.
    stock = [list(noise((count, *shape), "uint8")) for shape in SHAPES]
    pictures = [stock[camera % 2][camera // 2 * 2 :][:2] for camera in range(count)]
    from_tasks = partial(_multiplexed, asynchronous=True)
    rows = [
        ("multiplex, from threads", _multiplexed, 1, 4),
        ("from async generators", from_tasks, 1, 3),
        ("from threads, on_device=True", partial(_multiplexed, on_device=True), 1, 1),
        ("separate streams, copy=False", _separate, 1, 1),
        (f"{count * crowd} cameras, from threads", _multiplexed, crowd, 1),
        (f"{count * crowd} cameras, from async generators", from_tasks, crowd, 1),
    ]
    with clflow.Engine(device) as engine:
        _check_first(engine, pictures)
        copying, waking = _copying_cores(engine, pictures)
        table = Table(
            f"{count} cameras",
            f"camera_nv12, host to host, from {count} generators of ordinary arrays at 30 frames a second, half 1080p "
            "and half 720p, not in step, with `drop_oldest`. Latency runs from when a frame is due until the loop has "
            "its result. Cores are the whole process's, the cameras' own waking included; one thread copies the needed "
            f"rows on {copying:.2f} of a core, and with no clflow the cameras' threads do so on {waking:.2f}. After 1 "
            "second (2 for the last two rows), the first row is of 4, the second of 3, and the others of 1.",
            ["way", "frames a batch", "dropped", "median, ms", "99th percentile, ms", "cores", "cores by thread"],
        )
        for number, (name, serve, times, seconds) in enumerate(rows):
            with table.attempt(name):
                site = Site(pictures * times, *((0.3, 0.3) if harness.quick else (min(times, 2), seconds)))
                dropped, late, cores = _measure(table, engine, name, serve, site)
                if times > 1:
                    table.at_most(f"{name}, 99th percentile of latency, ms", late, 250)
                elif number < 2 and device.kind != "cpu":
                    table.at_most(f"{name}, frames dropped", dropped, 0)
                    table.at_most(f"{name}, 99th percentile of latency, ms", late, 25)
                    table.at_most(f"{name}, cores / those of copying", cores / copying, 1.7)
    return table
