"""Many affine warps of one camera frame, each to a normalized tensor."""

import functools
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

import clflow
from benchmarks.harness import CORES, PHOTO, Table, check, pinned, scaled, suite, timing, to_host
from benchmarks.peers import MEAN, STD, normalized, torch_peers

HEIGHT, WIDTH, SIDE = 1080, 1920, 224
_CONVENTION = "opencv4" if cv2.__version__.startswith("4.") else "opencv"
PIPELINE = clflow.Pipeline.load(
    {
        "inputs": {"frame": {"format": "nv12"}, "matrices": {}},
        "stages": [
            {"op": "convert_color", "input": "frame", "to": "rgb"},
            {"op": "warp", "matrix": "matrices", "height": SIDE, "width": SIDE, "convention": _CONVENTION},
            {"op": "normalize", "scale": 1 / 255, "mean": MEAN.tolist(), "std": STD.tolist()},
            {"op": "to_layout", "layout": "NCHW"},
        ],
    }
)


def _frame():
    planar = cv2.cvtColor(cv2.resize(cv2.imread(str(PHOTO)), (WIDTH, HEIGHT)), cv2.COLOR_BGR2YUV_I420)
    return np.vstack([planar[:HEIGHT], planar[HEIGHT:].reshape(2, -1).T.reshape(-1, WIDTH)])


def _matrices(count):
    """From the frame to squares with sides of 100 to 400 pixels, turned by up to 30 degrees, anywhere in it."""
    rng, found = np.random.default_rng(count), []
    for x, y, angle, side in rng.uniform((0, 0, -30, 100), (WIDTH, HEIGHT, 30, 400), (count, 4)):
        found.append(cv2.getRotationMatrix2D((x, y), angle, SIDE / side))
        found[-1][:, 2] += SIDE / 2 - x, SIDE / 2 - y
    return np.array(found)


def _opencv(frame, matrices, batch, threads):
    """Each thread takes whole warps, and normalizes their planes by tables, straight into a batch that is reused."""
    cv2.setNumThreads(CORES)
    rgb = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)
    tables = ((np.arange(256, dtype="float32")[:, None] * np.float32(1 / 255) - MEAN) / STD).T.copy()

    def share(first):
        for matrix, planes in zip(matrices[first::CORES], batch[first::CORES]):
            for channel, table, plane in zip(cv2.split(cv2.warpAffine(rgb, matrix, (SIDE, SIDE))), tables, planes):
                cv2.LUT(channel, table, plane)

    cv2.setNumThreads(1)
    list(threads.map(share, range(CORES)))
    cv2.setNumThreads(CORES)
    return batch


def _opencv_seconds(frame, matrices, repeats):
    """The better of IPP on and off. Each thread has its own setting."""
    batch, times = np.empty((len(matrices), 3, SIDE, SIDE), "float32"), []
    for ipp in (True, False):
        with ThreadPoolExecutor(CORES, initializer=cv2.ipp.setUseIPP, initargs=(ipp,)) as threads:
            work = functools.partial(_opencv, frame, matrices, batch, threads)
            check("OpenCV", work()[_some(matrices)], _expected(frame, matrices), 0.02)
            times.append(timing.median_seconds(work, repeats, warm=0))
    return min(times)


def _grid_sample(frame, matrices, device, stacked):
    """From the same frame and matrices, to a finished tensor that is left on the device.

    `stacked` makes one tall grid of them all: a batch of 1,000 views of the frame would need 64-bit indices on CUDA.
    """
    torch, functional = torch_peers.torch, torch_peers.torch.nn.functional
    rgb = torch_peers.planar_rgb(frame.to(device, non_blocking=True)[None])
    square = np.concatenate([matrices, np.broadcast_to([0, 0, 1.0], (len(matrices), 1, 3))], axis=1)
    to_unit = np.array([[2 / WIDTH, 0, 1 / WIDTH - 1], [0, 2 / HEIGHT, 1 / HEIGHT - 1]])
    theta = torch.from_numpy((to_unit @ np.linalg.inv(square)).astype("float32")).to(device, non_blocking=True)
    # `affine_grid` is a product of thin matrices, which is slower than these two sums.
    steps = torch.arange(SIDE, dtype=torch.float32, device=device)[:, None]
    across, down = steps * theta[:, None, :, 0], torch.addcmul(theta[:, None, :, 2], steps, theta[:, None, :, 1])
    grid = across[:, None] + down[:, :, None]
    if stacked:
        tall = functional.grid_sample(rgb, grid.reshape(1, -1, SIDE, 2), align_corners=False)
        warped = tall.reshape(3, -1, SIDE, SIDE).transpose(0, 1)
        result = torch.empty(warped.shape, device=device)
    else:
        result = warped = functional.grid_sample(rgb.expand(len(grid), -1, -1, -1), grid, align_corners=False)
    offset, scale = torch_peers.normalizing(device)
    torch.addcmul(offset, warped, scale, out=result)
    if result.is_cuda:
        torch.cuda.synchronize()
    return result


def _torch_seconds(frame, matrices, device, repeats):
    """The better of a batch of grids and one tall grid."""
    tensor, times = torch_peers.torch.from_numpy(frame), []
    tensor = tensor.pin_memory() if device == "cuda" else tensor
    for stacked in (False, True):
        work = functools.partial(_grid_sample, tensor, matrices, device, stacked)
        check("grid_sample", work()[_some(matrices)].cpu().numpy(), _expected(frame, matrices), 0.06)
        times.append(timing.median_seconds(work, repeats))
    return min(times)


def _some(matrices):
    """The warps that are checked: up to 50 or so, spread over the batch."""
    return slice(None, None, max(len(matrices) // 50, 1))


def _expected(frame, matrices):
    rgb = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)
    # IPP's arithmetic is not OpenCV's own. The setting is the thread's, so it ends with this one.
    with ThreadPoolExecutor(1, initializer=cv2.ipp.setUseIPP, initargs=(False,)) as thread:
        crops = thread.map(lambda matrix: cv2.warpAffine(rgb, matrix, (SIDE, SIDE)), matrices[_some(matrices)])
        return np.concatenate([normalized(crop) for crop in crops])


def _clflow_seconds(engine, frame, matrices, repeats):
    """The count changes from run to run, as a detector's does, so every run is on the one general plan."""
    on_device, frame = engine.device.kind != "cpu", pinned(engine, frame)
    result = engine.run_sync(PIPELINE, {"frame": frame, "matrices": matrices}, on_device=on_device)
    check("clflow", to_host(engine, result["output"])[_some(matrices)], _expected(frame, matrices), 1e-5)
    del result
    sets = [np.concatenate([matrices, matrices[:extra]]) for extra in range(4)]
    inputs = [{"frame": frame, "matrices": sets[run % 4]} for run in range(2 + repeats)]
    return float(np.median(timing.each_run_seconds(engine, PIPELINE, inputs, on_device=on_device)[2:]))


@suite("cpu", "gpu")
def warps(device):
    on_cpu = device.kind == "cpu"
    on_cuda = not on_cpu and torch_peers.has_cuda()
    table = Table(
        "Affine warps of a camera frame",
        "From a 1080p NV12 frame in pinned memory, and matrices on the host, to normalized float32 crops of 224x224; "
        "on a GPU those stay there. The squares have sides of 100 to 400 pixels, and are turned by up to 30 degrees. "
        "OpenCV converts the frame once, then warps on all cores and normalizes by tables into a batch that it reuses, "
        "with IPP on or off, whichever is faster. torch converts the frame once, and calls `grid_sample` once, on "
        "a batch of grids or on one tall grid, whichever is faster. Medians, in ms.",
        ["warps", "clflow", "OpenCV", "grid_sample"],
    )
    frame = _frame()
    with clflow.Engine(device) as engine:
        for count, over_torch in ((10, None), (100, 3), (1000, 5)):
            with table.attempt(f"{count} warps"):
                matrices, repeats = _matrices(scaled(count, 4)), 5 if count == 1000 else 21
                own = _clflow_seconds(engine, frame, matrices, scaled(repeats if on_cpu else 31))
                opencv = torch = None
                with table.attempt(f"{count} warps by OpenCV"):
                    opencv = _opencv_seconds(frame, matrices, repeats)
                with table.attempt(f"{count} warps by torch"):
                    if on_cuda:
                        torch = _torch_seconds(frame, matrices, "cuda", 15)
                    elif torch_peers.torch and count <= 100:
                        torch = _torch_seconds(frame, matrices, "cpu", 3)
                table.add(count, own * 1e3, opencv and opencv * 1e3, torch and torch * 1e3)
                if over_torch and on_cpu and opencv:
                    table.at_least(f"{count:,} warps / OpenCV", opencv / own, 1.5)
                elif over_torch and on_cuda and torch:
                    table.at_least(f"{count:,} warps / grid_sample", torch / own, over_torch)
    return table
