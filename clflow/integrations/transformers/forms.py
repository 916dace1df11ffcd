"""The containers and devices that transformers gives its values in."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
from transformers import image_utils

from clflow.engine import Engine, executors_of
from clflow.errors import DeviceError

_log = logging.getLogger("clflow")

# What holds a value: "pt", "np" or "number", or else a kind of sequence and the form of its items.
Form = str | tuple[type, "Form"]


def goes_to_device(name: str) -> bool:
    """transformers leaves sizes and grids on the host, where the rest of a processor reads them."""
    return "pixel_" in name


def is_cuda(device: Any) -> bool:
    return type(device) is int or str(device).startswith("cuda")


def shared_gpus(engine: Engine) -> set[int]:
    """The CUDA devices that the engine shares memory with. Tensors on any other go through the host."""
    found = set()
    for executor in executors_of(engine):
        try:
            found.add(executor.resources.shared_blocks().gpu.index)
        except DeviceError as error:
            _log.info("CUDA tensors go through the host: %s", error)
    return found


def from_cuda(name: str, value: Any) -> Any:
    import torch

    if isinstance(value, list):
        return [from_cuda(name, item) for item in value]
    return torch.from_dlpack(value) if goes_to_device(name) else value.get()


def form_of(value: Any) -> Form:
    if isinstance(value, list | tuple):
        return type(value), form_of(value[0]) if value else "number"
    return "pt" if image_utils.is_torch_tensor(value) else "np" if isinstance(value, np.ndarray) else "number"


def leaf(form: Form) -> str:
    return form if isinstance(form, str) else leaf(form[1])


def in_form(value: Any, form: Form, device: Any) -> Any:
    if not isinstance(form, str):
        return form[0]([in_form(each, form[1], device) for each in value])
    if form != "pt":
        return np.asarray(value) if form == "np" else value.item()
    import torch

    tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.asarray(value))
    # A copy from the host is over when `to` returns, so the engine may then reuse the host's memory.
    return tensor.to("cpu" if device is None else device)
