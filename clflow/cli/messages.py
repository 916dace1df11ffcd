"""Words for people, which go to standard error so that standard output can carry data."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The library's messages advise those who call it from Python. These patterns reword that advice for a shell.
_IN_A_SHELL = {
    r"load it with allow_kernels=True or ": "pass ",
    r"(must bring a list to one size), or pass join=False": r"\1; `clflow stream` takes results of different sizes",
    r"pass `\(x \* 255\)[^`]*`": "save the array as uint8 from 0 to 255",
    r"pass `\(x >> 8\)[^`]*`, or": "save the array's high bytes as uint8, or give",
    r"pass `numpy\.frombuffer[^`]*`": "name a 16-bit --pixel-format, or save the array as uint16",
    r"pass `numpy\.moveaxis[^`]*`, which copies nothing": "declare the input's layout as CHW or NCHW",
    r"pass `PIL\.Image\.fromarray\(x\)`": "give it as a picture file",
    r"`x\[\.\.\., None\]`": "declare the input's layout as NHW",
    r"describe odd sizes with clflow\.Frame": "give frames of odd sizes to `clflow stream`, with --size",
    r"pass them as a list": "give each as a file of its own",
    r"with the demuxer 'dshow'": "with --demuxer dshow",
    r"huggingface_hub\.snapshot_download\(.*\) returns": "`hf download NAME --include '*.json'` prints",
    r"\b[a-z_]+=\S* or (?=--)": "",
}


def for_a_shell(text: str) -> str:
    for advice, reworded in _IN_A_SHELL.items():
        text = re.sub(advice, reworded, text)
    return text


def note(text: str) -> None:
    print(f"clflow: {for_a_shell(text)}", file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")


@contextmanager
def showing_warnings() -> Iterator[None]:
    """What the library logs as a warning, or worse, becomes a note. Pillow's remarks on files are left out."""
    logger, handler = logging.getLogger("clflow"), _Notes(logging.WARNING)
    # `clflow stream` words the news of a skipped file itself.
    handler.addFilter(lambda record: record.name != "clflow.loader")
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        logger.removeHandler(handler)
