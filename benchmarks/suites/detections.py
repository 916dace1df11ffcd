"""From a detector's raw heads to their boxes."""

import functools

import numpy as np

import clflow
from benchmarks.harness import Table, check, peer, scaled, suite
from benchmarks.harness.timing import median_seconds
from benchmarks.peers.torch_peers import has_cuda, torch

ANCHORS, CLASSES, IOU, SCORE, MOST = 8400, 80, 0.45, 0.25, 300
PIPELINE = clflow.Pipeline.load(
    {
        "inputs": {"heads": {}},
        "stages": [
            {"op": "permute", "axes": [0, 2, 1]},
            {"op": "nms", "iou": IOU, "score": SCORE, "max_boxes": MOST, "box_format": "cxcywh"},
        ],
    }
)


def _head(rng, objects):
    """Ten anchors answer to each object, with boxes near its own, and all other scores are low."""
    rows = np.concatenate([rng.uniform(20, 620, (ANCHORS, 4)), rng.random((ANCHORS, CLASSES)) * 0.01], axis=1)
    anchors = rng.permutation(ANCHORS)[: objects * 10]
    boxes = rng.uniform((100, 100, 30, 30), (540, 540, 160, 160), (objects, 4)).repeat(10, axis=0)
    rows[anchors, :4] = boxes + rng.normal(0, 3, boxes.shape)
    rows[anchors, 4 + rng.integers(CLASSES, size=objects).repeat(10)] = rng.permutation(
        np.linspace(0.3, 0.95, len(boxes))
    )
    return rows.T.astype("float32")


def _candidates(heads):
    """Which picture each is in, and its row of corners, score and class."""
    scores, classes = heads[:, 4:].max(1)
    pictures, anchors = torch.nonzero(scores > SCORE, as_tuple=True)
    boxes = peer("torchvision.ops").box_convert(heads[pictures, :4, anchors], "cxcywh", "xyxy")
    return pictures, torch.cat([boxes, scores[pictures, anchors, None], classes[pictures, anchors, None]], 1)


def _one_by_one(heads):
    pictures, rows = _candidates(heads)
    parts = rows.split(torch.bincount(pictures, minlength=len(heads)).tolist())
    return [own[peer("torchvision.ops").batched_nms(own[:, :4], own[:, 4], own[:, 5], IOU)[:MOST]] for own in parts]


def _all_at_once(heads):
    pictures, rows = _candidates(heads)
    kept = peer("torchvision.ops").batched_nms(rows[:, :4], rows[:, 4], pictures * CLASSES + rows[:, 5], IOU)
    pictures, order = pictures[kept].sort(stable=True)
    return [own[:MOST] for own in rows[kept[order]].split(torch.bincount(pictures, minlength=len(heads)).tolist())]


def _seconds(work, on_cuda):
    def finished():
        work()
        if on_cuda:
            torch.cuda.synchronize()

    return median_seconds(finished, 31 if on_cuda else 7, 3)


@suite("cpu", "gpu")
def detections(device):
    count, on_cuda = scaled(16), device.kind != "cpu"
    table = Table(
        "A detector's heads to boxes",
        "16 float32 heads of 84x8400, in CUDA memory on a GPU, until their boxes are ready there. Ten anchors pass the "
        "score for each object. torch finds the candidates of the whole batch, and then calls torchvision's "
        "`batched_nms` for each picture or once for all, whichever is faster. Medians, in ms.",
        ["objects in a picture", "clflow", "torch"],
    )
    if not peer("torchvision.ops") or (on_cuda and not (has_cuda() and "NVIDIA" in device.platform)):
        return table
    with clflow.Engine(device) as engine:
        for objects in (5, 30, 200):
            with table.attempt(f"{objects} objects"):
                rng, place = np.random.default_rng(objects), on_cuda and "cuda"
                heads = torch.from_numpy(np.stack([_head(rng, objects) for _ in range(count)])).to(place or "cpu")
                engine.prepare_sync(PIPELINE, heads, on_device=place)
                own = functools.partial(engine.run_sync, PIPELINE, heads, on_device=place)
                for found, expected in zip(own().torch()["output"].cpu().numpy(), _one_by_one(heads)):
                    check("nms", found[found[:, 4] > 0], expected.cpu().numpy())
                peers = (_seconds(functools.partial(way, heads), on_cuda) for way in (_one_by_one, _all_at_once))
                times = _seconds(own, on_cuda), min(peers)
                table.add(objects, *(seconds * 1e3 for seconds in times))
                table.at_least(f"{objects} objects / torch", times[1] / times[0], 3 if on_cuda else 1)
    return table
