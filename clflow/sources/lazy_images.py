"""A picture's file in the guise of a PIL image, for code that passes images on and takes nothing else."""

from __future__ import annotations

from typing import Any

from PIL import Image

from clflow.sources import pictures
from clflow.sources.file_bytes import FileBytes


class LazyImage(Image.Image):
    """An upright RGB image. Until its size or its pixels are asked for, `file` holds it, still encoded."""

    file: FileBytes | None = None

    def __init__(self, file: FileBytes) -> None:
        super().__init__()
        self.file, self._mode = file, "RGB"

    @property
    def size(self) -> tuple[int, int]:
        self.load()
        return self._size

    def load(self) -> Any:
        if file := self.file:
            decoded = Image.fromarray(pictures.image(file.data))
            self.im, self._size, self.file = decoded.im, decoded.size, None
        return super().load()
