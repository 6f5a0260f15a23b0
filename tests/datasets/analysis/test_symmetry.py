import json

import cv2
import numpy as np
import pytest

from detector.datasets import Index, Record, load_dataset
from detector.datasets.analysis.findings import symmetry_findings
from detector.datasets.analysis.symmetry import measure_symmetry
from tests.inference.samples import picture

LETTER_F = np.array([(0, 0), (8, 0), (8, 2), (2, 2), (2, 4), (6, 4), (6, 5), (2, 5), (2, 8), (0, 8)]) / 8
LETTER_T = np.array([(0, 0), (8, 0), (8, 2), (5, 2), (5, 8), (3, 8), (3, 2), (0, 2)]) / 8


def mirrored(outline):
    return outline * (-1, 1) + (1, 0)


def any_way_up(outline, rng):
    outline = mirrored(outline) if rng.random() < 0.5 else outline
    for _ in range(rng.integers(4)):
        outline = mirrored(outline[:, ::-1])
    return outline


def drawn(folder, outline_of, classes=("letter",), images=100):
    """Four shaky letters an image. `outline_of(label, rng)` gives each one's corners in the unit square."""
    rng, records = np.random.default_rng(0), []
    for number in range(images):
        image, labels = np.full((48, 192, 3), 40, np.uint8), rng.integers(len(classes), size=4).tolist()
        for place, label in enumerate(labels):
            outline = outline_of(label, rng)
            corners = (outline + rng.normal(0, 0.03, outline.shape)) * 35 + (48 * place + 6, 6)
            cv2.fillPoly(image, [corners.round().astype(np.int32)], (220, 220, 220))
        cv2.imwrite(str(path := folder / f"{number}.png"), image)
        records.append(Record(path, (48, 192), [(48 * i + 4, 4, 48 * i + 44, 44) for i in range(4)], labels))
    return Index.from_records(classes, records)


def settings_for(index):
    return {name: value for each in symmetry_findings([index]) for name, value in each.settings.items()}


@pytest.mark.parametrize(
    ("outline_of", "expected"),
    [
        pytest.param(lambda *_: LETTER_F, {"flip_prob": 0}, id="F"),
        pytest.param(lambda *_: LETTER_T, {}, id="T"),
        pytest.param(lambda *_: LETTER_T[:, ::-1], {"flip_prob": 0, "vflip_prob": 0.5}, id="T on its side"),
        pytest.param(
            lambda _, rng: any_way_up(LETTER_F, rng), {"vflip_prob": 0.5, "rot90_prob": 0.75}, id="any"
        ),
    ],
)
def test_only_the_flips_and_turns_that_the_objects_survive_are_used(tmp_path, outline_of, expected):
    assert settings_for(drawn(tmp_path, outline_of)) == expected


def test_two_classes_that_mirror_each_other_are_found_though_the_whole_is_symmetric(tmp_path):
    index = drawn(tmp_path, lambda label, _: mirrored(LETTER_F) if label else LETTER_F, ("one", "other"))
    flip = measure_symmetry([index]).flip
    assert flip.preference < 0.6
    assert flip.pair == ("one", "other")
    assert flip.harmful is True


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("turn_l", "turn_r"), {"flip_prob": 0}),
        (("Left hand", "Right hand"), {"flip_prob": 0}),
        (("noLeftTurn", "noRightTurn"), {"flip_prob": 0}),
        (("turnleft", "turnright"), {"flip_prob": 0}),
        (("red light", "green light"), {"hsv_strength": (0, 30, 30)}),
        (("red blood cell", "white blood cell"), {}),
        (("leftovers", "copyright"), {}),
        (("left door", "right window"), {}),
    ],
)
def test_pairs_of_names_are_evidence(tmp_path, classes, expected):
    assert settings_for(drawn(tmp_path, lambda *_: LETTER_T, classes, images=3)) == expected


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_copies_of_one_image_prove_no_symmetry(tmp_path, copies):
    index = drawn(tmp_path, lambda *_: LETTER_F, images=copies)
    noise = np.random.default_rng(0).integers(256, size=(48, 192, 3), dtype=np.uint8)
    for number in range(copies):
        cv2.imwrite(str(tmp_path / f"{number}.png"), noise)
    assert not settings_for(index).keys() & {"vflip_prob", "rot90_prob"}


def test_too_few_boxes_or_unreadable_images_change_nothing(tmp_path):
    index = drawn(tmp_path, lambda *_: LETTER_F, images=1)
    assert settings_for(index) == {}
    (tmp_path / "0.png").write_bytes(b"no image")
    assert settings_for(index) == {}
    assert settings_for(index.keep_boxes(np.zeros(4, bool))) == {}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("road-signs", {"flip_prob": 0, "hsv_strength": (0, 30, 30)}),
        ("aquarium", {}),
        ("bccd", {"vflip_prob": 0.5}),
    ],
)
def test_real_datasets(real_data, name, expected):
    assert settings_for(load_dataset(real_data / name).splits["train"]) == expected


def test_check_shows_the_findings_and_their_settings(cli, real_data, tmp_path):
    result = cli("check", real_data / "football", "--tsize", 416, "--json", tmp_path / "report.json")
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert all(finding["fact"] in result.stdout for finding in findings)
    [settings] = [finding["settings"] for finding in findings if finding["settings"]]
    assert settings["train_on_crops"] is True
    assert max(settings["test_size"]) == 1280
    assert "decline with train_on_crops=false" in result.stdout


def filmed(folder, scenes, frames):
    """Each scene has a background and four random shapes of its own, which drift from frame to frame."""
    rng, records = np.random.default_rng(0), []
    for scene in range(scenes):
        outlines, starts = rng.random((4, 7, 2)) * 30, rng.integers((0, 0), (16, 50), (4, 2))
        for frame in range(frames):
            image, corners = (
                picture(scene, (96, 192)) // 2,
                starts + [(44 * i + frame // 2, 0) for i in range(4)],
            )
            for outline, corner in zip(outlines, corners, strict=True):
                cv2.fillPoly(image, [(outline + corner).astype(np.int32)], (220, 220, 220))
            cv2.imwrite(str(path := folder / f"{scene}_{frame}.png"), image)
            records.append(Record(path, (96, 192), np.hstack([corners, corners + 30]), 0))
    return Index.from_records(["shape"], records)


@pytest.mark.parametrize(("scenes", "frames"), [(30, 4), (8, 12), (1, 20)])
def test_frames_of_one_scene_prove_no_asymmetry(tmp_path, scenes, frames):
    flip = measure_symmetry([filmed(tmp_path, scenes, frames)]).flip
    assert flip.preference < 0.7
    assert not flip.harmful


@pytest.mark.parametrize("images", [3, 4, 6, 10])
@pytest.mark.parametrize("are_mirrored", [True, False])
def test_a_few_boxes_show_whether_two_classes_mirror_each_other(tmp_path, images, are_mirrored):
    other = mirrored(LETTER_F) if are_mirrored else LETTER_T
    index = drawn(tmp_path, lambda label, _: other if label else LETTER_F, ("one", "other"), images)
    assert (measure_symmetry([index]).flip.pair is not None) == are_mirrored
