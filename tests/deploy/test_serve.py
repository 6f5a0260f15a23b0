"""The example of an HTTP service, copied as a user would and started on loopback."""

import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest

import detector
from detector.structures import Detections
from tests.inference.samples import CLASSES, assert_same, picture, write_task_checkpoint

TOOLS = Path(__file__).parents[2] / "tools"


def png(image):
    return cv2.imencode(".png", image)[1].tobytes()


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    model = detector.load(write_task_checkpoint(folder / "m.pth", "keypoints"), device="cpu")
    detector.export(model, folder / "m.onnx", opset=13)
    for name in ("serve.py", "standalone.py"):
        shutil.copy(TOOLS / name, folder)
    return folder


@pytest.fixture(scope="module")
def address(device):
    command = [sys.executable, "serve.py", "m.onnx", "--port=0", "--max-mb=1", "--conf=0.3"]
    with subprocess.Popen(command, cwd=device, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = urlsplit(process.stdout.readline().split()[-1])
            assert url.hostname == "127.0.0.1"
            yield url.hostname, url.port
        finally:
            process.terminate()


def ask(address, body=None, method="POST", headers=None, hang_up=False):
    with closing(HTTPConnection(*address, timeout=60)) as connection:
        connection.request(method, "/", body, headers or {})
        if hang_up:
            connection.sock.shutdown(socket.SHUT_WR)
        response = connection.getresponse()
        return response.status, json.load(response)


def test_each_client_gets_the_detections_in_its_image_while_another_stalls(device, address):
    pictures, model = [picture(seed) for seed in range(4)], detector.load(device / "m.onnx", confidence=0.3)
    with socket.create_connection(address), ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda each: ask(address, png(each)), pictures))
    for (status, rows), expected in zip(answers, model(pictures, channels="bgr"), strict=True):
        assert status == 200
        found = Detections(*(np.array([row[key] for row in rows]) for key in ("box", "score", "label")))
        assert_same(found, expected)
        assert [row["name"] for row in rows] == [CLASSES[label] for label in found.labels]
        np.testing.assert_allclose([row["keypoints"] for row in rows], expected.keypoints, atol=0.02)


@pytest.mark.parametrize(
    ("make", "options", "status", "remedy"),
    [
        pytest.param(lambda: b"", {}, 400, "--data-binary", id="empty"),
        pytest.param(lambda: b"--part\r\n\r\n" + png(picture()), {}, 400, "not a form", id="form"),
        pytest.param(lambda: png(picture())[:200], {}, 400, "not an image", id="damaged"),
        pytest.param(lambda: png(np.zeros((8001, 8000), np.uint8)), {}, 400, "64,000,000 pixels", id="huge"),
        pytest.param(lambda: bytes(20 * 10**6), {}, 413, "1,000,000 bytes", id="heavy"),
        pytest.param(lambda: None, {"headers": {"Content-Length": "-1"}}, 411, "Length", id="no length"),
        pytest.param(
            lambda: b"half", {"headers": {"Content-Length": "8"}, "hang_up": True}, 400, "broke off", id="cut"
        ),
    ],
)
def test_a_bad_upload_is_explained_and_the_service_goes_on(address, make, options, status, remedy):
    given, answer = ask(address, make(), **options)
    assert given == status
    assert remedy in answer["error"]
    assert ask(address, method="GET") == (200, {"task": "keypoints", "classes": [*CLASSES], "size": [64, 96]})


def test_a_port_that_is_taken_is_explained(device, address):
    command = [sys.executable, "serve.py", "m.onnx", f"--port={address[1]}"]
    result = subprocess.run(command, cwd=device, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "in use" in result.stderr
