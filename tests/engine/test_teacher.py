from dataclasses import replace

import numpy as np
import pytest
import torch

import detector
from detector.datasets.photos import find_photos
from detector.engine.teacher import Teacher
from detector.errors import CheckpointError
from detector.exp import Exp
from detector.structures import Detections
from detector.tasks import BOXES
from tests.inference.samples import CLASSES, write_checkpoint, write_picture

VALIDATED = {"confidence": 0.3, "by_class": {"confidence": [0.6, 0.3, 0.15]}}


def opened(path, classes=CLASSES):
    exp = Exp().update(teacher=path, num_threads=1, eval_batch_size=2)
    return Teacher.open(exp, classes, BOXES, torch.device("cpu"))


def test_each_class_has_its_threshold_and_is_matched_by_name(tmp_path):
    teacher = opened(write_checkpoint(tmp_path / "a.pth", **VALIDATED), ["traffic light", "CAT", CLASSES[1]])
    boxes = np.array([[20 * i, 0, 20 * i + 10, 10] for i in (0, 1, 2, 3, 4, 0)], np.float32)
    scores = np.array([0.81, 0.5, 0.36, 0.1, 0.1, 0.1], np.float32)
    objects = teacher.objects(Detections(boxes, scores, np.array([0, 0, 1, 0, 2, 2])))
    # The fourth is background, and the last a second guess at the first.
    np.testing.assert_array_equal(objects.boxes, boxes[[0, 1, 2, 4]])
    assert objects.labels.tolist() == [1, 1, 2, 0]
    assert objects.certainty.tolist() == pytest.approx([0.9, 0, 0.6, 0])


def test_thresholds_that_a_model_was_given_win_and_one_without_any_has_the_default(small):
    assert Teacher.of(small, CLASSES).thresholds == (0.25, 0.25, 0.25)
    validated = replace(small, info=replace(small.info, best_confidence=0.3, by_class=VALIDATED["by_class"]))
    assert Teacher.of(validated.with_options(confidence="cat=0.7"), CLASSES).thresholds == (0.7, 0.25, 0.25)


@pytest.mark.parametrize("classes", [CLASSES[:2], (*CLASSES, "eel"), (*CLASSES[:2], "eel")])
def test_other_classes_are_refused_by_name(small, classes):
    with pytest.raises(CheckpointError, match=r"only one: .*(eel|traffic light)"):
        Teacher.of(small, classes)


@pytest.mark.parametrize("changes", [{"bare": True}, {"custom_model": True}])
def test_a_checkpoint_that_needs_an_experiment_is_to_be_exported(tmp_path, changes):
    with pytest.raises(CheckpointError, match="detector export"):
        opened(write_checkpoint(tmp_path / "a.pth", **changes))


@pytest.mark.parametrize("kind", ["run", "raw", "nms"])
def test_every_kind_of_model_labels_the_photos_that_can_be_read(tmp_path, kind):
    path = write_checkpoint(tmp_path / "run/best_ckpt.pth", **VALIDATED).parent
    if kind != "run":
        model = detector.load(path, device="cpu", confidence=0.1)
        path = detector.export(model, tmp_path / "model.onnx", form=kind, opset=17)
    files = [write_picture(tmp_path / f"photos/{seed}.jpg", seed) for seed in range(3)]
    photos, teacher = find_photos([tmp_path / "photos"]), opened(path)
    files[1].write_bytes(b"-")
    first, lost, last = teacher.label(photos, lambda: True)
    assert teacher.thresholds == (0.6, 0.3, 0.15)
    assert lost is None
    assert first.certainty.any()
    assert not last.certainty.all()
    assert teacher.label(photos, lambda: False) is None
