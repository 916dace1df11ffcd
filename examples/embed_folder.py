"""Embeds every picture under a folder with a Hugging Face model, and says which files could not be read.

python examples/embed_folder.py [FOLDER] [--model facebook/dinov2-small] [-o embeddings.npz]
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import clflow

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".bmp", ".gif", ".tif", ".tiff"}


def embed(paths, name, batch_size=64):
    """Yields each batch's paths, and their embeddings. The loader logs the files that it skips."""
    pipeline = clflow.Pipeline.from_huggingface(transformers.AutoImageProcessor.from_pretrained(name))
    in_cuda = torch.cuda.is_available() and "NVIDIA" in clflow.default_engine().device.platform
    model = transformers.AutoModel.from_pretrained(name).to("cuda" if in_cuda else "cpu")
    loader = clflow.Loader(paths, pipeline, batch_size=batch_size, errors="skip", on_device=in_cuda and "cuda")
    # While the model works on one batch, the next ones are read, decoded and prepared.
    for batch in loader:
        if batch.members:
            with torch.inference_mode():
                embeddings = model(**batch.torch()).pooler_output.flatten(1).float().cpu().numpy()
            yield [paths[member.index] for member in batch.members], embeddings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the Hub, or a folder")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("-o", "--output", default="embeddings.npz", help="gets `files` and `embeddings`, row by row")
    args = parser.parse_args()
    paths = sorted(path for path in args.folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    batches = list(embed(paths, args.model, args.batch_size))
    if not batches:
        sys.exit(f"{args.folder} has no picture that can be read")
    files = [path.relative_to(args.folder).as_posix() for own, _ in batches for path in own]
    np.savez(args.output, files=files, embeddings=np.concatenate([embeddings for _, embeddings in batches]))
    print(f"embedded {len(files)} of {len(paths)} pictures in {args.output}")
