"""Packs a convolution's weights into textures, which a hand-written pyopencl kernel then reads on the device.

python examples/weight_textures.py [LAYER.npz] [-o FEATURES.npy]

LAYER.npz holds `weights`, as (outputs, 3, height, width), and `bias`. The convolution is applied to the photo.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
from PIL import Image

import clflow
from clflow import stages as s

# One work-item makes four output channels of one pixel. There is no padding, and the stride is 1.
SOURCE = """
kernel void convolve(read_only image2d_t input, read_only image2d_t filter, read_only image2d_t bias,
                     write_only image2d_t output, int width, int filter_height, int filter_width) {
    int block = get_global_id(0) / width, x = get_global_id(0) % width, y = get_global_id(1);
    float4 sum = read_imagef(bias, (int2)(block, 0));
    for (int dy = 0; dy < filter_height; dy++)
        for (int dx = 0; dx < filter_width; dx++) {
            float4 pixel = read_imagef(input, (int2)(x + dx, y + dy));
            int row = (block * filter_height + dy) * filter_width + dx;
            sum += pixel.x * read_imagef(filter, (int2)(0, row));
            sum += pixel.y * read_imagef(filter, (int2)(1, row));
            sum += pixel.z * read_imagef(filter, (int2)(2, row));
        }
    write_imagef(output, (int2)(get_global_id(0), y), sum);
}
"""


def convolve(engine, photo, weights, bias):
    # These results are pyopencl images in engine.context. They never come back to the host.
    layer = engine.run_sync("conv_weights", {"weights": weights, "bias": bias}, on_device=True)
    texture = engine.run_sync("mobile_gpu_input", photo, on_device=True)["texture"]

    channels, _, filter_height, filter_width = weights.shape
    height, width = photo.shape[0] - filter_height + 1, photo.shape[1] - filter_width + 1
    size = (width * -(-channels // 4), height)
    rgba = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    output = cl.create_image(engine.context, cl.mem_flags.READ_WRITE, rgba, size)
    kernel = cl.Program(engine.context, SOURCE).build().convolve
    scalars = np.int32([width, filter_height, filter_width])
    done = kernel(engine.queue, size, None, texture, layer["filter"], layer["bias_image"], output, *scalars)

    unpack = clflow.Pipeline(
        inputs={"packed": clflow.Input(image="activation", layout="NCHW", shape=[1, channels, height, width])},
        stages=[s.FromImage(name="features")],
    )
    return engine.run_sync(unpack, output, wait_for=[done])["features"]


def edge_detector():
    sobel = np.outer([1, 2, 1], [-1, 0, 1]) / 12
    return {"weights": np.array([[sobel] * 3, [sobel.T] * 3]), "bias": np.zeros(2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layer", nargs="?", help="by default, an edge detector")
    parser.add_argument("-o", "--output", help="a .npy file for the features")
    args = parser.parse_args()
    warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers log every build, even a clean one
    layer = np.load(args.layer) if args.layer else edge_detector()
    weights, bias = np.float32(layer["weights"]), np.float32(layer["bias"])
    if weights.ndim != 4 or weights.shape[1] != 3:
        parser.error(f"the weights must be (outputs, 3, height, width), not {weights.shape}")
    photo = np.asarray(Image.open(Path(__file__).with_name("cat.jpg")))
    with clflow.Engine() as engine:
        features = convolve(engine, photo, weights, bias)
    print(f"features {features.shape}, from {features.min():.2f} to {features.max():.2f}")
    if args.output:
        np.save(args.output, features)
