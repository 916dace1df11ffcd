"""Run by test_ray.py, in a network namespace: the step on a real Ray."""

import io
import os
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import ray
from PIL import Image

from clflow.integrations.ray import PipelineStep, map_pipeline
from tests.support import expected_images
from tests.support.common import assert_same, noise, pipeline
from tests.support.isolation import require_isolation
from tests.support.picture_files import encoded


class Witness(PipelineStep):
    """Says which actor and engine made each row. Each actor waits for the other, so that both must take part."""

    def __init__(self, pipeline, meeting):
        super().__init__(pipeline)
        self.meeting = Path(meeting)

    def __call__(self, batch):
        (self.meeting / str(os.getpid())).touch()
        deadline = time.monotonic() + 120
        while len(list(self.meeting.iterdir())) < 2:
            assert time.monotonic() < deadline, "the second actor got no work"
            time.sleep(0.05)
        batch = super().__call__(batch)
        rows = len(batch["id"])
        return batch | {"actor": np.full(rows, os.getpid()), "runs": np.full(rows, self.engine.stats().runs)}


def in_order(dataset, count):
    rows = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(count))
    return rows


def ragged_pictures_on_two_actors(folder):
    images = [np.ascontiguousarray(expected_images.photo()[: 300 - 7 * k, : 100 + 13 * k]) for k in range(24)]
    items = [{"id": k, "name": f"picture {k}", "image": image} for k, image in enumerate(images)]
    dataset = ray.data.from_items(items, override_num_blocks=12).map_batches(
        Witness, fn_constructor_args=["imagenet", folder], batch_size=2, compute=ray.data.ActorPoolStrategy(size=2)
    )
    rows = in_order(dataset, 24)
    for row, image in zip(rows, images):
        assert (row["name"], "image" in row) == (f"picture {row['id']}", False)
        np.testing.assert_allclose(row["tensor"], expected_images.imagenet(image), atol=1e-6, rtol=0, strict=True)
    # An engine per batch would never count past 2.
    runs = {actor: max(row["runs"] for row in rows if row["actor"] == actor) for actor in {r["actor"] for r in rows}}
    assert (len(runs), sum(runs.values())) == (2, 24), runs


def several_inputs_and_outputs():
    stages = [
        {"op": "crop_resize", "input": "frame", "boxes": "boxes", "height": 8, "width": 8, "name": "crops"},
        {"op": "cast", "input": "frame", "dtype": "float16", "name": "half"},
    ]
    both = pipeline(stages, ["crops", "half"], frame={"format": "rgb"}, boxes={"shape": ["k", 4]})
    frames = noise((12, 20, 30, 3), "uint8")
    # The first batch has one box in every row, the second none, and the rest a mix.
    counts = [1, 1, 1, 0, 0, 0, 0, 1, 2, 3, 2, 1]
    boxes = [[[k, b, k + 16, b + 16] for b in range(count)] for k, count in enumerate(counts)]
    items = [{"id": k, "image": frames[k], "boxes": boxes[k]} for k in range(12)]
    dataset = ray.data.from_items(items, override_num_blocks=4)
    columns = {"frame": "image", "half": "float16"}
    rows = in_order(map_pipeline(dataset, both, actors=2, columns=columns, keep_inputs=True, batch_size=3), 12)
    for row, frame, own in zip(rows, frames, boxes):
        assert_same(row["image"], frame)
        assert_same(row["float16"], frame.astype(np.float16))
        crops = np.reshape([cv2.resize(frame[y1:y2, x1:x2], (8, 8)) for x1, y1, x2, y2 in own], (-1, 8, 8, 3))
        np.testing.assert_allclose(row["crops"], crops, atol=expected_images.LEVEL * 255, rtol=0)
        assert row["crops"].shape == crops.shape


def encoded_rows_of_which_some_are_bad():
    files = [encoded(expected_images.photo()[: 300 - 7 * k], "JPEG") for k in range(12)]
    # The second batch has no good row.
    bad = {1, 3, 4, 5, 11}
    items = [{"id": k, "image": file[:100] if k in bad else file} for k, file in enumerate(files)]
    dataset = ray.data.from_items(items, override_num_blocks=4)
    rows = sorted(map_pipeline(dataset, "imagenet", batch_size=3, errors="skip").take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == sorted(set(range(12)) - bad)
    for row in rows:
        expected = expected_images.imagenet(np.asarray(Image.open(io.BytesIO(files[row["id"]]))))
        np.testing.assert_allclose(row["tensor"], expected, atol=1e-6, rtol=0, strict=True)


if __name__ == "__main__":
    require_isolation()
    with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryDirectory() as meeting:
        ray.init(num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=256 << 20, _temp_dir=logs)
        try:
            ragged_pictures_on_two_actors(meeting)
            several_inputs_and_outputs()
            encoded_rows_of_which_some_are_bad()
        finally:
            ray.shutdown()
    print("every row is right")
