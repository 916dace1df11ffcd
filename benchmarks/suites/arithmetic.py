"""A segmentation's way back to a frame, and a GPU's kernels for expressions, quantizing and reductions."""

import cv2
import numpy as np

import clflow
from benchmarks.harness import Table, noise, scaled, suite, to_device, to_host
from benchmarks.harness.kernel_times import checked_seconds, copy_rate
from benchmarks.harness.timing import each_run_seconds, median_seconds
from benchmarks.peers.torch_peers import has_cuda, torch

_PALETTE = noise((21, 3), "uint8")
_OVERLAY = clflow.Pipeline.load(
    {
        "inputs": {"logits": {"layout": "CHW"}, "frame": {"format": "rgb"}},
        "stages": [
            {"op": "resize", "input": "logits", "like": "frame"},
            {"op": "reduce", "kind": "argmax", "axes": "C"},
            {"op": "lookup", "table": _PALETTE},
            {"op": "map", "expression": "(uint16(frame) + x) >> 1", "dtype": "uint8"},
            {"op": "convert_color", "to": "nv12"},
        ],
    }
)


def _opencv_overlay(logits, frame):
    """A running maximum, plane by plane, is several times as fast as numpy's argmax over them all."""
    height, width, _ = frame.shape
    best, classes = cv2.resize(logits[0], (width, height)), np.zeros((height, width), "uint8")
    plane, wins = np.empty_like(best), np.empty_like(classes)
    for number in range(1, len(logits)):
        cv2.compare(cv2.resize(logits[number], (width, height), plane), best, cv2.CMP_GT, wins)
        cv2.max(best, plane, best)
        cv2.max(classes, cv2.bitwise_and(wins, number, wins), classes)
    colours = cv2.applyColorMap(classes, np.resize(_PALETTE, (256, 1, 3)))
    planar = cv2.cvtColor(cv2.addWeighted(frame, 0.5, colours, 0.5, -0.25), cv2.COLOR_RGB2YUV_I420)
    planar[height:] = cv2.merge(list(planar[height:].reshape(2, -1, 1))).reshape(-1, width)
    return planar


def _torch_overlay(logits, frame, palette):
    large = torch.nn.functional.interpolate(logits[None], frame.shape[:2], mode="bilinear")[0]
    r, g, b = ((frame.int() + palette[large.max(0).indices]) >> 1).unbind(-1)
    y = (269484 * r + 528482 * g + 102760 * b + (16 << 20) + (1 << 19)) >> 20
    r, g, b = r[::2, ::2], g[::2, ::2], b[::2, ::2]
    uv = torch.stack([-155188 * r - 305135 * g + 460324 * b, 460324 * r - 385875 * g - 74448 * b], -1)
    return torch.cat([y.byte(), ((uv + (128 << 20) + (1 << 19)) >> 20).byte().flatten(1)])


def _check_overlay(name, found, expected):
    """Where two classes all but tie, the last bit of a resize decides."""
    if found.shape != expected.shape or (found != expected).mean() > 1e-4:
        raise AssertionError(f"{name}: the output is wrong")


def _torch_way(logits, frame, place):
    given = [torch.from_numpy(array).to(place) for array in (logits, frame, _PALETTE.astype("int32"))]

    def work():
        result = _torch_overlay(*given)
        if place == "cuda":
            torch.cuda.synchronize()
        return result

    return work


@suite("cpu", "gpu")
def overlay(device):
    on_gpu = device.kind != "cpu"
    table = Table(
        "Logits to an overlay",
        "21x160x160 logits are resized to a 1080p frame, and their argmax is coloured, blended with the frame and "
        "converted to NV12. Each starts and ends where it works: clflow and torch on the device, OpenCV on the host. "
        "clflow's runs are awaited, after `prepare`.",
        ["way", "ms", "clflow, times that"],
    )
    logits, frame = noise((21, 160, 160), "float32"), noise((1080, 1920, 3), "uint8")
    expected, inputs = _opencv_overlay(logits, frame), {"logits": logits, "frame": frame}
    with clflow.Engine(device) as engine:
        inputs = {name: to_device(engine, array) for name, array in inputs.items()} if on_gpu else inputs
        ways = {"OpenCV with numpy": lambda: _opencv_overlay(logits, frame)}
        if torch:
            ways["torch"] = _torch_way(logits, frame, "cuda" if on_gpu and has_cuda() else "cpu")
        engine.prepare_sync(_OVERLAY, inputs, on_device=on_gpu)
        own = engine.run_sync(_OVERLAY, inputs, on_device=on_gpu)["output"]
        _check_overlay("clflow", to_host(engine, own), expected)
        for name, work in ways.items():
            _check_overlay(name, work().cpu().numpy() if name == "torch" else work(), expected)
        rounds = []
        for _ in range(scaled(5)):
            awaited = each_run_seconds(engine, _OVERLAY, [inputs] * 4, on_device=on_gpu)[1:]
            rounds.append([np.median(awaited), *(median_seconds(work, 3, 1) for work in ways.values())])
    ours, *theirs = times = np.median(rounds, axis=0).tolist()
    for name, seconds in zip(["clflow", *ways], times):
        table.add(name, seconds * 1e3, seconds / ours)
    table.at_least("overlay / best peer", min(theirs) / ours, 2)
    return table


def _reduction(shape, dtype, kind, axes):
    x = noise(shape, dtype)
    # A float sum's last bits are its own, so it is checked against doubles.
    inexact = kind in ("sum", "mean") and x.dtype.kind == "f"
    reduce, over = getattr(x, kind), axes[0] if kind == "argmax" else tuple(axes)
    expected = reduce(over, float).astype(dtype) if inexact else reduce(over)
    name = f"{kind} of {'x'.join(map(str, shape))} {dtype} over axes {axes}"
    stages = [{"op": "reduce", "kind": kind, "axes": axes}]
    return "reductions", name, stages, {"x": x}, np.asarray(expected), 1e-2 * inexact


def _kernel_cases():
    """Each is a group, a name, stages, inputs, the expected output and a tolerance."""
    x, picture = noise((4096, 8192), "float32"), noise((16, 1080, 1920, 3), "uint8")
    chain = [{"op": "map", "input": "x", "expression": "(x - y) * gain"}]
    chain += [{"op": "map", "expression": "where(x > 0, sqrt(x), x / 3)"}, {"op": "map", "expression": "min(x, 1.5)"}]
    y = (x - x[::-1]) * np.float32(1.7)
    expected = np.minimum(np.where(y > 0, np.sqrt(np.abs(y)), y / 3), 1.5)
    yield (
        "expressions",
        "three maps of float32",
        chain,
        {"x": x, "y": x[::-1].copy(), "gain": np.array(1.7)},
        expected,
        0,
    )
    stages = [{"op": "map", "expression": "clip(x * 1.3 - 9, 0, 255)", "dtype": "float32"}]
    expected = np.clip(picture * np.float32(1.3) - 9, 0, 255)
    yield "expressions", "a map of uint8 to float32", stages, {"x": picture}, expected, 0
    for block in (32, 128):
        scale = np.abs(x).reshape(len(x), -1, block).max(-1) / 127
        stages = [{"op": "quantize", "scale": "scale", "block_size": block, "dtype": "int8"}]
        expected = np.rint(x / np.repeat(scale, block, 1)).astype("int8")
        yield "quantizing", f"float32 to int8 in blocks of {block}", stages, {"x": x, "scale": scale}, expected, 0
    yield _reduction((8, 21, 512, 512), "float32", "argmax", [1])
    yield _reduction((40_000, 1000), "float32", "argmax", [1])
    yield _reduction((40_000, 1000), "float32", "sum", [0])
    yield _reduction((64, 256, 56, 56), "float32", "mean", [2, 3])
    yield _reduction((8192, 8192), "float32", "max", [0, 1])
    yield _reduction((32, 1080, 1920, 3), "uint8", "sum", [1, 2])


@suite("gpu")
def kernels(device):
    table = Table(
        "Expressions, quantizing and reductions",
        "Kernel time, all launches together. The bytes of the inputs and the output, as a share of those that a "
        "device copy reads and writes in that time.",
        ["job", "microseconds", "of a copy"],
    )
    shares = {}
    with clflow.Engine(device, profile=True) as engine:
        limit = copy_rate(engine)
        for group, name, stages, inputs, expected, tolerance in _kernel_cases():
            with table.attempt(name):
                described = clflow.Pipeline.load({"inputs": {key: {} for key in inputs}, "stages": stages})
                given = {key: to_device(engine, array) for key, array in inputs.items()}
                seconds = checked_seconds(engine, name, described, given, expected, tolerance)
                share = sum(array.nbytes for array in (*inputs.values(), expected)) / seconds / limit
                table.add(name, seconds * 1e6, share)
                shares.setdefault(group, []).append(share)
    for group, own in shares.items():
        table.at_least(f"{group} / copy, worst case", min(own), 0.7 if group == "reductions" else 0.85)
    return table
