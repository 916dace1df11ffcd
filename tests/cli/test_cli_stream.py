"""`clflow stream`: its sources, its sinks, and how it ends."""

import contextlib
import json
import os
import platform
import signal
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.support import clips, commands, rtsp
from tests.support.commands import copier, process, wait_until
from tests.support.common import assert_same, noise

cv2 = pytest.importorskip("cv2")
cli = commands.cli
posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
SIZE = (126, 202)
ON_X86 = platform.machine().lower() in ("x86_64", "amd64")


def encode(*arguments, **settings):
    pytest.importorskip("av")
    return clips.encode(*arguments, **settings)


def assert_opencv_chain(found, planes):
    expected = np.stack([clips.letterboxed(cv2.cvtColor(each, cv2.COLOR_YUV2RGB_I420)) for each in planes])
    if ON_X86:
        assert_same(found, expected.astype("float16"))
    else:
        np.testing.assert_allclose(found, expected, atol=1.2 / 255)


@pytest.fixture
def rgb(tmp_path):
    """A pipeline file from NV12 to RGB."""
    path = tmp_path / "rgb.json"
    path.write_text(json.dumps({"inputs": {"x": {"format": "nv12"}}, "stages": [{"op": "convert_color", "to": "rgb"}]}))
    return path


def raw_frames(count, height=4, width=6):
    frames = noise((count, height * 3 // 2, width), "uint8")
    return frames, np.stack([cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12) for frame in frames])


def test_bt601_h264_equals_the_opencv_chain(cli, tmp_path):
    clip = encode(tmp_path / "a.mp4", [SIZE] * 8)
    outcome = cli("stream", "camera_nv12", clip, "-o", "a.npy", "-o", "a.npz")
    assert_opencv_chain(np.load("a.npy"), clips.decoded(clip))
    assert_same(np.load("a.npz")["tensor"], np.load("a.npy"))
    assert outcome.out == ""
    assert all(words in outcome.err for words in ("8 frames", "fps", "0 dropped"))


@pytest.mark.parametrize("full", [False, True])
def test_bt709_gets_its_own_matrix_unless_overridden(cli, tmp_path, rgb, full):
    clip = encode(tmp_path / "a.mkv", [SIZE] * 2, colorspace=clips.BT709, full=full)
    cli("stream", rgb, clip, "-o", "own.npy")
    cli("stream", rgb, clip, "-o", "forced.npy", "--matrix", "BT601", "--range", "limited")
    for own, forced, planes in zip(np.load("own.npy"), np.load("forced.npy"), clips.decoded(clip), strict=True):
        assert abs(own - clips.rgb_by_formula(planes, 0.2126, 0.0722, full)).max() < 0.51
        assert_same(forced, cv2.cvtColor(planes, cv2.COLOR_YUV2RGB_I420))
        assert abs(own.astype(int) - forced).max() > 3


def test_matrix_and_range_are_spelled_as_in_python(cli, rgb):
    frames, _ = raw_frames(1)
    frames.tofile("a.yuv")
    raw = "stream", rgb, "a.yuv", "-s", "6x4", "--pix-fmt", "yuv420p", "-o", "a.npy"
    cli(*raw, "--matrix", "Rec709", "--range", "Full")
    assert abs(np.load("a.npy")[0] - clips.rgb_by_formula(frames[0], 0.2126, 0.0722, True)).max() < 0.51
    cli(*raw, "--matrix", "auto", "--range", "auto")
    assert_same(np.load("a.npy")[0], cv2.cvtColor(frames[0], cv2.COLOR_YUV2RGB_I420))
    assert "colour matrix is 'nonsense'" in cli("stream", rgb, clips.PHOTO, "--matrix", "nonsense", status=2).err


def test_a_cut_file_gives_its_frames_and_then_the_cause(cli, tmp_path, rgb):
    clip = clips.cut(encode(tmp_path / "a.mkv", [SIZE] * 20), 12, 0.5)
    assert "a.mkv: the file is cut short" in cli("stream", rgb, clip, "-o", "a.npy", status=2).err
    assert len(np.load("a.npy")) == 12
    clip = clips.cut(encode(tmp_path / "a.avi", [SIZE] * 30, codec="mpeg4"), 12, 0)
    assert "clflow: warning: a.avi: it may be cut short" in cli("stream", rgb, clip.name).err


def test_a_video_is_upright_unless_asked_for_as_stored(cli, tmp_path, rgb):
    clip = clips.displayed(encode(tmp_path / "a.mp4", [SIZE] * 2), 0, 1, -1, 0)
    cli("stream", rgb, clip, "--no-upright", "-o", "stored.npy")
    assert "warning" not in cli("stream", rgb, clip, "-o", "upright.npy").err
    assert_same(np.load("upright.npy"), np.rot90(np.load("stored.npy"), -1, (1, 2)))


def test_frames_are_chosen_by_time(cli, tmp_path, rgb):
    clip = encode(tmp_path / "a.mp4", [SIZE] * 30)
    cli("stream", rgb, clip, "--fps", 5, "--start", 0.2, "--end", 0.8, "--hardware", "-o", "a.npy")
    assert_same(np.load("a.npy"), [cv2.cvtColor(each, cv2.COLOR_YUV2RGB_I420) for each in clips.decoded(clip)[5:20:5]])
    assert "by their times" in cli("stream", rgb, clips.PHOTO, "--fps", 5, status=2).err


def test_run_takes_a_video_as_a_clip_for_an_input_with_an_axis_t(cli, tmp_path):
    clip, copy = encode(tmp_path / "a.mp4", [SIZE] * 9), copier(tmp_path, format="rgb", layout="THWC")
    cli("run", copy, clip, "--frames", 3, "-o", "a.npy")
    np.testing.assert_allclose(np.load("a.npy"), clips.decoded(clip, "rgb24")[::4], atol=0 if ON_X86 else 3)
    assert "[3, 126, 202, 3]" in cli("check", copy, "a.npy").out
    assert "[9, 126, 202, 3]" in cli("check", copy, clip).out
    assert "no input has an axis T" in cli("run", "imagenet", clip, "--frames", 3, status=2).err


def test_damaged_frames_are_an_error_or_are_skipped_and_counted(cli, tmp_path, rgb):
    clip = encode(tmp_path / "a.mp4", [SIZE] * 15)
    whole, (packet, at) = clips.decoded(clip), clips.packets(clip)[7]
    clip.write_bytes(clip.read_bytes()[:at] + b"\xff" * len(packet) + clip.read_bytes()[at + len(packet) :])
    said = cli("stream", rgb, clip, status=2).err
    assert "; --errors skip" in said
    assert "3 skipped" in cli("stream", rgb, clip, "--errors", "skip", "-o", "a.npy").err
    assert_same(np.load("a.npy"), [cv2.cvtColor(each, cv2.COLOR_YUV2RGB_I420) for each in whole[:7] + whole[10:]])


def test_a_size_change_midway(cli, tmp_path, rgb):
    clip = encode(tmp_path / "a.h264", [SIZE] * 3 + [(180, 100)] * 2)
    planes = clips.decoded(clip)
    assert [each.shape[1] for each in planes] == [202] * 3 + [100] * 2
    cli("stream", "camera_nv12", clip, "-o", "a.npy")
    assert_opencv_chain(np.load("a.npy"), planes)

    expected = [cv2.cvtColor(each, cv2.COLOR_YUV2RGB_I420) for each in planes]
    cli("stream", rgb, clip, "-o", "a.npz")
    with np.load("a.npz") as archive:
        assert archive.files == ["output", "output@3"]
        assert_same(archive["output"], expected[:3])
        assert_same(archive["output@3"], expected[3:])
    assert ".npz file or a folder" in cli("stream", rgb, clip, "-o", "b.npy", status=2).err
    assert_same(np.load("b.npy"), expected[:3])


def test_video_goes_through_an_rgb_pipeline_in_one_kernel(cli, tmp_path, engine):
    clip, before = encode(tmp_path / "a.mp4", [SIZE] * 5), engine.stats().kernel_launches
    cli("stream", "letterbox", clip, "-o", "a.npy", "--frames", 3)
    expected = np.stack([clips.letterboxed(each) for each in clips.decoded(clip, "rgb24")[:3]])
    np.testing.assert_allclose(np.load("a.npy"), expected, atol=0 if ON_X86 else 4 / 255)
    # A plan for any size makes its resize tables in a launch of their own.
    assert engine.stats().kernel_launches - before <= 3 * 2


def test_yuv_is_brought_to_the_declared_channels_dtype_layout_and_size(cli, tmp_path):
    frames, expected = raw_frames(2)
    frames.tofile("a.yuv")
    copy = copier(tmp_path, format="bgr", dtype="float32", layout="NCHW", shape=[1, 3, 4, 6])
    cli("stream", copy, "a.yuv", "--size", "6x4", "--pixel-format", "nv12", "-o", "a.npy")
    assert_same(np.load("a.npy"), expected[:, None, :, :, ::-1].transpose(0, 1, 4, 2, 3).astype("float32"))
    assert "6 high and 4 wide" in cli("stream", copy, "a.yuv", "-s", "4x6", "--pix-fmt", "nv12", status=2).err


def test_ten_bits_go_in_from_a_video_or_raw(cli, tmp_path, rgb):
    clip = encode(tmp_path / "a.mp4", [SIZE] * 2, format="yuv444p10le")
    cli("stream", rgb, clip, "-o", "a.npy")
    assert abs(np.load("a.npy")[0] - np.asarray(Image.open(clips.PHOTO).resize(SIZE[::-1]), float)).mean() < 5
    with pytest.importorskip("av").open(clip) as container:
        planes = [np.frombuffer(plane, "<u2") for frame in container.decode() for plane in frame.planes]
    np.stack([plane.reshape(SIZE[0], -1)[:, : SIZE[1]] for plane in planes]).tofile("a.yuv")
    cli("stream", rgb, "a.yuv", "--size", "202x126", "--pixel-format", "yuv444p10le", "-o", "raw.npy")
    assert_same(np.load("raw.npy"), np.load("a.npy"))


def test_a_folder_in_natural_order_to_every_kind_of_file(cli, tmp_path):
    os.mkdir("in")
    pictures = noise((4, 5, 7, 3), "uint8")
    for name, picture in zip(["a1.png", "A2.PNG", "a10.bmp", "b.png"], pictures):
        Image.fromarray(picture).save(f"in/{name}")
    for junk in ("notes.txt", "._a1.png"):
        (tmp_path / "in" / junk).write_text("not a picture")
    copy = copier(tmp_path, format="rgb")
    cli("stream", copy, "in", "-o", "out/", "-o", "p%02d.png", "-o", "a.raw", "-o", "a.npy")
    assert sorted(os.listdir("out")) == [f"output_00000{at}.npy" for at in range(4)]
    assert_same(np.stack([np.load(f"out/output_00000{at}.npy") for at in range(4)]), pictures)
    assert_same(np.stack([Image.open(f"p0{at}.png") for at in range(4)]), pictures)
    assert (tmp_path / "a.raw").read_bytes() == pictures.tobytes()

    (tmp_path / "in" / "a10.bmp").write_bytes(b"BM broken")
    assert "a10.bmp" in cli("stream", copy, "in", "-o", "a.npz", status=2).err
    assert_same(np.load("a.npz")["output"], pictures[:2])


def test_several_outputs_and_a_fixed_input(cli, tmp_path):
    stages = [
        {"op": "convert_color", "input": "frame", "to": "rgb", "name": "rgb"},
        {"op": "crop_resize", "boxes": "boxes", "height": 2, "width": 2, "name": "crops"},
    ]
    inputs = {"boxes": {"shape": ["k", 4]}, "frame": {"format": "nv12"}}
    (tmp_path / "p.json").write_text(json.dumps({"inputs": inputs, "stages": stages, "outputs": ["crops", "rgb"]}))
    (tmp_path / "b.json").write_text("[[1, 0, 3, 2]]")
    frames, expected = raw_frames(5)
    frames.tofile("a.nv12")
    cli("stream", "p.json", "a.nv12", "b.json", "--size", "6x4", "-o", "a.npz")
    assert zipfile.ZipFile("a.npz").testzip() is None
    assert_same(np.load("a.npz")["rgb"], expected)
    assert_same(np.load("a.npz")["crops"], expected[:, None, 0:2, 1:3])
    assert sorted(os.listdir()) == ["a.npz", "a.nv12", "b.json", "p.json"]


def test_dropped_frames_are_counted_and_the_rest_indexed(cli, rgb):
    frames, expected = raw_frames(300)
    frames.tofile("a.yuv")
    outcome = cli("stream", rgb, "a.yuv", "-s", "6x4", "--overflow", "drop_oldest", "-o", "a.npz", "-o", "out/")
    kept = np.load("a.npz")["@index"]
    assert_same(np.load("a.npz")["output"], expected[kept])
    assert kept[-1] == 299
    assert f" {300 - len(kept)} dropped" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.mp4"], "absent.mp4: no such file"),
        (["a.yuv"], "--size"),
        (["-"], "--size"),
        (["a.yuv", "-s", "6x0"], "WIDTHxHEIGHT"),
        (["a.yuv", "-s", "6x4", "--pixel-format", "yuv411p"], "not yuv411p"),
        (["a.yuv", "-s", "60x40"], "72 bytes into frame 0"),
        (["a.yuv", "-s", "6x4", "-o", "x.png"], "x%06d.png"),
        (["a.yuv", "-s", "6x4", "--option", "x"], "KEY=VALUE"),
        (["empty.yuv", "-s", "6x4"], "no frames"),
        (["old.npy"], "overwrite the source"),
        (["empty"], "no pictures"),
    ],
)
def test_a_stream_that_cannot_start_leaves_the_old_file(cli, tmp_path, rgb, arguments, cause):
    if "mp4" in arguments[0]:
        pytest.importorskip("av")
    raw_frames(2)[0].tofile("a.yuv")
    os.mkdir("empty")
    (tmp_path / "empty.yuv").touch()
    (tmp_path / "old.npy").write_text("old")
    assert cause in cli("stream", rgb, *arguments, "-o", "old.npy", status=2).err
    assert (tmp_path / "old.npy").read_text() == "old"


def test_rtsp(cli, tmp_path, rgb):
    clip = encode(tmp_path / "a.h264", [SIZE] * 60)
    with rtsp.camera([data for data, _ in clips.packets(clip)]) as address:
        cli("stream", rgb, f"rtsp://{address}/live?channel=1", "-n", 20, "-o", "a.npz")
    expected = np.stack([cv2.cvtColor(each, cv2.COLOR_YUV2RGB_I420) for each in clips.decoded(clip)])
    assert_same(np.load("a.npz")["output"], expected[np.load("a.npz")["@index"]])


def test_raw_frames_from_a_pipe_to_a_pipe(rgb):
    frames = noise((5, 150, 202), "uint8")
    with process("stream", rgb, "-", "--size", "202x100", "--pixel-format", "yuv420p", "-o", "-") as child:
        out, err = child.communicate(frames.tobytes() + b"extra")
    assert out == np.stack([cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_I420) for frame in frames]).tobytes()
    assert (child.returncode, b"ended 5 bytes into frame 5" in err) == (2, True)


def rows_in(path):
    with contextlib.suppress(OSError, ValueError, EOFError):
        return len(np.load(path))


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_blocked_source_and_leaves_readable_files(tmp_path, rgb, number):
    frames, expected = raw_frames(3)
    with process("stream", rgb, "-", "-s", "6x4", "-o", tmp_path / "a.npz", "-o", tmp_path / "a.npy") as child:
        child.stdin.write(frames.tobytes() + b"half")
        child.stdin.flush()
        wait_until(lambda: rows_in(tmp_path / "a.npy") == 3, child)
        child.send_signal(number)
        assert child.wait(30) == 128 + number
        assert child.stderr.read().decode().splitlines()[-1].startswith("clflow: 3 frames")
    assert_same(np.load(tmp_path / "a.npy"), expected)
    assert_same(np.load(tmp_path / "a.npz")["output"], expected)


@posix
def test_ctrl_c_ends_a_video_whose_output_pipe_is_full(tmp_path):
    clip = encode(tmp_path / "a.mp4", [SIZE] * 20)
    with process("stream", "camera_nv12", clip, "-o", "-", "-o", tmp_path / "a.npy") as child:
        wait_until(lambda: rows_in(tmp_path / "a.npy"), child)
        child.send_signal(signal.SIGINT)
        assert child.wait(30) == 130
    assert_opencv_chain(np.load(tmp_path / "a.npy"), clips.decoded(clip)[:1])


def test_convert_gives_deep_colour_8_bits(cli, tmp_path):
    clip = clips.write(tmp_path / "a.mkv", [np.full((16, 16, 3), 200, "uint8")], "ffv1", "yuv420p10le")
    cli("stream", copier(tmp_path, format="rgb"), clip, "--convert", "-o", tmp_path / "a.npy")
    assert np.load(tmp_path / "a.npy").dtype == "uint8" and abs(np.load(tmp_path / "a.npy") - 200.0).max() <= 1
