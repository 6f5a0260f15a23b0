"""Thresholds by class as users give them, and one class an object."""

import numpy as np
import pytest

import detector
from detector.boxes import iou
from detector.errors import SettingError
from tests.inference.samples import SETTINGS, picture, write_checkpoint

BY_CLASS = {
    "confidence": [0.5, 0.2, 0.4],
    "boxes": [20, 9, 0],
    "true_positives": [[20] * 31 + [19] * 10 + [3] * 60, [7] * 13 + [0] * 88, [0] * 101],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_checkpoint(
        tmp_path_factory.mktemp("thresholds") / "m.pth",
        classes=("Cat", "dog, small", "a=b"),
        settings=SETTINGS | {"multi_label": True},
        confidence=0.4,
        by_class=BY_CLASS,
    )
    return detector.load(path, device="cpu")


@pytest.mark.parametrize(
    ("confidence", "expected"),
    [
        ("best", [0.5, 0.2, 0.4]),
        ("cat=0.3", [0.3, 0.25, 0.25]),
        ("dog, small=0.1, Cat=1,a=b=0", [1, 0.1, 0]),
        ("2=0.6,", [0.25, 0.25, 0.6]),
        ({"Cat": 0.3, 1: 0.1}, [0.3, 0.1, 0.25]),
    ],
)
def test_classes_get_their_own_thresholds(model, confidence, expected):
    chosen = model.with_options(confidence=confidence)
    assert list(chosen.thresholds.values()) == expected
    assert isinstance(chosen.options.confidence, float)
    assert set(chosen.with_options(confidence=0.7).thresholds.values()) == {0.7}


@pytest.mark.parametrize(
    "wish",
    [
        *(
            {"confidence": text}
            for text in ("cow=0.3", "cat=2", "cat=nan", "cat=", "=0.3", "cat=0.3,0.1", "bset")
        ),
        {"confidence": "cat=0.3,Cat=0.4"},
        {"confidence": {"Cat": None}},
        *({"recall": recall} for recall in (0, 95, float("nan"))),
        {"recall": 0.9, "confidence": 0.3},
    ],
    ids=str,
)
def test_a_wrong_wish_is_refused(model, wish):
    with pytest.raises(SettingError):
        model.with_options(**wish)


def test_a_recall_takes_the_highest_thresholds_that_reach_it_and_names_what_does_not(model, logs):
    assert list(model.with_options(recall=0.75).thresholds.values()) == [0.4, 0.12, 0.12]
    assert not any("out of reach" in line for line in logs)
    assert list(model.with_options(recall=1).thresholds.values()) == [0.3, 0.12, 0.12]
    [line] = (line for line in logs if "out of reach" in line)
    assert "dog, small (7 of 9)" in line
    assert "Cat" not in line


def test_weights_that_were_not_validated_refuse_a_recall(small):
    with pytest.raises(SettingError, match="no validated recall"):
        small.with_options(recall=0.9)


@pytest.mark.parametrize("search", [{}, {"tile": 64}, {"tta": True}], ids=str)
def test_an_object_gets_its_best_class(model, search):
    model = model.with_options(confidence=0.15)
    found, everything = (model(picture(), channels="bgr", agnostic=each, **search) for each in (None, False))
    assert np.triu(iou(everything.boxes[:, None], everything.boxes), 1).max() > 0.9
    assert np.triu(iou(found.boxes[:, None], found.boxes), 1).max() < 0.66
    better = everything.scores[:, None] <= found.scores
    assert ((iou(everything.boxes[:, None], found.boxes) > 0.64) & better).any(axis=1).all()


def test_too_many_tiles_are_refused(small):
    with pytest.raises(SettingError, match="limit is 10,000"):
        small(np.zeros((1000, 1000, 3), np.uint8), channels="bgr", tile=32, overlap=0.9)
