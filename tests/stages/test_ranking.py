"""`top_k` against a stable sort, and `nms` against numpy and torchvision."""

import numpy as np
import pytest

import clflow
from tests.support.common import assert_same, noise, pick, pipeline
from tests.support.detections import candidates, padded, rows_of, suppressed
from tests.support.filters import top_k


def check_top_k(engine, x, k, axis=-1):
    stages = [{"op": "top_k", "input": "x", "k": k, "axis": axis, "give": g, "name": g} for g in ("values", "indices")]
    for give, found in engine.run_sync(pipeline(stages, ["values", "indices"]), x).items():
        assert_same(found, top_k(x, k, axis, give))


def check_nms(engine, rows, **fields):
    found = engine.run_sync(pipeline([{"op": "nms", **fields}]), rows)["output"]
    assert_same(found, suppressed(rows, **fields))
    return found


def test_top_k_is_a_stable_sort_with_nan_first(either):
    for length in (20, 1000, 70_000):
        x = np.round(noise((3, length)) / 30)
        x[0, 3:9] = np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0
        check_top_k(either, x, 20)


@pytest.mark.heavy
@pytest.mark.parametrize(("dtype", "k"), [("int64", 1024), ("float64", 3), ("uint8", 300), ("int8", 1), ("float16", 9)])
def test_top_k_of_other_dtypes_along_another_axis(either, dtype, k):
    check_top_k(either, noise((2, 40_000, 3), dtype), k, axis=1)


def test_nms_of_few_boxes_and_of_very_many(either):
    rng = np.random.default_rng(0)
    for count, objects in ((0, 1), (1, 1), (40, 3), (3000, 5), (3000, 400)):
        check_nms(either, rows_of(rng, count, 5, objects), box_format="cxcywh")


def test_nms_of_a_batch_and_of_a_list_of_heads(engine):
    rng, fields = np.random.default_rng(1), {"box_format": "xywh", "by_class": False, "max_boxes": 20}
    described = pipeline([{"op": "transpose"}, {"op": "nms", **fields}])
    heads = [rows_of(rng, count, 6) for count in (500, 500, 77)]
    expected = np.stack([suppressed(rows, **fields) for rows in heads])
    assert_same(engine.run_sync(described, [rows.T.copy() for rows in heads])["output"], expected)
    assert_same(engine.run_sync(pipeline([{"op": "nms", **fields}]), np.stack(heads[:2]))["output"], expected[:2])


def test_nan_scores_and_empty_boxes_are_harmless(either):
    rows = np.pad(rows_of(np.random.default_rng(2), 200, 3), ((0, 0), (0, 2)))
    clean = check_nms(either, rows, box_format="cxcywh")
    rows[:, -2:] = np.nan
    unscored = np.concatenate([rows[:9, :4], np.full((9, 5), np.nan, "float32")], axis=1)
    assert_same(check_nms(either, np.concatenate([unscored, rows]), box_format="cxcywh"), clean)
    rows[:30, 2], rows[20:50, 3], rows[50:60, 2] = 0, 0, -40
    check_nms(either, rows, box_format="cxcywh")


@pytest.mark.heavy
def test_nms_keeps_torchvisions_boxes_in_its_order(either):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    for seed in range(120):
        rng = np.random.default_rng(seed)
        fields = {"iou": pick(rng, [0, 0.3, 0.5, 0.7]), "score": pick(rng, [0.001, 0.5]), "by_class": bool(seed % 2)}
        rows = rows_of(rng, pick(rng, [5, 300, 2000]), pick(rng, [5, 80]), pick(rng, [3, 100]))
        # torchvision leaves the order of equal scores open.
        rows[:, 4:] *= 1 - rng.permutation(len(rows))[:, None] / np.float32(1e6)
        found = torch.from_numpy(candidates(rows, fields["score"], "cxcywh"))
        kept = found[ops.batched_nms(found[:, :4] + 500, found[:, 4], found[:, 5] * fields["by_class"], fields["iou"])]
        stage = {"op": "nms", "box_format": "cxcywh", "max_boxes": 1024, **fields}
        assert_same(either.run_sync(pipeline([stage]), rows)["output"], padded(kept.numpy(), 1024), seed)


@pytest.mark.parametrize(
    ("stage", "shape", "message"),
    [
        ({"op": "top_k", "k": 1025}, [2000], "1,024"),
        ({"op": "top_k", "k": 5}, [9, 4], "has only 4"),
        ({"op": "nms", "max_boxes": 1025}, [9, 5], "1,024"),
        ({"op": "nms"}, [9, 4], "at least one score"),
        ({"op": "nms"}, [9], r"takes \(K, 4 \+ classes\)"),
    ],
)
def test_refusals(stage, shape, message):
    with pytest.raises(clflow.PipelineError, match=message):
        pipeline([stage], x={"shape": shape})
