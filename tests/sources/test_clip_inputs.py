"""Clips, and lists of frames or pictures, as a pipeline's input."""

import io

import numpy as np
import pytest
from PIL import Image

from clflow import Frame, InputError, sources
from tests.support import clips
from tests.support.common import assert_same, pipeline

av = pytest.importorskip("av")

PICTURES = clips.numbered(50)
AS_CLIP = pipeline([{"op": "flip", "axes": []}], x={"format": "rgb", "dtype": "uint8", "layout": "THWC"})


def h264(path, extra=""):
    return clips.write(path, PICTURES, options=clips.x264(extra))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return h264(tmp_path_factory.mktemp("clips") / "a.mp4")


def test_a_clip_equals_pyavs_rgb_and_stays_yuv_until_its_one_kernel(engine, file):
    expected, clip = np.stack(clips.decoded(file, "rgb24")), sources.clip(file, indices=[40, 2, 2, 17])
    assert_same(engine.run_sync(AS_CLIP, clip)["output"], expected[[40, 2, 2, 17]])
    assert [frame.format for frame in clip.decoded().data] == ["i420"] * 4
    assert sum(step.kind == "kernel" for step in engine.prepare_sync(AS_CLIP, clip).steps) == 1
    batch = engine.run_sync(AS_CLIP, [clip, sources.clip(file, frames=2)], join=False)["output"]
    assert_same(np.concatenate(batch), expected[[40, 2, 2, 17, 0, 49]])
    assert AS_CLIP.infer(clip)["output"].shape == (4, 48, 64, 3)


def test_a_sideways_clip_in_another_layout(engine, tmp_path):
    path = clips.displayed(h264(tmp_path / "a.mp4"), 0, 1, -1, 0)
    expected = np.rot90(np.stack(clips.decoded(path, "rgb24"))[[0, 49]], -1, (1, 2)).transpose(3, 0, 1, 2)[None]
    planar = pipeline([{"op": "flip", "axes": []}], x={"format": "rgb", "layout": "NCTHW"})
    assert_same(engine.run_sync(planar, sources.clip(path, 2))["output"], expected)


def test_without_an_axis_t_the_frames_lie_along_n(engine, file):
    found = engine.run_sync("letterbox", sources.clip(file, 2))["tensor"]
    assert_same(found, engine.run_sync("letterbox", clips.decoded(file, "rgb24")[::49])["tensor"])
    with pytest.raises(InputError, match="no axis T or N"):
        engine.run_sync(pipeline([{"op": "transpose"}], x={"layout": "HWC"}), sources.clip(file, 2))


def test_an_inputs_sampling_serves_a_clip_that_names_no_frames(engine, file):
    spec = AS_CLIP.inputs["x"].model_copy(update={"sampling": {"frames": 5}})
    sampling, expected = AS_CLIP.model_copy(update={"inputs": {"x": spec}}), np.stack(clips.decoded(file, "rgb24"))
    assert_same(engine.run_sync(sampling, sources.clip(file))["output"], expected[::10])
    assert_same(engine.run_sync(sampling, sources.clip(file, max_frames=3))["output"], expected[::20])
    assert_same(engine.run_sync(sampling, sources.clip(file, 2))["output"], expected[::49])


def test_a_list_of_frames_or_pictures_is_a_clip(engine, file):
    expected = np.stack(clips.decoded(file, "rgb24")[:3])
    with av.open(str(file)) as container:
        own = list(container.decode(video=0))[:3]
    files = [io.BytesIO() for _ in expected]
    for picture, target in zip(expected, files):
        Image.fromarray(picture).save(target, "PNG")
    lists = {
        "decoded": list(sources.video(file, end=0.1)),
        "PyAV's": own,
        "frames": [Frame(each[..., ::-1].copy(), height=48, width=64, format="bgr") for each in expected],
        "arrays": list(expected),
        "pictures": [files[0].getvalue(), files[1], Image.fromarray(expected[2])],
    }
    for kind, items in lists.items():
        assert_same(engine.run_sync(AS_CLIP, items)["output"], expected, kind)
    for batch in ([own, own], [expected, expected]):
        assert_same(engine.run_sync(AS_CLIP, batch)["output"], np.stack([expected] * 2))


def test_the_frames_of_a_clip_must_be_alike(engine):
    small, large = (av.VideoFrame(width, 4, "yuv420p") for width in (6, 8))
    for items, cause in [
        ([small, small, large], "frame 2 of the clip has the width 8, but frame 0 has 6"),
        ([PICTURES[0], PICTURES[0][:9]], r"frame 1 of the clip is uint8\[9, 64, 3\]"),
        ([small, PICTURES[0]], "but not both"),
        ([Image.fromarray(PICTURES[0]), b"words"], "frame 1 of the clip: "),
    ]:
        with pytest.raises(InputError, match=cause):
            engine.run_sync(AS_CLIP, items)


def test_a_file_that_switches_to_interlaced(engine, tmp_path):
    parts = [h264(tmp_path / "part.ts", extra).read_bytes() for extra in ("", "interlaced=1")]
    (path := tmp_path / "a.ts").write_bytes(b"".join(parts))
    expected = np.stack(clips.decoded(path, "rgb24"))[::99]
    assert_same(engine.run_sync(AS_CLIP, sources.clip(path, 2))["output"], expected)
