"""What users pass on holds no secret and no path of their machine, and a run's data is found all the same."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

import detector
from detector.checkpoint import load_checkpoint
from detector.exp import Exp
from detector.exp.settings import without_paths
from detector.privacy import HIDDEN, short_names, without_secrets
from tests.engine.runs import Run

SECRET = "s3cr3tVALUE"
EXPERIMENT = f"""
    api_token = "{SECRET}"
    wandbKey = "unset"
    database = "postgres://me:{SECRET}@host/db"
    notes = __file__
"""


@pytest.fixture(scope="module")
def project(shapes, tmp_path_factory):
    """A folder with a name that must not leak, which holds a dataset and a run on it."""
    root = tmp_path_factory.mktemp("alice")
    run = Run(shutil.copytree(shapes, root / "shapes"), root)
    exp = detector.exp.get_exp(run.experiment(EXPERIMENT))
    settings = dict(
        word.split("=") for word in run.words("max_epoch=1 report=true save_history_ckpt=true")[3:]
    )
    annotations = run.data / "annotations/instances_val.json"
    detector.train(exp.update(**settings, val_ann=annotations, wandbKey=SECRET, test_conf=0))
    return run


def holding(text, *paths):
    files = [file for path in paths for file in [path, *path.rglob("*")] if file.is_file()]
    assert files
    return [file.name for file in files if text.encode() in file.read_bytes()]


def test_no_file_of_a_run_holds_a_secret(project):
    assert holding(SECRET, project.folder) == []
    assert project.settings()["database"] == "postgres://host/db"


def test_reports_and_deployable_checkpoints_hold_no_path(project, tmp_path):
    models = [project.folder / name for name in ("best_ckpt.pth", "epoch_1_ckpt.pth")]
    detector.evaluate(Exp().update(data_num_workers=0), models[0], report_dir=tmp_path / "eval")
    detector.compare(models, Exp().update(data_num_workers=0, bootstrap=100), report_dir=tmp_path / "compare")
    assert holding("alice", *models, project.folder / "report", tmp_path / "eval", tmp_path / "compare") == []
    first = (tmp_path / "eval/worst-images.csv").read_text().splitlines()[1].partition(",")[0]
    assert (project.data / first).is_file()


@pytest.mark.parametrize("name", ["m.pt2", "m.onnx"])
def test_exports_hold_no_path(project, tmp_path, name):
    options = {"opset": 17} if name == "m.onnx" else {}
    path = detector.export(detector.load(project.folder), tmp_path / name, score=False, **options)
    assert not zipfile.is_zipfile(path) or not any(
        each.compress_type for each in zipfile.ZipFile(path).filelist
    )
    for private in ("alice", str(Path(detector.__file__).parent), "site-packages"):
        assert holding(private, path) == []


def test_a_copy_finds_its_data_on_the_machine_that_trained_it(project, tmp_path):
    copy = load_checkpoint(shutil.copy(project.folder / "best_ckpt.pth", tmp_path))
    assert copy.settings == load_checkpoint(project.folder / "latest_ckpt.pth").settings


def test_a_run_that_has_moved_with_its_data_finds_it(project, tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    moved = project.root.rename(tmp_path / "moved")
    try:
        assert load_checkpoint(moved / "run").settings["data_dir"] == str(moved / "shapes")
    finally:
        moved.rename(project.root)


@pytest.mark.parametrize("command", ["eval", "train", "export --int8", "compare"])
def test_elsewhere_a_checkpoint_asks_for_its_data(project, cli, tmp_path, monkeypatch, command):
    monkeypatch.setenv("DETECTOR_CACHE", str(tmp_path / "cache"))
    copy = shutil.copy(project.folder / "best_ckpt.pth", tmp_path)
    result = cli(*command.split(), *([copy, copy] if command == "compare" else ["-c", copy]))
    assert result.returncode == 2
    assert "data_dir" in result.stderr
    assert "coco" not in result.stderr.lower()


def test_any_setting_that_holds_a_path_is_unset(tmp_path):
    data = tmp_path / "pets"
    settings = {
        "data_dir": str(data),
        "val_ann": str(data / "a/b.json"),
        "new": (str(data),),
        "hub": "org/name",
    }
    assert without_paths(settings) == {"data_dir": None, "val_ann": "a/b.json", "new": (), "hub": "org/name"}


def test_short_names_tell_files_apart_and_hide_the_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert [*short_names([str(tmp_path / "best.pth")]).values()] == ["~/best.pth"]
    files = [os.fspath(tmp_path / name) for name in ("x/one/val/a.jpg", "x/two/val/a.jpg")]
    assert [*short_names(files).values()] == ["one/val/a.jpg", "two/val/a.jpg"]


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        *(
            (name, SECRET, HIDDEN)
            for name in ("HF_TOKEN", "apikey", "db_pass", "clientSecret", "auth", "slack_webhook")
        ),
        ("api_keys", [SECRET, SECRET], [HIDDEN, HIDDEN]),
        ("password", 12345678, HIDDEN),
        ("server", f"https://host/api?sig={SECRET}", "https://host/api"),
        ("connection", f"Server=db;Password={SECRET};Port=1", f"Server=db;Password={HIDDEN};Port=1"),
        ("hub", "hf_" + "aB" * 17, HIDDEN),
        ("num_tokens", 100, 100),
        ("cls_token", True, True),
        ("keypoints", "nose", "nose"),
        ("tokenizer", "bert", "bert"),
        ("author", "me", "me"),
    ],
)
def test_secrets_are_known_by_name_or_by_look(name, value, stored):
    assert without_secrets(name, value) == stored


def test_open_images_classes_are_no_paths():
    assert without_paths({"classes": ("/m/01yrx",)}) == {"classes": ("/m/01yrx",)}
