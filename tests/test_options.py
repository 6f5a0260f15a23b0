"""Each inference option, crossed with each kind of model and with `predict`, `eval` and `compare`.

Files go through the command line, and a loaded `Detector` through Python. A cell agrees with what the checkpoint
predicts, or it is refused and listed as such. AP counts an object's second-best classes too, so the cells predict
with `agnostic=False`. The options that only act on what is deployed have a table of their own.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import detector
from detector import standalone
from detector.boxes import iou
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.datasets import Dataset, Index, Record
from detector.datasets.write import write_dataset
from detector.errors import UsageError
from detector.evaluation.scores import FEWEST_RESAMPLES
from detector.exp import Exp
from detector.models import Architecture, build_model
from detector.models.adapter import FoundationYOLOX
from detector.models.foundation import read_foundation
from detector.models.levels import move_levels
from tests.inference.samples import (
    CLASSES,
    SETTINGS,
    TASKS,
    large_boxes,
    small_network,
    write_checkpoint,
    write_picture,
    write_task_checkpoint,
)
from tests.models.foundations import write_foundation

FILES = {"checkpoint": "run/best_ckpt.pth", "run": "run", "raw": "raw.onnx", "nms": "nms.onnx"}
EXPORTS = "raw", "nms"
LOADED = "loaded with it", "loaded before it"
"""A `Detector` that has the option already, and one that `evaluate` and `compare` are to give it to."""
KINDS = (*FILES, *LOADED)
COMMANDS = "predict", "eval", "compare"
FLAGS = {"test_conf": "--conf", "nmsthre": "--nms", "test_size": "--tsize"}
"""`predict` and `eval` have these, and `compare` takes the settings."""

CONFIDENCE, IMAGES = 0.25, 3
COMMON = {"device": "cpu", "num_threads": 1, "data_num_workers": 0, "report": False, "max_detections": 1000}
# Rounding may move a few boxes across a threshold. An option moves far more.
SAME_BOXES, OTHER_BOXES = 0.95, 0.85
SAME_AP, OTHER_AP = 0.02, 0.05


@dataclass(frozen=True)
class Option:
    settings: dict = field(default_factory=dict)
    arguments: dict = field(default_factory=dict)
    model: str = "plain"
    refused: frozenset = frozenset()
    against: "Option | None" = None
    """What it must differ from. By default that is its model as it comes."""
    exports_differ: bool = False
    """Whether each export need only agree with itself, in the three commands."""


def cells(kinds, commands=COMMANDS):
    return frozenset(product(kinds, commands))


ONLY_PREDICT = cells([*FILES, "loaded before it"], ["eval", "compare"])
OPTIONS = {
    "higher confidence": Option({"test_conf": 0.32}),
    "lower confidence": Option({"test_conf": 0.2}, refused=cells(["nms"])),
    "nms": Option({"nmsthre": 0.15}, refused=cells(["nms"])),
    "size": Option({"test_size": 128}, refused=cells(EXPORTS)),
    "multi_label": Option({"multi_label": True}, refused=cells(["nms"])),
    "box_voting": Option(
        {"box_voting": True, "test_conf": 0.1},
        model="large",
        refused=cells(["nms"]),
        against=Option({"test_conf": 0.1}, model="large"),
    ),
    "tile": Option(arguments={"tile": 80}),
    "tile with a foundation": Option(arguments={"tile": 80}, model="foundation"),
    "tile with other strides": Option(arguments={"tile": 80}, model="strides"),
    "test_tile": Option({"test_tile": 80}),
    "its own tiles": Option(model="tiled", against=Option()),
    "tile=0": Option(arguments={"tile": 0}, model="tiled"),
    "overlap with tile": Option(
        arguments={"tile": 80, "overlap": 0.7}, against=Option(arguments={"tile": 80})
    ),
    "overlap of its own tiles": Option(arguments={"overlap": 0.7}, model="tiled"),
    "overlap without tiles": Option(arguments={"overlap": 0.7}, refused=cells(KINDS)),
    "size keeps its own tiles": Option(
        {"test_size": 128}, model="tiled", refused=cells(EXPORTS), against=Option({"test_size": 128})
    ),
    # An export's input is fixed, so it has other views. The nms form drops the weak boxes that they would fuse.
    "tta": Option(arguments={"tta": True}, exports_differ=True, refused=cells(["nms"])),
    "classes": Option(arguments={"classes": "cat"}, refused=ONLY_PREDICT),
    "agnostic": Option(arguments={"agnostic": True}, model="large", refused=ONLY_PREDICT),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Pictures, and five models in each kind of file."""
    root = tmp_path_factory.mktemp("options")
    for number in range(IMAGES):
        write_picture(root / f"pictures/{number}.png", number)
    settings = SETTINGS | {"flip_prob": 0.5}
    for name, changes in {
        "plain": {"settings": settings},
        "tiled": {"settings": settings | {"test_tile": 80}},
        "large": {"settings": settings | {"nmsthre": 0.7}, "model": large_boxes()},
        "foundation": with_foundation(root / "vit", settings),
        "strides": with_strides((4, 8, 16, 32, 64), settings),
    }.items():
        model = detector.load(write_checkpoint(root / name / FILES["checkpoint"], **changes), device="cpu")
        for form in EXPORTS:
            detector.export(
                model.with_options(agnostic=False), root / name / FILES[form], form=form, opset=17
            )
    return root


def with_strides(strides, settings):
    """Return what gives the small model more levels. Its last cells of 64 overhang the input."""
    small = small_network()
    model = build_model(Architecture(settings["depth"], settings["width"]), len(CLASSES), strides=strides)
    weights = model.state_dict() | move_levels(small.state_dict(), small.strides, strides)
    return {"model": weights, "settings": settings | {"strides": strides}}


def with_foundation(folder, settings):
    """Return what makes the small model one whose adapter has learnt something."""
    write_foundation(folder)
    model = FoundationYOLOX(small_network(), read_foundation(str(folder)))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.adapter.parameters():
        parameter.data.normal_(std=0.02, generator=generator)
    return {
        "model": model.state_dict(),
        "foundation": model.foundation,
        "settings": settings | {"foundation": "vit"},
    }


@cache
def load(path, test_conf=CONFIDENCE, **settings):
    return detector.load(path, Exp().update(**COMMON, **settings), confidence=test_conf)


class Refused(Exception):
    """The product said that it cannot do this."""


@dataclass
class Table:
    """Runs a cell. Detections are rows of image, label, x, y, width, height and score."""

    root: Path
    scratch: Path
    cli: object
    compared: dict = field(default_factory=dict)

    def predict(self, option, kind):
        if kind in LOADED:
            model = self._load(option, option.settings).with_options(agnostic=False)
            if kind == "loaded with it":
                found = model.with_options(**option.arguments)(self.pictures)
            else:
                found = model(self.pictures, **option.arguments)
            pairs = [(image, row) for image, each in enumerate(found) for row in each.to_dicts()]
        else:
            words = "-c", self._path(option, kind), "--no-save", *self.pictures
            words += () if "agnostic" in option.arguments else ("--no-agnostic",)
            pairs = [(int(Path(row["file"]).stem), row) for row in self._command("predict", option, *words)]
        return np.array([[i, CLASSES.index(row["name"]), *row["bbox"], row["score"]] for i, row in pairs])

    def eval(self, option, kind):
        """Return the AP, and the detections that were scored."""
        file = self.scratch / "results.json"
        if kind in LOADED:
            model, exp, arguments = self._for_scoring(option, kind)
            ap = detector.evaluate(exp, model, results_file=file, **arguments).ap
        else:
            ap = self._command("eval", option, "-c", self._path(option, kind), "--results", file)["stats"][0]
        rows = json.loads(file.read_text())
        return ap, np.array(
            [[row["image_id"], row["category_id"], *row["bbox"], row["score"]] for row in rows]
        )

    def compare(self, option, kind):
        """Return the APs of a model and of itself. A checkpoint is slow to open, so it and its run share a call."""
        if kind in LOADED:
            model, exp, arguments = self._for_scoring(option, kind)
            comparison = detector.compare([model] * 2, exp.update(bootstrap=FEWEST_RESAMPLES), **arguments)
            return [each.ap for each in comparison.models]
        pair = (kind, kind) if kind in EXPORTS else ("checkpoint", "run")
        if pair not in self.compared:
            words = "--bootstrap", FEWEST_RESAMPLES, *(self._path(option, each) for each in pair)
            self.compared[pair] = self._command("compare", option, *words)
        return [each["ap"] for each in self.compared[pair]["models"]]

    def label(self, rows, classes=CLASSES):
        """Make these detections the ground truth, at an IoU just above 0.95, so that AP notices a small shift."""
        rows = rows * [1, 1, 1, 1, 0.953, 1, 1]
        for number in range(IMAGES):
            write_picture(self.data / f"val/{number}.png", number)
        document = {
            "images": [{"id": number, "file_name": f"{number}.png"} for number in range(IMAGES)],
            "annotations": [
                {"id": number, "image_id": int(row[0]), "category_id": int(row[1]), "bbox": row[2:6]}
                for number, row in enumerate(rows.tolist())
            ],
            "categories": [{"id": label, "name": name} for label, name in enumerate(classes)],
        }
        (self.data / "annotations").mkdir()
        (self.data / "annotations/instances_val.json").write_text(json.dumps(document))

    @property
    def data(self):
        return self.scratch / "data"

    @property
    def pictures(self):
        return sorted(self.root.glob("pictures/*.png"))

    def _path(self, option, kind):
        return self.root / option.model / FILES[kind]

    def _exp(self, option):
        return Exp().update(**COMMON, **{"test_conf": CONFIDENCE} | option.settings)

    def _load(self, option, settings):
        return load(self._path(option, "checkpoint"), **settings)

    def _for_scoring(self, option, kind):
        exp = self._exp(option)
        if kind == "loaded with it":
            model = self._load(option, option.settings).with_options(**option.arguments)
            # Evaluation has a confidence threshold of its own.
            return model, Exp().update(**COMMON, test_conf=exp.test_conf, data_dir=self.data), {}
        if option.arguments.keys() - {"tile", "overlap", "tta"}:
            raise Refused  # `evaluate` and `compare` have no such argument.
        return self._load(option, {}), exp.update(data_dir=self.data), option.arguments

    def _command(self, command, option, *words):
        file, flags = self.scratch / f"{command}.json", []
        settings = COMMON | {"test_conf": CONFIDENCE} | option.settings
        if command != "predict":
            settings["data_dir"] = self.data
        if command != "compare":
            flags += [f"{FLAGS[name]}={settings.pop(name)}" for name in FLAGS if name in settings]
        flags += [f"--{k}" if v is True else f"--{k}={v}" for k, v in option.arguments.items()]
        typed = [f"{name}={value}" for name, value in settings.items()]
        done = self.cli(command, "--json", file, *flags, *words, *typed)
        if done.returncode == 2:
            raise Refused(done.stderr)
        assert done.returncode == 0, done.stderr
        return json.loads(file.read_text())


@pytest.fixture
def table(root, tmp_path, cli):
    return Table(root, tmp_path, cli)


def agreement(first, second):
    """The share of the larger set's detections that the other has too."""
    alike = (abs(first[:, None] - second) <= [0, 0, 0.05, 0.05, 0.05, 0.05, 1e-3]).all(axis=2)
    return min(alike.any(axis=0).mean(), alike.any(axis=1).mean())


@pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)
def test_each_cell_agrees_with_the_others_or_is_refused(table, option):
    plain = option.against or Option(model=option.model)
    without = table.predict(plain, "loaded with it")
    is_usable = option.refused != cells(KINDS)
    # The larger set is the truth, since AP does not notice surplus boxes that score low.
    table.label(max(table.predict(option, "loaded with it") if is_usable else [], without, key=len))

    results, refused = {}, set()
    for kind, command in product(KINDS, COMMANDS):
        try:
            results[kind, command] = getattr(table, command)(option, kind)
        except (Refused, UsageError):
            refused.add((kind, command))
    assert refused == option.refused

    ap_without, _ = table.eval(plain, "loaded with it")
    for (kind, command), result in results.items():
        cell = f"{command} of {kind}"
        model = kind if option.exports_differ and kind in EXPORTS else "loaded with it"
        boxes, (ap, _) = results[model, "predict"], results[model, "eval"]
        assert agreement(boxes, without) < OTHER_BOXES, f"the option does not change {cell}"
        assert abs(ap - ap_without) > OTHER_AP, f"the option does not change {cell}"
        if command == "predict":
            assert agreement(result, boxes) > SAME_BOXES, cell
        elif command == "eval":
            assert agreement(result[1], boxes) > SAME_BOXES, cell
            assert result[0] == pytest.approx(ap, abs=SAME_AP), cell
        else:
            assert result == pytest.approx([ap, ap], abs=SAME_AP), cell


@pytest.mark.parametrize("kind", ["raw", "loaded before it"])
@pytest.mark.parametrize(
    ("settings", "classes", "clipped"),
    [
        pytest.param({}, CLASSES, True, id="by default"),
        pytest.param({"clip_boxes": False}, CLASSES, False, id="clip_boxes=false"),
        pytest.param({"recipe": "yolox"}, CLASSES, False, id="recipe=yolox"),
        pytest.param({"recipe": "yolox", "clip_boxes": True}, CLASSES, True, id="clip_boxes=true"),
        pytest.param({}, COCO_CLASSES, False, id="COCO's classes"),
    ],
)
def test_eval_clips_boxes_as_predict_does_unless_its_figures_are_published(
    table, kind, settings, classes, clipped
):
    option = Option(settings, model="large")
    predicted = table.predict(option, kind)
    table.label(predicted, classes)
    _, scored = table.eval(option, kind)
    assert (scored[:, 2:4].min() >= 0) == clipped
    assert (agreement(scored, predicted) > SAME_BOXES) == clipped


# What only acts on deployed detections: thresholds by class, and one class an object

BY_CLASS = {
    "confidence": [0.34, 0.22, 0.28],
    "boxes": [10, 10, 10],
    "true_positives": [[10] * (last + 1) + [5] * (100 - last) for last in (21, 33, 26)],
}
WISHES = {
    "best": ({"confidence": "best"}, [0.34, 0.22, 0.28]),
    "by name": ({"confidence": "CAT=0.36,traffic light=0.2"}, [0.36, 0.25, 0.2]),
    "recall": ({"recall": 0.95}, [0.21, 0.33, 0.26]),
}
SEARCHES = [{}, {"tile": 80}, {"classes": "cat"}]


def flags_of(arguments):
    return [f"--{'conf' if name == 'confidence' else name}={value}" for name, value in arguments.items()]


def rows_of(found):
    return np.array(
        [
            [i, label, *box[:2], *box[2:] - box[:2], score]
            for i, each in enumerate(found)
            for box, score, label in zip(each.boxes, each.scores, each.labels, strict=True)
        ]
    )


@pytest.fixture(scope="module")
def validated(root):
    """A model that gives objects several classes, of which the last may share them, and its raw export."""
    settings = SETTINGS | {"multi_label": True, "flip_prob": 0.5}
    path = write_checkpoint(
        root / "validated/best_ckpt.pth",
        settings=settings,
        confidence=0.3,
        by_class=BY_CLASS,
        class_groups=(0, 0, 1),
    )
    detector.export(detector.load(path, device="cpu"), path.with_name("raw.onnx"), opset=17)
    return path


@pytest.mark.parametrize(("wish", "thresholds"), WISHES.values(), ids=WISHES)
def test_thresholds_by_class_reach_every_kind_of_model(table, cli, validated, tmp_path, wish, thresholds):
    everything = detector.load(validated, confidence=min(thresholds), device="cpu")

    def expected(**search):
        rows = rows_of(everything(table.pictures, **search))
        return rows[rows[:, 6] >= np.array(thresholds)[rows[:, 1].astype(int)]]

    assert agreement(expected(), rows_of(everything(table.pictures))) < OTHER_BOXES
    form = "nms" if "confidence" in wish else "decoded"
    raw, built = validated.with_name("raw.onnx"), tmp_path / "built.onnx"
    done = cli("export", "-c", validated, "--form", form, "--opset=17", "--output", built, *flags_of(wish))
    assert done.returncode == 0, done.stderr

    for path, given in ((validated, wish), (raw, wish), (built, {})):
        model = detector.load(path, device="cpu", **given)
        for search in SEARCHES if path != built and "recall" in wish else [{}]:
            assert agreement(rows_of(model(table.pictures, **search)), expected(**search)) > SAME_BOXES, path
        file = tmp_path / "found.json"
        cli("predict", *table.pictures, "-c", path, "--no-save", "--json", file, *flags_of(given))
        assert len(json.loads(file.read_text())) == pytest.approx(len(expected()), rel=1 - SAME_BOXES), path
        if path != validated:
            runner = standalone.Model(path, **given)
            found = [runner(standalone.read_image(each)) for each in table.pictures]
            assert agreement(rows_of(found), expected()) > SAME_BOXES, path

    model = everything.with_options(confidence=0.25).with_options(**wish)
    assert agreement(rows_of(model(table.pictures, tta=True)), expected(tta=True)) == 1
    tracked = [each.detections for each in model.stream(table.pictures, track=True)]
    assert agreement(rows_of(tracked), expected()) == 1


def test_the_nms_form_holds_the_thresholds_and_the_one_class_in_its_graph(table, validated, tmp_path):
    model = detector.load(validated, confidence="best", device="cpu")
    path = detector.export(model, tmp_path / "m.onnx", form="nms", opset=17)
    image = standalone.letterbox(standalone.read_image(table.pictures[0]), model.size, model.size)
    [rows] = standalone.Model(path).run(image.transpose(2, 0, 1)[None].astype(np.float32))
    labels = rows[:, 6].astype(int)
    assert (rows[:, 5] >= np.float32(BY_CLASS["confidence"])[labels]).all()
    one_object = np.triu(iou(rows[:, None, 1:5], rows[:, 1:5]) > 0.66, 1)
    assert {frozenset(pair) for pair in labels[np.argwhere(one_object)].tolist()} <= {
        frozenset({0, 2}),
        frozenset({1, 2}),
    }
    assert one_object.any()

    exported = detector.load(path)
    for options in ({"confidence": 0.3}, {"recall": 0.95}, {"agnostic": False}, {"tta": True}):
        with pytest.raises(UsageError, match="Export it again"):
            exported.with_options(**options)
    table.label(rows_of(model(table.pictures)))
    assert detector.evaluate(Exp().update(**COMMON, data_dir=table.data), path).recall > SAME_BOXES


@pytest.mark.parametrize("search", [{}, {"tile": 80}, {"tta": True}], ids=str)
def test_eval_counts_what_predict_gives_and_scores_the_other_classes_too(table, validated, search):
    model = detector.load(validated, device="cpu").with_options(**search)
    table.label(rows_of(model(table.pictures, confidence=0.22, agnostic=False)))
    results = detector.evaluate(Exp().update(**COMMON, data_dir=table.data, test_conf=0.22), model)
    deployed = model(table.pictures, confidence=results.class_confidence)
    assert results.confusion_matrix[:, :-1].sum() == pytest.approx(sum(map(len, deployed)), rel=0.02)
    assert results.ap50 > 0.95
    assert results.recall < 0.95


@pytest.mark.parametrize("task", TASKS)
def test_every_kind_of_model_of_a_task_scores_the_shapes_that_it_predicts(table, tmp_path, task):
    """The labels are the checkpoint's in tiles, so only a cell that carries the option and the shapes fits them."""
    checkpoint, export = write_task_checkpoint(tmp_path / "run/best_ckpt.pth", task), tmp_path / "model.onnx"
    model = load(checkpoint, 0.32).with_options(agnostic=False)
    detector.export(model, export, opset=17)
    records = [
        Record(file, (90, 120), found.boxes, found.labels, **found.task.as_labels(found.shapes))
        for file, found in zip(table.pictures, model(table.pictures, tile=80), strict=True)
    ]
    index = Index.from_records(CLASSES, records, skeleton=model.info.task.skeleton)
    write_dataset(Dataset("", tmp_path, CLASSES, {"val": index}), table.data, "coco", copy_images=True)
    tiled, plain = Option({"test_conf": 0.32}, {"tile": 80}), Option({"test_conf": 0.32})

    predicted, exported = [
        table._command("predict", tiled, "-c", each, "--no-save", "--no-agnostic", table.pictures[0])
        for each in (checkpoint, export)
    ]
    assert len(predicted) == len(exported) == len(records[0].labels)
    assert model.info.task.result_key in predicted[0]
    compared = table._command("compare", tiled, "--bootstrap", FEWEST_RESAMPLES, checkpoint.parent, export)
    ap = table._command("eval", tiled, "-c", export)["ap"]
    assert ap > 0.8
    assert [each["ap"] for each in compared["models"]] == pytest.approx([ap, ap], abs=SAME_AP)
    assert table._command("eval", plain, "-c", checkpoint)["ap"] < ap - OTHER_AP
    exp = table._exp(plain).update(data_dir=table.data)
    own, exported = ([row["score"] for row in detector.review(exp, each)] for each in (checkpoint, export))
    assert own
    assert exported == pytest.approx(own, abs=SAME_AP)


@pytest.mark.parametrize("kind", FILES)
def test_review_misses_a_deleted_label_in_every_kind_of_model(table, kind):
    rows = table.predict(Option(), "loaded with it")
    deleted = rows[:, 6].argmax()
    table.label(rows[(rows[:, 0] != rows[deleted, 0])])
    listed = detector.review(Exp().update(**COMMON, data_dir=table.data), table.root / "plain" / FILES[kind])
    first = next(row for row in listed if row["kind"] == "missing")
    assert [*first["bbox"], first["score"]] == pytest.approx(rows[deleted, 2:], abs=0.05)
