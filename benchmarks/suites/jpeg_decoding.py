"""JPEGs that the device decodes, against NVIDIA's own decoders, and what the worst files cost it."""

import io
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image, ImageDraw

import clflow
from benchmarks.harness import CORES, Table, check, jpeg_files, peer, scaled, suite, timing
from benchmarks.harness.jpeg_files import encoded
from benchmarks.harness.photos import IMAGENET
from benchmarks.peers import torch_peers
from benchmarks.peers.torch_peers import torch, v2

BATCH = 256
# The peers' decoders round, and spread chroma, in their own ways. These bound the mean difference from Pillow.
_LEVELS, NORMALIZED = 1.5, 0.03


def _made(count, make):
    """`make` takes a generator and the file's number."""
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(lambda number: make(np.random.default_rng(number), number), range(count)))


def _small(rng, number, progressive_every=0, **options):
    progressive = bool(progressive_every) and number % progressive_every == 0
    return encoded(jpeg_files.photo(rng, *rng.integers(300, 601, 2).tolist()), progressive=progressive, **options)


def _photos(height, width):
    return lambda rng, _: encoded(jpeg_files.photo(rng, height, width))


def _pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def imagenet_of(files):
    with ThreadPoolExecutor(CORES) as pool:
        return np.concatenate(list(pool.map(lambda data: IMAGENET.expected(_pixels(data)), files)))


def check_roughly(name, actual, expected, bound):
    if actual.shape != expected.shape or np.abs(actual.astype("float32") - expected).mean() > bound:
        raise AssertionError(f"{name}: the output is wrong")


def _to_cuda(engine, files):
    return engine.run_sync(IMAGENET.pipeline, files, on_device="cuda").torch()["tensor"]


def _finished(work, *arguments):
    result = work(*arguments)
    torch.cuda.synchronize()
    return result


def torchvision_on_cuda(files):
    encoded_files = [torch.frombuffer(data, dtype=torch.uint8) for data in files]
    pictures = peer("torchvision.io").decode_jpeg(encoded_files, device="cuda")
    offset, scale = torch_peers.normalizing("cuda")
    crops = [v2.functional.center_crop(v2.functional.resize(each, [256]), [224, 224]) for each in pictures]
    return torch.addcmul(offset, torch.stack(crops), scale)


def _nvimgcodec_seconds(files):
    """For each list, with the better of one decoder and two that work at once."""
    decoders, times = [peer("nvidia.nvimgcodec").Decoder() for _ in range(2)], []
    for picture, data in list(zip(_finished(decoders[0].decode, files), files))[:4]:
        check_roughly("nvImageCodec", np.asarray(picture.cpu()), _pixels(data), _LEVELS)

    def several(decoder):
        for _ in range(scaled(5)):
            decoder.decode(files)

    with ThreadPoolExecutor(2) as pool:
        for used in (decoders[:1], decoders):
            work = partial(_finished, lambda used: list(pool.map(several, used)), used)
            times.append(timing.median_seconds(work, 3, warm=1) / scaled(5) / len(used))
    return min(times)


def _streamed(engine, files, count):
    """The seconds for each list, and the host's cores that were busy."""
    start, busy = time.perf_counter(), time.process_time()
    with engine.stream(IMAGENET.pipeline, itertools.repeat(files, count), on_device="cuda") as results:
        for result in results:
            result.torch()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds / count, (time.process_time() - busy) / seconds


@suite("gpu")
def jpeg_streams(device):
    table = Table(
        "Streams of JPEGs, decoded on the device",
        f"Lists of {BATCH} photos with sides of 300 to 600, streamed through `imagenet` into CUDA memory, against "
        "nvImageCodec only decoding them, with the better of one decoder and two. Quality 90 and 4:2:0 unless stated.",
        ["files", "kB", "pictures a second", "host cores", "nvImageCodec's", "times nvImageCodec"],
    )
    if not torch_peers.has_cuda():
        return table
    cases = {
        "standard tables": ({}, 2),
        "own tables": ({"optimize": True}, 2),
        "own tables, quality 95, 4:4:4": ({"optimize": True, "quality": 95, "subsampling": 0}, 2),
        "a tenth progressive": ({"progressive_every": 10}, None),
    }
    with clflow.Engine(device) as engine:
        for name, (options, bound) in cases.items():
            with table.attempt(name):
                files = _made(scaled(BATCH), partial(_small, **options))
                check("clflow", _to_cuda(engine, files).cpu().numpy(), imagenet_of(files), 1e-5)
                _streamed(engine, files, scaled(10))
                seconds, cores = sorted(_streamed(engine, files, scaled(40)) for _ in range(3))[1]
                theirs = np.nan
                with table.attempt(f"nvImageCodec, {name}"):
                    theirs = _nvimgcodec_seconds(files) if peer("nvidia.nvimgcodec") else theirs
                rate, their_rate = len(files) / seconds, len(files) / theirs
                table.add(name, round(np.mean([*map(len, files)]) / 1e3), rate, cores, their_rate, rate / their_rate)
                if bound:
                    table.at_most(f"streamed JPEGs, {name}: host cores", cores, 3)
                if not np.isnan(theirs):
                    # With progressive files, the rate is held against nvImageCodec's on the baseline ones.
                    ratio = rate / (their_rate if bound else table.rows[0][4])
                    table.at_least(f"streamed JPEGs, {name} / nvImageCodec", ratio, bound or 1)
    return table


@suite("gpu")
def jpeg_calls(device):
    table = Table(
        "JPEGs to CUDA memory, one call at a time",
        "From bytes through `imagenet` to a finished CUDA tensor, against torchvision, which decodes on CUDA too. "
        "Quality 90 and 4:2:0; medians of 15 calls, or of 200 for one photo, which is the median in bytes of 15.",
        ["files", "kB", "torchvision's ms", "ms", "times torchvision"],
    )
    if not (torch_peers.has_cuda() and v2):
        return table
    cases = {
        f"{BATCH} small photos": (BATCH, _small, 4),
        "8 photos of 1080p": (8, _photos(1080, 1920), 2),
        "16 photos of 12 megapixels": (16, _photos(3000, 4000), 2),
        "8 pages of text": (8, lambda rng, _: encoded(jpeg_files.page(rng)), 1),
        "8 screenshots": (8, lambda rng, _: encoded(jpeg_files.screenshot(rng)), 1),
        "one small photo": (1, lambda *_: sorted(_made(15, _small), key=len)[7], 0.67),
    }
    with clflow.Engine(device) as engine:
        for name, (count, make, bound) in cases.items():
            with table.attempt(name):
                files = _made(scaled(count), make)
                ours = partial(_finished, _to_cuda, engine, files if count > 1 else files[0])
                theirs, expected = partial(_finished, torchvision_on_cuda, [*map(bytearray, files)]), imagenet_of(files)
                check("clflow", ours().cpu().numpy(), expected, 1e-5)
                check_roughly("torchvision", theirs().cpu().numpy(), expected, NORMALIZED)
                own, other = (timing.median_seconds(work, 15 if count > 1 else 200, 4) for work in (ours, theirs))
                table.add(name, round(np.mean([*map(len, files)]) / 1e3), other * 1e3, own * 1e3, other / own)
                table.at_least(f"{name} / torchvision on CUDA", other / own, bound)
    return table


def _worst_files(rng, height, width):
    """By name, files whose codes fall into step late or never."""
    noise = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
    sidebar = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(sidebar).rectangle((0, 0, 300, height), (30, 40, 90))
    plain, bare = encoded(jpeg_files.photo(rng, height, width)), encoded(sidebar, 95, subsampling=0, optimize=True)

    def with_scan(data, pattern):
        scan = data.index(b"\xff\xda") + 14
        return data[:scan] + np.resize(np.frombuffer(pattern, np.uint8), len(plain)).tobytes() + b"\xff\xd9"

    return {
        "noise at quality 100": encoded(noise, 100),
        "a blank screen with a sidebar": bare,
        "random bytes": with_scan(plain, rng.integers(0, 255, len(plain), np.uint8).tobytes()),
        "a long repeated pattern": with_scan(plain, rng.integers(0, 255, 200, np.uint8).tobytes()),
        "one-bit codes": with_scan(bare, (rng.random(len(plain)) < 0.2).astype("uint8").tobytes()),
        "a marker after each MCU": encoded(sidebar, restart_marker_blocks=1),
    }


def _kernel_seconds(engine, files):
    """Of one call. If the device gives up on the files, that includes the second run, on the host's pixels."""
    engine.run_sync(IMAGENET.pipeline, files)
    before, calls = max(event["args"]["run"] for event in timing.trace_events(engine) if event["ph"] == "X"), scaled(3)
    for _ in range(calls):
        engine.run_sync(IMAGENET.pipeline, files)
    kernels = [event for event in timing.trace_events(engine) if event.get("cat") == "kernel"]
    return sum(event["dur"] for event in kernels if event["args"]["run"] > before) * 1e-6 / calls


@suite("gpu")
def jpeg_worst_files(device):
    table = Table(
        "What the worst JPEGs cost the device",
        "Kernel time through `imagenet`, against a photo of the same size whose quality gives it the nearest number of "
        "bytes. A file that the device gives up on is then decoded by the host.",
        ["files", "kind", "kB", "decoded on", "ms", "times a photo"],
    )
    rng = np.random.default_rng(0)
    for count, height, width in [(1, 375, 500), (scaled(64), 375, 500), (1, 1080, 1920)]:
        photo = jpeg_files.photo(rng, height, width)
        photos = [encoded(photo, quality) for quality in (5, 20, 50, 75, 90, 95, 100)]
        with clflow.Engine(device, decode="device", profile=True) as engine:
            for name, data in _worst_files(rng, height, width).items():
                before = engine.stats().decoded_on_host
                check(name, engine.run_sync(IMAGENET.pipeline, data)["tensor"], imagenet_of([data]), 1e-5)
                place = "host" if engine.stats().decoded_on_host > before else "device"
                alike = photos[np.argmin([abs(len(each) - len(data)) for each in photos])]
                worst, usual = (_kernel_seconds(engine, [each] * count) for each in (data, alike))
                table.add(f"{count} of {width}x{height}", name, len(data) // 1000, place, worst * 1e3, worst / usual)
    table.at_most("the worst JPEG's kernel time / a photo's", max(row[-1] for row in table.rows), 10)
    return table
