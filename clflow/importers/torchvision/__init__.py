"""Turns torchvision's and timm's transforms into a pipeline, without importing either."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from clflow.errors import PipelineError
from clflow.importers.torchvision import chance, fixed
from clflow.importers.torchvision.steps import Reader, Steps, imported_pillow

__all__ = ["describe_transform", "imported_pillow"]


def _branches(steps: Steps, branches: Iterable[Iterable[Any]], weights: Sequence[float] | None) -> None:
    start, ends = steps.place(), []
    for transforms in branches:
        steps.go_to(start)
        _read(steps, transforms)
        ends.append(steps.place())
    steps.choose(ends, weights)


def _apply(steps: Steps, given: Any, v2: bool) -> None:
    _branches(steps, [[], given.transforms], [1 - given.p, given.p])


def _choice(steps: Steps, given: Any, v2: bool) -> None:
    _branches(steps, [[each] for each in given.transforms], given.p)


# By library and class. A subclass is none of these, as it may do anything.
_READERS: dict[str, dict[str, Reader]] = {
    library: {**own, **chance.READERS.get(library, {})} for library, own in fixed.READERS.items()
}
_READERS["torchvision"] |= {"RandomApply": _apply, "RandomChoice": _choice}


def _library(transform: object) -> str:
    return type(transform).__module__.partition(".")[0]


def _flattened(transforms: Iterable[Any]) -> Iterator[Any]:
    for each in transforms:
        kind = _library(each), type(each).__name__
        if kind in (("torchvision", "Compose"), ("torch", "Sequential")):
            yield from _flattened(each.transforms if kind[1] == "Compose" else each)
        else:
            yield each


def _why_not(transform: Any) -> str:
    name = type(transform).__name__
    if isinstance(transform, functools.partial) or (_library(transform) == "torchvision" and name.endswith("Weights")):
        return "it is not a transform; for a model's weights, pass weights.transforms()"
    if name.lower() in ("mixup", "cutmix"):
        return "it works on a batch and its labels, so apply it to what the loader gives"
    if name == "Lambda" or (callable(transform) and _library(transform) not in _READERS):
        return "clflow cannot see what its code does. One that only converts to RGB can be left out"
    return f"it is not supported; these are: {', '.join(sorted({name for own in _READERS.values() for name in own}))}"


def _read(steps: Steps, transforms: Iterable[Any]) -> None:
    for position, each in enumerate(_flattened(transforms)):
        name = type(each).__name__
        try:
            if (read := _READERS.get(_library(each), {}).get(name)) is None:
                raise PipelineError(_why_not(each))
            read(steps, each, ".v2." in type(each).__module__)
        except PipelineError as error:
            raise PipelineError(f"transform {position} ({getattr(each, '__name__', name)}): {error}") from None


def describe_transform(transform: Any, backend: str) -> dict[str, Any]:
    """The fields of a pipeline, from `image` to `tensor`. What it cannot reproduce raises PipelineError.

    Several transforms are views of one picture. The outputs have the names of a dict, or for a list `view0` and so on.
    """
    if backend not in ("pil", "torchvision"):
        raise PipelineError(f'backend must be "pil" or "torchvision", not {backend!r}')
    # torchvision has imported the Pillow that the transform would call.
    steps = Steps(backend, imported_pillow())
    if not isinstance(transform, Mapping | list | tuple):
        _read(steps, [transform])
        steps.finish("tensor")
        return steps.described("What a torchvision transform does")
    views = transform if isinstance(transform, Mapping) else {f"view{at}": own for at, own in enumerate(transform)}
    start = steps.place()
    for name, own in views.items():
        steps.prefix = f"{name}."
        steps.go_to(start)
        try:
            _read(steps, [own])
        except PipelineError as error:
            raise PipelineError(f"view {name!r}: {error}") from None
        steps.finish(name)
    return {**steps.described("What several torchvision transforms do"), "outputs": list(views)}
