"""Checks outputs, then times clflow, the device's limit and each installed peer, and rewrites the docs."""

import argparse
import dataclasses
import json
import re
import sys
from importlib import metadata
from pathlib import Path

import clflow
from benchmarks import cpu, gpu, latency, losses, overlap, report, streams
from clflow.workers import cores

SUITES = {
    "gpu": [
        gpu.permutes,
        gpu.random_permutes,
        gpu.moves,
        gpu.cameras,
        streams.camera_streams,
        overlap.overlap,
        gpu.huge_permute,
    ],
    "cpu": [cpu.permutes, cpu.cameras, cpu.scaling],
}


def _versions():
    installed = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    names = ["numpy", "opencv-python-headless", "opencv-python", "pillow", "torch", "torchvision", "pyopencl"]
    return ", ".join(f"{name} {installed[name]}" for name in names if name in installed)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", help="as for Engine; by default, the best")
    parser.add_argument("--only", default="", help="run only the suites whose names match this pattern")
    parser.add_argument("--results", type=Path, default=report.RESULTS, help="the folder with one JSON file per device")
    parser.add_argument("--report-only", action="store_true", help="only rewrite the docs from the saved results")
    options = parser.parse_args()
    missed = False
    if not options.report_only:
        with clflow.Engine(options.device) as engine:
            device = engine.device
        name = f"{device.name}, {device.platform}"
        path = options.results / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
        saved = json.loads(path.read_text()) if path.exists() and options.only else {"tables": {}}
        saved |= {
            "name": name,
            "kind": device.kind,
            "setup": f"driver {device.driver}, {cores()} host cores; {_versions()}",
        }
        for suite in [*SUITES["cpu" if device.kind == "cpu" else "gpu"], latency.latency, losses.losses]:
            if re.search(options.only, suite.__name__):
                print(suite.__name__, flush=True)
                table = suite(device)
                saved["tables"][suite.__name__] = dataclasses.asdict(table)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(saved, indent=1) + "\n")
                for claim, measured, target, met in table.verdicts:
                    print(f"  {'met' if met else 'MISSED'}: {claim}: {measured:.3g}, {target}", flush=True)
                    missed |= not met
    report.write(options.results)
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
