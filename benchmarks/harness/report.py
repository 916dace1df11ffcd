"""Writes the saved results out: in full beside them, and their summary and pictures into the docs."""

import itertools
import json
import math
import re

from benchmarks.harness import ROOT, peer

RESULTS = ROOT / "benchmarks" / "results"
DOCS = ROOT / "docs"
_MARKS = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)
# The figures that the manual shows, by the name that they are saved under.
_HEADLINES = {
    "imagenet, a list of photos / Pillow and numpy": "`imagenet` on 64 photos of new sizes, times Pillow on all cores",
    "imagenet, a list of photos / torchvision": "the same, times torchvision",
    "imagenet, a list of photos / torchvision on CUDA": "`imagenet` on 64 photos of new sizes, times torchvision",
    "letterbox, a list of photos / OpenCV": "`letterbox` on those photos, times OpenCV",
    "64 JPEGs / Pillow and numpy": "`imagenet` on 64 JPEGs, decoding included, times Pillow on all cores",
    "64 JPEGs / torchvision": "the same, times torchvision",
    "Qwen2-VL left on the device / transformers with CUDA": "Qwen2-VL on 8 photos of new sizes, left on the device, "
    "times transformers on CUDA",
    "Qwen2-VL to the host / transformers with torchvision": "Qwen2-VL on 8 photos of new sizes, to the host, times "
    "transformers' torchvision back end on the CPU",
    "Qwen2-VL to the host / transformers with Pillow": "the same, times its Pillow back end",
    "camera_nv12 kernels / torch.compile": "`camera_nv12`, kernel time, times torch.compile",
    "imagenet kernels / torchvision v2 on CUDA": "`imagenet`, kernel time, times torchvision on CUDA",
    "camera_nv12 from 1080x1920 / OpenCV": "`camera_nv12` from 1080p, times OpenCV",
    "camera_nv12 from 480x640 / OpenCV": "the same from 480x640",
    "camera_nv12 from 720x1280 / OpenCV": "the same from 720p",
    "camera_nv12 from 972x1296 / OpenCV": "the same from 972x1296, where hardly a pixel is skipped",
    "camera_nv12 from 2160x3840 / OpenCV": "the same from 4K",
    "imagenet from 1080x1920 / Pillow and numpy": "`imagenet` from 1080p, times Pillow with numpy",
    "imagenet from 1080x1920 / torchvision v2": "the same, times torchvision",
    "a turn and a resize / the resize alone, bytes, worst case": "the time of a quarter turn and a resize, against the "
    "resize alone, worst filter",
    "a turn and a resize / the resize alone, float32 planes, worst case": "the same into float32 planes, 1,024 wide",
    "a turn and a resize / the resize alone, ragged float32 planes, worst case": "the same, 1,000 wide",
    "pinned stream / transfers alone": "a stream of pinned 1080p frames, as a share of what the bus moves",
    "pinned stream / torch.compile on pinned streams": "the same, times torch.compile on four pinned streams",
    "ordinary arrays with copy=False / a plain torch.compile loop": "a stream of ordinary arrays with `copy=False`, "
    "times a torch.compile loop",
    "ordinary arrays / a plain torch.compile loop": "the same without `copy=False`",
    "pinned batches / the bus": "pinned batches of 16, left on the device, times the bus's rate for whole frames",
    "time of clflow, through the host / time of clflow, pinned": "16 frames to a torch model's answer, times the way "
    "through the host",
    "time of torch.compile, pinned / time of clflow, pinned": "the same, times torch.compile",
    "64 cameras, 99th percentile of latency, ms": "64 cameras multiplexed, latency, 99th percentile, ms",
    "64 cameras, cores": "the host's cores for those",
    "crops of about 100 boxes / roi_align": "`detector_crops` of about 100 boxes, times torchvision's `roi_align`",
    "crops of about 1,000 boxes / roi_align": "the same of about 1,000",
    "100 warps / OpenCV": "100 warps of a 1080p frame, times OpenCV",
    "1,000 warps / OpenCV": "the same of 1,000",
    "100 warps / grid_sample": "100 warps of a 1080p frame, times `grid_sample`",
    "1,000 warps / grid_sample": "the same of 1,000",
    "overlay / best peer": "logits to a 1080p overlay, times the better of torch and OpenCV",
    "expressions / copy, worst case": "the slowest `map`, as a share of a device copy",
    "quantizing / copy, worst case": "the slowest quantizing by blocks",
    "reductions / copy, worst case": "the slowest reduction",
    "permutes / copy, geometric mean": "seven large permutes, as a share of a device copy, geometric mean",
    "permutes / torch.compile, geometric mean": "the same, times torch.compile",
    "permutes / torch.compile with max-autotune, geometric mean": "the same, times torch.compile with max-autotune",
    "permutes / threaded copy, geometric mean": "seven large permutes, as a share of a threaded copy, geometric mean",
    "permutes / best peer, worst case": "the closest of those, times the best of numpy, OpenCV and torch",
    "random permutes / copy, median": "60 random permutes of odd sizes, as a share of a device copy, median",
    "random permutes / copy, worst case": "the worst of those",
    "packing / copy, float16, worst case": "the slowest float16 packing, as a share of a device copy",
    "blit / copy, float16, worst case": "the slowest float16 blit, as a share of a device copy",
    "random blits / copy, 1-byte elements, median": "random blits of bytes, as a share of a device copy, median",
    "tiny run / hand-written": "the time of a tiny run, against hand-written pyopencl",
    "ticker through cold builds, ms": "a 1 ms ticker's interval through first builds, 99th percentile, ms",
    "ticker through 256 MB inputs, ms": "the same through runs on 256 MB",
    "ticker through 2,000 new sizes, ms": "a 1 ms ticker's interval through 2,000 new sizes, 99th percentile, ms",
}


def _cell(value):
    if isinstance(value, float) and value > 0:
        return (
            f"{value:,.{min(max(2 - math.floor(math.log10(max(value, 1e-9) * 1.0005)), 0), 2 if value >= 0.1 else 4)}f}"
        )
    return "" if value is None else value if isinstance(value, str) else f"{value:,.0f}"


def _markdown(columns, rows):
    return "\n".join("| " + " | ".join(map(_cell, row)) + " |" for row in [columns, ["---"] * len(columns), *rows])


def _section(result):
    parts = [f"## {result['name']}", f"Measured with {result['setup']}."]
    for table in result["tables"].values():
        parts += [f"### {table['title']}", table["method"], _markdown(table["columns"], table["rows"])]
        if table["verdicts"]:
            parts.append(_markdown(["in short", "measured"], [verdict[:2] for verdict in table["verdicts"]]))
        parts += [f"Failed: {failure}" for failure in table.get("failures", ())]
    return "\n\n".join(parts)


def _summary(results):
    """A column for each device, and a row for each headline that any of them has."""
    figures = [
        {claim: value for table in result["tables"].values() for claim, value, *_ in table["verdicts"]}
        for result in results
    ]
    rows = [[label, *(each.get(claim) for each in figures)] for claim, label in _HEADLINES.items()]
    return _markdown(["", *(result["name"] for result in results)], [row for row in rows if any(row[1:])])


def _chart(results):
    pyplot = peer("matplotlib.pyplot")
    results = [result for result in results if "permutes" in result["tables"]]
    if not (pyplot and results):
        return
    figure, panels = pyplot.subplots(len(results), figsize=(9, 3.1 * len(results)), squeeze=False, layout="constrained")
    for (panel,), result in zip(panels, results):
        rows = result["tables"]["permutes"]["rows"]
        if result["kind"] == "cpu":
            bars = {
                "clflow": [row[2] for row in rows],
                "best of numpy, OpenCV, torch": [row[2] / row[5] for row in rows],
            }
        else:
            bars = {
                name: [row[at] or 0 for row in rows]
                for at, name in enumerate(["clflow", "torch.compile", "with max-autotune", "torch eager"], 2)
            }
        height = 0.8 / len(bars)
        for at, ((name, shares), colour) in enumerate(zip(bars.items(), ["#1f6fb2", "#e08a2c", "#f0c48a", "#9aa0a6"])):
            panel.barh([row + at * height for row in range(len(rows))], shares, height, label=name, color=colour)
        panel.set_yticks([row + 0.4 - height / 2 for row in range(len(rows))], [row[0] for row in rows], fontsize=8)
        panel.invert_yaxis()
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xlabel("speed, where a plain copy is 1")
        panel.set_title(result["name"], fontsize=10, loc="left")
        panel.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(DOCS / "permutes.png", dpi=100)


def _trace_picture(results):
    pyplot = peer("matplotlib.pyplot")
    result = next((result for result in results if "overlap" in result["tables"]), None)
    if not (pyplot and result):
        return
    spans = result["tables"]["overlap"]["spans"]
    tracks = sorted({track for track, *_ in spans}, key=lambda track: (track != "upload", track))
    figure, panel = pyplot.subplots(figsize=(9, 2.4), layout="constrained")
    for track, run, start, length in spans:
        colour = pyplot.get_cmap("tab10")(run % 10)
        panel.barh(tracks.index(track), length / 1e3, 0.7, start / 1e3, color=colour, edgecolor=colour)
        if not track.startswith("compute"):
            panel.text((start + length / 2) / 1e3, tracks.index(track), run, ha="center", va="center", color="white")
    panel.set_yticks(range(len(tracks)), tracks)
    panel.invert_yaxis()
    panel.set_xlabel("milliseconds; one colour and number per item of the stream")
    panel.set_title(result["name"], fontsize=10, loc="left")
    figure.savefig(DOCS / "trace.png", dpi=100)


def write(folder):
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    results.sort(key=lambda result: result["kind"] == "cpu")
    heading = ["# Benchmark results", "Made from the JSON files here by `python -m benchmarks --report-only`."]
    (folder / "README.md").write_text("\n\n".join([*heading, *map(_section, results)]) + "\n", "utf-8")
    # The manual tells of all the devices, and another folder may hold just one table.
    if folder.resolve() != RESULTS.resolve():
        return
    kinds = [list(group) for _, group in itertools.groupby(results, lambda result: result["kind"] == "cpu")]
    page, body = DOCS / "performance.md", "\n\n".join(map(_summary, kinds))
    page.write_text(_MARKS.sub(lambda found: f"{found[1]}\n{body}\n\n{found[2]}", page.read_text("utf-8")), "utf-8")
    _chart(results)
    _trace_picture(results)
