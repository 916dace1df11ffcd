"""Decoding in hardware. Without any, these check that software takes over."""

import dataclasses

import numpy as np
import pytest

from clflow import sources
from clflow.frame import CudaPlane
from clflow.sources import hardware
from tests.support import clips
from tests.support.common import assert_same, pipeline

av = pytest.importorskip("av")

# NVIDIA's decoders take nothing much smaller.
PICTURES = clips.numbered(30, (150, 202))


def taking(**spec):
    return pipeline([{"op": "flip", "axes": []}], x={"format": "rgb", **spec})


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("hardware") / "a.mp4"
    return clips.write(path, PICTURES, options=clips.x264("open-gop=1"), colorspace=clips.BT709)


def test_a_stream_equals_pyavs_rgb(engine, file, caplog):
    with engine.stream(taking(dtype="uint8"), sources.video(file, hardware=True)) as results:
        found = np.stack([result["output"] for result in results])
    assert_same(found, np.stack(clips.decoded(file, "rgb24")))
    software = [f"{file}: it is decoded in software, as no hardware decoder works here"]
    assert caplog.messages == ([] if hardware.working_device(True) else software)


def test_a_clip_equals_pyavs_rgb(engine, file, caplog):
    clip = sources.clip(file, indices=[0, 11, 17, 29], hardware=True)
    found = engine.run_sync(taking(dtype="uint8", layout="THWC"), clip)["output"]
    assert_same(found, np.stack(clips.decoded(file, "rgb24"))[[0, 11, 17, 29]])
    assert len(caplog.messages) == (hardware.working_device(True) is None)


def test_ten_bits_equal_those_of_software(engine, tmp_path):
    # With fewer frames than its B-frames would delay, x265 at times gives times that MP4 cannot hold.
    path = clips.write(
        tmp_path / "a.mp4", PICTURES[:2], "libx265", "yuv420p10le", options={"x265-params": "log-level=0:bframes=0"}
    )
    found = [engine.run_sync(taking(), list(sources.video(path, hardware=each)))["output"] for each in (True, False)]
    assert_same(*found)


@pytest.mark.parametrize(("name", "codec", "format"), [("a.mkv", "ffv1", "yuv420p"), ("a.mp4", "libx264rgb", "rgb24")])
def test_what_the_hardware_lacks_is_decoded_in_software_and_logged(tmp_path, caplog, name, codec, format):
    path = clips.write(tmp_path / name, PICTURES[:3], codec, format)
    assert [type(frame.data[0]) for frame in sources.video(path, hardware=True)] == [np.ndarray] * 3
    assert ["decoded in software" in message for message in caplog.messages] == [True]


def test_the_callers_own_hardware_frame_stays_on_the_gpu(engine, file):
    if not (hardware.working_device("cuda") and hardware.shares_with_cuda() and "NVIDIA" in engine.device.platform):
        pytest.skip("it needs an NVIDIA GPU")
    with hardware.opening("cuda") as accelerator:
        container = av.open(str(file), hwaccel=accelerator)
    with container:
        frames, before = list(container.decode(video=0))[:4], engine.stats().bytes_uploaded
    assert_same(engine.run_sync(taking(dtype="uint8"), frames)["output"], np.stack(clips.decoded(file, "rgb24")[:4]))
    assert engine.stats().bytes_uploaded - before < 150 * 202
    plane = sources.as_frame(frames[0]).data[0]
    assert type(plane) is CudaPlane
    assert_same(plane.download(), clips.lumas(file)[0])


def test_planes_on_another_gpu_come_by_way_of_the_host(engine, file, monkeypatch):
    def in_cuda(*arguments):
        frame = described(*arguments)
        planes = [plane[:, : 202 if len(plane) == 150 else 101] for plane in frame.data]
        return dataclasses.replace(frame, data=tuple(CudaPlane(99, 0, 256, *p.shape, p.copy) for p in planes))

    described, expected = sources.clips.described, np.stack(clips.decoded(file, "rgb24"))[::29]
    monkeypatch.setattr(sources.clips, "described", in_cuda)
    clip, copy = sources.clip(file, 2), taking(dtype="uint8", layout="THWC")
    for given in (clip.decoded(), list(clip.decoded().data), clip):
        assert_same(engine.run_sync(copy, given)["output"], expected)
