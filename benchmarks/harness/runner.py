"""Checks outputs, then times clflow, the device's limit and each installed peer, and rewrites the docs."""

import argparse
import ctypes
import dataclasses
import importlib
import json
import pkgutil
import platform
import re
import time
import traceback
from importlib import metadata
from pathlib import Path

import clflow
from benchmarks import harness, suites
from benchmarks.harness import report


def _keep_freed_memory():
    """Peers allocate on every call. If glibc hands that memory back each time, page faults can triple their times."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, (1 << 31) - 1)
        # A large array would get a mapping of its own, which is never kept.
        mallopt(most_mappings, 0)


def _setup(device):
    # Of two versions of a package, the first on the path is the one that is imported.
    installed = {dist.name.lower(): dist.version for dist in reversed([*metadata.distributions()])}
    names = ["numpy", "opencv-python-headless", "opencv-python", "pillow", "torch", "torchvision", "pyopencl"]
    versions = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    return f"driver {device.driver}, {harness.CORES} host cores; {versions}"


def _save(folder, device, suite, table):
    """The device's other tables stay."""
    name = f"{device.name}, {device.platform}"
    path = folder / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"
    tables = json.loads(path.read_text())["tables"] if path.exists() else {}
    tables[suite] = dataclasses.asdict(table)
    folder.mkdir(parents=True, exist_ok=True)
    saved = {"tables": tables, "name": name, "kind": device.kind, "setup": _setup(device)}
    path.write_text(json.dumps(saved, indent=1) + "\n")


def _run(suite, device, folder):
    """Whether every row ran, and every figure is within its bound."""
    print(suite.__name__, flush=True)
    start = time.perf_counter()
    try:
        table = suite(device)
    except Exception:
        traceback.print_exc()
        print(f"  FAILED: {suite.__name__}", flush=True)
        return False
    if not harness.quick:
        _save(folder, device, suite.__name__, table)
    for claim, measured, bound, kept in table.verdicts:
        print(f"  {'met' if kept else 'MISSED'}: {claim}: {measured:.3g}, {bound}")
    for failure in table.failures:
        print(f"  FAILED: {failure}")
    print(f"  took {time.perf_counter() - start:.0f} s", flush=True)
    return not table.failures and all(kept for *_, kept in table.verdicts)


def _load_suites():
    """Importing a module registers its suites."""
    for module in pkgutil.iter_modules(suites.__path__):
        importlib.import_module(f"{suites.__name__}.{module.name}")


def main():
    """Gives the exit status."""
    _load_suites()
    names = ", ".join(harness.SUITES["gpu"] | harness.SUITES["cpu"])
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", help="as for Engine; by default, the best")
    parser.add_argument("--only", default="", help=f"run only the suites whose names match this pattern: {names}")
    parser.add_argument("--quick", action="store_true", help="very few repeats, to see that all runs; saves nothing")
    parser.add_argument("--results", type=Path, default=report.RESULTS, help="the folder with one JSON file per device")
    parser.add_argument("--report-only", action="store_true", help="only rewrite the pages from the saved results")
    options, passed = parser.parse_args(), []
    harness.quick = options.quick
    if not options.report_only:
        _keep_freed_memory()
        with clflow.Engine(options.device) as engine:
            device = engine.device
        known = harness.SUITES["cpu" if device.kind == "cpu" else "gpu"]
        chosen = [suite for name, suite in known.items() if re.search(options.only, name)]
        if not chosen:
            parser.error(f"no suite for {device.name} matches {options.only!r}")
        passed = [_run(suite, device, options.results) for suite in chosen]
    if not options.quick:
        report.write(options.results)
    return int(not all(passed))
