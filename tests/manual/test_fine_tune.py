"""The example that fine-tunes a model. It downloads that model."""

import pytest

from tests.manual.test_examples import run


@pytest.mark.heavy
def test_a_resnet_learns_to_tell_two_parts_of_a_photo_apart():
    lines = run("fine_tune.py", "--size", 96).splitlines()
    assert [line.split(":")[0] for line in lines] == ["epoch 1", "epoch 2", "epoch 3"]
    assert float(lines[-1].split()[-1]) >= 0.85
