"""`DetectionModel` is all that the package knows of a network: another head needs no change to it."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import detector
from detector.cli import main
from detector.datasets.synthetic import draw_shapes
from detector.errors import SettingError
from detector.exp import Exp
from detector.exp.loading import get_exp
from detector.models import YOLOX
from tests.engine.runs import Run, signal_at
from tests.inference.samples import assert_same, write_checkpoint, write_picture

EXAMPLE = Path(__file__).parents[2] / "exps/custom_head.py"
LEARNS = (
    "width=0.125 depthwise=false batch_size=8 max_epoch=24 random_size=2,2 mosaic_prob=0 "
    "eval_interval=99 checkpoint_epochs=99"
)


class ExampleRun(Run):
    def experiment(self, body):
        """The example itself, or a file that adds to its experiment."""
        if body == EXAMPLE:
            return EXAMPLE
        path = self.root / f"{self.name}.py"
        more = textwrap.indent(textwrap.dedent(body), "    ")
        path.write_text(f"import os, signal\n{EXAMPLE.read_text()}\n\nclass Exp(Exp):\n{more}\n")
        return path


def example(data):
    return get_exp(EXAMPLE).update(data_dir=data, device="cpu", num_threads=1, data_num_workers=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The example, trained on drawn shapes to an AP50 of about 0.33, where an untrained one has 0."""
    root = tmp_path_factory.mktemp("custom_head")
    run = ExampleRun(draw_shapes(root / "data", train=128, val=32, size=64), root)
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in run.words(LEARNS, EXAMPLE)])
    assert stop.value.code == 0
    return run


@pytest.fixture(scope="module")
def exp(trained):
    return example(trained.data).update(width=0.125, depthwise=False)


@pytest.fixture(scope="module")
def model(trained, exp):
    return detector.load(trained.folder, exp, confidence=0.05)


def test_the_example_learns_with_its_own_loss(trained):
    assert "giou_loss" in trained.rows("loss")[-1]
    assert trained.rows("ap")[-1]["ap50"] > 0.1


def test_the_example_is_evaluated_as_in_training(trained, exp):
    results = detector.evaluate(exp, trained.folder)
    assert results.ap == pytest.approx(trained.rows("ap")[-1]["ap"], abs=0.01)


def test_the_example_resumes_to_the_same_bits(cli, shapes, tmp_path):
    whole, broken = ExampleRun(shapes, tmp_path, "whole"), ExampleRun(shapes, tmp_path, "broken")
    assert cli(*whole.words(exp=EXAMPLE)).returncode == 0
    assert cli(*broken.words(exp=signal_at(4))).returncode == 143
    assert 0 < broken.checkpoint()["step"] < whole.checkpoint()["step"]
    assert cli(*broken.words("--resume", EXAMPLE)).returncode == 0
    broken.assert_same_as(whole)


@pytest.mark.parametrize(("form", "written"), [(None, "decoded"), ("nms", "nms")])
def test_the_example_exports(trained, model, tmp_path, form, written):
    # AP counts second-best classes, which a graph's NMS would drop.
    model = model.with_options(agnostic=False)
    path = detector.export(model, tmp_path / "m.onnx", form=form, opset=17, score=False)
    exported = detector.load(path, device="cpu")
    assert exported.backend.metadata["form"] == written
    scoring = Exp().update(data_dir=trained.data, test_conf=0.05, device="cpu", data_num_workers=0)
    ap = detector.evaluate(scoring, model).ap
    assert detector.evaluate(scoring, exported).ap == pytest.approx(ap, rel=0.05)


def test_the_example_exports_in_int8(trained, model, tmp_path):
    path = detector.export(model, tmp_path / "m.onnx", precision="int8", opset=17, score=False)
    scoring = Exp().update(data_dir=trained.data, device="cpu", data_num_workers=0)
    assert detector.evaluate(scoring, path).ap50 > detector.evaluate(scoring, model).ap50 / 2


def test_the_example_has_no_raw_form(model, tmp_path):
    with pytest.raises(SettingError, match="decoded"):
        detector.export(model, tmp_path / "m.onnx", form="raw", opset=17, score=False)
    assert not (tmp_path / "m.onnx").exists()


class HalfSized(YOLOX):
    def decode(self, raw, grid):
        decoded = super().decode(raw, grid)
        return torch.cat([decoded[..., :2], decoded[..., 2:4] / 2, decoded[..., 4:]], dim=2)


class HalfSizedExp(Exp):
    def get_model(self):
        model = super().get_model()
        return HalfSized(model.backbone, model.head)


def test_a_yolox_with_its_own_decode_exports_its_own_boxes(small, tmp_path):
    picture = write_picture(tmp_path / "picture.png")
    model = detector.load(write_checkpoint(tmp_path / "m.pth"), HalfSizedExp(), device="cpu")
    path = detector.export(model, tmp_path / "m.onnx", opset=17)
    # Only the best, since rounding may move the last across the threshold.
    found = detector.load(path, device="cpu")(picture)[:5]
    assert_same(found, model(picture)[:5])
    assert not np.allclose(found.boxes[0], small(picture).boxes[0], atol=1)
