"""The manuals and the examples of earlier releases still run. A manual's blocks carry their own assertions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import clflow
from tests.support.common import PHOTO
from tests.support.isolation import isolated

HERE = Path(__file__).parent
OLDER, PROGRAMS = HERE / "48ebd2a" / "programs", HERE / "3181290" / "programs"
RUNNER = HERE / "run_program.py"
STAGE_EXAMPLES = json.loads((OLDER / "stages.json").read_text(encoding="utf-8"))


@pytest.fixture
def folder(tmp_path):
    """Holds examples/, with the photo."""
    (examples := tmp_path / "examples").mkdir()
    for path in (PROGRAMS / "examples").iterdir():
        shutil.copy(path, examples / path.stem)
    shutil.copy(PHOTO, examples)
    return tmp_path


def python(folder, *words, within=()):
    paths = [str(Path(clflow.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [*within, sys.executable, *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def run(folder, *names, within=()):
    """Each release's program of each name. One that a release shares with the next is kept once."""
    paths = [[release / f"{name}.txt" for release in (OLDER, PROGRAMS)] for name in names]
    return python(folder, RUNNER, *(path for old, new in paths for path in [old] * old.exists() + [new]), within=within)


def test_the_python_blocks(folder):
    pages = ["readme", "cameras", "devices", "pipeline-files", "recipes", "streaming"]
    pages += ["importers", "multiplex", "vision-recipes", "warps"]
    printed = run(folder, *(f"{page}.py" for page in pages))
    assert printed.split()[:10] == list("0123456789")
    assert json.loads((folder / "trace.json").read_text())["traceEvents"]


def test_the_commands(folder):
    run(folder, "commands.sh")
    assert np.load(folder / "texture.npz")["texture"].shape == (300, 451, 4)
    assert np.load(folder / "batch.npy").shape == (2, 3, 224, 224)
    with Image.open(folder / "letterbox.png") as picture:
        assert picture.size == (640, 640)
    assert clflow.Pipeline.load(folder / "mine.json") == clflow.Pipeline.preset("letterbox")
    assert (folder / "crops.png").exists()
    assert clflow.Pipeline.load(folder / "pipeline.json").outputs == ("pixel_values",)
    assert "stages" in json.loads((folder / "pipeline.schema.json").read_text())["properties"]
    keys = {"index", "name", "platform", "driver", "kind", "memory_bytes", "compute_units", "problem", "default"}
    assert keys <= set(json.loads((folder / "devices.json").read_text())[0])


def test_video(folder):
    pytest.importorskip("av")
    run(folder, "write-clip.py", "video.sh", "command-line.py", "pictures.py")
    assert len(np.load(folder / "again.npy")) == 3
    assert len(np.load(folder / "tensors.npy", mmap_mode="r")) == 30
    assert len(list(folder.glob("frame???.png"))) == 3


@pytest.mark.parametrize("name", STAGE_EXAMPLES)
def test_a_stage_example(name, engine, tmp_path):
    example = STAGE_EXAMPLES[name]
    (path := tmp_path / "example.json").write_text(example["file"], encoding="utf-8")
    arrays = {key: np.array(values, dtype) for key, (dtype, values) in example["arrays"].items()}
    expected = arrays.pop("output")
    result = engine.run_sync(clflow.Pipeline.load(path, allow_kernels=True), arrays)
    np.testing.assert_array_equal(result["output"], expected, strict=True)


def test_the_texture_example(folder):
    python(folder, "examples/weight_textures.py", "-o", "features.npy")
    assert np.load(folder / "features.npy").shape == (1, 2, 298, 449)


@pytest.mark.heavy
def test_onnx_runtime(folder):
    python(folder, "examples/samples.py")
    run(folder, "recipes-onnx.py")
    lines = python(folder, "examples/video_onnx.py", "clip.mp4", "--model", "bright.onnx").splitlines()
    assert np.allclose(json.loads(lines[-1])["boxes"], [[542, 272, 590, 320]], atol=1)
    lines = python(folder, "examples/cameras_onnx.py", "clip.mp4", "--model", "bright.onnx").splitlines()
    assert np.allclose(json.loads(lines[-1])["boxes"], [[542, 272, 590, 320]], atol=1)


@pytest.mark.heavy
def test_pytorch(folder):
    run(folder, "recipes-torch.py", "cuda.py", "torchvision.py", "transformers.py")
    assert "(1, 3, 224, 224)" in python(folder, "examples/torch_loader.py", "examples/cat.jpg", "--workers", "0")


@pytest.mark.heavy
def test_ray(folder):
    run(folder, "recipes-ray.py", within=isolated())


def test_a_broken_program_is_noticed(tmp_path):
    (tmp_path / "broken.py.txt").write_text("import asyncio\nawait asyncio.sleep(0)\n1 / 0\n")
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        python(tmp_path, RUNNER, "broken.py.txt")
    (tmp_path / "broken.sh.txt").write_text("clflow show --no-such-flag\n")
    with pytest.raises(AssertionError, match="ended with 2"):
        python(tmp_path, RUNNER, "broken.sh.txt")
