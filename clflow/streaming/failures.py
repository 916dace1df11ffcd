"""How a multiplex reports what ended its sources."""

from __future__ import annotations

import logging

from clflow.errors import ClflowError, DeviceError, InputError

_log = logging.getLogger("clflow")
_MOST_NAMED = 4


def all_failed(errors: dict[str, BaseException]) -> ClflowError:
    kinds = [kind for kind in (InputError, DeviceError) if all(isinstance(each, kind) for each in errors.values())]
    causes = [f"{name!r}: {str(error) or type(error).__name__}" for name, error in errors.items()]
    causes[_MOST_NAMED:] = [f"and {len(causes) - _MOST_NAMED} more"] * (len(causes) > _MOST_NAMED)
    error = (*kinds, ClflowError)[0](f"every source has failed: {'; '.join(causes)}")
    error.__cause__ = next(iter(errors.values()))
    return error


def log_failure(name: str, error: BaseException) -> None:
    named = "" if isinstance(error, ClflowError) else f"{type(error).__name__}: "
    _log.warning("source %r has failed: %s%s", name, named, str(error))
