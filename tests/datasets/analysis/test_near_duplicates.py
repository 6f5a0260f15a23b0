import json

import cv2
import numpy as np
import pytest

from detector.datasets import load_dataset
from detector.datasets.analysis import near_duplicates
from detector.datasets.analysis.near_duplicates import are_near_duplicates, signature
from detector.datasets.images.thumbnails import thumbnail
from detector.datasets.summary import audit
from tests.datasets.footage import fixed_camera, jpeg, scene, yolo

COPIES = {
    "smaller": lambda image: cv2.resize(image, (100, 75), interpolation=cv2.INTER_AREA),
    "stretched": lambda image: cv2.resize(image, (640, 640)),
    "recompressed": lambda image: cv2.imdecode(np.frombuffer(jpeg(image, 15), np.uint8), cv2.IMREAD_COLOR),
    "darker": lambda image: image // 2,
    "an object has moved in": lambda image: cv2.circle(image.copy(), (90, 90), 9, (0, 0, 0), cv2.FILLED),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_is_like_its_original_and_no_other(copy):
    originals = np.stack([signature(scene(seed)) for seed in range(12)])
    copies = np.stack([signature(COPIES[copy](scene(seed))) for seed in range(12)])
    np.testing.assert_array_equal(are_near_duplicates(copies, originals), np.eye(12, dtype=bool))
    assert are_near_duplicates(originals, copies[3]).nonzero()[0].tolist() == [3]


def test_letterbox_bars_and_flat_tones_make_no_images_alike():
    barred = [cv2.copyMakeBorder(scene(seed), 150, 150, 0, 0, cv2.BORDER_CONSTANT) for seed in range(12)]
    flat = [np.full((50, 70, 3), tone, np.uint8) for tone in (0, 90, 200)]
    signatures = np.stack([signature(image) for image in barred + flat])
    assert not np.triu(are_near_duplicates(signatures, signatures), 1).any()


def test_check_names_copies_and_panned_frames_across_splits(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(near_duplicates, "_CANDIDATES", 4)  # As in a large dataset, most are never tried.
    images = {f"train/{seed}.jpg": jpeg(scene(seed)[:200, :280]) for seed in range(30)}
    images |= {
        "val/copy.jpg": jpeg(COPIES["smaller"](scene(1)[:200, :280]), 40),
        "val/panned.jpg": jpeg(scene(2)[8:208, 18:298]),
        "val/exact.jpg": images["train/3.jpg"],
        "val/new.jpg": jpeg(scene(99)),
        "test/exact.jpg": images["train/4.jpg"],
    }
    root = yolo(tmp_path / "set", images)
    output = cli("check", root, "--json", tmp_path / "report.json").stdout
    pairs = json.loads((tmp_path / "report.json").read_text())["near_duplicates"]
    expected = {
        "val/copy.jpg": "train/1.jpg",
        "val/panned.jpg": "train/2.jpg",
        "test/exact.jpg": "train/4.jpg",
    }
    assert {p["file"]: p["train_file"] for p in pairs} == {
        str(root / a): str(root / b) for a, b in expected.items()
    }
    assert "2 of 4, which flatters AP" in output
    assert f"{root / 'val/panned.jpg'}: like {root / 'train/2.jpg'}" in output


def test_without_a_validation_split_the_share_to_be_held_out_is_compared(tmp_path):
    report = audit(load_dataset(yolo(tmp_path, {f"{i}.jpg": x for i, x in enumerate(fixed_camera(20))})))
    assert len(report.near_duplicates) == report.compared["held-out"] > 0


def test_among_many_images_a_window_of_them_is_enough_to_find_the_copy(monkeypatch):
    monkeypatch.setattr(near_duplicates, "_WINDOW", 32)
    images = np.stack([thumbnail(scene(seed, (32, 32))) for seed in range(400)])
    noisy = np.random.default_rng(0).normal(images, 4).clip(0, 255).astype(np.uint8)
    rows, alike = near_duplicates.most_alike(noisy, near_duplicates.signatures(images))
    assert (rows[np.arange(400), alike.argmax(axis=1)] == np.arange(400)).mean() > 0.97


@pytest.mark.parametrize(("name", "least", "most"), [("football", 25, 49), ("bccd", 1, 3), ("coco", 0, 0)])
def test_real_datasets(real_data, name, least, most):
    assert least <= len(audit(load_dataset(real_data / name)).near_duplicates) <= most
