"""Small cases of every skeleton and of each way it moves data. As a module, it runs them all (for Oclgrind)."""

import dataclasses
from typing import NamedTuple
from unittest import mock

from clflow.compiler.target import TUNINGS
from tests.support import reference
from tests.support.common import assert_same, engine_with, noise, pipeline


class Case(NamedTuple):
    name: str
    shape: tuple
    dtype: str
    stages: list
    # The skeleton that a GPU and a CPU should choose.
    gpu: str
    cpu: str
    layout: str | None = None


def _permute(*axes):
    return [{"op": "permute", "axes": axes}]


_HALF = {"op": "cast", "dtype": "float16"}
_SCALE = {"op": "normalize", "scale": 0.5, "mean": [1, 2, 3], "std": 3}
_PER_CHANNEL = {"op": "normalize", "mean": list(range(40))}
_THIN_PAD = {"op": "pad", "axes": {"1": [1, 1]}}
_STORED_IMAGE = {"op": "to_image", "materialize": True}
CASES = [
    Case("odd bytes", (131, 149), "uint8", _permute(1, 0), "sectors", "blocks"),
    Case("bytes as words", (128, 196), "uint8", _permute(1, 0), "tile", "blocks"),
    Case("halves as words", (3, 130, 38), "uint16", _permute(0, 2, 1), "tile", "blocks"),
    Case("floats", (64, 131), "float32", _permute(1, 0), "tile", "blocks"),
    Case("doubles", (67, 5), "int64", _permute(1, 0), "sectors", "blocks"),
    Case("rank 6", (5, 3, 7, 5, 3, 9), "float32", _permute(5, 3, 1, 4, 0, 2), "sectors", "blocks"),
    Case("widened", (37, 41, 4), "uint16", _permute(1, 0, 2), "sectors", "blocks"),
    Case("shared short axis", (37, 41, 7), "uint8", _permute(1, 0, 2), "sectors", "rows"),
    Case("shared odd rows", (5, 7, 301), "uint8", _permute(1, 0, 2), "sectors", "rows"),
    Case("transposed and cast", (49, 70), "float32", [*_permute(1, 0), _HALF], "sectors", "blocks"),
    Case("reversed", (40, 70), "float32", [{"op": "flip", "axes": [1]}, *_permute(1, 0)], "tile", "blocks"),
    Case(
        "turned pixels",
        (37, 41, 3),
        "uint8",
        [{"op": "rotate", "degrees": 90}, _SCALE],
        "sectors",
        "transposing",
        "HWC",
    ),
    Case("odd bytes to round rows", (64, 149), "uint8", _permute(1, 0), "tile", "blocks"),
    Case("odd planes to pixels", (3, 16, 5, 61), "uint8", _permute(0, 2, 3, 1), "tile", "blocks"),
    Case("odd halves", (301, 37), "uint16", _permute(1, 0), "sectors", "blocks"),
    Case("scaled across", (15, 7, 40), "uint8", [_PER_CHANNEL, _HALF, *_permute(2, 0, 1)], "sectors", "rows", "HWC"),
    Case("to planes", (2, 16, 32, 3), "uint8", _permute(0, 3, 1, 2), "direct", "rows"),
    Case("from planes", (2, 3, 16, 32), "uint8", _permute(0, 2, 3, 1), "direct", "rows"),
    Case("normalized planes", (9, 37, 3), "uint8", [_SCALE, _HALF, *_permute(2, 0, 1)], "direct", "rows", "HWC"),
    Case("padded", (9, 70), "int64", [{"op": "pad", "axes": {"1": [3, 7]}, "fill": 9}], "direct", "rows"),
    Case("reflected", (9, 40), "uint16", [{"op": "pad", "axes": {"1": [5, 3]}, "mode": "reflect"}], "direct", "rows"),
    Case("padded across", (35, 41), "float32", [_THIN_PAD, *_permute(1, 0)], "sectors", "transposing"),
    Case(
        "channel blocks", (2, 6, 8, 20), "float16", [{"op": "to_layout", "layout": "NC4HW4"}], "direct", "rows", "NCHW"
    ),
    Case("image", (2, 19, 21, 26), "float32", [{"op": "to_image"}], "direct", "rows", "NHWC"),
    Case("odd planes", (1, 6, 15, 17), "float16", [_STORED_IMAGE, {"op": "from_image"}], "direct", "rows", "NCHW"),
    Case("odd pixels", (1, 5, 41, 22), "float16", [_STORED_IMAGE, {"op": "from_image"}], "sectors", "rows", "NHWC"),
    Case(
        "through an image",
        (2, 7, 9, 34),
        "float16",
        [
            _STORED_IMAGE,
            {"op": "space_to_batch", "block": [2, 2], "padding": [[1, 0], [1, 1]]},
        ],
        "direct",
        "rows",
        "NCHW",
    ),
]


def forced_facts(kind, tuning=TUNINGS["gpu"][0]):
    # Small tensors then take several of a CPU's blocks, and a GPU has room to keep one for every item.
    tuning = dataclasses.replace(tuning, block_bytes=tuning.block_bytes // 16)
    facts = {"kind": kind, "specialise_from": 0, "specialise_after": 0, "stream_from": 0, "tuning": tuning}
    # Only uploaded inputs are known to be aligned, which the GPU skeletons' wide accesses need.
    return facts | ({"memory": "device"} if kind == "gpu" else {})


def forced(kind, memory=None, **options):
    """An engine that gives small tensors the kernels that large ones get on a device of this kind."""
    return engine_with(forced_facts(kind) | ({"memory": memory} if memory else {}), **options)


def check(engine, kind, case):
    x, described = noise(case.shape, case.dtype), pipeline(case.stages, x={"layout": case.layout})
    assert_same(engine.run_sync(described, x)["output"], reference.chain(case.stages, x, case.layout), case.name)
    assert f"kernel {getattr(case, kind)}:" in engine.prepare_sync(described, x).explain(), case.name


if __name__ == "__main__":
    for kind in ("gpu", "cpu"):
        # Buffers of their exact size, so that no overrun can hide in the rounding.
        with (
            mock.patch("clflow.runtime.execution.loaded.size_class", lambda nbytes, largest: nbytes),
            forced(kind, depth=1, compute_queues=1, memory="device") as engine,
        ):
            for case in CASES:
                check(engine, kind, case)
