"""From video files to a model's tensors: many files side by side, and a few frames of one."""

import functools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import CORES, Table, check, peer, scaled, suite, timing, videos
from benchmarks.harness.videos import av
from benchmarks.peers.torch_peers import has_cuda, torch
from clflow import sources
from clflow.sources import hardware, tracks

FILES = 16
AS_RGB = clflow.Pipeline.load(
    {"inputs": {"x": {"format": "rgb", "dtype": "uint8", "layout": "THWC"}}, "stages": [{"op": "flip", "axes": []}]}
)


def _decode_alone(path, on_gpu, threads):
    with tracks.opened(tracks.Place(str(path), "", hardware=on_gpu)) as track:
        track.stream.thread_type, track.stream.thread_count = "AUTO", threads
        return sum(1 for _ in track.container.decode(video=0))


def _decode_all(path, on_gpu, threads):
    with ThreadPoolExecutor(FILES) as pool:
        return sum(pool.map(lambda _: _decode_alone(path, on_gpu, threads), range(FILES)))


def _multiplex(engine, path, on_gpu, look=lambda result: None, **options):
    files, count = {str(number): sources.video(path, hardware=on_gpu) for number in range(FILES)}, 0
    with engine.multiplex("camera_nv12", files, on_device="cuda", copy=False, **options) as results:
        for result in results:
            count += len(result.members)
            look(result)
    return count


def _rate(work):
    """Frames a second, and the milliseconds of CPU for each."""
    start, used = time.perf_counter(), time.process_time()
    count = work()
    return count / (time.perf_counter() - start), (time.process_time() - used) / count * 1e3


def _check_frames(engine, path, on_gpu, options):
    with av.open(str(path)) as container:
        planes = (frame.reformat(format="nv12").to_ndarray() for frame in container.decode(video=0))
        expected = {at: peers.opencv_camera(nv12) for at, nv12 in enumerate(planes) if at % 40 == 1}

    def look(result):
        for row, member in enumerate(result.members):
            if member.index in expected:
                actual = torch.from_dlpack(result["tensor"])[row, None].cpu().numpy()
                check("camera_nv12", actual, expected[member.index], 1e-5)

    _multiplex(engine, path, on_gpu, look, **options)


@suite("gpu")
def video_files(device):
    table = Table(
        "Many videos",
        f"{FILES} files of 1080p H.264, read as fast as they go through `multiplex` and `camera_nv12` to CUDA. "
        "Decoding alone is PyAV on a thread for each file, with the better of 1 and 2 decoding threads in software.",
        ["Decoder", "Alone, frames/s", "CPU ms each", "clflow, frames/s", "CPU ms each", "Share", "Bytes up, each"],
    )
    if not (av and has_cuda()):
        return table
    with tempfile.TemporaryDirectory() as folder, clflow.Engine(device) as engine:
        short = videos.write(Path(folder, "short.mp4"), scaled(120, 8), 60)
        path = videos.repeat(short, Path(folder, "long.mp4"), scaled(4))
        ways = [("hardware", True, {}), ("hardware, batch=64", True, {"batch": 64}), ("software", False, {})]
        for name, on_gpu, options in ways:
            with table.attempt(name):
                assert not on_gpu or hardware.working_device(True), "FFmpeg has no hardware decoder here"
                _check_frames(engine, short, on_gpu, options)
                choices = [1] if on_gpu else [1, 2]
                alone = max(_rate(functools.partial(_decode_all, path, on_gpu, threads)) for threads in choices)
                before = engine.stats().bytes_uploaded
                ours = _rate(functools.partial(_multiplex, engine, path, on_gpu, **options))
                uploaded = (engine.stats().bytes_uploaded - before) // (FILES * sources.clip(path).count)
                table.add(name, *alone, *ours, ours[0] / alone[0], uploaded)
                bound = 0.85 if on_gpu else 0.75
                table.at_least(f"{name}: the share of the rate of decoding alone", ours[0] / alone[0], bound)
                if on_gpu:
                    table.at_most(f"{name}: ms of CPU for a frame", ours[1], 1)
                    table.at_most(f"{name}: bytes uploaded for a frame", uploaded, 1024)
    return table


def _in_order(path, count):
    """As transformers reads a video with PyAV, but with frame threads."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.thread_type, wanted = "AUTO", set(np.linspace(0, stream.frames - 1, count).round())
        frames = enumerate(container.decode(stream))
        return np.stack([frame.to_ndarray(format="rgb24") for index, frame in frames if index in wanted])


def _by_seeking(path, count):
    with av.open(str(path)) as container:
        stream, found = container.streams.video[0], []
        stream.thread_type = "AUTO"
        for index in np.linspace(0, stream.frames - 1, count).round():
            stamp = int(index) * stream.duration // stream.frames
            container.seek(stamp, stream=stream)
            found.append(next(f for f in container.decode(stream) if f.pts >= stamp).to_ndarray(format="rgb24"))
        return np.stack(found)


def _transformers(processor, path, device):
    frames = torch.from_numpy(_in_order(path, 16)).to(device).permute(0, 3, 1, 2)
    result = processor(videos=[frames], return_tensors="pt", device=device)["pixel_values_videos"]
    if device == "cuda":
        torch.cuda.synchronize()
    return result


def _clip(engine, pipeline, path, count, on_gpu, **options):
    return engine.run_sync(pipeline, sources.clip(path, count, hardware=on_gpu), **options)


def _qwen(table, engine, path, label, ways):
    processor = peer("transformers").Qwen2VLVideoProcessor()
    pipeline, expected = clflow.Pipeline.from_huggingface(processor), _transformers(processor, path, "cpu").numpy()
    for on_gpu in ways:
        check("Qwen2-VL", _clip(engine, pipeline, path, 16, on_gpu)["pixel_values_videos"], expected, 1e-5)
    for device, options, bound in [("cpu", {}, 2), ("cuda", {"on_device": "cuda"}, 1)][: len(ways)]:
        theirs = timing.median_seconds(functools.partial(_transformers, processor, path, device), 3, 1)
        for on_gpu in ways:
            ours = timing.median_seconds(functools.partial(_clip, engine, pipeline, path, 16, on_gpu, **options), 3, 2)
            _add(table, f"16 frames to Qwen2-VL, {label}", f"transformers on {device}", on_gpu, theirs, ours, bound)


def _far_apart(table, engine, path, label, ways):
    expected, theirs = _by_seeking(path, 8), timing.median_seconds(functools.partial(_by_seeking, path, 8), 3, 0)
    for on_gpu in ways:
        work = functools.partial(_clip, engine, AS_RGB, path, 8, on_gpu)
        check("8 frames", work()["output"], expected)
        _add(
            table,
            f"8 frames to RGB, {label}",
            "a loop that seeks",
            on_gpu,
            theirs,
            timing.median_seconds(work, 3, 1),
            1,
        )


def _add(table, job, rival, on_gpu, theirs, ours, bound):
    table.add(job, rival, theirs * 1e3, "hardware" if on_gpu else "software", ours * 1e3, theirs / ours)
    if not on_gpu:
        table.at_least(f"{job}, against {rival}", theirs / ours, bound)


@suite("cpu", "gpu")
def video_clips(device):
    table = Table(
        "Clips",
        f"From the path of a 1080p H.264 file to the tensor, on {CORES} cores, as the median of 3. "
        "The peers decode with PyAV's frame threads.",
        ["Job", "Peer", "Peer, ms", "Decoder", "clflow, ms", "Speed-up"],
    )
    if not av:
        return table
    with tempfile.TemporaryDirectory() as folder, clflow.Engine(device) as engine:
        ways = [False, True] if has_cuda() and "NVIDIA" in engine.device.platform else [False]
        for group in (250, 30):
            short, label = videos.write(Path(folder, "short.mp4"), scaled(240, 20), group), f"key frames {group} apart"
            if peer("transformers"):
                with table.attempt("Qwen2-VL"):
                    _qwen(table, engine, short, f"8 seconds, {label}", ways)
            with table.attempt("far apart"):
                long = videos.repeat(short, Path(folder, "long.mp4"), scaled(75, 3))
                _far_apart(table, engine, long, f"10 minutes, {label}", ways)
    return table
