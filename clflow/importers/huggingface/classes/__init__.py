"""Every class that can be imported, as a row of shared steps and its own defaults in transformers 5."""

from clflow.importers.huggingface.classes import padded, patched, resized, tiled, video

CLASSES = {
    **{f"{stem}ImageProcessor": row for kind in (resized, padded, patched, tiled) for stem, row in kind.ROWS.items()},
    **{f"{stem}VideoProcessor": row for stem, row in video.ROWS.items()},
}
