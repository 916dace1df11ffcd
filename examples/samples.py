"""Writes clip.mp4, a white square crossing the photo, and bright.onnx, a detector that finds it.

python examples/samples.py [FOLDER]
"""

import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
bright (float[1, 3, 640, 640] images) => (float[1, 1, 5] detections) {
    channels = Constant <value_ints = [0, 1]> ()
    darkest = ReduceMin <keepdims = 0> (images, channels)
    threshold = Constant <value_float = 0.65> ()
    bright = Greater (darkest, threshold)
    mask = Cast <to = 1> (bright)
    down = Constant <value_ints = [0]> ()
    across = Constant <value_ints = [1]> ()
    columns = ReduceMax <keepdims = 0> (mask, down)
    rows = ReduceMax <keepdims = 0> (mask, across)
    left = ArgMax (columns)
    top = ArgMax (rows)
    right = ArgMax <select_last_index = 1> (columns)
    bottom = ArgMax <select_last_index = 1> (rows)
    pixels = Concat <axis = 0> (left, top, right, bottom)
    past = Constant <value_ints = [0, 0, 1, 1]> ()
    edges = Add (pixels, past)
    box = Cast <to = 1> (edges)
    score = ReduceMax (rows)
    detection = Concat <axis = 0> (box, score)
    detections = Unsqueeze (detection, channels)
}
"""


def write_clip(path):
    """30 frames of 360x644 in H.264. In frame k, the square's box is (20 + 18k, 40 + 8k, 68 + 18k, 88 + 8k)."""
    background = np.asarray(Image.open(Path(__file__).with_name("cat.jpg")).resize((644, 360))) // 2
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=30, width=644, height=360, options={"crf": "16"})
        for k in range(30):
            picture = background.copy()
            picture[40 + 8 * k : 88 + 8 * k, 20 + 18 * k : 68 + 18 * k] = 255
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        file.mux(stream.encode())
    return path


def write_model(path):
    """One row of (x1, y1, x2, y2, score): the box around all that is nearly white."""
    import onnx

    onnx.save(onnx.parser.parse_model(MODEL), path)
    return path


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else ".")
    print("wrote", write_clip(folder / "clip.mp4"), "and", write_model(folder / "bright.onnx"))
