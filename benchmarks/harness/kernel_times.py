"""Kernel times on a GPU, and the device copy that they are held against."""

import statistics

from benchmarks.harness import check, to_host
from benchmarks.harness.timing import kernel_seconds
from clflow.measure import device_copy_seconds


def copy_rate(engine):
    return 2 * (256 << 20) / device_copy_seconds(engine, 256 << 20)


def checked_seconds(engine, name, described, inputs, expected, tolerance=0, out=None):
    """The kernel time of a pipeline with one output, once that is found right."""
    ((key, output),) = engine.run_sync(described, inputs, on_device=True, out=out).items()
    check(name, to_host(engine, output), expected, tolerance)
    return kernel_seconds(engine, described, inputs, {key: output})


def add_shares(table, name, size, shares, least_median, least_worst):
    """The row for one element size, from each case's share of a copy."""
    median, worst = statistics.median(shares.values()), min(shares.values())
    table.add(size, median, worst, max(shares.values()), str(min(shares, key=shares.get)))
    table.at_least(f"{name} / copy, {size}-byte elements, median", median, least_median)
    table.at_least(f"{name} / copy, {size}-byte elements, worst case", worst, least_worst)
