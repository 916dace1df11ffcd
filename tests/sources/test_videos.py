"""Video sources, on clips that are really encoded and decoded."""

import gc
import socket
import sys

import numpy as np
import pytest
from PIL import Image

from clflow import ClflowError, Frame, InputError, sources
from tests.support import clips, rtsp
from tests.support.common import assert_same, noise, pipeline
from tests.support.picture_files import UPRIGHT

av = pytest.importorskip("av")
cv2 = pytest.importorskip("cv2")

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")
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


def test_a_frame_whose_last_row_has_no_padding(engine):
    picture = noise((6, 20, 3), "uint8")[:, 7:]
    frame, same = av.VideoFrame.from_numpy_buffer(picture, "rgb24"), [{"op": "flip", "axes": []}]
    assert_same(engine.run_sync(pipeline(same, x={"format": "rgb"}), frame)["output"], picture)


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
def test_converting_on_request(engine, tmp_path, format, full):
    path = clips.encode(tmp_path / "a.mp4", [SIZE], format=format, colorspace=clips.BT709, full=full)
    assert next(sources.video(path)).format == f"i{format.partition('p')[0][-3:]}"
    (planar,), (packed,) = sources.video(path, convert="yuv420p"), sources.video(path, convert="rgb24")
    assert (planar.matrix, planar.range) == ("bt709", "full" if full else "limited")
    with av.open(str(path)) as container:
        luma = next(container.decode(video=0)).planes[0]
        luma = np.frombuffer(luma, "uint16" if "10" in format else "uint8").reshape(60, -1)[:, :90]
    assert abs(planar.data[0][:, :90] - luma / (4 if "10" in format else 1)).max() <= 1
    rgb = engine.run_sync(to_rgb(), planar)["output"]
    assert abs(rgb.mean(axis=(0, 1)) - packed.data[0][:, :270].reshape(-1, 3).mean(axis=0)).max() < 1.5


def flat(path, colorspace, format="yuv420p"):
    """A lossless clip of one colour, and that colour's I420 planes."""
    frame = av.VideoFrame(16, 16, format)
    for plane, value in zip(frame.planes, (125, 85, 195)):
        plane.update(bytes([value]) * plane.buffer_size)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", rate=25, width=16, height=16, pix_fmt=format)
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, 1
        file.mux([*stream.encode(frame), *stream.encode()])
    return path, np.repeat(np.uint8([125, 85, 195]), [256, 64, 64]).reshape(24, 16)


def colour_of(engine, video):
    (frame,) = video
    return engine.run_sync(to_rgb("rgb" if frame.format == "rgb" else "nv12"), frame)["output"]


@pytest.mark.parametrize("convert", [None, "rgb24", "yuv420p", "nv12"])
@pytest.mark.parametrize(
    ("code", "named", "red", "blue"),
    [
        (7, None, 0.212, 0.087),
        (4, None, 0.30, 0.11),
        (9, None, 0.2627, 0.0593),
        (1, "auto", 0.2126, 0.0722),
        (6, "BT709", 0.2126, 0.0722),
        (6, "rec2020", 0.2627, 0.0593),
        (7, "bt601", 0.299, 0.114),
        (8, "bt709", 0.2126, 0.0722),
    ],
)
def test_converting_uses_the_true_matrix_or_the_named_one(engine, tmp_path, convert, code, named, red, blue):
    path, planes = flat(tmp_path / "a.mkv", code)
    found = colour_of(engine, sources.video(path, convert=convert, matrix=named))
    # Going from one matrix to another rounds the YUV samples once more.
    slack = 2 if code in (4, 7) and not named and convert != "rgb24" else 1
    assert abs(found - clips.rgb_by_formula(planes, red, blue)).max() < slack


@pytest.mark.parametrize(("code", "convert"), [(8, None), (8, "rgb24"), (10, "nv12"), (14, "yuv420p")])
def test_a_matrix_that_cannot_be_honoured_is_refused(tmp_path, code, convert):
    with pytest.raises(InputError, match=rf"matrix \(code {code}\)"):
        next(sources.video(flat(tmp_path / "a.mkv", code)[0], convert=convert))


@pytest.mark.parametrize("convert", [None, "rgb24", "nv12"])
@pytest.mark.parametrize(("range", "full"), [("Full", True), (" LIMITED", False), ("auto", False)])
def test_a_range_in_any_spelling(engine, tmp_path, convert, range, full):
    path, planes = flat(tmp_path / "a.mkv", clips.BT709)
    found = colour_of(engine, sources.video(path, convert=convert, range=range, matrix="Auto"))
    assert abs(found - clips.rgb_by_formula(planes, 0.2126, 0.0722, full)).max() < 1


@pytest.mark.parametrize("field", ["matrix", "range"])
@pytest.mark.parametrize("value", ["nonsense", "", 1, np.eye(3)], ids=["word", "empty", "number", "array"])
def test_a_wrong_matrix_or_range_is_refused_alike_everywhere(engine, clip, field, value):
    for attempt in (
        lambda **given: sources.video(clip, **given),
        lambda **given: sources.video(clip, convert="rgb24", **given),
        lambda **given: sources.as_frame(av.VideoFrame(4, 2, "yuv420p"), **given),
        lambda **given: engine.run_sync(to_rgb(), Frame(bytes(12), height=2, width=4, **given)),
        lambda **given: engine.run_sync(to_rgb("rgb"), Frame(bytes(24), height=2, width=4, **given)),
    ):
        with pytest.raises(InputError, match=f"(?s)the colour {field} is .*; expected one of"):
            attempt(**{field: value})


@pytest.mark.parametrize("convert", [None, "rgb24"])
def test_the_display_matrix_as_a_mirror_and_a_turn(tmp_path, convert):
    path, grid = clips.encode(tmp_path / "a.mp4", [SIZE]), np.arange(6).reshape(2, 3)
    straight = [(a, 0, 0, d) for a in (1, -1) for d in (1, -1)]
    for a, b, c, d in straight + [(0, a, d, 0) for a, _, _, d in straight]:
        (frame,) = sources.video(clips.displayed(path, a, b, c, d), convert=convert, upright=False)
        shown = np.rot90(grid[:, ::-1] if frame.mirrored else grid, -frame.rotation // 90)
        by_row_then_column = sorted(np.ndindex(2, 3), key=lambda at: (b * at[1] + d * at[0], a * at[1] + c * at[0]))
        assert shown.ravel().tolist() == [grid[at] for at in by_row_then_column]
        (upright,) = sources.video(path, convert=convert)
        assert (frame.orientation, UPRIGHT[upright.orientation](grid).tolist()) == (1, shown.tolist())


def test_a_phone_video_is_upright_unless_it_is_asked_for_as_stored(engine, tmp_path, caplog):
    path = clips.displayed(clips.encode(tmp_path / "a.mp4", [SIZE] * 3), 0, 1, -1, 0)
    stored = cv2.cvtColor(clips.decoded(path)[0], cv2.COLOR_YUV2RGB_I420)
    assert_same(engine.run_sync(to_rgb(), next(sources.video(path)))["output"], np.rot90(stored, -1))
    with av.open(str(path)) as container:
        assert_same(engine.run_sync(to_rgb(), next(container.decode(video=0)))["output"], np.rot90(stored, -1))
    assert_same(engine.run_sync(to_rgb(), next(sources.video(path, upright=False)))["output"], stored)
    assert not caplog.messages
    with pytest.raises(InputError, match="by 45 degrees"):
        next(sources.video(clips.displayed(path, 0.707, 0.707, -0.707, 0.707)))


@pytest.mark.parametrize("preset", ["letterbox", "imagenet"])
async def test_a_video_goes_into_the_presets_that_take_rgb(engine, tmp_path, preset):
    path = clips.encode(tmp_path / "a.mp4", [SIZE] * 2)
    async with engine.stream(preset, sources.video(path)) as results:
        found = [result["tensor"] async for result in results]
    for tensor, rgb in zip(found, clips.decoded(path, "rgb24"), strict=True):
        assert_same(tensor, (await engine.run(preset, rgb))["tensor"])


def test_a_frame_is_freed_without_the_garbage_collector(tmp_path):
    path = clips.displayed(clips.encode(tmp_path / "a.mp4", [SIZE] * 5), 0, 1, -1, 0)
    gc.collect()
    gc.disable()
    try:
        assert [frame.rotation for frame in sources.video(path)] == [90] * 5
        # The decoder keeps a blank frame at hand.
        assert not [each for each in gc.get_objects() if type(each) is av.VideoFrame and each.width]
    finally:
        gc.enable()


def test_a_jpegs_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a make"
    Image.new("RGB", (16, 8)).save(tmp_path / "a.jpg", exif=exif)
    (frame,) = sources.video(tmp_path / "a.jpg", demuxer="mjpeg")
    assert (frame.rotation, frame.mirrored) == (90, False)


def test_files_that_are_no_video(tmp_path, clip):
    with pytest.raises(InputError, match="no such file"):
        sources.video(tmp_path / "absent.mp4")
    for content in (b"", b"words" * 100, clip.read_bytes()[:2000]):
        (tmp_path / "bad.mp4").write_bytes(content)
        with pytest.raises(InputError, match=r"bad\.mp4"):
            list(sources.video(tmp_path / "bad.mp4"))


def test_a_title_that_is_not_utf8(tmp_path):
    path = clips.encode(tmp_path / "a.mp4", [SIZE] * 2)
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "Vidéo légère".encode("latin-1")))
    assert len(list(sources.video(path))) == 2


def test_without_pyav_the_error_names_the_extra(monkeypatch, clip):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ClflowError, match=r"clflow\[video\]"):
        sources.video(clip)


def test_rtsp(engine, tmp_path):
    path = clips.encode(tmp_path / "a.h264", [SIZE] * 60)
    frames = []
    with rtsp.camera([data for data, _ in clips.packets(path)]) as address:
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
