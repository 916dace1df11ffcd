"""Random pipelines, with the results that plain numpy gives for them."""

import math

import numpy as np

from tests.support import reference
from tests.support.common import noise, pick
from tests.support.filters import FILTERS, by_opencv, top_k
from tests.support.reference import Tensor

DTYPES = ["uint8", "float16", "float32", "int16", "int32", "int64"]
_SIDES = [1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 17, 20, 31, 32, 37]


def _some_axes(rng, x):
    chosen = rng.permutation(x.array.ndim)[: rng.integers(1, 3)].tolist()
    return [x.layout[axis] if x.layout and rng.random() < 0.5 else axis for axis in chosen]


def _slice(rng, x):
    axes = {}
    for axis in _some_axes(rng, x):
        size, step = x.array.shape[x.axis(axis)], pick(rng, [1, 1, 1, 2, 3, -1, -2])
        low, high = int(rng.integers(size // 2 + 1)), int(rng.integers(size // 2 + 1, size + 2))
        axes[str(axis)] = [low, high, step] if step > 0 else [high, pick(rng, [None, low - size - 1]), step]
    return {"op": "slice", "axes": axes}


def _pad(rng, x):
    axes = {str(axis): rng.integers(0, 5, 2).tolist() for axis in _some_axes(rng, x)}
    return {
        "op": "pad",
        "axes": axes,
        "mode": pick(rng, ["constant", "constant", "edge", "reflect", "symmetric"]),
        "fill": 7,
    }


def _reshape(rng, x):
    left, shape = x.stored().size if x.block else x.array.size, []
    for _ in range(3):
        shape.append(pick(rng, [d for d in range(1, 40) if left % d == 0]))
        left //= shape[-1]
    return {"op": "reshape", "shape": rng.permutation([*shape, -1]).tolist(), "layout": pick(rng, ["NCHW", "NHWC"])}


def _divisor(rng, size):
    return pick(rng, [d for d in (1, 2, 2, 2, 3, 4) if size % d == 0])


def _space(rng, x):
    sizes = {"N": 1, **dict(zip(x.layout, x.array.shape))}
    op, order = (
        pick(rng, ["space_to_batch", "batch_to_space", "space_to_depth", "depth_to_space"]),
        pick(rng, ["dcr", "crd"]),
    )
    if op == "space_to_batch":
        block, before = rng.integers(1, 4, 2).tolist(), rng.integers(0, 3, 2).tolist()
        padding = [[b, -(sizes[side] + b) % n] for side, b, n in zip("HW", before, block)]
        return {"op": op, "block": block, "padding": padding}
    if op == "space_to_depth":
        return {"op": op, "block": [_divisor(rng, sizes[side]) for side in "HW"], "order": order}
    if op == "batch_to_space" and "N" not in x.layout:
        return None
    count = sizes["N" if op == "batch_to_space" else "C"]
    block = [rows := _divisor(rng, count), _divisor(rng, count // rows)]
    if op == "depth_to_space":
        return {"op": op, "block": block, "order": order}
    return {"op": op, "block": block, "crop": [[int(n > 1), 0] for n in block]}


def _numeric(rng, x):
    count = x.array.shape[x.axis("C")] if rng.random() < 0.6 else 1
    if rng.random() < 0.4:
        # A narrow float could overflow, and an infinity then give a NaN whose sign no standard fixes.
        return {
            "op": "cast",
            "dtype": pick(rng, [d for d in DTYPES if d != "float16" or np.abs(x.array.astype(float)).max() < 6e4]),
        }
    if rng.random() < 0.3:
        return {"op": "quantize", "scale": rng.uniform(0.5, 2, count).tolist(), "zero_point": 3, "dtype": "uint8"}
    return {
        "op": "normalize",
        "scale": 1 / 255,
        "mean": rng.random(count).tolist(),
        "std": rng.uniform(0.2, 2, count).tolist(),
    }


def _arithmetic(rng, x):
    """Each keeps the tensor's axes, and makes no NaN."""
    axis, whole = pick(rng, x.layout), x.array.dtype.kind in "iu"
    size, letters = x.array.shape[x.axis(axis)], " ".join(x.layout.lower())
    options = [
        {"op": "map", "expression": pick(rng, ["where(x > 9, x / 3, 1 - x)", "x // 3 + x % 7", "abs(x) - 1"])},
        {"op": "gather", "indices": rng.integers(-size, 2 * size, rng.integers(1, 20)).tolist(), "axis": axis},
        {
            "op": "repeat",
            "pattern": f"{letters} -> {letters.replace(axis.lower(), f'({axis.lower()} 2)')}",
            "layout": x.layout,
        }
        if not x.block
        else None,
        {
            "op": "reduce",
            "kind": pick(rng, ["min", "max", "argmin", "argmax"]),
            "axes": _some_axes(rng, x),
            "keep": True,
        },
        {"op": "lookup", "table": rng.integers(0, 256, 200).tolist()} if whole else None,
        {"op": "dequantize", "scale": rng.uniform(0.5, 2, size).tolist(), "zero_point": 3, "axis": axis}
        if whole and x.array.itemsize < 8
        else None,
    ]
    return pick(rng, options)


def _filter(rng, x):
    """Each is exact for the tensor's dtype."""
    kinds = {"uint8": ["gaussian", "box", "median", "morphology", "equalize"], "int16": ["morphology"]}
    options = [FILTERS[kind](rng) for kind in kinds.get(x.array.dtype.name, [])]
    axis = pick(rng, x.layout)
    k = int(rng.integers(1, min(x.array.shape[x.axis(axis)], 20) + 1))
    return pick(rng, [*options, {"op": "top_k", "k": k, "axis": axis, "give": pick(rng, ["values", "indices"])}])


def _result(stage, tensors):
    x = tensors.get(stage.get("input"))
    if stage["op"] == "top_k":
        return Tensor(top_k(x.array, stage["k"], x.axis(stage["axis"]), stage["give"]), x.layout)
    if stage["op"] in ("blur", "morphology", "equalize"):
        return x.holding(by_opencv(stage, x.array, x.layout))
    return reference.apply(stage, None, tensors)


def _storage(rng, x):
    if x.packing:
        return {"op": "from_image", "layout": pick(rng, [None, "NCHW", "NHWC"])}
    if x.array.dtype.name in ("uint8", "float16", "float32") and max(x.array.shape) < 200 and rng.random() < 0.5:
        return {"op": "to_image"}
    return {"op": "to_layout", "layout": pick(rng, ["NCHW", "NHWC", "NC4HW4", "NC4HW4", "NC8HW8", "CHWN"])}


def _reorder(rng, x):
    return pick(
        rng,
        [
            {"op": "permute", "axes": rng.permutation(x.array.ndim).tolist()},
            {"op": "flip", "axes": _some_axes(rng, x)},
            {"op": "rotate", "degrees": pick(rng, [90, 180, 270, -90])},
        ],
    )


def random_move(rng, x):
    """A stage that cuts, pads or turns a picture, and leaves its channels alone."""
    while True:
        stage = pick(rng, [_slice, _pad, _reorder])(rng, x)
        touches = [x.axis(axis) for axis in stage.get("axes", ())] if stage["op"] != "permute" else [x.axis("C")]
        if x.axis("C") not in touches and reference.apply(stage, x, {}).array.size:
            return stage


def _combine(rng, x, name, tensors):
    other = pick(
        rng, [key for key, y in tensors.items() if y.array.dtype == x.array.dtype and set(y.layout) == set(x.layout)]
    )
    y = tensors[other]
    theirs = dict(zip(y.layout, y.array.shape))
    differing = [letter for letter, size in zip(x.layout, x.array.shape) if size != theirs[letter]]
    if len(differing) < 2 and rng.random() < 0.6:
        return {"op": "concat", "inputs": [name, other], "axis": differing[0] if differing else pick(rng, x.layout)}
    size, steps, offsets = {}, ({}, {}), ({}, {})
    for letter, own in zip(x.layout, x.array.shape):
        for side in steps:
            side[letter] = pick(rng, [1, 1, 1, 1, 2, 3])
        most = min(math.ceil(own / steps[0][letter]), math.ceil(theirs[letter] / steps[1][letter]))
        size[letter] = int(rng.integers(math.ceil(most / 2), most + 1))
        for side, step, room in zip(offsets, steps, (own, theirs[letter])):
            side[letter] = int(rng.integers(room - (size[letter] - 1) * step[letter]))
    fields = {"size": (size, x), "source_offset": (offsets[0], x), "source_step": (steps[0], x)}
    fields |= {"target_offset": (offsets[1], y), "target_step": (steps[1], y)}
    return {"op": "blit", "into": other, **{key: [by[a] for a in t.layout] for key, (by, t) in fields.items()}}


def random_graph(rng, stages=6, branching=0.35, arithmetic=0, filters=0):
    """A pipeline as a dict, its inputs, and its expected outputs. With no `branching`, it is a chain.

    `arithmetic` is the share of stages that compute, gather or reduce. With a share of `filters`, inputs are uint8.
    """
    dtype, tensors = "uint8" if filters else pick(rng, DTYPES), {}
    for name in ("a", "b")[: 1 + (rng.random() < branching)]:
        layout = pick(rng, ["NCHW", "NHWC", "HWC"])
        sizes = {"N": rng.integers(1, 4), "C": rng.integers(1, 10), "H": pick(rng, _SIDES), "W": pick(rng, _SIDES)}
        tensors[name] = Tensor(noise([sizes[letter] for letter in layout], dtype, rng.integers(1 << 30)), layout)
    inputs, steps = dict(tensors), []
    while len(steps) < stages:
        name = pick(rng, list(tensors)) if rng.random() < branching else list(tensors)[-1]
        x = tensors[name]
        if filters and rng.random() < filters:
            stage = _filter(rng, x)
        elif arithmetic and rng.random() < arithmetic:
            stage = _arithmetic(rng, x)
        elif rng.random() < branching * 0.8:
            stage = _combine(rng, x, name, tensors)
        else:
            stage = pick(rng, [_slice, _pad, _reshape, _space, _space, _numeric, _storage, _storage, _reorder])(rng, x)
        if stage is None:
            continue
        stage |= {"name": f"s{len(steps)}"} | ({} if stage["op"] == "concat" else {"input": name})
        result = _result(stage, tensors)
        if 0 < result.array.size <= 40_000:
            steps.append(stage | ({"materialize": True} if rng.random() < branching / 4 else {}))
            tensors[stage["name"]] = result
    outputs = [step["name"] for step in steps[:-1] if rng.random() < branching] + [steps[-1]["name"]]
    pipeline = {
        "inputs": {name: {"layout": x.layout} for name, x in inputs.items()},
        "stages": steps,
        "outputs": outputs,
    }
    return pipeline, {name: x.array for name, x in inputs.items()}, {name: tensors[name].stored() for name in outputs}
