"""The pipelines of one accelerated processor, and the engine that runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from clflow.default import default_engine
from clflow.engine import Engine
from clflow.integrations.transformers import forms
from clflow.pipeline.model import Pipeline, from_processor

# These say how pictures come and go, and leave the pipeline as it is.
OF_THE_CALL = ("return_tensors", "device", "input_data_format", "disable_grouping")
_MOST_PIPELINES = 64


def _as_it_reads(processor: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """A class may read a call's option otherwise than its config's: Qwen's `max_pixels` becomes part of `size`."""
    if not (options and hasattr(processor, "backend") and hasattr(processor, "_merge_and_standardize_kwargs")):
        return options
    read = processor._merge_and_standardize_kwargs(**options)
    return {name: value for name, value in read.items() if name in options or (name == "size" and value is not None)}


def original_of(processor: Any) -> Any:
    """An accelerated processor as an instance of the class that it was made from."""
    original = processor._original.__new__(processor._original)
    vars(original).update(vars(processor))
    return original


def _key(processor: Any, options: Mapping[str, Any]) -> str:
    """Attributes may be changed at any time, also in place."""
    return repr((vars(processor), options))


class Runner:
    def __init__(self, engine: Engine | None = None) -> None:
        self.own_engine = engine
        self._pipelines: dict[str, Pipeline] = {}
        self._forms: dict[str, Mapping[str, forms.Form]] = {}

    @property
    def engine(self) -> Engine:
        return self.own_engine or default_engine()

    def pipeline_for(self, processor: Any, options: Mapping[str, Any]) -> Pipeline:
        if (found := self._pipelines.get(key := _key(processor, options))) is None:
            if len(self._pipelines) >= _MOST_PIPELINES:
                self._pipelines, self._forms = {}, {}
            found = self._pipelines[key] = from_processor(processor, None, _as_it_reads(processor, options))
        return found

    def forms_for(
        self, processor: Any, options: Mapping[str, Any], call_original: Callable[[], Mapping[str, Any]]
    ) -> Mapping[str, forms.Form]:
        """With no `return_tensors`, each class has its own mix of lists and tensors. One call of it shows which."""
        if (found := self._forms.get(key := _key(processor, options))) is None:
            found = self._forms[key] = {name: forms.form_of(value) for name, value in call_original().items()}
        return found

    def run(self, pipeline: Pipeline, items: list[Any], device: Any, join: bool = True) -> dict[str, Any]:
        """`device` is where torch wants the pixels. They stay on the GPU if the engine shares memory with it."""
        in_cuda = forms.is_cuda(device) and bool(forms.shared_gpus(self.engine))
        result = self.engine.run_sync(pipeline, items, on_device="cuda" if in_cuda else False, join=join)
        return {name: forms.from_cuda(name, value) for name, value in result.items()} if in_cuda else dict(result)
