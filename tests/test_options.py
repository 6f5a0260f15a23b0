"""Each inference option, crossed with each kind of model and with `predict`, `eval` and `compare`.

Files go through the command line, and a loaded `Detector` through Python. A cell agrees with what the checkpoint
predicts, or it is refused and listed as such.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import detector
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.errors import UsageError
from detector.evaluation.scores import FEWEST_RESAMPLES
from detector.exp import Exp
from tests.inference.samples import CLASSES, SETTINGS, large_boxes, write_checkpoint, write_picture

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
    """Pictures, and three models in each kind of file."""
    root = tmp_path_factory.mktemp("options")
    for number in range(IMAGES):
        write_picture(root / f"pictures/{number}.png", number)
    settings = SETTINGS | {"flip_prob": 0.5}
    for name, changes in {
        "plain": {"settings": settings},
        "tiled": {"settings": settings | {"test_tile": 80}},
        "large": {"settings": settings | {"nmsthre": 0.7}, "model": large_boxes()},
    }.items():
        model = detector.load(write_checkpoint(root / name / FILES["checkpoint"], **changes), device="cpu")
        for form in EXPORTS:
            detector.export(model, root / name / FILES[form], form=form, opset=17)
    return root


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
            model = self._load(option, option.settings)
            if kind == "loaded with it":
                found = model.with_options(**option.arguments)(self.pictures)
            else:
                found = model(self.pictures, **option.arguments)
            pairs = [(image, row) for image, each in enumerate(found) for row in each.to_dicts()]
        else:
            words = "-c", self._path(option, kind), "--no-save", *self.pictures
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
