"""Decodes JPEG files on the device, to the bytes that Pillow gives. docs/jpeg.md tells how."""

from clflow.jpeg.decoder import decode, is_faster_on_device
from clflow.jpeg.headers import FACT_BOUNDS, ROW, Facts, facts_of, read_headers

__all__ = ["FACT_BOUNDS", "ROW", "Facts", "decode", "facts_of", "is_faster_on_device", "read_headers"]
