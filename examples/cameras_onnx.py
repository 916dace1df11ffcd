"""Runs one ONNX detector on several videos or cameras, and prints each frame's boxes in its own pixels, as JSON lines.

python examples/cameras_onnx.py [VIDEO_OR_URL ...] [--model MODEL.onnx]

The model takes (N, 3, height, width) RGB in 0..1. For each picture, its first output has rows that start x1, y1, x2,
y2, score. A model whose N is fixed at 1 gets one frame at a time.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import onnxruntime
import samples
from video_onnx import pipeline_for

import clflow
from clflow.sources import video


def detect(addresses, model, min_score):
    """Gives the cameras that failed as they were read. The others carry on without them."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (model_input,) = session.get_inputs()
    cameras = {
        f"camera {number}": video(address, reconnect=address.startswith("rtsp"))
        for number, address in enumerate(addresses)
    }
    # A live camera cannot wait for a slow model, and a file should lose nothing.
    overflow = {name: "drop_oldest" for name, camera in cameras.items() if camera.live}
    options = {"batch": 1 if model_input.shape[0] == 1 else 8, "overflow": overflow, "keep_source": True}
    with clflow.Engine() as engine, engine.multiplex(pipeline_for(model_input), cameras, **options) as results:
        for result in results:
            # While the model works on this batch, the next ones are decoded and prepared.
            found, *_ = session.run(None, {model_input.name: result["tensor"]})
            geometry = result.geometry["tensor"]
            for row, member in enumerate(result.members):
                boxes = geometry.to_source(found[row][found[row, :, 4] >= min_score, :4], item=row)
                where = {"camera": member.name, "frame": member.index, "time": member.source.time}
                print(json.dumps(where | {"boxes": boxes.round(1).tolist()}))
    return results.errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("videos", nargs="*", help="by default, a white square crossing the photo, at two sizes")
    parser.add_argument("--model", help="by default, one that finds what is white")
    parser.add_argument("--min-score", type=float, default=0.5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        videos = args.videos or [str(samples.write_clip(Path(folder, f"{scale}.mp4"), scale)) for scale in (1, 2)]
        model = args.model or samples.write_model(Path(folder, "bright.onnx"))
        sys.exit(bool(detect(videos, model, args.min_score)))
