"""`clflow stream` on a data set of JPEGs, against the `Loader` that it is built on."""

import gc
import io
import os
import tarfile
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import clflow
from benchmarks.harness import Table, check, scaled, suite
from benchmarks.harness.photos import IMAGENET
from benchmarks.suites.pictures import photo_jpegs
from clflow.cli import main


def _data_set(folder, files, count):
    """A folder of that many links to the files, and a tar beside it."""
    folder.mkdir()
    with tarfile.open(f"{folder}.tar", "w", dereference=True) as tar:
        for at in range(count):
            os.link(files[at % len(files)], path := folder / f"{at:06d}.jpg")
            tar.add(path, path.name)
    return folder


def _command(device, suffix, folder, *options):
    arguments = "stream", "imagenet", f"{folder}{suffix}", "--quiet", "--device", str(device.index), *options
    try:
        main(arguments)
    except SystemExit as ended:
        if ended.code:
            raise AssertionError(f"clflow stream ended with status {ended.code}") from None


def _loader(device, batch, folder):
    with clflow.Engine(device) as engine:
        for _ in clflow.Loader(sorted(folder.iterdir()), "imagenet", batch, engine=engine):
            pass


@suite("cpu", "gpu")
def command_line(device):
    batch, count = (32, scaled(1024, 128)) if device.kind == "cpu" else (256, scaled(16384, 4096))
    table = Table(
        "A data set from the command line",
        f"JPEGs of about 500x375 in the page cache, through `imagenet` to the host in batches of {batch}, and written "
        f"nowhere. The time is what {count:,} more files add, which leaves out starting; the best of three.",
        ["way", "files a second", "share of the loader"],
    )
    ways = {
        "Loader": partial(_loader, device, batch),
        "clflow stream, folder": partial(_command, device, ""),
        "clflow stream, tar": partial(_command, device, ".tar"),
    }
    with tempfile.TemporaryDirectory() as name:
        root, jpegs = Path(name), photo_jpegs(np.random.default_rng(0))
        files = [root / f"{at}.jpg" for at in range(len(jpegs))]
        for file, data in zip(files, jpegs):
            file.write_bytes(data)
        short, long = _data_set(root / "short", files, 2 * batch), _data_set(root / "long", files, 2 * batch + count)
        expected = np.stack([IMAGENET.expected(np.asarray(Image.open(io.BytesIO(data)))) for data in jpegs])
        for suffix in ("", ".tar"):
            _command(device, suffix, short, "--frames", str(len(jpegs)), "-o", f"{root}/out{suffix}.npy")
            check(f"clflow stream{suffix}", np.load(f"{root}/out{suffix}.npy"), expected, 1e-5)
        # They take turns, so that a slow spell of the machine falls on all.
        runs = [partial(work, folder) for work in ways.values() for folder in (short, long)]
        times = np.min([[timeit.timeit(run, gc.enable, number=1) for run in runs] for _ in range(3)], axis=0)
    rates = count / (times[1::2] - times[::2])
    for way, rate in zip(ways, rates.tolist()):
        table.add(way, rate, rate / rates[0])
    table.at_least("clflow stream / Loader", rates[1] / rates[0], 0.7)
    return table
