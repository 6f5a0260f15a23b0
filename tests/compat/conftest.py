import json
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from detector.datasets import load_dataset
from tests.engine.runs import Run

FILES = Path(__file__).parent / "files"
MACHINE = ("device=cpu", "precision=fp32", "num_threads=1", "report=false")


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("tiny_base", None)


@pytest.fixture(scope="session")
def datasets(shapes, tmp_path_factory):
    """The drawn data, laid out as YOLOX and the trackers expect theirs."""
    root = tmp_path_factory.mktemp("datasets")
    for folder, split, name, images in [
        ("COCO", "train", "instances_train2017.json", "train2017"),
        ("COCO", "val", "instances_val2017.json", "val2017"),
        ("mixed", "train", "crowd.json", ""),
        ("mot", "val", "val_half.json", "train"),
    ]:
        document = json.loads((shapes / "annotations" / f"instances_{split}.json").read_text())
        clip = "" if folder == "COCO" else "clip-02/img1/"
        shutil.copytree(shapes / split, root / folder / images / clip)
        for frame, image in enumerate(document["images"], 1):
            image |= {"file_name": clip + image["file_name"], "frame_id": frame, "video_id": 1}
        if folder == "mixed":
            document["categories"][0]["name"] = "disc"
        (root / folder / "annotations").mkdir(exist_ok=True)
        (root / folder / "annotations" / name).write_text(json.dumps(document))

    train, val = load_dataset(shapes).splits.values()
    _write_voc(root / "VOCdevkit/VOC2007", train, trainval=range(12), val=range(6))
    _write_voc(root / "VOCdevkit/VOC2012", train, trainval=range(12, 20))
    _write_voc(root / "VOCdevkit/VOC2007", val, test=range(10))
    return root


def _write_voc(year, index, **lists):
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (year / folder).mkdir(parents=True, exist_ok=True)
    for name, images in lists.items():
        (year / f"ImageSets/Main/{name}.txt").write_text("\n".join(index.path(i).stem for i in images))
        for i in images:
            shutil.copy(index.path(i), year / "JPEGImages")
            box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
            objects = "".join(
                f"<object><name>{index.classes[label]}</name><bndbox>{box.format(*corners)}</bndbox></object>"
                for corners, label in zip(*index.targets(i), strict=True)
            )
            (year / f"Annotations/{index.path(i).stem}.xml").write_text(f"<annotation>{objects}</annotation>")


@pytest.fixture
def datadir(datasets, monkeypatch):
    monkeypatch.setenv("YOLOX_DATADIR", str(datasets))
    return datasets


@pytest.fixture
def written(tmp_path):
    """Write an experiment with these methods, and these lines before it, beside the tiny base."""

    def write(body="pass", head=""):
        folder = tmp_path / "my exps"
        folder.mkdir(exist_ok=True)
        shutil.copy(FILES / "tiny_base.py", folder)
        methods = textwrap.indent(textwrap.dedent(body), "    ")
        text = f"import torch, yolox, tiny_base\n{textwrap.dedent(head)}\nclass Exp(tiny_base.TinyExp):\n{methods}\n"
        (folder / "mine.py").write_text(text)
        return folder / "mine.py"

    return write


@pytest.fixture
def checkout(tmp_path):
    """Write the user's own copy of the package, with these files, into the current folder."""

    def write(files):
        for name, text in {"__init__.py": "raise RuntimeError('the real package')", **files}.items():
            (tmp_path / "yolox" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "yolox" / name).write_text(text)
        sys.path_importer_cache.clear()

    return write


@pytest.fixture
def trained(cli, tmp_path):
    """Train a file as YOLOX's command line would, and give the run, with what it printed as `log`."""

    def train(file, *words, name="run"):
        result = cli("train", "-f", file, "-b", 4, "-expn", name, *MACHINE, *words)
        assert result.returncode == 0, result.stderr
        run = Run(None, tmp_path / "YOLOX_outputs", name)
        run.log = result.stderr
        return run

    return train


@pytest.fixture
def evaluated(cli, tmp_path):
    """The detections of a run's last weights, which tell two evaluations apart better than a tiny model's AP."""

    def evaluate(run, *words):
        results, ckpt = tmp_path / "results.json", run.folder / "latest_ckpt.pth"
        result = cli("eval", "-c", ckpt, "--conf", 0.0001, "--results", results, *MACHINE, *words)
        assert result.returncode == 0, result.stderr
        detections = json.loads(results.read_text())
        assert detections
        return detections

    return evaluate
