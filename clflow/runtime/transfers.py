"""Copies between the host and a buffer, without the checks with which `enqueue_copy` works out what is meant.

Those take a twentieth of the host's time for a frame. Both functions take the queue, the buffer, the array, an
offset in the buffer, the events to wait for, and whether to block.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyopencl as cl

_private: Any = cl
write_buffer: Callable[..., cl.Event] = _private._cl._enqueue_write_buffer
read_buffer: Callable[..., cl.Event] = _private._cl._enqueue_read_buffer
