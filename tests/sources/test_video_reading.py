"""Which frames a video gives, and at what times: odd containers, damage, cameras over HTTP, and choosing by time."""

import contextlib
import io
import os
import socket
import tarfile
import threading
import time
import zipfile
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from clflow import InputError, sources
from clflow.sources import tracks
from tests.support import clips
from tests.support.common import assert_same, noise

av = pytest.importorskip("av")

PICTURES = clips.numbered(48)


def h264(path, extra="", **settings):
    return clips.write(path, PICTURES, options=clips.x264(extra), **settings)


def times(source, **options):
    return [frame.time for frame in sources.video(source, **options)]


def jpeg(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    "name", ["a.avi", "a.h264", "a.ts", "a.mkv", "stored_order.mp4", "joined.ts", "mpeg4.avi", "a.mpg"]
)
def test_times_start_at_zero_and_rise(tmp_path, name):
    codec = {"mpeg4.avi": "mpeg4", "a.mpg": "mpeg2video"}.get(name)
    path = clips.write(tmp_path / name, PICTURES, codec, max_b_frames=2) if codec else h264(tmp_path / name)
    if name == "stored_order.mp4":
        path = clips.remux(path, tmp_path / "b.mp4", clips.in_stored_order)
    if name == "joined.ts":
        path.write_bytes(path.read_bytes() * 2)
    expected = np.arange(96 if name == "joined.ts" else 48) / 25
    assert times(path) == pytest.approx(expected)
    assert times(path, start=1.5) == pytest.approx(expected[38:])
    assert times(path, start=2.5) == pytest.approx(expected[63:])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_start_and_end_give_those_frames_and_decode_little_else(tmp_path, monkeypatch, name):
    path, sent, decode = h264(tmp_path / name, "open-gop=1"), [], tracks.Track.decode
    expected = np.stack(clips.lumas(path))
    monkeypatch.setattr(tracks.Track, "decode", lambda track, packet: (sent.append(packet), decode(track, packet))[1])
    for first in [0, 1, 11, 12, 13, 35, 36, 45]:
        found = [clips.luma(frame) for frame in sources.video(path, start=first / 25, end=(first + 3) / 25)]
        assert_same(np.stack(found), expected[first : first + 3], first)
    sent.clear()
    assert len(times(path, start=1.8)) == 3
    assert len(sent) <= 16
    assert times(path, start=100) == []


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_fps_takes_the_first_frame_at_or_after_each_multiple(tmp_path, name):
    path = h264(tmp_path / name, rate=30)
    for fps in [Fraction(1), Fraction(7), Fraction(5, 2), Fraction(30), Fraction(100)]:
        expected = sorted({-(-tick * 30 // fps) for tick in range(200)} & set(range(48)))
        assert [round(each * 30) for each in times(path, fps=float(fps))] == expected
        assert times(path, fps=fps, end=0.8) + times(path, fps=fps, start=0.8) == times(path, fps=fps)
    next(video := sources.video(path, fps=2))
    assert (video.rate, video.frames) == (2, None)


@pytest.mark.parametrize(
    "options", [{"fps": 0}, {"fps": "2"}, {"start": -1}, {"end": np.inf}, {"start": 2, "end": 1}, {"errors": "ignore"}]
)
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(InputError, match=list(options)[-1]):
        sources.video(__file__, **options)


def test_an_empty_packet_ends_nothing(tmp_path, monkeypatch):
    """Theora writes one for each frame that repeats. PyAV's FFmpeg has no encoder for it, so they are put in here."""
    path, real = h264(tmp_path / "a.mp4"), tracks.Track.__init__

    class WithEmptyPackets:
        def __init__(self, container):
            self.container = container

        def __getattr__(self, name):
            return getattr(self.container, name)

        def demux(self):
            for packet in self.container.demux():
                yield packet
                empty = av.Packet(b"")
                empty.stream, empty.pts = packet.stream, packet.pts
                yield empty

    monkeypatch.setattr(tracks.Track, "__init__", lambda track, own, *rest: real(track, WithEmptyPackets(own), *rest))
    assert len(times(path)) == 48


def test_sound_that_turns_up_late_in_a_pipe(tmp_path):
    silent = clips.write(tmp_path / "a.ts", PICTURES * 4, options=clips.x264()).read_bytes()
    with av.open(str(tmp_path / "b.ts"), "w") as file:
        video = file.add_stream("libx264", rate=25, width=64, height=48)
        sound, samples = file.add_stream("mp2", rate=32000), av.AudioFrame("s16", "stereo", 32000)
        samples.planes[0].update(bytes(samples.planes[0].buffer_size))
        samples.sample_rate, samples.pts = 32000, 0
        file.mux([*video.encode(av.VideoFrame.from_ndarray(PICTURES[0], "rgb24")), *video.encode()])
        file.mux([*sound.encode(samples), *sound.encode()])
    reading, writing = os.pipe()

    def write():
        with open(writing, "wb") as pipe:
            pipe.write(silent + (tmp_path / "b.ts").read_bytes())

    threading.Thread(target=write).start()
    with open(reading, "rb"):
        found = times(f"pipe:{reading}", demuxer="mpegts", options={"probesize": "4000"})
    assert found == pytest.approx(np.arange(193) / 25)


@pytest.fixture(params=[1, 3, 16])
def decoder_threads(request, monkeypatch):
    """FFmpeg reports an error as many packets late as it has threads, which follow the host's cores."""
    start = tracks.Track.start_decoder
    monkeypatch.setattr(
        tracks.Track, "start_decoder", lambda own, live=False, threads=0: start(own, live, request.param)
    )


def with_a_hole(path, frame, whole):
    """Take a frame's transport packets, or one of them, out of an MPEG-TS file."""
    data, starts = path.read_bytes(), [start for _, start in clips.packets(path)]
    start, stop = (starts[frame], starts[frame + 1]) if whole else (starts[frame] + 188, starts[frame] + 376)
    path.write_bytes(data[:start] + data[stop:])


@pytest.mark.parametrize(
    ("kind", "frame"),
    [
        *(("undecodable", frame) for frame in (0, 1, 12, 13, 17, 23, 35, 36, 41, 46, 47)),
        *(("concealed", frame) for frame in (12, 13, 17, 41, 47)),
        *(("missing", frame) for frame in (12, 13, 17, 41)),
    ],
)
def test_damage_is_an_error_in_its_place_or_a_counted_loss(tmp_path, caplog, decoder_threads, kind, frame):
    pictures = [noise((48, 64, 3), "uint8", seed) for seed in range(48)]
    path = clips.write(
        tmp_path / f"a.{'mp4' if kind == 'undecodable' else 'ts'}", pictures, options=clips.x264("qp=25")
    )
    whole, found, first = clips.lumas(path), [], frame // 12 * 12
    clips.spoil(path, frame) if kind == "undecodable" else with_a_hole(path, frame, kind == "missing")
    with pytest.raises(InputError, match="errors='skip'"):
        found.extend(sources.video(path))
    assert max(first - 5, frame - 7) <= len(found) <= frame
    video = sources.video(path, errors="skip")
    kept = list(video)
    for each in found + kept:
        assert_same(clips.luma(each), whole[round(each.time * 25)], each.time)
    assert [round(each.time * 25) for each in kept if each.time * 25 > first + 11.5] == list(range(first + 12, 48))
    assert len(kept) + video.skipped == 48 - (kind == "missing")
    assert len(caplog.messages) == 1


def with_a_ruined_packet(path, packet):
    whole, (data, start) = bytearray(path.read_bytes()), clips.packets(path)[packet]
    at = whole.index(data, start)
    whole[at : at + 12] = b"\xff" * 12
    (ruined := path.with_stem("ruined")).write_bytes(whole)
    return ruined


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mpeg4"), ("a.webm", "libvpx"), ("a.avi", "libx264")])
def test_damage_in_the_last_packet_is_reported(tmp_path, decoder_threads, name, codec):
    path = with_a_ruined_packet(clips.write(tmp_path / name, clips.numbered(40), codec), 39)
    with pytest.raises(InputError, match="cannot be decoded"):
        list(sources.video(path))
    with pytest.raises(InputError, match=r"seconds$"):
        sources.clip(path).decoded()
    video = sources.video(path, errors="skip")
    assert len(list(video)) + video.skipped == 40 and video.skipped


@pytest.mark.parametrize("packet", [1, 4, 7, 13, 22, 24, 25, 26, 27, 31])
def test_frames_after_damage_keep_their_times_where_a_file_has_only_their_order(tmp_path, decoder_threads, packet):
    path = clips.write(tmp_path / "a.avi", clips.numbered(40), "mpeg4", options={"g": "10", "bf": "2"})
    whole, video = clips.lumas(path), sources.video(with_a_ruined_packet(path, packet), errors="skip")
    kept = list(video)
    for each in kept:
        assert_same(clips.luma(each), whole[round(each.time * 25)], each.time)
    assert len(kept) + video.skipped == 40 and video.skipped


@pytest.mark.parametrize(
    ("codec", "b_frames"),
    [("msmpeg4", 0), ("mpeg4", 2), ("libx264", 0), ("libx264", 2), ("mpeg2video", 2), ("ffv1", 0)],
)
def test_packets_that_an_avi_has_lost_are_damage_and_move_no_later_frame(tmp_path, decoder_threads, codec, b_frames):
    path = clips.write(tmp_path / "a.avi", clips.numbered(30), codec, options={"g": "10", "bf": str(b_frames)})
    whole, starts, holed = clips.lumas(path), [start for _, start in clips.packets(path)], tmp_path / "holed.avi"
    for lost in [*([at] for at in range(1, 30)), [8, 9, 10, 11], [5, 15], [28, 29]]:
        data = bytearray(path.read_bytes())
        for start in (starts[at] for at in lost):
            data[start - 8 : start] = bytes(8)
        holed.write_bytes(data)
        with pytest.raises(InputError, match="data is missing"):
            list(sources.video(holed))
        with pytest.raises(InputError, match="data is missing"):
            sources.clip(holed).decoded()
        kept = list(video := sources.video(holed, errors="skip"))
        for each in [*kept, *sources.video(holed, errors="skip", start=0.5)]:
            assert_same(clips.luma(each), whole[round(each.time * 25)], (lost, each.time))
        assert len(kept) + video.skipped == 30 and len(kept) >= 5, lost


@pytest.mark.parametrize("source", [b"bytes", None, io.BytesIO()])
def test_what_names_no_video_is_refused(source):
    with pytest.raises(InputError, match="a video is a path, a URL or a camera's number"):
        sources.video(source)


@contextlib.contextmanager
def http_camera(jpegs):
    def serve(server):
        with server.accept()[0] as client:
            client.recv(4096)
            client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=cut\r\n\r\n")
            for data in jpegs:
                head = f"--cut\r\nContent-Type: image/jpeg\r\nContent-Length: {len(data)}\r\n\r\n"
                with contextlib.suppress(OSError):
                    client.sendall(head.encode() + data + b"\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=serve, args=[server])).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}/video"
        thread.join()


def test_a_camera_over_http_is_live_and_has_the_times_of_arrival():
    picture, seen = jpeg(noise((48, 64, 3), "uint8")), threading.Semaphore(0)

    def slowly():
        for _ in range(3):
            yield picture
            assert seen.acquire(timeout=30)
            time.sleep(0.1)

    with http_camera(slowly()) as address:
        video = sources.video(address)
        found = [seen.release() or frame.time for frame in video]
    assert (video.live, video.rate, len(found), found[0]) == (True, None, 3, 0)
    assert min(np.diff(found)) >= 0.1


def test_a_camera_over_http_skips_broken_jpegs_by_default():
    whole = jpeg(noise((48, 64, 3), "uint8"))
    jpegs = [whole, whole, whole[:1500], whole, b"\xff\xd8" + bytes(500), whole]
    with http_camera(jpegs) as address:
        video = sources.video(address)
        assert (len(list(video)), video.skipped) == (4, 2)
    with http_camera(jpegs) as address, pytest.raises(InputError, match="cannot be decoded"):
        times(address, errors="raise")


def test_pictures_and_archives_are_not_taken_for_video(tmp_path):
    for name in ("a.jpg", "a.png", "a.webp", "a.avif"):
        if name == "a.avif":
            clips.write(tmp_path / "a.mp4", PICTURES[:1], muxing={"brand": "avif"}).rename(tmp_path / name)
        else:
            Image.fromarray(PICTURES[0]).save(tmp_path / name)
        with pytest.raises(InputError, match="it is a picture, not a video"):
            times(tmp_path / name)
    with tarfile.open(tmp_path / "a.tar", "w") as tar, zipfile.ZipFile(tmp_path / "a.zip", "w") as zip:
        for number in range(4):
            tar.add(tmp_path / "a.jpg", f"{number}.jpg")
            zip.write(tmp_path / "a.jpg", f"{number}.jpg")
    for name in ("a.tar", "a.zip"):
        with pytest.raises(InputError, match="it is an archive, not a video"):
            times(tmp_path / name)
    (tmp_path / "a.mjpeg").write_bytes(b"".join(map(jpeg, PICTURES[:3])))
    assert len(times(tmp_path / "a.mjpeg")) == 3


def test_a_time_is_the_float_that_is_nearest_to_it(tmp_path):
    assert times(clips.write(tmp_path / "a.mp4", clips.numbered(10), rate=10)) == [k / 10 for k in range(10)]


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_start_loses_no_frame_where_key_frames_only_start_a_refresh(tmp_path, name):
    options = {"x264-params": "intra-refresh=1:keyint=12:bframes=0"}
    path = clips.write(tmp_path / name, clips.numbered(38, (96, 128)), options=options)
    whole = clips.lumas(path)
    for first in (13, 25, 37):
        assert_same(np.stack([*map(clips.luma, sources.video(path, start=first / 25))]), whole[first:], first)
