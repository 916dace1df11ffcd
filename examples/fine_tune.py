"""Fine-tunes a timm model on a folder that has a subfolder of pictures for each class.

python examples/fine_tune.py [FOLDER] [--model timm/resnet18.a1_in1k] [--epochs 3] [-o WEIGHTS.pt]

The model is downloaded from the Hugging Face Hub. With no folder, it learns to tell two parts of cat.jpg apart.
"""

import argparse
import tempfile
from pathlib import Path

import timm
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import clflow


def write_samples(folder):
    photo = Image.open(Path(__file__).with_name("cat.jpg"))
    for name, (left, top) in {"eye": (110, 60), "nose": (200, 170)}.items():
        (folder / name).mkdir()
        for shift in range(20):
            photo.crop((left + shift, top, left + shift + 110, top + 110)).save(folder / name / f"{shift}.jpg")
    return folder


def fine_tune(folder, name, epochs, batch_size, size):
    # The data set gives paths, so that clflow reads and decodes the files.
    dataset = ImageFolder(folder, loader=Path)
    parts = torch.utils.data.random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=len(dataset.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    config = timm.data.resolve_model_data_config(model) | ({"input_size": (3, size, size)} if size else {})
    augment = {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    training = clflow.Pipeline.from_torchvision(timm.data.create_transform(**config, **augment))
    evaluation = clflow.Pipeline.from_torchvision(timm.data.create_transform(**config))
    options = {"batch_size": batch_size, "errors": "skip", "on_device": device == "cuda" and "cuda"}
    train = clflow.Loader(parts[0], training, shuffle=True, seed=0, **options)
    held_out = clflow.Loader(parts[1], evaluation, **options)

    def tensors(batch):
        return batch.torch()["tensor"], torch.as_tensor(batch.extra[0], device=device)

    # These mix pictures of a batch, and their labels, so they stay in torch.
    mix = v2.RandomChoice([kind(num_classes=len(dataset.classes)) for kind in (v2.MixUp, v2.CutMix)])
    for epoch in range(epochs):
        model.train()
        # Batch normalization needs two pictures, which a last batch or one with skipped files may lack.
        for batch in (batch for batch in train if len(batch.members) > 1):
            x, shares = mix(*tensors(batch))
            loss = torch.nn.functional.cross_entropy(model(x), shares)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = torch.cat([model(x).argmax(1) == labels for x, labels in map(tensors, held_out)])
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}, held-out accuracy {right.float().mean():.2f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, help="the side of the model's input; by default its own")
    parser.add_argument("-o", "--output", help="a .pt file for the weights")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as samples:
        folder = args.folder or write_samples(Path(samples))
        model = fine_tune(folder, args.model, args.epochs, args.batch_size, args.size)
    if args.output:
        torch.save(model.state_dict(), args.output)
