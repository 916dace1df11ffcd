"""Runs an ONNX detector on a video, and prints each frame's boxes in the video's own pixels, as JSON lines.

python examples/video_onnx.py [VIDEO] [--model MODEL.onnx]

The model takes (1, 3, height, width) RGB in 0..1. Its first output has rows that start x1, y1, x2, y2, score.
"""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import onnxruntime
import samples

import clflow
import clflow.sources
from clflow import stages as s


def pipeline_for(model_input):
    height, width = (side if isinstance(side, int) else 640 for side in model_input.shape[2:])
    return clflow.Pipeline(
        inputs={"frame": clflow.Input(format="nv12")},  # the decoder's own YUV format overrides this
        stages=[
            s.ConvertColor(to="rgb"),
            s.Letterbox(height=height, width=width),
            s.Normalize(scale=1 / 255),
            s.ToLayout(layout="NCHW"),
            s.Cast(dtype="float16" if model_input.type == "tensor(float16)" else "float32", name="tensor"),
        ],
    )


async def detect(video, model, min_score):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    (model_input,) = session.get_inputs()
    async with clflow.stream(pipeline_for(model_input), clflow.sources.video(video)) as results:
        async for result in results:
            # While the model works on this frame, the next ones are decoded and prepared.
            found, *_ = await asyncio.to_thread(session.run, None, {model_input.name: result["tensor"]})
            rows = found.reshape(-1, found.shape[-1])
            boxes = result.geometry["tensor"].to_source(rows[rows[:, 4] >= min_score, :4])
            print(json.dumps({"frame": result.index, "boxes": boxes.round(1).tolist()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("video", nargs="?", help="by default, a white square crossing the photo")
    parser.add_argument("--model", help="by default, one that finds what is white")
    parser.add_argument("--min-score", type=float, default=0.5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        video = args.video or samples.write_clip(Path(folder, "clip.mp4"))
        model = args.model or samples.write_model(Path(folder, "bright.onnx"))
        asyncio.run(detect(video, model, args.min_score))
