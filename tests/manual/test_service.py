"""examples/service.py on a real uvicorn, over loopback."""

import contextlib
import http.client
import io
import time

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import expected_images
from tests.support.common import PHOTO, noise
from tests.support.picture_files import encoded

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def benchmark():
    from benchmarks.soaks import service

    return service


@pytest.fixture(scope="module")
def port(benchmark):
    with benchmark.server("examples/service.py", "--max-requests", 2) as (process, port):
        assert {each.laddr.ip for each in process.net_connections()} == {"127.0.0.1"}
        yield port


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def post(port, path, body, headers=()):
    with connect(port) as connection:
        connection.request("POST", path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def tensor_from(port, path, body):
    status, answer = post(port, path, body)
    assert status == 200, answer
    return np.load(io.BytesIO(answer))


def test_pictures_are_letterboxed(port):
    grey = expected_images.photo()[..., 1]
    uploads = [
        (PHOTO.read_bytes(), expected_images.photo()),
        (encoded(grey, orientation=6), np.dstack([np.rot90(grey, -1)] * 3)),
        (encoded(grey), np.dstack([grey] * 3)),
        (encoded(grey.astype(np.uint16) * 257), np.dstack([grey] * 3)),
    ]
    for body, rgb in uploads:
        expected = expected_images.letterboxed(rgb)[None]
        np.testing.assert_allclose(tensor_from(port, "/image", body), expected, atol=expected_images.LEVEL + 1e-6)


def test_a_raw_frame_equals_the_opencv_chain(port):
    frame = noise((135, 160), "uint8")
    expected = expected_images.letterboxed(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)).astype(np.float16)
    tensor = tensor_from(port, "/nv12?height=90&width=160", frame.tobytes())
    np.testing.assert_allclose(tensor, expected[None], atol=1.5 * expected_images.LEVEL, rtol=0, strict=True)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        ("/image", b"not a picture", {}, 415, "JPEG"),
        ("/image", encoded(np.zeros((2, 2), "uint8"), "TIFF"), {}, 415, "JPEG"),
        ("/image", b"", {}, 415, "JPEG"),
        ("/image", PHOTO.read_bytes()[:3000], {}, 415, "whole"),
        ("/image", b"", {"Content-Length": str(1 << 30)}, 413, "bytes"),
        ("/image", b"0\r\n\r\n", {"Transfer-Encoding": "chunked"}, 411, "Content-Length"),
        ("/classify", PHOTO.read_bytes(), {}, 404, "--model"),
        ("/nv12?height=4&width=4", bytes(23), {}, 422, "only 23"),
        ("/nv12?height=4&width=4", bytes(48), {}, 422, "only 24"),
        ("/nv12?height=4&width=4", b"", {}, 422, "only 0"),
        ("/nv12?height=4", bytes(24), {}, 422, "width"),
        ("/nv12?height=0&width=4", bytes(24), {}, 422, "height"),
        ("/nv12?height=4&width=99999999999", bytes(24), {}, 422, "width"),
    ],
    ids=range(13),
)
def test_a_bad_upload_is_the_clients_fault(port, path, body, headers, status, words):
    answered, answer = post(port, path, body, headers)
    assert (answered, words in answer.decode()) == (status, True), answer


def test_a_small_file_of_too_many_pixels_is_refused(port):
    assert post(port, "/image", encoded(Image.new("1", (8000, 8000))))[0] == 413


def wait_for_status(port, status):
    deadline = time.monotonic() + 20
    while (answered := post(port, "/nv12?height=4&width=4", bytes(24))[0]) != status:
        assert time.monotonic() < deadline, f"still {answered}, not {status}"


def test_overload_gets_503_until_the_stalled_clients_leave(port):
    with connect(port) as first, connect(port) as second:
        for connection in (first, second):
            connection.request("POST", "/image", b"half", {"Content-Length": "8"})
        time.sleep(1)
        wait_for_status(port, 503)
    wait_for_status(port, 200)


def test_64_clients_for_30_seconds_get_right_answers_in_flat_memory(benchmark):
    report = benchmark.measure(["examples/service.py"], benchmark.make_cases(), clients=64, seconds=30)
    assert report.wrong == 0
    assert len(report.latencies) > 64
    assert report.hung_up > 0
    assert report.growth <= benchmark.ALLOWED_GROWTH, report.thirds


def test_the_load_notices_wrong_answers_and_passes_the_peers(benchmark):
    (request, answer), (_, other) = benchmark.make_cases(2)
    peer = benchmark.opencv_arguments(2, 1)
    assert benchmark.measure(peer, [(request, answer)], clients=2, seconds=0.5).wrong == 0
    assert benchmark.measure(peer, [(request, other)], clients=2, seconds=0.5).wrong > 0
