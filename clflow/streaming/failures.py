"""How a multiplex keeps and reports what ended its sources."""

from __future__ import annotations

import logging
import traceback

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


def without_traceback(error: BaseException) -> BaseException:
    """The error is kept for long, and its traceback would keep the source's frames. So that becomes a note."""
    seen: set[int] = set()
    left: list[BaseException | None] = [error]
    while left:
        if (each := left.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            if each.__traceback__ and not isinstance(each, ClflowError):
                each.add_note("It was raised at:\n" + "".join(traceback.format_tb(each.__traceback__)).rstrip())
            each.__traceback__ = None
            left += [each.__cause__, each.__context__, *getattr(each, "exceptions", ())]
    return error


def log_failure(name: str, error: BaseException) -> None:
    named = "" if isinstance(error, ClflowError) else f"{type(error).__name__}: "
    _log.warning("source %r has failed: %s%s", name, named, str(error))
