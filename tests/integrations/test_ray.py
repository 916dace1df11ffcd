"""The Ray Data step: called directly on batches as Ray makes them, and on a real local cluster."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import clflow
from clflow.integrations.ray import PipelineStep
from tests.support import clips
from tests.support.common import ROOT, assert_same, noise, pipeline
from tests.support.isolation import isolated
from tests.support.picture_files import encoded

TO_NCHW = pipeline([{"op": "to_layout", "layout": "NCHW", "name": "tensor"}], image={"format": "rgb"})


def ragged(cells):
    column = np.empty(len(cells), object)
    for at, cell in enumerate(cells):
        column[at] = cell
    return column


@pytest.fixture(scope="module")
def step():
    return PipelineStep(TO_NCHW)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_uniform_column_gives_one_array_and_others_pass_through(step, rows):
    images, labels = noise((rows, 5, 7, 3), "uint8"), np.arange(rows)
    images.flags.writeable = False
    batch = step({"image": images, "label": labels})
    assert list(batch) == ["label", "tensor"]
    assert batch["label"] is labels
    assert_same(batch["tensor"], images.transpose(0, 3, 1, 2))


def test_results_of_different_sizes_give_a_ragged_column(step):
    images = [noise((height, 7, 3), "uint8", height) for height in (1, 5, 6)]
    tensors = step({"image": ragged(images)})["tensor"]
    assert tensors.shape == (3,)
    for tensor, image in zip(tensors, images):
        assert_same(tensor, image.transpose(2, 0, 1))


def test_rows_with_their_own_batch_axis_keep_it(step):
    clips = [noise((frames, 5, 7, 3), "uint8", frames) for frames in (1, 2)]
    for tensor, clip in zip(step({"image": ragged(clips)})["tensor"], clips, strict=True):
        assert_same(tensor, clip.transpose(0, 3, 1, 2))


def test_rows_stand_for_the_batch_axis_of_a_layout():
    step = PipelineStep(pipeline([{"op": "to_layout", "layout": "NCHW"}], x={"layout": "NHWC"}), keep_inputs=True)
    x = noise((3, 5, 7, 3), "uint8")
    batch = step({"x": x})
    assert batch["x"] is x
    assert_same(batch["output"], x.transpose(0, 3, 1, 2))


def test_no_rows_give_no_rows(step):
    assert len(step({"image": np.empty((0, 5, 7, 3), np.uint8)})["tensor"]) == 0


def planes(picture):
    image = Image.open(io.BytesIO(picture)) if isinstance(picture, bytes) else picture
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def test_pictures_are_read_as_a_run_reads_them(step):
    rgb = noise((5, 7, 3), "uint8")
    images, file = [Image.fromarray(rgb).convert(mode) for mode in ("YCbCr", "P", "L")], encoded(rgb, "JPEG")
    tensors = step({"image": ragged([*images, file, {"bytes": file, "path": None}])})["tensor"]
    assert_same(tensors, np.stack([*map(planes, [*images, file, file])]))


def test_sizes_may_change_from_batch_to_batch(step):
    for heights in [(5, 5), (5, 5), (6, 6), (5, 6), (6, 6), (6, 6)]:
        files = [encoded(noise((height, 7, 3), "uint8", at)) for at, height in enumerate(heights)]
        for tensor, file in zip(step({"image": ragged(files)})["tensor"], files, strict=True):
            assert_same(tensor, planes(file))


def test_a_row_is_never_padded_to_its_neighbour():
    step = PipelineStep(pipeline([{"op": "pad_to", "match": "largest"}], x={"layout": "HW"}))
    for heights in [(2, 2), (2, 3)]:
        rows = [noise((height, 4), "uint8") for height in heights]
        assert [row.shape for row in step({"x": ragged(rows)})["output"]] == [row.shape for row in rows]


def test_bad_rows_are_skipped_with_their_other_columns(caplog):
    step, good = PipelineStep(TO_NCHW, errors="skip"), [encoded(noise((5, 7, 3), "uint8", at)) for at in range(2)]
    for cells in [[b"", good[0], b"no picture", good[1]]] * 2 + [[None, good[0], good[1][:40], good[1]]]:
        batch = step({"image": ragged(cells), "label": np.arange(4)})
        assert batch["label"].tolist() == [1, 3]
        assert_same(batch["tensor"], np.stack([*map(planes, good)]))
    assert [record.args[0] for record in caplog.records] == [0, 2] * 3
    assert [len(column) for column in step({"image": ragged([b""]), "label": np.arange(1)}).values()] == [0, 0]
    with pytest.raises(clflow.InputError, match="'raise' or 'skip'"):
        PipelineStep(TO_NCHW, errors="ignore")


def test_bytes_are_videos_to_an_input_with_frames(tmp_path):
    pytest.importorskip("av")
    paths = [clips.encode(tmp_path / f"{count}.mp4", [(32, 48)] * count) for count in (2, 3)]
    step = PipelineStep(pipeline([{"op": "flip", "axes": "T"}], video={"format": "rgb", "layout": "THWC"}))
    for frames, path in zip(step({"video": ragged([*map(Path.read_bytes, paths)])})["output"], paths, strict=True):
        assert_same(frames, np.stack(clips.decoded(path, "rgb24")[::-1]))
    with pytest.raises(clflow.InputError, match="frames of one clip"):
        step({"video": noise((2, 32, 48, 3), "uint8")})


def test_mistakes_are_named(step):
    images = noise((2, 5, 7, 3), "uint8")
    with pytest.raises(clflow.InputError, match="no column 'image' among picture"):
        step({"picture": images})
    with pytest.raises(clflow.InputError, match="overwrite the column 'tensor'"):
        step({"image": images, "tensor": images})
    with pytest.raises(clflow.InputError, match=r"item 1 of the batch: .*'image'"):
        step({"image": ragged([images[0], images[1, :, :, :2]])})
    with pytest.raises(clflow.PipelineError, match=r"no input or output 'tensr'.*tensor"):
        PipelineStep(TO_NCHW, columns={"tensr": "pixels"})
    with pytest.raises(clflow.PipelineError, match="two outputs share a column"):
        PipelineStep("conv_weights", columns={"filter": "bias_image"})
    assert_same(step({"image": images})["tensor"], images.transpose(0, 3, 1, 2))


@pytest.mark.heavy
def test_on_a_local_cluster_with_two_actors():
    done = subprocess.run(
        isolated(sys.executable, "-m", "tests.support.ray_cluster"), cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
    assert "every row is right" in done.stdout


def test_a_row_with_no_window_never_gets_its_neighbours():
    own = PipelineStep(pipeline([{"op": "windows", "size": 4, "edge": "drop"}], x={"format": "rgb"}))
    own({"x": noise((2, 4, 4, 3), "uint8")})
    found = own({"x": ragged([noise((4, 8, 3), "uint8"), noise((2, 2, 3), "uint8")])})
    assert [len(cell) for cell in found["output"]] == [2, 0]


def test_state_needs_no_column():
    stages = [{"op": "map", "input": "x", "expression": "x + total", "name": "sum"}]
    described = clflow.Pipeline.load(
        {"inputs": {"x": {}, "total": {"initial": 5}}, "stages": stages, "state": {"total": "sum"}}
    )
    rows = noise((2, 3))
    assert_same(PipelineStep(described)({"x": rows})["sum"], rows + 5)
