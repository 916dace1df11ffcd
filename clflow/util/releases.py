"""Tells an older release of a library, whose values or options differ."""

import sys


def is_before(module: str, *release: int) -> bool:
    """Of the module as this process has imported it. If it has not, the newest counts."""
    version = getattr(sys.modules.get(module), "__version__", None)
    return version is not None and tuple(map(int, version.split(".")[:2])) < release
