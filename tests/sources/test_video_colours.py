"""The colours, depth and shape with which a pipeline sees a video."""

import platform
from fractions import Fraction

import numpy as np
import pytest

from clflow import Frame, InputError, PipelineError, sources
from tests.support import clips
from tests.support.common import assert_same, noise, pipeline

av = pytest.importorskip("av")

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="FFmpeg rounds otherwise elsewhere")
PATCHES = np.array([(255, 255, 255), (220, 30, 30), (40, 180, 60), (20, 20, 20)])


def taking(**spec):
    return pipeline([{"op": "flip", "axes": []}], x=spec)


def converting(format, **fields):
    return pipeline([{"op": "convert_color", "to": "rgb", **fields}], x={"format": format})


OWN, BYTES, WORDS = taking(), taking(format="rgb", dtype="uint8"), taking(format="rgb", dtype="uint16")


@pytest.fixture
def seen(engine):
    return lambda pipeline, frame: engine.run_sync(pipeline, frame)["output"]


def frame_of(format, planes, **tags):
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], format)
    for plane, samples in zip(frame.planes, planes, strict=True):
        rows = samples.reshape(len(samples), -1)
        np.frombuffer(plane, samples.dtype).reshape(len(samples), -1)[:, : rows.shape[1]] = rows
    for name, value in tags.items():
        setattr(frame, name, value)
    return frame


def noisy_yuv(height, width, bits=8, halved=(2, 2), order="<"):
    sizes = [(height, width), *[(height // halved[0], width // halved[1])] * 2]
    planes = [noise(size, "uint16", seed) >> 16 - bits for seed, size in enumerate(sizes)]
    return [plane.astype("u1" if bits == 8 else f"{order}u2") for plane in planes]


def by_formula(planes, bits):
    """BT.601 in the limited range, from 0 to 1."""
    height, width = planes[0].shape
    y, u, v = (p.repeat(height // len(p), 0).repeat(width // p.shape[1], 1) / (1 << bits - 8) for p in planes)
    y, u, v = np.maximum(y - 16, 0) / 219, (u - 128) / 224, (v - 128) / 224
    red, blue = y + 1.402 * v, y + 1.772 * u
    return np.dstack([red, (y - 0.299 * red - 0.114 * blue) / 0.587, blue]).clip(0, 1)


@on_x86
@pytest.mark.parametrize("color_range", [0, 2])
@pytest.mark.parametrize("colorspace", [2, 1, 9])
def test_a_decoded_frame_has_pyavs_rgb(seen, colorspace, color_range):
    for size in [(256, 512), (2, 16), (34, 62), (6, 2)]:
        planes, tags = noisy_yuv(*size), {"colorspace": colorspace, "color_range": color_range}
        # From 9.1, FFmpeg has other arithmetic for frames under 16 pixels wide, so it is given the same pixels in more.
        wide = frame_of("yuv420p", [np.tile(plane, 8 if size[1] < 16 else 1) for plane in planes], **tags)
        expected = wide.to_ndarray(format="rgb24")[:, : size[1]]
        assert_same(seen(BYTES, frame_of("yuv420p", planes, **tags)), expected, size)


@on_x86
def test_the_ffmpeg_convention_is_for_decoded_frames_unless_a_stage_names_it(seen):
    cv2 = pytest.importorskip("cv2")
    frame = frame_of("yuv420p", noisy_yuv(16, 32))
    planes, nv12 = frame.to_ndarray(), frame.reformat(format="nv12")
    by_ffmpeg, by_opencv = frame.to_ndarray(format="rgb24"), cv2.cvtColor(planes, cv2.COLOR_YUV2RGB_I420)
    assert_same(seen(BYTES, nv12), by_ffmpeg)
    assert_same(seen(converting("i420", convention="ffmpeg"), planes), by_ffmpeg)
    assert_same(seen(converting("i420"), frame), by_opencv)
    assert_same(seen(BYTES, Frame(planes, height=16, width=32, format="i420")), by_opencv)
    with pytest.raises(PipelineError, match="convention ffmpeg goes with colour from YUV"):
        converting("nv12", to="gray", convention="ffmpeg")


@pytest.mark.parametrize(
    ("format", "bits", "halved"),
    [
        ("yuv420p10le", 10, (2, 2)),
        ("yuv420p10be", 10, (2, 2)),
        ("yuv422p12le", 12, (1, 2)),
        ("yuv444p16le", 16, (1, 1)),
    ],
)
def test_deep_yuv_goes_into_any_input(seen, format, bits, halved):
    planes = noisy_yuv(6, 20, bits, halved, ">" if format.endswith("be") else "<")
    frame, expected = frame_of(format, planes), by_formula(planes, bits)
    assert abs(seen(WORDS, frame) - expected * 65535).max() < 0.6
    if bits == 10:
        assert_same(seen(converting("p010"), frame), seen(WORDS, frame))
        assert_same(seen(converting("nv12"), frame), seen(BYTES, frame))
        assert abs(seen(BYTES, frame) - expected * 255).max() < 0.51


def test_a_yuv_input_takes_frames_of_other_depths_and_rgb(seen):
    planes, rgb = noisy_yuv(6, 20), noise((6, 20, 3), "uint8")
    assert abs(seen(converting("p010"), frame_of("yuv420p", planes)) / 257 - by_formula(planes, 8) * 255).max() < 1.1
    assert_same(seen(converting("nv12", to="bgr"), frame_of("rgb24", [rgb])), rgb[..., ::-1])
    deep = noisy_yuv(6, 20, 10)
    frame = Frame(tuple(deep), height=6, width=20, format="i420", bits=10, matrix="bt709")
    assert abs(seen(converting("nv12", matrix="bt601"), frame) - by_formula(deep, 10) * 255).max() < 0.51
    assert abs(seen(converting("nv12", to="gray"), frame)[..., 0] - deep[0] / 4).max() < 1.5


@pytest.mark.parametrize(("format", "bits"), [("gray16le", 16), ("gray12le", 12)])
def test_a_depth_video_keeps_every_value(seen, tmp_path, format, bits):
    depth = (np.arange(4096, dtype="uint16") << bits - 12).reshape(64, 64)
    (frame,) = sources.video(clips.write(tmp_path / "a.mkv", [frame_of(format, [depth])], "ffv1", format))
    assert_same(seen(OWN, frame)[..., 0], depth)
    assert_same(seen(taking(format="labels", dtype="int32"), frame), depth.astype("int32"))
    assert abs(seen(BYTES, frame)[..., 1] - depth / ((1 << bits) - 1) * 255).max() < 0.51
    with pytest.raises(InputError, match="uint16 ids may not fit"):
        seen(taking(format="labels", dtype="uint8"), frame)


def test_rgb_of_any_depth_and_order_keeps_every_value(seen):
    words = noise((5, 9, 4), "uint16")
    floats = noise((5, 9, 4), "float32")
    for format, pixels in [("gbrap16be", words.astype(">u2")), ("gbrapf32le", floats), ("gbrap", words.astype("u1"))]:
        frame = frame_of(format, [pixels[..., at] for at in (1, 2, 0, 3)])
        assert_same(seen(OWN, frame), pixels.astype(pixels.dtype.newbyteorder("=")), format)
    assert_same(
        seen(BYTES, frame_of("grayf32le", [np.float32([[0, 0.2, 1, 7]])]))[0, :, 0], np.uint8([0, 51, 255, 255])
    )


def test_every_pixel_format_that_ffmpeg_converts_goes_in_with_its_depth_and_alpha():
    source, tried = frame_of("rgba64le", [np.full((8, 8, 4), 0x8000, "uint16")]), 0
    for name in sorted(av.video.format.names - {"rgb4", "bgr4"}):
        try:
            own = source.reformat(format=name)
        except (av.FFmpegError, ValueError):
            continue
        tags, parts = (own.colorspace, own.color_trc, own.color_range), own.format.components
        frame, tried = sources.as_frame(own), tried + 1
        assert (frame.bits or 8 * frame.data[0].itemsize) >= min(max(part.bits for part in parts), 16), name
        assert frame.format in ("rgba", "bgra") or not any(part.is_alpha for part in parts), name
        assert (own.colorspace, own.color_trc, own.color_range) == tags
    assert tried > 150


@pytest.mark.parametrize(
    ("name", "codec", "format"),
    [("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "prores_ks", "yuva444p10le"), ("b.mov", "qtrle", "argb")],
)
def test_transparent_video_is_laid_over_the_background(seen, tmp_path, name, codec, format):
    rgba = np.full((32, 64, 4), (0, 255, 0, 0), "uint8")
    rgba[:, 32:] = 200, 0, 0, 255
    (frame,) = sources.video(clips.write(tmp_path / name, [frame_of("rgba", [rgba])], codec, format))
    for spec, scale in [({"dtype": "uint8"}, 1), ({"dtype": "uint16"}, 257)]:
        found = seen(taking(format="rgb", background=255, **spec), frame)[16, [8, 56]] / scale
        assert abs(found - [[255, 255, 255], [200, 0, 0]]).max() < 4
    opaque = seen(taking(format="rgb", dtype="uint8", background=255, opaque_files=True), frame)
    assert abs(opaque[16, 8] - np.array([0, 255, 0])).max() < 4


def hdr_planes(transfer, light):
    """10-bit BT.2020 planes, 16 columns for each linear BT.709 colour. By BT.2100, with white at 203 nits."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits, luma = light @ to_bt2020.T * 203, np.array([0.2627, 0.6780, 0.0593])
    if transfer == "pq":
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ luma / 1000)[:, None] ** (-1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    y = signal @ luma
    rows = [64 + 876 * y, 512 + 896 * (signal[:, 2] - y) / 1.8814, 512 + 896 * (signal[:, 0] - y) / 1.4746]
    return [np.tile(row.round().astype("u2").repeat(side), (side, 1)) for row, side in zip(rows, (16, 8, 8))]


@pytest.mark.parametrize(("transfer", "code", "unmapped"), [("hlg", 18, 191), ("pq", 16, 148)])
def test_hdr_is_tone_mapped_for_an_8_bit_input(seen, tmp_path, transfer, code, unmapped):
    light = np.vstack([((PATCHES / 255 + 0.055) / 1.055) ** 2.4, [[1.5] * 3, [4] * 3]])
    frames = [frame_of("yuv420p10le", hdr_planes(transfer, light))]
    path = clips.write(tmp_path / "a.mkv", frames, "ffv1", "yuv420p10le", colorspace=9, color_trc=code, color_range=1)
    (frame,) = sources.video(path)
    found = seen(BYTES, frame)[8, 8::16].astype(int)
    assert frame.transfer == transfer
    assert abs(found[1:4] - PATCHES[1:]).max() <= 4
    assert 240 <= found[0].min() <= found[0].max() < found[4].min() < found[5].min()
    assert_same(seen(converting("nv12"), frame), seen(BYTES, frame))
    assert round(seen(WORDS, frame)[8, 8, 0] / 257) == unmapped
    assert seen(BYTES, next(sources.video(path, transfer="sdr")))[8, 8, 0] == unmapped


@pytest.mark.parametrize("height", [32, 34])
def test_each_field_of_interlaced_video_has_its_own_chroma(seen, tmp_path, height):
    red_then_blue = [((81, 41), 1), ((90, 240), 2), ((240, 110), 2)]
    planes = [np.resize(np.uint8(pair), height // by)[:, None].repeat(32 // by, 1) for pair, by in red_then_blue]
    frame = Frame(tuple(planes), height=height, width=32, format="i420", interlaced=True)
    if height % 4 == 0:
        options = {"x264-params": "interlaced=1:qp=0"}
        (frame,) = sources.video(clips.write(tmp_path / "a.mp4", [frame_of("yuv420p", planes)], options=options))
    assert abs(seen(BYTES, frame)[:32, 5] - np.resize([(255, 0, 0), (0, 0, 255)], (32, 3))).max() <= 3
    repacked = seen(converting("i420", to="i420"), frame)
    assert_same(repacked.ravel(), np.concatenate(planes, axis=None))


@pytest.mark.parametrize("sideways", [False, True])
def test_anamorphic_video_keeps_the_shape_that_players_show(engine, tmp_path, sideways):
    path = clips.write(tmp_path / "a.mp4", [np.zeros((108, 96, 3), "uint8")], sample_aspect_ratio=Fraction(2))
    (frame,) = sources.video(clips.displayed(path, 0, 1, -1, 0) if sideways else path)
    result = engine.run_sync("letterbox", frame)
    black = result["tensor"][0, 0] < 0.1
    assert (frame.aspect, (black.T if sideways else black).any(axis=1).sum(), black.sum()) == (2, 360, 360 * 640)
    box, stored = ([140, 0, 500, 640], [0, 0, 108, 96]) if sideways else ([0, 140, 640, 500], [0, 0, 96, 108])
    assert result.geometry["tensor"].to_source(box) == pytest.approx(stored)
