"""A run under `recipe="auto"` looks at its data, and what it chose stays with the model."""

import cv2
import numpy as np
import pytest

import detector
from detector.datasets.analysis import scale
from detector.exp import Exp
from detector.exp.recipes import class_weights
from tests.engine.runs import Run, signal_at
from tests.messages import assert_told

WORDS = "width=0.0625 seed=0 num_threads=1 device=cpu report=false precision=fp32 batch_size=4 max_epoch=2"


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Wide frames of 320 × 640 with 10-pixel objects, whose names tell left from right."""
    root, rng = tmp_path_factory.mktemp("frames"), np.random.default_rng(0)
    (root / "data.yaml").write_text("train: train\nval: val\nnames: [foot_l, foot_r]\n")
    for split, count in (("train", 8), ("val", 2)):
        (root / split).mkdir()
        for number in range(count):
            image, rows = rng.integers(40, size=(320, 640, 3), dtype=np.uint8), []
            for label, (x, y) in enumerate(rng.integers(10, (630, 310), size=(2, 2)).tolist()):
                image[y - 5 : y + 5, x - 5 : x + 5, label] = 255
                rows.append(f"{label} {x / 640} {y / 320} {10 / 640} {10 / 320}\n")
            cv2.imwrite(str(root / split / f"{number}.jpg"), image)
            (root / split / f"{number}.txt").write_text("".join(rows))
    return root


class NoSizeGiven(Run):
    def words(self, settings="", exp=None):
        source = ["-f", self.experiment(exp)] if exp else ["-n", "yolox-nano"]
        own = f"exp_name={self.name} {WORDS} {settings}".split()
        return ["train", *source, f"data_dir={self.data}", f"output_dir={self.root}", *own]


@pytest.fixture
def run(frames, tmp_path):
    return NoSizeGiven(frames, tmp_path)


def test_the_choices_are_logged_and_reach_the_checkpoint_the_next_run_and_the_export(run, cli, tmp_path):
    log = cli(*run.words("max_epoch=1")).stderr
    assert_told(log, "train_on_crops=true test_size=320,640", "train_on_crops=false")
    assert_told(log, "inference", "1.2 times")
    assert_told(log, "'foot_l'", "'foot_r'", "flip_prob=0;", "flip_prob=0.5")

    best = run.folder / "best_ckpt.pth"
    export = detector.export(detector.load(best), tmp_path / "model.onnx", opset=17, score=False)
    for model in (detector.load(best), detector.load(export)):
        assert model.size == (320, 640)
        assert not model.options.tile
        assert not model.options.flips

    assert (
        cli(
            "train", "-c", best, "max_epoch=1", "report=false", "precision=fp32", f"output_dir={tmp_path}"
        ).returncode
        == 0
    )
    continued = Run(run.data, tmp_path, "run_2").settings()
    assert [continued[name] for name in ("train_on_crops", "test_size", "flip_prob")] == [True, [320, 640], 0]


@pytest.mark.parametrize(
    ("settings", "test_size", "crops", "flip_prob"),
    [
        ("input_size=96", [96, 96], False, 0),
        ("test_size=128", [128, 128], False, 0),
        ("train_on_crops=false flip_prob=0.5", [416, 416], False, 0.5),
        ("recipe=yolox", [416, 416], False, 0.5),
        ("input_size=96 train_on_crops=true", [320, 640], True, 0),
    ],
)
def test_what_is_given_wins(run, cli, settings, test_size, crops, flip_prob):
    assert cli(*run.words(f"max_epoch=1 {settings}")).returncode == 0
    chosen = run.settings()
    assert chosen["test_size"] == test_size
    assert chosen["train_on_crops"] == crops
    assert chosen["flip_prob"] == flip_prob


def test_a_run_on_crops_resumes_exactly_with_the_settings_that_it_began_with(run, cli, monkeypatch):
    settings, other = "input_size=96 train_on_crops=true --resume", NoSizeGiven(run.data, run.root, "other")
    assert cli(*other.words(settings, signal_at(0))).returncode == 0
    assert cli(*run.words(settings, signal_at(2))).returncode == 143
    monkeypatch.setattr(scale, "SMALL_BOX", 4)  # As if a later version had another rule.
    assert cli(*run.words(f"{settings} data_num_workers=2", signal_at(0))).returncode == 0
    run.assert_same_as(other)


def test_large_frames_are_tiled_in_validation_evaluation_prediction_and_exports(
    run, cli, monkeypatch, tmp_path
):
    monkeypatch.setattr(scale, "_LARGEST_INPUT", 256)
    monkeypatch.setattr(scale, "_TILE_INPUT", 192)
    result = cli(*run.words("max_epoch=1 input_size=96 train_on_crops=true"))
    assert "test_size=192,192 test_tile=192" in result.stderr
    validated = run.rows("ap")[-1]
    assert not any(name.startswith("val_") for name in validated)  # The loss is of whole images only.

    best = run.folder / "best_ckpt.pth"
    export = detector.export(detector.load(best), tmp_path / "model.onnx", opset=17, score=False)
    for file in (best, export):
        model = detector.load(file, confidence=1e-6)
        found, asked = (model(run.data / "val/0.jpg", tile=tile) for tile in (None, 192))
        assert model.options.tile == 192
        assert len(found) > 0
        np.testing.assert_array_equal(found.boxes, asked.boxes)
        assert detector.load(file, Exp().update(test_tile=0)).options.tile == 0
    assert "tiles of 192" in cli("eval", "-c", best, "report=false").stderr


def test_rare_classes_weigh_more_within_bounds_unless_weights_are_given(run, cli):
    assert class_weights([400, 400]) == (1, 1)
    common, rare, stray, absent = class_weights([900, 100, 1, 0])
    assert rare / common == pytest.approx(3, rel=0.02)
    assert stray == pytest.approx(4, rel=0.02)
    assert absent == pytest.approx(4, rel=0.02)

    losses = []
    for given, chosen in (("", [1, 1]), ("class_loss_weights=1", [1]), ("class_loss_weights=1,3", [1, 3])):
        assert cli(*run.words(f"max_epoch=1 input_size=96 {given} --overwrite")).returncode == 0
        assert run.settings()["class_loss_weights"] == chosen
        losses.append(run.rows("loss")[0]["loss"])
    assert losses[0] == losses[1] < losses[2]
    for wrong in ("2", "1,2,3"):
        assert (
            "for each of the 2 classes" in cli(*run.words(f"class_loss_weights={wrong} --overwrite")).stderr
        )


def test_a_run_whose_classes_have_changed_in_number_is_told_so_and_not_about_their_weights(run, cli):
    assert cli(*run.words("max_epoch=1 input_size=96")).returncode == 0
    result = cli(*run.words("input_size=96 classes=foot_l --resume"))
    assert result.returncode == 2
    assert_told(result.stderr, "classes foot_l, foot_r", "has foot_l.")
