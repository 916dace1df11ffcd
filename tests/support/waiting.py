"""Waiting, in a test that has no event loop."""

import threading
import time


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def stream_threads():
    """The threads that streams and multiplexes have started, and that still run."""
    return {each for each in threading.enumerate() if each.name == "clflow-reader"}
