"""Imported and accelerated video processors against the originals, which read files with PyAV here."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from clflow import InputError, Pipeline, sources
from tests.support import clips
from tests.support.common import noise
from tests.support.processors import MARKS, assert_alike, tiny_tokenizer

pytestmark = pytest.mark.heavy

BUDGET = {"size": {"shortest_edge": 3000, "longest_edge": 40_000}}
CASES = [
    ("Qwen2VL", BUDGET),
    ("Qwen2VL", {**BUDGET, "do_sample_frames": True, "fps": 3}),
    ("Qwen2VL", {**BUDGET, "do_sample_frames": True, "num_frames": 7}),
    ("Qwen3VL", BUDGET),
    ("Qwen3VL", {**BUDGET, "fps": None, "num_frames": 5}),
    ("Glm4v", {**BUDGET, "fps": 4}),
    ("LlavaOnevision", {"size": {"height": 30, "width": 40}, "do_sample_frames": True, "num_frames": 6}),
]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return [clips.encode(folder / f"{count}.mp4", [size] * count) for count, size in [(63, (72, 96)), (20, (80, 64))]]


@pytest.fixture(autouse=True)
def by_pyav(transformers, monkeypatch):
    """transformers' own choice of reader is torchcodec, which needs the system's FFmpeg."""
    load = partial(transformers.video_utils.load_video, backend="pyav")

    def fetch(self, paths, sample_indices_fn=None):
        return [*map(list, zip(*(load(path, sample_indices_fn=sample_indices_fn) for path in paths)))]

    monkeypatch.setattr(transformers.BaseVideoProcessor, "fetch_videos", fetch)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_files_give_the_same_values_and_metadata(transformers, accelerate, engine, videos, name, options):
    kind, paths = getattr(transformers, f"{name}VideoProcessor"), [*map(str, videos)]
    expected = kind(**options)(paths, return_tensors="pt", return_metadata=True)
    assert_alike(accelerate(kind(**options))(paths, return_tensors="pt", return_metadata=True), expected)
    mixed = [[videos[0]], [videos[1].read_bytes()]]
    assert_alike(accelerate(kind())(mixed, **options), kind()(paths, **options))
    pipeline = Pipeline.from_huggingface(kind(**options))
    assert Pipeline.model_validate_json(pipeline.to_json()) == pipeline
    for key, value in engine.run_sync(pipeline, [*map(sources.clip, videos)]).items():
        assert_alike(value, expected[key].numpy(), key)


def test_a_url_is_fetched(transformers, accelerate, videos, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    original = transformers.Qwen3VLVideoProcessor(**BUDGET)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=videos[0].parent)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        actual = accelerate(original)(f"http://127.0.0.1:{server.server_port}/{videos[0].name}")
    assert_alike(actual, original([str(videos[0])]))


def test_a_clip_that_names_its_frames_keeps_them(transformers, accelerate, videos):
    original, chosen = transformers.Qwen3VLVideoProcessor(**BUDGET), [0, 9, 30, 31]
    frames = np.stack(clips.decoded(videos[0], "rgb24"))[chosen]
    actual = accelerate(original)(sources.clip(videos[0], indices=chosen), return_metadata=True)
    assert actual.pop("video_metadata")[0].timestamps == [at / 25 for at in chosen]
    assert_alike(actual, original(frames, do_sample_frames=False))


def test_frames_in_every_form(transformers, accelerate, engine, tmp_path):
    import torch

    original, frames = transformers.Qwen3VLVideoProcessor(**BUDGET), noise((30, 50, 70, 3), "uint8")
    fast, planar = accelerate(original), torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous()
    for at in range(2):
        Image.fromarray(frames[at]).save(tmp_path / f"{at}.png")
    for given, options in [
        (frames, {}),
        ([planar, planar[:9]], {"return_tensors": "np"}),
        (planar.float(), {"do_sample_frames": False}),
        (planar[:, :1], {}),
        ([*map(Image.fromarray, frames)], {"video_metadata": [{"total_num_frames": 30, "fps": 5}]}),
        ([[[str(tmp_path / f"{at}.png") for at in range(2)]]], {"do_sample_frames": False}),
    ]:
        before = engine.stats().runs
        assert_alike(fast(given, return_metadata=True, **options), original(given, return_metadata=True, **options))
        assert engine.stats().runs > before
    with pytest.raises(InputError, match="not float64"):
        fast(planar.double())


def test_a_processor_of_text_and_videos(transformers, accelerate, engine, videos):
    parts = transformers.Qwen2VLImageProcessor(), tiny_tokenizer(transformers)
    original = transformers.Qwen3VLProcessor(*parts, transformers.Qwen3VLVideoProcessor(**BUDGET))
    call = {"videos": [str(videos[0])], "text": f"see {MARKS[2]}{MARKS[1]}{MARKS[3]}", "return_tensors": "pt"}
    before = engine.stats().runs
    assert_alike(accelerate(original)(**call), original(**call))
    assert engine.stats().runs > before


def test_a_video_processor_that_cannot_be_imported_stays_the_originals(transformers, accelerate):
    other = transformers.SmolVLMVideoProcessor()
    original = transformers.Qwen2VLProcessor(transformers.Qwen2VLImageProcessor(), tiny_tokenizer(transformers), other)
    assert accelerate(original).video_processor is other
