"""A GPU's kernels, timed by device events on data that is already there, against a device copy and torch."""

import math
import statistics

import numpy as np

import clflow
from benchmarks import peers
from benchmarks.harness import Table, cases, check, geometric_mean, noise, peer, scaled, suite, to_device
from benchmarks.harness.kernel_times import add_shares, checked_seconds, copy_rate
from benchmarks.harness.timing import median_seconds
from benchmarks.peers import layouts, torch_peers
from benchmarks.peers.torch_peers import cuda_seconds, has_cuda, torch

_COPY = "The copy is the driver's own, of 256 MB, in the same run; bytes count as read plus written."


def _transposed(x, axes):
    """numpy takes seconds over 200 MB, so torch does it where there is one."""
    if has_cuda():
        return torch.from_numpy(x).cuda().permute(axes).contiguous().cpu().numpy()
    return x.transpose(axes).copy()


def _permute_seconds(engine, case, x):
    pipeline, given = case.pipeline(), to_device(engine, x)
    # Cases can share a pipeline, whose later shapes would get their tuned kernels only after more runs than are timed.
    engine.prepare_sync(pipeline, given, on_device=True)
    return checked_seconds(engine, str(case), pipeline, given, _transposed(x, case.axes))


def _peer_permutes(x, axes):
    tensor = torch.from_numpy(x).cuda()

    def eager():
        return tensor.permute(axes).contiguous()

    def compiled_seconds(mode):
        torch.compiler.reset()
        compiled = torch.compile(lambda t: t.permute(axes).contiguous(), dynamic=False, mode=mode)
        assert torch.equal(compiled(tensor), eager())
        return cuda_seconds(lambda: compiled(tensor))

    times = [compiled_seconds("default"), compiled_seconds("max-autotune-no-cudagraphs"), cuda_seconds(eager)]
    if cupy := peer("cupy"):
        array = cupy.asarray(x)
        return [*times, cuda_seconds(lambda: cupy.ascontiguousarray(array.transpose(axes)))]
    return [*times, None]


@suite("gpu")
def permutes(device):
    table = Table(
        "Permutes",
        f"Kernel time as a share of a device copy's speed. {_COPY} torch.compile is built for each shape.",
        [
            "shape, axes, dtype",
            "GB/s",
            "clflow",
            "torch.compile",
            "with max-autotune",
            "torch eager",
            "CuPy",
            "host to host, ms",
        ],
    )
    with clflow.Engine(device, profile=True) as engine:
        limit = copy_rate(engine)
        table.method += f" The copy moved {limit / 1e9:,.0f} GB/s."
        for case in cases.GPU_PERMUTES:
            x, described = noise(case.shape, case.dtype), case.pipeline()
            times = [_permute_seconds(engine, case, x), *(_peer_permutes(x, case.axes) if has_cuda() else [None] * 4)]
            whole = median_seconds(lambda: engine.run_sync(described, x), 3, 1)  # noqa: B023
            shares = [seconds and 2 * x.nbytes / seconds / limit for seconds in times]
            table.add(str(case), 2 * x.nbytes / times[0] / 1e9, *shares, whole * 1e3)
    shares = [row[2] for row in table.rows]
    table.at_least("8192x8192 float32 transpose / copy", shares[0], 0.85)
    table.at_least("permutes / copy, geometric mean", geometric_mean(shares), 0.9)
    table.at_least("permutes / copy, worst case", min(shares), 0.8)
    for column, mode in ((3, "torch.compile"), (4, "torch.compile with max-autotune")) if has_cuda() else ():
        ratio = geometric_mean([row[2] / row[column] for row in table.rows])
        table.at_least(f"permutes / {mode}, geometric mean", ratio, 1.1)
    return table


@suite("gpu")
def random_permutes(device):
    table = Table(
        "Random permutes",
        "60 seeded permutes of rank 2 to 6, with odd extents and 200 MB or more, none of which the kernels were tuned "
        "on. Each has a plan of its own. Kernel time as a share of a device copy's speed.",
        ["element size", "median", "worst", "best", "the worst case"],
    )
    shares = {}
    with clflow.Engine(device, profile=True) as engine:
        limit = copy_rate(engine)
        for case in cases.random_permutes(scaled(60, 4)):
            x = noise(case.shape, case.dtype)
            shares[case] = 2 * x.nbytes / _permute_seconds(engine, case, x) / limit
    for size in (1, 2, 4, 8):
        own = {case: share for case, share in shares.items() if np.dtype(case.dtype).itemsize == size}
        add_shares(table, "random permutes", size, own, 0.88, 0.7)
    table.at_least("random permutes / copy, median", statistics.median(shares.values()), 0.8)
    table.at_least("random permutes / copy, worst case", min(shares.values()), 0.45)
    return table


def _given(shape, form, dtype, reverse):
    """A reference tensor in a layout or a packing."""
    array = noise(shape, dtype)
    array = array[::-1] if reverse else array
    if not cases.is_image(form):
        x = layouts.Tensor(array, form if form in ("OIHW", "MIHW") else "NCHW")
        return layouts.to_layout(x, form)
    layout = {"activation": "NCHW", "conv_filter": "OIHW", "depthwise_filter": "MIHW"}[form]
    return layouts.Tensor(array, layout, packing=form)


def _stored(x):
    """As `Tensor.stored`, by reshaping, which is many times quicker at this size."""
    if not (x.packing or x.block):
        return np.ascontiguousarray(x.array)
    array = x.array if x.packing != "activation" else layouts.in_layout(x.array, x.layout, "NCHW")
    lane = 0 if x.packing == "conv_filter" else 1
    array = np.pad(array, [(0, -size % 4 * (axis == lane)) for axis, size in enumerate(array.shape)])
    array = array.reshape(*array.shape[:lane], -1, 4, *array.shape[lane + 1 :])
    axes, rows = {
        None: ((0, 1, 3, 4, 2), 0),
        "activation": ((0, 3, 1, 4, 2), 2),
        "conv_filter": ((0, 3, 4, 2, 1), 3),
        "depthwise_filter": ((1, 3, 4, 0, 2), 1),
    }[x.packing]
    array = _transposed(array, axes)
    return array.reshape(np.prod(array.shape[:rows]), -1, 4) if rows else array


@suite("gpu")
def moves(device):
    table = Table(
        "Packings, blits and space_to_batch",
        "About 268 MB each (16x64x256x256 in float32, twice the batch in float16; odd sizes are 62x255x257, with 63 "
        "channels for a blit). Kernel time as a share of the speed of a device copy of the output. The blits move "
        "61x250x251 of each item, at unequal channel offsets, and copy the rest of the target too; the one in place "
        "counts its region alone.",
        ["job", "float32", "float16"],
    )
    shares, groups = {}, {}
    with clflow.Engine(device, profile=True) as engine:
        limit = copy_rate(engine)
        for move in cases.moves():
            tensors = {name: _given(*form, move.dtype, name == "into") for name, form in move.inputs.items()}
            result = tensors["x"]
            for stage in move.stages:
                fields = {key: tensors[value] if key == "into" else value for key, value in stage.items()}
                result = layouts.STAGES[fields.pop("op")](result, **fields)
            inputs = {name: to_device(engine, _stored(x), image=bool(x.packing)) for name, x in tensors.items()}
            described, expected = move.pipeline(), _stored(result)
            out = {"output": inputs["into"]} if move.in_place else None
            moved = math.prod(move.stages[0]["size"]) * expected.itemsize if out else expected.nbytes
            share = 2 * moved / checked_seconds(engine, move.name, described, inputs, expected, out=out) / limit
            shares.setdefault(move.name, {})[move.dtype] = share
            groups.setdefault((move.group, move.dtype), []).append(share)
    for name, by_dtype in shares.items():
        table.add(name, by_dtype["float32"], by_dtype.get("float16"))
    table.at_least("NCHW to float32 image / copy", shares["NCHW to image"]["float32"], 0.85)
    for (group, dtype), own in groups.items():
        table.at_least(f"{group} / copy, {dtype}, worst case", min(own), 0.85 if group == "filter" else 0.8)
    return table


@suite("gpu")
def cameras(device):
    table = Table(
        "Camera to model",
        "Kernel time for a batch that is already on the device. Host to host is one `run` on an ordinary array.",
        ["job", "microseconds", "peer", "its microseconds", "times the peer", "host to host, ms"],
    )
    rivals = {
        "camera_nv12": (peers.opencv_camera, 0, "torch.compile", 10),
        "imagenet": (peers.pillow_imagenet, 1e-6, "torchvision v2 on CUDA", 2),
    }
    with clflow.Engine(device, profile=True) as engine:
        for preset, shape in cases.GPU_CAMERAS:
            batch, (recipe, tolerance, rival, bound) = noise(shape, "uint8"), rivals[preset]
            described, expected = clflow.Pipeline.preset(preset), np.concatenate([recipe(item) for item in batch])
            ours = checked_seconds(engine, preset, described, to_device(engine, batch), expected, tolerance)
            whole, theirs = median_seconds(lambda: engine.run_sync(described, batch), 5, 1), None  # noqa: B023
            if has_cuda():
                theirs = _torch_seconds(preset, torch.from_numpy(batch).cuda(), expected)
                table.at_least(f"{preset} kernels / {rival}", theirs / ours, bound)
            table.add(
                f"{preset}, {len(batch)} frames of 1080p",
                ours * 1e6,
                rival,
                theirs and theirs * 1e6,
                theirs and theirs / ours,
                whole * 1e3,
            )
    return table


def _torch_seconds(preset, batch, expected):
    if preset == "camera_nv12":
        torch.compiler.reset()
        ways = [(torch.compile(torch_peers.camera, dynamic=False), batch)]
    else:
        planar = batch.permute(0, 3, 1, 2)
        ways = [(torch_peers.imagenet_recipe(), data) for data in (planar, planar.contiguous())]
    for function, data in ways:
        check(f"torch's {preset}", function(data).cpu().numpy(), expected, tolerance=0.04)
    return min(cuda_seconds(lambda way=way: way[0](way[1])) for way in ways)


@suite("gpu")
def huge_permute(device):
    table = Table(
        "Past 2^32 elements", "A uint8 transpose of 65,537x65,543, checked in full.", ["elements", "of a copy"]
    )
    case = cases.HUGE_PERMUTE
    with clflow.Engine(device, profile=True) as engine:
        x = noise(case.shape, case.dtype)
        table.add(x.size, 2 * x.nbytes / _permute_seconds(engine, case, x) / copy_rate(engine))
    return table
