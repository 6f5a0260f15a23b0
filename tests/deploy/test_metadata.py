"""The promise that an export with metadata of format 2 is read by every later release.

`metadata_2.tar.xz` was made once, by version 0.3.0, and must never be made again. It holds a raw ONNX file with tiles
and box voting, a picture, and in `expected.json` what its checkpoint detected.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import detector
from detector.structures import Detections
from tests.inference.samples import CLASSES, assert_same, write_checkpoint


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("metadata_2.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def model(stored):
    return detector.load(stored / "tiled.onnx", device="cpu")


def entries(path):
    return onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map


def test_it_detects_what_its_checkpoint_did(stored, model):
    expected = json.loads((stored / "expected.json").read_text())
    found = model(stored / expected["picture"])
    assert_same(found, Detections(*(np.array(expected[key]) for key in ("boxes", "scores", "labels"))))


def test_it_keeps_its_options(model):
    assert model.size == (64, 96)
    assert model.options.confidence == 0.3
    assert model.options.nms == 0.5
    assert model.options.box_voting
    assert model.options.tile == 96
    assert model.options.overlap == 0.3
    assert model.options.flips == ("horizontal",)


def test_it_keeps_what_was_known_of_its_model(model):
    assert model.classes == CLASSES
    assert model.info.best_confidence == 0.2
    assert model.info.settings["max_detections"] == 300
    assert model.info.settings["val_fraction"] == 0.25
    assert model.info.lineage.trained == {"AAAAAAAA", "BBBBBBBB"}
    assert model.info.lineage.validated == {"CCCCCCCC"}


def test_a_new_export_has_every_entry_that_it_has(stored, tmp_path):
    """Programs of other people read them."""
    checkpoint = detector.load(write_checkpoint(tmp_path / "new.pth"), device="cpu")
    new, old = detector.export(checkpoint, tmp_path / "new.onnx", opset=17), stored / "tiled.onnx"
    assert entries(old)["format_version"] == "2"
    assert entries(new).keys() >= entries(old).keys()
