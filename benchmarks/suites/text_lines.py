"""Slanted lines of text cut from a page by cubic warps, as a recogniser takes them."""

import functools
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

import clflow
from benchmarks.harness import CORES, PHOTO, Table, check, pinned, scaled, suite, timing, to_host

PAGE, LINE = (1240, 1754), (320, 48)
_WARP = {"op": "warp", "input": "page", "matrix": "matrices", "filter": "cubic", "border": "edge"}
PIPELINE = clflow.Pipeline.load(
    {
        "inputs": {"page": {"format": "rgb"}, "matrices": {}},
        "stages": [
            {**_WARP, "width": LINE[0], "height": LINE[1]},
            {"op": "normalize", "mean": 127.5, "std": 127.5},
            {"op": "to_layout", "layout": "NCHW"},
        ],
    }
)
_LEVELS = (np.arange(256, dtype="float32") - 127.5) / 127.5


def _matrices(count):
    """From quadrilaterals of about 200 to 600 by 20 to 60 pixels, anywhere on the page."""
    rng, square = np.random.default_rng(count), np.float32([[0, 0], [1, 0], [1, 1], [0, 1]])
    sizes = rng.uniform((200, 20), (600, 60), (count, 1, 2))
    corners = rng.random((count, 1, 2)) * (PAGE - sizes) + square * sizes + rng.uniform(-4, 4, (count, 4, 2))
    return np.array([cv2.getPerspectiveTransform(each, square * np.float32(LINE)) for each in np.float32(corners)])


def _opencv(page, matrices, batch, threads):
    def share(first):
        for matrix, planes in zip(matrices[first::CORES], batch[first::CORES]):
            line = cv2.warpPerspective(page, matrix, LINE, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
            for channel, plane in zip(cv2.split(line), planes):
                cv2.LUT(channel, _LEVELS, plane)

    cv2.setNumThreads(1)
    list(threads.map(share, range(CORES)))
    cv2.setNumThreads(CORES)
    return batch


def _opencv_run(page, matrices, ipp, repeats):
    """Its seconds and its result. Each thread has its own setting of IPP."""
    batch = np.empty((len(matrices), 3, *LINE[::-1]), "float32")
    with ThreadPoolExecutor(CORES, initializer=cv2.ipp.setUseIPP, initargs=(ipp,)) as threads:
        return timing.median_seconds(functools.partial(_opencv, page, matrices, batch, threads), repeats), batch


@suite("cpu", "gpu")
def text_lines(device):
    table = Table(
        "Lines of text from a page",
        "Cubic perspective warps from an A4 page at 150 dpi to normalized float32 lines of 48x320; on a GPU those stay "
        "there. OpenCV warps on all cores and normalizes by a table into a batch that it reuses, with IPP on or off, "
        "whichever is faster. Medians, in ms.",
        ["lines", "clflow", "OpenCV"],
    )
    page, on_device, repeats = cv2.resize(cv2.imread(str(PHOTO)), PAGE), device.kind != "cpu", scaled(15)
    with clflow.Engine(device) as engine:
        for count in (8, 64, 512):
            with table.attempt(f"{count} lines"):
                matrices = _matrices(scaled(count, 4))
                (plain, expected), (with_ipp, _) = (_opencv_run(page, matrices, ipp, repeats) for ipp in (False, True))
                inputs = {"page": pinned(engine, page), "matrices": matrices}
                work = functools.partial(engine.run_sync, PIPELINE, inputs, on_device=on_device)
                check("clflow", to_host(engine, work()["output"]), expected, 1.01 / 127.5)
                own = np.median(timing.each_run_seconds(engine, PIPELINE, [inputs] * repeats, on_device=on_device))
                table.add(count, own * 1e3, min(plain, with_ipp) * 1e3)
                table.at_least(f"{count} lines / OpenCV", min(plain, with_ipp) / own, 2)
    return table
