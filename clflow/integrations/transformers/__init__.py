"""A transformers processor whose pictures and videos go through clflow."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from transformers import BaseImageProcessor, ProcessorMixin

from clflow.engine import Engine
from clflow.errors import InputError, PipelineError
from clflow.integrations.transformers import images, videos
from clflow.integrations.transformers.runner import OF_THE_CALL, Runner, original_of

__all__ = ["accelerate"]

_log = logging.getLogger("clflow")

Processor = TypeVar("Processor")
_UNLIKE = {"Idefics": "it returns no BatchFeature"}


def accelerate(processor: Processor, engine: Engine | None = None) -> Processor:
    """A copy of a processor, or of an image or video processor, that does its work on `engine`, or on the shared one.

    It has the same calls, keys and values. A class or an option that cannot be matched raises a PipelineError.
    """
    given: Any = processor
    if isinstance(given, ProcessorMixin) and hasattr(given, "image_processor"):
        whole = copy.copy(given)
        whole.image_processor = accelerate(given.image_processor, engine)
        if getattr(given, "video_processor", None) is not None:
            try:
                whole.video_processor = accelerate(given.video_processor, engine)
            except PipelineError as error:
                _log.info("videos stay with transformers: %s", error)
        return cast(Processor, whole)
    if not isinstance(given, BaseImageProcessor):
        raise PipelineError(
            f"expected an image or video processor, or a processor that has one, not {type(given).__name__}"
        )
    kind = given._original if isinstance(given, _Accelerated) else type(given)
    if reason := _UNLIKE.get(kind.__name__.partition("ImageProcessor")[0]):
        raise PipelineError(f"{kind.__name__} cannot be accelerated, as {reason}; use Pipeline.from_huggingface")
    own = _made(kind, copy.deepcopy(vars(given)), engine)
    own._runner.pipeline_for(own, {"do_sample_frames": False} if _takes_videos(kind) else {})
    return cast(Processor, own)


def _takes_videos(kind: type) -> bool:
    return kind.__name__.endswith("VideoProcessor")


def _made(kind: type, attributes: Mapping[str, Any], engine: Engine | None = None) -> _Accelerated:
    own: _Accelerated = _Accelerated.__new__(_subclass(kind))
    vars(own).update(attributes)
    own._runner = Runner(engine)
    return own


@functools.cache
def _subclass(kind: Any) -> type[_Accelerated]:
    """It goes by the original's name, which is what `save_pretrained` writes."""
    signature, run = inspect.signature(kind.preprocess), videos.preprocess if _takes_videos(kind) else images.preprocess

    @functools.wraps(kind.preprocess)
    def preprocess(self: _Accelerated, *arguments: Any, **keywords: Any) -> Any:
        return run(self, self._runner, *_read_call(signature.bind(self, *arguments, **keywords)))

    fields = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_original": kind, "preprocess": preprocess}
    return type(kind.__name__, (_Accelerated, kind), fields)


def _read_call(call: inspect.BoundArguments) -> tuple[Any, dict[str, Any]]:
    """The pictures and the options. Whatever else a call may bring would have to be resized along with them."""
    call.apply_defaults()
    (_, processor), (_, pictures), *rest = call.arguments.items()
    options: dict[str, Any] = {}
    for name, value in rest:
        parameter = call.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            options |= value
        elif value is parameter.default or (parameter.kind is parameter.VAR_POSITIONAL and not value):
            options |= {name: value} if name in OF_THE_CALL else {}
        elif hasattr(processor, name) or name in (*OF_THE_CALL, "data_format") or name.startswith("do_"):
            options[name] = value
        elif name != "return_segmentation_masks" or value:
            raise InputError(
                f"`{name}` is not supported: an accelerated processor takes pictures alone. "
                "For training labels and prompts, call the original processor"
            )
    return pictures, options


class _Accelerated:
    # transformers saves whatever is in an instance's dict, so this is kept out of it.
    __slots__ = ("_runner",)
    _original: Any
    _runner: Runner

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        own = super().__new__(cls)
        own._runner = Runner()
        return own

    def __reduce__(self) -> tuple[Any, ...]:
        """An engine belongs to its process, so one that is unpickled uses the shared engine there."""
        return _made, (self._original, vars(self))

    def __copy__(self) -> _Accelerated:
        return _made(self._original, vars(self), self._runner.own_engine)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Accelerated:
        return _made(self._original, copy.deepcopy(vars(self), memo), self._runner.own_engine)

    def fetch_images(self, image_url_or_urls: Any) -> Any:
        """A processor of text and pictures calls this first, and passes on what it gives."""
        by_torchvision = getattr(self, "backend", None) == "torchvision"
        return images.fetched(image_url_or_urls, original_of(self).fetch_images, by_torchvision)
