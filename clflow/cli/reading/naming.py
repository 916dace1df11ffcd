"""Tells the sources of `clflow stream` from its other inputs, and names each."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from clflow.cli.reading.inputs import required
from clflow.errors import InputError
from clflow.pipeline.model import Pipeline

PLACEHOLDER = "{source}"


class Arguments(NamedTuple):
    """The input that the sources feed, the sources by name, and the arguments for the other inputs."""

    input: str
    sources: dict[str, str]
    files: list[str]


def _own_name(source: str) -> str:
    """A URL gives only its host, as the rest may hold a password."""
    if url := re.match(r"\w[\w+]*://(?:.*@)?([^/:?]*)", source):
        name = url[1]
    else:
        name = "stdin" if source == "-" else Path(os.path.abspath(source)).stem
    return re.sub(r"[^\w.-]+", "_", name).strip(".") or "source"


def _by_name(given: Sequence[str], may_label: bool) -> dict[str, str]:
    pairs = []
    for each in given:
        labelled = re.fullmatch(r"([\w-]+)=(.+)", each) if may_label and not os.path.exists(each) else None
        pairs.append((labelled[1], labelled[2]) if labelled else ("", each))
    # File systems may take names that differ in case for one.
    taken = [label.lower() for label, _ in pairs if label]
    for label in (label for label in taken if taken.count(label) > 1):
        raise InputError(f"two sources are named {label!r}")
    sources = {}
    for label, source in pairs:
        if not label:
            own = _own_name(source)
            names = itertools.chain([own], (f"{own}-{number}" for number in itertools.count(2)))
            label = next(name for name in names if name.lower() not in taken)
            taken.append(label.lower())
        sources[label] = source
    if [*sources.values()].count("-") > 1:
        raise InputError("standard input can be only one of the sources")
    return sources


def sort_arguments(pipeline: Pipeline, first: str, others: Sequence[str], may_label: bool) -> Arguments:
    """Once every other input has its NAME=FILE, the remaining arguments are further sources."""
    name, _, rest = first.partition("=")
    named = {each.partition("=")[0] for each in others if "=" in each}
    free = [each for each in required(pipeline) if each not in named]
    if not free:
        raise InputError("every input is given as a file, which leaves none for the source")
    if rest and name in free:
        first = rest
    else:
        name = next((each for each in free if pipeline.inputs[each].format), free[0])
    prefixes = tuple(f"{each}=" for each in pipeline.inputs)
    files = [each for each in others if len(free) > 1 or each.startswith(prefixes)]
    return Arguments(name, _by_name([first, *(each for each in others if each not in files)], may_label), files)


def manifest_of(source: str, given: str, several: bool) -> str:
    if several and PLACEHOLDER not in given:
        raise InputError(f"--manifest {given}: each source needs a file of its own, so put {PLACEHOLDER} in the name")
    path = Path(given.replace(PLACEHOLDER, source))
    if path.is_dir() or given == "-" or not path.parent.is_dir():
        raise InputError(f"--manifest {path}: name a file in a folder that exists, such as rows.csv")
    return str(path)


def outputs_of(source: str, given: Sequence[str], several: bool) -> list[str]:
    """The `-o` arguments of one source. Of several, each gets a folder of its own inside one that they share."""
    own = []
    for each in given:
        if several and PLACEHOLDER not in each:
            if not (each.endswith(("/", os.sep)) or os.path.isdir(each)):
                raise InputError(
                    f"-o {each}: each source needs a file of its own, so put {PLACEHOLDER} in the name, "
                    "or name a folder/"
                )
            each = os.path.join(each, PLACEHOLDER, "")
        own.append(each.replace(PLACEHOLDER, source))
    return own
