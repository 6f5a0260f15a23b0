"""The manual's examples, run as they are written, with the models shrunk and the runs cut to one short epoch."""

import argparse
import json
import re
import runpy
import shlex
import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

import detector
from detector.checkpoint import load_checkpoint, save_checkpoint
from detector.checkpoint.coco_classes import COCO_CLASSES
from detector.datasets.synthetic import draw_shapes
from detector.engine import train as training
from detector.exp import Nano, S
from detector.models import ARCHITECTURES, build_model
from tests.inference.samples import picture, write_picture, write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = {
    "max_epoch": 1,
    "input_size": 64,
    "random_size": 2,
    "batch_size": 4,
    "data_num_workers": 0,
    "report": False,
    "precision": "fp32",
}

# They need a network, a camera or eight GPUs, so only their flags are checked.
ONLY_PARSED = re.compile(r"detector download| -d 8| --show|backbone=resnet|foundation=")
TEMPLATE = re.compile(r"\[|\.\.\.")


def examples():
    for page in PAGES:
        if page.stem == "tutorial":  # Its steps build on each other, so test_tutorial.py runs it whole.
            continue
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            if language == "python":
                yield pytest.param(run_python, block, id=f"{page.stem}: python")
            for line in block.replace("\\\n", " ").splitlines() if not language else ():
                if re.match(
                    r"detector |python tools/(train|eval|demo|export_onnx)", line
                ) and not TEMPLATE.search(line):
                    yield pytest.param(run_command, line, id=f"{page.stem}: {' '.join(line.split()[1:3])}")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """All that the examples name, with the presets shrunk and stand-ins for the released weights."""
    root = tmp_path_factory.mktemp("manual")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTOR_CACHE", str(root / "cache"))
        (root / "cache/weights").mkdir(parents=True)
        for name, preset in {"nano": Nano, "s": S}.items():
            patch.setitem(ARCHITECTURES, name, ARCHITECTURES[name]._replace(width=0.0625))
            patch.setattr(preset, "width", 0.0625)
            weights = {"model": build_model(ARCHITECTURES[name]).state_dict()}
            torch.save(weights, root / f"cache/weights/yolox_{name}.pth")

        def train_briefly(exp, *arguments, train=training.train, **options):
            return train(exp.update(**SHORT), *arguments, **options)

        patch.setattr(training, "train", train_briefly)
        furnish(root / "home", root / "cache/weights/yolox_s.pth")
        yield root / "home"


def furnish(home, released):
    data = draw_shapes(home / "my_data", train=8, val=2, size=64, seed=0)
    for name in ("pets", "other", "shapes", "bccd", "BCCD", "aquarium"):
        shutil.copytree(data, home / "datasets" / name, dirs_exist_ok=True)
    draw_shapes(home / "corrected", train=8, val=0, size=64, seed=1)
    furnish_coco(home)
    furnish_database(home / "datasets/pets/pets.db", data)
    for name in ("photo.jpg", "dog.jpg", "photos/a.jpg", "survey/north/1.tif"):
        write_picture(home / name)
    write_video(home / "clip.avi", [picture(), picture(1)]).rename(home / "clip.mp4")
    shutil.copy(released, home)
    (home / "pets.py").write_text(
        "from detector.exp import S\nclass Exp(S):\n    data_dir = 'datasets/pets'\n"
    )
    (theirs := home / "exps/example/custom/yolox_s.py").parent.mkdir(parents=True)
    theirs.write_text(
        "from yolox.exp import Exp as Base\nclass Exp(Base):\n    def __init__(self):\n        super().__init__()\n"
        "        self.depth, self.width, self.data_dir, self.exp_name = 0.33, 0.0625, 'datasets/COCO', 'yolox_s'\n"
    )

    run = detector.train(S().update(data_dir=data, output_dir=home / "runs", exp_name="pets"))
    # So brief a run finds nothing, and thus has no threshold of its own.
    save_checkpoint(replace(load_checkpoint(run), confidence=0.3), run / "best_ckpt.pth")
    for other in ("runs/demo", "runs/mine", "runs/pets_2", "runs/yolox_s", "YOLOX_outputs/yolox_s"):
        (home / other).mkdir(parents=True)
        shutil.copy(run / "best_ckpt.pth", home / other)
    model = detector.load(run / "best_ckpt.pth")
    shutil.copy(detector.export(model, home / "model.onnx", opset=17), home / "mine.onnx")
    detector.export(model, home / "s.pt2")


def furnish_database(path, data):
    photos = [(file.name, file.read_bytes()) for file in sorted(data.rglob("*.jpg"))]
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE photos (name, jpeg, boxes, labels)")
        db.executemany("INSERT INTO photos VALUES (?, ?, '[[9, 9, 40, 40]]', '[1]')", photos)


def furnish_coco(home):
    coco = home / "datasets/COCO"
    (coco / "annotations").mkdir(parents=True)
    categories = [{"id": number, "name": name} for number, name in enumerate(COCO_CLASSES, 1)]
    box = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 40, 40]}
    for seed, split in enumerate(["train2017", "val2017", "test2017"]):
        write_picture(coco / split / f"{seed}.jpg", seed)
        content = {
            "images": [{"id": 1, "file_name": f"{seed}.jpg", "height": 90, "width": 120}],
            "categories": categories,
        }
        name = "image_info_test-dev2017" if split == "test2017" else f"instances_{split}"
        labels = {} if split == "test2017" else {"annotations": [box | {"id": 1}]}
        (coco / f"annotations/{name}.json").write_text(json.dumps(content | labels))
    shutil.copytree(coco / "annotations", home / "annotations")
    (home / "results.json").write_text(json.dumps([box | {"score": 0.9}]))


def run_python(code, cli, monkeypatch):
    Path("example.py").write_text(code, encoding="utf-8")
    if re.search(r"^class Exp", code, re.MULTILINE):
        run_command(
            "detector train -f example.py" + " data_dir=my_data" * ("data" not in code), cli, monkeypatch
        )
    else:
        runpy.run_path("example.py", run_name="__main__")


def run_command(line, cli, monkeypatch):
    program, name, *words = shlex.split(line.replace("--device gpu", "--device cpu"), comments=True)
    if program == "python":
        monkeypatch.setattr(sys, "argv", [name, *words])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(ROOT / name, run_name="__main__")
    elif ONLY_PARSED.search(line):
        parser = argparse.ArgumentParser()
        import_module(f"detector.cli.{name}").add_arguments(parser)
        parser.parse_intermixed_args(words)
    else:
        # The runs that other examples look at would be in the way.
        if name == "train":
            for folder in ["runs/pets_2"] if "-c runs/" in line else ["runs", "YOLOX_outputs"]:
                shutil.rmtree(folder)
        result = cli(name, *words)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("run", "example"), list(examples()))
def test_an_example_works(run, example, workspace, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "home"))
    run(example, cli, monkeypatch)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
