"""Limits on what a pipeline may ask for. docs/limits.md states them for users."""

FILE_BYTES = 4 << 20
NESTING = 32
STAGES = 4096
INPUTS = 256
NAME_LENGTH = 200
RANK = 8
TENSOR_BYTES = 1 << 36
# The largest size, offset or step that a pipeline may name.
EXTENT = 1 << 36
# The longest side that a camera frame, or either end of a resize, may have.
IMAGE_SIDE = 1 << 16
# The entries in one stage's resize tables, which are built on the host.
TABLE_ENTRIES = 1 << 25
