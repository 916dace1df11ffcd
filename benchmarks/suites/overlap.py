"""Whether a stream's uploads, kernels and downloads really run at the same time, from the engine's own trace."""

import asyncio

import clflow
from benchmarks import peers
from benchmarks.harness import Table, check, noise, pinned, suite
from benchmarks.harness.timing import trace_events


async def _trace(device):
    async with clflow.Engine(device, depth=4, profile=True) as engine:
        batch = pinned(engine, noise((16, 1080, 1280), "uint8"))
        last = await engine.run("camera_nv12", batch)
        check("camera_nv12", last["tensor"][-1:], peers.opencv_camera(batch[-1]))
        async with engine.stream("camera_nv12", [batch] * 60) as results:
            async for result in results:
                assert result["tensor"].shape == last["tensor"].shape
        return trace_events(engine)


@suite("gpu")
def overlap(device):
    table = Table(
        "Overlap",
        "A traced `camera_nv12` stream of 60 pinned batches, each of 16 frames of 720p, less its first and last five.",
        ["kernels", "that ran during both another item's upload and a third's download"],
    )
    events = asyncio.run(_trace(device))
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    runs = sorted({span["args"]["run"] for span in spans})[6:-5]

    def beside(kernel, kind):
        return any(
            span["cat"] == kind
            and span["ts"] < kernel["ts"] + kernel["dur"]
            and kernel["ts"] < span["ts"] + span["dur"]
            for span in spans
        )

    kernels = [span for span in spans if span["cat"] == "kernel" and span["args"]["run"] in runs]
    table.add(len(kernels), sum(beside(kernel, "upload") and beside(kernel, "download") for kernel in kernels))
    table.at_least("kernels beside both an upload and a download", table.rows[0][1], 1)
    shown = [span for span in spans if span["args"]["run"] in runs[20:28]]
    zero = min(span["ts"] for span in shown)
    table.spans = [[tracks[s["tid"]], runs.index(s["args"]["run"]) - 19, s["ts"] - zero, s["dur"]] for s in shown]
    return table
