"""Seeded blits, padding and `space_to_batch`, as a stage and its inputs. As a module, it runs some for Oclgrind."""

from unittest import mock

import numpy as np

from clflow.compiler.codegen.source import SourceWriter
from tests.support import reference, skeleton_cases
from tests.support.common import assert_same, noise, pick, pipeline, to_device


def _sides(rng, layout):
    sides = {
        "N": rng.integers(1, 4),
        "C": pick(rng, [1, 3, 5, 17]),
        "H": rng.integers(9, 30),
        "W": rng.integers(17, 90),
    }
    return [int(sides[letter]) for letter in layout]


def blit(rng, dtype):
    """The two tensors agree in some of their sides, and regions often reach an edge."""
    layout = pick(rng, ["NCHW", "NHWC"])
    shape = _sides(rng, layout)
    other = [
        own if letter == "C" else pick(rng, [own, new]) for letter, own, new in zip(layout, shape, _sides(rng, layout))
    ]
    size = [pick(rng, [min(pair), int(rng.integers(min(pair))) + 1]) for pair in zip(shape, other)]
    starts = [[int(rng.integers(side - count + 1)) for side, count in zip(each, size)] for each in (shape, other)]
    stage = {"op": "blit", "into": "into", "source_offset": starts[0], "target_offset": starts[1], "size": size}
    return stage, layout, {"x": noise(shape, dtype), "into": noise(other, dtype, seed=1)}


def pad(rng, dtype):
    layout = pick(rng, ["NCHW", "NHWC"])
    stage = {"op": "pad", "axes": {letter: rng.integers(0, 12, 2).tolist() for letter in "HW"}, "fill": 107}
    return stage, layout, {"x": noise(_sides(rng, layout), dtype)}


def space_to_batch(rng, dtype):
    layout, block = pick(rng, ["NCHW", "NHWC"]), rng.integers(2, 5, 2).tolist()
    shape, padding = [side + 20 * (letter in "HW") for letter, side in zip(layout, _sides(rng, layout))], []
    for letter, step in zip("HW", block):
        before = int(rng.integers(step + 1))
        padding.append([before, -(before + shape[layout.index(letter)]) % step])
    return {"op": "space_to_batch", "block": block, "padding": padding}, layout, {"x": noise(shape, dtype)}


def blit_in_place(rng, dtype):
    """The stage names its output, which `check` takes to mean that `into` is the target."""
    stage, layout, inputs = blit(rng, dtype)
    return stage | {"name": "in_place"}, layout, inputs


def all_channels_but_one(dtype, count):
    """In place. Neighbouring rows then share their vectors and their memory sectors."""
    shape, size = (2, 5, 71, count + 1), [2, 4, 67, count]
    stage = {"op": "blit", "into": "into", "source_offset": [0, 1, 1, 0], "target_offset": [0, 0, 3, 1], "size": size}
    return stage | {"name": "in_place"}, "NHWC", {"x": noise(shape, dtype), "into": noise(shape, dtype, seed=1)}


KINDS = [(blit, "spans"), (blit_in_place, "patch"), (pad, "spans"), (space_to_batch, "sectors")]


def check(engine, stage, layout, inputs):
    """Gives the skeletons that it took."""
    described = pipeline([stage], **{name: {"layout": layout} for name in inputs})
    tensors = {name: reference.Tensor(array, layout) for name, array in inputs.items()}
    expected = reference.apply(stage, tensors["x"], tensors).array
    inputs = {name: to_device(engine, array) for name, array in inputs.items()}
    out = {"in_place": inputs["into"]} if "name" in stage else None
    with mock.patch.object(SourceWriter, "finish", autospec=True, side_effect=SourceWriter.finish) as finish:
        (result,) = engine.run_sync(described, inputs, on_device=True, out=out).values()
    assert_same(result.get(), expected, (stage, layout, expected.shape))
    return {call.args[1] for call in finish.call_args_list}


if __name__ == "__main__":
    with (
        mock.patch("clflow.runtime.execution.loaded.size_class", lambda nbytes, largest: nbytes),
        skeleton_cases.forced("gpu", depth=1, compute_queues=1) as engine,
    ):
        rng = np.random.default_rng(0)
        for make, _ in KINDS:
            for dtype in ("uint8", "int16", "float32") * 2:
                check(engine, *make(rng, dtype))
        for dtype, count in (("uint8", 65), ("float32", 9)):
            check(engine, *all_channels_but_one(dtype, count))
