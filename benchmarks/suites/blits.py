"""Seeded blits and `space_to_batch` at odd sizes and offsets, against a device copy of the sectors that they touch."""

import math
from typing import NamedTuple

import numpy as np

import clflow
from benchmarks.harness import Table, noise, scaled, suite, to_device
from benchmarks.harness.kernel_times import add_shares, checked_seconds, copy_rate
from benchmarks.peers import layouts

_SECTOR = 32
_DTYPES = "uint8", "int16", "float32", "int64"


class Case(NamedTuple):
    name: str
    layout: str
    stage: dict
    inputs: dict
    expected: np.ndarray
    sectors: int
    in_place: bool = False


def sectors(wanted, itemsize):
    """How many memory sectors hold an element that this mask marks."""
    each = _SECTOR // itemsize
    flat = np.pad(wanted.reshape(-1), (0, -wanted.size % each))
    return np.count_nonzero(flat.view(np.uint32).reshape(-1, each // 4).any(axis=1))


def _all_sectors(array):
    return math.ceil(array.nbytes / _SECTOR)


def _shape(rng, layout, dtype):
    sides = {"C": int(rng.choice([3, 5, 17, 63])), "H": int(rng.integers(60, 400)) | 1}
    sides["W"] = int(rng.integers(60, 700)) | 1
    sides["N"] = math.ceil(scaled(200_000_000) / np.dtype(dtype).itemsize / math.prod(sides.values()))
    return tuple(sides[letter] for letter in layout)


def _marked(shape, region):
    mask = np.zeros(shape, bool)
    mask[region] = True
    return mask


def _blit(rng, layout, dtype, in_place):
    shape = _shape(rng, layout, dtype)
    size = [side if letter == "N" else math.ceil(side * rng.uniform(0.6, 1)) for letter, side in zip(layout, shape)]
    starts = [[int(rng.integers(side - count + 1)) for side, count in zip(shape, size)] for _ in range(2)]
    source, target = (tuple(slice(at, at + count) for at, count in zip(start, size)) for start in starts)
    x = noise(shape, dtype)
    into = -x
    expected = into.copy()
    expected[target] = x[source]
    region = _marked(shape, target)
    rest = sectors(region, x.itemsize) if in_place else sectors(~region, x.itemsize) + _all_sectors(expected)
    stage = {"op": "blit", "into": "into", "source_offset": starts[0], "target_offset": starts[1], "size": size}
    name = f"blit of {size} in {layout} {shape}{' in place' * in_place}"
    touched = sectors(_marked(shape, source), x.itemsize) + rest
    return Case(name, layout, stage, {"x": x, "into": into}, expected, touched, in_place)


def _space_to_batch(rng, layout, dtype):
    x = noise(_shape(rng, layout, dtype), dtype)
    block, sides = int(rng.integers(2, 5)), [x.shape[layout.index(letter)] for letter in "HW"]
    before = rng.integers(0, block, 2).tolist()
    padding = [[first, -(first + side) % block] for first, side in zip(before, sides)]
    stage = {"op": "space_to_batch", "block": [block, block], "padding": padding}
    expected = layouts.space_to_batch(layouts.Tensor(x, layout), [block, block], padding).array
    name = f"space_to_batch by {block} of {layout} {x.shape}"
    return Case(name, layout, stage, {"x": x}, expected, _all_sectors(x) + _all_sectors(expected))


def _cases(dtype):
    rng = np.random.default_rng(np.dtype(dtype).itemsize)
    for layout in ("NCHW", "NHWC") * scaled(2):
        yield _blit(rng, layout, dtype, in_place=False)
        yield _blit(rng, layout, dtype, in_place=True)
        yield _space_to_batch(rng, layout, dtype)


def _share(engine, case, limit):
    specs = {name: {"layout": case.layout} for name in case.inputs}
    described = clflow.Pipeline.load({"inputs": specs, "stages": [case.stage]})
    inputs = {name: to_device(engine, array) for name, array in case.inputs.items()}
    out = {"output": inputs["into"]} if case.in_place else None
    seconds = checked_seconds(engine, case.name, described, inputs, case.expected, out=out)
    return case.sectors * _SECTOR / seconds / limit


@suite("gpu")
def random_blits(device):
    table = Table(
        "Random blits and space_to_batch",
        "12 seeded cases for each element size, of 200 MB or more, with odd sides. Kernel time as a share of a device "
        f"copy's speed. The bytes counted are those of the {_SECTOR}-byte memory sectors that must be read, and of "
        "those that must be written; a sector that is written in part counts once.",
        ["element size", "median", "worst", "best", "the worst case"],
    )
    with clflow.Engine(device, profile=True) as engine:
        limit = copy_rate(engine)
        for dtype in _DTYPES:
            shares = {case.name: _share(engine, case, limit) for case in _cases(dtype)}
            add_shares(table, "random blits", np.dtype(dtype).itemsize, shares, 0.85, 0.65)
    return table
