"""The commands other than `stream`, and how they fail."""

import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import clflow
from tests.support import commands
from tests.support.commands import copier, process
from tests.support.common import PHOTO, ROOT, assert_same, noise

cli = commands.cli
CAT = np.asarray(Image.open(PHOTO))
NORMALIZE = {"op": "normalize", "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def written(stages, outputs=None, **inputs):
    with open("p.json", "w") as file:
        json.dump({"inputs": inputs or {"x": {}}, "stages": stages, "outputs": outputs}, file)
    return "p.json"


def test_the_photo_becomes_a_texture(tmp_path):
    with process("run", "mobile_gpu_input", "examples/cat.jpg", "-o", tmp_path / "texture.npz") as child:
        out, err = child.communicate()
    assert (child.returncode, out) == (0, b""), err
    mean, std = (np.array(NORMALIZE[field], "float32") for field in ("mean", "std"))
    expected = np.dstack([(CAT * np.float32(1 / 255) - mean) / std, np.zeros(CAT.shape[:2])]).astype("float16")
    assert_same(np.load(tmp_path / "texture.npz")["texture"], expected)


def test_an_array_from_a_pipe_to_a_pipe(tmp_path):
    array, file = noise((3, 5)), io.BytesIO()
    np.save(file, array)
    with process("run", copier(tmp_path), "-", "-o", "-") as child:
        assert child.communicate(file.getvalue())[0] == array.tobytes()


def test_without_an_output_it_sums_up(cli, tmp_path):
    np.save("a.npy", np.array([[1, 2, np.nan], [np.inf, 6, -1]], "float32"))
    outcome = cli("run", copier(tmp_path, layout="HW"), "a.npy")
    assert outcome.out == "output: float32[2, 3] HW, from -1 to 6, mean 2, 2 not finite\n"


def test_pictures_of_different_sizes_are_a_batch(cli):
    Image.fromarray(CAT[:200, :90]).save("b.png")
    resize = written([{"op": "resize", "height": 8, "width": 9, "convention": "pillow"}], x={"format": "rgb"})
    assert "uint8[2, 8, 9, 3] NHWC" in cli("run", resize, PHOTO, "b.png", "-o", "a.npy", "-o", "a.png").err
    expected = [np.asarray(Image.fromarray(each).resize((9, 8), Image.BILINEAR)) for each in (CAT, CAT[:200, :90])]
    assert abs(np.load("a.npy").astype(int) - expected).max() <= 1
    assert_same(np.asarray(Image.open("a.png")), np.hstack(np.load("a.npy")))


def test_each_output_goes_where_it_is_sent(cli):
    array = noise((3, 5))
    np.save("a.npy", array)
    stages = [{"op": "flip", "axes": [0], "name": "file"}, {"op": "transpose", "name": "../up"}]
    two = written(stages, ["file", "../up"])
    cli("run", two, "a.npy", "-o", "all.npz", "-o", "file=one.npy", "-o", "out")
    assert_same(np.load("all.npz")["file"], array[::-1])
    assert_same(np.load("one.npy"), array[::-1])
    assert sorted(os.listdir("out")) == ["%2E.%2Fup.npy", "file.npy"]
    assert_same(np.load("out/%2E.%2Fup.npy"), array[::-1].T)
    assert "-o file=x.npy" in cli("run", two, "a.npy", "-o", "x.npy", status=2).err


@pytest.mark.parametrize(
    "stages",
    [
        [NORMALIZE, {"op": "cast", "dtype": "float16"}, {"op": "to_image"}],
        [{"op": "convert_color", "to": "bgr"}, {"op": "to_layout", "layout": "NC4HW4"}],
        [
            {"op": "normalize", "scale": 1 / 255},
            {"op": "quantize", "scale": 1 / 255, "zero_point": -128, "dtype": "int8"},
        ],
        [NORMALIZE, {"op": "to_layout", "layout": "CWH"}],
    ],
)
def test_a_picture_of_a_result_shows_the_photo_again(cli, stages):
    cli("run", written(stages, x={"format": "rgb", "dtype": "uint8"}), PHOTO, "-o", "a.png", "-o", "a.jpg")
    assert_same(np.asarray(Image.open("a.png")), CAT)
    assert abs(np.asarray(Image.open("a.jpg"), float) - CAT).mean() < 3


def test_a_picture_of_other_tensors_is_a_stretched_grid(cli, tmp_path):
    planes = np.arange(5, dtype="float32").reshape(5, 1, 1).repeat(2, 1).repeat(3, 2) * 1000 - 1000
    np.save("a.npy", planes)
    cli("run", copier(tmp_path, layout="CHW"), "a.npy", "-o", "a.png")
    assert_same(np.asarray(Image.open("a.png")), np.uint8([[0, 64, 128], [191, 255, 0]]).repeat(2, 0).repeat(3, 1))

    np.savez("w.npz", weights=np.arange(5, dtype="float32").reshape(5, 1, 1, 1) * -1, bias=np.float32([0, 1, 0, 1, 1]))
    cli("run", "conv_weights", "w.npz", "-o", "filter=f.png", "-o", "bias_image=b.png")
    assert np.asarray(Image.open("f.png")).tolist() == [[255, 191, 128], [64, 0, 0]]
    assert np.asarray(Image.open("b.png")).tolist() == [[0, 255, 0, 255, 255]]


def test_a_failure_while_writing_leaves_every_old_file_whole(cli, tmp_path):
    np.save("empty.npy", np.ones((0, 3)))
    for name in ("a.npz", "a.png"):
        (tmp_path / name).write_text("old")
    assert "a picture shows" in cli("run", copier(tmp_path), "empty.npy", "-o", "a.npz", "-o", "a.png", status=2).err
    assert [(tmp_path / name).read_text() for name in ("a.npz", "a.png")] == ["old", "old"]
    assert sorted(os.listdir()) == ["a.npz", "a.png", "copy.json", "empty.npy"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["run", "imagnet", PHOTO], 2, "did you mean 'imagenet'"),
        (["run", "absent.json", PHOTO], 2, "absent.json"),
        (["run", PHOTO, "imagenet"], 2, "cat.jpg"),
        (["run", "imagenet"], 2, "input 'image' is missing"),
        (["run", "imagenet", "absent.jpg"], 2, "absent.jpg: No such file"),
        (["run", "imagenet", "floats.npy"], 2, "expected dtype uint8"),
        (["run", "imagenet", PHOTO, "-o", "a.txt"], 2, "must end in"),
        (["run", "imagenet", PHOTO, "-o", "no/a.npy"], 2, "no folder no"),
        (["run", "imagenet", PHOTO, "-o", "tensr=a.npy"], 2, "did you mean 'tensor'"),
        (["run", "imagenet", PHOTO, "--device", "no such device"], 1, "no OpenCL device matches"),
        (["run", "imagenet", PHOTO, "--bogus"], 2, "--bogus"),
        (["explain", "camera_nv12"], 2, "--shape frame=1620x1920"),
        (["explain", "imagenet", "--shape", "10xten"], 2, "not a shape"),
        (["explain", "imagenet", "--shape", "9999999x9999999x3"], 2, "limit"),
        (["check", "imagenet", "--shape", "10x10x5"], 2, "3 channels"),
        (["check", "imagenet", PHOTO, "floats.npy"], 2, "expected dtype uint8"),
        (["check", "imagenet", PHOTO, "--shape", "1x1x3"], 2, "given already"),
    ],
)
def test_errors_are_a_few_plain_lines(cli, arguments, status, cause):
    np.save("floats.npy", noise((4, 4, 3)))
    outcome = cli(*arguments, status=status)
    assert cause in outcome.err
    assert outcome.out == ""
    assert len(outcome.err.splitlines()) <= 4


def test_values_written_out_as_inputs(cli):
    np.save("a.npy", x := noise((2, 3), "uint8"))
    above = written([{"op": "map", "expression": "x > threshold"}], x={}, threshold={})
    for given, expected in [("30", x > 30), ("1.275e2", x > 127.5), ("[0, 100, 200]", x > [0, 100, 200])]:
        cli("run", above, "a.npy", f"threshold={given}", "-o", "b.npy")
        assert_same(np.load("b.npy"), expected)
    os.mkdir("in")
    np.save("in/a.npy", x)
    cli("stream", above, "in", "threshold=30", "-o", "b.npy")
    assert_same(np.load("b.npy"), (x > 30)[None])
    assert "bool[2, 3]" in cli("check", above, "a.npy", "threshold=30").out
    assert "decimal point" in cli("run", above, "a.npy", "threshold=0,5", status=2).err
    assert "threshold=NUMBER" in cli("run", above, "a.npy", status=2).err


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "imagenet", "floats.npy"], "save the array as uint8"),
        (["run", "imagenet", "deep.npy"], "high bytes as uint8, or give the picture's file"),
        (["run", "imagenet", "planes.npy"], "layout as CHW"),
        (["run", "imagenet", "grey.npy"], "give it as a picture file"),
        (["run", "copy.json", "grey.npy", "tall.npy"], "clflow stream"),
        (["check", "camera_nv12", "--shape", "9x7"], "with --size"),
        (["import", "some/model"], "hf download"),
    ],
    ids=range(7),
)
def test_errors_advise_no_python(cli, tmp_path, arguments, advice):
    copier(tmp_path)
    np.save("floats.npy", noise((4, 4, 3)))
    np.save("deep.npy", noise((4, 4, 3), "uint16"))
    for name, shape in {"planes": (3, 8, 8), "grey": (8, 8), "tall": (9, 8)}.items():
        np.save(name, noise(shape, "uint8"))
    said = cli(*arguments, status=2).err
    assert advice in said
    assert not re.search(r"numpy|PIL|clflow\.|=(True|False)|astype|\w\(", said)


def test_kernels_need_leave(cli):
    source = "kernel void twice(global const float *a, global float *b) { int i = get_global_id(0); b[i] = 2 * a[i]; }"
    output = {"dtype": "float32", "shape": [3]}
    stage = {
        "op": "kernel",
        "source": source,
        "function": "twice",
        "inputs": ["x"],
        "output": output,
        "global_size": [3],
    }
    np.save("a.npy", np.float32([1, 2, 3]))
    assert "trust it, pass --allow-kernels" in cli("run", written([stage]), "a.npy", status=2).err
    cli("run", "p.json", "a.npy", "--allow-kernels", "-o", "b.npy")
    assert np.load("b.npy").tolist() == [2, 4, 6]


def test_explain(cli):
    # For a JPEG, a GPU's plan would also have the decoder's kernels.
    Image.open(PHOTO).save("a.png")
    text = cli("explain", "mobile_gpu_input", "a.png").out
    assert all(words in text for words in ("1 kernel,", "normalize", "cast", "to_image", "uint8[300, 451, 3]"))
    assert "3 kernels," in cli("explain", "mobile_gpu_input", "--shape", "image=4,5,3", "--no-fuse").out

    chart = cli("explain", "conv_weights", "--shape", "8x3x3x3", "--shape", "8", "--format", "mermaid").out
    assert chart.startswith("flowchart TD\n")
    nodes, edges = re.findall(r"^ +(\w+)[(\[]", chart, re.M), re.findall(r"(\w+) --> (\w+)", chart)
    assert {end for edge in edges for end in edge} == set(nodes)
    for at in "01":
        reached = {f"in{at}"}
        for start, end in edges:
            reached |= {end} if start in reached else set()
        assert {node for node in reached if node.startswith("out")} == {f"out{at}"}


def test_check(cli):
    assert cli("check", "imagenet").out == "imagenet is valid: 4 stages, from image to tensor\n"
    assert "crops: float32[2, 3, 224, 224] NCHW" in cli("check", "detector_crops", PHOTO, "--shape", "2x4").out
    wrong = written([{"op": "to_image"}], x={"dtype": "int32", "layout": "NCHW"})
    assert re.search(r"p\.json.*stage 0 \(to_image\).*int32", cli("check", wrong, status=2).err)


def test_show_and_schema(cli):
    listed = [line.split()[0] for line in cli("show").out.splitlines()]
    assert listed == sorted(path.stem for path in (ROOT / "pipelines").glob("*.json") if "." not in path.stem)
    shown = json.loads(cli("show", "pyramid").out)
    assert clflow.Pipeline.load(shown) == clflow.Pipeline.preset("pyramid")
    pytest.importorskip("jsonschema").validate(shown, json.loads(cli("schema").out))


# Where Python does not fall back to UTF-8 by itself.
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.parametrize("locale", [ASCII_LOCALE, {"PYTHONIOENCODING": "cp1252"}], ids=["ascii", "windows"])
def test_text_is_utf8_in_any_locale(tmp_path, locale):
    stages = [{"op": "flip", "axes": [0], "name": "größe_猫"}]
    pipeline = clflow.Pipeline.load({"description": "a → b", "inputs": {"x": {"shape": [2]}}, "stages": stages})
    pipeline.save(tmp_path / "p.json")

    def printed(command):
        with process(command, tmp_path / "p.json", env=os.environ | locale) as child:
            out, err = child.communicate()
        assert child.returncode == 0, err
        return out.decode("utf-8")

    assert clflow.Pipeline.load(json.loads(printed("show"))) == pipeline
    assert "größe_猫: float32[2]" in printed("check")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always Unicode")
def test_an_output_whose_name_the_locale_cannot_spell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", [1, 2])
    files = tmp_path / written([{"op": "flip", "axes": [0], "name": "猫"}]), tmp_path / "a.npy"
    with process("run", *files, "-o", tmp_path / "out", env=os.environ | ASCII_LOCALE) as child:
        assert child.wait() == 0, child.stderr.read()
    assert np.load("out/%E7%8C%AB.npy").tolist() == [2, 1]


def test_devices(cli, engine, monkeypatch):
    assert re.search(rf"^\* \d+: {re.escape(engine.device.name)}$", cli("devices").out, re.M)
    assert [each["name"] for each in json.loads(cli("devices", "--json").out) if each["default"]] == [
        engine.device.name
    ]
    monkeypatch.setenv("CLFLOW_DEVICE", "no such device")
    outcome = cli("devices", status=1)
    assert (engine.device.name in outcome.out, "CLFLOW_DEVICE" in outcome.err) == (True, True)


def test_help_loads_no_device_picture_or_video_library():
    command = [sys.executable, "-X", "importtime", "-m", "clflow", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert {"run", "stream", "explain", "check", "show", "schema", "devices"} <= set(done.stdout.split())
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pyopencl", "PIL", "av"}
