"""Writes the saved results out: in full beside them, and their summary and pictures into the docs."""

import json
import math
import re

from benchmarks.harness import ROOT, peer

RESULTS = ROOT / "benchmarks" / "results"
DOCS = ROOT / "docs"
_MARKS = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)
# The manual's rows, and the names that their figures are saved under. A device gives the first of those that it has.
_HEADLINES = {
    "**JPEGs to `imagenet`**": [],
    "streamed lists of small photos, times nvImageCodec, which only decodes": [
        "streamed JPEGs, standard tables / nvImageCodec"
    ],
    "a list of small photos, times torchvision": ["256 small photos / torchvision on CUDA", "64 JPEGs / torchvision"],
    "16 photos of 12 megapixels, times torchvision": ["16 photos of 12 megapixels / torchvision on CUDA"],
    "the loader, times the best `DataLoader`": ["imagenet / the best DataLoader"],
    "the batcher, times torchvision on ready-made batches": [
        "the batcher / torchvision on CUDA, each with its best batch"
    ],
    "`clflow stream`, as a share of the loader": ["clflow stream / Loader"],
    "the Ray step, as a share of the loader": ["the Ray step / the loader, batches of 256"],
    "**Training, times the best `DataLoader`**": [],
    "a random crop and a flip": ["crop and flip / the best DataLoader"],
    "those and colour jitter": ["with jitter / the best DataLoader"],
    "timm's RandAugment": ["timm's RandAugment / the best DataLoader"],
    "**Decoded photos of new sizes**": [],
    "`imagenet` on a list of 64, times torchvision": [
        "imagenet, a list of photos / torchvision on CUDA",
        "imagenet, a list of photos / torchvision",
    ],
    "the same from 64 concurrent clients, as a share of lists": ["the rate of 64 clients / of lists"],
    "Qwen2-VL on 8, times transformers": [
        "Qwen2-VL left on the device / transformers with CUDA",
        "Qwen2-VL to the host / transformers with torchvision",
    ],
    "**Video and cameras**": [],
    "16 frames of a file to Qwen2-VL, times PyAV with transformers on the host": [
        "16 frames to Qwen2-VL, 8 seconds, key frames 250 apart, against transformers on cpu"
    ],
    "8 frames of a ten-minute file, times a PyAV loop that seeks": [
        "8 frames to RGB, 10 minutes, key frames 250 apart, against a loop that seeks"
    ],
    "16 files decoded in hardware, as a share of decoding alone": ["hardware: the share of the rate of decoding alone"],
    "`camera_nv12` from 1080p, times OpenCV": ["camera_nv12 from 1080x1920 / OpenCV"],
    "the same in kernel time, times torch.compile": ["camera_nv12 kernels / torch.compile"],
    "a stream of pinned 1080p frames, as a share of what the bus moves": ["pinned stream / transfers alone"],
    "64 cameras, 99th percentile of latency, ms": ["multiplex, from threads, 99th percentile of latency, ms"],
    "**Filters, detections and layouts**": [],
    "motion detection from 1080p, at 640x360, times OpenCV": ["motion at 640x360, area / OpenCV"],
    "a Gaussian blur of 1080p RGB, at its worst size, times OpenCV": ["gaussian of 3 channels / OpenCV, worst size"],
    "`nms` with 30 objects a picture, times torch": ["30 objects / torch"],
    "100 warps of a 1080p frame, times OpenCV": ["100 warps / OpenCV"],
    "seven large permutes, as a share of a copy, geometric mean": [
        "permutes / copy, geometric mean",
        "permutes / threaded copy, geometric mean",
    ],
    "a large permute at a new size, as a share of a copy, median": ["a permute at a new size / copy, median"],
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
    rows = []
    for label, claims in _HEADLINES.items():
        cells = [next((each[claim] for claim in claims if claim in each), None) for each in figures]
        # A row with no claims is a heading.
        rows += [[label, *cells]] if any(cells) or not claims else []
    return _markdown(["", *(result["name"] for result in results)], rows)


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
    page, body = DOCS / "performance.md", _summary(results)
    page.write_text(_MARKS.sub(lambda found: f"{found[1]}\n{body}\n\n{found[2]}", page.read_text("utf-8")), "utf-8")
    _chart(results)
    _trace_picture(results)
