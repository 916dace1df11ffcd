"""`clflow stream` on folders and archives."""

import csv
import io
import os
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import clflow
from clflow.cli.reading import data_sets
from clflow.cli.writing.progress import Tally
from tests.support import commands
from tests.support.commands import copier
from tests.support.common import assert_same, noise, pipeline
from tests.support.picture_files import encoded, heic, tar_of

cli = commands.cli
PICTURES = noise((6, 5, 7, 3), "uint8")
PNGS = [encoded(picture) for picture in PICTURES]
MEMBERS = {f"set/{at}.png": data for at, data in enumerate(PNGS)}


@pytest.fixture
def stream(cli, tmp_path):
    return lambda *arguments, **options: cli("stream", copier(tmp_path, format="rgb"), *arguments, **options)


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def zip_of(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def rows(path="rows.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return [(row["row"], row["index"], row["file"], row["error"]) for row in csv.DictReader(file)]


def test_a_folder_is_read_by_content_and_what_is_no_picture_is_named(cli, stream):
    mpo = encoded(PICTURES[2], "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    np.save(array := io.BytesIO(), PICTURES[3])
    write({"in/1": PNGS[0], "in/2.dat": PNGS[1], "in/3.mpo": mpo, "in/4": array.getvalue(), "in/deeper/5.png": PNGS[4]})
    write({"in/notes.txt": b"BMW and other cars, 2024", "in/P1": b"P1 is a place", "in/.DS_Store": b""})
    expected = np.stack([*PICTURES[:2], Image.open(io.BytesIO(mpo)), *PICTURES[3:5]])
    said = stream("in", "-o", "a.npy").err
    assert_same(np.load("a.npy"), expected[:4])
    assert "no picture or .npy file: in/notes.txt, in/P1" in said and "--recursive would read: in/deeper" in said
    assert "DS_Store" not in said
    cli("run", "copy.json", "in", "--recursive", "-o", "a.npy")
    assert_same(np.load("a.npy"), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="makes links and a FIFO")
def test_a_tree_with_a_loop_a_pipe_and_the_commands_own_output(stream):
    write({"in/b/10.png": PNGS[2], "in/b/9.png": PNGS[1], "in/a.png": PNGS[0], "in/c.png": PNGS[3]})
    os.symlink("..", "in/b/up")
    os.mkfifo("in/pipe.png")
    for _ in range(2):
        said = stream("in", "--recursive", "-o", "in/all.npy").err
        assert_same(np.load("in/all.npy"), PICTURES[:4])
    assert all(name in said for name in ("in/b/up", "in/pipe.png", "in/all.npy"))


@pytest.mark.parametrize("pack", [tar_of, lambda files: tar_of(files, "gz"), zip_of], ids=["tar", "tgz", "zip"])
def test_an_archive_is_known_by_its_content(stream, pack):
    members = {"set/0": PNGS[0], "set/0.cls": b"7", "__MACOSX/._1.png": b"junk"} | dict([*MEMBERS.items()][1:])
    write({"shard": pack(members)})
    said = stream("shard", "-o", "a.npy", "--manifest", "rows.csv").err
    assert_same(np.load("a.npy"), PICTURES)
    assert [row[2] for row in rows() if row[0]] == ["shard/set/0", *(f"shard/set/{at}.png" for at in range(1, 6))]
    assert "shard/set/0.cls" in said and "6 files" in said
    assert sorted(os.listdir()) == ["a.npy", "copy.json", "rows.csv", "shard"]


@pytest.mark.parametrize("where", [100, 600], ids=["in a header", "in a member"])
def test_a_tar_that_is_cut_short_gives_what_is_whole_and_then_says_so(stream, where):
    write({"a.tar": tar_of(MEMBERS)[: 3 * 1024 + where]})
    assert "error: a.tar" in stream("a.tar", "-o", "a.npy", status=2).err
    assert_same(np.load("a.npy"), PICTURES[:3])
    assert "the rest is lost" in stream("a.tar", "--errors", "skip").err


def test_a_lone_picture_is_never_taken_for_video_nor_motion_jpeg_for_a_picture(stream):
    pytest.importorskip("av")
    pytest.importorskip("pi_heif")
    grey, jpeg = np.full((64, 96), 77, "uint8"), encoded(PICTURES[0], "JPEG")
    write({"a.heic": heic(grey), "nameless": jpeg, "camera.dump": jpeg * 3})
    for name, expected in {"a.heic": np.dstack([grey] * 3), "nameless": np.asarray(Image.open("nameless"))}.items():
        assert "1 file" in stream(name, "-o", "a.npy").err
        assert_same(np.load("a.npy"), expected[None])
    assert data_sets.open_file("camera.dump") is None


@pytest.mark.parametrize("batch", [1, 2, 64])
def test_skipping_keeps_every_good_file_beside_its_name(stream, batch):
    bad = {"in/0.png": b"", "in/3.jpg": encoded(PICTURES[0], "JPEG")[:-30], "in/4.npy": b"\x93NUMPY", "in/9.png": b"x"}
    write(bad | {f"in/{name}.png": data for name, data in zip("125678", PNGS)} | {"in/2.txt": b"a label"})
    said = stream("in", "--errors", "skip", "--manifest", "rows.csv", "-o", "a.npz", "-o", "out/", "--batch", batch).err
    assert_same(np.load("a.npz")["output"], PICTURES)
    assert np.load("a.npz")["@index"].tolist() == [1, 2, 5, 6, 7, 8]
    assert_same(np.load("out/output_000005.npy"), PICTURES[2])
    assert [row for row in rows() if row[0]] == [(str(k), at, f"in/{at}.png", "") for k, at in enumerate("125678")]
    reasons = {name: reason for row, _, name, reason in rows() if not row}
    assert list(reasons) == ["in/0.png", "in/2.txt", "in/3.jpg", "in/4.npy", "in/9.png"]
    assert reasons["in/3.jpg"].startswith("the picture is damaged or cut short")
    assert all(said.count(name) == 1 for name in bad) and "6 files" in said and "4 skipped" in said


def test_without_skipping_the_first_bad_file_ends_it_after_the_good_ones_before(stream):
    write({"in/0.png": PNGS[0], "in/1.png": PNGS[1], "in/2.png": PNGS[2][:60], "in/3.png": PNGS[3], "in/4.png": b""})
    said = stream("in", "-o", "a.npy", "--manifest", "rows.csv", status=2).err
    assert "error: in/2.png: the picture is damaged" in said and "--errors skip" in said and "4.png" not in said
    assert_same(np.load("a.npy"), PICTURES[:2])
    assert len(rows()) == 2


def test_a_data_set_with_nothing_good_is_an_error_even_when_skipping(stream):
    write({"in/0.png": b"", "labels.zip": zip_of({"a.txt": b"a"})})
    for source in ("in", "labels.zip"):
        assert "holds no pictures" in stream(source, "--errors", "skip", status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="names that only Linux takes")
def test_a_files_name_stays_text_in_the_manifest(stream):
    names = ["-1/007", '-1/=HYPERLINK("x"),\n猫.png', os.fsdecode(b"-1/\xff.png")]
    write(dict(zip(names, PNGS)))
    stream("--manifest", "rows.csv", "--", "-1")
    assert [row[2] for row in rows()] == [f"./{names[0]}", f"./{names[1]}", "./-1/\\xff.png"]


def test_several_data_sets_beside_raw_frames(stream):
    write({"a.tar": tar_of(MEMBERS), "b/0.png": PNGS[5], "c/0.png": b"", "d.raw": PICTURES[:2].tobytes()})
    options = "--size", "7x5", "-n", 4, "-o", "{source}.npy", "--manifest", "{source}.csv"
    assert "1 of 4 sources failed: c" in stream("a.tar", "c", "b", "d.raw", *options, status=1).err
    for name, expected in {"a": PICTURES[:4], "b": PICTURES[5:], "d": PICTURES[:2]}.items():
        assert_same(np.load(f"{name}.npy"), expected)
    assert rows("b.csv") == [("0", "0", "b/0.png", "")]


def test_what_is_drawn_follows_from_the_seed_and_not_from_the_batch(cli):
    write({f"in/{at}.png": PNGS[0] for at in range(24)})
    pipeline([{"op": "flip", "axes": ["W"], "p": 0.5}], x={"format": "rgb"}).save("p.json")

    def flipped(command, *options):
        cli(command, "p.json", "in", "-o", "a.npy", *options)
        found = np.load("a.npy")
        are_flipped = (found == PICTURES[0, :, ::-1]).all(axis=(1, 2, 3))
        assert (are_flipped != (found == PICTURES[0]).all(axis=(1, 2, 3))).all()
        return are_flipped.tolist()

    assert flipped("stream", "--seed", 1) == flipped("stream", "--seed", 1, "--batch", 5) == flipped("run", "--seed", 1)
    assert flipped("stream", "--seed", 1) != flipped("stream", "--seed", 2)


def test_jpegs_reach_the_devices_decoder(cli, engine, monkeypatch, tmp_path):
    write({"in/a.jpg": (jpeg := encoded(PICTURES[0], "JPEG")), "a.tar": tar_of({"a.jpg": jpeg})})
    asked, expected = [], np.asarray(Image.open("in/a.jpg"))
    with clflow.Engine(engine.device, decode="device") as decoding:
        monkeypatch.setattr("clflow.engine.Engine", lambda **options: asked.append(options) or nullcontext(decoding))
        for command, source in [("stream", "in"), ("stream", "a.tar"), ("run", "in/a.jpg")]:
            cli(command, copier(tmp_path, format="rgb"), source, "--decode", "device", "--device", "any", "-o", "a.npy")
            assert_same(np.load("a.npy").squeeze(), expected)
        assert decoding.stats().decoded_on_device == 3
    assert [options["decode"] for options in asked] == ["device"] * 3


def test_clips_in_arrays_go_one_by_one_and_are_skipped_alike(cli, tmp_path):
    write({"in/1.npy": b"\x93NUMPY", "in/2.png": b""})
    for at in (0, 3):
        np.save(f"in/{at}.npy", PICTURES[at : at + 2])
    clips = copier(tmp_path, format="rgb", layout="THWC")
    cli("stream", clips, "in", "--errors", "skip", "-o", "a.npz", "--manifest", "rows.csv")
    assert_same(np.load("a.npz")["output"], np.stack([PICTURES[:2], PICTURES[3:5]]))
    assert [row[:2] for row in rows()] == [("0", "0"), ("", "1"), ("", "2"), ("1", "3")]
    assert rows()[1][3].startswith("its .npy header is damaged")


def test_state_is_carried_from_file_to_file_past_a_bad_one(cli):
    write(MEMBERS | {"set/2.png": b"", "b.csv": b"xn,yn,wn,hn\n0,0,1,1"})
    inputs = {"x": {"format": "rgb"}, "b": {}, "before": {"dtype": "uint8", "initial": 0}}
    stages = [
        {"op": "map", "input": "x", "expression": "max(x, before)", "name": "peak"},
        {"op": "crop_resize", "boxes": "b", "height": 5, "width": 7},
    ]
    clflow.Pipeline.load({"inputs": inputs, "stages": stages, "state": {"before": "peak"}}).save("p.json")
    cli("stream", "p.json", "set", "b=b.csv", "--errors", "skip", "-o", "a.npy")
    assert_same(np.load("a.npy")[:, 0], np.maximum.accumulate(np.delete(PICTURES, 2, 0)))
    cli("run", "p.json", "set/0.png", "b.csv", "-o", "a.npy")
    assert_same(np.load("a.npy"), PICTURES[:1])


def test_progress_has_a_total(cli):
    write(MEMBERS | {"a.zip": zip_of(MEMBERS)})
    archive = data_sets.open_file("a.zip")
    next(iter(archive.entries))
    assert Tally([data_sets.folder("set")], frames=1).describe(0) == "1 of 6 files, 0 skipped"
    assert Tally([archive], frames=1).describe(0) == "1 of about 6 files, 0 skipped"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.tar", "--manifest", "a.tar"], "overwrite the source"),
        (["a.tar", "--manifest", "a.npy", "-o", "a.npy"], "the same file"),
        (["a.tar", "--manifest", "no/a.csv"], "a folder that exists"),
        (["a.tar", "a.tar", "--manifest", "a.csv"], "put {source} in the name"),
        (["-", "--size", "2x2", "--manifest", "a.csv"], "gives frames"),
    ],
    ids=range(5),
)
def test_a_manifest_that_cannot_work_is_refused_at_once(stream, arguments, cause):
    write({"a.tar": tar_of(MEMBERS)})
    assert cause in stream(*arguments, status=2).err
