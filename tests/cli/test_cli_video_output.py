"""`clflow stream -o out.mp4`."""

import os
import signal
import sys
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tests.support import clips, commands
from tests.support.commands import copier, process, wait_until
from tests.support.common import pipeline

av = pytest.importorskip("av")
cli = commands.cli
COLOURS = np.uint8([[220, 30, 30], [40, 180, 60], [30, 60, 200], [250, 250, 250]])
BT709, BT601, LIMITED, FULL = 1, 6, 1, 2


def played(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def assert_colours(frames, expected):
    """As a player shows them, by the file's tags."""
    shown = [frame.to_ndarray(format="rgb24")[8, 8] for frame in frames]
    np.testing.assert_allclose(shown, expected, atol=5)


@pytest.fixture
def pictures(cli):
    os.mkdir("in")
    for at, colour in enumerate(COLOURS):
        Image.new("RGB", (34, 18), tuple(colour)).save(f"in/{at}.png")
    return "in"


@pytest.mark.parametrize(
    ("stage", "tags"),
    [
        ({"op": "convert_color", "to": "bgr"}, (BT709, LIMITED)),
        ({"op": "convert_color", "to": "nv12"}, (BT601, LIMITED)),
        ({"op": "convert_color", "to": "i420", "matrix": "bt709", "range": "full"}, (BT709, FULL)),
        ({"op": "convert_color", "to": "yuyv", "range": "full"}, (BT601, FULL)),
    ],
    ids=["bgr", "nv12", "i420", "yuyv"],
)
def test_a_player_shows_the_true_colours(cli, pictures, stage, tags):
    pipeline([stage], x={"format": "rgb"}).save("p.json")
    cli("stream", "p.json", pictures, "--fps", 10, "-o", "12:30.mp4")
    frames = played(os.path.abspath("12:30.mp4"))
    assert {(frame.colorspace, frame.color_range) for frame in frames} == {tags}
    assert_colours(frames, COLOURS)
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.2, 0.3])


@pytest.mark.parametrize("name", ["out.mp4", "out.mov", "out.mkv"])
def test_yuv_that_passes_through_keeps_its_tags_and_its_times(cli, tmp_path, name):
    clip = clips.encode(tmp_path / "a.mkv", [(48, 64)] * 40, colorspace=clips.BT709, full=True)
    pipeline([{"op": "convert_color", "to": "nv12"}], x={"format": "nv12"}).save("p.json")
    cli("stream", "p.json", clip, "-o", name)
    before, after = played(clip), played(name)
    assert (after[0].colorspace, after[0].color_range) == (BT709, FULL)
    assert [frame.time for frame in after] == pytest.approx([frame.time for frame in before], abs=1e-3)
    assert abs(after[-1].to_ndarray(format="rgb24").astype(int) - before[-1].to_ndarray(format="rgb24")).mean() < 4


@pytest.mark.parametrize(("stages", "aspect"), [([], 2), ([{"op": "letterbox", "height": 32, "width": 32}], 1)])
def test_wide_pixels_stay_wide_unless_they_are_resampled(cli, tmp_path, stages, aspect):
    clip = clips.write(tmp_path / "a.mp4", clips.numbered(3), sample_aspect_ratio=Fraction(2))
    pipeline([{"op": "convert_color", "to": "rgb"}, *stages], x={"format": "nv12"}).save("p.json")
    cli("stream", "p.json", clip, "-o", "out.mp4")
    with av.open("out.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == aspect


def test_odd_sides_are_made_even_and_a_change_of_size_keeps_what_came_before(cli, tmp_path, pictures):
    for at, colour in enumerate(COLOURS[:3]):
        Image.new("RGB", (21, 15), tuple(colour)).save(f"in/{at}.png")
    assert "frame 3 differs" in cli("stream", copier(tmp_path, format="rgb"), pictures, "-o", "a.mp4", status=2).err
    assert {(frame.width, frame.height) for frame in played("a.mp4")} == {(22, 16)}
    assert_colours(played("a.mp4"), COLOURS[:3])
    assert "clflow stream" in cli("run", "copy.json", "in/0.png", "-o", "a.mp4", status=2).err


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_it_can_be_played_after_ctrl_c(tmp_path):
    frames, raw = np.broadcast_to(COLOURS[:, None, None], (4, 16, 16, 3)), tmp_path / "a.raw"
    arguments = copier(tmp_path, format="rgb"), "-", "-s", "16x16", "-o", tmp_path / "a.mp4", "-o", raw
    with process("stream", *arguments) as child:
        child.stdin.write(frames.tobytes())
        child.stdin.flush()
        wait_until(lambda: raw.exists() and raw.stat().st_size == frames.size, child)
        child.send_signal(signal.SIGINT)
        assert child.wait(30) == 130
    assert_colours(played(tmp_path / "a.mp4"), COLOURS)
