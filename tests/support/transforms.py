"""Tests write transforms as text, so that collecting them imports nothing large."""

import functools

import pytest

from benchmarks.peers import training
from tests.support.pictures import IMAGENET


@functools.cache
def names():
    """What that text is written in."""
    torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm")
    import torch
    from torchvision.transforms import v2

    v1, mode = torchvision.transforms, torchvision.transforms.InterpolationMode
    found = {"torch": torch, "v1": v1, "v2": v2, "models": torchvision.models, "timm": timm.data.transforms}
    found |= {"torchvision_recipe": training.torchvision_recipe, "timm_recipe": training.timm_recipe}
    return found | {"create_transform": timm.data.create_transform, "IMAGENET": IMAGENET, **mode.__members__}


def make(text):
    made = eval(f"[{text}]", names())
    return made[0] if len(made) == 1 else names()["v1"].Compose(made)
