"""Turns a Hugging Face image processor, or its configuration, into a pipeline, without importing transformers.

`configs` finds the class and its options. The class's row in `classes` lists the `steps` that add stages to a `chain`.
"""

from __future__ import annotations

from typing import Any

from clflow.errors import PipelineError
from clflow.importers import timm
from clflow.importers.huggingface import configs
from clflow.importers.huggingface.chain import Chain
from clflow.importers.huggingface.classes import CLASSES
from clflow.importers.huggingface.options import Config, Options, plain
from clflow.importers.torchvision import imported_pillow
from clflow.util.releases import is_before


def _convention(backend: str, loaded: bool) -> str:
    if backend == "torchvision":
        return "torch"
    # A loaded processor's values are those of the Pillow that is installed.
    return imported_pillow() if loaded else "pillow"


def describe_processor(source: Any, backend: str | None = None, overrides: Config | None = None) -> dict[str, Any]:
    """The fields of a pipeline that does what the processor does. Raises PipelineError for what it cannot match."""
    if backend not in (None, "pil", "torchvision"):
        raise PipelineError(f'backend must be "pil", "torchvision" or None, not {backend!r}')
    config, own_backend = configs.read(source)
    config = plain(config)
    if timm.is_timm_config(config):
        return timm.describe_timm_config(config, _convention("pil", bool(own_backend)))
    name = configs.class_name(config)
    row = CLASSES[name]
    backend = backend or own_backend or row.backends[0]
    if backend not in row.backends:
        raise PipelineError(f"{name} has no {backend} back end; it has {row.backends[0]}")
    if own_backend and is_before("transformers", *row.since):
        release = ".".join(map(str, row.since))
        raise PipelineError(f"{name} is matched only as it is from transformers {release}; upgrade transformers")
    given = row.options(name, config if own_backend else row.on_load(config), plain(overrides or {}))
    # A loaded processor takes the cubic filter where torchvision has no Lanczos.
    lacks_lanczos = own_backend == backend == "torchvision" and is_before("torchvision", 0, 27)
    options = Options(name, given, lacks_lanczos=lacks_lanczos)
    chain = Chain(options, backend, _convention(backend, bool(own_backend)))
    for step in row.steps:
        step(chain)
    # From 5.21, transformers lays a transparent PIL image over white, but drops the alpha of a file as it loads it.
    # Only its Pillow loader keeps a file's one transparent colour.
    on_white = options.flag("do_convert_rgb") and not (own_backend and is_before("transformers", 5, 21))
    opaque = "unless_keyed" if backend == "pil" else True
    background = {"background": 255, "opaque_files": opaque} if on_white else {}
    options.refuse_unread_switches(row.on.split())
    return {
        "description": f"What Hugging Face's {name} does in its {backend} back end.",
        "inputs": {chain.input: {"format": "rgb", "dtype": "uint8", **chain.input_fields, **background}},
        **chain.described(),
    }
