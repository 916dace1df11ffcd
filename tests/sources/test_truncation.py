"""Videos that were cut short, and whole ones that might be taken for such."""

import struct

import numpy as np
import pytest

from clflow import InputError, sources
from tests.support import clips

av = pytest.importorskip("av")
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")

FRAMES = [(60, 90)] * 30
PROVABLE = {
    "a.mkv": {},
    "recording.mkv": {"options": {"live": "1"}},
    "a.webm": {"codec": "libvpx"},
    "fragments.mp4": {"options": {"movflags": "frag_keyframe+empty_moov"}},
}
STATED = {"a.avi": {"codec": "mpeg4"}, "a.ivf": {"codec": "libvpx"}}


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("name", PROVABLE)
def test_the_whole_frames_come_and_then_the_error(tmp_path, name, share):
    path, seen = clips.cut(clips.encode(tmp_path / name, FRAMES, **PROVABLE[name]), 12, share), []
    with pytest.raises(InputError, match=f"{name}: the file is cut short"):
        seen.extend(sources.video(path))
    assert len(seen) == len(list(sources.video(path, errors="skip"))) == 12


@pytest.mark.parametrize("name", STATED)
def test_a_file_that_ends_before_its_stated_duration_gets_a_warning(tmp_path, caplog, name):
    path = clips.cut(clips.encode(tmp_path / name, FRAMES, **STATED[name]), 12, 0)
    assert len(list(sources.video(path))) == 12
    assert caplog.messages == [f"{path}: it may be cut short: it ends after 0.48 of its 1.20 seconds"]


def test_a_stream_with_no_stated_length_ends_in_an_error_for_half_a_frame(tmp_path):
    path, seen = clips.cut(clips.encode(tmp_path / "a.m2v", FRAMES, codec="mpeg2video"), 10, 0.5), []
    with pytest.raises(InputError, match="a frame is damaged or incomplete"):
        seen.extend(sources.video(path))
    assert len(seen) == 10


@pytest.mark.parametrize(("name", "settings"), [*PROVABLE.items(), *STATED.items(), ("a.flv", {}), ("a.ts", {})])
def test_whole_files_pass_in_silence(tmp_path, caplog, name, settings):
    assert len(list(sources.video(clips.encode(tmp_path / name, FRAMES, **settings)))) == 30
    assert not caplog.messages


@pytest.mark.parametrize("name", ["a.mkv", "a.mov"])
def test_sound_may_outlast_the_pictures(tmp_path, caplog, name):
    with av.open(str(tmp_path / name), "w") as file:
        sound = file.add_stream("pcm_s16le", rate=8000, layout="mono")
        video = file.add_stream("mpeg4", rate=25, width=16, height=16)
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 24000), "int16"), layout="mono")
        samples.sample_rate, samples.pts = 8000, 0
        file.mux([*video.encode(av.VideoFrame(16, 16)), *video.encode(), *sound.encode(samples), *sound.encode()])
    assert len(list(sources.video(tmp_path / name))) == 1
    assert not caplog.messages


def test_a_whole_file_with_padding_or_a_wrong_duration_is_no_error(tmp_path, caplog):
    path = clips.encode(tmp_path / "a.mkv", FRAMES)
    path.write_bytes(path.read_bytes().replace(struct.pack(">d", 1200), struct.pack(">d", 5000)) + bytes(100))
    assert len(list(sources.video(path))) == 30
    assert "1.20 of its 5.00 seconds" in caplog.text
