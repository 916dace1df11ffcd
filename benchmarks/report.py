"""Writes the saved results into docs/performance.md, between its two marks, and draws its chart."""

import json
import math
import re
from pathlib import Path

from benchmarks.harness import peer

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
_MARKS = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)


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
            rows = [
                [claim, value, target, "yes" if met else "**no**"] for claim, value, target, met in table["verdicts"]
            ]
            parts.append(_markdown(["goal", "measured", "target", "met"], rows))
    return "\n\n".join(parts)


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
    page, body = DOCS / "performance.md", "\n\n".join(map(_section, results))
    page.write_text(_MARKS.sub(lambda found: f"{found[1]}\n{body}\n\n{found[2]}", page.read_text()))
    _chart(results)
    _trace_picture(results)
