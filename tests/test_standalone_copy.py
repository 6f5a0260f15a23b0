"""The file that users copy to a device gives the boxes of `predict`, without torch or the package."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import detector
from detector.structures import Detections
from tests.inference.samples import SETTINGS, assert_same, picture, write_checkpoint, write_picture

TESTS = Path(__file__).parent
STORED, BEST = 0.3, 0.2
ON_A_DEVICE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "detector", "onnx", "PIL", "loguru"]))
sys.argv[0] = "standalone.py"
runpy.run_path("standalone.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    """A folder with the copied file, and a tiled model in two forms."""
    folder = tmp_path_factory.mktemp("device")
    shutil.copy(TESTS.parent / "tools/standalone.py", folder)
    best = write_checkpoint(folder / "best.pth", settings=SETTINGS | {"test_tile": 96}, confidence=BEST)
    for form in ("raw", "nms"):
        model = detector.load(best, confidence=STORED, device="cpu")
        detector.export(model, folder / f"{form}.onnx", form=form, opset=17)
    write_picture(folder / "large.png", size=(150, 200))
    return folder


def run_copy(device, *words):
    command = [sys.executable, "-I", "-c", ON_A_DEVICE, *map(str, words)]
    return subprocess.run(command, cwd=device, capture_output=True, text=True, check=False)


def found_by_copy(device, *words):
    done = run_copy(device, *words)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def detections(rows):
    return Detections(*(np.array([row[key] for row in rows]) for key in ("box", "score", "label")))


@pytest.mark.parametrize("name", ["raw.onnx", "nms.onnx"])
def test_it_cuts_the_models_tiles_and_keeps_its_threshold(device, name):
    found = detections(found_by_copy(device, name, "large.png"))
    model = detector.load(device / name, device="cpu")
    assert_same(found, model(device / "large.png"))
    assert len(found) > 2 * len(model(device / "large.png", tile=0))
    assert found.scores.min() >= STORED


@pytest.mark.parametrize(("typed", "threshold"), [("best", BEST), ("0.22", 0.22)])
def test_it_takes_another_threshold(device, typed, threshold):
    found = detections(found_by_copy(device, "raw.onnx", "large.png", "--conf", typed))
    model = detector.load(device / "raw.onnx", confidence=threshold, device="cpu")
    assert_same(found, model(device / "large.png"))
    assert found.scores.min() < STORED


def test_it_refuses_a_threshold_below_the_graphs_own_as_predict_does(device, cli):
    words = device / "nms.onnx", device / "large.png", "--conf", "best"
    assert cli("predict", "--no-save", "-c", *words).returncode == 2
    assert run_copy(device, *words).returncode == 2


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation.
    Image.fromarray(image).save(path, exif=exif)


def with_alpha(image):
    ramp = np.linspace(60, 255, image.shape[1]).astype(np.uint8)
    return np.dstack([image, np.broadcast_to(ramp, image.shape[:2])])


IMAGES = {
    "12_bits.png": lambda path: cv2.imwrite(path, picture().astype(np.uint16) * 16),
    "grey_12_bits.png": lambda path: cv2.imwrite(path, picture()[..., 0].astype(np.uint16) * 16),
    "grey.png": lambda path: cv2.imwrite(path, picture()[..., 0]),
    "alpha.png": lambda path: cv2.imwrite(path, with_alpha(picture())),
    "grey_alpha.png": lambda path: Image.fromarray(with_alpha(picture()[..., 0])).save(path),
    "turned.jpg": lambda path: turned(picture(), path),
    "turned.png": lambda path: turned(picture(), path),
    "turned_alpha.png": lambda path: turned(with_alpha(picture()), path),
}


@pytest.fixture(scope="module")
def found_in_images(device):
    for name, write in IMAGES.items():
        write(str(device / name))
    return found_by_copy(device, "raw.onnx", *IMAGES, "--conf", "best")


@pytest.mark.parametrize("name", IMAGES)
def test_it_reads_an_image_as_predict_does(device, found_in_images, name):
    model = detector.load(device / "raw.onnx", confidence="best", device="cpu")
    assert_same(detections([row for row in found_in_images if row["file"] == name]), model(device / name))


@pytest.mark.parametrize(
    ("archive", "name"),
    [
        ("exports_1", "raw.onnx"),
        ("exports_1", "nms.onnx"),
        ("exports_2", "raw.onnx"),
        ("exports_2", "nms.onnx"),
        ("exports_2", "tiled_voting.onnx"),
        ("metadata_2", "tiled.onnx"),
    ],
)
def test_it_reads_the_exports_of_every_release(device, tmp_path, archive, name):
    with tarfile.open(TESTS / f"deploy/{archive}.tar.xz") as stored:
        stored.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    expected = expected.get(name, expected)  # The files of the first archive share one result.
    rows = found_by_copy(device, tmp_path / name, tmp_path / expected.get("picture", "picture.png"))
    assert_same(
        detections(rows), Detections(*(np.array(expected[key]) for key in ("boxes", "scores", "labels")))
    )
