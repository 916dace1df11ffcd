"""Lets long work in Python share the interpreter with an event loop."""

import time

_TURN_SECONDS = 5e-4
# Any thread may write this. A lost update only moves one pause.
_next_pause = 0.0


def yield_gil() -> None:
    """Offer the interpreter lock, if that has not been done lately. Python would keep it from a loop for 5 ms."""
    global _next_pause
    if time.perf_counter() > _next_pause:
        time.sleep(1e-6)
        _next_pause = time.perf_counter() + _TURN_SECONDS
