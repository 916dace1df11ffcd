"""Clips, against decoding the whole file in order with PyAV."""

import io
import pickle
import struct
from fractions import Fraction

import numpy as np
import pytest

from clflow import InputError, sources
from clflow.sources import tracks
from tests.support import clips
from tests.support.common import assert_same

av = pytest.importorskip("av")

PICTURES = clips.numbered(50)
UNEVEN = np.cumsum([0] + [1, 1, 4, 1, 9, 2, 1] * 7).tolist()
HEVC = {"x265-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1:log-level=0:pools=none"}


def h264(extra="", **settings):
    return lambda path: clips.write(path, PICTURES, options=clips.x264(extra), **settings)


def remuxed(change, extra="", **muxing):
    return lambda path: clips.remux(h264(extra)(path.with_name("whole.mp4")), path, change, muxing)


def trimmed(frames):
    """The muxer hides the frames before time 0 with an edit list."""

    def change(_, packet):
        packet.pts, packet.dts = packet.pts - frames * 512, packet.dts - frames * 512
        return packet

    return remuxed(change)


def shortened(path):
    data = bytearray(h264()(path).read_bytes())
    struct.pack_into(">I", data, data.rindex(b"elst") + 12, 1240)
    path.write_bytes(data)
    return path


def miscounted(path):
    data = bytearray(clips.write(path, PICTURES, "mjpeg", "yuvj420p").read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, 70)
    path.write_bytes(data)
    return path


def joined(path):
    path.write_bytes(h264()(path).read_bytes() * 2)
    return path


SEEKABLE = {
    "b_frames.mp4": h264(),
    "b_frames.mkv": h264(),
    "b_frames.ts": h264(),
    "b_frames.flv": h264(),
    "open_gop.mp4": h264("open-gop=1"),
    "open_gop.mkv": h264("open-gop=1"),
    "open_gop.ts": lambda path: clips.write(path, PICTURES, "mpeg2video", max_b_frames=2),
    "hevc.mp4": lambda path: clips.write(path, PICTURES, "libx265", options=HEVC),
    "variable_rate.mp4": h264(stamps=UNEVEN),
    "variable_rate.mkv": h264(stamps=UNEVEN),
    "edit_list.mp4": trimmed(5),
    "long_edit_list.mp4": trimmed(29),
    "shortened.mp4": shortened,
    "fragments.mp4": h264(muxing={"movflags": "frag_keyframe+empty_moov"}),
    "indexed_fragments.mp4": h264(muxing={"movflags": "frag_keyframe+dash+delay_moov"}),
    "no_index.mkv": h264(muxing={"live": "1"}),
    "miscounted.avi": miscounted,
    "vp9.webm": lambda path: clips.write(path, PICTURES, "libvpx-vp9", gop_size=12, options={"cpu-used": "8"}),
    "mpeg4.mp4": lambda path: clips.write(path, PICTURES, "mpeg4", max_b_frames=2),
    "one_frame.mp4": lambda path: clips.write(path, PICTURES[:1]),
    "one_frame.mkv": lambda path: clips.write(path, PICTURES[:1]),
}
IRREGULAR = {
    "b_frames.avi": h264(),
    "bare.h264": h264(),
    "joined.ts": joined,
    "refreshed.mp4": lambda path: clips.write(path, PICTURES, options={"x264-params": "keyint=12:intra-refresh=1"}),
    "stored_order.mp4": remuxed(clips.in_stored_order),
    "begun_midway.ts": remuxed(lambda number, packet: packet if number > 4 else None),
    "begun_at_an_open_gop.mkv": remuxed(lambda number, packet: packet if number > 8 else None, "open-gop=1"),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return h264()(tmp_path_factory.mktemp("clips") / "a.mp4")


@pytest.fixture
def decoded_packets(monkeypatch):
    sent, decode = [], tracks.Track.decode
    monkeypatch.setattr(tracks.Track, "decode", lambda track, packet: (sent.append(packet), decode(track, packet))[1])
    return sent


def lumas(clip):
    return np.stack([clips.luma(frame) for frame in clip.decoded().data])


@pytest.mark.parametrize("name", SEEKABLE | IRREGULAR)
def test_a_clip_has_the_frames_that_decoding_in_order_gives(tmp_path, name, decoded_packets):
    path = (SEEKABLE | IRREGULAR)[name](tmp_path / name)
    expected = np.stack(clips.lumas(path))
    count = len(expected)
    # Each is asked for afresh, so that none gains from what another has found out.
    for index in {*range(min(count, 3)), *range(9, min(count, 14)), count - 1}:
        decoded_packets.clear()
        assert_same(lumas(sources.clip(path, indices=[index])), expected[[index]], index)
        assert name in IRREGULAR or len(decoded_packets) <= 18
    spread = sources.clip(path.read_bytes(), frames=7)
    assert (spread.count, spread.indices) == (count, tuple(np.linspace(0, count - 1, 7).round()))
    assert_same(lumas(spread), expected[list(spread.indices)])
    whole = sources.clip(path)
    assert_same(lumas(whole), expected)
    assert whole.times == pytest.approx([frame.time for frame in sources.video(path)])


@pytest.mark.parametrize("name", ["variable_rate.mp4", "variable_rate.mkv"])
def test_fps_takes_the_first_frame_at_or_after_each_multiple(tmp_path, name):
    path = SEEKABLE[name](tmp_path / name)
    times = [Fraction(stamp, 25) for stamp in UNEVEN]
    ticks = [Fraction(step, 5) for step in range(int(times[-1] * 5) + 1)]
    expected = sorted({next(index for index, time in enumerate(times) if time >= tick) for tick in ticks})
    clip = sources.clip(path, fps=5)
    assert list(clip.indices) == expected
    assert clip.times == pytest.approx([float(times[index]) for index in expected])
    assert sources.clip(path, fps=5, max_frames=3).indices == (
        0,
        expected[round((len(expected) - 1) / 2)],
        expected[-1],
    )


def test_the_facts_of_the_file(file, tmp_path):
    clip = pickle.loads(pickle.dumps(sources.clip(file, indices=np.array([-1, 3, 3]))))
    assert (clip.count, clip.rate, clip.duration, clip.height, clip.width) == (50, 25, 2, 48, 64)
    assert (clip.indices, pickle.loads(pickle.dumps(clip)).take([7]).times) == ((49, 3, 3), (0.28,))
    assert (clip.is_sampled, sources.clip(io.BytesIO(file.read_bytes()), max_frames=2).is_sampled) == (True, False)
    sideways = sources.clip(clips.displayed(h264()(tmp_path / "a.mp4"), 0, 1, -1, 0))
    assert (sideways.height, sideways.width) == (64, 48)


@pytest.mark.parametrize("name", ["a.mp4", "bare.h264"])
def test_an_aspect_that_only_the_frames_state(tmp_path, name):
    path = h264("sar=4/3")(tmp_path / name)
    assert [frame.aspect for frame in sources.clip(path, 3).decoded().data] == [4 / 3] * 3


def test_damage_fails_only_a_clip_that_needs_the_ruined_frames(tmp_path):
    path = h264()(tmp_path / "a.mp4")
    expected = np.stack(clips.lumas(path))
    clips.spoil(path, 13)
    assert_same(lumas(sources.clip(path, indices=[5, 30])), expected[[5, 30]])
    with pytest.raises(InputError, match=r"a\.mp4: it cannot be decoded"):
        sources.clip(path, indices=[5, 20]).decoded()
    with pytest.raises(InputError, match="cut short"):
        sources.clip(clips.cut(h264()(tmp_path / "a.mkv"), 30, 0.5), 2).decoded()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"frames": 2, "fps": 1}, "at most one of"),
        ({"frames": 0}, "frames must be a whole number"),
        ({"frames": 10**9}, "frames must be a whole number"),
        ({"max_frames": 2.5}, "max_frames must be a whole number"),
        ({"fps": float("nan")}, "fps must be a finite number"),
        ({"indices": []}, "the number of indices"),
        ({"indices": [0.5]}, "indices must be"),
        ({"indices": [50]}, "no frame 50, as it has 50 in all"),
        ({"hardware": "gpu"}, "hardware is True, False, or"),
    ],
)
def test_wrong_options(file, options, cause):
    with pytest.raises(InputError, match=cause):
        sources.clip(file, **options).decoded()


def test_bytes_that_are_no_video_and_never_open_a_file(file):
    for data in (b"", b"words" * 100, f"ffconcat version 1.0\nfile {file.name}\n".encode()):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="the video: cannot read it"):
            patch.chdir(file.parent) or sources.clip(data, 1).decoded()
    with pytest.raises(InputError, match="no such file"):
        sources.clip(file.with_name("absent.mp4"))
