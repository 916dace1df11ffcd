"""Runs docs/vision-recipes.md, and draws what its code made into docs/vision/: `python -m docs.recipe_pictures`."""

import contextlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import clflow
from tests.support import pages

DOCS = Path(__file__).resolve().parent
_HEIGHT, _GAP = 240, 12


def faces(made):
    scene = Image.fromarray(made.scene)
    for x, y in made.landmarks.reshape(-1, 2):
        ImageDraw.Draw(scene).ellipse((x - 5, y - 5, x + 5, y + 5), "cyan")
    crops = (made.faces["output"].transpose(0, 2, 3, 1) * 127.5 + 127.5).round().astype("uint8")
    return scene, Image.fromarray(np.vstack(crops))


def document(made):
    return made.desk, ImageOps.expand(Image.fromarray(made.flat[..., 0]), 1, "gray")


def camera(made):
    return made.seen, Image.fromarray(made.straight)


def sliced(made):
    field, (count, _, height, width) = made.field.copy(), made.sliced["output"].shape
    for item in range(count):
        window = made.sliced.geometry["output"].to_source([0, 0, width - 1, height - 1], item=item)
        ImageDraw.Draw(field).rectangle(window.tolist(), outline=("yellow", "black")[item % 2], width=4)
    for box in made.boxes:
        ImageDraw.Draw(field).rectangle(np.add(box, [-9, -9, 8, 8]).tolist(), outline="cyan", width=6)
    return [field]


def detections(made):
    scene, candidates = Image.fromarray(made.photo), made.head[:4, made.head[4:].any(axis=0)].T
    corners = np.tile(candidates[:, :2], 2) + np.tile(candidates[:, 2:], 2) * [-0.5, -0.5, 0.5, 0.5]
    for box in corners * made.scale + made.shift:
        ImageDraw.Draw(scene).rectangle(box.tolist(), outline="yellow")
    for box in made.detected["boxes"][:3]:
        ImageDraw.Draw(scene).rectangle(box.tolist(), outline="cyan", width=3)
    crops = (made.detected["crops"][:3].transpose(0, 2, 3, 1) * 255).round().astype("uint8")
    return scene, Image.fromarray(np.vstack(crops))


def motion(made):
    *_, frame = made.camera(25)
    (mask, box), scene = made.moved["yard"], Image.fromarray(frame[:360]).convert("RGB")
    ImageDraw.Draw(scene).rectangle(box.tolist(), outline="cyan", width=4)
    return scene, Image.fromarray(mask[..., 0] * 255)


def overlay(made):
    palette = np.uint8(made.overlay["stages"][2]["table"])
    decode = {"inputs": {"frame": {"format": "nv12"}}, "stages": [{"op": "convert_color", "to": "rgb"}]}
    return map(Image.fromarray, (palette[made.logits.argmax(axis=0)], clflow.run_sync(decode, made.nv12)["output"]))


def side_by_side(parts):
    parts = [part.resize((part.width * _HEIGHT // part.height, _HEIGHT), Image.LANCZOS) for part in parts]
    sheet, left = Image.new("RGB", (sum(part.width + _GAP for part in parts) - _GAP, _HEIGHT), "white"), 0
    for part in parts:
        sheet.paste(part, (left, 0))
        left += part.width + _GAP
    return sheet


def main():
    with contextlib.chdir(DOCS.parent):
        made = pages.run(str(DOCS / "vision-recipes.md"))
    (DOCS / "vision").mkdir(exist_ok=True)
    for draw in (faces, document, camera, sliced, detections, motion, overlay):
        side_by_side(draw(made)).save(DOCS / "vision" / f"{draw.__name__}.jpg", quality=80, optimize=True)


if __name__ == "__main__":
    main()
