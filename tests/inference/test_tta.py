import json
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

import detector
from detector.datasets import ImageStore, Index, Record
from detector.evaluation.evaluator import Evaluator
from detector.exp import Exp, Nano
from detector.inference.torch_backend import TorchBackend
from detector.standalone import Found, fuse, views_of
from tests.inference.samples import CLASSES, SETTINGS, assert_same, picture, write_checkpoint, write_picture

H, V = "horizontal", "vertical"


class FindsWhite(TorchBackend):
    """Boxes the white pixels. Its class tells the corner that is red, as if it read an arrow."""

    def detect(self, images, options):
        return [self.find(image) for image in images]

    def find(self, image):
        blue, _, red = image > 190
        if not (blue & red).any() or not (red & ~blue).any():
            return Found(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, int))
        (ys, xs), (red_ys, red_xs) = np.nonzero(blue & red), np.nonzero(red & ~blue)
        label = 1 if red_xs.mean() > xs.mean() else 2 if red_ys.mean() > ys.mean() else 0
        box = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        return Found(np.array([box], np.float32), np.array([0.9], np.float32), np.array([label]))


class FindsWhiteOfOneClass(FindsWhite):
    def find(self, image):
        found = super().find(image)
        return replace(found, labels=0 * found.labels)


def tta_views(model):
    return views_of(model.with_options(tta=True).options, model.backend.resizable)


def arrow():
    image = np.zeros((150, 190, 3), np.uint8)
    image[20:60, 30:80] = 255
    image[26:38, 36:48] = 0, 0, 255
    return image


def rows(*values):
    table = np.array(values, np.float32).reshape(-1, 6)
    return Found(table[:, :4], table[:, 4], table[:, 5].astype(int))


@pytest.mark.parametrize("tile", [None, 100])
@pytest.mark.parametrize("flips", [(), (H,), (V,), (H, V)])
def test_every_view_puts_its_box_back_on_the_object(small, flips, tile):
    backend = FindsWhiteOfOneClass(small.backend.model)
    model = replace(small, backend=backend).with_options(size=(160, 224), flips=flips)
    found = model(arrow(), channels="bgr", tile=tile, tta=True)
    np.testing.assert_allclose(found.boxes, [[30, 20, 80, 60]], atol=1)
    np.testing.assert_allclose(found.scores, [0.9], atol=1e-6)


@pytest.mark.parametrize(
    ("flip_prob", "vflip_prob", "labels"),
    [(0, 0, [0]), (0.5, 0, [0, 1]), (0, 0.1, [0, 2]), (1, 1, [0, 1, 2])],
)
def test_a_model_is_shown_only_the_flips_that_it_was_trained_with(tmp_path, flip_prob, vflip_prob, labels):
    settings = SETTINGS | {"flip_prob": flip_prob, "vflip_prob": vflip_prob}
    model = detector.load(write_checkpoint(tmp_path / "a.pth", settings=settings), device="cpu")
    model = replace(model, backend=FindsWhite(model.backend.model))
    assert sorted(model(arrow(), channels="bgr", tta=True, agnostic=False).labels) == labels


def test_released_weights_and_their_export_are_mirrored(real_data):
    weights = detector.load(real_data / "weights/yolox_nano.pth", Nano(), device="cpu")
    export = detector.load(real_data / "weights/yolox_nano.onnx", device="cpu")
    views = [[(view.size[0], view.flip) for view in tta_views(m)] for m in (weights, export)]
    assert views == [[(416, None), (512, H), (608, None)], [(416, None), (416, H), (347, None)]]
    photo = real_data / "coco/val2017/000000000776.jpg"
    assert {model(photo, tta=True).names[0] for model in (weights, export)} == {"teddy bear"}


@pytest.mark.parametrize(
    ("flip_prob", "vflip_prob", "flips"), [(0, 0, [None, None]), (0, 1, [None, V, None])]
)
def test_an_export_keeps_the_flips_and_its_input_size(tmp_path, flip_prob, vflip_prob, flips):
    settings = SETTINGS | {"flip_prob": flip_prob, "vflip_prob": vflip_prob}
    model = detector.load(write_checkpoint(tmp_path / "a.pth", settings=settings), device="cpu")
    export = detector.load(detector.export(model, tmp_path / "a.onnx", opset=17), device="cpu")
    assert [view.flip for view in tta_views(export)] == flips
    assert len(export(picture(), channels="bgr", tta=True)) > 0


def test_an_export_that_does_not_state_its_flips_is_mirrored_only_on_request(small, tmp_path):
    path = detector.export(small, tmp_path / "a.onnx", opset=17)
    graph = onnx.load(path)
    first_format = {p.key: p.value for p in graph.metadata_props if p.key not in ("settings", "search")}
    onnx.helper.set_model_props(graph, first_format | {"format_version": "1"})
    onnx.save(graph, path)
    for exp, flips in [(None, {None}), (Exp().update(flip_prob=0.5), {None, H})]:
        model = detector.load(path, exp, device="cpu")
        assert {view.flip for view in tta_views(model)} == flips


def test_boxes_are_averaged_by_score_and_scores_over_views():
    first = rows([0, 0, 100, 100, 0.9, 0], [200, 0, 300, 100, 0.9, 0])
    second = rows([8, 0, 108, 100, 0.3, 0], [0, 0, 100, 100, 0.6, 1])
    fused = fuse([first, second, rows()], 0.65)
    np.testing.assert_allclose(
        fused.boxes, [[2, 0, 102, 100], [200, 0, 300, 100], [0, 0, 100, 100]], atol=1e-4
    )
    np.testing.assert_allclose(fused.scores, [0.4, 0.3, 0.2], atol=1e-6)
    assert fused.labels.tolist() == [0, 0, 1]
    assert len(fuse([rows(), rows()], 0.65).scores) == 0


def test_views_that_agree_change_nothing_however_many_boxes_they_have():
    corners = 20.0 * np.indices((30, 30)).reshape(2, -1).T
    found = rows(*np.column_stack([corners, corners + 25, np.linspace(1, 0, 900), np.arange(900) % 2]))
    assert_same(fuse([found] * 3, 0.65), found)


def test_a_higher_threshold_only_drops_detections_and_batches_change_nothing(small):
    everything = small.with_confidence_at_most(0.01)(picture(), channels="bgr", tta=True)
    model = replace(small.with_options(confidence=0.15), batch_size=2)
    *_, found = model([picture(1), picture(2, (50, 200)), picture()], channels="bgr", tta=True)
    assert len(found) < len(everything)
    assert_same(found, everything[everything.scores >= 0.15])


@pytest.fixture
def labelled(tmp_path):
    content = {
        "images": [{"id": 1, "file_name": "a.png", "height": 90, "width": 120}],
        "categories": [{"id": label, "name": name} for label, name in enumerate(CLASSES)],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 0, "bbox": [10, 10, 40, 40]}],
    }
    photo = write_picture(tmp_path / "data/valid/a.png")
    photo.with_name("_annotations.coco.json").write_text(json.dumps(content))
    return photo


def detections_in(path, name_of):
    found = sorted(json.loads(path.read_text()), key=lambda row: -row["score"])
    return rows(*[[*row["bbox"], row["score"], name_of(row)] for row in found])


@pytest.mark.parametrize("flags", [("--tta",), ("--tile", 80), ("--tta", "--tile", 80, "--overlap", 0.6)])
def test_eval_scores_what_predict_finds(cli, small, labelled, tmp_path, flags):
    common = "-c", small.path, "--conf", 0.18, "device=cpu", f"output_dir={tmp_path}", *flags
    data = f"data_dir={tmp_path / 'data'}", "report=false", "max_detections=999"
    evaluated, predicted = tmp_path / "evaluated.json", tmp_path / "predicted.json"
    for result in (
        cli("eval", *common, *data, "--results", evaluated),
        cli("predict", labelled, *common, "--no-save", "--no-agnostic", "--json", predicted),
    ):
        assert result.returncode == 0, result.stderr
        assert ("test-time augmentation at 64×96" in result.stderr) == ("--tta" in flags)
    expected = detections_in(predicted, lambda row: CLASSES.index(row["name"]))
    found = detections_in(evaluated, lambda row: row["category_id"])
    assert_same(found, expected)
    assert len(expected.scores) != len(small.with_confidence_at_most(0.18)(labelled, agnostic=False))


def test_boxes_found_in_a_resized_copy_are_scaled_to_its_labels(small, labelled):
    store = ImageStore(Index.from_records(CLASSES, [Record(labelled, (180, 240))]), small.size, fitted=True)
    evaluator, model = Evaluator(store, small.size, 1, False, {}), small.with_options(tile=80)
    [found] = evaluator.detect(model, lambda images: True, lambda found: found)
    assert_same(replace(found, boxes=found.boxes / 2), model(labelled))


def test_a_detector_with_tiles_of_its_own_uses_them_everywhere(small, labelled, tmp_path):
    model, expected = small.with_options(tile=80), small(labelled, tile=80)
    assert_same(model(cv2.imread(str(labelled)), channels="bgr"), expected)
    assert_same(next(model.stream(labelled)).detections, expected)
    exp = Exp().update(data_dir=tmp_path / "data", test_conf=0.25, max_detections=999)
    detector.evaluate(exp, model, results_file=tmp_path / "found.json")
    scored = len(json.loads((tmp_path / "found.json").read_text()))
    assert scored == len(model(labelled, agnostic=False)) != len(small(labelled, agnostic=False))
