"""Where a file's own repository would do something else, a warning says so."""

import shutil

import pytest

from detector.compat import install, load_experiment
from tests.compat.conftest import FILES
from tests.compat.snippets import data_of

BASE = """
class Exp:
    def __init__(self):
        self.max_epoch, self.unrelated = 300, 1
        self.basic_lr_per_img = 0.01 / 64.0
        self.mosaic_scale = [0.1, 2]
        self.exp_name = __file__[:-3]
        {}
    def get_dataset(self):
        from yolox.data import COCODataset
        return COCODataset(name="train2017")
"""


def test_a_file_is_told_that_the_checkouts_base_is_not_run(checkout, written, logs):
    load_experiment(written())
    assert not logs
    checkout({"exp/yolox_base.py": "raise SystemExit"})
    load_experiment(written())
    assert ["yolox_base.py is not run" in each for each in logs] == [True]


def test_a_script_is_told_so_too(checkout, logs):
    checkout({"exp/yolox_base.py": BASE.format("self.random_size = (8, 9)")})
    install()
    __import__("yolox.exp")
    assert ["yolox_base.py is not run" in each for each in logs] == [True]


SORTED, EDITED = ("circle", "cross", "square", "triangle"), ("square", "circle", "cross", "triangle")


@pytest.mark.parametrize(
    ("theirs", "declared", "expected", "warned"),
    [
        (None, False, SORTED, True),
        (("cat", "dog"), False, SORTED, True),
        (EDITED, False, EDITED, False),
        (SORTED, False, SORTED, False),
        (EDITED, True, SORTED, False),
    ],
)
def test_voc_classes_take_the_checkouts_order(
    checkout, datasets, tmp_path, monkeypatch, logs, theirs, declared, expected, warned
):
    devkit = shutil.copytree(datasets / "VOCdevkit", tmp_path / "data/VOCdevkit")
    monkeypatch.setenv("YOLOX_DATADIR", str(devkit.parent))
    checkout({"data/datasets/voc_classes.py": f"VOC_CLASSES = {theirs}"})
    if declared:
        (devkit / "classes.txt").write_text("circle\ncross\nsquare\ntriangle")
    assert data_of(load_experiment(FILES / "voc_2022.py"), ["val"]).classes == expected
    assert sum("alphabetically" in each for each in logs) == warned
