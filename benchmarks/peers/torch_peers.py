"""The same jobs in torch and torchvision, each written for speed. Either is None if it is not installed."""

import functools

import numpy as np

from benchmarks.harness import peer, scaled
from benchmarks.peers import MEAN, STD, letterbox_fit

torch, v2, ops = peer("torch"), peer("torchvision.transforms.v2"), peer("torchvision.ops")


def has_cuda():
    return bool(torch) and torch.cuda.is_available()


def cuda_seconds(work, repeats=9):
    """The time that torch's kernels take on the device, without the gaps between their launches."""
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(scaled(repeats)):
            work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) * 1e-6 / scaled(repeats)


def planar_rgb(frames):
    """(N, H * 3 / 2, W) NV12 in float arithmetic, so it is close to OpenCV's values but not equal."""
    count, height, width = frames.shape[0], frames.shape[1] * 2 // 3, frames.shape[2]
    y = (frames[:, :height].float() - 16).clamp(min=0) * 1.164
    chroma = frames[:, height:].reshape(count, height // 2, 1, width // 2, 1, 2).float() - 128
    u, v = chroma.expand(-1, -1, 2, -1, 2, -1).reshape(count, height, width, 2).unbind(-1)
    return torch.stack([y + 1.596 * v, y - 0.813 * v - 0.391 * u, y + 2.018 * u], 1).clamp(0, 255)


def camera(frames):
    rgb = planar_rgb(frames)
    size, (top, bottom, left, right) = letterbox_fit(*rgb.shape[2:])
    small = torch.nn.functional.interpolate(rgb, size, mode="bilinear")
    return (torch.nn.functional.pad(small, (left, right, top, bottom), value=114) / 255).half()


@functools.cache
def imagenet_recipe():
    steps = [v2.Resize(256, antialias=True), v2.CenterCrop(224), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([*steps, v2.Normalize(MEAN.tolist(), STD.tolist())])


def imagenet(rgb):
    """On uint8 in channels-last order, which is its fastest path on a CPU."""
    return imagenet_recipe()(torch.from_numpy(rgb).permute(2, 0, 1)).numpy()[None]


@functools.cache
def normalizing(device):
    return [torch.from_numpy(each).view(1, 3, 1, 1).to(device) for each in (-MEAN / STD, 1 / (255 * STD))]


def _normalized(batch):
    """From uint8 to ImageNet's floats in one pass."""
    offset, scale = normalizing(batch.device)
    return torch.addcmul(offset, batch, scale)


@functools.cache
def _pinned(role, count, dtype):
    """Memory that is pinned once, for the uploads or the downloads of every call."""
    return torch.empty(count, dtype=dtype, pin_memory=True)


def _uploaded(pictures, device, packed):
    """As (1, 3, H, W) views. `packed` copies them into one pinned block, which is then uploaded at once."""
    tensors = [torch.from_numpy(picture) for picture in pictures]
    if packed:
        sizes = [picture.size for picture in pictures]
        block = _pinned("up", 128 << 20, torch.uint8)[: sum(sizes)]
        for part, tensor in zip(block.split(sizes), tensors):
            part.copy_(tensor.view(-1))
        parts = block.to(device, non_blocking=True).split(sizes)
        tensors = [part.view(picture.shape) for part, picture in zip(parts, pictures)]
    return [tensor.to(device, non_blocking=True)[None].permute(0, 3, 1, 2) for tensor in tensors]


def imagenet_list(pictures, device, packed=False):
    """Host to host: each picture is resized by itself, then all are normalized together."""
    resize, crop = v2.functional.resize, v2.functional.center_crop
    crops = [crop(resize(each, [256], antialias=True), [224, 224]) for each in _uploaded(pictures, device, packed)]
    batch = _normalized(torch.cat(crops))
    if batch.is_cuda:
        batch = _pinned("down", batch.numel(), batch.dtype).view(batch.shape).copy_(batch.contiguous())
    return batch.numpy()


def roi_crops(rgb, boxes, device, packed=False):
    """Normalized crops of 224x224, finished and left on the device. The frame is normalized, as it is the smaller."""
    (frame,) = _uploaded([rgb], device, packed)
    rois = torch.from_numpy(np.pad(boxes, [(0, 0), (1, 0)])).to(device, non_blocking=True)
    crops = ops.roi_align(_normalized(frame), rois, 224, sampling_ratio=1, aligned=True)
    if crops.is_cuda:
        torch.cuda.synchronize()
    return crops
