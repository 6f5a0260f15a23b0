"""When the stand-ins are active, and how attributes and overrides become settings."""

import copy
import sys

import pytest

from detector.compat import load_experiment
from detector.errors import SettingError
from detector.exp import get_exp
from detector.exp.data import load_sources
from tests.messages import assert_told


def init(*statements):
    return "def __init__(self): super().__init__(); " + "; ".join(statements)


@pytest.fixture
def installed_yolox(tmp_path, monkeypatch):
    (tmp_path / "site" / "yolox").mkdir(parents=True)
    (tmp_path / "site/yolox/__init__.py").write_text("from . import exp")
    (tmp_path / "site/yolox/exp.py").write_text("class Exp:\n    real = True\n    get_data_loader = None")
    monkeypatch.syspath_prepend(tmp_path / "site")
    return __import__("yolox")


def test_our_own_files_never_see_the_stand_ins(tmp_path, installed_yolox):
    file = tmp_path / "ours.py"
    file.write_text(
        "import yolox.exp, detector.exp\nclass Exp(detector.exp.S):\n    base = vars(yolox.exp.Exp)"
    )
    exp = load_experiment(file, max_epoch="7")
    assert exp.recipe == "auto"
    assert exp.max_epoch == 7
    assert "real" in exp.base
    assert __import__("yolox") is installed_yolox


def test_our_own_file_in_the_current_folder_keeps_its_siblings(tmp_path):
    (tmp_path / "late_sibling.py").write_text("LOSS = 'mine'")
    hook = "def get_loss(self): return __import__('late_sibling').LOSS"
    (tmp_path / "ours.py").write_text(f"import detector.exp\nclass Exp(detector.exp.S):\n    {hook}")
    assert load_experiment("ours.py").get_loss() == "mine"


def test_a_yolox_file_gets_the_stand_ins_though_the_real_package_is_imported(written, installed_yolox):
    assert load_experiment(written()).recipe == "yolox"


def test_a_file_that_fails_leaves_no_stand_ins(written):
    with pytest.raises(SettingError, match=r"mine.py:4: ZeroDivisionError"):
        load_experiment(written(init("1 / 0")))
    with pytest.raises(ModuleNotFoundError):
        __import__("yolox")


@pytest.mark.parametrize("is_installed", [False, True])
def test_get_exp_names_the_way_to_load_a_yolox_file(written, request, is_installed):
    if is_installed:
        request.getfixturevalue("installed_yolox")
    with pytest.raises(SettingError, match=r"detector\.compat\.load_experiment"):
        get_exp(written())


def test_the_default_experiments_can_be_bases(tmp_path):
    (tmp_path / "exps").mkdir()
    (tmp_path / "exps/shared_base.py").write_text("from yolox.exp.default.yolox_nano import Exp")
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/mine.py").write_text("from exps.shared_base import Exp")
    sys.modules.pop("exps", None)
    exp = load_experiment(tmp_path / "deep/mine.py")
    assert exp.depthwise is True
    assert exp.mosaic_prob == 0.5
    assert exp.random_size == (10, 20)
    assert exp.test_size == (416, 416)
    assert sum(weight.numel() for weight in exp.get_model().parameters()) == 912_159
    assert not exp.has_custom_model()


def test_overrides_arrive_before_any_hook_and_are_parsed_like_the_attribute(written):
    check = "assert (self.steps, self.backbone) == ([3, 4], 'mine')"
    hook = f"def get_model(self): {check}; return super().get_model()"
    file = written(init("self.steps, self.backbone = [1], 'theirs'") + "\n" + hook)
    exp = load_experiment(file, steps="[3, 4]", backbone="mine")
    assert exp.steps == [3, 4]
    assert exp.backbone == "cspdarknet"
    with pytest.raises(SettingError, match="Did you mean 'steps'"):
        load_experiment(file, stepz="1")


def test_updating_a_copy_leaves_the_original(written):
    exp = load_experiment(written("def get_model(self): return super().get_model()"))
    exp.max_epoch = 9
    twin = copy.copy(exp).update(width=0.125)
    assert twin.max_epoch == 9
    assert [each.get_model().head.stems[0].conv.out_channels for each in (exp.update(), twin)] == [16, 32]


def test_yoloxs_habits_with_attributes(written, datadir, logs):
    file = written(init("self.scale, self.random_size, self.no_aug_epochs = (0.5, 1.5), None, 15"))
    exp = load_experiment(file)
    load_sources(exp, ["train", "val"])
    assert exp.mosaic_scale == (0.5, 1.5)
    assert exp.multiscale_range == 0
    assert exp.no_aug_epochs == 2
    assert len(logs) == 1
    assert_told(logs, "no_aug_epochs (15)", "no mosaic")


def test_attributes_that_nothing_reads_are_named(written, logs):
    exp = load_experiment(
        written(init("self.max_epochs, self.lr, self.own = 5, 0.1, 1", "self.shear = self.own"))
    )
    assert exp.max_epoch == 2
    assert exp.lr is None
    misspelled, ours = logs
    assert "'max_epochs' is not one" in misspelled
    assert "Did you mean 'max_epoch'" in misspelled
    assert "add lr=VALUE" in ours
