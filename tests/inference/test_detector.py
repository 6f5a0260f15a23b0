import json
from dataclasses import replace

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

import detector
from detector.boxes import iou
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.compat import load_experiment
from detector.errors import CheckpointError, DataError, SettingError
from detector.exp import Exp, Nano
from detector.pixels import PixelFormat
from detector.standalone import resize
from tests.inference.samples import (
    CLASSES,
    SETTINGS,
    assert_same,
    picture,
    write_checkpoint,
    write_picture,
)

HARD_CODED = """
import yolox.exp
from yolox.data import COCODataset, ValTransform

class Exp(yolox.exp.Exp):
    def __init__(self):
        super().__init__()
        self.num_classes, self.depth, self.width = 4, 0.33, 0.0625

    def get_eval_dataset(self, **options):
        return COCODataset({!r}, "instances_val.json", "val", self.test_size, ValTransform())
"""


def test_every_kind_of_picture_gives_the_same_detections(small, tmp_path):
    path, bgr = write_picture(tmp_path / "a.png"), picture()
    expected = small(path)
    assert_same(small(str(path)), expected)
    assert_same(small(bgr, channels="bgr"), expected)
    assert_same(small(bgr[..., ::-1], channels="rgb"), expected)
    assert_same(small(PIL.Image.fromarray(bgr[..., ::-1]), channels="bgr"), expected)
    assert small(bgr, channels="rgb").scores.tolist() != expected.scores.tolist()


def test_many_pictures_come_back_in_order_though_their_buffer_is_reused(small):
    def frames():
        buffer = picture()
        for seed in range(6):
            buffer[:] = picture(seed)
            yield buffer

    results = small(frames(), channels="bgr")
    assert len(results) == 6
    for seed, found in enumerate(results):
        assert_same(found, small(picture(seed), channels="bgr"))
    assert small([]) == []


def test_boxes_are_in_the_pictures_own_pixels_best_first(small):
    image = picture(size=(64, 70))
    found, doubled = small([image, image.repeat(2, 0).repeat(2, 1)], channels="bgr")
    assert_same(replace(doubled, boxes=doubled.boxes / 2), found)
    assert found.boxes.min() == 0
    assert found.boxes.max(axis=0)[2:].tolist() == [70, 64]
    assert (found.boxes[:, 2:] > found.boxes[:, :2]).all()
    assert found.scores.tolist() == sorted(found.scores, reverse=True)
    assert len(found[found.scores > found.scores[2]]) == len(found[:2]) == 2


def test_exif_orientation_is_applied_to_files_and_pil_images(small, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(np.rot90(picture())[..., ::-1]).save(tmp_path / "turned.png", exif=exif)
    expected = small(picture(), channels="bgr")
    assert_same(small(tmp_path / "turned.png"), expected)
    with PIL.Image.open(tmp_path / "turned.png") as image:
        assert_same(small(image), expected)


def test_the_checkpoints_pixel_format_is_used(small, tmp_path):
    swapped = detector.load(write_checkpoint(tmp_path / "rgb.pth", pixels=PixelFormat("rgb")), device="cpu")
    assert_same(swapped(picture(), channels="bgr"), small(picture(), channels="rgb"))


@pytest.mark.parametrize(
    ("given", "options", "error", "message"),
    [
        (picture(), {}, SettingError, "channel order"),
        (picture() / 255, {"channels": "rgb"}, DataError, "float64"),
        (picture()[None], {"channels": "rgb"}, DataError, "as a list"),
        (torch.zeros(3, 8, 8), {}, DataError, "Tensor"),
        (None, {}, DataError, "NoneType"),
        ("absent.jpg", {}, DataError, "absent.jpg"),
        (picture(), {"channels": "rgb", "tile": 4}, SettingError, "at least 32"),
        (picture(), {"channels": "rgb", "tile": 64, "overlap": 20}, SettingError, "overlap"),
    ],
)
def test_what_is_no_clear_picture_is_refused(small, given, options, error, message):
    with pytest.raises(error, match=message):
        small(given, **options)


def test_class_names_of_a_checkpoint_without_any(tmp_path, shapes, logs):
    path = write_checkpoint(tmp_path / "bare.pth", bare=True)
    with pytest.raises(CheckpointError, match="which model"):
        detector.load(path)
    exp = Exp().update(**SETTINGS)
    assert detector.load(path, exp, names=list("abc")).classes == ("a", "b", "c")
    with pytest.raises(SettingError, match="3 names"):
        detector.load(path, exp, names=["a"])
    assert detector.load(path, exp.update(data_dir=tmp_path / "elsewhere")).classes == ("0", "1", "2")
    assert any("numbered" in line for line in logs)
    assert detector.load(path, exp.update(classes=CLASSES)).classes == CLASSES


def test_class_names_come_from_the_experiments_data(tmp_path, shapes, monkeypatch):
    classes = Exp().get_data(shapes, ["val"]).classes
    bare, path = Exp().update(**SETTINGS, num_classes=len(classes)), tmp_path / "m.pth"
    torch.save(bare.get_model().state_dict(), path)
    for data in ({"data_dir": shapes}, {"sources": [shapes, shapes]}):
        assert detector.load(path, Exp().update(**SETTINGS, **data)).classes == classes

    (tmp_path / "theirs.py").write_text(HARD_CODED.format(str(shapes)))
    assert detector.load(path, load_experiment(tmp_path / "theirs.py")).classes == classes

    (tmp_path / "COCO").symlink_to(shapes)
    monkeypatch.setenv("YOLOX_DATADIR", str(tmp_path))
    assert detector.load(path, bare).classes == ("0", "1", "2", "3"), "a preset names no data"


def test_yoloxs_weights_and_its_onnx_file_agree_and_have_cocos_names(real_data):
    weights = detector.load(real_data / "weights/yolox_nano.pth", Nano(), device="cpu")
    onnx = detector.load(real_data / "weights/yolox_nano.onnx")
    assert weights.classes == onnx.classes == COCO_CLASSES
    photo = real_data / "coco/val2017/000000000776.jpg"
    assert_same(onnx(photo), found := weights(photo), pixels=0.1)
    assert weights.classes[found.labels[0]] == "teddy bear"


@pytest.mark.parametrize("tile", [None, 80])
def test_a_class_filter_keeps_exactly_those_classes(small, tile):
    everything = small(picture(), channels="bgr", tile=tile)
    label = everything.labels[0]
    assert len(set(everything.labels)) > 1
    for classes in (CLASSES[label], [label], str(label)):
        found = small(picture(), channels="bgr", tile=tile, classes=classes)
        assert_same(found, everything[everything.labels == label])
    with pytest.raises(SettingError, match="no class 3"):
        small(picture(), channels="bgr", classes=[3])


def test_agnostic_nms_drops_only_boxes_under_a_better_one(small):
    model = small.with_options(nms=0.3)
    everything, found = (model(picture(), channels="bgr", agnostic=agnostic) for agnostic in (False, True))
    assert 0 < len(found) < len(everything)
    assert np.triu(iou(found.boxes[:, None], found.boxes), 1).max() <= 0.3
    covering = (iou(everything.boxes[:, None], found.boxes) > 0.3) & (
        everything.scores[:, None] <= found.scores
    )
    assert covering.any(axis=1).all()
    in_tiles = [
        len(model(picture(), channels="bgr", tile=80, agnostic=agnostic)) for agnostic in (False, True)
    ]
    assert in_tiles[0] > in_tiles[1] > 0


@pytest.mark.parametrize("side", [192, 333, 1000])
def test_antialiasing_keeps_the_mean_of_fine_stripes_and_the_place_of_an_edge(side):
    stripes = np.tile(np.array([0, 200], np.uint8), (side, side))[:, :side]
    edge = np.full((side, side), 200, np.uint8)
    edge[:, side // 3 :] = 0
    assert np.abs(resize(stripes, (64, 64)) - 100.0).mean() > 40
    assert np.abs(resize(stripes, (64, 64), antialias=True) - 100.0).max() < 2
    assert resize(edge, (64, 64), antialias=True)[0].sum() / 200 == pytest.approx(64 / 3, abs=0.15)


def test_antialiasing_changes_no_image_that_shrinks_by_less_than_half():
    assert np.array_equal(resize(picture(), (48, 64), antialias=True), resize(picture(), (48, 64)))


def test_antialiasing_is_the_same_in_prediction_evaluation_and_an_export(tmp_path):
    (tmp_path / "val").mkdir()
    photo = tmp_path / "val/0.png"
    grain = np.random.default_rng(0).integers(0, 50, (300, 400, 3), np.uint8)
    cv2.imwrite(str(photo), cv2.add(picture(size=(300, 400)), grain))
    checkpoint = write_checkpoint(tmp_path / "m.pth", settings=SETTINGS | {"antialias": True})
    model = detector.load(checkpoint, device="cpu", confidence=0.1).with_options(agnostic=False)
    found = model(photo)
    assert found.scores[0] != pytest.approx(model.with_options(antialias=False)(photo).scores[0], abs=1e-3)

    exported = detector.load(detector.export(model, tmp_path / "m.onnx", opset=17), device="cpu")
    assert exported(photo).scores[:5] == pytest.approx(found.scores[:5], abs=1e-4)

    (tmp_path / "val/labels.csv").write_text("filename,class,xmin,ymin,xmax,ymax\n0.png,cat,10,10,90,90\n")
    exp = Exp().update(data_dir=tmp_path, device="cpu", test_conf=0.1, data_num_workers=0)
    detector.evaluate(exp, checkpoint, results_file=tmp_path / "found.json")
    scores = [row["score"] for row in json.loads((tmp_path / "found.json").read_text())]
    assert max(scores) == pytest.approx(found.scores[found.labels == 0].max(), abs=1e-4)
