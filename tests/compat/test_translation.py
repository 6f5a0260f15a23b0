"""Models, data and arguments that are honoured."""

import json
import shutil

import pytest
import torch

from detector.compat import load_experiment
from detector.errors import DataError
from detector.pixels import LEGACY_PIXELS, PixelFormat
from tests.compat.conftest import FILES, MACHINE
from tests.compat.snippets import HEAD, data_of, loader, model, pixels_of


def test_overrides_win_over_what_a_file_spells_out(shapes):
    paths = {f"{split}_ann": f"instances_{split}.json" for split in ("train", "val")}
    given = {
        "data_dir": shapes,
        "train_images": "train",
        "val_images": "val",
        "nmsthre": 0.3,
        "legacy": False,
    }
    exp = load_experiment(FILES / "tracker_2021.py", enable_mixup="true", **paths, **given)
    assert {index.path(0).parent for index in data_of(exp).splits.values()} == {
        shapes / "train",
        shapes / "val",
    }
    assert exp.nmsthre == 0.3
    assert exp.enable_mixup is True
    assert pixels_of(exp) == PixelFormat()


def test_a_loader_without_mosaic_and_with_its_own_statistics(written, datadir):
    body = """
        def get_data_loader(self, batch_size, is_distributed):
            data = COCODataset(preproc=TrainTransform(0.5, (0.5, 0.4, 0.3), (1, 1, 2)), cache=True)
            return DataLoader(data, batch_size, shuffle=True, num_workers=3)
    """
    exp = load_experiment(written(body, HEAD))
    data_of(exp)
    assert exp.mosaic_prob == 0
    assert exp.data_num_workers == 3
    assert exp.cache == "ram"
    assert pixels_of(exp) == PixelFormat("rgb", (0.5, 0.4, 0.3), (1, 1, 2))


def test_the_pixel_format_is_known_without_the_data(written, logs):
    assert pixels_of(load_experiment(FILES / "tracker_2021.py")) == LEGACY_PIXELS
    only_for_training = loader(
        transform="TrainTransform(rgb_means=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))"
    )
    assert pixels_of(load_experiment(written(only_for_training, HEAD))) == LEGACY_PIXELS
    assert not logs
    assert pixels_of(load_experiment(written("def get_eval_dataset(self): open('absent')"))) == PixelFormat()
    assert "pixel format" in logs[0]


def test_predict_needs_no_data(cli, shapes, tmp_path):
    file, ckpt = FILES / "voc_2022.py", tmp_path / "yolox.pth"
    torch.save({"model": load_experiment(file).get_model().state_dict()}, ckpt)
    image = next(shapes.glob("val/*.jpg"))
    result = cli("predict", "-f", file, "-c", ckpt, image, "--conf", 0.0001, "--json", "found.json", *MACHINE)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "found.json").read_text())


@pytest.mark.parametrize(
    ("change", "is_custom"),
    [
        ("model.backbone.requires_grad_(False)", False),
        ("model.head.stems[0].act = torch.nn.ReLU()", True),
        ("model.head = YOLOXHead(4, self.width)", True),  # Its BatchNorms are left at torch's defaults.
        ("model.head.strides = (8, 16, 64)", True),
    ],
)
def test_a_model_is_custom_unless_the_settings_rebuild_it(written, change, is_custom):
    exp = load_experiment(written(model(change), HEAD))
    exp.get_model()
    assert exp.has_custom_model() == is_custom


def test_a_custom_backbone_gives_its_maps_by_name(written, datadir, trained, evaluated, cli):
    head = """
        class Patches(torch.nn.ModuleDict):
            def forward(self, images):
                return {name: conv(images / 255) for name, conv in self.items()}
        def patches():
            return Patches({f"dark{n}": torch.nn.Conv2d(3, 2 ** (n + 1), 2**n, 2**n) for n in (5, 4, 3)})
    """
    file = written(model("model.backbone.backbone = patches()"), head)
    run = trained(file, "max_epoch=1")
    assert evaluated(run, "-f", file)
    assert "custom model" in cli("eval", "-c", run.folder / "latest_ckpt.pth").stderr


def test_a_subclass_can_build_on_a_stock_data_sets_pull_item(written, datadir):
    head = """
        class Shifted(yolox.data.COCODataset):
            def pull_item(self, index):
                image, labels, size, image_id = super().pull_item(index)
                labels[:, 4] = (labels[:, 4] + 1) % 4
                return image, labels, size, image_id
    """
    stock = data_of(load_experiment(written())).splits["train"]
    shifted = data_of(load_experiment(written("def get_dataset(self): return Shifted()", head))).splits[
        "train"
    ]
    assert shifted.classes == stock.classes
    assert list(shifted.ids) == list(stock.ids)
    assert shifted.labels.tolist() == ((stock.labels + 1) % 4).tolist()


@pytest.mark.parametrize(("absent", "splits"), [("test", ["train", "val"]), ("train", ["val"])])
def test_annotations_are_needed_only_for_the_splits_in_use(written, datadir, absent, splits):
    exp = load_experiment(written(f"{absent}_ann = 'absent.json'"))
    assert list(data_of(exp, splits).splits) == splits
    with pytest.raises(DataError, match=r"absent\.json"):
        data_of(exp.update(), [absent])


def test_training_images_are_scored_in_place_of_a_val_without_boxes(written, datadir, tmp_path, logs):
    document = json.loads((datadir / "mot/annotations/val_half.json").read_text())
    (tmp_path / "test.json").write_text(json.dumps(document | {"annotations": []}))
    file = written(
        f"def get_eval_dataset(self): return MOTDataset(None, {str(tmp_path / 'test.json')!r})", HEAD
    )
    train, val = data_of(load_experiment(file)).splits.values()
    assert len(train) + len(val) == 22
    assert {*val.files}.isdisjoint(train.files)
    assert any("scored in its place" in line for line in logs)
    with pytest.raises(DataError, match="No boxes"):
        data_of(load_experiment(file), ["val"])


def test_a_loader_gets_every_argument_that_yolox_passes(written, datadir):
    body = loader("degrees=3").replace("is_distributed", "is_distributed, no_aug, cache_img")
    exp = load_experiment(written(body, HEAD))
    data_of(exp)
    assert exp.degrees == 3


def test_empty_folders_with_whole_paths(written, shapes, tmp_path):
    document = json.loads((shapes / "annotations/instances_val.json").read_text())
    for image in document["images"]:
        image["file_name"] = str(shapes / "val" / image["file_name"])
    (tmp_path / "whole.json").write_text(json.dumps(document))
    file = str(tmp_path / "whole.json")
    body = f"def get_eval_dataset(self, testdev): return COCODataset('', {file!r} if testdev else 'val', '')"
    test = data_of(load_experiment(written(body, HEAD)), ["test"]).splits["test"]
    assert list(test.files) == [image["file_name"] for image in document["images"]]


@pytest.mark.parametrize(("num_classes", "first"), [(4, "circle"), (5, "shapes")])
def test_roboflows_parent_is_a_class_if_the_file_counts_it(written, shapes, tmp_path, num_classes, first):
    folder = shutil.copytree(shapes, tmp_path / "roboflow")
    for path in folder.glob("annotations/*.json"):
        document = json.loads(path.read_text())
        children = [category | {"supercategory": "shapes"} for category in document["categories"]]
        path.write_text(json.dumps(document | {"categories": [{"id": 0, "name": "shapes"}, *children]}))
    classes = data_of(load_experiment(written(), data_dir=folder, num_classes=num_classes)).classes
    assert len(classes) == num_classes
    assert classes[0] == first


def test_voc_classes_can_be_given_their_numbers(written, datadir):
    body = """
        def get_eval_dataset(self):
            order = AnnotationTransform({"square": 1, "triangle": 0, "cross": 3, "circle": 2})
            return VOCDetection(get_yolox_datadir() + "/VOCdevkit", [(2007, "test")], target_transform=order)
    """
    assert data_of(load_experiment(written(body, HEAD)), ["val"]).classes == (
        "triangle",
        "square",
        "circle",
        "cross",
    )


def test_an_optimiser_that_init_builds_is_used(written):
    build = "self.optimizer = torch.optim.Adam(self.get_model().parameters())"
    exp = load_experiment(written(f"def __init__(self): super().__init__(); {build}"), optimizer_type="sgd")
    network = exp.get_model()
    optimizer = exp.get_optimizer(network)
    assert type(optimizer) is torch.optim.Adam
    assert optimizer.param_groups[0]["params"][0] is next(network.parameters())


def test_the_base_optimiser_has_yoloxs_groups_and_is_fused(written):
    hook = "def get_optimizer(self, batch_size):\n    sgd = super().get_optimizer(batch_size)\n"
    exp = load_experiment(written(hook + "    sgd.param_groups[2]['lr_scale'] = 2\n    return sgd"))
    exp.update(batch_size=8, optimizer_type="sgd")
    groups = exp.get_optimizer(exp.get_model()).param_groups
    found = [(g["params"][0].ndim, g["weight_decay"], g.get("lr_scale"), g["fused"]) for g in groups]
    assert found == [(1, 0, None, True), (4, 5e-4, None, True), (1, 0, 2, True)]
