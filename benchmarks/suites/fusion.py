"""Whether fusing stages ever loses: seeded random pipelines at camera sizes, with `fuse=True` and without."""

import statistics
from functools import partial

import numpy as np

import clflow
from benchmarks.harness import Table, check, noise, scaled, suite, to_device
from benchmarks.harness.timing import kernel_seconds, median_seconds

SIZES = [(480, 640), (600, 800), (720, 1280), (1080, 1920), (1520, 2688)]
_METHODS = [
    *((filter, "opencv") for filter in ("nearest", "linear", "linear", "cubic", "area")),
    *((filter, "pillow") for filter in ("linear", "cubic")),
    ("linear", "torch"),
]
_MOST_PIXELS = 4 << 20


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _resize(rng, height, width):
    scale = min(np.exp(rng.uniform(np.log(0.08), np.log(6))), (_MOST_PIXELS / (height * width)) ** 0.5)
    height, width = (max(round(side * scale), 24) for side in (height, width))
    filter, convention = _pick(rng, _METHODS)
    op = _pick(rng, ["resize", "resize", "letterbox"])
    if op == "letterbox":
        height = width = round((height * width) ** 0.5)
    return {"op": op, "height": height, "width": width, "filter": filter, "convention": convention}


def _stage(rng, height, width, color):
    """One that suits a uint8 picture, and the height and width that it leaves."""
    kind = _pick(rng, ["resize"] * 4 + ["crop", "pad", "flip", "rotate", "warp", "color", "map"])
    if kind == "resize":
        stage = _resize(rng, height, width)
        return stage, stage["height"], stage["width"]
    if kind == "crop":
        height, width = (max(round(side * rng.uniform(0.3, 0.95)), 16) for side in (height, width))
        return {"op": "center_crop", "height": height, "width": width}, height, width
    if kind == "pad":
        by, mode = int(rng.integers(1, 40)), _pick(rng, ["constant", "edge", "reflect"])
        return {"op": "pad", "axes": {"H": [by, by], "W": [by, by]}, "mode": mode}, height + 2 * by, width + 2 * by
    if kind == "rotate":
        degrees = _pick(rng, [90, 180, 270])
        return {"op": "rotate", "degrees": degrees}, *((height, width) if degrees == 180 else (width, height))
    angle = rng.uniform(-0.5, 0.5)
    matrix = [[np.cos(angle), -np.sin(angle), width / 9], [np.sin(angle), np.cos(angle), -height / 9]]
    stages = {
        "flip": {"op": "flip", "axes": [_pick(rng, "HW")]},
        "warp": {"op": "warp", "matrix": np.array(matrix).tolist(), "filter": _pick(rng, ["nearest", "linear"])},
        "color": {"op": "convert_color", "to": _pick(rng, [to for to in ("rgb", "bgr", "gray") if to != color])},
        "map": {"op": "map", "expression": _pick(rng, ["255 - x", "sqrt(x / 255) * 255"]), "dtype": "uint8"},
    }
    return stages[kind], height, width


def random_case(seed):
    """A pipeline of two to seven stages, and a frame for it."""
    rng = np.random.default_rng(seed)
    (height, width), format = _pick(rng, SIZES), _pick(rng, ["rgb", "rgb", "nv12", "gray"])
    frame = noise({"rgb": (height, width, 3), "gray": (height, width)}.get(format, (height * 3 // 2, width)), "uint8")
    stages, color = ([{"op": "convert_color", "to": "rgb"}], "rgb") if format == "nv12" else ([], format)
    for _ in range(rng.integers(2 - len(stages), 5)):
        stage, height, width = _stage(rng, height, width, color)
        stages.append(stage)
        color = stage.get("to", color)
    if rng.random() < 0.5:
        stages += [{"op": "normalize", "scale": 1 / 255}, {"op": "to_layout", "layout": "NCHW"}]
    return clflow.Pipeline.load({"inputs": {"x": {"format": format}}, "stages": stages}), frame


def described(pipeline):
    details = ("to", "filter", "convention", "mode", "degrees", "height", "width")
    return ", ".join(
        " ".join([stage.op, *(str(getattr(stage, name)) for name in details if name in stage.model_fields_set)])
        for stage in pipeline.stages
    )


def _prepared(engine, pipeline, frame):
    """Its result, and a clock for its kernels."""
    given = to_device(engine, frame) if engine.device.kind == "gpu" else frame
    engine.prepare_sync(pipeline, given)
    return engine.run_sync(pipeline, given)["output"], partial(kernel_seconds, engine, pipeline, given, None)


def _compared(fused, unfused, seed):
    pipeline, frame = random_case(seed)
    outputs, clocks = zip(*(_prepared(engine, pipeline, frame) for engine in (fused, unfused)))
    check(f"pipeline {seed}", *outputs)
    together, apart = (clock() for clock in clocks)
    if together > apart:
        together, apart = np.median([[clock() for clock in clocks] for _ in range(scaled(7))], axis=0).tolist()
    return described(pipeline), str(frame.shape), together * 1e3, apart * 1e3, together / apart


@suite("cpu", "gpu")
def fusion(device):
    table = Table(
        "Fused against unfused",
        "300 seeded random pipelines on frames from 480x640 to 1520x2688, after `prepare`. Each time is the median of "
        "a run's time in kernels, by the device's clock. Where fusing seems to lose, the two then take turns for 7 "
        "rounds. The five worst are listed.",
        ["pipeline", "frame", "fused, ms", "unfused, ms", "fused / unfused"],
    )
    with clflow.Engine(device, profile=True) as fused, clflow.Engine(device, profile=True, fuse=False) as unfused:
        rows = [_compared(fused, unfused, seed) for seed in range(scaled(300, 3))]
    for row in sorted(rows, key=lambda row: -row[-1])[:5]:
        table.add(*row)
    table.at_most("fused / unfused, worst case", max(row[-1] for row in rows), 1.2)
    table.at_most("fused / unfused, median", statistics.median(row[-1] for row in rows), 1)
    return table


@suite("cpu", "gpu")
def thin_pictures(device):
    table = Table(
        "Thin pictures",
        "OWLv2's steps: pad to a square, blur, and resize to 960. Host to host, against a photo of 480x640.",
        ["picture", "ms", "device memory, MiB", "times the photo's time"],
    )
    stages = [{"op": "normalize", "scale": 1 / 255}, {"op": "pad_to", "match": "square", "fill": 0.5}]
    stages.append({"op": "gaussian_resize", "height": 960, "width": 960})
    pipeline, times = clflow.Pipeline.load({"inputs": {"x": {"format": "rgb"}}, "stages": stages}), []
    for sides in [(480, 640), (1, 12000), (12000, 1)]:
        with clflow.Engine(device) as engine:
            run = partial(engine.run_sync, pipeline, noise((*sides, 3), "uint8"))
            check("the padding", run()["output"][-1, -1], np.float32([0.5] * 3), 1e-5)
            times.append(median_seconds(run))
            table.add(str(sides), times[-1] * 1e3, engine.stats().peak_device_bytes / 2**20, times[-1] / times[0])
    memory = [row[2] for row in table.rows]
    table.at_most("memory for a thin picture / for a photo", max(memory) / memory[0], 2)
    return table
