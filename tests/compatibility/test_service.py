"""The routes and flags that examples/service.py has had since 48ebd2a. It is called in this process, with no socket."""

import io
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.heavy

SERVICE = str(Path(__file__).resolve().parents[2] / "examples" / "service.py")


def started(*flags):
    """The application, and the address that it would be served at."""
    with mock.patch("uvicorn.run") as serve, mock.patch("sys.argv", [SERVICE, *flags]):
        runpy.run_path(SERVICE, run_name="__main__")
    return serve.call_args.args[0], (serve.call_args.kwargs["host"], serve.call_args.kwargs["port"])


def test_flags():
    assert started()[1] == ("127.0.0.1", 8000)
    assert started("--host", "localhost", "--port", "8001", "--max-requests", "4")[1] == ("localhost", 8001)


def test_routes():
    from fastapi.testclient import TestClient

    Image.new("RGB", (64, 48), "white").save(picture := io.BytesIO(), "PNG")
    white = bytes([235] * 48 * 64 + [128] * 24 * 64)
    with TestClient(started()[0]) as client:
        for route, body, dtype in [
            ("/image", picture.getvalue(), "float32"),
            ("/nv12?height=48&width=64", white, "float16"),
        ]:
            response = client.post(route, content=body)
            assert (response.status_code, response.headers["content-type"]) == (200, "application/octet-stream")
            tensor = np.load(io.BytesIO(response.content))
            assert (tensor.dtype, tensor.shape) == (dtype, (1, 3, 640, 640))
            assert np.allclose(tensor[0, :, 80:560], 1)
        assert client.post("/image", content=b"no picture").status_code == 415
        assert client.post("/nv12", content=white).status_code == 422
        assert client.post("/nv12?height=480&width=640", content=white).status_code == 422
