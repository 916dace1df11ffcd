"""Where clflow, and the libraries under it, may keep files from one process to the next."""

from __future__ import annotations

import contextlib
import os
import tempfile
from functools import cache
from pathlib import Path

import platformdirs


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def user_cache(name: str) -> Path:
    return platformdirs.user_cache_path(name, appauthor=False)


@cache
def can_cache(name: str) -> bool:
    """Whether the library that keeps this folder in the user's cache can write to it."""
    return _writable(user_cache(name))


def _own_cache() -> Path:
    return Path(os.environ.get("CLFLOW_CACHE_DIR") or user_cache("clflow"))


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Among the system's temporary files, or else in the cache. Raises OSError if neither can be written."""
    try:
        return tempfile.TemporaryDirectory(prefix="clflow-", ignore_cleanup_errors=True)
    except OSError:
        _own_cache().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="temporary-", dir=_own_cache(), ignore_cleanup_errors=True)


_scratch = cache(temporary_folder)


def cache_folder() -> Path:
    """Where findings are remembered: the user's cache, or a folder for this process if that is read-only.

    With nowhere to write it is the cache all the same, so a caller must expect its writes to fail.
    """
    if not _writable(folder := _own_cache()):
        with contextlib.suppress(OSError):
            return Path(_scratch().name)
    return folder


def can_write() -> bool:
    return _writable(cache_folder())
