"""The examples that run a published model, against transformers' own processor and the same model."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.support import expected_images
from tests.support.common import ROOT
from tests.support.picture_files import encoded

pytestmark = pytest.mark.heavy


def run(script, *arguments):
    """In this process, which has imported torch already."""
    with mock.patch("sys.argv", [script, *map(str, arguments)]):
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")


def test_a_folders_embeddings_are_transformers_and_broken_files_are_left_out(tmp_path, caplog):
    import torch
    import transformers

    photo = expected_images.photo()
    good = {
        "a.jpg": encoded(photo, "JPEG"),
        "c.JPEG": encoded(photo[:200], "JPEG", orientation=6),
        "inner/clear.png": encoded(np.dstack([photo, photo[..., 0]])),
        "inner/grey.jpg": encoded(photo[:, :180, 1], "JPEG"),
    }
    (tmp_path / "inner").mkdir()
    for name, data in (good | {"b.jpg": good["a.jpg"][:2000], "d.png": b"", "e.png": b"", "f.png": b""}).items():
        (tmp_path / name).write_bytes(data)
    run("embed_folder.py", tmp_path, "--batch-size", 2, "-o", tmp_path / "out.npz")

    name = "facebook/dinov2-small"
    pixels = transformers.AutoImageProcessor.from_pretrained(name)([str(tmp_path / each) for each in good])
    model = transformers.AutoModel.from_pretrained(name)
    with torch.inference_mode():
        expected = model(torch.stack(pixels["pixel_values"])).pooler_output.numpy()
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["files"].tolist() == list(good)
        np.testing.assert_allclose(saved["embeddings"], expected, atol=1e-4, rtol=0, strict=True)
    assert "b.jpg" in caplog.text and "d.png" in caplog.text


def test_the_service_gives_each_client_its_own_labels(tmp_path):
    import transformers
    from fastapi.testclient import TestClient

    name, photo = "microsoft/resnet-50", expected_images.photo()
    uploads = [encoded(photo[: 300 - 50 * k, 40 * k :], "JPEG") for k in range(5)]
    for at, upload in enumerate(uploads):
        (tmp_path / f"{at}.jpg").write_bytes(upload)
    classifier = transformers.pipeline("image-classification", name)
    expected = classifier([Image.open(tmp_path / f"{at}.jpg") for at in range(5)], top_k=5)
    assert "cat" in expected[0][0]["label"]

    with mock.patch("uvicorn.run") as serve:
        run("service.py", "--model", name)
    with TestClient(serve.call_args.args[0]) as client, ThreadPoolExecutor(7) as clients:
        bodies = [uploads[0][:2000], *uploads, b"no picture"]
        cut, *answers, text = clients.map(lambda body: client.post("/classify", content=body), bodies)
    assert (cut.status_code, text.status_code) == (415, 415)
    for answer, labels in zip(answers, expected, strict=True):
        assert answer.json() == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in labels]
