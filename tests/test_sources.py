"""Video sources, on clips that are really encoded and decoded."""

import gc
import socket
import sys

import numpy as np
import pytest

from clflow import ClflowError, InputError, sources
from tests import clips, rtsp
from tests.support import assert_same, noise, pipeline

av = pytest.importorskip("av")
cv2 = pytest.importorskip("cv2")

SIZE = (60, 90)


def to_rgb(format="nv12"):
    return pipeline([{"op": "convert_color", "to": "rgb"}], x={"format": format})


def filled(format, height=6, width=10):
    """A frame of noise, padding included, and its planes without the padding."""
    frame, planes = av.VideoFrame(width, height, format), []
    step = {"yuyv422": 2, "uyvy422": 2, "p010le": 2, "rgb24": 3, "bgr24": 3, "rgba": 4, "bgra": 4}.get(format, 1)
    for at, plane in enumerate(frame.planes):
        data = noise((plane.height, plane.line_size), "uint8", at)
        plane.update(data)
        planes.append(data[:, : plane.width * step * (2 if at and len(frame.planes) == 2 else 1)])
    return frame, planes


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return clips.encode(tmp_path_factory.mktemp("video") / "12:30.mp4", [SIZE] * 6)


@pytest.mark.parametrize(
    ("format", "code"),
    [("yuv420p", "I420"), ("nv12", "NV12"), ("nv21", "NV21"), ("yuyv422", "YUYV"), ("uyvy422", "UYVY")],
)
def test_a_pyav_frame_is_accepted_as_a_frame(engine, format, code):
    frame, planes = filled(format)
    packed = np.concatenate([plane.ravel() for plane in planes]).reshape((6, 10, 2) if "422" in format else (9, 10))
    expected = cv2.cvtColor(packed, getattr(cv2, f"COLOR_YUV2RGB_{code}"))
    assert_same(engine.run_sync(to_rgb(), frame)["output"], expected)


@pytest.mark.parametrize("format", ["rgb24", "bgr24", "rgba", "bgra", "gray"])
def test_rgb_and_grey_frames_lose_their_padding(engine, format):
    frame, (plane,) = filled(format)
    flip = pipeline([{"op": "flip", "axes": ["H"]}], x={"format": format.removesuffix("24")})
    assert_same(engine.run_sync(flip, frame)["output"], plane.reshape(6, 10, -1)[::-1])


def test_ten_bit_frames(engine):
    frame, planes = filled("p010le")
    luma = pipeline([{"op": "convert_color", "to": "gray"}], x={"format": "p010"})
    assert_same(engine.run_sync(luma, frame)["output"], planes[0].copy().view("uint16")[..., None])


def test_planes_are_not_copied_and_outlive_the_pyav_frame():
    frame, planes = filled("yuv420p", 7, 9)
    described, addresses = sources.as_frame(frame), [plane.buffer_ptr for plane in frame.planes]
    del frame
    gc.collect()
    assert [plane.ctypes.data for plane in described.data] == addresses
    for own, expected in zip(described.data, planes):
        assert_same(own[:, : expected.shape[1]].copy(), expected)


def test_rows_that_run_down_through_memory(engine):
    frame, _ = filled("yuv420p")
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=10, height=6, format="yuv420p", time_base=1), *map(graph.add, ["vflip", "buffersink"])
    )
    graph.push(frame)
    flipped = graph.pull()
    assert flipped.planes[0].line_size < 0
    expected = cv2.cvtColor(frame.to_ndarray(), cv2.COLOR_YUV2RGB_I420)[::-1]
    assert_same(engine.run_sync(to_rgb(), flipped)["output"], expected)


@pytest.mark.parametrize(
    ("format", "colorspace", "range", "expected"),
    [
        ("yuv420p", 2, 0, (None, None)),
        ("yuv420p", 1, 1, ("bt709", "limited")),
        ("nv12", 5, 2, ("bt601", "full")),
        ("yuvj420p", 6, 0, ("bt601", "full")),
        ("p010le", 9, 1, ("bt2020", "limited")),
    ],
)
def test_tags(format, colorspace, range, expected):
    frame = av.VideoFrame(4, 2, format)
    frame.colorspace, frame.color_range = colorspace, range
    described = sources.as_frame(frame)
    assert (described.matrix, described.range) == expected


def test_an_unknown_matrix_is_refused_until_one_is_named():
    frame = av.VideoFrame(4, 2, "yuv420p")
    frame.colorspace = 8
    with pytest.raises(InputError, match="matrix"):
        sources.as_frame(frame)
    assert sources.as_frame(frame, matrix="bt709").matrix == "bt709"


async def test_a_file_streams_with_its_times(engine, clip, monkeypatch):
    monkeypatch.chdir(clip.parent)
    video = sources.video(clip.name)
    async with engine.stream(to_rgb(), video, copy=False) as results:
        found = [result["output"] async for result in results]
    assert_same(np.stack(found), [cv2.cvtColor(each, cv2.COLOR_YUV2RGB_I420) for each in clips.decoded(clip)])
    assert (video.frames, video.rate, video.live) == (6, 25, False)
    assert [frame.time for frame in sources.video(clip)] == pytest.approx(np.arange(6) / 25)


@pytest.mark.parametrize(("format", "full"), [("yuv444p", False), ("yuv420p10le", False), ("yuvj422p", True)])
def test_other_formats_are_converted_only_on_request(engine, tmp_path, format, full):
    path = clips.encode(tmp_path / "a.mp4", [SIZE], format=format, colorspace=clips.BT709, full=full)
    with pytest.raises(InputError, match=f"{format}.*convert="):
        next(sources.video(path))
    (planar,), (packed,) = sources.video(path, convert="yuv420p"), sources.video(path, convert="rgb24")
    assert (planar.matrix, planar.range) == ("bt709", "full" if full else "limited")
    with av.open(str(path)) as container:
        luma = next(container.decode(video=0)).planes[0]
        luma = np.frombuffer(luma, "uint16" if "10" in format else "uint8").reshape(60, -1)[:, :90]
    assert abs(planar.data[0][:, :90] - luma / (4 if "10" in format else 1)).max() <= 1
    rgb = engine.run_sync(to_rgb(), planar)["output"]
    assert abs(rgb.mean(axis=(0, 1)) - packed.data[0][:, :270].reshape(-1, 3).mean(axis=0)).max() < 1.5


def test_files_that_are_no_video(tmp_path, clip):
    with pytest.raises(InputError, match="no such file"):
        sources.video(tmp_path / "absent.mp4")
    for content in (b"", b"words" * 100, clip.read_bytes()[:2000]):
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(InputError, match=r"bad\.mp4"):
            list(sources.video(tmp_path / "bad.mp4"))


def test_a_file_that_is_cut_short_says_so_after_its_whole_frames(tmp_path):
    path = clips.encode(tmp_path / "a.mp4", [SIZE] * 20, options={"movflags": "frag_keyframe+empty_moov"})
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[12]
        path.write_bytes(path.read_bytes()[: packet.pos + packet.size // 2])
    seen = []
    with pytest.raises(InputError, match="cut short"):
        seen.extend(sources.video(path))
    assert len(seen) == 12


def test_without_pyav_the_error_names_the_extra(monkeypatch, clip):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ClflowError, match=r"clflow\[video\]"):
        sources.video(clip)


def test_rtsp(engine, tmp_path):
    path = clips.encode(tmp_path / "a.h264", [SIZE] * 60)
    with av.open(str(path)) as container:
        packets = [bytes(packet) for packet in container.demux(video=0) if packet.size]
    frames = []
    with rtsp.camera(packets) as address:
        video = sources.video(f"rtsp://user:secret@{address}/live", timeout=1)
        with pytest.raises(ClflowError, match=f"rtsp://{address}/live: .*nothing came for 1 seconds"):
            frames.extend(video)
    assert video.live
    assert len(frames) >= 58
    for frame, expected in zip(frames, clips.decoded(path)):
        assert_same(engine.run_sync(to_rgb(), frame)["output"], cv2.cvtColor(expected, cv2.COLOR_YUV2RGB_I420))


def test_a_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ClflowError, match="nothing came"):
        next(sources.video(f"rtsp://127.0.0.1:{silent.getsockname()[1]}/", timeout=0.2))
