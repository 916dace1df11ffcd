"""Finds a function in a user's OpenCL C, and tells whether a rewrite of it can serve a whole list in one launch.

This is no parser. Whatever it does not plainly understand is left as it is, and launched an item at a time.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

SCALAR_BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}
# The functions whose answers the rewrite changes.
REWRITTEN = ("global_id", "global_size", "group_id", "num_groups")

_NOT_CODE = re.compile(r"""//(?:\\\n|[^\n])*|/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_ATTRIBUTE = r"(?:__attribute__\s*\(\((?:[^()]|\([^()]*\))*\)\)\s*)*"
_KERNEL = re.compile(rf"\b(?:__)?kernel\s+{_ATTRIBUTE}void\s+{_ATTRIBUTE}(\w+)\s*\(([\w\s,*]*)\)\s*\{{")
_ASKS = re.compile(rf"\bget_(?:{'|'.join(REWRITTEN)})\b")
_UNSUPPORTED = re.compile(r"#\s*include|##|\bclflow_|get_global_linear_id")
_OF_GROUPS = re.compile(r"barrier|(?:work|sub)_group|\bget_(?:local|group|num|enqueued)_")
_GLOBAL_POINTER = re.compile(r"(?:\w+\s+)*?\b(?:__)?global\b[\w\s]*\*?")
_NUMBER_TYPE = re.compile(rf"\bu?({'|'.join(SCALAR_BYTES)})(2|3|4|8|16)?\b")
_LARGEST_TYPE = 128


class Function(NamedTuple):
    """A kernel's place in its source: from its first parameter, its body's first character, and its closing brace."""

    start: int
    body: int
    end: int
    parameters: tuple[str, ...]
    # For each parameter, the bytes that its address may be taken to be a multiple of; 0 if it is no `global` pointer.
    alignments: tuple[int, ...]
    # Whether the size of a work-group matters to it.
    uses_groups: bool


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", found[0])


def _closing_brace(code: str, start: int) -> int:
    depth = 1
    for brace in re.finditer("[{}]", code[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return start + brace.start()
    return -1


def _alignment(declaration: str) -> int:
    if found := _NUMBER_TYPE.search(declaration):
        lanes = int(found[2] or 1)
        return SCALAR_BYTES[found[1]] * (4 if lanes == 3 else lanes)
    return 1 if re.search(r"\bvoid\b", declaration) else _LARGEST_TYPE


def is_plain_number(parameter: str) -> bool:
    found = _NUMBER_TYPE.search(parameter)
    return found is not None and not found[2] and "*" not in parameter


def _asking_macros(code: str) -> set[str]:
    """Those that ask where a work-item is, themselves or through other macros."""
    macros = [words[1:] for line in _DIRECTIVE.findall(code) if (words := re.findall(r"\w+", line))[:1] == ["define"]]
    asking = {f"get_{name}" for name in REWRITTEN}
    while more := {words[0] for words in macros if not asking.isdisjoint(words[1:])} - asking:
        asking |= more
    return asking


@lru_cache(64)
def find_function(source: str, name: str) -> Function | None:
    """None unless all that asks where a work-item is stands in the bodies of kernels, which nothing calls."""
    code = _NOT_CODE.sub(_blank, source)
    directives, kernels = "\n".join(_DIRECTIVE.findall(code)), {found[1]: found for found in _KERNEL.finditer(code)}
    if name not in kernels or _UNSUPPORTED.search(code) or re.search("[{}]", directives):
        return None
    ends = {each: _closing_brace(code, found.end()) for each, found in kernels.items()}
    if -1 in ends.values() or any(len(re.findall(rf"\b{each}\s*\(", code)) > 1 for each in kernels):
        return None
    shared = code
    for each, found in reversed(kernels.items()):
        shared = shared[: found.start(2)] + shared[ends[each] :]
    found, end = kernels[name], ends[name]
    reached = shared + code[found.end() : end]
    if _ASKS.search(_DIRECTIVE.sub("", shared)):
        return None
    # A macro that asks is rewritten where a kernel uses it, but not in any other function.
    if not _asking_macros(code).isdisjoint(re.findall(r"\w+", _DIRECTIVE.sub("", shared))):
        return None
    # Any pointer may be cast to any of the types that are pointed to further on.
    cast = max(map(_alignment, _GLOBAL_POINTER.findall(reached)), default=1)
    parameters = tuple(" ".join(parameter.split()) for parameter in found[2].split(","))
    pointers = ("*" in parameter and re.search(r"\b(?:__)?global\b", parameter) for parameter in parameters)
    alignments = tuple(max(_alignment(own), cast) if is_pointer else 0 for own, is_pointer in zip(parameters, pointers))
    uses_groups = bool(_OF_GROUPS.search(reached + found[0]))
    return Function(found.start(2), found.end(), end, parameters, alignments, uses_groups)
