"""Each rule picks the frames that transformers' class of that name does."""

import numpy as np
import pytest

import clflow
from clflow.sampling import FrameSampling
from tests.support.common import pick

CLASSES = {"uniform": "LlavaOnevision", "qwen2_vl": "Qwen2VL", "qwen3_vl": "Qwen3VL", "glm4v": "Glm4v"}


@pytest.mark.heavy
@pytest.mark.parametrize("rule", CLASSES)
def test_the_frames_are_transformers(rule):
    import transformers
    from transformers.video_utils import VideoMetadata

    rng, compared = np.random.default_rng(0), 0
    processor = getattr(transformers, f"{CLASSES[rule]}VideoProcessor")()
    for _ in range(3000):
        count, rate = int(2 ** rng.uniform(0, 17)), pick(rng, [5, 24, 25, 30000 / 1001, 30, 59.94])
        by_rate = rule == "glm4v" or rng.random() < 0.5
        frames, fps = (None, pick(rng, [0.3, 1, 2, 7.5])) if by_rate else (int(rng.integers(1, 100)), None)
        processor.num_frames, processor.fps = frames, fps
        ours = FrameSampling(rule=rule, frames=frames, fps=fps)
        try:
            theirs = processor.sample_frames(
                VideoMetadata(count, rate, duration=count / rate), num_frames=frames
            ).tolist()
        except (ValueError, ZeroDivisionError):
            with pytest.raises(clflow.InputError, match="sampling comes to"):
                ours.indices(count, rate)
        else:
            # A rounded step can make Qwen2-VL ask for one more frame, past the end, and then fail.
            assert ours.indices(count, rate) == [at for at in theirs if at < count], (count, rate, frames, fps)
            compared += 1
    assert compared > 2000


def test_frames_and_fps_exclude_each_other():
    with pytest.raises(ValueError, match="frames or fps, not both"):
        FrameSampling(frames=8, fps=2)


def test_a_video_with_no_rate_is_named():
    with pytest.raises(clflow.InputError, match="frame rate"):
        FrameSampling(fps=2).indices(10, 0)
